"""Merges sharding types that are priced alike, for goals that wait for each collective.

An option's twin differs from it only in its sharding type, and perhaps by smaller buffers. Moving
all tables of one type to twins of another merges two collectives, and a maximum of sums is at most
the sum of the maxima.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import permutations
from operator import le

from ilp_planner.problem.data import Option, Placement, Plan, Problem, Run
from ilp_planner.problem.runs import lane_of
from ilp_planner.solver.presolve.dominance import can_replace
from ilp_planner.solver.presolve.groups import TableGroup, Task


def _is_twin(new: Run, old: Run) -> bool:
    if new.buffer_bytes >= old.buffer_bytes:
        return new == old
    resized = replace(
        old, hbm_bytes=new.hbm_bytes, ddr_bytes=new.ddr_bytes, buffer_bytes=new.buffer_bytes
    )
    return new == resized and all(map(le, new.storage, old.storage))


def _twin(
    problem: Problem, options: Sequence[Option], among: Iterable[int], of: int, new_type: str
) -> int | None:
    """Returns the index of the twin of option `of` that has the new sharding type, if any does.

    On one host, a table-row-wise option is on every rank. Only a step's charges make that matter.
    """
    old = options[of]
    is_everywhere = old.shard_count == problem.ranks_per_host == len(problem.ranks)
    if problem.step_model and old.layout == "whole_hosts" and is_everywhere:
        old = replace(old, layout="every_rank")
    for index in among:
        option = options[index]
        if (
            option.sharding_type == new_type
            and (option.kernel == old.kernel or not problem.step_model)  # Each has a charge.
            and can_replace(option, old)
            and all(map(_is_twin, option.runs, old.runs))
        ):
            return index
    return None


def drop_redundant_types(task: Task, groups: list[TableGroup]) -> list[TableGroup]:
    """Drops a module's sharding type if each of its options has a twin in one other type.

    Where all-to-alls overlap, that type must be in the same lane.
    """
    if not task.counts_collectives:
        return groups
    is_any = task.can_merge_collectives
    groups, by_module = list(groups), defaultdict(list)
    for number, group in enumerate(groups):
        by_module[task.table_of(group).module].append((number, task.table_of(group).options))
    for members in by_module.values():
        types = list(dict.fromkeys(o.sharding_type for _, options in members for o in options))
        for old in reversed(types):
            leaving = [
                (number, options, index)
                for number, options in members
                for index in groups[number].options
                if options[index].sharding_type == old
            ]
            if any(index in groups[number].kept for number, _, index in leaving):
                continue
            if any(
                all(
                    _twin(task.problem, some, groups[n].options, i, new) is not None
                    for n, some, i in leaving
                )
                for new in types
                if new != old and (is_any or lane_of(new) == lane_of(old))
            ):
                for number, _, index in leaving:
                    groups[number] = groups[number].without([index])
    return groups


def merge_collectives(problem: Problem, plan: Plan, first_into: str = "") -> Plan:
    """Returns the plan without each sharding type that has twins in another type that it uses."""
    placements = list(plan)
    by_module: dict[str, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for index, table in enumerate(problem.tables):
        by_module[table.module][table.options[plan[index].option].sharding_type].append(index)
    for by_type in by_module.values():
        pairs = permutations(sorted(by_type, reverse=True), 2)
        for old, new in sorted(pairs, key=lambda pair: pair[1] != first_into):
            twins = {}
            for index in by_type[old] if by_type[new] else ():
                table, placement = problem.tables[index], placements[index]
                twin = _twin(
                    problem, table.options, range(len(table.options)), placement.option, new
                )
                if twin is None or table.stays_at(placement):
                    break
                twins[index] = twin
            else:
                for index, twin in twins.items():
                    placements[index] = Placement(twin, placements[index].ranks)
                    by_type[old].remove(index)
                    by_type[new].append(index)
    return tuple(placements)
