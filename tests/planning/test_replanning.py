import dataclasses
import re
import warnings

import pytest
import torch.distributed.checkpoint as checkpoint
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import BoundsCheckMode, CacheAlgorithm, CacheParams, KeyValueParams

from ilp_planner import (
    ILPPlanLoader,
    InvalidInputError,
    Objective,
    PlanningWarning,
    SearchSpace,
    diff_plans,
    load_sharding_plan,
    save_plan,
)
from ilp_planner.adapter.read.building import build_model
from ilp_planner.files.tablelist import TableSpec, read_tables
from ilp_planner.planning import pipeline
from ilp_planner.planning.pricing import problem_of
from ilp_planner.problem.data import Placement
from ilp_planner.solver import stopping
from ilp_planner.solver.greedy import Greedy
from tests.support.gloo import CPU, batch_for, local_parts, loss_of, on_cpu, on_ranks
from tests.support.models import (
    DLRM_TABLES,
    GIB,
    Model,
    bag,
    cluster,
    gib_rows,
    only,
    plan_of,
    planner,
    sharders,
)

GENTLE = Objective(then=["moved_bytes"], tolerance=0.05)
ROW_WISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}


def plan_dlrm(tables, ranks=8, **arguments):
    model, constraints = build_model(tables)
    made = planner(
        cluster(ranks, 40 * GIB, host=8),
        constraints,
        batch_size=4096,
        **arguments,
    )
    return made.plan(model, sharders()), made.result


@pytest.fixture(scope="module")
def dlrm():
    tables = read_tables(DLRM_TABLES)
    return tables, *plan_dlrm(tables)


@pytest.mark.parametrize("kind", ["result", "plan"])
def test_a_small_new_table_moves_nothing(dlrm, kind):
    tables, plan, old = dlrm
    previous = old if kind == "result" else plan
    _, new = plan_dlrm([*tables, TableSpec("new", 1000, 128)], previous=previous, objective=GENTLE)
    diff = diff_plans(previous, new)
    assert (diff.moves, diff.added, diff.unchanged, new.moved_bytes) == ((), ("ebc.new",), 26, 0)


def test_removing_and_resizing_tables_moves_nothing(dlrm):
    tables, _, old = dlrm
    changed = [dataclasses.replace(tables[1], rows=50_000), tables[0], *tables[3:]]
    diff = diff_plans(old, plan_dlrm(changed, previous=old, objective=GENTLE)[1])
    assert (diff.moved_bytes, diff.removed) == (0, ("ebc.cat_2",))


def test_on_more_ranks_tables_stay_fused_and_the_diff_counts_what_moves(dlrm):
    tables, plan, old = dlrm

    def dense(result):
        return {table.name for table, option, _ in result.choices() if option.kernel == "dense"}

    new_plan, new = plan_dlrm(tables, 16, previous=old)
    assert (
        dense(new)
        == dense(old)
        != dense(plan_dlrm(tables, 16, previous=old, keep_checkpoints=False)[1])
    )
    assert (
        diff_plans(old, new).moved_bytes
        == diff_plans(plan, new_plan).moved_bytes
        == new.moved_bytes
        > 0
    )


def test_a_cache_of_another_size_moves_nothing():
    model = Model(ebc=[bag("a", gib_rows(4), 128)])
    cached = {"a": only("table_wise", kernels=["fused_uvm_caching"])}
    _, old = plan_of(model, cluster(2, 3 * GIB), cached, batch_size=512)
    arguments = {"search": SearchSpace(cache_sizes=True), "previous": old, "objective": GENTLE}
    entries, new = plan_of(model, cluster(2, 3 * GIB), cached, batch_size=512, **arguments)
    assert entries["a"].cache_params.load_factor > 0.6
    assert new.moved_bytes == diff_plans(old, new).moved_bytes == 0


def test_the_tables_that_must_change_are_named():
    model = Model(ebc=[bag("grown", 1000), bag("same", 1000)])
    _, old = plan_of(model, None, dict.fromkeys(["grown", "same"], only("data_parallel")))
    larger = Model(ebc=[bag("grown", gib_rows(1.5, 16)), bag("same", 1000)])
    with pytest.raises(
        PlannerError, match=r"checkpoint.*: ebc\.grown\. Pass keep_checkpoints=False"
    ):
        plan_of(larger, previous=old)


def test_the_column_width_is_kept_only_where_state_depends_on_it():
    model = Model(ebc=[bag("a", 1000, 128)])
    _, old = plan_of(model, None, {"a": only("column_wise", min_partition=32)})
    free = {"a": only("table_wise", "column_wise")}

    def width(fused_params):
        entries, _ = plan_of(model, cluster(1), free, fused_params, previous=old)
        return entries["a"].sharding_spec.shards[0].shard_sizes[1]

    assert (width(ROW_WISE), width(None)) == (32, 128)


def checkpoint_sums(tables, plan, world, folder, saved_tables=None):
    """Saves after one step, or else loads `saved_tables`. Returns the sum of each tensor."""

    def task(rank):
        given = sharders(**ROW_WISE)
        model = DistributedModelParallel(
            Model(**tables), device=CPU, plan=on_cpu(plan), sharders=given
        )
        if saved_tables is None:
            loss_of(model(batch_for(tables, rank))).backward()
        names = [config.name for config in (saved_tables or tables)["ebc"]]
        parts = {
            "model": model.state_dict(),
            "moments": model.fused_optimizer.state_dict()["state"],
        }
        state = {
            part: {key: value for key, value in some.items() if key.split(".")[-2] in names}
            for part, some in parts.items()
        }
        (checkpoint.load if saved_tables else checkpoint.save)(state, checkpoint_id=folder)
        moments = {f"{n}:{k}": v for n, s in state["moments"].items() for k, v in s.items()}
        return {
            name: sum(p.double().abs().sum().item() for p, _ in local_parts(value))
            / (1 if isinstance(value, ShardedTensor) else world)
            for name, value in (state["model"] | moments).items()
        }

    parts = on_ranks(world, task, host=2)
    return {name: sum(part.get(name, 0) for part in parts) for name in set().union(*parts)}


def restarted(path, tables, topology, constraints=None, **arguments):
    made = planner(topology, constraints, plan_loader=ILPPlanLoader(path, save=True), **arguments)
    return made.plan(Model(**tables), sharders(**ROW_WISE))


def test_a_checkpoint_from_2_ranks_loads_on_4(tmp_path):
    tables = {"ebc": [bag("wide", 400, 32), bag("rows", 900), bag("whole", 50), bag("tiny", 4)]}
    first = {
        "wide": only("column_wise", min_partition=8),
        "rows": only("row_wise"),
        "whole": only("table_wise"),
        "tiny": only("table_wise"),
    }
    old = restarted(tmp_path / "plan.json", tables, cluster(2), first)
    new = restarted(tmp_path / "plan.json", tables, cluster(4, host=2), batch_size=4096)
    saved = checkpoint_sums(tables, old, 2, tmp_path / "state")
    assert len(saved) == 8 and min(saved.values()) > 0
    assert checkpoint_sums(tables, new, 4, tmp_path / "state", tables) == pytest.approx(saved)


def test_a_checkpoint_loads_after_a_table_is_added(tmp_path):
    before, free = {"ebc": [bag("small", 10, 64)]}, {"batch_size": 512, "keep_training": False}
    after = {"ebc": [*before["ebc"], bag("new", 100_000, 64)]}
    old, new = (
        restarted(tmp_path / "plan.json", tables, cluster(2), **free) for tables in (before, after)
    )
    afresh = restarted(tmp_path / "other.json", after, cluster(2), **free)
    kernels = [plan.plan["ebc"]["small"].compute_kernel for plan in (old, new, afresh)]
    assert kernels == ["dense", "dense", "fused"]
    saved = checkpoint_sums(before, old, 2, tmp_path / "state")
    assert checkpoint_sums(after, new, 2, tmp_path / "state", before) == pytest.approx(saved)


def test_a_restart_with_one_more_table_moves_none_of_the_others(dlrm, tmp_path):
    tables, _, old = dlrm
    save_plan(old, tmp_path / "plan.json")
    loader = ILPPlanLoader(tmp_path / "plan.json")
    _, new = plan_dlrm([*tables, TableSpec("new", 100_000, 128)], plan_loader=loader)
    assert diff_plans(old, new).unchanged == 26


def test_a_plan_that_is_stale_or_for_another_objective_is_reused_with_both_figures(tmp_path):
    path, tables = tmp_path / "plan.json", {"ebc": [bag(n, 10**6, 128) for n in "abcd"]}
    arguments = {"batch_size": 4096, "topology": cluster(4, 8 * GIB)}
    plan = restarted(path, tables, **arguments)
    figures = r"Its \w+ is (\S+) ms, where a new plan has (\S+) ms"
    with pytest.warns(
        PlanningWarning, match=rf"plan\.json .*critical_path.*now max_rank.*{figures}"
    ):
        assert restarted(path, tables, objective=Objective("max_rank"), **arguments) == plan
    path.unlink()
    restarted(path, tables, **arguments)
    busy = {"a": only(pooling_factors=[50.0])}
    for _ in range(2):
        with pytest.warns(PlanningWarning, match="gone stale") as caught:
            assert restarted(path, tables, constraints=busy, **arguments) == plan
    now, best = next(filter(None, (re.search(figures, str(w.message)) for w in caught))).groups()
    assert float(now) > 2 * float(best)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patient = ILPPlanLoader(path, tolerance=float(now) / float(best))
        made = planner(
            constraints=busy,
            plan_loader=patient,
            objective=Objective(then=["max_rank"]),
            **arguments,
        )
        assert made.plan(Model(**tables), sharders(**ROW_WISE)) == plan
    assert not [one for one in caught if "reused" in str(one.message)]


@pytest.fixture
def saved(tmp_path):
    model = Model(
        ebc=[bag("big", gib_rows(30), 128), bag("cached", gib_rows(50), 128), bag("tiny", 4)]
    )
    constraints = {
        "big": only(
            "table_wise",
            kernels=["fused"],
            bounds_check_mode=BoundsCheckMode.FATAL,
            key_value_params=KeyValueParams(ps_hosts=(("a", 1),)),
        ),
        "cached": only(kernels=["fused_uvm_caching"], cache_params=CacheParams(CacheAlgorithm.LFU)),
        "tiny": only("data_parallel"),
    }
    made = planner(
        cluster(2, 40 * GIB), constraints, search=SearchSpace(cache_sizes=True), timeout_seconds=3
    )
    plan = made.plan(model, sharders())
    save_plan(made.result, tmp_path / "plan.json")
    return tmp_path / "plan.json", model, constraints, plan


def test_a_saved_plan_loads_back_equal_and_is_refused_where_it_does_not_fit(saved):
    path, model, _, plan = saved
    assert load_sharding_plan(path, model, sharders(), cluster(2, 40 * GIB)) == plan
    with pytest.raises(InvalidInputError, match=r"needs 3\d\.\d GiB of HBM, and has 24\.0 GiB"):
        load_sharding_plan(path, topology=cluster(2, 24 * GIB))
    with pytest.raises(InvalidInputError, match="it is for 2 ranks"):
        load_sharding_plan(path, topology=cluster(4, 40 * GIB))
    with pytest.raises(InvalidInputError, match=r"ebc\.tiny is 4 x 16.*absent in the model"):
        load_sharding_plan(path, Model(ebc=[bag("big", gib_rows(30), 128)]), sharders())


def test_a_restart_reuses_the_plan_while_it_fits(saved):
    path, model, constraints, plan = saved

    def restart(module, hbm, loader=ILPPlanLoader(path)):  # noqa: B008
        made = planner(cluster(2, hbm * GIB), constraints, plan_loader=loader)
        return made.plan(module, sharders()), made.result

    reused, result = restart(model, 40)
    assert reused == plan and "search" not in result.phase_seconds
    assert restart(model, 41)[0] == plan
    assert restart(model, 40, ILPPlanLoader(path.with_name("missing.json")))[0] != plan
    model.extra = Model(ebc=[bag("new")]).ebc
    assert set(restart(model, 40)[0].plan) == {"ebc", "extra"}


def test_the_stock_planner_loads_our_plan_file_and_it_serves_as_previous(tmp_path):
    model, path = Model(ebc=[bag("a", 10**5), bag("b", 10**4, 256)]), tmp_path / "plan.json"
    made = planner(cluster(4), {"a": only("table_row_wise")})
    plan = made.plan(model, sharders())
    save_plan(made.result, path)
    stock = EmbeddingShardingPlanner(cluster(4), plan_loader=ILPPlanLoader(path, cluster(4)))
    assert stock.plan(model, sharders()) == plan
    assert ILPPlanLoader(path, cluster(4, 1000)).load() is None
    assert (
        planner(cluster(4), previous=path, objective=Objective("moved_bytes")).plan(
            model, sharders()
        )
        == plan
    )


@pytest.fixture
def cut_after_pricing(monkeypatch):
    """Makes a timeout end just after pricing."""
    priced = []

    def deadline(seconds):
        priced.clear()
        if seconds is None:
            return stopping.Deadline()
        return stopping.Deadline(seconds, lambda: seconds * any(priced))

    monkeypatch.setattr(stopping, "deadline_in", deadline)
    monkeypatch.setattr(
        pipeline, "problem_of", lambda *given: priced.append(True) or problem_of(*given)
    )


def test_a_restart_with_a_new_table_gets_a_plan_if_pricing_ends_in_time(
    dlrm, tmp_path, cut_after_pricing
):
    tables, _, old = dlrm
    save_plan(old, tmp_path / "plan.json")
    loader = ILPPlanLoader(tmp_path / "plan.json")
    more = [*tables, TableSpec("new", 100_000, 128)]
    _, new = plan_dlrm(more, plan_loader=loader)
    assert len(new.placements) == 27 and not new.reproducible


def test_a_poor_plan_from_a_short_timeout_is_called_so_then_and_at_a_restart(
    tmp_path, cut_after_pricing, monkeypatch
):
    def on_rank_0(greedy, _):
        return tuple(Placement(0, (0,)) for _ in greedy.problem.tables)

    monkeypatch.setattr(Greedy, "plan", on_rank_0)
    path, tables = tmp_path / "plan.json", {"ebc": [bag(f"t{n}", 1000) for n in range(80)]}
    whole = {f"t{n}": only("table_wise", kernels=["fused"]) for n in range(80)}
    arguments = {"topology": cluster(4, 8 * GIB), "constraints": whole}
    with pytest.warns(PlanningWarning, match="timeout_seconds=7 left a wide gap") as caught:
        plan = restarted(path, tables, timeout_seconds=7, **arguments)
    assert caught.pop(PlanningWarning).filename == __file__
    for seconds, words in (7, "left a wide gap"), (None, "gone stale"):
        with pytest.warns(PlanningWarning, match=words):
            assert restarted(path, tables, timeout_seconds=seconds, **arguments) == plan
