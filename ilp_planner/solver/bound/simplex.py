"""A linear program that is solved again and again, with a bound that does not trust the solver.

Of very many variables, GLOP holds only those that its duals call for. The bound covers all.
"""

from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import linear_solver_pb2, pywraplp

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.solver.instance import ROUNDING
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_SETTINGS = (
    "use_preprocessing: false use_scaling: false allow_simplex_algorithm_change: true "
    "initial_basis: NONE change_status_to_imprecise: false"
)
"""With these, the first solve is primal, and each later one goes on from the basis of the last."""
_MOST_PIVOTS, _MOST_PIVOTS_PER_GROUP = 1000, 6
"""With sizes from bytes to GiB, a solve can cycle. Others take about two pivots for each group."""
_EXCESS_COST = 100.0
"""Every row may be exceeded at this cost, so that a node with no plan has duals that prove it."""
_MOST_LACKING = 1e-4
"""No more columns are generated once all the others could save only this share of the cost."""
_SCALE = 1e3
"""Costs are multiplied by this, so that GLOP does not take a small one for rounding."""


@dataclass(frozen=True)
class Point:
    """A solution. Nothing within the ranges costs less than `bound`.

    Attributes:
        reduced_costs: What one more of each variable adds to the bound.
    """

    bound: float
    values: Floats
    reduced_costs: Floats


class Simplex:
    """The first variables are in `groups`, and those of one group add up to its size."""

    def __init__(
        self,
        cost: Floats,
        nudges: Floats,
        high: Floats,
        groups: Ints,
        sizes: Ints,
    ) -> None:
        """GLOP adds the `nudges` to the cost, to break ties. The bound leaves them out."""
        self._cost, self._nudges, self._low, self._high = cost, nudges, np.zeros(len(high)), high
        self._groups, self._sizes, self._grouped = groups, sizes, slice(len(groups))
        self._solver = solver = pywraplp.Solver.CreateSolver("GLOP")
        pivots = _MOST_PIVOTS + _MOST_PIVOTS_PER_GROUP * len(sizes)
        solver.SetSolverSpecificParametersAsString(
            f"{_SETTINGS} max_number_of_iterations: {pivots}"
        )
        self._one_each = [solver.Constraint(size, size) for size in sizes.tolist()]
        self._held = np.zeros(len(high), dtype=bool)
        self._rows: list[tuple[Floats, pywraplp.Constraint]] = []
        self._variables: dict[int, pywraplp.Variable] = {}
        self._entries = self._entries_counted = 0
        held = np.ones(len(high), dtype=bool)
        if len(groups) > TUNING.most_columns:
            held[self._grouped] = False
            held[self._least_of_groups(nudges, ~held[self._grouped])] = True
        self._hold(np.flatnonzero(held))
        self._excess = solver.NumVar(0, solver.infinity(), "")
        solver.Objective().SetCoefficient(self._excess, _EXCESS_COST * _SCALE)

    def _hold(self, indices: Ints) -> None:
        """Gives GLOP these variables, which it did not have."""
        solver, objective = self._solver, self._solver.Objective()
        for index in indices.tolist():
            variable = solver.NumVar(self._low[index], self._high[index], "")
            objective.SetCoefficient(variable, (self._cost[index] + self._nudges[index]) * _SCALE)
            self._variables[index] = variable
            if index < len(self._groups):
                self._one_each[self._groups[index]].SetCoefficient(variable, 1)
                self._entries += 1
        self._held[indices] = True
        for weights, row in self._rows:
            self._set(row, weights, indices)

    def add_row(self, weights: Floats, most: float) -> pywraplp.Constraint:
        row = self._solver.Constraint(-np.inf, float(most))
        self._set(row, weights, np.flatnonzero(self._held))
        row.SetCoefficient(self._excess, -1)
        self._rows.append((weights, row))
        return row

    def _set(self, row: pywraplp.Constraint, weights: Floats, indices: Ints) -> None:
        used = indices[weights[indices] != 0]
        for index, weight in zip(used.tolist(), weights[used].tolist(), strict=True):
            row.SetCoefficient(self._variables[index], weight)
        self._entries += len(used)

    def set_ranges(self, low: Floats, high: Floats) -> None:
        changed = (low != self._low) | (high != self._high)
        for index in np.flatnonzero(changed & self._held).tolist():
            self._variables[index].SetBounds(low[index], high[index])
        self._low, self._high = low, high

    def solve(self, stop: StoppingRule) -> Point | None:
        """Returns None if GLOP fails, which proves nothing. Only a deadline cuts it."""
        self._hold_enough()
        point = None
        while solved := self._solve_held(stop):
            values, duals = solved
            reduced, credits = self._reduced_costs(duals)
            nudged, is_open = reduced + self._nudges, self._open()
            if is_open.any():
                stop.count_array_calls(40 + 2 * (len(credits) - len(self._sizes)), len(is_open))
            wanted = self._least_of_groups(nudged, is_open & (nudged[self._grouped] < 0))
            # Each group's dual falls by this, so that what is left out costs the bound no more.
            savings = np.bincount(self._groups[wanted], -nudged[wanted], len(self._sizes))
            reduced[self._grouped] += savings[self._groups]
            lacking = float(savings @ self._sizes)
            bound = self._bound(reduced, [*credits, lacking])
            if point and point.bound > bound:  # Solutions only get better, but bounds need not.
                bound, reduced = point.bound, point.reduced_costs
            point = Point(bound, values, reduced)
            if lacking <= _MOST_LACKING or stop.deadline.has_passed():
                break
            self._hold(wanted)
        return point

    def _open(self) -> Mask:
        """Marks the grouped variables that GLOP does not hold, though they may be above 0."""
        return ~self._held[self._grouped] & (self._high[self._grouped] > 0)

    def _least_of_groups(self, values: Floats, among: Mask) -> Ints:
        """Returns the first variable of least value in each group that has any `among` these."""
        found = np.flatnonzero(among)
        least, groups = np.full(len(self._sizes), np.inf), self._groups[found]
        np.minimum.at(least, groups, values[found])
        found = found[values[found] == least[groups]]
        return found[np.unique(self._groups[found], return_index=True)[1]]

    def _hold_enough(self) -> None:
        """Within their ranges, the variables that are held must add up to each group's size."""
        while (is_open := self._open()).any():
            most = np.bincount(
                self._groups, (self._high * self._held)[self._grouped], len(self._sizes)
            )
            is_needed = is_open & (most < self._sizes)[self._groups]
            if not is_needed.any():
                return
            self._hold(self._least_of_groups(self._nudges, is_needed))

    def _reduced_costs(self, duals: Floats) -> tuple[Floats, list[float]]:
        """Moves the rows into the cost. Each right-hand side leaves a credit."""
        by_group, by_row = duals[: len(self._sizes)], np.maximum(-duals[len(self._sizes) :], 0)
        reduced, credits = self._cost.copy(), list(-by_group * self._sizes)
        reduced[self._grouped] -= by_group[self._groups]
        for index in np.flatnonzero(by_row).tolist():
            weights, row = self._rows[index]
            reduced += weights * by_row[index]
            credits.append(row.ub() * by_row[index])
        return reduced, credits

    def _bound(self, reduced: Floats, credits: list[float]) -> float:
        """Any duals give a bound, so a wrong answer from GLOP would only weaken it."""
        least = reduced * np.where(reduced > 0, self._low, self._high)
        doubt = ROUNDING * (np.abs(least).sum() + np.abs(credits).sum())
        return float(least.sum() - np.sum(credits) - doubt)

    def _solve_held(self, stop: StoppingRule) -> tuple[Floats, Floats] | None:
        """Returns the values, and the duals of the groups and then the rows. It may fail."""
        solver, rates = self._solver, stop.rates
        if (seconds := stop.deadline.seconds_left) < np.inf:
            solver.SetTimeLimit(int(np.clip(seconds * 1000 + 1, 1, 2**40)))
        status, iterations = solver.Solve(), solver.iterations()
        each = rates.lp_entry + rates.lp_iteration_entry * iterations
        stop.count(rates.lp_solve + rates.lp_iteration * iterations + each * self._entries)
        stop.count(rates.lp_new_entry * (self._entries - self._entries_counted))
        self._entries_counted = self._entries
        if status != solver.OPTIMAL:
            stop.deadline.note_a_cut()
            return None
        solver.FillSolutionResponseProto(response := linear_solver_pb2.MPSolutionResponse())
        values = np.zeros(len(self._held))
        values[list(self._variables)] = np.delete(response.variable_value, self._excess.index())
        return values, np.array(response.dual_value) / _SCALE
