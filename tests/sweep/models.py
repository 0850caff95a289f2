"""Builds a case's module, its sharder, its unsharded twin and its batches."""

import pkgutil

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.ao.quantization import PlaceholderObserver, QConfig
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
    optim,
)
from torchrec.distributed import (
    embedding,
    embedding_tower_sharding,
    embeddingbag,
    fp_embeddingbag,
    fused_embedding,
    fused_embeddingbag,
    itep_embeddingbag,
    mc_embedding,
    mc_embeddingbag,
    quant_embedding,
    quant_embeddingbag,
)
from torchrec.distributed.mc_modules import InferManagedCollisionCollectionSharder
from torchrec.inference.modules import quantize_inference_model
from torchrec.modules import (
    fused_embedding_modules,
    itep_embedding_modules,
    mc_embedding_modules,
    mc_modules,
)
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.modules.itep_modules import GenericITEPModule
from torchrec.quant.embedding_modules import (
    QuantManagedCollisionEmbeddingBagCollection,
    QuantManagedCollisionEmbeddingCollection,
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
    quantize_state_dict,
)

from ilp_planner.adapter.read.tables import collections_in
from tests.support.gloo import CPU
from tests.sweep.cases import SEQUENCES

RATE, EPS, BATCH = 0.1, 0.5, 4
STRIDES = {"x": 3, "y": 4, "z": 2}
"""With variable batches, each feature has so many distinct samples. The keys come in reverse."""
OPTIMIZERS = {
    "EXACT_SGD": torch.optim.SGD,
    "EXACT_ADAGRAD": torch.optim.Adagrad,
    "EXACT_ROWWISE_ADAGRAD": optim.RowWiseAdagrad,
    "ADAM": torch.optim.Adam,
}


def configs(case, dtype=None):
    rows = 2 if case.tables == "tiny" else 36
    if case.tables == "tiny" and "collision" in case.module:
        rows = 8  # Each rank's bucket needs a slot, and one for ids that have none.
    a = {"name": "a", "feature_names": ["x", "y"], "data_type": DataType[dtype or case.dtype]}
    b = {"name": "b", "feature_names": ["y", "z"] if case.tables == "shared" else ["z"]}
    if case.module in SEQUENCES:
        return [EmbeddingConfig(rows, 16, **a), EmbeddingConfig(52, 16, **b)]
    mode = PoolingType[case.mode]
    return [EmbeddingBagConfig(rows, 16, pooling=mode, **a), EmbeddingBagConfig(52, 24, **b)]


class Scaled(nn.Module):
    """A tower's interaction."""

    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, embeddings):
        return torch.cat([v for _, v in sorted(embeddings.to_dict().items())], dim=1) * self.scale


def _collection(case, tables, device):
    if case.module in SEQUENCES:
        return EmbeddingCollection(tables, device)
    is_weighted = case.module == "weighted" or "processed" in case.module
    return EmbeddingBagCollection(tables, is_weighted, device)


def _wrapped(case, tables, device):
    """The modules that compute more than a lookup, and so are their own unsharded twin."""
    if case.module == "torch_bag":
        return nn.EmbeddingBag(tables[0].num_embeddings, 16, mode="sum", include_last_offset=True)
    if case.module == "towers":
        parts = (_collection(case, [table], device) for table in tables)
        return EmbeddingTowerCollection([EmbeddingTower(p, Scaled(), device) for p in parts])
    inner = _collection(case, tables, device)
    if "processed" in case.module:
        positions = PositionWeightedModuleCollection(dict.fromkeys(STRIDES, 4), CPU)
        for weight in positions.parameters():
            weight.data.copy_(torch.linspace(0.5, 2, 4))
        return FeatureProcessedEmbeddingBagCollection(inner, positions)
    return EmbeddingTower(inner, Scaled(), device) if case.module == "tower" else inner


def unsharded(case):
    return nn.ModuleDict({"sparse": _wrapped(case, configs(case, "FP32"), CPU)})


def with_collisions(case, module, device):
    tables, policy = next(collections_in(module))[1], mc_modules.LFU_EvictionPolicy()
    maps = {
        t.name: mc_modules.MCHManagedCollisionModule(
            t.num_embeddings,
            device,
            policy,
            2,
            t.num_embeddings if case.is_quantized else 1000,
            buckets=4,
        )
        for t in tables
    }
    kinds = (
        mc_embedding_modules.ManagedCollisionEmbeddingBagCollection,
        mc_embedding_modules.ManagedCollisionEmbeddingCollection,
    )
    collisions = mc_modules.ManagedCollisionCollection(maps, tables)
    return kinds[case.module in SEQUENCES](module, collisions, True)


def _quantized_collisions(case, inner):
    kinds = QuantManagedCollisionEmbeddingBagCollection, QuantManagedCollisionEmbeddingCollection
    module = with_collisions(case, inner, CPU)
    observers = (PlaceholderObserver.with_args(dtype=kind) for kind in (torch.float, torch.qint8))
    module.qconfig = QConfig(*observers)
    inner._table_name_to_quantized_weights = {}  # Without these, every weight would be zero.
    quantize_state_dict(
        inner, inner._table_name_to_quantized_weights, dict.fromkeys("ab", DataType.INT8)
    )
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(module, [type(inner)])
    return nn.ModuleDict({"sparse": kinds[case.module in SEQUENCES].from_float(module)})


def quantized(case, model):
    if "collision" in case.module:
        return _quantized_collisions(case, model["sparse"])
    kinds = [EmbeddingBagCollection, EmbeddingCollection, FeatureProcessedEmbeddingBagCollection]
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, kinds)
    return quantize_inference_model(nn.ModuleDict({"model": model}))["model"]  # It needs a parent.


def build(case, device):
    if case.is_quantized:
        return quantized(case, unsharded(case))
    tables, is_sequence = configs(case), case.module in SEQUENCES
    module = _wrapped(case, tables, device)
    if case.module.startswith("fused"):
        kinds = (
            fused_embedding_modules.FusedEmbeddingBagCollection,
            fused_embedding_modules.FusedEmbeddingCollection,
        )
        settings = {"lr": RATE} | ({} if case.optimizer == "EXACT_SGD" else {"eps": EPS})
        module = kinds[is_sequence](tables, OPTIMIZERS[case.optimizer], settings, device=device)
    elif case.module.startswith("collision"):
        module = with_collisions(case, module, device)
    elif case.module.startswith("pruned"):
        kinds = (
            itep_embedding_modules.ITEPEmbeddingBagCollection,
            itep_embedding_modules.ITEPEmbeddingCollection,
        )
        sizes = {t.name: t.num_embeddings * 2 for t in tables}
        module = kinds[is_sequence](module, GenericITEPModule(sizes, enable_pruning=False))
    elif case.module == "prioritized":
        module = _from_1_8("modules.pec_embedding_modules.PECEmbeddingCollection")(module)
    return nn.ModuleDict({"sparse": module})


def sharder(case):
    params = {"optimizer": EmbOptimType[case.optimizer], "learning_rate": RATE, "eps": EPS}
    bags = embeddingbag.EmbeddingBagCollectionSharder(params)
    sequences = embedding.EmbeddingCollectionSharder(params, use_index_dedup=case.dedups)
    return {
        "bags": lambda: bags,
        "weighted": lambda: bags,
        "sequences": lambda: sequences,
        "fused_bags": fused_embeddingbag.FusedEmbeddingBagCollectionSharder,
        "fused_sequences": fused_embedding.FusedEmbeddingCollectionSharder,
        "processed": lambda: fp_embeddingbag.FeatureProcessedEmbeddingBagCollectionSharder(bags),
        "collision_bags": lambda: mc_embeddingbag.ManagedCollisionEmbeddingBagCollectionSharder(
            bags
        ),
        "collision_sequences": lambda: mc_embedding.ManagedCollisionEmbeddingCollectionSharder(
            sequences
        ),
        "pruned_bags": lambda: itep_embeddingbag.ITEPEmbeddingBagCollectionSharder(bags),
        "pruned_sequences": lambda: itep_embeddingbag.ITEPEmbeddingCollectionSharder(sequences),
        "prioritized": lambda: _from_1_8("distributed.pec_embedding.PECEmbeddingCollectionSharder")(
            fused_params=params
        ),
        "tower": lambda: embedding_tower_sharding.EmbeddingTowerSharder(params),
        "towers": lambda: embedding_tower_sharding.EmbeddingTowerCollectionSharder(params),
        "torch_bag": lambda: embeddingbag.EmbeddingBagSharder(params),
        "quantized_bags": quant_embeddingbag.QuantEmbeddingBagCollectionSharder,
        "quantized_sequences": quant_embedding.QuantEmbeddingCollectionSharder,
        "quantized_collision_bags": lambda: (
            quant_embeddingbag.QuantManagedCollisionEmbeddingBagCollectionSharder(
                quant_embeddingbag.QuantEmbeddingBagCollectionSharder(),
                InferManagedCollisionCollectionSharder(),
            )
        ),
        "quantized_collision_sequences": lambda: (
            quant_embedding.QuantManagedCollisionEmbeddingCollectionSharder(
                quant_embedding.QuantEmbeddingCollectionSharder(),
                InferManagedCollisionCollectionSharder(),
            )
        ),
        "quantized_processed": (
            quant_embeddingbag.QuantFeatureProcessedEmbeddingBagCollectionSharder
        ),
    }[case.module]()


def batch(case, seed):
    """Some bags are empty, and the keys are in another order than the tables."""
    generator = torch.Generator().manual_seed(seed)
    keys, is_variable = list(STRIDES)[::-1], case.batches == "variable"
    strides = [STRIDES[key] if is_variable else BATCH for key in keys]
    lengths = [torch.randint(0, 4, (stride,), generator=generator) for stride in strides]
    for some in lengths:
        some[0] = 3
    rows = {f: t.num_embeddings for t in configs(case)[::-1] for f in t.feature_names}
    ids = [
        torch.randint(rows[key], (int(some.sum()),), generator=generator)
        for key, some in zip(keys, lengths, strict=True)
    ]
    values = torch.cat(ids)
    weights = torch.rand(len(values), generator=generator) if case.module == "weighted" else None
    variable = {
        "stride_per_key_per_rank": [[stride] for stride in strides],
        "inverse_indices": (keys, torch.stack([torch.arange(BATCH) % s for s in strides])),
    }
    return KeyedJaggedTensor(
        keys, values, weights, torch.cat(lengths), **(variable if is_variable else {})
    )


def in_full(features):
    """The batch with each sample written out, as it was before equal ones were merged."""
    bags = []
    for key in features.keys():  # noqa: SIM118
        one = features[key]
        ids = one.values().split(one.lengths().tolist())
        weights = one.to_dense_weights() or ids
        bags += [(ids[i % len(ids)], weights[i % len(ids)]) for i in range(BATCH)]
    values, weights = map(torch.cat, zip(*bags, strict=True))
    lengths = torch.tensor([len(ids) for ids, _ in bags])
    is_weighted = features.weights_or_none() is not None
    return KeyedJaggedTensor(features.keys(), values, weights if is_weighted else None, lengths)


def _from_1_8(name):
    """Imports it only for the case that needs it, so that the others run on earlier releases."""
    return pkgutil.resolve_name(f"torchrec.{name}")
