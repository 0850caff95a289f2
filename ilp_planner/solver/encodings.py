"""Each placement rule as linear constraints, which the plain model and the default method share."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import singledispatch
from itertools import pairwise
from typing import Any, Protocol

from ilp_planner.problem.rules import placement
from ilp_planner.problem.rules.base import Cluster, RanksRule, Rule


class Placing(Protocol):
    """A model in which tables are placed. An encoding uses its `new_bool_var` and its `add`."""

    model: Any
    cluster: Cluster

    def presence(self, table: int) -> Mapping[int, Sequence[Any]]:
        """Returns, for each rank, variables whose sum is 1 if the table is known to be there."""


@singledispatch
def encode_rule(rule: Rule, tables: Sequence[int], v: Placing) -> None:
    """Adds the constraints of one placement rule. Each kind of rule registers a function below."""
    raise NotImplementedError(f"The rule {rule.name} has no encoding.")


@encode_rule.register
def _keep_to_ranks(rule: RanksRule, tables: Sequence[int], v: Placing) -> None:
    """For each rank that the rule bars: the table is not there."""
    is_open = rule.open_ranks(0, [()], v.cluster)
    for rank, variables in v.presence(tables[0]).items():
        if not is_open[rank]:
            v.model.add(sum(variables) <= 0)


@encode_rule.register(placement.Together)
@encode_rule.register(placement.SameHost)
def _keep_in_one_block(rule: Rule, tables: Sequence[int], v: Placing) -> None:
    _blocks_of(rule, tables, v)


def _blocks_of(rule: Rule, tables: Sequence[int], v: Placing) -> dict[int, Any]:
    """At most one block of ranks holds any of the tables. Returns each block's binary."""
    size = rule.most_ranks(v.cluster)
    blocks: dict[int, Any] = defaultdict(lambda: v.model.new_bool_var(""))
    for table in tables:
        for rank, variables in v.presence(table).items():
            v.model.add(sum(variables) <= blocks[rank // size])
    v.model.add(sum(blocks.values()) <= 1)
    return blocks


@encode_rule.register
def _keep_in_order(rule: placement.HostOrder, tables: Sequence[int], v: Placing) -> None:
    """Each table has one host, whose number is below the next table's by at least the rise."""
    for first, second in pairwise([_blocks_of(rule, [table], v) for table in tables]):
        for host, is_there in first.items():
            too_early = [one for other, one in second.items() if other < host + rule.rise]
            v.model.add(is_there + sum(too_early) <= 1)


@encode_rule.register
def _keep_apart(rule: placement.Apart, tables: Sequence[int], v: Placing) -> None:
    _at_most_on_each_rank(1, tables, v)


@encode_rule.register
def _count_tables(rule: placement.MaxTablesPerRank, tables: Sequence[int], v: Placing) -> None:
    _at_most_on_each_rank(rule.value, tables, v)


def _at_most_on_each_rank(most: int, tables: Sequence[int], v: Placing) -> None:
    on_rank: dict[int, list[Any]] = defaultdict(list)
    for table in tables:
        for rank, variables in v.presence(table).items():
            on_rank[rank] += variables
    for variables in on_rank.values():
        v.model.add(sum(variables) <= most)


@encode_rule.register
def _placed_already(rule: placement.DistinctColumnRanks, tables: Sequence[int], v: Placing) -> None:
    """Each model keeps this rule as a part of each option's layout."""
