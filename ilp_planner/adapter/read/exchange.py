"""Reads how a table's ids and outputs pass through a step, which decides how often each is held."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import CommOp

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import kernel_group
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.problem.data import is_key_value

LEAST_WIDTH = 32
"""No narrower column shard is offered, unless the table's `min_partition` allows it."""
LEAST_BALANCING_WIDTH = 16
"""The same for a sequence table whose row shards would be uneven."""


@dataclass(frozen=True)
class Exchange:
    """What a step's buffers depend on, beside a table's `Demand`.

    Attributes:
        types: The sharding types that the table is offered.
        column_shards: The most that it may be split into. Each is sent a copy of the ids.
        bags, samples: Over all features, the bags that a rank sends and those that it gets back.
            With variable batch sizes, several samples may share a bag.
        id_bytes: The size of an id, with its weight.
        encodes: The copies of a message that quantizing makes, beside the quantized one.
        several_types, several_kernels: Its collection's outputs may be joined from these.
        several_features: Its collection has them, so column shards come back interleaved.
        is_reordered: Its collection's pooled output may be copied once more, into another order.
    """

    types: frozenset[str] = frozenset()
    column_shards: int = 1
    bags: float = 0.0
    samples: float = 0.0
    id_bytes: int = 8
    encodes: int = 0
    several_types: bool = False
    several_kernels: bool = False
    several_features: bool = True
    is_reordered: bool = False


@dataclass(frozen=True)
class Choices:
    """The sharding types and the kernels that a table may take, and its most column shards."""

    types: frozenset[str]
    kernels: frozenset[str]
    column_shards: int = 1


def choices_among(table: TableFacts, offers: Sequence[ShardingOption]) -> Choices:
    """Allows for the narrower shards of a wider search, since a rank's room is the same in it."""
    types, dim = frozenset(offer.sharding_type for offer in offers), table.weight.shape[1]
    least = table.constraint.min_partition or (
        LEAST_WIDTH if table.pooled else LEAST_BALANCING_WIDTH
    )
    has_columns = any("column" in kind or "grid" in kind for kind in types)
    kernels = frozenset(offer.compute_kernel for offer in offers)
    return Choices(types, kernels, max(1, dim // least) if has_columns else 1)


def exchanges_of(
    tables: Sequence[tuple[TableFacts, Choices]], batch_size: int
) -> Mapping[TableKey, Exchange]:
    types: dict[str, set[str]] = defaultdict(set)
    kernels: dict[str, set[Hashable]] = defaultdict(set)
    counts = Counter(table.collection for table, _ in tables)
    for table, choices in tables:
        types[table.collection] |= choices.types
        # A cached table may get a kernel of its own, which keeps its cache apart from others.
        may_be_alone = any(k.endswith("caching") or is_key_value(k) for k in choices.kernels)
        kernels[table.collection].add(table.key if may_be_alone else kernel_group(table))

    def exchange(table: TableFacts, choices: Choices) -> Exchange:
        is_weighted = getattr(table.module, "is_weighted", bool)() or table.constraint.is_weighted
        has_positions = getattr(table.config, "need_pos", False)
        has_positions = has_positions or compat.has_feature_processors(table.module)
        return Exchange(
            choices.types,
            choices.column_shards,
            *_bags_and_samples(table, batch_size),
            id_bytes=12 if is_weighted or has_positions else 8,
            encodes=max(map(_copies_to_encode, codecs_of(table)), default=0),
            several_types=min(len(types[table.collection]), counts[table.collection]) > 1,
            several_kernels=len(kernels[table.collection]) > 1,
            several_features=counts[table.collection] * _feature_count(table) > 1,
        )

    return {table.key: exchange(table, choices) for table, choices in tables}


def _feature_count(table: TableFacts) -> int:
    named = getattr(table.config, "feature_names", ())
    return max(len(table.constraint.pooling_factors), len(named))


def _bags_and_samples(table: TableFacts, batch_size: int) -> tuple[float, float]:
    constraint, features = table.constraint, _feature_count(table)
    poolings = fmean(constraint.num_poolings or [1])
    bags = features * poolings * fmean(constraint.batch_sizes or [batch_size])
    return bags, max(bags, features * poolings * batch_size)


def codecs_of(table: TableFacts, *operations: CommOp) -> list[Any]:
    """Returns the forward and the backward codec of these collectives, or of all."""
    registry = compat.codecs(table.sharder)
    pairs = [registry.get(one.name) for one in operations] if operations else registry.values()
    return [codec for pair in pairs if pair for codec in (pair.forward, pair.backward)]


def _copies_to_encode(codec: Any) -> int:
    """A message is clamped, and before that scaled if it has a loss scale."""
    is_plain = getattr(getattr(codec, "quantized_dtype", None), "itemsize", 4) == 4
    return 0 if is_plain else 1 + compat.scales_loss(codec)
