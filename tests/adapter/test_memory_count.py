"""Every way to a plan goes by the peak of a step. tests/peak holds that against real steps."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torchrec import DataType
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.storage_reservations import (
    FixedPercentageStorageReservation,
    HeuristicalStorageReservation,
)
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    ILPPartitioner,
    ILPPlanLoader,
    ILPProposer,
    InvalidInputError,
    TracedStorageReservation,
    load_plan,
    load_sharding_plan,
    save_plan,
    solve,
    verify_plan,
)
from tests.adapter.test_training import stock_plan
from tests.integration.test_plugins import stock
from tests.support.dense import Deep, with_sparse
from tests.support.gloo import on_ranks
from tests.support.models import (
    GIB,
    Model,
    bag,
    cluster,
    only,
    plan_of,
    planner,
    sequence,
    sharders,
)

REPLICATED, WHOLE = {"a": only("data_parallel")}, only("table_wise", kernels=["fused"])


def needed(result):
    return result.peak_hbm_bytes + result.problem.ranks[0].batch_hbm_bytes


@pytest.mark.parametrize(
    ("optimizer", "copies"),
    [(None, 6), ("adam", 6), ("adagrad", 5), ("sgd", 3), (lambda w: torch.optim.SGD(w, 1, 0.9), 5)],
)
def test_a_replica_holds_its_gradient_its_bucket_and_the_dense_state(optimizer, copies):
    model = Model(ebc=[bag("a", 10**6)])
    _, result = plan_of(model, cluster(2), REPLICATED, dense_optimizer=optimizer)
    assert result.peak_hbm_bytes == pytest.approx(copies * 10**6 * 16 * 4, rel=1e-4)


def test_six_long_sequences_are_not_all_replicated():
    model = Model(ec=[sequence(f"t{n}", 5 * 10**6, 256) for n in range(6)])
    constraints = {f"t{n}": only(pooling_factors=[8000.0]) for n in range(6)}
    made = planner(cluster(16, 80 * GIB, 8), constraints, batch_size=256, dense_optimizer="sgd")
    problem = made.build_problem(model, sharders())
    replicas = [o for t in problem.tables for o in t.options if o.sharding_type == "data_parallel"]
    assert sum(o.runs[0].hbm_bytes - o.runs[0].buffer_bytes for o in replicas) == pytest.approx(
        86 * GIB, rel=0.01
    )
    made.plan(model, sharders())
    assert sum(option.kernel == "dense" for _, option, _ in made.result.choices()) < 3
    assert needed(made.result) <= 80 * GIB


def test_every_feature_has_buffers_whether_or_not_its_pooling_is_listed():
    model, found = Model(ebc=[bag("a", 10**6, 128, [f"f{n}" for n in range(100)])]), []
    for factors in ([1.0], [1.0] * 100):
        constraints = {"a": only("table_wise", kernels=["fused"], pooling_factors=factors)}
        found.append(plan_of(model, cluster(8, 80 * GIB), constraints, batch_size=8192)[1])
    outputs = 100 * 8192 * 8 * 128 * 4
    assert found[0].peak_hbm_bytes == found[1].peak_hbm_bytes > 1.8 * outputs


def test_buffers_go_by_the_outputs_dtype_and_an_empty_bag_has_a_row():
    def buffers(pooling=1e-4, weights=DataType.FP32, **fields):
        model = Model(ebc=[bag("a", 100, 512, data_type=weights)])
        given = only("table_wise", kernels=["fused"], pooling_factors=[pooling], **fields)
        return needed(plan_of(model, cluster(2), {"a": given}, batch_size=8192)[1])

    assert buffers() == pytest.approx(buffers(pooling=1.0), rel=0.02)
    assert buffers() == pytest.approx(buffers(weights=DataType.FP16), rel=0.01)
    assert buffers(output_dtype=DataType.FP16) == pytest.approx(buffers() / 2, rel=0.01)


def test_a_replica_that_has_grown_is_not_reused_loaded_or_called_valid(tmp_path, caplog):
    path, topology = tmp_path / "plan.json", cluster(2, 16 * GIB)
    small, grown = (Model(ebc=[bag("a", rows, 128)]) for rows in (50, 20 * 10**6))
    save_plan(plan_of(small, topology, REPLICATED)[1], path)
    with pytest.raises(PlannerError, match="Pass keep_checkpoints=False"):
        plan_of(grown, topology, plan_loader=ILPPlanLoader(path))
    entries, _ = plan_of(grown, topology, plan_loader=ILPPlanLoader(path), keep_checkpoints=False)
    assert entries["a"].sharding_type != "data_parallel" and "needs 57.2 GiB" in caplog.text
    theirs = stock_plan({"ebc": [bag("a", 20 * 10**6, 128)]}, topology, REPLICATED)
    assert "rank 0 needs 57.2 GiB" in planner(topology).evaluate(theirs, grown).faults[0]


def test_an_old_file_opens_as_it_was_saved_and_is_loaded_by_the_real_count(tmp_path):
    model, path = Model(ebc=[bag("a", 2**21, 128)]), tmp_path / "plan.json"
    problem = planner(cluster(2, 2 * GIB), REPLICATED).build_problem(model)
    ((table,), conditions) = problem.tables, replace(problem.conditions, counts_peak=False)
    runs = (replace(table.options[0].runs[0], hbm_bytes=GIB, buffer_bytes=0),)
    table = replace(table, options=(replace(table.options[0], runs=runs),))
    save_plan(solve(replace(problem, tables=(table,), conditions=conditions)), path)
    assert load_plan(path).peak_hbm_bytes == GIB and "too low" in str(verify_plan(path).conditions)
    for given in ({}, {"module": model}, {"module": model, "sharders": sharders()}):
        with pytest.raises(InvalidInputError, match=r"rank 0 needs 6\.0 GiB"):
            load_sharding_plan(path, **given)
    assert ILPPlanLoader(path, cluster(2, 2 * GIB)).load() is None
    assert load_sharding_plan(path, topology=cluster(2, 7 * GIB))
    assert load_sharding_plan(path, topology=cluster(2, 4 * GIB), dense_optimizer="sgd")


def test_ids_are_counted_once_whether_or_not_the_reservation_holds_them():
    def own_batch(reservation):
        constraints = {"a": only(pooling_factors=[100.0])}
        made = planner(cluster(2), constraints, batch_size=1000, storage_reservation=reservation)
        return made.build_problem(Model(ebc=[bag("a")]), sharders()).ranks[0].batch_hbm_bytes

    fixed = own_batch(FixedPercentageStorageReservation(0.1))
    assert fixed - own_batch(HeuristicalStorageReservation(0.1)) == 1000 * (100 * 5 * 8 + 16)


def test_a_traced_reservation_takes_its_part_off_the_own_batch():
    constraints = {f"t{n}": only("table_wise", pooling_factors=[2.0]) for n in range(6)}

    def problem(**arguments):
        made = planner(cluster(2), constraints, batch_size=2048, **arguments)
        return made.build_problem(Deep(), sharders())

    plain = problem()
    traced = problem(storage_reservation=TracedStorageReservation(with_sparse(None)[1](4)))
    embeddings_and_gradient = 2 * 2048 * 192 * 4
    counted_once = plain.ranks[0].batch_hbm_bytes - traced.ranks[0].batch_hbm_bytes
    assert embeddings_and_gradient < counted_once < 1.1 * embeddings_and_gradient


@pytest.mark.parametrize("parts", [("proposer", "partitioner"), ("proposer",), ("partitioner",)])
def test_the_plug_ins_refuse_what_fits_only_by_torchrecs_count(parts):
    model = Model(ebc=[bag("a", 2**20, 128)])
    kinds = {"proposer": ILPProposer, "partitioner": ILPPartitioner}
    assert stock(cluster(2, 2 * GIB), REPLICATED).plan(model, sharders())
    with pytest.raises(PlannerError):
        made = stock(cluster(2, 2 * GIB), REPLICATED, **{name: kinds[name]() for name in parts})
        made.plan(model, sharders())
    made = stock(cluster(2, 4 * GIB), REPLICATED, **{name: kinds[name]() for name in parts})
    assert made.plan(model, sharders())


def test_a_job_is_planned_for_no_more_hbm_than_each_device_has():
    model = Model(ebc=[bag(name, 2**22, 128) for name in "abc"])

    def task(rank):
        torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
        size = (3 + 2 * rank) * GIB
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=size)
        made = planner(cluster(2, 32 * GIB), dict.fromkeys("abc", WHOLE))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            made.collective_plan(model, sharders())
        weights = [load.weight_bytes // GIB for load in made.result.rank_loads]
        return weights, [str(one.message) for one in caught]

    (weights, said), _ = on_ranks(2, task)
    assert weights == [2, 4]
    assert any("rank 0 32.0 GiB of HBM, and its device has 3.0 GiB" in words for words in said)


def test_buffers_are_shown_apart_from_weights_with_what_shrinks_them():
    model = Model(ec=[sequence("a", 1000, 256)])
    constraints = {"a": only("row_wise", kernels=["fused"], pooling_factors=[100.0])}
    text = str(plan_of(model, cluster(2, 8 * GIB), constraints, batch_size=4096)[1])
    assert "500.0 KiB of weights, 0 B of state, and 1.2 GiB of a step's buffers" in text
    assert "a smaller batch" in text and "use_index_dedup" in text
    with pytest.raises(PlannerError, match="of a step's buffers") as raised:
        plan_of(model, cluster(2, 1.5 * GIB), constraints, batch_size=4096)
    assert {fix.kind: fix.amount for fix in raised.value.diagnosis.fixes}["batch_size"] == 2048


def test_one_pooling_factor_holds_for_every_feature():
    table = sequence("a")
    table.feature_names = list("wxyz")
    found = [
        plan_of(Model(ec=[table]), cluster(2), {"a": only("row_wise", pooling_factors=factors)})[1]
        for factors in ([20.0], [20.0] * 4)
    ]
    assert needed(found[0]) == needed(found[1])


def test_a_loaded_plan_is_counted_for_todays_features_and_batch(tmp_path):
    def model(features):
        return Model(ebc=[bag("a", 1000, 128, [f"f{n}" for n in range(features)])])

    path, topology = tmp_path / "plan.json", cluster(2, GIB // 8)
    save_plan(plan_of(model(1), topology, {"a": WHOLE}, batch_size=8192)[1], path)
    assert load_sharding_plan(path, model(2), sharders(), topology)
    with pytest.raises(InvalidInputError, match="does not fit"):
        load_sharding_plan(path, model(10), sharders(), topology)
    for batch, is_loaded in ((8192, True), (2**16, False)):
        made = EmbeddingShardingPlanner(topology, batch, plan_loader=ILPPlanLoader(path, topology))
        assert (
            made.plan(model(1), sharders()).plan["ebc"]["a"].compute_kernel == "fused"
        ) == is_loaded


def test_the_plug_ins_plan_for_no_more_hbm_than_the_device_has():
    def task(_):
        torch.cuda.is_available, torch.cuda.current_device = lambda: True, lambda: 0
        torch.cuda.get_device_properties = lambda _: SimpleNamespace(total_memory=16 * GIB)
        model, kernels = Model(ebc=[bag("a", 20 * 2**21, 128)]), []
        for parts in ({"proposer": ILPProposer()}, {"partitioner": ILPPartitioner()}):
            plan = stock(cluster(1, 32 * GIB), **parts).plan(model, sharders())
            kernels.append(plan.plan["ebc"]["a"].compute_kernel)
        return kernels

    assert on_ranks(1, task) == [["fused_uvm_caching"] * 2]


def test_an_assumed_adam_is_shown_and_sgd_is_offered_as_a_fix():
    model = Model(ebc=[bag("a", 2**19, 128)])
    assert "adam, assumed" in str(plan_of(model, cluster(2, 2 * GIB), REPLICATED)[1])
    with pytest.raises(PlannerError, match="dense_optimizer='sgd'"):
        plan_of(model, cluster(2), REPLICATED)
