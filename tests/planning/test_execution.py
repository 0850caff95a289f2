from dataclasses import replace
from unittest.mock import Mock

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    MemoryEstimator,
    SearchSpace,
    TracedStorageReservation,
    apply_checkpoints,
    plan_execution,
)
from ilp_planner.memory.recomputing import DenseModel
from ilp_planner.planning.execution import advice
from ilp_planner.solver import stopping
from tests.support.dense import Deep, measured_peak, runnable, with_sparse
from tests.support.models import GIB, cluster, only, planner, sharders

MIB = 2**20
BATCH = 2048
ROWS = 16 * MIB // 128
INPUTS = with_sparse(None)[1]
CONSTRAINTS = {f"t{i}": only("table_wise", pooling_factors=[20.0]) for i in range(6)}


def make(hbm, **arguments):
    return planner(cluster(1, hbm), CONSTRAINTS, batch_size=BATCH, timeout_seconds=5, **arguments)


def kernels(result):
    return [option.kernel for _, option, _ in result.choices()]


@pytest.fixture(scope="module")
def tight():
    return plan_execution(make(180 * MIB), Deep(ROWS), INPUTS(4), sharders())


def test_nothing_is_recomputed_when_memory_is_ample():
    found = plan_execution(
        make(GIB), Deep(ROWS), INPUTS(4), sharders(), batch_sizes=[], recommend=False
    )
    assert found.checkpoint_points == []
    assert found.memory_savings == {"sharding": 0, "offloading": 0, "checkpointing": 0}


def test_recomputing_moves_a_table_into_hbm_and_lowers_the_total(tight):
    without = make(180 * MIB, storage_reservation=TracedStorageReservation(INPUTS(4)))
    without.plan(Deep(ROWS), sharders())
    ample = plan_execution(
        make(GIB), Deep(ROWS), INPUTS(4), sharders(), batch_sizes=[], recommend=False
    )
    dense_ms = ample.step_ms - ample.result.max_rank_ms
    assert "fused_uvm_caching" in kernels(without.result) and set(kernels(tight.result)) == {
        "fused"
    }
    assert (
        tight.checkpoint_points
        and ample.step_ms < tight.step_ms < without.result.max_rank_ms + dense_ms
    )


def test_the_measured_peak_falls_as_predicted_and_gradients_do_not_change(tight):
    model, args = Deep(), INPUTS(BATCH)
    before, plain = measured_peak(model, args), runnable(model)
    apply_checkpoints(model, tight.checkpoint_points)
    assert before - measured_peak(model, args) == pytest.approx(
        tight.memory_savings["checkpointing"], rel=0.15
    )
    wrapped = runnable(model)
    for each in (plain, wrapped):
        each(args[0][:8], INPUTS(8)[1]).sum().backward()
    assert list(plain.state_dict()) == list(wrapped.state_dict())
    assert all(
        torch.equal(a.grad, b.grad)
        for a, b in zip(plain.parameters(), wrapped.parameters(), strict=True)
    )


def test_the_partitions_add_up_to_the_device(tight):
    (partition,) = tight.partitions
    dense = MemoryEstimator().estimate_batch(
        Deep(), INPUTS(4), BATCH, checkpoint_points=tight.checkpoint_points
    )
    assert len(partition.shards) == 6 and partition.bytes_by_purpose["table_weights"] == 96 * MIB
    tables = tight.result.peak_hbm_bytes + partition.bytes_by_purpose["own_batch"]
    assert partition.bytes_by_tier["hbm"] == tables + dense.peak_bytes
    assert (
        partition.bytes_by_tier["hbm"] == tight.estimated_peak_memory_mb * MIB <= 0.95 * 180 * MIB
    )
    assert partition.bytes_by_purpose["margin"] == pytest.approx(0.05 * 180 * MIB, abs=1)


def test_the_batch_is_doubled_until_it_does_not_fit(tight):
    rates = {trial.batch_size: trial.samples_per_second for trial in tight.batch_trials}
    assert rates[max(rates)] is None and not tight.untried
    assert rates[tight.recommended_batch_size] > 0.9 * max(filter(None, rates.values()))


@pytest.mark.parametrize(
    ("rates", "best"),
    [
        ({64: 100, 128: 101, 256: 101.5, 512: 102}, 64),
        ({64: 100, 128: 130, 256: 133, 512: 140}, 128),
        ({64: 100, 128: 101, 256: 140, 512: None}, 256),
        ({32: 100, 64: 100, 128: None}, 64),
        ({32: 120, 64: 100}, 32),
    ],
)
def test_a_larger_batch_is_recommended_only_where_each_doubling_gains(rates, best):
    trials = [advice.BatchTrial(size, 1.0, rate) for size, rate in rates.items()]
    assert advice.best_batch_size(trials, 64) == best


def test_the_timeout_covers_the_advice_and_what_it_leaves_out_is_named(monkeypatch):
    now, real = [0.0], advice.best_step

    def two_seconds(*arguments):
        now[0] += 2
        return real(*arguments)

    monkeypatch.setattr(stopping, "deadline_in", lambda s: stopping.Deadline(s, lambda: now[0]))
    monkeypatch.setattr(advice, "best_step", two_seconds)
    found = plan_execution(make(GIB), Deep(ROWS), INPUTS(4), sharders())
    assert now == [4] and [trial.batch_size for trial in found.batch_trials] == [BATCH, 2 * BATCH]
    assert {f"Batch size {4 * BATCH}", "Add one host, for 2 ranks"} <= set(found.untried)
    assert "no time for" in repr(found)


@pytest.mark.parametrize(("hbm", "fits"), [(180 * MIB, True), (20 * MIB, False)])
def test_sets_that_were_not_traced_are_never_taken_not_to_fit(hbm, fits, monkeypatch):
    def late(self, size, topology, deadline, real=DenseModel.options):
        return real(self, size, topology, stopping.Deadline(0))

    monkeypatch.setattr(DenseModel, "options", late)
    arguments = make(hbm), Deep(ROWS), INPUTS(4), sharders()
    if fits:
        found = plan_execution(*arguments, batch_sizes=[], recommend=False)
        assert found.checkpoint_points and "sets of submodules" in found.untried[0]
    else:
        with pytest.raises(PlannerError, match="while tracing"):
            plan_execution(*arguments)


def test_each_recommendation_gains_what_it_says():
    given = sharders(optimizer=EmbOptimType.EXACT_ADAGRAD)
    found = plan_execution(make(200 * MIB), Deep(ROWS), INPUTS(4), given, batch_sizes=[])
    advice = {one.change: one for one in found.optimization_recommendations}
    assert found.memory_savings["offloading"] > 0 and "Add one host, for 2 ranks" in advice
    assert any(change.startswith("Store ebc.t") for change in advice)
    given = sharders(optimizer=EmbOptimType.EXACT_ROWWISE_ADAGRAD)
    changed = plan_execution(
        make(200 * MIB), Deep(ROWS), INPUTS(4), given, batch_sizes=[], recommend=False
    )
    gain = advice["Train 6 tables with row-wise Adagrad"].gain
    assert found.step_ms / changed.step_ms - 1 == pytest.approx(gain, rel=0.01)


def test_a_dense_model_that_cannot_fit_is_named():
    with pytest.raises(PlannerError, match=r"dense model does not fit.*batch size 2048"):
        plan_execution(make(20 * MIB), Deep(), INPUTS(4), sharders())


def test_the_joint_solve_searches_cache_sizes_too(monkeypatch):
    monkeypatch.setattr(advice, "recommend", recommend := Mock(return_value=[]))
    cached = {
        name: replace(c, compute_kernels=["fused_uvm_caching"]) for name, c in CONSTRAINTS.items()
    }
    made = planner(
        cluster(1, 180 * MIB),
        cached,
        batch_size=BATCH,
        timeout_seconds=5,
        search=SearchSpace(cache_sizes=True),
    )
    found = plan_execution(made, Deep(ROWS), INPUTS(4), sharders(), batch_sizes=[])
    # Finer factors beat the joint bound, so changes are held against the joint solve's own step.
    base = recommend.call_args.args[2]
    assert found.step_ms < base.bound_ms <= base.step_ms
    # With the default factor alone, recomputing would buy nothing.
    assert found.checkpoint_points
    assert min(option.cache_factor for _, option, _ in found.result.choices()) > 0.8
