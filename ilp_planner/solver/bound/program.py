"""The linear program that each node of the tree solves. It places no piece.

A load's height is the most that pieces add on one rank, above the base that every rank bears.

    minimise   the sum of M[t] over the terms t of the goal
    sum of y[o] over the options of g = n[g]
    base[d] + H[d] <= M[t] for a load d of the term t, and <= the largest room[d]
    load of all pieces <= ranks * H[d], and load of all options <= total room[d]
    sum of M[t] over the terms of a limited goal <= its limit

The base has the charges z. A node narrows the ranges of y, z and H, and may add `Count`s.
Of very many options, the LP solver gets only those that its duals call for. The bound covers all.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import pywraplp

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.problem.goals import Goal
from ilp_planner.solver.bound.simplex import Simplex
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.parameters import TreeParameters, WorkRates
from ilp_planner.solver.stopping import StoppingRule

Count = tuple[int, float]
"""A load, and a size in whole multiples of which its pieces are counted."""

_NO_LIMIT = 1e3
"""No plan comes near this, since a load is at most 1."""
_NUDGE = 1e-6
"""Each load costs this much more, or else most choices would be ties that slow the solves."""


@dataclass(frozen=True)
class Box:
    """The plans whose variables lie in these ranges, with at most so many multiples on a rank."""

    low: Floats
    high: Floats
    most: Mapping[Count, float]


@dataclass(frozen=True)
class Point:
    """A solution. No plan in its box costs less than `bound`, as a share of the ceiling.

    Attributes:
        prices: What one more of each variable adds to the bound.
    """

    bound: float
    values: Floats
    prices: Floats


def root_work(instance: Instance, usable: Mask, rates: WorkRates, tuning: TreeParameters) -> float:
    """Estimates the work of the first solve, which grows with the square of the tables."""
    options, groups = int(usable.sum()), len(instance.groups)
    if options > tuning.most_held_options:
        options = min(options, tuning.held_per_group * groups)
    each = rates.node_new_entry + rates.node_iteration_entry * groups
    return each * options * len(instance.loads)


class Program:
    """Each load is measured as a share of its capacity, its limit or the ceiling.

    Attributes:
        options: The instance's number of each y.
        takes, pays, heights: Where y, z and H lie among the variables.
        base, mean, largest: [variable, d] What one of each y and z puts on every rank, the mean
            over ranks of its pieces, and its largest piece.
        run_owners, run_sizes, run_counts: For each run, its y, the loads [d] of one of its shards,
            and their number.
        stacked: The loads that have a height.
        whole: The box of all plans that cost no more than the ceiling.
    """

    def __init__(
        self, instance: Instance, usable: Mask, ceiling: float, fill: float, tuning: TreeParameters
    ) -> None:
        """It fills the cluster's total capacities to at most `fill`."""
        self._tuning = tuning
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
        self.whole = self._box = Box(np.zeros(len(high)), high, {})
        self._cost, self._nudges = np.zeros((2, len(high)))
        firsts = self.heights.stop + np.cumsum([0, *terms])
        peaks = dict(zip(goals, map(slice, firsts, firsts[1:]), strict=True))
        self._cost[peaks[instance.goal]] = 1
        self._nudges[self.takes] = (self.mean + self.base[self.takes]).sum(axis=1) * _NUDGE
        held = np.ones(len(high), dtype=bool)
        if len(options) > tuning.most_held_options:
            held[self.takes] = False
            held[self._least_of_groups(self._nudges[self.takes])] = True
        sizes = instance.group_sizes
        self._lp = Simplex(self._cost + self._nudges, high, self._groups, sizes, held)
        self._counts: dict[Count, pywraplp.Constraint] = {}
        self._add_loads(fill)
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

    def add_row(
        self, most: float, *parts: tuple[slice | int, Floats | float]
    ) -> pywraplp.Constraint:
        """Limits a weighted sum in every box. Each part has some variables and their weights."""
        weights = np.zeros(len(self._cost))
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

    def is_empty(self, box: Box) -> bool:
        """Whether its ranges alone rule out every plan."""
        sizes = self.instance.group_sizes
        least, most = (
            np.bincount(self._groups, x[self.takes], len(sizes)) for x in (box.low, box.high)
        )
        return bool((box.low > box.high).any() or (least > sizes).any() or (most < sizes).any())

    def solve(self, box: Box, stop: StoppingRule) -> Point | None:
        """Returns None if the LP solver fails, which proves nothing. Only a deadline cuts it."""
        old, self._box, lp = self._box, box, self._lp
        lp.set_ranges(box.low, box.high)
        for count in old.most:
            self._row_of(count).SetUb(_NO_LIMIT)
        for count, most in box.most.items():
            self._row_of(count).SetUb(most * count[1])
        self._hold_enough(box)
        point = None
        while solved := lp.solve(stop):
            values, duals = solved
            wanted, lacking = self._wanted(box, duals, stop)
            bound, prices = self._bound(box, duals)
            if point and point.bound > bound:  # Solutions only get better, but bounds need not.
                bound, prices = point.bound, point.prices
            point = Point(bound, values, prices)
            if lacking <= self._tuning.most_lacking or stop.deadline.has_passed():
                break
            lp.hold(wanted)
        return point

    def _least_of_groups(self, values: Floats) -> Ints:
        """Returns the first y of each group's least value, if that is finite."""
        least = np.full(len(self.instance.groups), np.inf)
        np.minimum.at(least, self._groups, values)
        found = np.flatnonzero((values == least[self._groups]) & (values < np.inf))
        return found[np.unique(self._groups[found], return_index=True)[1]]

    def _hold_enough(self, box: Box) -> None:
        """The options that are held must give each table a choice within the box."""
        held, high, sizes = (
            self._lp.held[self.takes],
            box.high[self.takes],
            self.instance.group_sizes,
        )
        while not held.all():
            is_short = np.bincount(self._groups, high * held, len(sizes)) < sizes
            is_open = is_short[self._groups] & ~held & (high > 0)
            if not is_open.any():
                return
            self._lp.hold(
                self._least_of_groups(np.where(is_open, self._nudges[self.takes], np.inf))
            )

    def _wanted(self, box: Box, duals: Floats, stop: StoppingRule) -> tuple[Ints, float]:
        """Returns the best option of each group that is not held, and what they could all save.

        It lowers the groups' duals by that, so that the options left out cost the bound no more.
        """
        is_open = ~self._lp.held[self.takes] & (box.high[self.takes] > 0)
        if not is_open.any():
            return np.flatnonzero(is_open), 0.0
        stop.count_array_calls(
            40 + 4 * len(np.flatnonzero(duals[len(self.instance.groups) :])), len(is_open)
        )
        prices = (self._bound(box, duals)[1] + self._nudges)[self.takes]
        wanted = self._least_of_groups(np.where(is_open & (prices < 0), prices, np.inf))
        groups = self._groups[wanted]
        duals[groups] += prices[wanted]
        return wanted, -float(prices[wanted] @ self.instance.group_sizes[groups])

    def _bound(self, box: Box, duals: Floats) -> tuple[float, Floats]:
        """Any duals give a bound, so a wrong answer from the LP solver would only weaken it."""
        sizes = self.instance.group_sizes
        by_group, by_row = duals[: len(sizes)], np.maximum(-duals[len(sizes) :], 0)
        prices, credits = self._cost.copy(), list(-by_group * sizes)
        prices[self.takes] -= by_group[self._groups]
        for index in np.flatnonzero(by_row).tolist():
            weights, row = self._lp.rows[index]
            prices += weights * by_row[index]
            credits.append(row.ub() * by_row[index])
        least = prices * np.where(prices > 0, box.low, box.high)
        doubt = ROUNDING * (np.abs(least).sum() + np.abs(credits).sum())
        return float(least.sum() - np.sum(credits) - doubt), prices


def _units(instance: Instance, goals: Mapping[Goal, float]) -> Floats:
    """A goal's terms must share one unit, even where a capacity is less than the goal's most."""
    unit = instance.room.max(axis=1)
    for goal, most in goals.items():
        unit = np.where(instance.terms[goal] > 0, most, unit)
    return np.where((unit > 0) & (unit < np.inf), unit, 1.0)


def multiples(pieces: Floats, size: Floats | float) -> Floats:
    """Returns how often the size goes into each piece, which may fall short of that by rounding."""
    return np.floor(pieces / size * (1 + ROUNDING / 10))
