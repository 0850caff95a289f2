import numpy as np
import pytest

from ilp_planner import InvalidInputError, Objective, PlacementRules, Problem, SolverOptions, solve
from tests.support.problems import option, problem


@pytest.mark.parametrize(
    ("rules", "words"),
    [
        ({"pin": {"usr": [0]}}, "pin: There is no table 'usr'. Did you mean 'user'"),
        ({"pin": {"user": [4]}}, "user names rank 4, and the ranks are 0 to 3"),
        ({"avoid": {"user": [-1]}}, "user names rank -1"),
        ({"pin": {"user": [1]}, "avoid": {"user": [1]}}, "no rank for table user"),
        ({"pin": {"user": [0], "item": [1]}, "together": [["user", "item"]]}, "user, item must be"),
        ({"pin": {"user": [0], "item": [2]}, "same_host": [["user", "item"]]}, "share a host"),
        ({"together": [["user", "ad"], ["ad", "item"]], "apart": [["user", "item"]]}, "be apart"),
        ({"pin": {"user": [1], "item": [1]}, "apart": [["user", "item"]]}, "same rank"),
        ({"together": [["user", "item"]], "max_tables_per_rank": 1}, "max_tables_per_rank is 1"),
        ({"together": ["user", "item"]}, "list of groups"),
    ],
)
def test_bad_rules_are_named(rules, words):
    tables = {name: [option()] for name in ("user", "item", "ad")}
    with pytest.raises(InvalidInputError, match=words):
        solve(problem(tables, (9,) * 4, ranks_per_host=2, rules=PlacementRules(**rules)))


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Objective("critical"), "Did you mean 'critical_path'"),
        (lambda: Objective("max_rank", then=["max_rank"]), "repeat"),
        (lambda: Objective(tolerance=-1), "tolerance"),
        (lambda: Objective(limits={"peak_hbm": float("nan")}), "limit on peak_hbm"),
        (lambda: SolverOptions(gap=1), "below 1"),
        (lambda: Problem.from_arrays([[1, 2]], [[1]], [5]), "same shape"),
        (lambda: Problem.from_arrays([[float("nan")]], [[1]], [5]), "finite"),
        (lambda: Problem.from_arrays([[1]], [[1]], [5] * 20_000), "1 to 16,384 ranks"),
        (lambda: problem({"a": [option("row_wise", shards=3)]}), "3 shards cannot take"),
    ],
)
def test_bad_settings_and_problems_are_named(make, words):
    with pytest.raises(InvalidInputError, match=words):
        make()


def test_a_problem_from_arrays_is_solved():
    costs, sizes = (
        np.array([[4.0, 9.0], [4.0, 5.0], [3.0, 6.0]]),
        np.array([[6, 1], [6, 1], [6, 1]]),
    )
    result = solve(Problem.from_arrays(costs, sizes, np.array([7, 7])))
    assert (result.objective_ms, result.status) == (8, "optimal")
    assert [placement.option for placement in result.placements] == [0, 1, 0]
