"""The planner with no objective and no timeout."""

import gc
from dataclasses import replace

import pytest
import torch
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams

from ilp_planner import (
    ILPPlanLoader,
    ILPProposer,
    Objective,
    OutOfTimeError,
    SearchSpace,
    Setup,
    SolverOptions,
    plan_tables,
    save_plan,
    size_cluster,
    solve,
)
from ilp_planner.planning.garbage import collecting_rarely
from ilp_planner.solver import search as searching
from ilp_planner.solver import stopping
from ilp_planner.solver.search import check, insist_on_plan
from ilp_planner.solver.starting import start_search
from tests.support.models import GIB, Model, bag, cluster, gib_rows, only, plan_of, sharders
from tests.support.problems import option, problem
from tests.support.samples import TABLES

MODEL = Model(ebc=[bag("a", 5000), bag("b", 90)])
PREFETCHING = {"prefetch_pipeline": True}
STATISTICS = CacheParams(stats=EmbeddingOffloadStats(0.5, 10**5, torch.ones(100), 10**6))


@pytest.mark.parametrize(
    ("objective", "goal"),
    [
        (None, "critical_path"),
        (Objective(then=["peak_hbm"]), "critical_path"),
        (Objective(then=["max_rank"]), "critical_path"),
        (Objective(then=["critical_path"]), "max_rank"),
        (Objective("max_rank"), "max_rank"),
    ],
)
def test_a_model_is_planned_for_its_critical_path_unless_a_goal_is_stated(objective, goal):
    assert plan_of(MODEL, objective=objective)[1].goal == goal


def test_the_commands_do_so_too_and_problems_and_plug_ins_keep_max_rank():
    assert plan_tables(TABLES, Setup(2, "40GiB")).result.goal == "critical_path"
    assert solve(problem({"a": [option()]})).goal == "max_rank"
    EmbeddingShardingPlanner(cluster(), 4, proposer=(own := ILPProposer())).plan(MODEL, sharders())
    assert own.result.goal == "max_rank"


def test_a_restart_keeps_the_goal_of_the_saved_plan(tmp_path, recwarn):
    entries, old = plan_of(MODEL, objective=Objective("max_rank"))
    save_plan(old, tmp_path / "plan.json")
    again, new = plan_of(MODEL, plan_loader=ILPPlanLoader(tmp_path / "plan.json"))
    assert (again, new.goal) == (entries, "max_rank")
    assert not [one for one in recwarn if "reused" in str(one.message)]


@pytest.mark.parametrize("cache", [None, STATISTICS])
@pytest.mark.parametrize("sizes", [False, True])
def test_under_prefetching_no_table_is_cached_that_fits_in_hbm(cache, sizes):
    model = Model(ebc=[bag(f"t{n}", gib_rows(1 + n / 10), 128) for n in range(8)])
    constraints = {f"t{n}": only(cache_params=cache) for n in range(8)}
    arguments = {"batch_size": 4096, "search": SearchSpace(cache_sizes=sizes)}
    entries, _ = plan_of(model, cluster(2, 8 * GIB), constraints, PREFETCHING, **arguments)
    assert {entry.compute_kernel for entry in entries.values()} == {"fused"}


def cached_costs(cache):
    """Returns the results for one cached table, by default and with the critical path stated."""
    model = Model(ebc=[bag("a", gib_rows(2), 128)])
    given = cluster(1), {"a": only(kernels=["fused_uvm_caching"], cache_params=cache)}
    goals = None, Objective("critical_path")
    return [plan_of(model, *given, PREFETCHING, objective=goal)[1] for goal in goals]


def test_the_default_goal_counts_prefetching_and_a_stated_one_is_torchrecs():
    default, stated = cached_costs(replace(STATISTICS, load_factor=0.2))
    prefetch_ms = default.rank_loads[0].prefetch_ms
    assert prefetch_ms > 0 and stated.objective_ms == stated.critical_path_ms
    assert default.objective_ms == pytest.approx(default.critical_path_ms + prefetch_ms)


@pytest.mark.parametrize(("cache", "missed_rows"), [(STATISTICS, 0.8 * 10**5), (None, 0.8 * 4)])
def test_misses_that_torchrec_leaves_free_cost_their_bytes_over_the_link(cache, missed_rows):
    default, stated = cached_costs(cache)
    fetching_ms = missed_rows * 128 * 4 / cluster(1).hbm_to_ddr_mem_bw
    assert default.objective_ms - default.critical_path_ms == pytest.approx(fetching_ms, rel=0.02)
    assert default.max_rank_ms == stated.max_rank_ms == pytest.approx(stated.objective_ms)


@pytest.mark.parametrize("objective", [None, Objective(then=["critical_path"])])
def test_a_table_is_split_rather_than_cached_whole_under_prefetching(objective):
    model = Model(ebc=[bag("a", gib_rows(6), 128), bag("b", gib_rows(0.5), 128)])
    limits = {n: only("table_wise", "row_wise", pooling_factors=[20.0]) for n in "ab"}
    entries, _ = plan_of(
        model, cluster(4, 4 * GIB), limits, PREFETCHING, batch_size=4096, objective=objective
    )
    assert (entries["a"].sharding_type, entries["a"].compute_kernel) == ("row_wise", "fused")


def test_no_way_in_sets_a_deadline_by_default(monkeypatch):
    asked = []
    monkeypatch.setattr(stopping, "deadline_in", lambda s: asked.append(s) or stopping.Deadline())
    solve(plan_tables(TABLES, Setup(2, "40GiB")).result.problem)
    size_cluster(TABLES, Setup(hbm="40GiB"))
    EmbeddingShardingPlanner(cluster(), 4, proposer=ILPProposer()).plan(MODEL, sharders())
    assert set(asked) == {None}


@pytest.mark.parametrize(("needed", "is_found"), [(10, True), (100, False)])
def test_a_search_goes_on_far_longer_for_a_first_plan(monkeypatch, needed, is_found):
    search, real = start_search(2, 2, SolverOptions()), searching.find_plan

    def hard(given, within, starts=(), *others):
        if not starts and within.stop.work < needed * search.stop.work:
            raise within.stop.deadline.error("searching")
        return real(given, within, starts, *others)

    monkeypatch.setattr(searching, "find_plan", hard)
    given = problem({"a": [option(ms=100)]})
    if is_found:
        assert check(insist_on_plan(given, search), search).max_rank_ms == pytest.approx(100)
    else:
        with pytest.raises(OutOfTimeError, match=r"raise SolverOptions\.work"):
            insist_on_plan(given, search)


def test_the_garbage_collector_is_left_as_it_was_even_after_an_error():
    usual = gc.get_threshold()
    with pytest.raises(OutOfTimeError), collecting_rarely():
        assert gc.get_threshold()[0] > usual[0]
        raise OutOfTimeError("Out of time")
    assert gc.get_threshold() == usual
