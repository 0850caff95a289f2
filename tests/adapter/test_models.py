"""Kinds of model beyond plain collections. Each shards, and matches the unsharded model."""

import copy

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torchrec import EmbeddingBagCollection, KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel, embedding_tower_sharding, global_settings
from torchrec.distributed.embedding_tower_sharding import (
    EmbeddingTowerCollectionSharder,
    EmbeddingTowerSharder,
)
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingPerfEstimator,
    EmbeddingStorageEstimator,
)
from torchrec.distributed.planner.storage_reservations import InferenceStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import PipelineType, ShardingEnv
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.mc_embedding_modules import ManagedCollisionEmbeddingBagCollection
from torchrec.modules.mc_modules import (
    LFU_EvictionPolicy,
    ManagedCollisionCollection,
    MCHManagedCollisionModule,
)
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
)

from tests.support.gloo import CPU, assert_trains, copy_weights, features_for, on_cpu, on_ranks
from tests.support.models import MEAN, META, bag, cluster, only, planner, sharders

TABLES = [bag("a", 64, 16), bag("b", 200, 8), bag("c", 32, 32)]


class Holder(nn.Module):
    def __init__(self, sparse):
        super().__init__()
        self.sparse = sparse

    def forward(self, features):
        output = self.sparse(features)
        output = output[0] if isinstance(output, tuple) else output
        output = output.wait() if hasattr(output, "wait") else output
        if isinstance(output, torch.Tensor):
            return output
        return torch.cat([value for _, value in sorted(output.to_dict().items())], dim=1)


def largest_error(build, plan, given, world, host=None, inputs=None, wrap=DistributedModelParallel):
    def task(rank):
        torch.manual_seed(0)
        reference = Holder(build(CPU))
        for weight in reference.parameters():
            nn.init.normal_(weight)
        model = wrap(copy.deepcopy(reference), device=CPU, plan=on_cpu(plan), sharders=given)
        copy_weights(reference, model)
        features = inputs(rank) if inputs else features_for(TABLES, rank)
        return float((model(features) - reference(features)).abs().max().detach())

    return max(on_ranks(world, task, host))


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(8))

    def forward(self, embeddings):
        values = [value for _, value in sorted(embeddings.to_dict().items())]
        return torch.cat(values, dim=1)[:, :8] * self.scale


def towers(device):
    return EmbeddingTowerCollection(
        [
            EmbeddingTower(EmbeddingBagCollection(some, device=device), Pooled(), device)
            for some in (TABLES[:2], TABLES[2:])
        ]
    )


def test_r5_towers_keep_to_one_host_each_in_rising_order(monkeypatch):
    ddp = embedding_tower_sharding.DistributedDataParallel
    monkeypatch.setattr(
        embedding_tower_sharding,
        "DistributedDataParallel",
        lambda **arguments: ddp(**{**arguments, "device_ids": None}),
    )
    given, made = [EmbeddingTowerCollectionSharder()], planner(cluster(4, host=2))
    plan = made.plan(Holder(towers(META)), given)
    hosts = [{rank // 2 for rank in plan.plan["sparse"][name].ranks} for name in "abc"]
    assert hosts == [{0}, {0}, {1}]
    assert largest_error(towers, plan, given, 4, 2) < 1e-5

    for entry in plan.plan["sparse"].values():
        entry.ranks = [rank ^ 2 for rank in entry.ranks]
        for shard, rank in zip(entry.sharding_spec.shards, entry.ranks, strict=True):
            shard.placement = dist._remote_device(f"rank:{rank}/cpu")
    assert "later host" in made.evaluate(plan, Holder(towers(META)), given).faults[0]
    assert largest_error(towers, plan, given, 4, 2) > 0.1


def test_a_tower_of_three_tables_is_planned_on_one_host():
    tables = [bag(name, 10**6, dim) for name, dim in zip("abc", (64, 64, 256), strict=True)]
    pooling = {n: only(pooling_factors=[p]) for n, p in zip("abc", (10.0, 30.0, 10.0), strict=True)}
    tower = EmbeddingTower(EmbeddingBagCollection(tables, device=META), Pooled(), META)
    made = planner(cluster(4, 32 * 2**30, host=2), pooling, batch_size=512)
    plan = made.plan(Holder(tower), [EmbeddingTowerSharder()])
    (entries,) = plan.plan.values()
    assert len({rank // 2 for entry in entries.values() for rank in entry.ranks}) == 1


def test_feature_processors():
    def build(device):
        weights = PositionWeightedModuleCollection({f"f_{name}": 4 for name in "abc"}, device)
        return FeatureProcessedEmbeddingBagCollection(
            EmbeddingBagCollection(TABLES, True, device), weights
        )

    plan = planner().plan(Holder(build(META)), get_default_sharders())
    assert largest_error(build, plan, get_default_sharders(), 2) < 1e-5


def test_managed_collision():
    def build(device):
        maps = {
            t.name: MCHManagedCollisionModule(
                t.num_embeddings, device, LFU_EvictionPolicy(), 99, 1000, buckets=2
            )
            for t in TABLES
        }
        collisions = ManagedCollisionCollection(maps, TABLES)
        return ManagedCollisionEmbeddingBagCollection(
            EmbeddingBagCollection(TABLES, device=device), collisions, True
        )

    plan = planner().plan(Holder(build(META)), get_default_sharders())
    assert {entry.sharding_type for entry in plan.plan["sparse"].values()} == {"row_wise"}
    with pytest.raises(PlannerError, match=r"table a has 2 buckets.*multiple of 3"):
        planner(cluster(3)).plan(Holder(build(META)), get_default_sharders())

    def task(rank):
        """Each rank assigns its own slots, so the reference looks up the slots that were given."""
        torch.manual_seed(0)
        reference = build(CPU)
        model = DistributedModelParallel(Holder(build(META)), device=CPU, plan=on_cpu(plan))
        weights = {
            f"sparse.{name}": w
            for name, w in reference.state_dict().items()
            if "embedding_bags" in name
        }
        for name, weight in weights.items():
            for shard in model.state_dict()[name].local_shards():
                shard.tensor.detach().copy_(
                    weight[shard.metadata.shard_offsets[0] :][: len(shard.tensor)]
                )
        output, remapped = (part.wait() for part in model.module.sparse(features_for(TABLES, rank)))
        expected = reference._embedding_module(remapped).to_dict()
        return max(
            float((v - expected[k]).abs().max().detach()) for k, v in output.to_dict().items()
        )

    assert max(on_ranks(2, task)) < 1e-5


def collection(device):
    return EmbeddingBagCollection(TABLES, device=device)


def test_variable_batch_sizes():
    def inputs(rank):
        keys, sizes = [f"f_{name}" for name in "abc"], [2, 4, 1]
        spread = torch.stack([torch.arange(4) % size for size in sizes])
        return KeyedJaggedTensor(
            keys,
            (torch.arange(14) + rank) % 32,
            lengths=torch.full((7,), 2),
            stride_per_key_per_rank=[[size] for size in sizes],
            inverse_indices=(keys, spread),
        )

    constraints = {
        "a": only("row_wise", batch_sizes=[2]),
        "b": only(batch_sizes=[4]),
        "c": only("grid_shard", "column_wise", min_partition=8, batch_sizes=[1]),
    }
    plan = planner(cluster(2), constraints).plan(Holder(collection(META)), sharders())
    assert largest_error(collection, plan, sharders(), 2, inputs=inputs) < 1e-5


def test_quantized_communication_is_priced_and_runs():
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP16), device=CPU)
    given = [EmbeddingBagCollectionSharder(qcomm_codecs_registry=codecs)]
    made, comms = planner(None, dict.fromkeys("abc", only("table_wise"))), []
    for some in (sharders(), given):
        plan = made.plan(Holder(collection(META)), some)
        comms.append(sum(load.comms_ms for load in made.result.rank_loads))
    assert comms[1] == pytest.approx(comms[0] / 2)
    assert 0 < largest_error(collection, plan, given, 2) < 1e-2


def test_the_prefetch_pipelines_buffers_are_counted():
    topology, constraints = (
        cluster(2),
        {"a": only("table_wise", kernels=["fused_uvm_caching"], pooling_factors=[50.0])},
    )

    def peak(pipeline, prefetches):
        estimators = [
            EmbeddingPerfEstimator(topology, constraints),
            EmbeddingStorageEstimator(topology, constraints, pipeline),
        ]
        made = planner(
            topology,
            constraints,
            enumerator=EmbeddingEnumerator(topology, 4, constraints, estimators),
        )
        assert_trains({"ebc": TABLES[:1]}, made, prefetch_pipeline=prefetches)
        return made.result.peak_hbm_bytes

    ids = 2 * 4 * 50  # One more batch of them, their places in the cache, and a second sort.
    plain = peak(PipelineType.NONE, False)
    assert peak(PipelineType.NONE, True) - plain == pytest.approx(ids * (8 + 8 + 40), rel=0.02)
    assert peak(PipelineType.TRAIN_PREFETCH_SPARSE_DIST, True) - plain >= ids * (8 + 8 + 40)


def test_2d_parallelism_plans_one_sharding_group():
    """DMPCollection itself needs CUDA, so each of its sharding groups is run here on its own."""
    constraints = {
        "a": only("row_wise"),
        "b": only("table_wise"),
        "c": only("column_wise", min_partition=8),
    }

    def wrap(module, device, plan, sharders):
        group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
        shared = planner(cluster(2), constraints).collective_plan(module, sharders)
        assert on_cpu(shared) == plan
        assert planner(cluster(2), constraints).collective_plan(module, sharders, group) == shared
        for entry in plan.plan["sparse"].values():  # Placements name global ranks.
            for shard in entry.sharding_spec.shards:
                rank = dist.get_global_rank(group, shard.placement.rank())
                shard.placement = dist._remote_device(f"rank:{rank}/cpu")
        env = ShardingEnv.from_process_group(group)
        return DistributedModelParallel(module, env, device, plan, sharders)

    plan = planner(cluster(2), constraints).plan(Holder(collection(META)), sharders())
    assert largest_error(collection, plan, sharders(), 4, wrap=wrap) < 1e-5


def quantized(tables, split=True):
    model = Holder(EmbeddingBagCollection(tables, device=CPU))
    if split:
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(
            model, [EmbeddingBagCollection]
        )
    return quantize_inference_model(model)


def plan_inference(model, constraints):
    topology = cluster(2, device="cpu")
    kinds = EmbeddingPerfEstimator, EmbeddingStorageEstimator
    estimators = [kind(topology, constraints, is_inference=True) for kind in kinds]
    return planner(
        topology,
        constraints,
        enumerator=EmbeddingEnumerator(topology, 4, constraints, estimators),
        storage_reservation=InferenceStorageReservation(0.1),
    ).plan(model, get_default_sharders())


def inference_error(model, tables, plan, monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)  # Or else it shards onto CUDA.
    weights = {name: w for name, w in model.state_dict().items() if "embedding_bags" in name}
    features = features_for(tables, 0)
    expected = model(features)
    sharded, _ = shard_quant_model(model, 2, "cpu", "cpu", sharding_plan=plan)
    sharded.load_state_dict(weights, strict=False)
    return float((sharded(features) - expected).abs().max())


@pytest.mark.parametrize(
    ("kind", "pooling"),
    [("table_wise", {"pooling": MEAN}), ("column_wise", {"pooling": MEAN}), ("row_wise", {})],
)
def test_quantized_inference(kind, pooling, monkeypatch):
    tables = [bag("a", 64, 32, **pooling), bag("b", 200, 32, **pooling)]
    model = quantized(tables)
    plan = plan_inference(model, dict.fromkeys("ab", only(kind, min_partition=16)))
    assert {entry.compute_kernel for entry in plan.plan["sparse"].values()} == {"quant"}
    assert inference_error(model, tables, plan, monkeypatch) < 1e-5


def test_r11_a_quantized_mean_table_is_not_split_by_rows(monkeypatch):
    means, by_rows = [bag("a", 64, 32, pooling=MEAN)], {"a": only("row_wise")}
    with pytest.raises(PlannerError, match="wrong means by rows"):
        plan_inference(quantized(means), by_rows)
    plan = plan_inference(quantized([bag("a", 64, 32)]), by_rows)
    assert inference_error(quantized(means), means, plan, monkeypatch) > 1e-2


def test_r10_quantized_rows_that_hold_their_scales_are_not_split_by_columns():
    model = quantized([bag("a", 64, 32)], split=False)
    with pytest.raises(PlannerError, match="scale and bias"):
        plan_inference(model, {"a": only("column_wise", min_partition=16)})
