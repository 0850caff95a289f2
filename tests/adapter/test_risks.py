"""A table that will not run, or not train, is refused with the reason or planned with a warning."""

import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_training import UserEnabledConfigDefinition
from torchrec import DataType
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheAlgorithm, CacheParams

from ilp_planner import PlanningWarning, Setup, plan_tables, size_cluster
from ilp_planner.adapter import compat
from tests.support.models import META, Model, bag, cluster, only, plan_of, planner
from tests.sweep import models
from tests.sweep.cases import Case

pytestmark = pytest.mark.filterwarnings("error:Tables? ")


def test_bf16_weights_are_planned_with_a_warning(tmp_path):
    words = r"Table ebc\.b: .* no BF16 weights, so this plan cannot run"
    with pytest.warns(PlanningWarning, match=words):
        assert len(plan_of(Model(ebc=[bag("a"), bag("b", data_type=DataType.BF16)]))[0]) == 2
    (tmp_path / "t.csv").write_text("name,rows,dim,dtype\na,9,8,fp16\nb,9,8,bf16")
    with pytest.warns(PlanningWarning, match=words):
        plan_tables(tmp_path / "t.csv", Setup(2, "1GiB"))
    with pytest.warns(PlanningWarning, match=words):
        size_cluster(tmp_path / "t.csv", Setup(hbm="1GiB"))


def test_r12_no_shard_is_wider_than_cudas_kernels_take(monkeypatch):
    model, whole = Model(ebc=[bag("a", 100, 4096)]), {"a": only(min_partition=4096)}
    with pytest.raises(PlannerError, match="at most 2,048 columns, not 4,096"):
        plan_of(model, cluster(2), whole)
    assert "column_wise" in plan_of(model, cluster(1))[0]["a"].sharding_type
    assert plan_of(model, cluster(2, device="cpu"), whole)[0]
    monkeypatch.setattr(compat.fbgemm_gpu, "__version__", "1.6.0+cu128")
    assert compat.most_cuda_columns.__wrapped__() == 1024


def test_a_dim_of_10_is_replicated_with_a_warning_on_cuda_alone():
    model = Model(ebc=[bag("a", dim=10)])
    with pytest.warns(PlanningWarning, match=r"ebc\.a: a dim of 10 .* Pad the dim to 12"):
        assert plan_of(model)[0]["a"].sharding_type == "data_parallel"
    assert plan_of(model, cluster(2, device="cpu"))[0]["a"].sharding_type == "data_parallel"


def test_adam_on_cpu_is_named():
    model, on_cpu, adam = (
        Model(ebc=[bag("a")]),
        cluster(2, device="cpu"),
        {"optimizer": EmbOptimType.ADAM},
    )
    with pytest.raises(PlannerError, match="do not have the optimizer ADAM on cpu"):
        plan_of(model, on_cpu, {"a": only("table_wise")}, adam)
    with pytest.warns(PlanningWarning) as caught:
        plan_of(model, on_cpu, None, adam)
    assert any("on cpu do not have the optimizer ADAM" in str(one.message) for one in caught)


def test_fused_adam_on_fp16_weights_gets_a_warning_unless_it_counts_rows():
    model, whole = Model(ebc=[bag("a", data_type=DataType.FP16)]), {"a": only("table_wise")}
    adam = {"optimizer": EmbOptimType.ADAM}
    with pytest.warns(PlanningWarning, match=r"ebc\.a: FBGEMM's fused Adam fails on FP16"):
        plan_of(model, None, whole, adam)
    counting = UserEnabledConfigDefinition(use_rowwise_bias_correction=True)
    plan_of(model, None, whole, {**adam, "extra_optimizer_config": counting})


def test_managed_collision_on_cpu_gets_the_reason():
    case = Case("collision_bags")
    with pytest.raises(PlannerError, match="needs row_wise, which TorchRec offers only on cuda"):
        planner(cluster(2, device="cpu")).plan(models.build(case, META), [models.sharder(case)])


LFU = CacheAlgorithm.LFU


@pytest.mark.parametrize(
    ("device", "cache", "params", "words"),
    [
        ("cuda", CacheParams(precision=DataType.BF16), {}, "no BF16 cache"),
        ("cuda", CacheParams(algorithm=LFU), {"prefetch_pipeline": True}, "no LFU cache"),
        ("cuda", None, {"optimizer_state_dtypes": {}}, "cannot hash .* optimizer_state_dtypes"),
        ("cpu", None, {"output_dtype": SparseType.FP16}, "no FP16 output"),
    ],
)
def test_kernel_settings_that_cannot_run_get_a_warning(device, cache, params, words):
    kernel = "fused" if device == "cpu" else "fused_uvm_caching"
    constraints = {"a": only("table_wise", kernels=[kernel], cache_params=cache)}
    with pytest.warns(PlanningWarning, match=words):
        plan_of(Model(ebc=[bag("a")]), cluster(2, device=device), constraints, params)


def test_r22_an_lfu_cache_has_no_more_sets_than_fbgemm_allows():
    cached = only("table_wise", kernels=["fused_uvm_caching"], cache_params=CacheParams(LFU))
    with pytest.raises(PlannerError, match="an LFU cache holds at most 536,870,848 rows"):
        plan_of(Model(ebc=[bag("a", 3 * 10**9, 4)]), cluster(1, 2**37), {"a": cached})


def test_a_learning_rate_in_fused_params_does_not_train_a_replica_either():
    model, replicated = Model(ebc=[bag("a\nb")]), {"a\nb": only("data_parallel")}
    with pytest.warns(PlanningWarning, match=r"ebc\.a\\nb: .* will not train"):
        plan_of(model, cluster(2), replicated, {"learning_rate": 0.1})


def test_an_npu_that_is_priced_as_cuda_keeps_its_own_rules(tmp_path):
    (tmp_path / "t.csv").write_text("name,rows,dim\nwide,1000,4096\ntiny,2,16")
    for in_range in (True, False):
        setup = Setup(4, "40GiB", device="npu", ascend_range=in_range)
        tables = plan_tables(tmp_path / "t.csv", setup).result.problem.tables
        assert any(option.runs[0].columns == 4096 for option in tables[0].options)
        assert all(option.sharding_type != "data_parallel" for option in tables[1].options)
