"""Shrinks a problem without changing its optimum: equal tables merge, and useless options go."""

from collections.abc import Callable, Sequence

from ilp_planner.problem.data import Plan
from ilp_planner.solver.presolve.collectives import drop_redundant_types
from ilp_planner.solver.presolve.dominance import drop_dominated
from ilp_planner.solver.presolve.groups import TableGroup, Task, merge_equal_tables
from ilp_planner.solver.presolve.unplaceable import drop_unplaceable

PASSES = (drop_unplaceable, drop_redundant_types, drop_dominated)
"""Each takes the task and its table groups, and returns the groups with fewer options."""


def presolve(
    task: Task, keep: Sequence[Plan] = (), check_time: Callable[[], None] = lambda: None
) -> list[TableGroup]:
    """No pass drops an option that one of the plans in `keep` uses."""
    check_time()
    groups = merge_equal_tables(task, keep)
    for drop_options in PASSES:
        check_time()
        groups = drop_options(task, groups)
    return groups
