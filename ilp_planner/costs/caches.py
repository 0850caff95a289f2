"""When a UVM cache thrashes.

FBGEMM hashes a row to one set of 32 lines. A batch's lines stay in use until its backward pass, and
the prefetch pipeline inserts the next batch before that. A row that finds no free line in its set
overflows: it is read and updated in host memory.
"""

import math
from dataclasses import dataclass

from ilp_planner.problem.ids import IdSpread

WAYS = 32
BATCHES_IN_FLIGHT = 2
THRASHING_SHARE = 0.1
"""A cache thrashes if more than this share of a batch's distinct rows overflow."""


@dataclass(frozen=True)
class Misses:
    """What a cache does not serve in one step.

    Attributes:
        fetched_rows: The distinct rows that it did not hold.
        overflow_rows, overflow_ids: Those of them that find no line, and the ids that ask for them.
    """

    fetched_rows: float = 0.0
    overflow_rows: float = 0.0
    overflow_ids: float = 0.0


NO_MISSES = Misses()


def rows_without_a_line(rows: float, lines: float) -> float:
    """Returns sets * E[max(0, X - WAYS)], where a set's rows are X ~ Poisson(rows / sets)."""
    if not (rows and lines):
        return rows
    sets = lines / WAYS
    mean = rows / sets
    chance, free_lines = math.exp(-mean), 0.0
    for taken in range(WAYS):
        free_lines += chance * (WAYS - taken)
        chance *= mean / (taken + 1)
    return max(0.0, rows - sets * (WAYS - free_lines))


def cache_misses(
    spread: IdSpread,
    ids: float,
    factor: float,
    fetches: float | None = None,
    shard: tuple[float, float] | None = None,
) -> Misses:
    """Returns the misses of a cache with this load factor, if its table gets so many ids in a step.

    Args:
        fetches: The rows that the whole table fetches, if its statistics say.
        shard: The shard's rows, and its share of the distinct rows. The default is the whole table.
    """
    rows, share = shard or (spread.rows, 1.0)
    fetched = (spread.distinct(ids, factor) if fetches is None else fetches) * share
    in_flight = min(spread.distinct(BATCHES_IN_FLIGHT * ids) * share, rows)
    overflow = min(rows_without_a_line(in_flight, factor * rows), fetched)
    return Misses(fetched, overflow, overflow * spread.ids_per_row(ids, factor))


def thrashes(spread: IdSpread, ids: float, factor: float, fetches: float | None = None) -> bool:
    overflow = cache_misses(spread, ids, factor, fetches).overflow_rows
    return overflow > THRASHING_SHARE * spread.distinct(ids)
