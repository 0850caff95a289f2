"""Copies of a problem with one thing changed. No change here alters a price."""

from collections.abc import Callable, Collection, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

from ilp_planner.problem.data import MAX_BYTES, Capacity, Option, Problem, Table
from ilp_planner.problem.rules.placement import rules_in, stating_only
from ilp_planner.problem.settings import objective_for

AMPLE_BYTES = 2**52
"""This is more memory than any model needs, so adding it lifts a capacity."""


def with_objective(problem: Problem, **changes: Any) -> Problem:
    """Unlike `replace`, it does not check every option again, which is slow on large problems."""
    changed, objective = copy(problem), replace(problem.objective, **changes)
    object.__setattr__(changed, "objective", objective_for(objective, problem.step_model))
    return changed


def first_goal_only(problem: Problem) -> Problem:
    return with_objective(problem, then=())


def with_options(problem: Problem, wanted: Callable[[Table, Option], bool]) -> Problem:
    return replace(problem, tables=tuple(table.keeping(wanted) for table in problem.tables))


def with_tables(problem: Problem, kept: Collection[int]) -> Problem:
    """Keeps only the tables at these indices, and cuts the rules down to them.

    What a table that is left out could provide is no longer needed, so that no plan is lost.
    """
    gone = (table for index, table in enumerate(problem.tables) if index not in kept)
    provided = {option.provides for table in gone for option in table.options} - {None}

    def freed(table: Table) -> Table:
        if not provided or not any(option.needs in provided for option in table.options):
            return table
        options = (replace(o, needs=None) if o.needs in provided else o for o in table.options)
        return replace(table, options=tuple(options))

    def is_present(name: str) -> bool:
        return problem.index_of(name) in kept

    rules = (rule.among(is_present) for rule in rules_in(problem.rules))
    return replace(
        problem,
        tables=tuple(freed(problem.tables[index]) for index in sorted(kept)),
        rules=stating_only(problem.rules, rules),
        host_order=tuple(tuple(filter(is_present, chain)) for chain in problem.host_order),
        rising_hosts=tuple(tuple(filter(is_present, chain)) for chain in problem.rising_hosts),
    )


def with_more(problem: Problem, tier: str, extra_bytes: int) -> Problem:
    """Gives the tables so many more bytes of one memory tier on every rank."""
    field = f"{tier}_bytes"
    ranks = [
        replace(rank, **{field: min(MAX_BYTES, max(0, getattr(rank, field) + extra_bytes))})
        for rank in problem.ranks
    ]
    return replace(problem, ranks=tuple(ranks))


def on_devices(problem: Problem, **totals: Sequence[int] | int | None) -> Problem:
    """Moves the problem to devices whose whole `hbm`, `ddr` or `ssd` is as given.

    Each size is one number for all ranks, or a list with one for each. Whatever was reserved is
    reserved again: the same share of HBM, and the same number of bytes on top of that.
    """
    ranks = list(problem.ranks)
    for tier, total in totals.items():
        if total is not None:
            sizes = [total] * len(ranks) if isinstance(total, int) else total
            ranks = [
                _resized(problem, rank, tier, size) for rank, size in zip(ranks, sizes, strict=True)
            ]
    return replace(problem, ranks=tuple(ranks))


def _resized(problem: Problem, rank: Capacity, tier: str, total: int) -> Capacity:
    if tier == "ssd":
        return replace(rank, ssd_bytes=total)
    if tier == "ddr":
        return replace(rank, ddr_bytes=max(0, total - rank.reserved_ddr_bytes))
    fixed = 0 if problem.device == "cpu" else fixed_reserve_bytes(problem, rank)
    free = max(0, int((1 - problem.reserved_share) * total) - fixed)
    return replace(rank, hbm_bytes=free, reserved_hbm_bytes=total - free)


def dense_reserve_bytes(problem: Problem) -> int:
    """Returns the part of every rank's reserve that is for the dense model.

    A file before format 4 does not say. Its reserve is a trace, unless it grew with the ids. Then
    it is TorchRec's default, which is six times the parameters.
    """
    saved, fixed = problem.conditions, min(fixed_reserve_bytes(problem, r) for r in problem.ranks)
    if saved and saved.counts_peak:
        return saved.reserved_for_dense
    if saved and saved.reserved_for_ids:
        return max(0, min(fixed - saved.reserved_for_ids, 6 * problem.dense_bytes))
    return fixed


def fixed_reserve_bytes(problem: Problem, rank: Capacity) -> int:
    """Returns the part of the rank's reserve that does not grow with the device."""
    if problem.device == "cpu":
        return rank.reserved_ddr_bytes
    total = rank.hbm_bytes + rank.reserved_hbm_bytes
    return max(0, int((1 - problem.reserved_share) * total) - rank.hbm_bytes)
