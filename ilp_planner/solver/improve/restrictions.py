"""Ways to narrow the options that the improver chooses from. Good plans may be left out."""

import numpy as np
from numpy.typing import NDArray

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.instance import Instance

_SAME_SIZE = 1.01


def up_to(instance: Instance, most: float, usable: Mask, size: Floats) -> Mask:
    """Rules out the options above this size, but no group's smallest."""
    least = instance.least_by_group(np.where(usable, size, np.inf))
    return usable & (size <= np.maximum(most, least[instance.option_groups] * _SAME_SIZE))


def in_one_collective(instance: Instance, usable: Mask, types: NDArray[np.str_]) -> Mask:
    """Where a table can be column-wise, rules out its other shards that take a single rank.

    Each collective may wait for its own busiest rank, and one is easier to balance than two.
    """
    has_columns = instance.most_by_group(1.0 * (usable & (types == "column_wise"))) > 0
    is_other = np.isin(types, ("table_wise", "table_column_wise"))
    return usable & ~(is_other & has_columns[instance.option_groups])


def over_whole_hosts(instance: Instance, usable: Mask) -> Mask:
    """Where a table can be split over whole hosts or all ranks, rules out its other options."""
    takes_ranks = np.array([o.span == 1 and o.ranks is None for o in instance.options])
    return up_to(instance, 0, usable, 1.0 * takes_ranks)
