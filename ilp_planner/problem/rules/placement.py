"""The placement rules: one class for each, and the settings in which users state them."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations, pairwise
from typing import Any, ClassVar

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.rules.base import (
    Cluster,
    GroupRule,
    Held,
    PlanRule,
    RanksRule,
    Rule,
)
from ilp_planner.problem.validation import require_whole
from ilp_planner.wording import format_list, format_ranks


def blocks_used(held: Held, size: int) -> list[int]:
    """Returns the numbers of the blocks of `size` ranks that hold a shard, in rising order."""
    return sorted({rank // size for ranks in held for rank in ranks})


def _within_one_block(held: Held, size: int, cluster: Cluster) -> Mask:
    used, blocks = blocks_used(held, size), np.arange(cluster.world) // size
    return blocks == used[0] if used else np.ones(cluster.world, dtype=bool)


class Pin(RanksRule):
    """The table has shards only on these ranks."""

    name = "pin"

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        if stray := sorted(set(held[0]).difference(self.ranks)):
            yield (
                f"table {self.tables[0]} is pinned to ranks {format_ranks(self.ranks)}, and has "
                f"shards on {format_ranks(stray)}"
            )

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        return np.isin(np.arange(cluster.world), self.ranks)


class Avoid(RanksRule):
    """The table has no shard on these ranks."""

    name = "avoid"

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        if stray := sorted(set(held[0]).intersection(self.ranks)):
            yield f"table {self.tables[0]} must avoid ranks {format_ranks(stray)}"

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        return ~np.isin(np.arange(cluster.world), self.ranks)


class Together(GroupRule):
    """All shards of the tables are on one rank."""

    name = "together"

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        if len(ranks := blocks_used(held, 1)) > 1:
            names = format_list(self.tables)
            yield f"{names} must be together, and are on ranks {format_ranks(ranks)}"

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        return _within_one_block(held, 1, cluster)

    def most_ranks(self, cluster: Cluster) -> int:
        return 1


class SameHost(GroupRule):
    """All shards of the tables are on one host."""

    name = "same_host"

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        if len(hosts := blocks_used(held, cluster.ranks_per_host)) > 1:
            names = format_list(self.tables)
            yield f"{names} must share a host, and are on hosts {format_ranks(hosts)}"

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        return _within_one_block(held, cluster.ranks_per_host, cluster)

    def most_ranks(self, cluster: Cluster) -> int:
        return cluster.ranks_per_host


class Apart(GroupRule):
    """No two of the tables have a shard on the same rank."""

    name = "apart"

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        used = [set(ranks) for ranks in held]
        if sum(map(len, used)) == len(set().union(*used)):  # This spares trying every pair.
            return
        for (first, mine), (second, theirs) in combinations(zip(self.tables, used, strict=True), 2):
            if shared := sorted(mine & theirs):
                yield f"{first} and {second} must be apart, and share ranks {format_ranks(shared)}"

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        is_open = np.ones(cluster.world, dtype=bool)
        is_open[blocks_used([*held[:position], *held[position + 1 :]], 1)] = False
        return is_open


class HostOrder(GroupRule):
    """Each table is on one host, and none is on a later host than the next table in the list.

    The runtime asks this of towers, so `Problem.host_order` states it, and users do not.
    """

    name = "host_order"
    rise: ClassVar[int] = 0
    """The least by which a table's host number exceeds that of the table before it."""

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        placed = [
            (name, blocks_used([ranks], cluster.ranks_per_host))
            for name, ranks in zip(self.tables, held, strict=True)
            if ranks
        ]
        for (first, earlier), (second, later) in pairwise(placed):
            if earlier[-1] + self.rise > later[0]:
                wanted = "be on an earlier" if self.rise else "not be on a later"
                yield f"{first} must {wanted} host than {second}"
        for name, hosts in placed:
            if len(hosts) > 1:
                yield f"{name} must be on one host, and is on hosts {format_ranks(hosts)}"

    def open_ranks(self, position: int, held: Held, cluster: Cluster) -> Mask:
        size = cluster.ranks_per_host
        hosts = np.arange(cluster.world) // size
        is_open = np.ones(cluster.world, dtype=bool)
        for other, ranks in enumerate(held):
            for host in blocks_used([ranks], size):
                if other <= position:
                    is_open &= hosts >= host + self.rise * (position - other)
                if other >= position:
                    is_open &= hosts <= host - self.rise * (other - position)
        return is_open

    def most_ranks(self, cluster: Cluster) -> int:
        return cluster.ranks_per_host


class RisingHosts(HostOrder):
    """Each table is on a later host than the one before it, as towers that share a feature must."""

    name, rise = "rising_hosts", 1


class MaxTablesPerRank(PlanRule):
    """No rank has shards of more than so many tables."""

    name, is_built_in = "max_tables_per_rank", True

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        tables_on = Counter(rank for ranks in held for rank in set(ranks))
        for rank, count in sorted(tables_on.items()):
            if count > self.value:
                yield f"rank {rank} holds {count} tables, and {self.name} is {self.value}"

    @classmethod
    def read(cls, value: Any) -> list[Rule]:
        if value is not None:
            require_whole(cls.name, value, low=1)
        return super().read(value)


class DistinctColumnRanks(PlanRule):
    """No two column shards of a table share a rank."""

    name, is_built_in = "distinct_column_ranks", True
    unset = False

    def faults(self, held: Held, cluster: Cluster) -> Iterator[str]:
        """This rule narrows the layout of each option, so `layout_fault` is what reports it."""
        return iter(())


RULES: tuple[type[Rule], ...] = (
    Pin,
    Avoid,
    Together,
    SameHost,
    Apart,
    MaxTablesPerRank,
    DistinctColumnRanks,
)
"""The rules that `PlacementRules` has a field for."""


@dataclass(frozen=True)
class PlacementRules:
    """Where tables may go. A table is named as `table`, or as `module.path.table`.

    Attributes:
        pin: For a table, the only ranks that may hold its shards.
        avoid: For a table, ranks that may not hold its shards.
        together: Groups of tables that lie whole on one rank.
        same_host: Groups of tables that lie whole on one host.
        apart: Groups in which no two tables have a shard on the same rank.
        max_tables_per_rank: The most tables with a shard on any rank, replicated ones included.
        distinct_column_ranks: No two column shards of a table share a rank.
        pool_ddr: A host's ranks share the sum of their DDR.
    """

    pin: Mapping[str, Sequence[int]] = field(default_factory=dict)
    avoid: Mapping[str, Sequence[int]] = field(default_factory=dict)
    together: Sequence[Sequence[str]] = ()
    same_host: Sequence[Sequence[str]] = ()
    apart: Sequence[Sequence[str]] = ()
    max_tables_per_rank: int | None = None
    distinct_column_ranks: bool = False
    pool_ddr: bool = False

    def __post_init__(self) -> None:
        for kind in RULES:
            object.__setattr__(self, kind.name, kind.write(kind.read(getattr(self, kind.name))))


def rules_in(settings: PlacementRules) -> list[Rule]:
    return [rule for kind in RULES for rule in kind.read(getattr(settings, kind.name))]


def stating_only(settings: PlacementRules, rules: Iterable[Rule | None]) -> PlacementRules:
    """Returns the settings with these rules in place of their own."""
    given = list(rules)
    values = {kind.name: kind.write([r for r in given if type(r) is kind]) for kind in RULES}
    return dataclasses.replace(settings, **values)
