"""Moves a cached table into HBM where its cache gains nothing.

Under the prefetch pipeline, TorchRec prices a cache's lookups as those in HBM. A goal counts its
misses at most on the slowest rank, so elsewhere the search has no reason to prefer either.
"""

from collections.abc import Callable

import numpy as np

from ilp_planner.problem.data import Option, Placement, Plan, Problem, choices_of, is_offloaded
from ilp_planner.problem.goals import PEAK_HBM
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.settings import goals_of
from ilp_planner.solver.instance import ROUNDING


def _lookups(option: Option) -> list[object]:
    """Returns what two options share if TorchRec's critical path cannot tell them apart."""
    runs = ((r.count, r.rows, r.columns, *r.times[:4]) for r in option.runs)
    return [option.sharding_type, option.agrees, *runs]


def without_idle_caches(problem: Problem, plan: Plan, is_valid: Callable[[Plan], bool]) -> Plan:
    """Each such table keeps its ranks, and they are taken in turn for as long as HBM lasts."""
    goals = goals_of(problem.objective)
    cached = [(n, one) for n, one in enumerate(choices_of(problem, plan)) if one[1].cache_factor]
    if not cached or PEAK_HBM in goals:
        return plan
    before, placements = PlanLoads(problem, plan), list(plan)
    free = np.array([rank.storage[0] for rank in problem.ranks]) - before.per_rank(
        before.runs["hbm_bytes"]
    )
    for number, (table, option, ranks) in cached:
        for index, other in enumerate(table.options):
            if not is_offloaded(other) and _lookups(other) == _lookups(option):
                pairs = zip(other.shards(), option.shards(), strict=True)
                more = np.bincount(ranks, [a.hbm_bytes - b.hbm_bytes for a, b in pairs], len(free))
                if (more <= free).all() and not table.stays_at(plan[number]):
                    placements[number], free = Placement(index, ranks), free - more
                break
    if (resident := tuple(placements)) == plan or not is_valid(resident):
        return plan
    after = PlanLoads(problem, resident)
    is_free = all(after.value(goal) <= before.value(goal) * (1 + ROUNDING) for goal in goals)
    return resident if is_free else plan
