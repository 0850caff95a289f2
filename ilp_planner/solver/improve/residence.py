"""Moves offloaded tables into HBM, where there is room and no goal gets worse.

A goal sees only the slowest ranks, so elsewhere the search has no reason to prefer either kernel.
Under the prefetch pipeline, TorchRec even prices a cache's lookups as those in HBM.
"""

from collections.abc import Callable, Iterator

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import Option, Placement, Plan, Problem, Table, is_offloaded
from ilp_planner.problem.goals import PEAK_HBM
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.settings import goals_of
from ilp_planner.solver.instance import ROUNDING


def _shape(option: Option) -> list[object]:
    return [option.sharding_type, *((run.count, run.rows, run.columns) for run in option.runs)]


def _resident(table: Table, option: Option) -> int | None:
    """Returns the option with the same shards in HBM, if their lookups are no slower."""
    for index, other in enumerate(table.options):
        if not is_offloaded(other) and _shape(other) == _shape(option):
            pairs = zip(other.runs, option.runs, strict=True)
            if all(np.less_equal(new.times[:4], old.times[:4]).all() for new, old in pairs):
                return index
    return None


def _hbm(table: Table, placement: Placement, ranks: int) -> Floats:
    sizes = [run.hbm_bytes for run in table.options[placement.option].shards()]
    return np.bincount(placement.ranks, sizes, ranks).astype(float)


def without_needless_offloading(
    problem: Problem, plan: Plan, is_valid: Callable[[Plan], bool]
) -> Plan:
    """Tables first keep their ranks. A whole one that does not fit there may then take another."""
    goals, ranks = goals_of(problem.objective), len(problem.ranks)
    counts_moves = any(goal.counts_moves for goal in goals)

    def offloaded(plan: Plan) -> Iterator[tuple[int, Table, int]]:
        for number, (table, old) in enumerate(zip(problem.tables, plan, strict=True)):
            option = table.options[old.option]
            may_move = is_offloaded(option) and not (counts_moves and table.stays_at(old))
            if may_move and (index := _resident(table, option)) is not None:
                yield number, table, index

    if PEAK_HBM in goals or not any(offloaded(plan)):
        return plan
    before = PlanLoads(problem, plan)
    capacity = np.array([rank.storage[0] for rank in problem.ranks], float)

    def free_under(loads: PlanLoads) -> Floats:
        return capacity - loads.per_rank(loads.runs["hbm_bytes"])

    def is_no_worse(other: Plan) -> bool:
        after = PlanLoads(problem, other)
        is_free = all(after.value(goal) <= before.value(goal) * (1 + ROUNDING) for goal in goals)
        return is_free and is_valid(other)

    placements, free = list(plan), free_under(before)
    for number, table, index in offloaded(plan):
        new = Placement(index, plan[number].ranks)
        more = _hbm(table, new, ranks) - _hbm(table, plan[number], ranks)
        if (more <= free).all():
            placements[number], free = new, free - more
    if tuple(placements) != plan and is_no_worse(tuple(placements)):
        plan = tuple(placements)
    loads = PlanLoads(problem, plan)
    free, busy = free_under(loads), np.array([load.total_ms for load in loads.rank_loads()])
    for number, table, index in list(offloaded(plan)):
        run, *others = table.options[index].shards()
        if others or run.hbm_bytes > free.max():
            continue
        new = Placement(index, (int(np.where(run.hbm_bytes <= free, busy, np.inf).argmin()),))
        if not is_no_worse(moved := (*plan[:number], new, *plan[number + 1 :])):
            break  # Each try prices the whole plan, and the idlest rank was already too busy.
        free += _hbm(table, plan[number], ranks) - _hbm(table, new, ranks)
        plan = moved
    return plan
