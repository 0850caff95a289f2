import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Problem
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.variations import with_objective
from tests.support.problems import GIB, brute_force, random_problem, with_steps


@pytest.mark.parametrize("batch", range(4))
def test_another_solver_finds_the_optimum_of_brute_force_in_the_exported_model(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        problem = random_problem(seed, 200)
        problem = with_steps(problem, seed) if seed % 10 == 0 else problem
        in_bytes = not goal_named(problem.objective.minimize).is_time
        if in_bytes and problem.ranks[0].hbm_bytes < GIB:  # Its unit is a GiB.
            continue
        best, (status, cost) = brute_force(problem), solve_textbook(problem)
        unit = 1 if goal_named(problem.objective.minimize).is_time else GIB
        assert status == ("INFEASIBLE" if best is None else "OPTIMAL")
        assert best is None or cost == pytest.approx(best / unit, rel=1e-6, abs=1e-6)


def test_the_exported_model_keeps_every_digit():
    """Six digits would round each third down, so that the fast options fit together."""
    fast = 3_333_334_000
    problem = Problem.from_arrays([[1, 2.0000001]] * 3, [[fast, 1]] * 3, [10**10])
    assert solve_textbook(problem) == ("OPTIMAL", pytest.approx(4.0000001, abs=1e-9))


def test_a_limit_of_a_few_bytes_holds_in_the_exported_model():
    problem = Problem.from_arrays([[4, 9], [4, 5], [3, 6]], [[6, 1]] * 3, [7, 7])
    limited = with_objective(problem, limits={"peak_hbm": 6})
    assert solve_textbook(limited) == ("OPTIMAL", pytest.approx(11))
