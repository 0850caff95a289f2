"""Cuts that every real plan keeps because pieces cannot be split, even unplaced ones.

They prove by counting that too many large pieces do not fit, which branching is slow to see.
"""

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
