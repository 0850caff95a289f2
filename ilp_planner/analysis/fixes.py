"""The smallest changes that give a problem a plan. Each is confirmed by finding that plan."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

from ilp_planner.analysis.conflict import Conflict, least_bytes, user_rules
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.probing import Changes, Reprice, least, rank_counts
from ilp_planner.analysis.trials import probe
from ilp_planner.problem.assumptions import batch_size_of, may_replicate
from ilp_planner.problem.data import MAX_RANKS, TIERS, USUAL_RANKS_PER_HOST, Option, Problem, Table
from ilp_planner.problem.errors import PlanningError
from ilp_planner.problem.own_batch import own_batch_bytes
from ilp_planner.problem.rating import Outcome
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    with_more,
    with_options,
)
from ilp_planner.problem.wording import format_list
from ilp_planner.solver.stopping import StoppingRule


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


def find_fixes(
    problem: Problem, conflict: Conflict, reprice: Reprice | None, stop: StoppingRule
) -> list[Fix]:
    fixes = list(_dropped_rules(problem, conflict, stop.share_with_time(TUNING.rule_fixes_share)))
    fixes += _free_training(problem, reprice, stop) if reprice else ()
    for tier in conflict.tiers:
        fixes += _more_memory(problem, tier, stop.share_with_time(TUNING.memory_fix_share))
    if reprice:
        fixes += _index_dedup(problem, reprice, stop) if conflict.tiers else ()
        fixes += _stateless_replicas(problem, reprice, stop) if conflict.tiers else ()
        fixes += _smaller_batch(problem, reprice, stop) if conflict.tiers else ()
        fixes += _more_options(
            problem, conflict, reprice, stop.share_with_time(TUNING.option_fixes_share)
        )
        fixes += _more_ranks(problem, reprice, stop) if conflict.tiers else ()
    return fixes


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


def _index_dedup(problem: Problem, reprice: Reprice, stop: StoppingRule) -> Iterator[Fix]:
    demands = (table.demand for table in problem.tables if table.demand)
    can_gain = any(d.traffic.distinct_share and not (d.bags or d.index_dedup) for d in demands)
    changes = Changes(index_dedup=True)
    if can_gain and problem.device == "cuda" and _outcome(reprice, changes, stop) == "plan":
        words = "Give the EmbeddingCollectionSharder use_index_dedup=True (--index-dedup)."
        yield Fix("index_dedup", words)


def _free_training(problem: Problem, reprice: Reprice, stop: StoppingRule) -> Iterator[Fix]:
    free = reprice(Changes(frees_training=True))
    pairs = zip(problem.tables, free.tables, strict=True)
    if (
        any(len(old.options) < len(new.options) for old, new in pairs)
        and probe(free, stop) == "plan"
    ):
        yield Fix(
            "keep_training",
            "Pass keep_training=False (--no-keep-training), which changes what some tables learn.",
        )


def _stateless_replicas(problem: Problem, reprice: Reprice, stop: StoppingRule) -> Iterator[Fix]:
    is_assumed = problem.conditions and not problem.conditions.dense_optimizer
    changes = Changes(dense_optimizer="sgd")
    if is_assumed and may_replicate(problem) and _outcome(reprice, changes, stop) == "plan":
        yield Fix(
            "dense_optimizer",
            "If plain SGD trains replicated tables, and not Adam, pass dense_optimizer='sgd' "
            "(--dense-optimizer sgd).",
        )


def _smaller_batch(problem: Problem, reprice: Reprice, stop: StoppingRule) -> Iterator[Fix]:
    """Halves the batch as often as it takes, if a step's buffers are what does not fit."""
    batch, stop = batch_size_of(problem) or 1, stop.share_with_time(TUNING.memory_fix_share)

    def outcome_of(halvings: int) -> Outcome:
        return _outcome(reprice, Changes(batch_size=batch >> halvings), stop)

    most = batch.bit_length() - 1
    if most and outcome_of(most) == "plan":
        smaller = batch >> (least(outcome_of, most) or most)
        yield Fix("batch_size", f"Use a batch of {smaller:,} a rank, not {batch:,}.", smaller)


def _outcome(reprice: Reprice, changes: Changes, stop: StoppingRule) -> Outcome:
    if stop.is_met():
        return "out_of_time"
    try:
        problem = reprice(changes)
        stop.count(TUNING.repricing_work_per_table * len(problem.tables))
        return probe(problem, stop)
    except PlanningError:
        return "out_of_time"


def _more_ranks(problem: Problem, reprice: Reprice, stop: StoppingRule) -> Iterator[Fix]:
    world, host = len(problem.ranks), problem.ranks_per_host
    host = max(host, USUAL_RANKS_PER_HOST) if host == world else host
    most = min(MAX_RANKS, TUNING.most_rank_growth * world)
    counts = [count for count in rank_counts(host, most) if count > world]

    def outcome_of(number: int) -> Outcome:
        return _outcome(reprice, Changes(ranks=counts[number - 1]), stop)

    number = least(outcome_of, len(counts))
    if number:
        yield Fix("ranks", f"Use {counts[number - 1]} ranks.", counts[number - 1])


def _more_options(
    problem: Problem, conflict: Conflict, reprice: Reprice, stop: StoppingRule
) -> Iterator[Fix]:
    """Allows one more sharding type or kernel: to one table if that is enough, or else to all."""
    suspects = sorted(conflict.core.tables, key=lambda table: -table.weight_bytes)
    names = [table.full_name for table in suspects]
    if stop.is_met():
        return
    try:
        free = reprice(Changes(unconstrained=frozenset(names)))
    except PlanningError:
        return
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
    for some in [[name] for name in names[: TUNING.single_table_fixes]] + [names] * (
        len(names) > 1
    ):
        for extra in extras:
            if found < TUNING.most_option_fixes and fits(some, extra):
                found += 1
                yield Fix("allow", f"Allow {extra} for {format_list(some)}.")
        if found:
            return
    yield Fix("allow", f"Allow every sharding type and kernel for {format_list(names)}.")
