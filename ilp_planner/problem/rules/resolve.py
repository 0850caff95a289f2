"""Binds rules to a problem's tables, and refuses rules that plainly contradict each other."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.rules.base import Cluster, PlanRule, RanksRule, Rule
from ilp_planner.problem.rules.placement import (
    Apart,
    HostOrder,
    RisingHosts,
    SameHost,
    Together,
    rules_in,
)
from ilp_planner.wording import format_list, format_ranks, one_line

BoundRule = tuple[Rule, tuple[int, ...]]
"""A rule, and the index in the problem of each table that it is about."""
Allowed = dict[int, frozenset[int]]
RanksOf = Callable[[int], tuple[int, ...]]
"""Returns the rank of each of a table's shards, of which an unplaced table has none."""


def cluster_of(problem: Problem) -> Cluster:
    return Cluster(len(problem.ranks), problem.ranks_per_host)


def bind_rules(problem: Problem) -> list[BoundRule]:
    """Returns every rule of the problem, as it was stated."""

    def tables_of(rule: Rule) -> tuple[int, ...]:
        if isinstance(rule, PlanRule):
            return tuple(range(len(problem.tables)))
        try:
            return tuple(map(problem.index_of, rule.tables))
        except InvalidInputError as error:
            raise InvalidInputError(f"In the rule {rule.name}: {error}") from None

    rules = [*rules_in(problem.rules), *HostOrder.read(problem.host_order)]
    rules += RisingHosts.read(problem.rising_hosts)
    return [(rule, tables_of(rule)) for rule in rules]


@dataclass(frozen=True)
class ResolvedRules:
    """A problem's rules, in the form that the solver asks about them.

    Attributes:
        rules: Every rule. Groups that overlap and must lie together are merged into one.
        allowed: For each table that may not use every rank, the ranks that it may use.
    """

    cluster: Cluster
    rules: tuple[BoundRule, ...]
    allowed: Allowed

    def of_kind(self, kind: type) -> list[BoundRule]:
        return [(rule, tables) for rule, tables in self.rules if isinstance(rule, kind)]

    @cached_property
    def by_table(self) -> dict[int, list[BoundRule]]:
        """The rules to ask about each table, whenever it is placed or moved."""
        return _by_table(bound for bound in self.rules if not _is_built_in(bound[0]))

    @cached_property
    def linked(self) -> dict[int, list[BoundRule]]:
        """For each table whose place depends on other tables, the rules that make it so."""
        others = (bound for bound in self.rules if not isinstance(bound[0], RanksRule))
        return _by_table(bound for bound in others if not _is_built_in(bound[0]))

    @cached_property
    def ruled(self) -> set[int]:
        """The tables that cannot simply go anywhere."""
        return {*self.linked, *self.allowed}

    @cached_property
    def allowed_masks(self) -> dict[int, Mask]:
        world = np.arange(self.cluster.world)
        masks = {ranks: np.isin(world, list(ranks)) for ranks in set(self.allowed.values())}
        return {table: masks[ranks] for table, ranks in self.allowed.items()}

    @cached_property
    def plan_rules(self) -> list[BoundRule]:
        return self.of_kind(PlanRule)

    @cached_property
    def host_groups(self) -> dict[int, tuple[int, ...]]:
        """For each table that must share a host: all that can change host only along with it."""
        return {table: tables for _, tables in self.of_kind(SameHost) for table in tables}

    def most_ranks(self, table: int) -> int:
        """Returns the size of the block of ranks that the table must lie within."""
        sizes = (rule.most_ranks(self.cluster) for rule, _ in self.by_table.get(table, ()))
        return min(sizes, default=self.cluster.world)

    def open_ranks(self, table: int, own: tuple[int, ...], ranks_of: RanksOf) -> Mask | None:
        """Marks where an unplaced table may put its next shard. None means anywhere.

        `own` has the ranks that its earlier shards are about to take.
        """
        is_open = self.allowed_masks.get(table)
        for rule, tables in self.linked.get(table, ()):
            held = [own if other == table else ranks_of(other) for other in tables]
            allowed = rule.open_ranks(tables.index(table), held, self.cluster)
            is_open = allowed if is_open is None else is_open & allowed
        return is_open

    def are_kept(self, rules: Iterable[BoundRule], ranks_of: RanksOf) -> bool:
        return all(rule.is_kept(list(map(ranks_of, some)), self.cluster) for rule, some in rules)


def _is_built_in(rule: Rule) -> bool:
    return isinstance(rule, PlanRule) and rule.is_built_in


def _by_table(rules: Iterable[BoundRule]) -> dict[int, list[BoundRule]]:
    found = defaultdict(list)
    for rule, tables in rules:
        for table in dict.fromkeys(tables):
            found[table].append((rule, tables))
    return dict(found)


def resolve_rules(problem: Problem) -> ResolvedRules:
    """A contradiction that is not seen here is found by the solver, and named by the diagnosis."""
    stated = ResolvedRules(cluster_of(problem), tuple(bind_rules(problem)), {})

    def groups(kind: type[Rule]) -> list[tuple[int, ...]]:
        return [tables for _, tables in stated.of_kind(kind)]

    together = _merged(groups(Together))
    in_order = [(table,) for tables in groups(HostOrder) for table in tables]
    same_host = _merged(groups(SameHost) + together + in_order)
    allowed = _allowed_ranks(stated)
    for group in together:
        _narrow(problem, allowed, group, 1, "be together on one rank")
    for group in same_host:
        _narrow(problem, allowed, group, problem.ranks_per_host, "share a host")
    _check_apart(problem, groups(Apart), together, allowed)
    _check_table_count(problem, together)
    merged: list[BoundRule] = [
        (kind(tuple(problem.tables[table].full_name for table in group)), group)
        for kind, some in ((Together, together), (SameHost, same_host))
        for group in some
    ]
    others = [bound for bound in stated.rules if not isinstance(bound[0], Together | SameHost)]
    return ResolvedRules(stated.cluster, (*merged, *others), allowed)


def _names(problem: Problem, group: Iterable[int]) -> str:
    return format_list(problem.tables[index].full_name for index in group)


def _merged(groups: Iterable[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Joins the groups that have a table in common."""
    group_of: dict[int, set[int]] = {}
    for group in groups:
        joined = set(group).union(*(group_of.get(table, ()) for table in group))
        group_of.update(dict.fromkeys(joined, joined))
    return sorted({tuple(sorted(group)) for group in group_of.values()})


def _allowed_ranks(stated: ResolvedRules) -> Allowed:
    world = frozenset(range(stated.cluster.world))
    allowed: Allowed = {}
    for rule, (table,) in stated.of_kind(RanksRule):
        assert isinstance(rule, RanksRule)
        if outside := sorted(set(rule.ranks) - world):
            raise InvalidInputError(
                f"In the rule {rule.name}: table {one_line(rule.tables[0])} names rank "
                f"{format_ranks(outside)}, and the ranks are 0 to {len(world) - 1}."
            )
        before, is_open = allowed.get(table, world), rule.open_ranks(0, [()], stated.cluster)
        allowed[table] = before.intersection(np.flatnonzero(is_open).tolist())
        if not allowed[table]:
            raise InvalidInputError(
                f"Rules contradict: pin and avoid leave no rank for table "
                f"{one_line(rule.tables[0])}. "
                f"It may use ranks {format_ranks(sorted(before))}, and {rule.name} names "
                f"{format_ranks(rule.ranks) or 'none'}."
            )
    return allowed


def _narrow(problem: Problem, allowed: Allowed, group: Sequence[int], size: int, duty: str) -> None:
    """Allows the group only the blocks of `size` ranks that every one of its tables may use."""
    limited = [table for table in group if table in allowed]
    if not limited:
        return
    common = set.intersection(*({rank // size for rank in allowed[table]} for table in limited))
    if not common:
        places = "; ".join(
            f"{_names(problem, [t])} on ranks {format_ranks(sorted(allowed[t]))}" for t in limited
        )
        raise InvalidInputError(
            f"Rules contradict: {_names(problem, group)} must {duty}, and pin or avoid keeps "
            f"{places}. Drop one of the rules."
        )
    for table in group:
        ranks = allowed.get(table, range(len(problem.ranks)))
        allowed[table] = frozenset(rank for rank in ranks if rank // size in common)


def _check_apart(
    problem: Problem,
    apart: Iterable[Sequence[int]],
    together: Iterable[Sequence[int]],
    allowed: Allowed,
) -> None:
    world = frozenset(range(len(problem.ranks)))
    group_of = {table: group for group in together for table in group}
    only_rank = {table: ranks for table, ranks in allowed.items() if len(ranks) == 1}
    for group in apart:
        for a, b in combinations(group, 2):
            is_together = a == b or b in group_of.get(a, ())
            if is_together or (a in only_rank and only_rank[a] == only_rank.get(b)):
                duty = "be together" if is_together else "be pinned to the same rank"
                raise InvalidInputError(
                    f"Rules contradict: {_names(problem, (a, b))} must be apart, and must also "
                    f"{duty}. Drop one of the rules."
                )
        room = frozenset().union(*(allowed.get(table, world) for table in group))
        if len(group) > len(room):
            raise InvalidInputError(
                f"Rules contradict: the {len(group)} tables {_names(problem, group)} must be "
                f"apart, and they may use only ranks {format_ranks(sorted(room))}."
            )


def _check_table_count(problem: Problem, together: Iterable[Sequence[int]]) -> None:
    most = problem.rules.max_tables_per_rank
    for group in together:
        if most and len(group) > most:
            raise InvalidInputError(
                f"Rules contradict: {_names(problem, group)} must be together, and "
                f"max_tables_per_rank is {most}. Drop one of the rules."
            )
