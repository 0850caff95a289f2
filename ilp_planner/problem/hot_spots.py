"""Where a plan's time and memory go: its costliest tables, and what fills its fullest rank."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from ilp_planner.problem.data import Option, Plan, Problem, Run, choices_of, device_tier, shard_ms
from ilp_planner.problem.loads import bytes_by_purpose

MOST_NAMED = 5


@dataclass(frozen=True)
class TableCost:
    """`share` is the table's part of all shards' time, on all ranks together."""

    table: str
    sharding_type: str
    kernel: str
    share: float


@dataclass(frozen=True)
class FullestRank:
    """The rank with the largest share of its device in use, which counts what is reserved.

    Attributes:
        largest_tables: The bytes of those that take the most of it, with their state and buffers.
    """

    rank: int
    used_bytes: int
    device_bytes: int
    bytes_by_purpose: Mapping[str, int]
    largest_tables: Mapping[str, int]

    @property
    def share(self) -> float:
        return self.used_bytes / max(1, self.device_bytes)


def _shard_time(run: Run) -> float:
    """It is the profile's, if there is one."""
    if (step := run.step) is None:
        return shard_ms(run)
    lookups, within = (
        step.fwd_lookup_ms + step.bwd_lookup_ms,
        step.fwd_within_ms + step.bwd_within_ms,
    )
    return lookups + within + step.fwd_across_ms + step.bwd_across_ms


def option_time(option: Option) -> float:
    """Returns that of all its shards together."""
    return sum(run.count * _shard_time(run) for run in option.runs)


def costliest_tables(problem: Problem, plan: Plan) -> tuple[TableCost, ...]:
    times = [(option_time(option), table, option) for table, option, _ in choices_of(problem, plan)]
    total = sum(ms for ms, _, _ in times)
    return tuple(
        TableCost(table.full_name, option.sharding_type, option.kernel, ms / total)
        for ms, table, option in sorted(times, key=lambda one: -one[0])[:MOST_NAMED]
        if ms
    )


def fullest_rank(problem: Problem, plan: Plan) -> FullestRank:
    tier, purposes = device_tier(problem.device), bytes_by_purpose(problem, plan)
    used = list(map(sum, zip(*purposes.values(), strict=True)))
    sizes = [
        getattr(r, f"{tier}_bytes") + getattr(r, f"reserved_{tier}_bytes") for r in problem.ranks
    ]
    rank = max(range(len(used)), key=lambda one: used[one] / max(1, sizes[one]))
    tables: Counter[str] = Counter()
    for table, option, ranks in choices_of(problem, plan):
        for run, holder in zip(option.shards(), ranks, strict=True) if rank in ranks else ():
            tables[table.full_name] += getattr(run, f"{tier}_bytes") * (holder == rank)
    own = {purpose: by_rank[rank] for purpose, by_rank in purposes.items()}
    return FullestRank(rank, used[rank], sizes[rank], own, dict((+tables).most_common(MOST_NAMED)))
