"""Lists what is wrong with a plan. It uses nothing from the solver, whose plans it checks."""

from collections import Counter, defaultdict
from collections.abc import Iterator

import numpy as np

from ilp_planner.problem.data import TIERS, Plan, Problem, choices_of
from ilp_planner.problem.goals import LIMIT_SLACK
from ilp_planner.problem.layouts import layout_fault
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.own_batch import batch_overflows
from ilp_planner.problem.rules.resolve import bind_rules, cluster_of
from ilp_planner.problem.settings import limits_of
from ilp_planner.problem.ties import OptionTies
from ilp_planner.wording import format_apart, format_list, format_ranks


def find_faults(problem: Problem, plan: Plan, loads: PlanLoads | None = None) -> list[str]:
    """Returns a sentence for every rule, capacity and limit that the plan breaks."""
    if malformed := find_malformed(problem, plan):
        return malformed
    loads = loads or PlanLoads(problem, plan)
    return [
        *(fault for check in (_layouts, _ties, _rules) for fault in check(problem, plan)),
        *_capacities(problem, loads),
        *_budgets(problem, plan),
        *_limits(problem, loads),
    ]


def find_malformed(problem: Problem, plan: Plan) -> list[str]:
    """Returns the faults that keep a plan from being rated at all."""
    if len(plan) != len(problem.tables):
        return [f"the plan places {len(plan)} tables, and there are {len(problem.tables)}"]
    faults = []
    for table, placement in zip(problem.tables, plan, strict=True):
        ranks, name = placement.ranks, table.full_name
        if not 0 <= placement.option < len(table.options):
            faults.append(f"table {name} has no option {placement.option}")
        elif len(ranks) != (count := table.options[placement.option].shard_count):
            faults.append(f"table {name} has {count} shards, and {len(ranks)} are placed")
        elif min(ranks) < 0 or max(ranks) >= len(problem.ranks):
            faults.append(
                f"table {name} is on ranks {format_ranks(ranks)}, and the ranks are "
                f"0 to {len(problem.ranks) - 1}"
            )
    return faults


def _layouts(problem: Problem, plan: Plan) -> Iterator[str]:
    for table, option, ranks in choices_of(problem, plan):
        if wanted := layout_fault(problem, option, ranks):
            yield (
                f"table {table.full_name} ({option.sharding_type}) needs {wanted}, and is on "
                f"ranks {format_ranks(ranks)}"
            )


def _ties(problem: Problem, plan: Plan) -> Iterator[str]:
    ties, chosen = OptionTies(), list(choices_of(problem, plan))
    for _, option, _ in chosen:
        ties.count(option)
    sides: dict[str, dict[str, str]] = defaultdict(dict)
    for table, option, _ in chosen:
        for topic, value in option.agrees:
            if ties.is_disputed(topic, value):
                sides[topic].setdefault(value, f"{table.full_name} has {value}")
    for topic, words in sides.items():
        yield f"tables disagree on {topic}: {format_list(words.values())}"
    unmet = ties.unmet_needs()
    for table, option, _ in chosen:
        if option.needs in unmet:
            yield f"table {table.full_name} ({option.sharding_type}) needs {option.needs}"


def _rules(problem: Problem, plan: Plan) -> Iterator[str]:
    for rule, tables in bind_rules(problem):
        yield from rule.faults([plan[table].ranks for table in tables], cluster_of(problem))


def _capacities(problem: Problem, loads: PlanLoads) -> Iterator[str]:
    yield from batch_overflows(problem)
    for position, tier in enumerate(TIERS):
        used = loads.per_rank(loads.runs.storage[position])
        room = np.array([rank.storage[position] for rank in problem.ranks], dtype=float)
        holder = "rank"
        if tier == "ddr" and problem.rules.pool_ddr:
            hosts = np.arange(len(used)) // problem.ranks_per_host
            used, room = (np.bincount(hosts, sizes).astype(float) for sizes in (used, room))
            holder = "host"
        for index in np.flatnonzero(used > room):
            needs, has = format_apart(used[index], room[index])
            yield f"{holder} {index} needs {needs} of {tier.upper()}, and has {has}"


def _budgets(problem: Problem, plan: Plan) -> Iterator[str]:
    for number, budget in enumerate(problem.budgets):
        used: Counter[str] = Counter()
        for _, option, ranks in choices_of(problem, plan):
            for run, rank in zip(option.shards(), ranks, strict=True):
                used[f"rank {rank}" if budget.per_rank else "the plan"] += run.budget_loads[number]
        for holder, load in used.items():
            if load > budget.most:
                name, most = budget.name, budget.most
                yield f"{holder} uses {load:,} of the budget {name!r}, and has {most:,}"


def _limits(problem: Problem, loads: PlanLoads) -> Iterator[str]:
    for goal, limit in limits_of(problem.objective).items():
        value = loads.value(goal)
        if value > limit * (1 + LIMIT_SLACK):
            yield f"{goal.name} is {goal.format(value)}, over its limit of {goal.format(limit)}"
