import numpy as np
import pytest

from ilp_planner import InvalidInputError, Placement, Problem, rate_plan, solve
from tests.support.problems import feasible

PROBLEM = Problem.from_arrays([[4, 2.5], [3]], [[6, 3], [5]], [10, 10], shards=[[1, 2], [1]])


def test_a_plan_gets_its_figures_and_one_that_overfills_a_rank_is_not_valid():
    good = rate_plan(PROBLEM, [Placement(np.int64(1), np.array([0, 1])), Placement(0, [1])])
    assert (good.valid, good.cost, good.peak_hbm_bytes) == (True, 5.5, 8)
    full = rate_plan(PROBLEM, (Placement(0, [0]) for _ in range(2)))
    assert (full.valid, full.cost) == (False, 7)
    assert full.faults == ("rank 0 needs 11 B of HBM, and has 10 B",)


def test_the_solvers_plans_are_rated_as_it_rates_them():
    for problem, _ in feasible(range(12)):
        result = solve(problem)
        rating = rate_plan(problem, result.placements)
        assert rating.valid and rating.cost == (result.objective_ms or result.objective_bytes or 0)
        assert rating.critical_path_ms == result.critical_path_ms


@pytest.mark.parametrize(
    ("first", "words"),
    [
        ([], "places 1 tables, and there are 2"),
        ([Placement(2, [0])], "t0 has no option 2"),
        ([Placement(-1, [0])], "t0 has no option -1"),
        ([Placement(1, [0])], "t0 has 2 shards, and 1 are placed"),
        ([Placement(0, [2])], "the ranks are 0 to 1"),
        ([Placement(0, 1)], r"as in Placement\(0, \[3\]\)"),
        ([Placement(0, [0.5])], "whole number"),
        ([(0, [0])], "a list with a Placement"),
    ],
)
def test_a_malformed_plan_is_refused(first, words):
    with pytest.raises(InvalidInputError, match=words):
        rate_plan(PROBLEM, [*first, Placement(0, [0])])
