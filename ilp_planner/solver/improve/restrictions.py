"""Ways to narrow the options that the improver chooses from. Good plans may be left out."""

import random
from collections import defaultdict

import numpy as np
from numpy.typing import NDArray

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.packing import Packing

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


def with_topics_settled(best: Packing, rng: random.Random) -> Mask:
    """Gives each topic the incumbent's value or one beside it, since the LP knows no topics."""
    options, known, values = best.instance.options, defaultdict(list), {}
    for topic, value in sorted({pair for option in options for pair in option.priced.agrees}):
        known[topic].append(value)
    for topic, listed in known.items():
        taken = (index for index, value in enumerate(listed) if best.ties.values[topic, value])
        index = next(taken, rng.randrange(len(listed))) + rng.choice((-1, 0, 1))
        values[topic] = listed[max(0, min(index, len(listed) - 1))]
    return np.array([all(values[t] == v for t, v in option.priced.agrees) for option in options])
