"""Works out the order in which TorchRec's sharded collections put out their tables under a plan.

A collection puts out one sharding type after another, as they first occur among its tables. Within
a type it goes by rank, within a rank by kernel, and within a kernel by table. A table that is
split counts on its first rank.
"""

from collections.abc import Hashable, Mapping
from typing import Any, NamedTuple

from ilp_planner.adapter.read.kernels import cache_settings, kernel_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.adapter.table_settings import settings_of
from ilp_planner.problem.data import is_key_value
from ilp_planner.problem.diff import Shardings


class Position(NamedTuple):
    """Where a table's output is. Each part but `rank` is the index of the first such table."""

    collection: int
    sharding_type: int
    rank: int
    kernel: int
    table: int


def output_positions(
    tables: Mapping[TableKey, TableFacts], shardings: Shardings, entries: Mapping[TableKey, Any]
) -> dict[TableKey, Position]:
    """`entries` are those of a `ShardingPlan`. For any other table, its constraint counts."""
    firsts: dict[Hashable, int] = {}
    positions = {}
    for index, (key, table) in enumerate(tables.items()):
        if (sharding := shardings.get(key)) is None:
            continue
        kind = table.collection, sharding.sharding_type
        width = sharding.sizes[0][1] if sharding.sizes else 0
        kernel = kernel_key(table, sharding.kernel, width, entries.get(key, table.constraint))
        ranks = (0,) if sharding.sharding_type == "data_parallel" else sharding.ranks
        for group in (table.collection, kind, *((kind, rank, kernel) for rank in ranks)):
            firsts.setdefault(group, index)
        rank = min(ranks)
        positions[key] = Position(
            firsts[table.collection], firsts[kind], rank, firsts[kind, rank, kernel], index
        )
    return positions


def output_order(
    tables: Mapping[TableKey, TableFacts], shardings: Shardings, entries: Mapping[TableKey, Any]
) -> tuple[TableKey, ...]:
    positions = output_positions(tables, shardings, entries)
    return tuple(sorted(positions, key=positions.__getitem__))


def kernel_key(table: TableFacts, kernel: str, width: int, entry: Any) -> Hashable:
    """Returns a value that a rank's tables share if TorchRec's `group_tables` joins them."""
    optimizer, settings = optimizer_state(table), settings_of(entry)
    cache = {f"cache_{name}": one for name, one in settings.pop("cache_params", {}).items()}
    arguments = {**kernel_arguments(table), **settings, **cache}
    arguments["optimizer"] = optimizer.is_named and optimizer.name
    arguments["learning_rate"] = arguments.pop("lr", arguments.get("learning_rate"))
    ignored = "cache_load_factor", "cache_stats"
    is_prefetched = is_key_value(kernel) or (
        kernel.endswith("caching") and cache_settings(table, entry.cache_params).is_prefetched
    )
    return (
        table.data_type,
        table.pooled and getattr(table.config, "pooling", None),
        kernel.split("_uvm")[0],
        is_prefetched and width,
        *(
            getattr(table.config, name, False)
            for name in ("enable_embedding_update", "stash_weights")
        ),
        arguments.get("use_one_tbe_per_table") and table.name,
        frozenset((name, repr(one)) for name, one in arguments.items() if name not in ignored),
    )
