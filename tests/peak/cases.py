"""Models whose tables are tiny beside a step's buffers, with their plans and their batches."""

import random
from dataclasses import dataclass

import torch
from torch import nn
from torchrec import DataType, KeyedJaggedTensor
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.streamable import Pipelineable

from ilp_planner import SolverOptions
from tests.support.models import META, Model, bag, cluster, only, planner, sequence

KINDS = "table_wise", "column_wise", "row_wise", "table_row_wise", "data_parallel"
TWISTS = "plain", "sequences", "variable batches", "quantized collectives", "pipeline"


@dataclass(frozen=True)
class Case:
    """One collection, with a table for each of `kinds`. `codec` names a `CommType`."""

    kinds: tuple[str, ...]
    is_pooled: bool = True
    dtype: str = "FP32"
    rows: int = 600
    dim: int = 64
    features: int = 1
    batch_size: int = 1024
    pooling: int = 2
    is_variable: bool = False
    codec: str | None = None
    is_pipelined: bool = False

    @property
    def bags(self):
        """The bags of one feature. With variable batch sizes, two samples share each."""
        return self.batch_size // (1 + self.is_variable)

    def keys(self, number):
        return [f"f{number}_{feature}" for feature in range(self.features)]

    def model(self):
        tables = []
        for number in range(len(self.kinds)):
            table = (bag if self.is_pooled else sequence)(f"t{number}", self.rows, self.dim)
            table.feature_names, table.data_type = self.keys(number), DataType[self.dtype]
            tables.append(table)
        return Step(Model(META, tables=tables).tables)

    def sharders(self, device=None):
        """Without a device they are for planning, and their codecs are never run."""
        precision = self.codec and CommType[self.codec]
        codecs = precision and get_qcomm_codecs_registry(
            QCommsConfig(precision, precision), device=device or torch.device("cpu")
        )
        kind = EmbeddingBagCollectionSharder if self.is_pooled else EmbeddingCollectionSharder
        return [kind(qcomm_codecs_registry=codecs)]

    def plan(self, ranks, ranks_per_host):
        """Returns the plan, and the bytes that it says each rank needs."""
        constraints = {
            f"t{number}": only(
                kind,
                kernels=["dense" if kind == "data_parallel" else "fused"],
                min_partition=self.dim // 2,
                pooling_factors=[float(self.pooling)] * self.features,
                batch_sizes=[self.bags] * self.features if self.is_variable else None,
            )
            for number, kind in enumerate(self.kinds)
        }
        made = planner(
            cluster(ranks, 2**32, ranks_per_host),
            constraints,
            batch_size=self.batch_size,
            solver=SolverOptions(gap=0.05),
        )
        plan = made.plan(self.model(), self.sharders())
        pairs = zip(made.result.rank_loads, made.result.problem.ranks, strict=True)
        return plan, [load.hbm_bytes + rank.batch_hbm_bytes for load, rank in pairs]

    def batch(self, device):
        keys = [key for number in range(len(self.kinds)) for key in self.keys(number)]
        lengths = torch.full((len(keys) * self.bags,), self.pooling, dtype=torch.int32)
        ids = torch.randint(self.rows, (len(lengths) * self.pooling,))
        inverse = (torch.arange(self.batch_size) % self.bags).repeat(len(keys), 1)
        variable = {
            "stride_per_key_per_rank": [[self.bags]] * len(keys),
            "inverse_indices": (keys, inverse),
        }
        features = KeyedJaggedTensor(
            keys, ids, lengths=lengths, **(variable if self.is_variable else {})
        )
        return Batch(features).to(device)


def drawn(seed):
    """The twists come in turn, so that any five seeds in a row have them all."""
    rng, twist = random.Random(seed), TWISTS[seed % len(TWISTS)]
    is_variable = twist == "variable batches"
    is_pooled = twist != "sequences" and (twist in TWISTS[:3] or rng.random() < 0.6)
    kinds = KINDS[: 4 if is_variable else None if is_pooled else 3]  # The others need CUDA.
    kinds = rng.choices(rng.sample(kinds, rng.choice((1, 1, 2))), k=rng.randint(1, 3))
    is_uniform = is_variable or "data_parallel" in kinds
    return Case(
        tuple(kinds),
        is_pooled,
        dtype="FP32" if is_uniform else rng.choice(("FP32", "FP16")),
        rows=rng.choice((600, 12_000)),
        dim=rng.choice((64, 128)),
        features=rng.choice((1, 3)),
        batch_size=rng.choice((1024, 2048)) if is_pooled else 256,
        pooling=rng.choice((1, 6)) if is_pooled else rng.choice((8, 20)),
        is_variable=is_variable,
        codec=rng.choice(("FP16", "BF16")) if twist == "quantized collectives" else None,
        is_pipelined=twist == "pipeline",
    )


@dataclass
class Batch(Pipelineable):
    features: KeyedJaggedTensor

    def to(self, device, non_blocking=False):
        return Batch(self.features.to(device, non_blocking))

    def record_stream(self, stream):
        self.features.record_stream(stream)


class _FullGradient(torch.autograd.Function):
    """A loss that keeps its input and that input's gradient to the end, as a dense model may."""

    @staticmethod
    def forward(context, *embeddings):
        context.inputs = [one.detach() for one in embeddings]
        return embeddings[0].new_zeros(())

    @staticmethod
    def backward(context, _):
        context.gradients = tuple(map(torch.ones_like, context.inputs))
        return context.gradients


@torch.fx.wrap
def _loss(output):
    output = output.wait() if hasattr(output, "wait") else output
    parts = output.values() if isinstance(output, dict) else [output]
    return _FullGradient.apply(*(part.values() for part in parts))


class Step(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables

    def forward(self, batch):
        return _loss(self.tables(batch.features)), None
