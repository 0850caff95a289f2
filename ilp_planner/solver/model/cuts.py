"""Constraints that every real plan keeps because pieces cannot be split, even unplaced ones."""

import numpy as np

from ilp_planner.problem.arrays import Ints
from ilp_planner.solver.model.constraints import weighted
from ilp_planner.solver.model.variables import Variables
from ilp_planner.solver.parameters import TUNING

_CUT_SIZES = 10
"""Each size adds a variable and two constraints, and sizes that are close count nearly alike."""


def count_whole_pieces(v: Variables) -> None:
    """Counts each shard in whole multiples of a size s. Some rank holds k >= their mean number.

    So base + s * k is at most the peak. With k = 1 this says that the largest piece must fit.
    """
    instance = v.instance
    offered = np.zeros(len(instance.options), dtype=bool)
    offered[v.usable] = True
    runs = np.repeat(offered, np.diff(instance.firsts, append=len(v.rows)))
    for d in range(len(instance.loads)):
        if d in (instance.host_load, instance.table_load):
            continue
        for size in _spread_sizes(v.rows[runs, d], int(v.most[d])):
            multiples = instance.sum_by_option(v.rows[:, d, None] // size)[:, 0].astype(np.int64)
            most = v.model.new_int_var(0, int(v.most[d]) // size, "")
            v.model.add(weighted(v, multiples) <= instance.world * most)
            v.model.add(v.bases[d] + size * most <= v.peaks[d])


def _spread_sizes(loads: Ints, ceiling: int) -> list[int]:
    """Picks a few sizes from among the larger pieces, spread from the largest down."""
    sizes = np.unique(loads[loads * TUNING.counted_pieces > max(ceiling, 1)]).tolist()
    ratio = 1.002
    while True:
        picked: list[int] = []
        top = 0
        for size in reversed(sizes):  # Of sizes that are nearly equal, the least counts them all.
            if picked and size * ratio >= top:
                picked[-1] = size
            else:
                picked.append(size)
                top = size
        if len(picked) <= _CUT_SIZES:
            return picked
        ratio = 1 + (ratio - 1) * 2


def fit_largest_pieces(v: Variables) -> None:
    """For each chosen option with a large piece: base + that piece <= the load's peak."""
    instance = v.instance
    largest = np.maximum.reduceat(v.rows, instance.firsts)
    for d in range(len(instance.loads)):
        if d in (instance.host_load, instance.table_load):
            continue
        is_large = largest[:, d] * _pieces_per_rank(v, d) > v.most[d]
        large = v.usable[is_large[v.usable]]
        for group in np.unique(instance.option_groups[large]).tolist():
            options = [o for o in instance.options_of(group) if o in v.takes]
            if len(v.tables[group]) == 1:
                piece = sum(int(largest[o, d]) * v.takes[o] for o in options)
                v.model.add(v.bases[d] + piece <= v.peaks[d])
                continue
            for o in options:
                if is_large[o]:
                    used = v.model.new_bool_var("")
                    v.model.add(v.takes[o] <= v.count(o) * used)
                    v.model.add(v.bases[d] + int(largest[o, d]) * used <= v.peaks[d])


def _pieces_per_rank(v: Variables, d: int) -> int:
    """Beside fixed charges a term is a small part of the cost, and smaller pieces set its peak."""
    is_part = len(v.instance.charges) and v.instance.terms[v.instance.goal][d]
    return TUNING.counted_pieces if is_part else 3
