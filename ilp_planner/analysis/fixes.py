"""The smallest changes that give a problem a plan. Each is confirmed by finding that plan."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from ilp_planner.analysis.conflict import Conflict, least_bytes, user_rules
from ilp_planner.analysis.probing import least
from ilp_planner.analysis.what_if import probe
from ilp_planner.problem.data import TIERS, Option, Problem, Table
from ilp_planner.problem.own_batch import own_batch_bytes
from ilp_planner.problem.rating import Outcome
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    with_more,
    with_options,
)
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list

_MOST_ALLOWED = 3
"""An error lists at most so many ways to allow more options."""


@dataclass(frozen=True)
class Fix:
    """A change with which a plan was found.

    Attributes:
        kind: `hbm`, `ddr` or `ssd` (`amount` more bytes on each device), `ranks`
            (`amount` ranks), `batch_size` (of `amount`), `allow`, `index_dedup`, `keep_training`,
            `dense_optimizer` or `drop_rule`.
    """

    kind: str
    description: str
    amount: int | None = None


MoreFixes = Callable[[Conflict, StoppingRule], Iterable[Fix]]
"""Finds the fixes that take more than the problem, since they change its options or prices."""


def find_fixes(problem: Problem, conflict: Conflict, stop: StoppingRule) -> Iterator[Fix]:
    yield from _dropped_rules(problem, conflict, stop.share_with_time())
    for tier in conflict.tiers:
        yield from _more_memory(problem, tier, stop.share_with_time())


def _dropped_rules(problem: Problem, conflict: Conflict, stop: StoppingRule) -> Iterator[Fix]:
    for words, drop in user_rules(conflict.core):
        if probe(drop(problem), stop) == "plan":
            yield Fix("drop_rule", f"Drop {words}.")


def _more_memory(problem: Problem, tier: str, stop: StoppingRule) -> Iterator[Fix]:
    if probe(with_more(problem, tier, AMPLE_BYTES), stop) != "plan":
        return
    position = TIERS.index(tier)
    size = max(
        *(r.storage[position] for r in problem.ranks),
        *own_batch_bytes(problem),
        *(max(t.weight_bytes, least_bytes(t, position)) for t in problem.tables),
    )
    units = (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10), ("B", 1))
    unit, scale = next((unit, scale) for unit, scale in units if size >= 2 * scale or scale == 1)
    step = scale / 10 if scale > 1 else 1
    usable = 1 - problem.reserved_share if tier == "hbm" else 1  # The reservation grows too.

    def outcome_of(steps: int) -> Outcome:
        return probe(with_more(problem, tier, int(steps * step * usable)), stop)

    steps = least(outcome_of, int(AMPLE_BYTES / step))
    if steps:
        amount = f"{steps * step / scale:.1f} {unit}" if scale > 1 else f"{steps} B"
        words = f"Add {amount} of {tier.upper()} to each rank."
        yield Fix(tier, words, math.ceil(steps * step))


def free_training(problem: Problem, free: Problem, stop: StoppingRule) -> Iterator[Fix]:
    """`free` is the problem as it is under `keep_training=False`."""
    pairs = zip(problem.tables, free.tables, strict=True)
    if (
        any(len(old.options) < len(new.options) for old, new in pairs)
        and probe(free, stop) == "plan"
    ):
        yield Fix(
            "keep_training",
            "Pass keep_training=False (--no-keep-training), which changes what some tables learn.",
        )


def more_options(
    problem: Problem, free: Problem, names: list[str], stop: StoppingRule
) -> Iterator[Fix]:
    """Allows one more sharding type or kernel: to one table if that is enough, or else to all.

    `free` is the problem without the named tables' constraints. The largest is named first.
    """
    had = {t.full_name: {(o.sharding_type, o.kernel) for o in t.options} for t in problem.tables}
    new = [
        (option.sharding_type, option.kernel)
        for table in free.tables
        for option in table.options
        if (option.sharding_type, option.kernel) not in had[table.full_name]
    ]
    if not new or probe(free, stop) != "plan":
        return

    def fits(some: list[str], extra: str) -> bool:
        def wanted(table: Table, option: Option) -> bool:
            old = had[table.full_name]
            return (option.sharding_type, option.kernel) in old or (
                table.full_name in some
                and (
                    option.sharding_type == extra or any(option.sharding_type == t for t, _ in old)
                )
                and (option.kernel == extra or any(option.kernel == k for _, k in old))
            )

        return probe(with_options(free, wanted), stop) == "plan"

    found = 0
    extras = sorted(
        {name for pair in new for name in pair}, key=lambda n: (n != "row_wise", "fused" in n, n)
    )
    largest_alone = [[name] for name in names[:2]]
    for some in [*largest_alone, names] if names[1:] else largest_alone:
        for extra in extras:
            if found < _MOST_ALLOWED and fits(some, extra):
                found += 1
                yield Fix("allow", f"Allow {extra} for {format_list(some)}.")
        if found:
            return
    yield Fix("allow", f"Allow every sharding type and kernel for {format_list(names)}.")
