"""Deadlines, repeatability, progress, and rules on problems too large for brute force."""

import dataclasses
import os
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from ilp_planner import (
    NoPlanError,
    Objective,
    PlacementRules,
    PlanningError,
    Problem,
    SolverOptions,
    solve,
)
from ilp_planner.problem.data import Placement
from ilp_planner.problem.errors import OutOfTimeError
from ilp_planner.problem.result import make_result
from ilp_planner.problem.variations import first_goal_only, with_objective
from ilp_planner.solver.bound.bounder import Bounder, Proof
from ilp_planner.solver.bound.cp_sat import CpSatBound
from ilp_planner.solver.improve.improver import Improver
from ilp_planner.solver.progress import ProgressLog
from ilp_planner.solver.search import check, find_plan
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import Deadline, StoppingRule
from tests.support.problems import GIB, option, problem
from tests.support.stopping import EXACT, solve_with_work, tuned


def tight(tables=40, ranks=8, seed=0):
    rng = random.Random(seed)
    sizes = [int(rng.lognormvariate(0, 0.7) * GIB) for _ in range(tables)]
    costs = [rng.uniform(1, 9) for _ in range(tables)]
    return Problem.from_arrays(
        [[cost, cost * 0.55, cost * 3] for cost in costs],
        [[size, size // 2, size // 5] for size in sizes],
        [int(sum(sizes) * 0.8 / ranks)] * ranks,
        shards=[[1, 2, 1]] * tables,
    )


@pytest.mark.slow
def test_the_plan_repeats_whatever_the_hash_seed_and_the_cores():
    code = (
        "import os, sys\n"
        "os.sched_setaffinity(0, list(os.sched_getaffinity(0))[: int(sys.argv[1])])\n"
        "from tests.solver.test_search import *\n"
        "result = solve_with_work(tight(), 0.7)\n"
        "print(result.reproducible, result.status, result.lower_bound_ms, result.placements)"
    )
    first, second = (
        subprocess.check_output(
            [sys.executable, "-c", code, cores],
            text=True,
            env={**os.environ, "PYTHONHASHSEED": cores},
        )
        for cores in "12"
    )
    assert first == second and first.startswith("True budget")


def test_when_the_deadline_cuts_the_search_the_best_plan_is_returned_and_marked():
    steps = []
    deadline = Deadline(50, clock=lambda: 100.0 * (len(steps) > 0))
    cut = Search(StoppingRule(20, deadline), EXACT, ProgressLog(steps.append))
    result = check(find_plan(tight(), cut), cut)
    assert (result.reproducible, result.status, len(steps)) == (False, "budget", 1)
    assert result.objective_ms == pytest.approx(steps[0].best)


def test_no_second_search_is_set_up_after_the_deadline(monkeypatch):
    given, first = tight(), Search(StoppingRule(0.05))
    found, late = find_plan(given, first), Search(StoppingRule(20, Deadline(0)))
    monkeypatch.delattr("ilp_planner.solver.search.Instance")
    path = with_objective(given, minimize="critical_path")
    result = check(find_plan(path, late, [found.plan]), late)
    assert not result.reproducible
    assert result.objective_ms <= check(found, first).critical_path_ms


def test_progress_reports_a_falling_cost_and_a_rising_bound():
    steps = []
    result = solve(tight(), objective=Objective(then=[]), on_progress=steps.append)
    costs, bounds = [step.best for step in steps if step.best], [step.bound for step in steps]
    assert costs == sorted(costs, reverse=True) and bounds == sorted(bounds)
    assert (costs[-1], steps[-1].gap) == pytest.approx((result.objective_ms, result.gap))


def test_an_easy_problem_stops_once_its_gap_is_proved():
    steps = []
    result = solve(tight(200), solver=SolverOptions(gap=0.05), on_progress=steps.append)
    assert result.gap <= 0.05 and len(steps) < 12


def test_free_running_mode_is_not_called_reproducible():
    result = solve(problem({"a": [option()]}), solver=SolverOptions(reproducible=False))
    assert (result.status, result.reproducible) == ("optimal", False)


def test_ctrl_c_raises_keyboard_interrupt_and_ends_the_threads(monkeypatch):
    def prove_until_cancelled(_cp_sat, _relaxation, _wanted, _gap, stop):
        cancelled = threading.Event()
        with stop.deadline.interrupting(cancelled.set):
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            cancelled.wait()
        ended.set()
        return []

    monkeypatch.setattr(CpSatBound, "run", prove_until_cancelled)
    ended, handler = threading.Event(), signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            solve_with_work(tight(), 1000)
    finally:
        signal.signal(signal.SIGINT, handler)
    ended.wait()  # A thread that is never cancelled hangs here, or in the search.


def test_an_error_in_one_thread_stops_the_other_and_is_raised(monkeypatch):
    def fail(*_):
        raise ZeroDivisionError

    monkeypatch.setattr(Improver, "run", fail)
    search = Search(StoppingRule(1000), EXACT)
    with pytest.raises(ZeroDivisionError):
        find_plan(tight(), search)
    assert search.stop.deadline.cancelled


def test_one_byte_decides_between_a_plan_and_a_proof_of_none():
    tables = {name: [option(hbm=20 * GIB + 1)] for name in "abc"}
    assert solve(problem(tables, (40 * GIB + 2, 30 * GIB))).objective_ms == 2
    with pytest.raises(NoPlanError):
        solve(problem(tables, (40 * GIB + 1, 30 * GIB)))


def test_unequal_cache_factors_on_one_rank_are_solved_at_their_prices():
    def cached(factor, hbm):
        return [option(kernel="fused_uvm_caching", cache_factor=factor, hbm=hbm)]

    result = solve(problem({"long": cached(0.9, 90), "wide": cached(0.1, 100)}, (190,)))
    assert (result.status, result.peak_hbm_bytes) == ("optimal", 190)


def test_a_bound_above_a_valid_plans_cost_is_an_error(monkeypatch):
    given = problem({"a": [option(ms=2)], "b": [option(ms=1)], "c": [option(ms=1.5)]})
    with pytest.raises(
        PlanningError, match=r"bound on max_rank, 2\.6, is above a valid plan's 2\.5"
    ):
        make_result(given, solve(given).placements, 2.6, 0, True)

    monkeypatch.setattr(Bounder, "run", lambda *_: Proof(99.0))
    with pytest.raises(PlanningError, match="99, is above"):
        solve(given)


@pytest.mark.parametrize("goal", ["max_rank", "critical_path"])
def test_every_kind_of_rule_holds_at_scale(goal):
    rules = PlacementRules(
        pin={"t0": [3], "t1": range(8)},
        avoid={f"t{i}": [0, 1] for i in range(10, 60)},
        together=[["t2", "t3"], ["t4", "t5", "t6"]],
        same_host=[[f"t{i}" for i in range(60, 75)]],
        apart=[[f"t{i}" for i in range(100, 120)]],
        max_tables_per_rank=11,
        distinct_column_ranks=True,
    )
    given = dataclasses.replace(tight(300, 32), rules=rules, ranks_per_host=8)
    result = solve(given, objective=Objective(goal), solver=SolverOptions(gap=0.03))
    assert result.gap <= 0.03 and result.placements[0].ranks == (3,)


def test_a_limit_that_cannot_be_met_gives_the_least_possible():
    tables = {"a": [option(ms=5, hbm=1), option(ms=1, hbm=8)]}
    limited = solve(problem(tables), objective=Objective(limits={"peak_hbm": 4}))
    assert limited.objective_ms == 5
    with pytest.raises(
        NoPlanError, match=r"(?s)limit of 0\.500 ms on max_rank.*at least 1\.000 ms"
    ):
        solve(problem(tables), objective=Objective(limits={"max_rank": 0.5}))


def test_a_tolerance_that_is_used_shows_in_the_status():
    tables = {"a": [option(ms=1.04, hbm=1), option(ms=1, hbm=8)]}
    result = solve(problem(tables), objective=Objective(then=["peak_hbm"], tolerance=0.05))
    assert (result.peak_hbm_bytes, result.status) == (1, "within_tolerance")


def test_a_new_table_moves_nothing_even_with_no_work_for_the_later_goal():
    costs = [[1 + n % 7] for n in range(56)] + [[0.5]]
    bare = Problem.from_arrays(costs, [[1]] * len(costs), [100] * 8)
    # Each rank held seven tables of different costs, and rank 0 took one of rank 1's.
    stays = [Placement(0, (0 if n == 7 else n // 7,)) for n in range(56)]
    old = [
        dataclasses.replace(table, stay=stay, move_bytes=10)
        for table, stay in zip(bare.tables, stays, strict=False)
    ]
    gentle = Objective(then=["moved_bytes"], tolerance=0.05)
    grown = dataclasses.replace(bare, tables=(*old, bare.tables[-1]), objective=gentle)
    with tuned(later_goals_share=0):
        result = solve_with_work(grown, 12, SolverOptions())
    assert (result.moved_bytes, result.objective_ms) == (0, 29)


def test_the_plan_repeats_whichever_thread_is_first(monkeypatch):
    def plan_with_late(job):
        run = job.run
        with monkeypatch.context() as patch:
            patch.setattr(job, "run", lambda *given: time.sleep(0.02) or run(*given))
            return solve_with_work(tight(), 0.4).placements

    assert plan_with_late(Bounder) == plan_with_late(Improver)


def test_a_timeout_changes_no_work_and_the_options_set_it(monkeypatch):
    works, search = [], Stage.search

    def noting_work(stage, gap, stop, *others):
        works.append(stop.work)
        search(stage, gap, stop, *others)

    monkeypatch.setattr(Stage, "search", noting_work)
    given = first_goal_only(problem({"a": [option()]}))
    for settings in ({}, {"timeout_seconds": 1000}, {"solver": SolverOptions(work=7)}):
        solve(given, **settings)
    assert works[0] == works[1] != works[2] == 7


def test_counting_proves_that_too_many_large_tables_do_not_fit():
    tables = {f"t{n}": [option(ms=1 + n / 100, hbm=510 + n)] for n in range(65)}
    with pytest.raises(NoPlanError):
        solve_with_work(problem(tables, hbm=[1000] * 64), 1)


def test_without_a_plan_the_search_does_not_stall(monkeypatch):
    monkeypatch.setattr(Stage, "_offer", lambda *_: None)
    monkeypatch.setattr(Improver, "run", lambda _self, _known, stop: stop.count(stop.work))
    monkeypatch.setattr(Bounder, "run", lambda *_: Proof(0.0))
    search = Search(StoppingRule(5, Deadline(600, lambda: 0.0)), SolverOptions(gap=0.5))
    with pytest.raises(OutOfTimeError, match=r"raise SolverOptions\.work"):
        find_plan(problem({"a": [option()]}, objective=Objective(then=[])), search)
    assert search.stop.work_done == pytest.approx(5, abs=0.01)


@pytest.mark.parametrize(
    ("goal", "limit"), [("peak_hbm", 50 * 2**30 - 4000), ("max_rank", 5 - 5e-8)]
)
def test_a_limit_just_under_the_optimum_is_proved_out_of_reach(goal, limit):
    sizes = {"a": 3, "b": 3, "c": 2}
    tables = {name: [option(ms=n, hbm=n * 10 * 2**30)] for name, n in sizes.items()}
    given = problem(tables, hbm=[2**37] * 2, objective=Objective(goal, limits={goal: limit}))
    with pytest.raises(NoPlanError, match=f"{goal} is at least"):
        solve_with_work(given, 2, SolverOptions())
