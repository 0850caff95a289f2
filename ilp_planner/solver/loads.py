"""The loads that a shard puts on its rank: one for each capacity, and one for each goal's term."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.problem.data import TIERS, Problem
from ilp_planner.problem.goals import Goal, Term
from ilp_planner.problem.runs import RunColumns

Scope = Literal["rank", "host", "plan", "tables", "moves"]
"""How a load adds up.

rank, host, plan: over the shards of each rank, of each host, or of the whole plan.
tables: over each rank, where several shards of one table count once.
moves: over the tables that leave their previous placement. Every rank bears that sum.
"""


@dataclass(frozen=True)
class Load:
    """A quantity that shards add up to.

    Attributes:
        per_shard: For each run, what one of its shards adds.
        room: Each rank's capacity, if there is one.
        goal: The goal that has this load's largest value as a term, if any does.
        everywhere: For each run, what one of its shards adds on every rank, besides that.
        charged: Terms with fixed charges, which every rank bears as part of this load.
        is_rival: Of all such loads of a goal, only the largest counts.
    """

    name: str
    per_shard: Floats
    room: Floats | None = None
    goal: Goal | None = None
    scope: Scope = "rank"
    everywhere: Floats | float = 0.0
    charged: Sequence[Term] = ()
    is_rival: bool = False


def list_loads(
    problem: Problem, runs: RunColumns, on_every_rank: Mask, goals: Sequence[Goal]
) -> list[Load]:
    """`on_every_rank` marks the runs of the options that have a shard on every rank."""
    loads = capacities(problem, runs)
    for goal in goals:
        terms = goal.terms(runs)
        maxima = _merged_terms([t for t in terms if t.adds == "rank"], runs, on_every_rank)
        if any(term.adds in ("plan", "once") for term in terms):
            # What is the same on every rank can be added to any one of the goal's loads.
            nothing = np.zeros(len(runs.counts))
            totals = sum((term.per_shard for term in terms if term.adds == "plan"), nothing)
            charged = [term for term in terms if term.adds == "once"]
            first = maxima.pop(0) if maxima else nothing
            loads.append(Load(goal.name, first, goal=goal, everywhere=totals, charged=charged))
        for per_shard in maxima:
            for position, load in enumerate(loads):
                if load.per_shard is per_shard and load.scope == "rank" and not load.goal:
                    loads[position] = replace(load, goal=goal)  # One load serves both purposes.
                    break
            else:
                loads.append(Load(goal.name, per_shard, goal=goal))
        loads += _rivals(goal, terms)
        if goal.counts_moves:
            loads.append(Load(goal.name, np.zeros(len(runs.counts)), goal=goal, scope="moves"))
    return loads


def _rivals(goal: Goal, terms: list[Term]) -> list[Load]:
    """Returns a load for each collective of the goal's `largest` term. It has one at most."""
    found = [(t.per_shard, t.everywhere, t.collectives) for t in terms if t.adds == "largest"]
    assert len(found) <= 1
    return [
        Load(goal.name, own * among, goal=goal, everywhere=shared * among, is_rival=True)
        for own, shared, numbers in found
        if numbers is not None
        for among in (numbers == number for number in np.unique(numbers[own + shared > 0]))
    ]


def capacities(problem: Problem, runs: RunColumns) -> list[Load]:
    world, pool_ddr = len(problem.ranks), problem.rules.pool_ddr
    rooms = np.array([rank.storage for rank in problem.ranks], dtype=float).T
    loads = [
        Load(tier, sizes, room, scope="host" if tier == "ddr" and pool_ddr else "rank")
        for tier, sizes, room in zip(TIERS, runs.storage, rooms, strict=True)
    ]
    if most := problem.rules.max_tables_per_rank:
        ones = np.ones(len(runs.counts))
        loads.append(Load("tables", ones, np.full(world, float(most)), scope="tables"))
    for budget, per_shard in zip(problem.budgets, runs.budget_loads, strict=True):
        room = np.full(world, float(budget.most))
        loads.append(Load("budget", per_shard, room, scope="rank" if budget.per_rank else "plan"))
    return loads


def _merged_terms(terms: list[Term], runs: RunColumns, on_every_rank: Mask) -> list[Floats]:
    """Returns as few loads as can be, whose maxima sum to what the terms do."""
    whole = [term.per_shard for term in terms if term.collectives is None]
    if len(whole) == len(terms) == 1:
        return whole
    loads = _merge_proportional(whole)
    split = [(t.per_shard, t.collectives) for t in terms if t.collectives is not None]
    for number in range(max((int(numbers.max()) + 1 for _, numbers in split), default=0)):
        loads += _merge_proportional([load * (numbers == number) for load, numbers in split])
    return _merge_uniform(loads, runs, on_every_rank)


def _merge_proportional(loads: Sequence[Floats]) -> list[Floats]:
    """Proportional loads peak on the same rank, so the sum of their maxima is one maximum."""
    merged: list[Floats] = []
    for load in filter(np.any, loads):
        for index, other in enumerate(merged):
            if np.allclose(load, other * (load.max() / other.max()), rtol=1e-12, atol=0):
                merged[index] = other + load
                break
        else:
            merged.append(load)
    return merged


def _merge_uniform(loads: list[Floats], runs: RunColumns, on_every_rank: Mask) -> list[Floats]:
    """A load that is always the same on every rank can be added to any other."""
    firsts = np.repeat(runs.firsts, runs.lengths)
    uniform: list[Floats] = []
    others: list[Floats] = []
    for load in loads:
        is_uniform = not load[~on_every_rank].any() and (load == load[firsts]).all()
        (uniform if is_uniform else others).append(load)
    return [sum(uniform + others[:1], np.zeros(len(firsts))), *others[1:]] if loads else []
