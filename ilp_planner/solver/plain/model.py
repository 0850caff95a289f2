"""The textbook integer program of sharding. It simplifies nothing.

y[t, o] is 1 if table t takes option o, and x[t, o, s, r] is 1 if shard s of that option is on rank
r. A shard's load, such as its bytes or its time, is the same on any rank.

    minimise   sum of m[d] over the terms d of the goal                         add_goal
    sum of load[d, s] * x[t, o, s, r] over t, o, s <= m[d], for each d and r    add_goal
    sum of y[t, o] over o = 1, for each t                                       take_one_option
    sum of x[t, o, s, r] over r = y[t, o], for each t, o and s                  place_shards
    sum of bytes[s] * x[t, o, s, r] over t, o, s <= room[r], for each r         fit_in_memory
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import product

import numpy as np
from ortools.linear_solver.python.model_builder import LinearExpr, Model, Variable

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import TIERS, Problem
from ilp_planner.problem.goals import Goal, Term
from ilp_planner.problem.layouts import needs_distinct_ranks
from ilp_planner.problem.rules.resolve import bind_rules, cluster_of
from ilp_planner.problem.runs import RunColumns
from ilp_planner.solver.encodings import encode_rule
from ilp_planner.wording import GIB


class Program:
    """The variables, and all constraints but those of the goals.

    Attributes:
        x: For each table and option, each shard's binaries by rank.
        runs: The prices of all options. A run is a row of equal shards.
        on_rank: For each rank, the run and the binary of each shard that could be there.
    """

    def __init__(self, problem: Problem) -> None:
        self.problem, self.cluster, self.model = problem, cluster_of(problem), Model()
        self.ranks = range(len(problem.ranks))
        self.options = {
            (t, o): option
            for t, table in enumerate(problem.tables)
            for o, option in enumerate(table.options)
        }
        self.runs = RunColumns(problem, [(t, o) for t in problem.tables for o in t.options])
        self.y = {(t, o): self.model.new_bool_var(f"y_{t}_{o}") for t, o in self.options}
        self.x = {key: list(self._shard_binaries(*key)) for key in self.options}
        self.on_rank: list[list[tuple[int, Variable]]] = [[] for _ in self.ranks]
        run_of_shard = np.repeat(np.arange(len(self.runs.counts)), self.runs.counts).tolist()
        shards = (shard for some in self.x.values() for shard in some)
        for run, shard in zip(run_of_shard, shards, strict=True):
            for rank, x in shard.items():
                self.on_rank[rank].append((run, x))
        for add in (take_one_option, place_shards, fit_in_memory, keep_budgets, keep_ties):
            add(self)
        for rule, tables in bind_rules(problem):
            encode_rule(rule, tables, self)

    def _shard_binaries(self, t: int, o: int) -> Iterator[dict[int, Variable]]:
        """Where the layout ties shards to each other's ranks, they share one binary."""
        option, host = self.options[t, o], self.cluster.ranks_per_host
        size = {"every_rank": len(self.ranks), "whole_hosts": host}.get(option.layout, 1)
        for s in range(0, option.shard_count, size):
            firsts = {
                r: self.y[t, o]
                if size == len(self.ranks)
                else self.model.new_bool_var(f"x_{t}_{o}_{s}_{r}")
                for r in self.ranks[::size]
            }
            yield from ({r + step: x for r, x in firsts.items()} for step in range(size))

    def load(self, ranks: Iterable[int], per_shard: Floats) -> LinearExpr:
        """Returns the sum of load[s] * x[t, o, s, r] over these ranks and all shards."""
        loads = per_shard.tolist()
        pairs = [(x, loads[run]) for r in ranks for run, x in self.on_rank[r] if loads[run]]
        return LinearExpr.weighted_sum([x for x, _ in pairs], [load for _, load in pairs])

    def presence(self, table: int) -> dict[int, list[Variable]]:
        """Returns a new binary for each rank, which is 1 if the table has any shard there."""
        present = {rank: self.model.new_bool_var(None) for rank in self.ranks}
        for o in range(len(self.problem.tables[table].options)):
            for shard in self.x[table, o]:
                for rank, x in shard.items():
                    self.model.add(x <= present[rank])
        return {rank: [one] for rank, one in present.items()}


def binaries_of(problem: Problem) -> int:
    """Returns about how many x the program would have, without building it."""
    slots = {"every_rank": 0, "whole_hosts": len(problem.ranks) / problem.ranks_per_host**2}
    options = (option for table in problem.tables for option in table.options)
    return int(sum(1 + o.shard_count * slots.get(o.layout, len(problem.ranks)) for o in options))


def take_one_option(p: Program) -> None:
    """For each table: the sum of y over its options is 1."""
    for t, table in enumerate(p.problem.tables):
        p.model.add(LinearExpr.sum([p.y[t, o] for o in range(len(table.options))]) == 1)


def place_shards(p: Program) -> None:
    """For each shard of a chosen option: it is on one rank, as the option's layout allows."""
    host = p.cluster.ranks_per_host
    for key, shards in p.x.items():
        for shard in shards:
            p.model.add(LinearExpr.sum(list(shard.values())) == p.y[key])
        if p.options[key].layout == "one_host":
            for shard, first in product(shards[1:], p.ranks[::host]):
                p.model.add(
                    sum(shard[r] - shards[0][r] for r in p.ranks[first : first + host]) == 0
                )
        if needs_distinct_ranks(p.problem, p.options[key]):
            for rank in p.ranks:
                p.model.add(sum(shard[rank] for shard in shards) <= 1)


def fit_in_memory(p: Program) -> None:
    """For each rank and tier: bytes placed / bytes available <= 1. A host may pool its DDR."""
    for tier, sizes in enumerate(p.runs.storage):
        is_pooled = TIERS[tier] == "ddr" and p.problem.rules.pool_ddr
        size = p.cluster.ranks_per_host if is_pooled else 1
        for ranks in (p.ranks[first : first + size] for first in p.ranks[::size]):
            room = sum(p.problem.ranks[rank].storage[tier] for rank in ranks)
            p.model.add(p.load(ranks, sizes / max(room, 1)) <= min(room, 1))


def keep_budgets(p: Program) -> None:
    """For each of the user's budgets: its load on each rank, or on all, <= its most."""
    for budget, loads in zip(p.problem.budgets, p.runs.budget_loads, strict=True):
        for ranks in ([rank] for rank in p.ranks) if budget.per_rank else [list(p.ranks)]:
            p.model.add(p.load(ranks, loads) <= budget.most)


def keep_ties(p: Program) -> None:
    """Chosen options give each topic one value, and one that has a need has a provider."""
    values: dict[str, dict[str, Variable]] = defaultdict(
        lambda: defaultdict(lambda: p.model.new_bool_var(None))
    )
    for key, option in p.options.items():
        for topic, value in option.agrees:
            p.model.add(p.y[key] <= values[topic][value])
        if option.needs is not None:
            providers = [p.y[k] for k, one in p.options.items() if one.provides == option.needs]
            p.model.add(p.y[key] <= LinearExpr.sum(providers))
    for some in values.values():
        p.model.add(sum(some.values()) <= 1)


def unit_of(goal: Goal) -> int:
    """The program counts a goal in milliseconds, or in GiB."""
    return 1 if goal.is_time else GIB


def add_goal(p: Program, goal: Goal, most: float = math.inf, unit: float = 0) -> Variable:
    """Returns a variable that is at least the sum of the goal's terms, and at most `most`."""
    unit = unit or unit_of(goal)
    parts = [part for term in goal.terms(p.runs) for part in _term(p, term, unit, most / unit)]
    parts += _moves(p, unit) if goal.counts_moves else ()
    total = p.model.new_num_var(0, most / unit, None)
    p.model.add(LinearExpr.sum(parts) - total <= 0)
    return total


def _term(p: Program, term: Term, unit: float, most: float) -> Iterator[LinearExpr]:
    """Most terms are m[d], the largest load on any rank, with one d for each collective."""
    if term.adds == "plan":
        yield p.load(p.ranks, term.per_shard / unit)
    elif term.adds == "once":  # A fixed charge is paid if any chosen option has it.
        paid: dict[tuple[int, float], Variable] = defaultdict(lambda: p.model.new_bool_var(None))
        takers = (key for key, option in p.options.items() for _ in option.runs)
        for key, charge in zip(takers, term.charges(), strict=True):
            p.model.add(p.y[key] <= paid[charge])
        yield from (pays * (amount / unit) for (_, amount), pays in paid.items())
    elif term.per_shard.any() or np.any(term.everywhere):
        collectives = (
            np.zeros(len(term.per_shard)) if term.collectives is None else term.collectives
        )
        for number, collective in enumerate(np.unique(collectives)):
            if term.adds == "rank" or not number:
                yield (peak := p.model.new_num_var(0, most, None))
            own = (collectives == collective) / unit
            shared = p.load(p.ranks, term.everywhere * own)
            for rank in p.ranks:
                p.model.add(p.load([rank], term.per_shard * own) + shared - peak <= 0)


def _moves(p: Program, unit: float) -> Iterator[LinearExpr]:
    """A table's weights move, unless each shard of an option that can stay is where it was."""
    for t, table in enumerate(p.problem.tables):
        moves, staying = p.model.new_bool_var(f"moves_{t}"), table.staying_options()
        for s, rank in enumerate(table.stay.ranks if table.stay else [-1]):
            there = [p.x[t, o][s][rank] for o in staying if rank in p.x[t, o][s]]
            p.model.add(moves + LinearExpr.sum(there) >= 1)
        yield moves * (table.move_bytes / unit)
