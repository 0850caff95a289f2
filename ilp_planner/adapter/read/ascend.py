"""The range that Rec SDK Torch documents for planning on Ascend NPUs."""

import dataclasses
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from torchrec.distributed.planner.types import ParameterConstraints, ShardingOption

from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.settings import SearchSpace
from ilp_planner.wording import format_list

PAIRS = {"row_wise": "fused", "data_parallel": "dense"}
MAX_RANKS = 8
MAX_BATCH_SIZE = 1_000_000
_UNSET = (
    "enumerator",
    "storage_reservation",
    "proposer",
    "partitioner",
    "performance_model",
    "stats",
    "callbacks",
)


def _refuse(found: str, documented: str) -> InvalidInputError:
    return InvalidInputError(
        f"{found}, and Rec SDK Torch documents {documented}. To plan outside that range, pass "
        "ascend_range=False (on the command line, --no-ascend-range)."
    )


def check_arguments(arguments: Mapping[str, Any], search: SearchSpace) -> None:
    """Refuses any of the stock planner's arguments, as the user gave them, that is out of range."""
    world, batch = arguments["topology"].world_size, arguments["batch_size"]
    if world > MAX_RANKS:
        raise _refuse(f"world_size is {world}", f"1 to {MAX_RANKS}")
    if batch is not None and not 1 <= batch <= MAX_BATCH_SIZE:
        raise _refuse(f"batch_size is {batch:,}", f"1 to {MAX_BATCH_SIZE:,}")
    if arguments["constraints"] is None:
        raise _refuse("constraints is None", "that it is given")
    if not arguments.get("debug", True):
        raise _refuse("debug is False", "only True")
    if given := [name for name in _UNSET if arguments.get(name) is not None]:
        raise _refuse(f"{format_list(given)} is given", "only None")
    if search.cache_sizes or search.column_widths:
        raise _refuse("The search is widened", "no offloading and no column-wise sharding")


def asks_for_replicas(table: TableFacts) -> bool:
    """A hash table loses its map if it is replicated, so only its user may choose that."""
    types, kernels = table.constraint.sharding_types, table.constraint.compute_kernels
    return "data_parallel" in types if types else list(kernels or ()) == ["dense"]


def in_range(
    offers: Iterable[ShardingOption], tables: Collection[TableFacts]
) -> list[ShardingOption]:
    replicable = {table.key for table in tables if asks_for_replicas(table)}
    kept = [
        offer
        for offer in offers
        if PAIRS.get(offer.sharding_type) == offer.compute_kernel
        and (offer.sharding_type == "row_wise" or (offer.path, offer.name) in replicable)
    ]
    served = {(offer.path, offer.name) for offer in kept}
    for table in tables:
        named = [
            *(table.constraint.sharding_types or ()),
            *(table.constraint.compute_kernels or ()),
        ]
        outside = [name for name in named if name not in (*PAIRS, *PAIRS.values())]
        if outside or table.key not in served:
            raise _refuse(
                f"Table {table.full_name} asks for {format_list(outside or named)}",
                "only row_wise with fused, or data_parallel with dense",
            )
    return kept


def constrained(tables: Iterable[TableFacts]) -> dict[str, ParameterConstraints]:
    """Returns constraints that keep the stock planner to the same range."""
    return {
        table.name: dataclasses.replace(
            table.constraint,
            sharding_types=table.constraint.sharding_types
            or ["data_parallel" if asks_for_replicas(table) else "row_wise"],
            compute_kernels=table.constraint.compute_kernels or list(PAIRS.values()),
        )
        for table in tables
    }
