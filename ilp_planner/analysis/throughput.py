"""Finds the fewest ranks that train, or the copies that serve, so many samples a second."""

import math
from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace

from ilp_planner.analysis.sizes import Size, SizeRating


def in_copies(target: float, size: Size) -> Size:
    """Each copy serves one batch at a time."""

    def copied(cost: SizeRating) -> SizeRating:
        if not cost.samples_per_second:
            return cost
        copies = math.ceil(target / cost.samples_per_second)
        return replace(cost, copies=copies, samples_per_second=copies * cost.samples_per_second)

    return replace(size, costs=tuple(map(copied, size.costs)))


def meeting(
    target: float, size: Size, counts: Sequence[int], rate: Callable[[int], SizeRating]
) -> Size:
    """Adds the sizes on both sides of the target to those of the fewest ranks that fit.

    It doubles the ranks while that gains, and then halves the interval. Crossing into a second host
    often loses, so it gives up only after two doublings without a gain.
    """
    rated = {cost.ranks: cost for cost in size.costs if cost.valid}
    if not rated:
        return size
    shown = set(rated)

    def at(ranks: int) -> SizeRating:
        if ranks not in rated:
            rated[ranks] = rate(ranks)
        return rated[ranks]

    def fastest() -> int:
        return max(sorted(rated), key=lambda ranks: rated[ranks].samples_per_second or 0)

    def with_sizes(*more: int) -> Size:
        return replace(size, costs=tuple(at(ranks) for ranks in sorted({*shown, *more})))

    while not any(cost.meets(target) for cost in rated.values()):
        if (most := max(rated)) == counts[-1]:
            return replace(
                with_sizes(fastest()), shortfall=f"{most:,} ranks is the most it plans for"
            )
        if most >= 4 * fastest():
            words = f"more ranks, up to {most:,}, were not found to be faster"
            return replace(with_sizes(fastest()), shortfall=words)
        at(counts[min(bisect_left(counts, 2 * most), len(counts) - 1)])
    high = counts.index(min(ranks for ranks, cost in rated.items() if cost.meets(target)))
    low = max((counts.index(ranks) for ranks in rated if ranks < counts[high]), default=high)
    high = bisect_left(counts, True, low, high, key=lambda ranks: at(ranks).meets(target))
    return with_sizes(*counts[max(low, high - 1) : high + 2])
