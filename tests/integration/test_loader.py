"""A saved plan is counted again from whatever is given, and as its file describes the rest."""

import warnings

import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import EmbeddingConfig
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.mc_embeddingbag import ManagedCollisionEmbeddingBagCollectionSharder

from ilp_planner import (
    InvalidInputError,
    PlanningWarning,
    load_plan,
    load_sharding_plan,
    save_plan,
)
from ilp_planner.planning.loading import check_running
from tests.support.models import GIB, Model, bag, cluster, only, planner, remapped, sharders
from tests.support.samples import SAMPLES

BATCH = 4096


def needed(model, given, limits, batch=BATCH):
    made = planner(cluster(2, 64 * GIB), limits, batch_size=batch)
    made.plan(model, given)
    return made.result.peak_hbm_bytes + made.result.problem.ranks[0].batch_hbm_bytes


def saved(path, model, given, limits, hbm):
    made = planner(cluster(2, int(hbm)), limits, batch_size=BATCH)
    plan = made.plan(model, given)
    save_plan(made.result, path)
    return plan


def whole(**more):
    return {"a": only("table_wise", kernels=["fused"], **more)}


CASES = {
    "a sequence with several features": lambda: (
        Model(ec=[EmbeddingConfig(10**5, 128, "a", feature_names=list("wxyz"))]),
        sharders(),
        whole(pooling_factors=[20.0] * 4),
    ),
    "several bags a sample": lambda: (
        Model(ebc=[bag("a", 10**5, 128)]),
        sharders(),
        whole(pooling_factors=[3.0], num_poolings=[10.0]),
    ),
    "managed collision": lambda: (
        remapped("a", 10**6, buckets=2),
        [ManagedCollisionEmbeddingBagCollectionSharder()],
        {"a": only("row_wise", kernels=["fused"], pooling_factors=[50.0])},
    ),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize(("room", "fits"), [(1.02, True), (0.95, False)])
def test_at_another_batch_a_file_alone_is_counted_as_its_model_is(case, room, fits, tmp_path):
    job, path = CASES[case](), tmp_path / "plan.json"
    saved(path, *job, room * needed(*job, 3 * BATCH))
    faults, _ = check_running(load_plan(path), None, batch_size=3 * BATCH)
    assert (not faults) == fits


@pytest.mark.parametrize(
    ("kernel", "params"),
    [
        ("fused_uvm_caching", {"cache_load_factor": 0.05}),
        ("fused_uvm_caching", {"cache_precision": SparseType.FP16}),
        ("fused", {"optimizer": EmbOptimType.ADAM, "uvm_non_rowwise_momentum": True}),
    ],
)
def test_a_tight_plan_loads_without_the_sharders_that_it_was_made_with(kernel, params, tmp_path):
    model, path = Model(ebc=[bag("a", 10**6, 128)]), tmp_path / "plan.json"
    job = model, sharders(**params), {"a": only("table_wise", kernels=[kernel])}
    plan = saved(path, *job, 1.02 * needed(*job))
    assert load_sharding_plan(path, model) == plan
    with pytest.raises(InvalidInputError, match="does not fit: rank"):
        load_sharding_plan(path, model, constraints={"a": only(pooling_factors=[2000.0])})


def test_only_sharders_that_are_given_must_offer_the_plans_sharding(tmp_path):
    class ByRows(EmbeddingBagCollectionSharder):
        def sharding_types(self, compute_device_type):
            return ["row_wise"]

    made, model = planner(cluster(2, device="cpu")), Model(ebc=[bag("a")])
    plan = made.plan(model, [ByRows()])
    save_plan(made.result, tmp_path / "plan.json")
    assert load_sharding_plan(tmp_path / "plan.json", model) == plan
    with pytest.raises(InvalidInputError, match="sharders do not offer"):
        load_sharding_plan(tmp_path / "plan.json", model, [EmbeddingBagCollectionSharder()])


def test_an_old_file_loads_without_a_model_and_without_a_warning():
    with warnings.catch_warnings():
        warnings.simplefilter("error", PlanningWarning)
        assert load_sharding_plan(SAMPLES / "plan-v3.json").plan
