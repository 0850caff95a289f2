"""The planner with no objective and no timeout."""

import dataclasses
import gc

import pytest
from torchrec.distributed.planner import EmbeddingShardingPlanner

from benchmarks.workloads import generate, load_cases
from ilp_planner import ILPPlanLoader, Objective, OutOfTimeError, SolverOptions
from ilp_planner.planning.default_goal import find_default_plan
from ilp_planner.planning.garbage import collecting_rarely
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.proposals import as_stock
from ilp_planner.planning.solving import with_plans
from ilp_planner.problem.data import Placement
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.variations import with_options
from ilp_planner.solver import search as searching
from ilp_planner.solver.search import check, insist_on_plan
from ilp_planner.solver.starting import start_search, start_untimed_search
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import option, problem
from tests.support.stopping import solve_with_work

DEFAULT = {"objective": None, "timeout_seconds": None}


def test_a_long_critical_path_becomes_the_goal_and_stays_it(tmp_path, deadline_has_passed, recwarn):
    loader = ILPPlanLoader(tmp_path / "plan.json", save=True)
    made, *model = load_cases()["dlrm_16x40"].planner(**DEFAULT, plan_loader=loader)
    plan, first = made.plan(*model), made.result
    assert (first.goal, first.reproducible) == ("critical_path", True)
    assert first.critical_path_ms < 1.1 * first.max_rank_ms
    assert made.evaluate(plan, *model).bound == first.lower_bound_ms
    assert made.plan(*model) == plan and made.result.goal == "critical_path"
    assert not [one for one in recwarn if "reused" in str(one.message)]


@pytest.mark.parametrize("pressure", [0.4, 1.3])
def test_stocks_plan_is_found_without_partitioning_every_proposal(pressure):
    request = generate(1, 8, 4, pressure, 1.5).request()
    catalog = catalog_of(request)
    given = problem_of(request, catalog)
    stock = EmbeddingShardingPlanner(
        request.topology, request.batch_size, constraints=request.constraints
    )
    plans = [stock.plan(request.module, request.sharders)]
    plans += as_stock(catalog, given, StoppingRule(10), float("inf"))
    given, plans = with_plans(request, catalog, given, plans)
    real, found = (PlanLoads(given, plan).value(MAX_RANK) for plan in plans)
    assert found == pytest.approx(real)
    assert as_stock(catalog, given, StoppingRule(10), 0.999 * real) == []


def trade_off(*figures):
    """Two tables on two ranks, of which one has the forward and backward times swapped."""

    def timed(forward, backward):
        one = option()
        run = dataclasses.replace(one.runs[0], fwd_compute_ms=forward, bwd_compute_ms=backward)
        return dataclasses.replace(one, runs=(run,))

    # Such a pair has this max_rank and critical path.
    halves = [(path / 2, most - path / 2) for most, path in figures]
    tables = {"a": [timed(f, b) for f, b in halves], "b": [timed(b, f) for f, b in halves]}
    return problem(tables, (10, 10))


@pytest.mark.parametrize(
    ("figures", "stock", "goal", "expected"),
    [
        ([(100, 108), (103, 104)], None, "max_rank", (100, 108)),
        ([(100, 112), (103, 104)], None, "critical_path", (103, 104)),
        ([(100, 108), (103, 104)], 1, "critical_path", (103, 104)),
        ([(100, 130), (101, 120), (110, 110)], 0, "critical_path", (101, 120)),
    ],
)
def test_the_goal_follows_the_ten_percent_rule_and_stock_comes_first(
    figures, stock, goal, expected, recwarn
):
    given, search = trade_off(*figures), start_untimed_search(2, 2, SolverOptions())
    theirs = None if stock is None else (Placement(stock, (0,)), Placement(stock, (1,)))
    result = check(find_default_plan(given, search, [], lambda _: theirs), search)
    assert (result.goal, result.problem.objective) == (goal, Objective(goal))
    assert (result.max_rank_ms, result.critical_path_ms) == pytest.approx(expected)
    least = min(pair[goal == CRITICAL_PATH.name] for pair in figures)
    told = [str(one.message) for one in recwarn if "stock planner's" in str(one.message)]
    assert len(told) == (stock == 0)
    assert all("critical_path of 120.000 ms, where another has 110.000 ms" in one for one in told)
    assert result.lower_bound_ms == pytest.approx(least, rel=2e-3)
    assert (
        max(
            step.bound for step in result.history if step.goal == goal and step.phase == "searching"
        )
        <= least
    )


def test_with_prefetching_stock_is_looked_at_whatever_its_max_rank():
    fetching = option(ms=90)
    run = dataclasses.replace(fetching.runs[0], prefetch_ms=50)
    tables = {"a": [option(ms=100), dataclasses.replace(fetching, runs=(run,))]}
    given, search = problem(tables, (10,)), start_untimed_search(1, 1, SolverOptions())
    stock = (Placement(1, (0,)),)
    found = find_default_plan(given, search, [], lambda below: stock if below > 140 else None)
    assert check(found, search).critical_path_ms == 90


def test_a_plan_that_caught_up_with_stock_is_not_stale_on_slightly_larger_devices(
    tmp_path, recwarn
):
    case, loader = generate(64, 8, 16, 1.3, 2.5), ILPPlanLoader(tmp_path / "plan.json", save=True)
    for more in (0, 0.01):
        larger = dataclasses.replace(case, hbm_gib=case.hbm_gib + more)
        made, *model = larger.planner(**DEFAULT, plan_loader=loader)
        made.plan(*model)
        assert made.result.gap > 0.1
    assert not [one for one in recwarn if "stale" in str(one.message)]


@pytest.mark.parametrize("is_timed", [False, True])
@pytest.mark.parametrize(("needed", "is_found"), [(10, True), (100, False)])
def test_a_search_goes_on_far_longer_for_a_first_plan(monkeypatch, needed, is_found, is_timed):
    search, real = start_untimed_search(2, 2, SolverOptions()), searching.find_plan
    search = start_search(5, SolverOptions()) if is_timed else search

    def hard(given, within, starts=(), *others, **named):
        if not starts and within.stop.work < needed * search.stop.work:
            raise OutOfTimeError("Out of time")
        return real(given, within, starts, *others, **named)

    monkeypatch.setattr(searching, "find_plan", hard)
    given = trade_off((100, 108))
    if is_found:
        assert check(insist_on_plan(given, search), search).max_rank_ms == pytest.approx(100)
    else:
        with pytest.raises(OutOfTimeError, match="84 times the usual work"):
            insist_on_plan(given, search)


def test_the_garbage_collector_is_left_as_it_was_even_after_an_error():
    usual = gc.get_threshold()
    with pytest.raises(OutOfTimeError), collecting_rarely():
        assert gc.get_threshold()[0] > usual[0]
        raise OutOfTimeError("Out of time")
    assert gc.get_threshold() == usual


def test_on_full_hosts_the_search_is_no_worse_than_splitting_every_table_by_hosts():
    request = generate(116, 24, 16, 2.5, 1.5).request(objective=Objective("critical_path", []))
    given = problem_of(request, catalog_of(request))
    by_hosts = with_options(given, lambda _, one: one.layout in ("whole_hosts", "every_rank"))
    free, narrow = (solve_with_work(one, 1.5).objective_ms for one in (given, by_hosts))
    assert free <= 1.01 * narrow


@pytest.mark.parametrize(
    ("tables", "ranks", "work"), [(40, 8, 3), (1000, 128, 8), (900, 64, 8), (2000, 228, 11)]
)
def test_the_default_work_levels_off_until_a_model_is_very_large(tables, ranks, work):
    assert start_untimed_search(tables, ranks, SolverOptions()).stop.work == pytest.approx(work)
