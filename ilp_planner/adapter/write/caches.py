"""Keeps cached shards that would inflate each other's cache in different kernels.

A kernel has one cache. It is as wide as the kernel's widest cached shard, and has the mean of their
load factors. TorchRec gives shards different kernels if their `reserved_memory` differs, and a few
bytes more of that change nothing else. Virtual tables of different widths or eviction policies
would fail in one kernel.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import replace

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter.price.variants import CACHING_KERNELS, with_cache_factor
from ilp_planner.adapter.table_settings import CACHE_RESERVED_MEMORY, CACHE_SETS, EVICTION
from ilp_planner.problem.data import Problem, is_virtual


def keep_caches_apart(options: Sequence[ShardingOption], problem: Problem) -> list[ShardingOption]:
    """Returns the options, with a tagged copy in place of each one that needs another kernel."""
    tables = {(table.module, table.name): table for table in problem.tables}
    kernels: dict[tuple[str, str, float], dict[Hashable, list[int]]] = defaultdict(dict)
    for position, option in enumerate(options):
        if option.compute_kernel in CACHING_KERNELS or is_virtual(option.compute_kernel):
            table = tables.get((option.path, option.name))
            own = table.settings if table else {}
            reserved = option.cache_params and option.cache_params.reserved_memory
            reserved = own.get(CACHE_RESERVED_MEMORY, 0.0) if reserved is None else reserved
            # A cache of a fixed number of sets is priced for each table.
            size = option.name if own.get(CACHE_SETS) else option.cache_load_factor
            if problem.is_serving:  # Its kernels mix dtypes, and have the sharder's factor.
                size = table and table.demand and table.demand.element_bytes
            caches = kernels[option.path, option.sharding_type, reserved]
            caches.setdefault((option.shards[0].size[1], size, own.get(EVICTION)), []).append(
                position
            )
    tagged, taken = list(options), set(kernels)
    for (path, kind, reserved), caches in kernels.items():
        for positions in list(caches.values())[1:]:
            while (path, kind, reserved) in taken:
                reserved += 1
            taken.add((path, kind, reserved))
            for position in positions:
                option = tagged[position] = with_cache_factor(options[position], None)
                params = option.cache_params or CacheParams()
                option.cache_params = replace(params, reserved_memory=float(reserved))
    return tagged
