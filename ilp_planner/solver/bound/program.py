"""The linear program that each node of the tree solves. It places no piece.

A load's height is the most that pieces add on one rank, above the base that every rank bears.

    minimise   the sum of M[t] over the terms t of the goal
    sum of y[o] over the options of g = n[g]
    base[d] + H[d] <= M[t] for a load d of the term t, and <= the largest room[d]
    load of all pieces <= ranks * H[d], and load of all options <= total room[d]
    sum of M[t] over the terms of a limited goal <= its limit

The base has the charges z. A node narrows the ranges of y, z and H, and may add `Count`s.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import linear_solver_pb2, pywraplp

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.problem.goals import Goal
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.parameters import WorkRates
from ilp_planner.solver.stopping import StoppingRule

Count = tuple[int, float]
"""A load, and a size in whole multiples of which its pieces are counted."""

_SETTINGS = (
    "use_preprocessing: false use_scaling: false allow_simplex_algorithm_change: true "
    "initial_basis: NONE change_status_to_imprecise: false"
)
"""With these, the first solve is primal, and each later one is dual, from the basis of the last."""
_MOST_PIVOTS, _MOST_PIVOTS_PER_GROUP = 1000, 6
"""With sizes from bytes to GiB, a solve can cycle. Others take about two pivots for each group."""
_EXCESS_COST = 100.0
"""Every row may be exceeded at this cost, so that a node with no plan has duals that prove it."""
_NO_LIMIT = 1e3
"""No plan comes near this, since a load is at most 1."""
_NUDGE = 1e-6
"""Each load costs this much more, or else most choices would be ties that slow the solves."""
_SCALE = 1e3
"""Costs are multiplied by this, so that the LP solver does not take a nudge for rounding."""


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


def root_work(instance: Instance, usable: Mask, rates: WorkRates) -> float:
    """Estimates the work of the first solve, which grows with the square of the tables."""
    each = rates.node_new_entry + rates.node_iteration_entry * len(instance.groups)
    return each * int(usable.sum()) * len(instance.loads)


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
        self.whole = self._box = Box(np.zeros(len(high)), high, {})
        self._cost = np.zeros(len(high))
        self._solver = solver = pywraplp.Solver.CreateSolver("GLOP")
        pivots = _MOST_PIVOTS + _MOST_PIVOTS_PER_GROUP * len(instance.groups)
        solver.SetSolverSpecificParametersAsString(
            f"{_SETTINGS} max_number_of_iterations: {pivots}"
        )
        self._variables = [solver.NumVar(0, most, "") for most in high.tolist()]
        self._excess = solver.NumVar(0, solver.infinity(), "")
        solver.Objective().SetCoefficient(self._excess, _EXCESS_COST * _SCALE)
        loads_taken = (self.mean + self.base[self.takes]).sum(axis=1) * _NUDGE * _SCALE
        for variable, cost in zip(self._variables, loads_taken.tolist(), strict=False):
            solver.Objective().SetCoefficient(variable, cost)
        one_each = [solver.Constraint(size, size) for size in instance.group_sizes.tolist()]
        for variable, group in zip(self._variables, self._groups.tolist(), strict=False):
            one_each[group].SetCoefficient(variable, 1)
        self._rows: list[tuple[Floats, pywraplp.Constraint]] = []
        self._counts: dict[Count, int] = {}
        self._entries, self._entries_counted = len(options), 0
        self._add_loads(fill)
        first = self.heights.stop
        for (goal, most), count in zip(goals.items(), terms, strict=True):
            self._add_goal(goal, most, slice(first, first + count))
            first += count

    def _add_goal(self, goal: Goal, most: float, peaks: slice) -> None:
        chosen, heights = slice(self.pays.stop), self.heights.start
        for d, term in zip(*self.instance.term_numbers[goal], strict=True):
            self.add_row(0, (chosen, self.base[:, d]), (heights + d, 1), (peaks.start + term, -1))
        if goal is self.instance.goal:
            self._cost[peaks] = 1
            for variable in self._variables[peaks]:
                self._solver.Objective().SetCoefficient(variable, _SCALE)
        else:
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

    def add_row(self, most: float, *parts: tuple[slice | int, Floats | float]) -> None:
        """Limits a weighted sum in every box. Each part has some variables and their weights."""
        weights, row = np.zeros(len(self._cost)), self._solver.Constraint(-np.inf, float(most))
        for where, values in parts:
            weights[where] += values
        used = np.flatnonzero(weights)
        for index, weight in zip(used.tolist(), weights[used].tolist(), strict=True):
            row.SetCoefficient(self._variables[index], weight)
        row.SetCoefficient(self._excess, -1)
        self._rows.append((weights, row))
        self._entries += len(used)

    def _row_of(self, count: Count) -> pywraplp.Constraint:
        if count not in self._counts:
            (d, size), self._counts[count] = count, len(self._rows)
            found = multiples(self.run_sizes[:, d], size) * self.run_counts
            by_option = np.bincount(self.run_owners, found, len(self.options))
            self.add_row(_NO_LIMIT, (self.takes, by_option * size / self.instance.world))
        return self._rows[self._counts[count]][1]

    def is_empty(self, box: Box) -> bool:
        """Whether its ranges alone rule out every plan."""
        sizes = self.instance.group_sizes
        least, most = (
            np.bincount(self._groups, x[self.takes], len(sizes)) for x in (box.low, box.high)
        )
        return bool((box.low > box.high).any() or (least > sizes).any() or (most < sizes).any())

    def solve(self, box: Box, stop: StoppingRule) -> Point | None:
        """Returns None if the LP solver fails, which proves nothing."""
        old, self._box, solver, rates = self._box, box, self._solver, stop.rates
        for index in np.flatnonzero((box.low != old.low) | (box.high != old.high)).tolist():
            self._variables[index].SetBounds(box.low[index], box.high[index])
        for count in old.most:
            self._row_of(count).SetUb(_NO_LIMIT)
        for count, most in box.most.items():
            self._row_of(count).SetUb(most * count[1])
        if (seconds := stop.deadline.seconds_left) < np.inf:
            solver.SetTimeLimit(int(np.clip(seconds * 1000 + 1, 1, 2**40)))
        status, iterations = solver.Solve(), solver.iterations()
        each = rates.node_entry + rates.node_iteration_entry * iterations
        stop.count(rates.node + rates.node_iteration * iterations + each * self._entries)
        stop.count(rates.node_new_entry * (self._entries - self._entries_counted))
        self._entries_counted = self._entries
        if status != solver.OPTIMAL:
            stop.deadline.note_a_cut()
            return None
        solver.FillSolutionResponseProto(response := linear_solver_pb2.MPSolutionResponse())
        bound, prices = self._bound(box, np.array(response.dual_value) / _SCALE)
        return Point(bound, np.array(response.variable_value)[:-1], prices)

    def _bound(self, box: Box, duals: Floats) -> tuple[float, Floats]:
        """Any duals give a bound, so a wrong answer from the LP solver would only weaken it."""
        sizes = self.instance.group_sizes
        by_group, by_row = duals[: len(sizes)], np.maximum(-duals[len(sizes) :], 0)
        prices, credits = self._cost.copy(), list(-by_group * sizes)
        prices[self.takes] -= by_group[self._groups]
        for index in np.flatnonzero(by_row).tolist():
            weights, row = self._rows[index]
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
