"""Planned memory is what FBGEMM's own constructor allocates."""

import random
from unittest.mock import patch

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import DataType
from torchrec.distributed import batched_embedding_kernel
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheAlgorithm, CacheParams
from torchrec.optim import RowWiseAdagrad

from ilp_planner import ILPPartitioner, ILPPlanLoader, ILPProposer, load_sharding_plan, save_plan
from tests.adapter.test_pricing import STATE_PER_ROW, declare
from tests.adapter.test_training import stock_plan
from tests.support.allocation import allocated
from tests.support.gloo import assert_trains, on_ranks
from tests.support.models import Model, bag, cluster, only, planner, sequence, sharders
from tests.support.seeds import some

MIB = 2**20
NOTHING = FixedPercentageStorageReservation(0.0)
CACHED = "fused_uvm_caching"
BUFFERS = 24_000
"""A plan also counts a step's ids and outputs. For one sample, those are less than this."""
DECLARED = {
    "ADAM": torch.optim.Adam,
    "EXACT_ADAGRAD": torch.optim.Adagrad,
    "EXACT_ROWWISE_ADAGRAD": RowWiseAdagrad,
}


class Dtypes(dict):
    """TorchRec groups tables by their arguments, so it takes only those that it can hash."""

    def __hash__(self):
        return hash(tuple(self.items()))


def draw(seed):
    rng = random.Random(seed)

    def sometimes(*values):
        return rng.choice(values) if rng.random() < 0.3 else None

    def table(name, dim):
        narrowest = getattr(DataType, "NFP8", DataType.FP16)  # TorchRec 1.2 lacks it.
        dtype = rng.choice([DataType.FP32, DataType.FP32, DataType.FP16, narrowest])
        return bag(name, rng.randint(70_000, 120_000), dim, data_type=dtype)

    tables = {"ebc": [table(f"t{i}", rng.choice([8, 64, 128, 512])) for i in range(3)]}
    tables["ec"] = [sequence("s", 90_001, 32)]
    params = {
        "optimizer": EmbOptimType[rng.choice(list(STATE_PER_ROW))],
        "cache_load_factor": sometimes(0.35),
        "cache_precision": sometimes(SparseType.FP16, SparseType.FP32),
        "cache_reserved_memory": sometimes(1.0, 2.0**30),
        "cache_sets": sometimes(None, 500),
        "enforce_hbm": sometimes(None, True),
        "uvm_non_rowwise_momentum": sometimes(True),
        **rng.choice(
            [{}, {}, {"prefetch_pipeline": True}, {"cache_algorithm": CacheAlgorithm.LFU}]
        ),
    }
    if params["optimizer"].name == "PARTIAL_ROWWISE_ADAM":
        params["optimizer_state_dtypes"] = sometimes(Dtypes(momentum1=SparseType.BF16))
    constraints = {}
    for config in (*tables["ebc"], *tables["ec"]):
        is_prefetched = rng.random() < 0.3
        cache = CacheParams(
            algorithm=CacheAlgorithm.LRU if is_prefetched else CacheAlgorithm.LFU,
            prefetch_pipeline=is_prefetched,
            load_factor=rng.choice([None, 0.1, 0.77]),
            precision=sometimes(DataType.FP16, DataType.FP32),
            reserved_memory=sometimes(0.0, 1.0),
        )
        constraints[config.name] = only(
            rng.choice(["table_wise", "table_wise", "row_wise", "column_wise"]),
            kernels=[rng.choice(["fused", "fused_uvm", CACHED, CACHED, CACHED])],
            # Shards of a table that share a cache of fixed size are each priced at all of it.
            min_partition=config.embedding_dim if params["cache_sets"] else 32,
            cache_params=rng.choice([None, CacheParams(load_factor=0.5), cache]),
            enforce_hbm=sometimes(True, False),
        )
    return tables, constraints, {name: value for name, value in params.items() if value is not None}


def measure(cases, world=2):
    """For each (model, plan, fused_params), the HBM and DDR of each rank."""
    build = batched_embedding_kernel.SplitTableBatchedEmbeddingBagsCodegen

    def on_meta(embedding_specs, **arguments):
        """TorchRec builds CPU kernels here, which lack some optimizers. They are not measured."""
        if arguments.get("optimizer"):
            arguments.update(optimizer=EmbOptimType.EXACT_SGD, optimizer_state_dtypes=None)
        return build(embedding_specs, **arguments)

    def task(_):
        with patch.object(batched_embedding_kernel, build.__name__, on_meta):
            return [allocated(model, plan, sharders(**params)) for model, plan, params in cases]

    return list(zip(*on_ranks(world, task), strict=True))


@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
@pytest.mark.parametrize("batch", some(range(4)))
def test_planned_memory_is_within_two_percent_of_fbgemms_and_never_below(batch):
    seeds, cases, results = range(15 * batch, 15 * batch + 15), [], []
    for tables, constraints, params in map(draw, seeds):
        made = planner(cluster(2, 2**34), constraints, batch_size=1, timeout_seconds=1)
        model = Model(**tables)
        if declared := DECLARED.get(params["optimizer"].name):
            model = declare(model, declared) if len(cases) % 2 else model
        cases.append((model, made.plan(model, sharders(**params)), params))
        results.append(made.result)
    for seed, result, sizes in zip(seeds, results, measure(cases), strict=True):
        for load, (hbm, ddr) in zip(result.rank_loads, sizes, strict=True):
            # A kernel also keeps a few hundred bytes of offsets and counters.
            assert hbm - 2000 <= load.hbm_bytes <= 1.02 * hbm + BUFFERS, seed
            assert load.ddr_bytes == ddr, seed


MIXED = {"ebc": [bag("long", 250_000, 64), bag("wide", 30_000, 512)]}
BOTH_CACHED = dict.fromkeys(("long", "wide"), only("table_wise", kernels=[CACHED]))


def test_every_way_to_a_plan_keeps_caches_of_different_widths_apart(tmp_path):
    made = planner(cluster(1), BOTH_CACHED)
    plans = [made.plan(Model(**MIXED), sharders())]
    save_plan(made.result, tmp_path / "plan.json")
    assert load_sharding_plan(tmp_path / "plan.json") == plans[0]
    for part in ({"proposer": ILPProposer()}, {"partitioner": ILPPartitioner()}):
        stock = EmbeddingShardingPlanner(cluster(1), 4, constraints=BOTH_CACHED, **part)
        plans.append(stock.plan(Model(**MIXED), sharders()))
    plans.append(stock_plan(MIXED, cluster(1), BOTH_CACHED))
    sizes = [ranks[0][0] for ranks in measure([(Model(**MIXED), p, {}) for p in plans], 1)]
    assert [round(size / MIB) for size in (made.result.peak_hbm_bytes, *sizes)] == [26] * 4 + [111]

    tight = planner(cluster(1, 50 * MIB), BOTH_CACHED)
    ours, stocks = (tight.evaluate(p, Model(**MIXED), sharders()) for p in (plans[0], plans[-1]))
    assert ours.valid and "share one cache" in stocks.faults[0]
    assert stocks.peak_hbm_bytes == pytest.approx(sizes[-1], abs=BUFFERS)


def test_caches_that_are_kept_apart_train_as_the_unsharded_model():
    tables = {"ebc": [bag("a", 90, 8), bag("b", 70, 32), bag("c", 50, 8), bag("d", 30, 16)]}
    constraints = {name: only("row_wise", kernels=[CACHED]) for name in "abc"}
    constraints["c"].cache_params = CacheParams(load_factor=0.6)
    entries = assert_trains(tables, planner(cluster(2), constraints))
    assert [entries[name].cache_params.reserved_memory for name in "abc"] == [None, 1, 2]
    assert constraints["c"].cache_params == CacheParams(load_factor=0.6)


def test_only_the_proposer_keeps_torchrecs_count_of_an_optimizer_on_cached_weights(tmp_path):
    constraints = {"a": only("table_wise", kernels=[CACHED])}
    model = declare(Model(ebc=[bag("a", 10**6, 128)]), torch.optim.Adam)
    roomy = planner(cluster(1), constraints)
    ((real, _),) = measure([(model, roomy.plan(model, sharders()), {})], 1)[0]
    assert real <= roomy.result.peak_hbm_bytes <= real + BUFFERS

    tight = planner(cluster(1, 200 * MIB), constraints)
    plan = tight.plan(model, sharders())
    assert tight.result.peak_hbm_bytes == roomy.result.peak_hbm_bytes
    assert tight.evaluate(plan, model, sharders()).valid
    save_plan(tight.result, tmp_path / "p.json")
    again = planner(
        cluster(1, 200 * MIB), constraints, plan_loader=ILPPlanLoader(tmp_path / "p.json")
    )
    assert again.plan(model, sharders()) == plan and "search" not in again.result.phase_seconds

    constraints["a"].compute_kernels.append("fused")
    short = planner(cluster(1, 400 * MIB), constraints)
    short.plan(model, sharders())
    assert short.result.peak_hbm_bytes == roomy.result.peak_hbm_bytes

    proposer = ILPProposer()
    stock = EmbeddingShardingPlanner(
        cluster(1, 400 * MIB), 4, None, NOTHING, proposer, constraints=constraints
    )
    assert stock.plan(model, sharders()).plan["ebc"]["a"].compute_kernel == CACHED
    assert proposer.result.peak_hbm_bytes >= 3 * 0.2 * 10**6 * 128 * 4


@pytest.mark.parametrize(
    "settings",
    [{"enforce_hbm": True}, {"cache_params": CacheParams(algorithm=CacheAlgorithm.LFU)}],
)
def test_what_a_callback_or_a_plan_sets_itself_is_priced(settings):
    def callback(options):
        for option in options:
            vars(option).update(settings)
        return options

    made = planner(cluster(1), BOTH_CACHED, callbacks=[callback])
    plan = made.plan(Model(**MIXED), sharders())
    ((real, _),) = measure([(Model(**MIXED), plan, {})], 1)[0]
    rating = planner(cluster(1), BOTH_CACHED).evaluate(plan, Model(**MIXED), sharders())
    assert real > 27 * MIB
    assert made.result.peak_hbm_bytes == rating.peak_hbm_bytes == pytest.approx(real, abs=BUFFERS)


def test_a_reserve_that_the_constraint_repeats_makes_no_second_cache():
    own = only("table_wise", kernels=[CACHED], cache_params=CacheParams(reserved_memory=5.0))
    constraints = {**BOTH_CACHED, "long": own}
    plan = stock_plan(MIXED, cluster(1), constraints)
    made = planner(cluster(1), constraints)
    rating = made.evaluate(plan, Model(**MIXED), sharders(cache_reserved_memory=5.0))
    assert round(rating.peak_hbm_bytes / MIB) == 111
