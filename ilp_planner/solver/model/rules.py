"""The CP-SAT encodings of the ties between options, and of the placement rules.

A placement rule binds only the options that are placed, so it never rules out a real plan.
"""

from collections import defaultdict

from ortools.sat.python.cp_model import IntVar, LinearExpr

from ilp_planner.problem.rules import placement
from ilp_planner.problem.rules.base import RanksRule
from ilp_planner.solver.encodings import encode_rule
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


def keep_rules(v: Variables) -> None:
    """Barred ranks have no variables, and `fit_ranks` counts the tables on each rank."""
    for rule, tables in v.instance.rules.rules:
        if not isinstance(rule, RanksRule | placement.MaxTablesPerRank):
            encode_rule(rule, tables, v)
