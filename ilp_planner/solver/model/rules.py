"""The CP-SAT encodings of the ties between options, and of the placement rules.

A placement rule binds only the options that are placed, so it never rules out a real plan.
"""

from collections import defaultdict
from collections.abc import Sequence
from functools import singledispatch
from itertools import pairwise

from ortools.sat.python.cp_model import IntVar, LinearExpr

from ilp_planner.problem.rules import placement
from ilp_planner.problem.rules.base import RanksRule, Rule
from ilp_planner.solver.model.variables import Variables


def agree(v: Variables) -> None:
    """Each topic takes at most one value, and an option is chosen only with the one it names."""
    topics: dict[str, dict[str, IntVar]] = defaultdict(dict)
    users: dict[tuple[int, str, str], list[int]] = defaultdict(list)
    for o in v.takes:
        option = v.instance.options[o]
        for topic, value in option.priced.agrees:
            users[option.group, topic, value].append(o)
    for (group, topic, value), options in users.items():
        if value not in topics[topic]:
            topics[topic][value] = v.model.new_bool_var("")
        takes = LinearExpr.sum([v.takes[o] for o in options])
        v.model.add(takes <= len(v.tables[group]) * topics[topic][value])
    for values in topics.values():
        v.model.add_at_most_one(list(values.values()))


def meet_needs(v: Variables) -> None:
    """An option with a need can be chosen only if some option that provides it is."""
    providers = defaultdict(list)
    for o, takes in v.takes.items():
        providers[v.instance.options[o].priced.provides].append(takes)
    for o, takes in v.takes.items():
        need = v.instance.options[o].priced.needs
        if need is not None:
            v.model.add(takes <= v.count(o) * LinearExpr.sum(providers[need]))


def presence(v: Variables, table: int) -> dict[int, list[IntVar]]:
    """Returns, for each rank, variables whose sum is 1 if the table is known to be there.

    This is for tables that a rule links, since those are never merged into a larger group.
    """
    found = defaultdict(list)
    for o in v.instance.options_of(v.instance.group_of[table]):
        option = v.instance.options[o]
        if o in v.takes and option.ranks is not None:
            for rank in dict.fromkeys(option.ranks):
                found[rank].append(v.takes[o])
        elif o in v.puts:
            for slot, variables in v.slots_of(o).items():
                for rank in range(slot * option.span, (slot + 1) * option.span):
                    found[rank].append(v.present(o, slot, variables))
    return found


def keep_rules(v: Variables) -> None:
    for rule, tables in v.instance.rules.rules:
        encode_rule(rule, tables, v)


@singledispatch
def encode_rule(rule: Rule, tables: Sequence[int], v: Variables) -> None:
    """Adds the constraints of one placement rule. Each kind of rule registers a function below."""
    raise NotImplementedError(f"The rule {rule.name} has no CP-SAT encoding.")


@encode_rule.register(RanksRule)
@encode_rule.register(placement.MaxTablesPerRank)
@encode_rule.register(placement.DistinctColumnRanks)
def _encoded_elsewhere(rule: Rule, tables: Sequence[int], v: Variables) -> None:
    """These are part of which variables exist, of `fit_ranks`, and of `place_pieces`."""


@encode_rule.register(placement.Together)
@encode_rule.register(placement.SameHost)
def _keep_in_one_block(rule: Rule, tables: Sequence[int], v: Variables) -> None:
    _block_of(rule, tables, v)


def _block_of(rule: Rule, tables: Sequence[int], v: Variables) -> IntVar:
    """At most one block of ranks holds any of the tables. Returns the number of that block."""
    size = rule.most_ranks(v.instance.rules.cluster)
    blocks: dict[int, IntVar] = defaultdict(lambda: v.model.new_bool_var(""))
    for table in tables:
        for rank, variables in presence(v, table).items():
            v.model.add(LinearExpr.sum(variables) <= blocks[rank // size])
    v.model.add_at_most_one(list(blocks.values()))
    number = v.model.new_int_var(0, v.instance.world, "")
    for block, chosen in blocks.items():
        v.model.add(number == block).only_enforce_if(chosen)
    return number


@encode_rule.register
def _keep_in_order(rule: placement.HostOrder, tables: Sequence[int], v: Variables) -> None:
    """Each table has one host, whose number is below the next table's by at least the rise."""
    for first, second in pairwise([_block_of(rule, [table], v) for table in tables]):
        v.model.add(first + rule.rise <= second)


@encode_rule.register
def _keep_apart(rule: placement.Apart, tables: Sequence[int], v: Variables) -> None:
    """For each rank: at most one of the tables is there."""
    on_rank: dict[int, list[IntVar]] = defaultdict(list)
    for table in tables:
        for rank, variables in presence(v, table).items():
            on_rank[rank] += variables
    for variables in on_rank.values():
        v.model.add(LinearExpr.sum(variables) <= 1)
