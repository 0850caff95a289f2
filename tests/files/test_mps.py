import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Problem
from ilp_planner.problem.goals import goal_named
from tests.support.problems import GIB, brute_force, random_problem, with_steps


@pytest.mark.parametrize("batch", range(4))
def test_another_solver_finds_the_optimum_of_brute_force_in_the_exported_model(batch):
    for seed in range(40 * batch, 40 * batch + 40):
        problem = random_problem(seed, 200)
        problem = with_steps(problem, seed) if seed % 10 == 0 else problem
        in_bytes = not all(
            goal_named(name).is_time
            for name in (problem.objective.minimize, *problem.objective.limits)
        )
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
