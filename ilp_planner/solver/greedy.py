"""A plan and a bound straight from the prices, for when no time is left to set up a search."""

from collections.abc import Callable, Hashable

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.problem.data import Option, Placement, Plan, Problem
from ilp_planner.problem.goals import Goal
from ilp_planner.problem.layouts import needs_distinct_ranks
from ilp_planner.problem.rules.resolve import ResolvedRules
from ilp_planner.problem.runs import RunColumns
from ilp_planner.problem.settings import goals_of, limits_of
from ilp_planner.problem.ties import OptionTies
from ilp_planner.solver.instance import ROUNDING
from ilp_planner.solver.loads import capacities

_LADDER = (0.98, 0.95, 0.05), (0.5, 0.9, 1), (0.2, 0.7, 9), (0.5, 0.99, 999)
"""Attempts, from the one for speed to the one for memory alone. Each has the share of a rank's
memory that a shard may take, the share of all memory that may be filled, and how much a rank's
memory counts beside its time."""
_FIRST_PRICE, _PRICE_GROWTH, _PRICE_STEPS = 0.05, 1.3, 50
"""A capacity's price, as a share of the goal, rises geometrically until it outweighs all time."""


class Greedy:
    """Lays the options of all distinct tables end to end. Options are numbered `o`.

    Attributes:
        loads: [run, d] What one shard takes of each capacity that any shard needs.
        room: [d, rank]
        is_shared: [d] The capacity is one for the whole plan.
        is_pooled: [d] The ranks of a host share theirs.
        per_shard: For each run, what one shard adds to the goal.
    """

    def __init__(self, problem: Problem, rules: ResolvedRules, goal: Goal) -> None:
        self.problem, self.rules = problem, rules
        numbers: dict[Hashable, int] = {}
        keys = (
            (id(table.options), problem.replicas and (table.weight_bytes, table.demand))
            for table in problem.tables
        )
        self._group_of = [numbers.setdefault(key, len(numbers)) for key in keys]
        tables = dict(zip(self._group_of, problem.tables, strict=True)).values()
        self._lengths = np.array([len(table.options) for table in tables])
        self._firsts = np.cumsum(self._lengths) - self._lengths
        self._sizes, self._world = np.bincount(self._group_of), len(problem.ranks)
        self.runs = runs = RunColumns(problem, [(t, o) for t in tables for o in t.options])
        self._terms = [term for term in goal.terms(runs) if term.adds != "once"]
        self.per_shard = sum((term.per_shard for term in self._terms), np.zeros(len(runs.counts)))
        first, *others = capacities(problem, runs)
        loads = [first, *(load for load in others if load.per_shard.any())]
        self.loads = np.stack([load.per_shard for load in loads], axis=1)
        self.room = np.array([load.room for load in loads])
        self.is_shared = np.array([load.scope == "plan" for load in loads])
        self.is_pooled = np.array([load.scope == "host" for load in loads])

    def _totals(self, per_shard: Floats) -> Floats:
        return np.add.reduceat((per_shard.T * self.runs.counts).T, self.runs.firsts)

    def _largest(self, per_shard: Floats) -> Floats:
        return np.maximum.reduceat(per_shard, self.runs.firsts)

    def _least(self, per_option: Floats) -> Floats:
        return np.minimum.reduceat(per_option, self._firsts)

    def bound(self) -> float:
        """No plan beats an even spread of the cheapest options, or its hardest table alone."""
        spread, alone = np.zeros((2, len(self.runs.firsts)))
        for term in self._terms:
            if term.adds != "largest":
                ranks = 1 if term.adds == "plan" else self._world
                spread += self._totals(term.per_shard) / ranks
            alone += self._largest(term.per_shard)
        bound = max((self._least(spread) * self._sizes).sum(), self._least(alone).max())
        return float(bound * (1 - ROUNDING))

    def plan(self, is_valid: Callable[[Plan], bool]) -> Plan | None:
        """Returns a valid plan if it finds one, trying ever smaller shards and more spare room."""
        most = self.room.max(axis=1) * np.where(self.is_pooled, self.problem.ranks_per_host, 1)
        shares = (self.loads / np.maximum(most, 1)).max(axis=1)
        for size, fill, memory_weight in _LADDER:
            scores, aim = self._scores(self._largest(shares) > size, fill)
            times, memory = self.per_shard / aim, shares * memory_weight
            plan = self._pack(scores, times + memory, np.maximum(times, np.maximum(shares, memory)))
            if plan and is_valid(plan):
                return plan
        return None

    def _scores(self, is_too_large: Mask, fill: float) -> tuple[Floats, float]:
        """Rates each option, and returns the goal's mean over the ranks with the best ones.

        Each capacity gets an ever higher price, until the best options fill at most `fill` of it.
        """
        cost = self._totals(self.per_shard) / self._world
        whole = np.where(self.is_shared, self.room[:, 0], self.room.sum(axis=1))
        used = self._totals(self.loads) / np.maximum(whole, 1)
        shards = np.add.reduceat(self.runs.counts, self.runs.firsts)
        fixed = shards / 100 / len(self._group_of)  # Each shard takes time to decode.
        fixed += is_too_large * 1e6
        longest, prices = self._largest(self.per_shard), np.zeros(len(whole))
        aim = self.bound() or 1.0
        for _ in range(_PRICE_STEPS):
            scores = fixed + cost / aim + (used * prices).sum(axis=1)
            scores += np.maximum(0, longest / aim - 0.8)  # Such a shard leaves no way to balance.
            best = np.flatnonzero(scores == np.repeat(self._least(scores), self._lengths))
            best = best[np.searchsorted(best, self._firsts)]
            aim = max(aim, float((cost[best] * self._sizes).sum()))
            is_over = (used[best] * self._sizes[:, None]).sum(axis=0) > fill
            if not is_over.any():
                break
            prices[is_over] = np.maximum(prices[is_over] * _PRICE_GROWTH, _FIRST_PRICE)
        return scores, aim

    def _pack(self, scores: Floats, heights: Floats, sizes: Floats) -> Plan | None:
        """Gives each table its best option that fits, beginning with those hardest to place."""
        tables, rules, packer = self.problem.tables, self.rules, _Packer(self, heights)
        groups = np.repeat(np.arange(len(self._firsts)), self._lengths)
        ranked = np.lexsort((scores, groups))
        largest = self._largest(sizes)[ranked[self._firsts]].tolist()
        firsts = [int(self._firsts[group]) for group in self._group_of]

        def order(table: int) -> tuple[bool, bool, float]:
            best = tables[table].options[ranked[firsts[table]] - firsts[table]]
            is_free = table not in rules.ruled
            return is_free, best.layout != "every_rank", -largest[self._group_of[table]]

        goals = *goals_of(self.problem.objective), *limits_of(self.problem.objective)
        for table in range(len(tables)) if any(goal.counts_moves for goal in goals) else ():
            if stay := tables[table].stay:
                packer.put(table, firsts[table], stay.option, stay.ranks)
        for table in sorted(set(range(len(tables))) - set(packer.placed), key=order):
            first, options = firsts[table], tables[table].options
            indices = (ranked[first : first + len(options)] - first).tolist()
            if table in rules.linked:  # Its shards narrow down where the others may go.
                indices.sort(key=lambda index: options[index].shard_count)
            if not any(packer.put(table, first, index) for index in indices):
                return None
        return tuple(packer.placed[table] for table in range(len(tables)))


class _Packer:
    """Puts each piece in the lowest slot that has room for it."""

    def __init__(self, greedy: Greedy, heights: Floats) -> None:
        """`heights` says, for each run, how much higher one shard makes its rank."""
        self._problem, self._rules, self._runs = greedy.problem, greedy.rules, greedy.runs
        # The last row falls as a rank gets higher, and never runs out.
        self._loads = np.column_stack([greedy.loads * ~greedy.is_shared, heights])
        self._free = np.vstack([greedy.room, np.zeros(len(greedy.problem.ranks))])
        self._pooled = np.flatnonzero(greedy.is_pooled).tolist()
        self._hosts = np.arange(len(greedy.problem.ranks)) // greedy.problem.ranks_per_host
        for d in self._pooled:  # Each rank shows what its whole host has free.
            self._free[d] = self._by_host(self._free[d])
        self._shared, self._left = greedy.loads * greedy.is_shared, greedy.room[:, 0]
        self._has_shared, self._ties = greedy.is_shared.any(), OptionTies()
        self.placed: dict[int, Placement] = {}

    def _by_host(self, per_rank: Floats) -> Floats:
        """Gives each of the first so many ranks the sum over its host."""
        hosts = self._hosts[: len(per_rank)]
        return np.bincount(hosts, per_rank).astype(float)[hosts]

    def _ranks_of(self, table: int) -> tuple[int, ...]:
        return self.placed[table].ranks if table in self.placed else ()

    def put(self, table: int, first: int, index: int, at: tuple[int, ...] = ()) -> bool:
        """Places the table's option, `at` these ranks if given. `first` is the `o` of index 0."""
        option, runs, ties = self._problem.tables[table].options[index], self._runs, self._ties
        if not ties.agree_with(option) or (option.needs and not ties.provided[option.needs]):
            return False
        own = slice(start := runs.firsts[first + index], start + len(option.runs))
        free, left = self._free.copy(), self._left
        if self._has_shared:
            left = left - (self._shared[own].T * runs.counts[own]).sum(axis=1)
            if left.min() < 0:
                return False
        loads = self._loads[own].repeat(runs.counts[own], axis=0).T
        if not (ranks := self._take(table, option, loads, free, at)):
            return False
        self.placed[table] = Placement(index, ranks)
        if not self._rules.are_kept(self._rules.by_table.get(table, ()), self._ranks_of):
            del self.placed[table]
            return False
        self._free, self._left = free, left
        ties.count(option)
        return True

    def _take(
        self, table: int, option: Option, loads: Floats, free: Floats, at: tuple[int, ...]
    ) -> tuple[int, ...]:
        """Takes the loads [d, shard] out of `free`. It returns their ranks, or none if it fails."""
        world, host = len(self._problem.ranks), self._problem.ranks_per_host
        span = {"every_rank": world, "whole_hosts": host}.get(option.layout, 1)
        slots, is_open = free.reshape(len(free), -1, span), np.ones(world // span, dtype=bool)
        ranks: tuple[int, ...] = ()
        for shard in range(0, loads.shape[1], span):
            piece = loads[:, None, shard : shard + span].copy()
            for d in self._pooled:
                piece[d, 0] = self._by_host(piece[d, 0])
            fits = is_open & (slots[:-1] >= piece[:-1]).all(axis=(0, 2))
            if (allowed := self._rules.open_ranks(table, ranks, self._ranks_of)) is not None:
                fits &= allowed.reshape(-1, span).all(axis=1)
            lowest = int(np.where(fits, slots[-1].min(axis=1), -np.inf).argmax())
            if not fits[slot := at[shard] // span if at else lowest]:
                return ()
            slots[:, slot] -= piece[:, 0]
            for d in self._pooled if span == 1 else ():
                free[d, self._hosts == slot // host] = free[d, slot]
            ranks += tuple(range(slot * span, (slot + 1) * span))
            if option.layout == "one_host":
                is_open &= self._hosts == slot // host
            is_open[slot] = not needs_distinct_ranks(self._problem, option)
        return ranks
