"""The textbook program, under CP-SAT alone, against brute force."""

import contextlib
import dataclasses

import pytest

from ilp_planner import (
    InvalidInputError,
    NoPlanError,
    Objective,
    OutOfTimeError,
    Problem,
    SolverOptions,
    solve,
)
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.problem.variations import with_objective
from ilp_planner.solver.parameters import RATES
from ilp_planner.solver.plain import cp_sat
from ilp_planner.solver.plain.model import Program, binaries_of
from ilp_planner.solver.search import find_plan
from ilp_planner.solver.starting import start_search
from tests.support.problems import GIB, brute_force, random_problem, valid_plans, with_steps
from tests.support.seeds import some

PLAIN = SolverOptions(gap=0, method="cp_sat", work=20)


@pytest.mark.parametrize("seed", some(range(160)))
def test_the_optimum_and_infeasibility_agree_with_brute_force(seed):
    problem = random_problem(seed, 200)
    problem = with_objective(with_steps(problem, seed) if seed % 4 == 0 else problem, then=[])
    best = brute_force(problem)
    if best is None:
        with pytest.raises(NoPlanError):
            solve(problem, solver=PLAIN)
        return
    result = solve(problem, solver=PLAIN)
    assert cost_and_bound(result)[0] == pytest.approx(best, rel=2e-7)
    assert result.status == "optimal"


@pytest.mark.parametrize("seed", some(range(200, 240)))
def test_a_later_goal_is_the_least_within_the_tolerance(seed):
    objective = Objective("max_rank", ["peak_hbm"], tolerance=0.2)
    problem = dataclasses.replace(random_problem(seed, 200), objective=objective)
    loads = [PlanLoads(problem, plan) for plan in valid_plans(problem)]
    if loads:
        most = 1.2 * min(one.max_rank_ms() for one in loads) * (1 + 1e-9)
        least = min(one.peak_hbm_bytes() for one in loads if one.max_rank_ms() <= most)
        assert solve(problem, solver=PLAIN).peak_hbm_bytes == pytest.approx(least, rel=1e-6)


def test_a_plan_that_is_one_byte_too_large_is_not_returned():
    size = 40 * GIB
    problem = Problem.from_arrays([[1, 5], [1, 3]], [[size, 1], [size + 1, 1]], [2 * size])
    result = solve(problem, solver=PLAIN)
    assert (result.objective_ms, result.status) == (4, "optimal")


def test_it_repeats_and_ends_with_its_work_or_its_timeout(deadline_has_passed):
    costs = [[(7 * n) % 11 + 1 + n / 100] for n in range(30)]
    problem = Problem.from_arrays(costs, [[1]] * 30, [10] * 5)
    options = SolverOptions(gap=0, method="cp_sat", work=0.1)
    first, again = (solve(problem, solver=options) for _ in range(2))
    assert first == again and first.reproducible
    with pytest.raises(OutOfTimeError, match="timeout_seconds"):
        solve(problem, solver=options, timeout_seconds=1)


def test_a_large_model_is_refused_for_the_default_method():
    problem = Problem.from_arrays([[1]] * 300, [[1]] * 300, [10] * 1024)
    with pytest.raises(InvalidInputError, match=r'307,500 binaries.*default method, "search"'):
        solve(problem, solver=PLAIN)
    with pytest.raises(InvalidInputError, match="Give search or cp_sat"):
        SolverOptions(method="cpsat")


def test_cutting_off_plans_that_fit_only_by_rounding_uses_up_the_work(monkeypatch):
    """Whether a plan is found by then depends on the release of OR-Tools."""
    built = []
    monkeypatch.setattr(cp_sat, "Program", lambda one: built.append(one) or Program(one))
    problem = Problem.from_arrays([[1, 5]] * 12, [[10 * GIB + 1, GIB]] * 12, [40 * GIB] * 3)
    with contextlib.suppress(OutOfTimeError):
        find_plan(problem, start_search(12, 3, SolverOptions(method="cp_sat", work=0.02)))
    assert 1 <= len(built) <= 2 + 0.02 / (binaries_of(problem) * RATES.plain_binary)


def test_a_method_given_in_place_of_the_options_is_refused():
    with pytest.raises(
        InvalidInputError, match=r"solver must be SolverOptions\(\.\.\.\), not 'cp_"
    ):
        solve(Problem.from_arrays([[1]], [[1]], [1]), solver="cp_sat")
