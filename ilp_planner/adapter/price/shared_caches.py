"""What another planner's plan allocates beyond its prices, where unlike shards share a cache."""

from collections import defaultdict
from collections.abc import Hashable, Mapping
from dataclasses import replace

from ilp_planner.adapter.price.storage import CACHED, cache_bytes
from ilp_planner.adapter.read.kernels import kernel_group
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.tables import TableKey
from ilp_planner.problem.diff import TableSharding

_Shard = tuple[ModelTable, int, int, float | None]
"""A cached shard: its table, its rows, its columns, and the load factor that the plan states."""


def shared_cache_bytes(model: Model, shardings: Mapping[TableKey, TableSharding]) -> list[int]:
    """Returns the HBM that each rank needs on top of one cache for each of its shards."""
    kernels: dict[tuple[int, Hashable], list[_Shard]] = defaultdict(list)
    for declared in model.tables:
        sharding = shardings[declared.facts.key]
        if sharding.kernel != CACHED:
            continue
        table = declared.under(sharding.settings)
        cache = table.cache
        if sharding.settings and sharding.settings.reserved_memory is not None:
            cache = replace(cache, reserved_memory=sharding.settings.reserved_memory)
        settings = table.facts.collection, kernel_group(table.facts), cache
        for rank, (rows, columns) in zip(sharding.ranks, sharding.sizes, strict=True):
            # TorchRec itself keeps widths apart under the prefetch pipeline.
            width = columns if table.cache.is_prefetched else None
            kernel = settings, sharding.sharding_type, width
            kernels[rank, kernel].append((table, rows, columns, sharding.cache_factor))
    extra = [0] * model.topology.world_size
    for (rank, _), shards in kernels.items():
        if len({shard[2:] for shard in shards}) > 1:
            extra[rank] += _excess_bytes(shards)
    return [max(0, size) for size in extra]


def _excess_bytes(shards: list[_Shard]) -> int:
    """The cache has the widest width, and the mean of the stated factors by their tables' rows."""
    cache = shards[0][0].cache
    stated = [
        (table.facts.weight.shape[0], factor or cache.default_factor)
        for table, _, _, factor in shards
        if factor or cache.is_factor_given
    ] or [(1, cache.default_factor)]
    mean = sum(rows * factor for rows, factor in stated) / sum(rows for rows, _ in stated)
    _, rows, columns, _ = zip(*shards, strict=True)
    priced = sum(cache_bytes(cache, r, c, f or cache.default_factor) for _, r, c, f in shards)
    return cache_bytes(cache, sum(rows), max(columns), mean) - priced
