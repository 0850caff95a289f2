"""The memory that each rank needs for its own batch, which no plan can move elsewhere."""

from collections.abc import Iterator
from dataclasses import replace

from ilp_planner.problem.data import Capacity, Problem, device_tier
from ilp_planner.wording import format_apart


def own_batch_bytes(problem: Problem) -> list[int]:
    return [getattr(rank, f"batch_{device_tier(problem.device)}_bytes") for rank in problem.ranks]


def with_own_batch(problem: Problem, size: int) -> tuple[Capacity, ...]:
    """Returns the problem's ranks, each with so many bytes for its own batch."""
    field = f"batch_{device_tier(problem.device)}_bytes"
    return tuple(replace(rank, **{field: size}) for rank in problem.ranks)


def batch_overflows(problem: Problem) -> Iterator[str]:
    """Yields a sentence for each rank that cannot hold its own batch, even with no shard.

    Reserving all of a device is a way to keep tables off it, and leaves it room for its batch.
    """
    tier = device_tier(problem.device)
    sizes = zip(problem.ranks, own_batch_bytes(problem), strict=True)
    for number, (rank, needed) in enumerate(sizes):
        if 0 < (room := getattr(rank, f"{tier}_bytes")) < needed:
            needs, has = format_apart(needed, room)
            yield f"rank {number} needs {needs} of {tier.upper()} for its own batch, and has {has}"
