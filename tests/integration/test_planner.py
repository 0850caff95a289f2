import copy
import inspect
import logging
import warnings

import pytest
import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.perf_models import NoopPerfModel, NoopStorageModel
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.stats import EmbeddingStats, _calculate_critical_path
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PerfModel, PlannerError, Stats
from torchrec.distributed.types import BoundsCheckMode, CacheParams, KeyValueParams
from torchrec.types import DataType

from ilp_planner import ILPShardingPlanner, Objective, OutOfTimeError, PlanningWarning
from tests.support.models import (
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

WHOLE = only("table_wise", kernels=["fused"])


def mixed_model(count=8):
    tables = [bag(f"t{i}", 10 ** (2 + i % 5), 64 * (1 + i % 4)) for i in range(count)]
    constraints = {f"t{i}": only(pooling_factors=[1.0 + 7 * (i % 3)]) for i in range(count)}
    return Model(ebc=tables), constraints


def test_it_takes_the_stock_arguments_in_the_stock_order():
    ours = list(inspect.signature(ILPShardingPlanner).parameters)
    stock = list(inspect.signature(EmbeddingShardingPlanner).parameters)
    assert ours[: len(stock)] == stock
    assert isinstance(planner(), EmbeddingShardingPlanner)


def test_it_packs_what_greedy_cannot():
    sizes = dict(zip("abcde", (3, 3, 2, 2, 2), strict=True))
    model = Model(ebc=[bag(name, gib_rows(size), 128) for name, size in sizes.items()])
    entries, result = plan_of(model, cluster(2, 6.1 * GIB), dict.fromkeys(sizes, WHOLE))
    held = [sorted(sizes[n] for n in sizes if entries[n].ranks == [rank]) for rank in (0, 1)]
    assert sorted(held) == [[2, 2, 2], [3, 3]]
    assert result.status == "optimal"


def test_both_estimates_are_torchrecs_own_and_no_worse_than_stock():
    model, constraints = mixed_model()
    topology = cluster(4, GIB / 4, host=2)
    ours = ILPShardingPlanner(topology, 512, constraints=constraints, timeout_seconds=5)
    stock = EmbeddingShardingPlanner(
        topology, 512, proposer=GreedyProposer(), constraints=constraints
    )
    ours.plan(model, sharders())
    stock.plan(model, sharders())
    chosen, rate = ours.get_selected_options(), NoopPerfModel(topology).rate
    assert ours.result.max_rank_ms == pytest.approx(rate(chosen))
    assert ours.result.critical_path_ms == pytest.approx(_calculate_critical_path(chosen).total())
    assert ours.result.max_rank_ms <= rate(stock._best_plan)


def test_a_dim_of_6_that_cannot_be_replicated_says_to_pad():
    with pytest.raises(PlannerError, match=r"(?s)No plan exists.*ebc\.odd.*from 6 to 8"):
        plan_of(Model(ebc=[bag("odd", 10**8, 6)]))


def test_a_misspelt_constraint_warns_with_both_names():
    with pytest.warns(UserWarning, match="'usr_id'.*'user_id'"):
        plan_of(Model(ebc=[bag("user_id")]), constraints={"usr_id": WHOLE})


def test_a_type_that_the_device_lacks_is_named_with_what_is_offered():
    with pytest.raises(PlannerError, match=r"ebc\.a allow only row_wise.*cpu.*table_wise"):
        plan_of(Model(ebc=[bag("a")]), cluster(device="cpu"), {"a": only("row_wise")})


def test_a_kernel_that_the_type_lacks_is_named_with_what_is_offered():
    with pytest.raises(PlannerError, match=r"ebc\.a allow only the kernels fused.*offers dense"):
        plan_of(Model(ebc=[bag("a")]), None, {"a": only("data_parallel", kernels=["fused"])})


def test_no_tables_give_an_empty_plan():
    made = planner()
    assert made.plan(nn.Linear(4, 4), sharders()).plan == {}
    assert (made.result.objective_ms, made.result.gap, made.result.status) == (0, 0, "optimal")
    assert made.result.tensor_parallel_stats[0].total_parameters == 20


def test_one_rank_holds_everything():
    entries, _ = plan_of(Model(ebc=[bag("a"), bag("b")]), cluster(1))
    assert [entry.ranks for entry in entries.values()] == [[0], [0]]


@pytest.mark.parametrize("full", [0, 2])
def test_a_rank_with_no_room_left_is_planned_around(full):
    model, hbm = Model(ebc=[bag("a"), bag("b"), bag("c")]), [GIB] * 3
    hbm[full] = 1000
    reservation = HeuristicalStorageReservation(0.1, dense_tensor_estimate=10**6)
    entries, _ = plan_of(model, cluster(3, hbm), storage_reservation=reservation)
    assert all(full not in entry.ranks for entry in entries.values())


def test_hosts_of_unequal_size_get_no_host_wide_types():
    model, constraints = mixed_model(4)
    _, result = plan_of(model, cluster(6, host=4), constraints, batch_size=512)
    offered = {option.sharding_type for table in result.problem.tables for option in table.options}
    assert offered == {"table_wise", "column_wise", "row_wise", "data_parallel"}


@pytest.mark.parametrize("value", [0, float("nan"), -1.0])
@pytest.mark.parametrize("field", ["hbm_mem_bw", "intra_host_bw", "inter_host_bw"])
def test_a_bad_bandwidth_is_named(field, value):
    with pytest.raises(PlannerError, match=f"Topology.{field} is {value}"):
        plan_of(Model(ebc=[bag("a")]), cluster(**{field: value}))


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"pooling_factors": [float("nan")]}, "pooling_factors of table ebc.a"),
        ({"pooling_factors": [1, 2], "batch_sizes": [4]}, "batch_sizes of table ebc.a has 1"),
        ({"device_group": "cpu"}, "ebc.a has device_group 'cpu'"),
    ],
)
def test_a_bad_or_unsupported_constraint_is_named(fields, words):
    with pytest.raises(PlannerError, match=words):
        plan_of(Model(ebc=[bag("a")]), constraints={"a": ParameterConstraints(**fields)})


def test_runtime_settings_go_from_the_constraint_into_the_plan():
    settings = {
        "cache_params": CacheParams(load_factor=0.3),
        "enforce_hbm": False,
        "stochastic_rounding": False,
        "bounds_check_mode": BoundsCheckMode.FATAL,
        "output_dtype": DataType.FP16,
        "key_value_params": KeyValueParams(l2_cache_size=2),
    }
    entries, _ = plan_of(Model(ebc=[bag("a")]), None, {"a": ParameterConstraints(**settings)})
    assert {name: getattr(entries["a"], name) for name in settings} == settings


def test_key_value_shards_fill_ssd_and_take_distinct_ranks():
    model = Model(ebc=[bag("a", gib_rows(3, 256), 256), bag("b", 100, 128)])
    constraints = {
        "a": only("column_wise", kernels=["key_value"]),
        "b": only("table_wise", pooling_factors=[10.0**5]),
    }
    entries, result = plan_of(model, cluster(2, ssd_cap=4 * GIB), constraints)
    assert sorted(entries["a"].ranks) == [0, 1]
    assert result.rank_loads[0].ssd_bytes >= 1.5 * GIB
    with pytest.raises(PlannerError, match="of SSD"):
        plan_of(model, cluster(2, ssd_cap=GIB), constraints)


def test_tables_of_one_name_in_two_modules_are_planned_apart():
    model = Model(ebc=[bag("a", gib_rows(0.7), 128)], other=[bag("a", gib_rows(0.6), 128)])
    plan = planner(cluster(2), {"a": WHOLE}).plan(model, sharders()).plan
    assert plan["ebc"]["a"].ranks != plan["other"]["a"].ranks


def test_the_callers_objects_are_unchanged():
    model, constraints = mixed_model(4)
    constraints["t0"].cache_params = CacheParams(load_factor=0.5)
    topology, kept = cluster(4, host=2), copy.deepcopy(constraints)
    enumerator = EmbeddingEnumerator(topology, 4, constraints)
    offered, used = enumerator.enumerate(model, given := sharders()), repr(topology)
    for own in (None, enumerator):
        plan = planner(topology, constraints, enumerator=own).plan(model, given)
        plan.plan["ebc"]["t0"].cache_params.load_factor = 0.9
    assert (constraints, repr(topology)) == (kept, used)
    assert list(map(hash, enumerator.enumerate(model, given))) == list(map(hash, offered))


def test_a_custom_estimator_sees_every_shard_and_sets_the_prices():
    class SecondShardIsSlow(EmbeddingPerfEstimator):
        def estimate(self, options, *args, **kwargs):
            super().estimate(options, *args, **kwargs)
            for option in options:
                for position, shard in enumerate(option.shards):
                    shard.perf.fwd_compute += 5 if position == 1 else 0

    topology, constraints = cluster(3), {"a": only("row_wise")}
    estimators = [SecondShardIsSlow(topology), EmbeddingStorageEstimator(topology)]
    enumerator = EmbeddingEnumerator(topology, 4, constraints, estimators)
    _, result = plan_of(Model(ebc=[bag("a", 99)]), topology, constraints, enumerator=enumerator)
    assert [round(load.total_ms) for load in result.rank_loads] == [0, 5, 0]


def test_a_custom_enumerators_uneven_rows_are_split_and_priced_again():
    topology, constraints = cluster(2, [GIB, 3 * GIB]), {"a": only("row_wise")}
    enumerator = EmbeddingEnumerator(topology, 4, constraints)
    model = Model(ebc=[bag("a", 1000)])
    custom = plan_of(model, topology, constraints, enumerator=enumerator)[1]
    assert custom.rank_loads == plan_of(model, topology, constraints)[1].rank_loads


def test_a_given_proposer_and_partitioner_are_run():
    calls = []

    class Counting(GreedyPerfPartitioner):
        def partition(self, *args, **kwargs):
            calls.append(1)
            return super().partition(*args, **kwargs)

    model, constraints = mixed_model(4)
    made = planner(cluster(4), constraints, proposer=GreedyProposer(), partitioner=Counting())
    made.plan(model, sharders())
    stock = EmbeddingShardingPlanner(
        cluster(4), 4, proposer=GreedyProposer(), constraints=constraints
    )
    stock.plan(model, sharders())
    first = next(step.best for step in made.result.history if step.best)
    assert calls and first <= NoopPerfModel(cluster(4)).rate(stock._best_plan) * (1 + 1e-9)


def test_the_storage_model_means_peak_hbm_and_others_are_refused():
    class Mine(PerfModel):
        def rate(self, plan):
            return 0.0

    _, result = plan_of(Model(ebc=[bag("a")]), performance_model=NoopStorageModel(cluster()))
    assert (result.goal, result.objective_bytes) == ("peak_hbm", result.peak_hbm_bytes)
    assert result.objective_ms is None
    with pytest.raises(PlannerError, match=r"Mine.*Objective"):
        planner(performance_model=Mine())


def move_to(rank):
    def callback(options):
        for option in options:
            option.shards[0].rank = rank
        return options

    return callback


def test_what_callbacks_change_is_in_the_plan_and_the_result():
    model, constraints = Model(ebc=[bag("a"), bag("b")]), dict.fromkeys("ab", WHOLE)
    entries, result = plan_of(model, None, constraints, callbacks=[move_to(1)])
    assert [entry.ranks for entry in entries.values()] == [[1], [1]]
    assert result.rank_loads[0].total_ms == 0 and result.gap == pytest.approx(0.5, abs=1e-3)


def test_a_callback_that_breaks_the_plan_is_an_error():
    model = Model(ebc=[bag(name, gib_rows(0.7), 128) for name in "ab"])
    with pytest.raises(PlannerError, match=r"callbacks.*rank 1 needs 1\.4 GiB of HBM"):
        plan_of(model, None, dict.fromkeys("ab", WHOLE), callbacks=[move_to(1)])


def test_torchrecs_stats_work_on_the_plan():
    model, constraints = mixed_model(4)
    stats = EmbeddingStats()
    plan_of(model, cluster(4, host=2), constraints, stats=stats)
    assert any("ebc.t3" in line for line in stats._stats_table)


def test_a_users_stats_can_ask_the_planner_about_its_plan():
    class Asking(Stats):
        def log(self, best_plan, **_):
            seen.extend([made.get_selected_options() is best_plan, len(made.get_search_space())])

    seen, made = [], planner(None, {"a": WHOLE}, stats=Asking())
    made.plan(Model(ebc=[bag("a")]), sharders())
    assert seen == [True, 1]


def test_default_stats_run_only_when_something_logs_them(caplog):
    made = planner()
    made.plan(Model(ebc=[bag("a")]), sharders())
    assert not made._stats[0]._stats_table
    with caplog.at_level(logging.INFO):
        made.plan(Model(ebc=[bag("a")]), sharders())
    assert "Planner Statistics" in caplog.text and "gap" in caplog.text


def test_tensor_parallel_stats_count_dense_and_replicated_parameters():
    model = Model(ebc=[bag("rows", 100, 16), bag("copies", 10, 16)])
    model.dense = nn.Linear(10, 4, device=torch.device("meta"))
    constraints = {"rows": only("row_wise"), "copies": only("data_parallel")}
    _, result = plan_of(model, cluster(4), constraints)
    stats = result.tensor_parallel_stats[3]
    assert (stats.tp_rank, stats.tp_world_size) == (3, 4)
    assert (stats.total_parameters, stats.sharded_parameters) == (1600 + 160 + 44, 1600)
    assert stats.memory_reduction_ratio == pytest.approx(1 - (400 + 160 + 44) / 1804)
    assert stats.communication_overhead_ms == result.rank_loads[3].comms_ms > 0


def test_the_result_prints_briefly_on_a_large_cluster():
    model, constraints = mixed_model(3)
    lines = str(plan_of(model, cluster(1024, host=8), constraints, timeout_seconds=3)[1]).split(
        "\n"
    )
    assert len(lines) < 25 and max(map(len, lines)) <= 100


def test_default_pooling_warns_and_measured_pooling_does_not():
    model = Model(ebc=[bag("a")])
    with pytest.warns(PlanningWarning, match="default pooling factor.*constraints_from_batches"):
        plan_of(model)
    with warnings.catch_warnings():
        warnings.simplefilter("error", PlanningWarning)
        plan_of(model, None, {"a": only(pooling_factors=[3.0])})


def test_running_out_of_time_is_not_called_no_plan(deadline_has_passed):
    model, constraints = mixed_model(40)
    with pytest.raises(PlannerError, match=r"Out of time.*timeout_seconds=20 .*pricing") as raised:
        plan_of(model, None, constraints)
    assert isinstance(raised.value.__cause__, OutOfTimeError)
    assert "no plan exists" not in str(raised.value).lower()


def test_a_changed_model_is_priced_afresh():
    made, model = planner(), Model(ebc=[bag("a")])
    made.plan(model, given := sharders())
    model.other = Model(ebc=[bag("b")]).ebc
    assert set(made.plan(model, given).plan) == {"ebc", "other"}


def test_optional_costs_count_in_the_objective_and_not_in_torchrecs_figures():
    model, constraints = Model(ebc=[bag("a")]), {"a": only("row_wise", pooling_factors=[50.0])}
    plain = plan_of(model, None, constraints)[1]
    objective = Objective(input_dist=True, shard_overhead_ms=0.25)
    result = plan_of(model, None, constraints, objective=objective)[1]
    whole_table = next(result.choices())[1].runs[0].input_dist_ms
    assert result.max_rank_ms == plain.max_rank_ms
    assert result.objective_ms == pytest.approx(
        plain.max_rank_ms + 0.25 + whole_table / 2, rel=1e-9
    )


def test_the_planners_context_hashes_as_the_stock_planners_does():
    def context_hash(make, rows):
        made = make(cluster(2), 4)
        made.plan(Model(ebc=[bag("a", rows)]), sharders())
        return made.hash_planner_context_inputs()

    ours = context_hash(ILPShardingPlanner, 100)
    assert (
        context_hash(EmbeddingShardingPlanner, 100) == ours != context_hash(ILPShardingPlanner, 200)
    )
