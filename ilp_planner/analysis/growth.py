"""Finds how many more rows the tables of a plan can take, with each shard where it is."""

import math
from dataclasses import dataclass, field

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import TIERS, Plan, Problem, choices_of
from ilp_planner.problem.goals import PEAK_HBM
from ilp_planner.wording import format_ranks


@dataclass(frozen=True)
class Growth:
    """Shares by which rows may grow before some memory is full. Below 0, they must shrink.

    Attributes:
        share: If all tables grow alike.
        limit: The memory that is then full, in words.
        by_table: If one table grows alone, the least first.
    """

    share: float
    limit: str
    by_table: dict[str, float] = field(default_factory=dict)


def growth_left(problem: Problem, plan: Plan, doubled: Problem, doubled_plan: Plan) -> Growth:
    """`doubled` has every table at twice the rows. A shard's memory is linear in its rows."""
    now, then = _held(problem, plan), _held(doubled, doubled_plan)
    pools = np.repeat(np.arange(len(problem.ranks))[:, None], len(TIERS), axis=1)
    if problem.rules.pool_ddr:
        pools[:, TIERS.index("ddr")] //= problem.ranks_per_host

    def pooled(ranks: tuple[int, ...] | range, sizes: Floats) -> Floats:
        total = np.zeros(pools.shape)
        np.add.at(total, (pools[list(ranks)], np.arange(len(TIERS))), sizes)
        return total

    room = pooled(range(len(pools)), np.array([rank.storage for rank in problem.ranks], float))
    allowed = np.full(room.shape, math.inf)
    allowed[:, TIERS.index("hbm")] = problem.objective.limits.get(PEAK_HBM.name, math.inf)
    is_limited, room = allowed < room, np.minimum(room, allowed)
    for at, sizes in zip(plan, now, strict=True):
        room -= pooled(at.ranks, sizes)

    def shares(slope: Floats) -> Floats:
        return np.divide(room, slope, out=np.where(room < 0, -1.0, math.inf), where=slope > 0)

    by_table, all_slopes = {}, np.zeros(pools.shape)
    for table, at, old, new in zip(problem.tables, plan, now, then, strict=True):
        slope = pooled(at.ranks, new - old)
        by_table[table.full_name] = max(-1.0, float(shares(slope).min()))
        all_slopes += slope
    pool, tier = np.unravel_index(shares(all_slopes).argmin(), room.shape)
    ranks = format_ranks(np.flatnonzero(pools[:, tier] == pool).tolist())
    return Growth(
        max(-1.0, float(shares(all_slopes).min())),
        f"the {'allowed ' * bool(is_limited[pool, tier])}{TIERS[tier].upper()} of rank {ranks}",
        dict(sorted(by_table.items(), key=lambda item: item[1])),
    )


def _held(problem: Problem, plan: Plan) -> list[Floats]:
    """Returns each table's bytes as [shard, tier]."""
    options = (option for _, option, _ in choices_of(problem, plan))
    return [np.array([run.storage for run in option.shards()], float) for option in options]
