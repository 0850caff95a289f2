"""The work of one shard's lookup, in the units that a profile has rates for."""

from collections.abc import Mapping

from ilp_planner.costs.caches import NO_MISSES, Misses
from ilp_planner.problem.step import Demand

Work = dict[str, float]
"""An amount of each unit. A pass takes the sum of amount * rate over its units."""

FORWARD_UNITS = (
    "shard",
    "id",
    "id_byte",
    "half_id_element",
    "bag",
    "output_byte",
    "distinct_row",
    "distinct_byte",
    "fetched_byte",
    "overflow_id_byte",
)
BACKWARD_UNITS = (
    "shard",
    "id",
    "id_element",
    "id_warp_element",
    "output_byte",
    "distinct_row",
    "distinct_byte",
    "half_distinct_element",
    "adaptive_element",
    "state_byte",
    "weight_byte",
    "overflow_byte",
)
"""docs/reference/formats.md says what each unit is."""

WARP_ELEMENTS = 128
"""A warp adds up a row's gradients with 4 elements in each of 32 threads, idle or not."""


def lookup_work(
    demand: Demand,
    shape: tuple[int, int],
    ids: float,
    bags: float,
    distinct: float,
    misses: Misses = NO_MISSES,
    least_row_bytes: float = 0.0,
) -> Work:
    """Counts the work of a shard of this shape.

    Args:
        ids, bags, distinct: What it looks up in a step, for all ranks' batches together.
        misses: What its cache leaves to host memory.
        least_row_bytes: A narrower row takes as long as one of this size.
    """
    rows, columns = shape
    row_bytes = max(columns * demand.element_bytes, least_row_bytes)
    elements, is_half = row_bytes / (demand.element_bytes or 1), demand.element_bytes < 4
    state_bytes = elements * demand.state_bytes + demand.row_state_bytes
    return {
        "shard": 1.0,
        "id": ids,
        "id_byte": ids * row_bytes,
        "id_element": ids * elements,
        "id_warp_element": ids * max(columns, WARP_ELEMENTS),
        "half_id_element": ids * elements * is_half,
        "bag": bags,
        "output_byte": (bags or ids) * columns * demand.output_bytes,
        "distinct_row": distinct,
        "distinct_byte": distinct * row_bytes,
        "half_distinct_element": distinct * elements * is_half,
        "adaptive_element": distinct * elements * (state_bytes > 0),
        "state_byte": distinct * state_bytes,
        "fetched_byte": misses.fetched_rows * row_bytes,
        "overflow_id_byte": min(misses.overflow_ids, ids) * row_bytes,
        "overflow_byte": min(misses.overflow_rows, distinct) * row_bytes,
        "weight_byte": rows * columns * demand.element_bytes,
    }


def work_ms(work: Work, ns_per_unit: Mapping[str, float]) -> float:
    total = 0.0
    for unit, rate in ns_per_unit.items():  # Python's own sum() rounds differently from 3.12 on.
        total += work[unit] * rate
    return total / 1e6
