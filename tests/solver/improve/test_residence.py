from dataclasses import replace

import pytest

from ilp_planner import Objective, Problem
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement
from ilp_planner.solver.improve.residence import without_needless_offloading


@pytest.mark.parametrize(
    ("capacities", "expected"),
    [
        ([9, 9, 9], Placement(0, (1,))),
        ([9, 1, 9], Placement(0, (2,))),
        ([9, 1, 1], Placement(1, (1,))),
    ],
)
def test_a_table_that_no_goal_sees_is_offloaded_only_for_want_of_room(capacities, expected):
    problem = Problem.from_arrays([[10], [1, 2]], [[1], [5, 0]], capacities)
    busy, small = problem.tables
    small = replace(
        small, options=(small.options[0], replace(small.options[1], kernel="fused_uvm"))
    )
    problem = replace(problem, tables=(busy, small), objective=Objective("max_rank"))
    plan = Placement(0, (0,)), Placement(1, (1,))
    found = without_needless_offloading(problem, plan, lambda one: not find_faults(problem, one))
    assert found == (plan[0], expected)
