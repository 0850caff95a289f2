import contextlib
import random
from dataclasses import replace

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType, optim
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.distributed.types import CacheParams

from ilp_planner import PlanningWarning
from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.estimators import DefaultEstimators
from ilp_planner.adapter.price.variants import split_by_torchrec, split_of
from ilp_planner.adapter.write.options import search_space
from ilp_planner.integration.planner import request_of
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.problem.data import LAYOUT_OF_TYPE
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

ROWS, DIM = 40_000_000, 128
STATE_PER_ROW = {
    "EXACT_SGD": (optim.SGD, 0),
    "LARS_SGD": (optim.LarsSGD, DIM),
    "EXACT_ADAGRAD": (torch.optim.Adagrad, DIM),
    "EXACT_ROWWISE_ADAGRAD": (optim.RowWiseAdagrad, 1),
    "ADAM": (torch.optim.Adam, 2 * DIM),
    "LAMB": (optim.LAMB, 2 * DIM),
    "PARTIAL_ROWWISE_ADAM": (optim.PartialRowWiseAdam, DIM + 1),
    "PARTIAL_ROWWISE_LAMB": (optim.PartialRowWiseLAMB, DIM + 1),
}


def declare(model, optimizer):
    for weight in model.parameters():
        weight._optimizer_classes, weight._optimizer_kwargs = [optimizer], [{}]
    return model


def described(options):
    """Memory is our own count, which test_allocation.py and tests/peak hold against steps."""
    return {
        (o.path, o.name, o.sharding_type, o.compute_kernel): (
            [replace(one, storage=None) for one in o.shards],
            o.cache_params and o.cache_params.load_factor,
        )
        for o in options
    }


@pytest.mark.parametrize("seed", range(8))
def test_shapes_and_times_equal_the_stock_enumerators(seed):
    rng = random.Random(seed)
    world, host = rng.choice([(1, 1), (4, 4), (6, 2), (8, 4)])
    shapes = [(rng.choice([3, 50, 10**6 + 1]), rng.choice([8, 96, 256])) for _ in range(2)]
    half = seed == 0
    bags = [
        bag(
            f"t{i}",
            *rng.choice(shapes),
            data_type=DataType.FP16 if half and i % 2 else DataType.FP32,
        )
        for i in range(6)
    ]
    model = Model(ebc=bags[:4], weighted=bags[4:], ec=[sequence("t0", *shapes[0])])
    if seed % 2:
        declare(model, rng.choice([torch.optim.Adam, torch.optim.Adagrad]))
    statistics = EmbeddingOffloadStats(0.5, 100, torch.tensor([5, 3, 2]), 50)
    constraints = {
        f"t{i}": only(
            *rng.choice([(), LAYOUT_OF_TYPE]),
            min_partition=rng.choice([None, 32]),
            pooling_factors=[rng.choice([0.5, 20.0])],
            num_poolings=rng.choice([None, None, [2.0]]),
            cache_params=rng.choice([None, CacheParams(load_factor=0.4, stats=statistics)]),
        )
        for i in range(5)
    }
    topology, given = cluster(world, host=host), sharders(prefetch_pipeline=seed % 3 == 0)
    made = planner(topology, constraints, batch_size=64, keep_training=False)
    request = request_of(made, model, given)
    catalog = catalog_of(request)
    ours = search_space(catalog, problem_of(request, catalog))
    stock = EmbeddingEnumerator(topology, 64, constraints).enumerate(model, given)
    assert described(ours) == described(stock)


@pytest.mark.parametrize("seed", range(8))
def test_tables_that_differ_only_in_rows_are_priced_as_if_each_were_alone(seed):
    rng = random.Random(seed)
    rows = [*rng.sample([3, 5, 64, 999], 2), *(rng.randrange(10**8) for _ in range(6))]
    dims = [rng.choice([96, 256]) for _ in rows]
    shapes = [(f"t{i}", *shape) for i, shape in enumerate(zip(rows, dims, strict=True))]
    kind = rng.choice([DataType.FP16, DataType.FP32])
    model = Model(
        ebc=[bag(*shape, data_type=kind) for shape in shapes],
        ec=[sequence(n, r, 96) for n, r, _ in shapes],
    )
    if seed % 2:
        declare(model, rng.choice([torch.optim.Adam, optim.RowWiseAdagrad]))
    cache = rng.choice([None, CacheParams(load_factor=0.4)])
    constraints = {
        name: only(*LAYOUT_OF_TYPE, pooling_factors=[rng.choice([0.5, 20.0])], cache_params=cache)
        for name, _, _ in shapes
    }
    topology = cluster(8, host=4, device="cpu" if seed == 2 else "cuda")
    given = sharders(prefetch_pipeline=seed % 3 == 0)
    request = request_of(planner(topology, constraints, batch_size=64), model, given)
    shared = catalog_of(request)
    alone = catalog_of(replace(request, estimators=lambda m, _: DefaultEstimators(m, False)))
    assert [e.options for e in shared.entries] == [e.options for e in alone.entries]


def test_equal_tables_and_equal_shards_are_priced_once(monkeypatch):
    asked, estimate = [], compat.ListingEnumerator.estimate_sizes

    def counting(enumerator, offers):
        asked.extend(shard for offer in offers for shard in offer.shards)
        estimate(enumerator, offers)

    def shards_priced(tables, ranks):
        asked.clear()
        model = Model(ebc=[bag(f"t{i}", 2**20) for i in range(tables)])
        catalog_of(request_of(planner(cluster(ranks, host=8)), model, sharders()))
        return len(asked)

    monkeypatch.setattr(compat.ListingEnumerator, "estimate_sizes", counting)
    assert shards_priced(1, 8) == shards_priced(30, 512) == 10


def test_a_runtime_rule_is_asked_about_each_table_even_if_they_share_their_prices(monkeypatch):
    def not_hot(table, option, _device):
        return "it is hot" if table.facts.name == "hot" and "uvm" in option.kernel else None

    monkeypatch.setattr(runtime, "REFUSALS", (not_hot,))
    model = Model(ebc=[bag("cold"), bag("hot"), bag("cool")])
    tables = planner().build_problem(model, sharders()).tables
    assert [len(table.options) for table in tables] == [16, 6, 16]


@pytest.mark.skipif(compat.release() < (1, 8), reason="earlier estimators have no configuration")
def test_speeding_up_one_estimator_leaves_the_others_alone():
    first, second = (EmbeddingEnumerator(cluster(), 4) for _ in range(2))
    compat.speed_up(first)
    assert len(dir(first._estimators[0]._config)) < len(dir(second._estimators[0]._config))


@pytest.mark.parametrize("how", ["fused_params", "on the weights", "own enumerator"])
@pytest.mark.parametrize("name", STATE_PER_ROW)
def test_each_optimizer_is_counted_at_its_true_size(name, how):
    optimizer, values = STATE_PER_ROW[name]
    model, params = Model(ebc=[bag("a", ROWS, DIM)]), {"optimizer": EmbOptimType[name]}
    topology, constraints = cluster(1, 80 * GIB), {"a": only("table_wise", kernels=["fused"])}
    own = EmbeddingEnumerator(topology, 4, constraints) if how == "own enumerator" else None
    if how == "on the weights":
        model, params = declare(model, optimizer), {"optimizer": EmbOptimType.ADAM}
    _, result = plan_of(model, topology, constraints, params, enumerator=own)
    assert result.peak_hbm_bytes == pytest.approx(ROWS * (DIM + values) * 4, abs=10_000)


def test_adam_in_fused_params_does_not_fit_where_stock_thinks_so():
    model, params = Model(ebc=[bag("a", ROWS, DIM)]), {"optimizer": EmbOptimType.ADAM}
    constraints = {"a": only("table_wise", kernels=["fused"])}
    with pytest.raises(PlannerError, match=r"(?s)57\.2 GiB of HBM.*40\.0 GiB.*Allow row_wise"):
        plan_of(model, cluster(2, 40 * GIB), constraints, params)


def test_row_wise_state_is_per_column_shard_and_stays_in_hbm_when_offloaded():
    model = Model(ebc=[bag("a", ROWS, DIM)])
    constraints = {"a": only("column_wise", kernels=["fused_uvm"], min_partition=32)}
    params = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
    _, result = plan_of(model, cluster(1), constraints, params)
    assert result.peak_hbm_bytes == pytest.approx(4 * ROWS * 4, abs=10_000)


def test_fused_params_do_not_apply_to_replicated_tables():
    model, params = Model(ebc=[bag("a", 10**6)]), {"optimizer": EmbOptimType.ADAM}
    with pytest.warns(PlanningWarning, match="ebc.a: the optimizer ADAM in fused_params will not"):
        _, result = plan_of(
            model, cluster(1), {"a": only("data_parallel")}, params, dense_optimizer="sgd"
        )
    assert result.peak_hbm_bytes == pytest.approx(3 * 10**6 * 16 * 4, abs=10_000)


def test_enforce_hbm_counts_offloaded_weights_in_hbm_alone():
    constraints = {"a": only("table_wise", kernels=["fused_uvm"], enforce_hbm=True)}
    _, result = plan_of(Model(ebc=[bag("a", 10**6)]), cluster(1), constraints)
    assert result.peak_hbm_bytes == pytest.approx(10**6 * 16 * 4, abs=10_000)
    assert result.rank_loads[0].ddr_bytes == 0


def test_an_optimizer_that_fbgemm_lacks_leaves_only_replication():
    model = Model(ebc=[bag("a", 10**5)])
    _apply_optimizer_in_backward(torch.optim.RMSprop, model.parameters(), {"lr": 0.1})
    with pytest.warns(PlanningWarning, match="do not have the optimizer RMSprop"):
        assert plan_of(model)[0]["a"].sharding_type == "data_parallel"
    with pytest.raises(PlannerError, match="optimizer RMSprop"):
        plan_of(model, None, {"a": only("table_wise")})


def test_r8_grid_is_left_out_with_variable_batch_sizes_on_1_8():
    constraints = {"a": only("grid_shard"), "b": only(batch_sizes=[2])}
    refused = pytest.raises(PlannerError, match="variable batch sizes")
    with refused if compat.release() == (1, 8) else contextlib.nullcontext():
        entries, _ = plan_of(Model(ebc=[bag("a"), bag("b")]), cluster(4, host=2), constraints)
        assert entries["a"].sharding_type == "grid_shard"


@pytest.mark.parametrize("kind", ["row_wise", "data_parallel"])
def test_the_splits_over_all_ranks_are_torchrecs(kind):
    rng = random.Random(0)
    cases = [(rows, world) for rows in range(1, 30) for world in range(1, 9)]
    cases += [(rng.randrange(1, 10 ** rng.randint(2, 12)), rng.randint(1, 2000)) for _ in range(99)]
    for rows, world in cases:
        table = torch.empty(rows, 8, device="meta")
        sizes, _ = calculate_shard_sizes_and_offsets(table, world, 1, kind)
        assert split_by_torchrec((rows, 8), (world, 1), kind, None) == split_of(sizes)
