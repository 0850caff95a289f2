"""No plan is chosen that cannot run while another can, and no constraint is dropped."""

import warnings

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheAlgorithm, CacheParams

from ilp_planner import (
    InvalidInputError,
    PlanningWarning,
    TableTraffic,
    constraints_from_batches,
    plan_2d,
    traffic_from_batches,
)
from tests.support.gloo import (
    CPU,
    batch_for,
    features_for,
    local_parts,
    loss_of,
    on_cpu,
    on_ranks,
    train,
)
from tests.support.models import (
    GIB,
    MEAN,
    Model,
    bag,
    cluster,
    gib_rows,
    only,
    plan_of,
    planner,
    remapped,
    sequence,
    sharders,
)

pytestmark = pytest.mark.filterwarnings("error::ilp_planner.PlanningWarning")
POOLED = only(pooling_factors=[2.0])


@pytest.fixture(autouse=True)
def _default_pooling_is_fine():
    warnings.filterwarnings("ignore", "Every table has the default pooling|This plan's critical")


@pytest.mark.parametrize("argument", ["traffic", "constraints"])
@pytest.mark.parametrize("is_variable", [False, True])
def test_variable_batches_in_samples_keep_a_mean_table_from_being_split_by_rows(
    argument, is_variable
):
    model = Model(ebc=[bag("a", 10**6, pooling=MEAN)])
    inverse = ["f_a"], torch.arange(4).view(1, 4)
    variable = {"stride_per_key_per_rank": [[4]], "inverse_indices": inverse} if is_variable else {}
    batch = KeyedJaggedTensor(["f_a"], torch.arange(8), lengths=torch.full((4,), 2), **variable)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PlanningWarning)  # One small batch says little.
        measure = {"traffic": traffic_from_batches, "constraints": constraints_from_batches}
        made = planner(cluster(4, host=2), **{argument: measure[argument](model, [batch])})
        (table,) = made.build_problem(model, sharders()).tables
    assert any("row" in option.sharding_type for option in table.options) != is_variable


def test_a_constraint_under_a_full_name_is_kept_for_that_table_alone():
    model = Model(ebc=[bag("user", 9000)], other=[bag("user", 9000)])
    constraints = {
        "ebc.user": only("row_wise", pooling_factors=[40.0]),
        "user": only("table_wise", pooling_factors=[2.0]),
    }
    made = planner(cluster(2), constraints)
    plan = made.plan(model, sharders()).plan
    assert [plan[path]["user"].sharding_type for path in plan] == ["row_wise", "table_wise"]
    alone = plan_of(Model(ebc=[bag("user", 9000)]), cluster(2), {"user": constraints["ebc.user"]})
    assert made.result.problem.tables[0].options == alone[1].problem.tables[0].options


def test_a_full_name_that_the_users_enumerator_would_drop_is_an_error():
    constraints = {"ebc.user": only("row_wise")}
    enumerator = EmbeddingEnumerator(cluster(2), 4, constraints)
    with pytest.raises(PlannerError, match=r"ignores the constraint under 'ebc\.user'"):
        plan_of(Model(ebc=[bag("user")]), cluster(2), constraints, enumerator=enumerator)


@pytest.mark.parametrize("name", ["User", "user ", " EBC.user"])
def test_a_constraint_that_differs_only_by_case_or_spaces_is_an_error(name):
    model = Model(ebc=[bag("user")])
    with pytest.raises(PlannerError, match=f"{name!r} matches no table, and '(ebc.)?user' has"):
        plan_of(model, cluster(2), {name: POOLED})
    with pytest.warns(PlanningWarning, match="matches no table"):
        plan_of(model, cluster(2), {name: POOLED, "user": POOLED, "another_models": POOLED})


def test_a_cache_that_fbgemm_lacks_is_not_chosen_for_an_offloaded_table():
    model = Model(ebc=[bag("a", gib_rows(4), 128)])
    assert plan_of(model)[0]["a"].compute_kernel == "fused_uvm_caching"
    constraints = {"a": only(cache_params=CacheParams(precision=DataType.BF16))}
    assert plan_of(model, None, constraints)[0]["a"].compute_kernel == "fused_uvm"


@pytest.mark.parametrize(
    ("device", "params"),
    [
        ("cpu", {"output_dtype": SparseType.FP16}),
        ("cuda", {"cache_algorithm": CacheAlgorithm.LFU, "prefetch_pipeline": True}),
    ],
)
def test_where_the_fused_kernel_fails_the_table_is_replicated_and_that_runs(device, params):
    tables = {"ebc": [bag("a", 50_000)]}
    made = planner(cluster(2, device=device))
    with pytest.warns(PlanningWarning, match="replicating is the only choice"):
        plan = made.plan(Model(**tables), sharders(**params))
    assert plan.plan["ebc"]["a"].sharding_type == "data_parallel"
    assert max(error for error, _ in train(tables, plan, 2, **params)) < 1e-4


def test_fp8_blocks_rule_out_all_to_alls_of_another_size():
    model = Model(ebc=[bag(name, 10**6, 24) for name in "abcd"])

    def types(batch, *allowed):
        config = QCommsConfig(CommType.FP8, CommType.FP8, fp8_quantize_dim=256)
        codecs = get_qcomm_codecs_registry(config, device=CPU)
        made = planner(cluster(4), dict.fromkeys("abcd", only(*allowed)), batch_size=batch)
        plan = made.plan(model, [EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)])
        return {entry.sharding_type for entry in plan.plan["ebc"].values()}

    assert types(512, "table_wise", "row_wise") == {"table_wise"}
    assert types(500, "table_wise", "row_wise") == {"row_wise"}
    with pytest.raises(PlannerError, match="fp8_quantize_dim"):
        types(500, "table_wise")


def test_sharding_groups_do_not_copy_a_cache():
    model, made = Model(ebc=[bag("a", gib_rows(3), 128)]), planner(cluster(4, host=2))
    found = plan_2d(made, model, sharders(), group_size=2)
    assert found.plan.plan["ebc"]["a"].compute_kernel == "fused_uvm"
    made = planner(cluster(4, host=2), {"a": only(kernels=["fused_uvm_caching"])})
    assert plan_2d(made, model, sharders()).group_size == 4
    with pytest.raises(PlannerError, match="copies drift apart"):
        plan_2d(made, model, sharders(), group_size=2)


def test_sharding_groups_do_not_copy_managed_collision():
    model, made = nn.ModuleDict({"c": remapped("a", 4000, buckets=4)}), planner(cluster(4, host=2))
    with pytest.warns(PlanningWarning, match="so all ranks are one group"):
        assert plan_2d(made, model).group_size == 4
    with pytest.raises(PlannerError, match=r"sync\(\) raises on its managed collision"):
        plan_2d(made, model, group_size=2)


@pytest.mark.parametrize(("old", "new", "loads"), [(2, 4, False), (4, 2, True), (2, 2, True)])
def test_a_managed_collision_checkpoint_that_will_not_load_is_named(old, new, loads):
    model = nn.ModuleDict({"c": remapped("a", 4000, buckets=4)})
    previous = planner(cluster(old)).plan(model)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        planner(cluster(new), previous=previous).plan(model)
    assert any("checkpoint of table c.a will not load" in str(w.message) for w in caught) != loads


def test_frozen_weights_get_a_warning_whose_advice_keeps_them_frozen():
    tables = {"ebc": [bag("a", 10), bag("b", 10)]}

    def model_with(freeze):
        model = Model(**tables)
        freeze(model.ebc.embedding_bags["a"].weight)
        return model

    def by_advice(weight):
        _apply_optimizer_in_backward(torch.optim.SGD, [weight], {"lr": 0.0})

    with pytest.warns(PlanningWarning, match=r"Table ebc\.a: sharding ignores requires_grad"):
        plan_of(model_with(lambda weight: weight.requires_grad_(False)))
    made = planner(cluster(2), {"b": only("table_wise")}, batch_size=4096)
    plan = on_cpu(made.plan(model_with(by_advice), sharders()))

    def task(rank):
        model = DistributedModelParallel(model_with(by_advice), None, CPU, plan, sharders())
        parts = [(n, p) for n, v in model.state_dict().items() for p, _ in local_parts(v)]
        before = [part.clone() for _, part in parts]
        loss_of(model(batch_for(tables, rank))).backward()
        return {n for (n, p), old in zip(parts, before, strict=True) if not torch.equal(p, old)}

    assert set().union(*on_ranks(2, task)) == {"ebc.embedding_bags.b.weight"}


@pytest.mark.parametrize(
    ("pooling", "traffic", "warns"),
    [(1024, None, True), (1000, None, False), (1024, TableTraffic(int64_lengths=True), False)],
)
def test_a_sequence_all_to_all_of_2_to_the_31_needs_int64_lengths(pooling, traffic, warns):
    constraints = {"a": only("table_wise", kernels=["fused"], pooling_factors=[float(pooling)])}
    given = {"batch_size": 1024, "traffic": traffic and {"a": traffic}}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        plan_of(Model(ec=[sequence("a", 1000, 256)]), cluster(8, 80 * GIB), constraints, **given)
    assert any("as int64" in str(one.message) for one in caught) == warns


@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_sample_batches_show_the_type_of_their_lengths(dtype):
    model = Model(ec=[sequence("a")])
    batch = KeyedJaggedTensor(["f_a"], torch.arange(8), lengths=torch.full((4,), 2, dtype=dtype))
    for measure in (traffic_from_batches, constraints_from_batches):
        (found,) = measure(model, [batch]).values()
        assert getattr(found, "int64_lengths", False) == (dtype == torch.int64)


def test_constraints_outlast_measuring_and_compiling():
    model = Model(ebc=[bag("user", 9000)])
    with pytest.raises(InvalidInputError, match="'User' matches no table"):
        constraints_from_batches(
            model, [features_for(model.ebc.embedding_bag_configs(), 0)], {"User": POOLED}
        )
    entries, _ = plan_of(torch.compile(model), cluster(2), {"ebc.user": only("row_wise")})
    assert entries["user"].sharding_type == "row_wise"
