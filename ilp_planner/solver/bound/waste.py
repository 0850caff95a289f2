"""Finds cuts for the room that a rank wastes in one load, when a large piece nearly fills another.

Take two loads d and e, a rate r, and m ranks that hold some large pieces. On those ranks, r times
the load d is at most r * H[d], and on the others the load e is at most H[e]. Every other piece is
on one side or the other, so

    r * d of the large pieces + min(e, r * d) of each other piece
        <= m * r * H[d] + (ranks - m) * H[e]

If a table is allotted k of the m ranks, then k of its shards count as large, whichever its option.
"""

from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints
from ilp_planner.solver.bound.aggregate_lp import AggregateLp


@dataclass(frozen=True)
class Waste:
    """A cut, and the `error` by which a solution breaks it. `shards` has k for each table group."""

    error: float
    full: int
    wasted: int
    rate: float
    shards: Ints


def worst_waste(
    program: AggregateLp, takes: Floats, heights: Floats, factors: Floats
) -> Waste | None:
    """Tries each pair of loads, at rates of these `factors` times the ratio of their heights."""
    instance, world = program.instance, program.instance.world
    runs = np.flatnonzero(takes[program.run_owners])
    owners = program.run_owners[runs]
    sizes, counts = program.run_sizes[runs], program.run_counts[runs]
    groups = instance.option_groups[program.options[owners]]
    taken, tables = takes[owners] * counts, instance.group_sizes[groups]
    loads = [d for d in program.stacked if heights[d] > 0 and sizes[:, d].any()]
    worst = None
    for d in loads:
        others = [e for e in loads if e != d]
        if not others:
            continue
        wasted, tops = sizes[:, others].T[:, None, :], heights[others, None]
        rates = tops / heights[d] * factors  # [e, factor]
        weighed = rates[:, :, None] * sizes[:, d]  # [e, factor, run]
        gains = np.maximum(weighed - wasted, 0) * taken
        gains -= (rates * heights[d] - tops)[:, :, None] * (counts * tables)
        is_large = gains > 0
        ranks = (is_large * (counts * tables)).sum(axis=2)
        excess = (np.minimum(weighed, wasted) * taken + gains * is_large).sum(axis=2) - world * tops
        errors = np.where(ranks < world, excess / np.maximum(world - ranks + ranks * rates, 1), 0)
        best = np.unravel_index(errors.argmax(), errors.shape)
        if errors[best] > (worst.error if worst else 0):
            shards = np.bincount(groups, counts * is_large[best], len(instance.groups))
            worst = Waste(errors[best], d, others[best[0]], rates[best], shards.astype(int))
    return worst


def add_cut(program: AggregateLp, waste: Waste) -> None:
    instance, owners, counts = program.instance, program.run_owners, program.run_counts
    before = counts.cumsum() - counts
    before -= before[np.searchsorted(owners, owners)]
    allotted = waste.shards[instance.option_groups[program.options[owners]]]
    large = np.clip(allotted - before, 0, counts)
    weighed = waste.rate * program.run_sizes[:, waste.full]
    least = np.minimum(weighed, program.run_sizes[:, waste.wasted])
    by_option = np.bincount(
        owners, weighed * large + least * (counts - large), len(program.options)
    )
    ranks = int((waste.shards * instance.group_sizes).sum())
    sides = {waste.full: ranks * waste.rate, waste.wasted: instance.world - ranks}
    scale, first = sum(sides.values()), program.heights.start
    program.add_row(
        0,
        (program.takes, by_option / scale),
        *((first + d, -side / scale) for d, side in sides.items()),
    )
