"""The aggregate LP, which each node of the branch and bound solves. It places no piece.

A load's height is the most that pieces add on one rank, above the base that every rank bears.

    minimise   the sum of M[t] over the terms t of the goal
    sum of y[o] over the options of g = n[g]
    base[d] + H[d] <= M[t] for a load d of the term t, and <= the largest room[d]
    load of all pieces <= ranks * H[d], and load of all options <= total room[d]
    load of the pieces of tables that a rule keeps on k ranks <= k * H[d]
    sum of M[t] over the terms of a limited goal <= its limit

The base has the charges z. A node narrows the ranges of y, z and H, and may add `Count`s.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import pywraplp

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.problem.goals import Goal
from ilp_planner.problem.rules.placement import SameHost, Together
from ilp_planner.solver.bound.simplex import Point, Simplex
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.parameters import RATES, TUNING
from ilp_planner.solver.stopping import StoppingRule

Count = tuple[int, float]
"""A load, and a size in whole multiples of which its pieces are counted."""

_NO_LIMIT = 1e3
"""No plan comes near this, since a load is at most 1."""
_COLUMNS_PER_GROUP = 6
"""Column generation ends with about so many."""
_MOST_RULE_ROWS = 40
"""Each makes every linear program slower, so only the most crowded groups get one."""
_NUDGE = 1e-6
"""Each load costs this much more, or else most choices would be ties that slow the solves."""


@dataclass(frozen=True)
class Subproblem:
    """The plans whose variables lie in these ranges, with at most so many multiples on a rank."""

    low: Floats
    high: Floats
    most: Mapping[Count, float]


def root_work(instance: Instance, usable: Mask) -> float:
    """Estimates the work of the first solve, which grows with the square of the tables."""
    options, groups = int(usable.sum()), len(instance.groups)
    if options > TUNING.most_columns:
        options = min(options, _COLUMNS_PER_GROUP * groups)
    each = RATES.lp_new_entry + RATES.lp_iteration_entry * groups
    return each * options * len(instance.loads)


class AggregateLp:
    """Each load is measured as a share of its capacity, its limit or the ceiling.

    Attributes:
        options: The instance's number of each y.
        takes, pays, heights: Where y, z and H lie among the variables.
        base, mean, largest: [variable, d] What one of each y and z puts on every rank, the mean
            over ranks of its pieces, and its largest piece.
        run_owners, run_sizes, run_counts: For each run, its y, the loads [d] of one of its shards,
            and their number.
        stacked: The loads that have a height.
        whole: The subproblem of all plans that cost no more than the ceiling.
    """

    def __init__(self, instance: Instance, usable: Mask, ceiling: float, fill: float) -> None:
        """It fills the cluster's total capacities to at most `fill`."""
        self.instance, self.options = instance, np.flatnonzero(usable)
        options, charges, loads = self.options, instance.charges.amounts, len(instance.loads)
        self.takes = slice(0, len(options))
        self.pays = slice(len(options), len(options) + len(charges))
        self.heights = slice(self.pays.stop, self.pays.stop + loads)
        goals = {**instance.limits, instance.goal: ceiling}
        self.unit = _units(instance, goals)
        shared = instance.host_load, instance.table_load
        self.stacked = [d for d in range(loads) if d not in shared]
        self.base = np.vstack([instance.base[options], charges]) / self.unit
        self.mean = instance.total[options] / instance.world / self.unit - self.base[self.takes]
        self.largest = instance.largest[options] / self.unit
        lengths = np.diff(instance.firsts, append=len(instance.rows))
        runs = np.repeat(usable, lengths)
        self.run_owners = np.repeat(np.arange(len(options)), lengths[options])
        self.run_sizes, self.run_counts = instance.rows[runs] / self.unit, instance.counts[runs]

        terms = [int(instance.term_numbers[goal][1].max(initial=-1)) + 1 for goal in goals]
        self._groups = instance.option_groups[options]
        high = np.full(self.heights.stop + sum(terms), 1 + ROUNDING)
        high[self.takes], high[self.pays] = instance.group_sizes[self._groups], 1
        self.whole = self._subproblem = Subproblem(np.zeros(len(high)), high, {})
        cost, nudges = np.zeros((2, len(high)))
        firsts = self.heights.stop + np.cumsum([0, *terms])
        peaks = dict(zip(goals, map(slice, firsts, firsts[1:]), strict=True))
        cost[peaks[instance.goal]] = 1
        nudges[self.takes] = (self.mean + self.base[self.takes]).sum(axis=1) * _NUDGE
        self._lp = Simplex(cost, nudges, high, self._groups, instance.group_sizes)
        self._counts: dict[Count, pywraplp.Constraint] = {}
        self._add_loads(fill)
        self._add_rules()
        for goal, most in goals.items():
            self._add_goal(goal, most, peaks[goal])

    def _add_goal(self, goal: Goal, most: float, peaks: slice) -> None:
        chosen, heights = slice(self.pays.stop), self.heights.start
        for d, term in zip(*self.instance.term_numbers[goal], strict=True):
            self.add_row(0, (chosen, self.base[:, d]), (heights + d, 1), (peaks.start + term, -1))
        if goal is not self.instance.goal:
            self.add_row(1 + ROUNDING if most > 0 else 0, (peaks, 1))

    def _add_loads(self, fill: float) -> None:
        instance, chosen = self.instance, slice(self.pays.stop)
        for d in range(len(instance.loads)):
            height, room = self.heights.start + d, instance.room[d].max() / self.unit[d]
            self.add_row(0, (self.takes, self.mean[:, d]), (height, -1))
            if room < np.inf:
                if d in self.stacked:
                    self.add_row(room, (chosen, self.base[:, d]), (height, 1))
                total = instance.total_room[d] / instance.world / self.unit[d]
                total *= 1 if d == instance.table_load else fill
                if total < room or d not in self.stacked:
                    self.add_row(total, (chosen, self.base[:, d]), (self.takes, self.mean[:, d]))

    def _add_rules(self) -> None:
        """Of the groups of tables that are kept on few ranks, the most crowded get rows."""
        instance, rules = self.instance, self.instance.rules
        least = instance.least_by_group(instance.least_cost)
        kept = [
            ([instance.group_of[table] for table in tables], rule.most_ranks(rules.cluster))
            for rule, tables in [*rules.of_kind(Together), *rules.of_kind(SameHost)]
        ]
        kept.sort(key=lambda one: -least[one[0]].sum() / one[1])
        for groups, ranks in kept[:_MOST_RULE_ROWS]:
            crowding = np.isin(self._groups, groups) * instance.world / ranks
            for d in self.stacked:
                pieces = self.takes, self.mean[:, d] * crowding
                self.add_row(0, pieces, (self.heights.start + d, -1))

    def add_row(
        self, most: float, *parts: tuple[slice | int, Floats | float]
    ) -> pywraplp.Constraint:
        """Limits a weighted sum at every node. Each part has some variables and their weights."""
        weights = np.zeros(len(self.whole.high))
        for where, values in parts:
            weights[where] += values
        return self._lp.add_row(weights, most)

    def _row_of(self, count: Count) -> pywraplp.Constraint:
        if count not in self._counts:
            d, size = count
            found = multiples(self.run_sizes[:, d], size) * self.run_counts
            by_option = np.bincount(self.run_owners, found, len(self.options))
            weights = by_option * size / self.instance.world
            self._counts[count] = self.add_row(_NO_LIMIT, (self.takes, weights))
        return self._counts[count]

    def is_empty(self, subproblem: Subproblem) -> bool:
        """Whether its ranges alone rule out every plan."""
        sizes = self.instance.group_sizes
        least, most = (
            np.bincount(self._groups, x[self.takes], len(sizes))
            for x in (subproblem.low, subproblem.high)
        )
        return bool(
            (subproblem.low > subproblem.high).any()
            or (least > sizes).any()
            or (most < sizes).any()
        )

    def solve(self, subproblem: Subproblem, stop: StoppingRule) -> Point | None:
        """The bound holds for every plan in the subproblem, as a share of the ceiling."""
        old, self._subproblem = self._subproblem, subproblem
        self._lp.set_ranges(subproblem.low, subproblem.high)
        for count in old.most:
            self._row_of(count).SetUb(_NO_LIMIT)
        for count, most in subproblem.most.items():
            self._row_of(count).SetUb(most * count[1])
        return self._lp.solve(stop)


def _units(instance: Instance, goals: Mapping[Goal, float]) -> Floats:
    """A goal's terms must share one unit, even where a capacity is less than the goal's most."""
    unit = instance.room.max(axis=1)
    for goal, most in goals.items():
        unit = np.where(instance.terms[goal] > 0, most, unit)
    return np.where((unit > 0) & (unit < np.inf), unit, 1.0)


def multiples(pieces: Floats, size: Floats | float) -> Floats:
    """Returns how often the size goes into each piece, which may fall short of that by rounding."""
    return np.floor(pieces / size * (1 + ROUNDING / 10))
