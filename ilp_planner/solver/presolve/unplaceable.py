"""Drops the options that would not fit, or would break a rule, even on an empty cluster."""

from collections import Counter
from dataclasses import replace
from operator import le

from ilp_planner.problem.data import TIERS, Option, Problem, Table
from ilp_planner.problem.errors import NoPlanError
from ilp_planner.problem.layouts import layout_fault, needs_distinct_ranks
from ilp_planner.problem.own_batch import batch_overflows
from ilp_planner.solver.presolve.groups import TableGroup, Task


def drop_unplaceable(task: Task, groups: list[TableGroup]) -> list[TableGroup]:
    if overflow := next(batch_overflows(task.problem), None):
        raise NoPlanError(f"No plan exists: {overflow}.")
    spaces: dict[frozenset[int] | None, _Space] = {}
    found = []
    for group in groups:
        table, allowed = task.table_of(group), task.rules.allowed.get(group.tables[0])
        if allowed not in spaces:
            spaces[allowed] = _Space(task.problem, allowed)
        most_ranks = task.rules.most_ranks(group.tables[0])
        options = [i for i in group.options if spaces[allowed].holds(table.options[i], most_ranks)]
        if not options:
            raise NoPlanError(
                f"No plan exists: no option of table {table.full_name} can be placed."
            )
        can_stay = _can_stay(task.problem, table, allowed)
        found.append(replace(group, options=tuple(options), can_stay=can_stay))
    return found


class _Space:
    """The ranks that a table may use, and the most memory that one of them has."""

    def __init__(self, problem: Problem, allowed: frozenset[int] | None) -> None:
        self._problem, host = problem, problem.ranks_per_host
        ranks = range(len(problem.ranks)) if allowed is None else allowed
        on_host = Counter(rank // host for rank in ranks)
        self._in_all, self._on_one_host = len(ranks), max(on_host.values())
        rooms = [rank.storage for rank in problem.ranks]
        self._room = [max(rooms[r][t] for r in ranks) for t in range(len(TIERS))]
        if problem.rules.pool_ddr:
            self._room[TIERS.index("ddr")] = max(
                sum(ddr for _, ddr, _ in rooms[h * host : (h + 1) * host]) for h in on_host
            )

    def holds(self, option: Option, most_ranks: int) -> bool:
        needed = 1
        if option.layout == "whole_hosts":
            needed = self._problem.ranks_per_host
        elif option.layout == "every_rank" or needs_distinct_ranks(self._problem, option):
            needed = option.shard_count
        by_host = option.layout in ("one_host", "whole_hosts")
        available = min(most_ranks, self._on_one_host if by_host else self._in_all)
        return needed <= available and all(
            all(map(le, run.storage, self._room)) for run in option.runs
        )


def _can_stay(problem: Problem, table: Table, allowed: frozenset[int] | None) -> bool:
    stay = table.stay
    if stay is None or layout_fault(problem, table.options[stay.option], stay.ranks):
        return False
    return allowed is None or allowed.issuperset(stay.ranks)
