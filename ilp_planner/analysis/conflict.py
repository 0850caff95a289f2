"""Finds a minimal set of tables, rules and capacities that cannot all hold."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations

from ilp_planner.analysis.probing import shrink
from ilp_planner.analysis.what_if import probe
from ilp_planner.problem.data import TIERS, Problem, Table, is_virtual
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.rules.base import Rule
from ilp_planner.problem.rules.placement import SameHost, rules_in, stating_only
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    with_more,
    with_objective,
    with_tables,
)
from ilp_planner.solver.stopping import StoppingRule

Lifting = tuple[str, Callable[[Problem], Problem]]
"""A rule, budget or limit in words, and the function that takes it out of a problem."""


@dataclass(frozen=True)
class Conflict:
    """A part of a problem that has no plan.

    Attributes:
        core: The problem, cut down to the tables and rules that conflict.
        minimal: Without any one of its tables, rules or memory tiers, it has a plan.
    """

    core: Problem
    rules: tuple[str, ...]
    tiers: tuple[str, ...]
    minimal: bool


def user_rules(problem: Problem) -> Iterator[Lifting]:
    """Yields each budget, placement rule and limit that the user could drop."""
    for budget in (budget for budget in problem.budgets if budget.most < AMPLE_BYTES):
        yield (
            f"the budget {budget.name!r} of {budget.most:,}",
            partial(_without_budget, budget.name),
        )
    towers = {name for chain in problem.host_order for name in chain}
    for rule in rules_in(problem.rules):
        if not isinstance(rule, SameHost) or towers.isdisjoint(rule.tables):
            yield str(rule), partial(_without_rule, rule)
    for goal, limit in problem.objective.limits.items():
        yield f"the limit of {format_goal(goal, limit)} on {goal}", partial(_without_limit, goal)


def _without_budget(name: str, problem: Problem) -> Problem:
    budgets = (replace(b, most=AMPLE_BYTES) if b.name == name else b for b in problem.budgets)
    return replace(problem, budgets=tuple(budgets))


def _without_rule(rule: Rule, problem: Problem) -> Problem:
    """`rule` may be cut down to a conflict's tables, so any rule that includes it goes."""
    others = (
        other
        for other in rules_in(problem.rules)
        if type(other) is not type(rule) or not set(other.tables) >= set(rule.tables)
    )
    return replace(problem, rules=stating_only(problem.rules, others))


def _without_limit(goal: str, problem: Problem) -> Problem:
    limits = {name: most for name, most in problem.objective.limits.items() if name != goal}
    return with_objective(problem, limits=limits)


def uses_tier(problem: Problem, position: int) -> bool:
    return any(r.storage[position] for t in problem.tables for o in t.options for r in o.runs)


def least_bytes(table: Table, position: int) -> int:
    """Returns the least that the table needs of a tier, over all ranks."""
    sizes = (sum(run.count * run.storage[position] for run in o.runs) for o in table.options)
    return min(sizes, default=0)


def exceeds_cluster(problem: Problem) -> bool:
    """Whether the tables need more of some tiers than all ranks have together, however placed."""
    rooms = [sum(rank.storage[tier] for rank in problem.ranks) for tier in range(len(TIERS))]
    distinct = {id(table.options): table.options for table in problem.tables}
    sizes = {
        key: [
            [sum(r.count * r.storage[t] for r in o.runs) for t in range(len(TIERS))] for o in some
        ]
        for key, some in distinct.items()
    }

    def least(table: Table, tiers: tuple[int, ...]) -> int:
        needs = (sum(size[tier] for tier in tiers) for size in sizes[id(table.options)])
        return min(needs, default=table.weight_bytes * (len(tiers) == len(TIERS)))

    return any(
        sum(least(table, tiers) for table in problem.tables) > sum(rooms[tier] for tier in tiers)
        for count in range(1, len(TIERS) + 1)
        for tiers in combinations(range(len(TIERS)), count)
    )


def least_weight_bytes(problem: Problem) -> int:
    """Returns HBM and DDR that the tables need on a cluster of any size, without pricing it.

    A table is left out if some option holds less than its weights, as a key-value store may.
    So is a virtual one, which is off the device even where nothing else is offloaded.
    """

    def holds_weights(table: Table) -> bool:
        sizes = (sum(r.count * (r.hbm_bytes + r.ddr_bytes) for r in o.runs) for o in table.options)
        is_stored = any(is_virtual(option.kernel) for option in table.options)
        return not is_stored and min(sizes, default=0) >= table.weight_bytes

    return sum(table.weight_bytes for table in problem.tables if holds_weights(table))


def find_conflict(problem: Problem, stop: StoppingRule) -> Conflict:
    """Drops whatever leaves the problem still proved to have no plan."""
    answers = set()

    def is_impossible(candidate: Problem) -> bool:
        answers.add(outcome := probe(candidate, stop))
        return outcome == "no_plan"

    # Small tables are tried first, so that the conflict is among few and large ones.
    kept = sorted(
        range(len(problem.tables)),
        key=lambda i: (
            not problem.tables[i].options,
            problem.tables[i].weight_bytes,
            least_bytes(problem.tables[i], 0),
        ),
    )
    kept, finished = shrink(kept, lambda rest: is_impossible(with_tables(problem, set(rest))), stop)
    core, rules = with_tables(problem, set(kept)), []
    tiers: list[str] = []
    for words, drop in list(user_rules(core)):
        if is_impossible(drop(core)):
            core = drop(core)
        else:
            rules.append(words)
    relaxed = core
    for position, tier in reversed(list(enumerate(TIERS))):
        used = uses_tier(core, position)
        if used and not is_impossible(with_more(relaxed, tier, AMPLE_BYTES)):
            tiers.insert(0, tier)
        elif used:
            relaxed = with_more(relaxed, tier, AMPLE_BYTES)
    return Conflict(
        core, tuple(rules), tuple(tiers), minimal=finished and "out_of_time" not in answers
    )
