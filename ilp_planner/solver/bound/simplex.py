"""A linear program that is solved again and again, of which GLOP holds only some variables."""

import numpy as np
from ortools.linear_solver import linear_solver_pb2, pywraplp

from ilp_planner.problem.arrays import Floats, Ints, Mask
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
_SCALE = 1e3
"""Costs are multiplied by this, so that GLOP does not take a small one for rounding."""


class Simplex:
    """The first variables are in `groups`, and those of one group add up to its size.

    Attributes:
        held: Marks the variables that GLOP has. All others are 0.
        rows: The weights of each limited sum, and its constraint.
    """

    def __init__(self, cost: Floats, high: Floats, groups: Ints, sizes: Ints, held: Mask) -> None:
        self._cost, self._groups, self._low, self._high = cost, groups, np.zeros(len(high)), high
        self._solver = solver = pywraplp.Solver.CreateSolver("GLOP")
        pivots = _MOST_PIVOTS + _MOST_PIVOTS_PER_GROUP * len(sizes)
        solver.SetSolverSpecificParametersAsString(
            f"{_SETTINGS} max_number_of_iterations: {pivots}"
        )
        self._one_each = [solver.Constraint(size, size) for size in sizes.tolist()]
        self.held = np.zeros(len(high), dtype=bool)
        self.rows: list[tuple[Floats, pywraplp.Constraint]] = []
        self._variables: dict[int, pywraplp.Variable] = {}
        self._entries = self._entries_counted = 0
        self.hold(np.flatnonzero(held))
        self._excess = solver.NumVar(0, solver.infinity(), "")
        solver.Objective().SetCoefficient(self._excess, _EXCESS_COST * _SCALE)

    def hold(self, indices: Ints) -> None:
        """Gives GLOP these variables, which it did not have."""
        solver, objective = self._solver, self._solver.Objective()
        for index in indices.tolist():
            variable = solver.NumVar(self._low[index], self._high[index], "")
            objective.SetCoefficient(variable, self._cost[index] * _SCALE)
            self._variables[index] = variable
            if index < len(self._groups):
                self._one_each[self._groups[index]].SetCoefficient(variable, 1)
                self._entries += 1
        self.held[indices] = True
        for weights, row in self.rows:
            self._set(row, weights, indices)

    def add_row(self, weights: Floats, most: float) -> pywraplp.Constraint:
        row = self._solver.Constraint(-np.inf, float(most))
        self._set(row, weights, np.flatnonzero(self.held))
        row.SetCoefficient(self._excess, -1)
        self.rows.append((weights, row))
        return row

    def _set(self, row: pywraplp.Constraint, weights: Floats, indices: Ints) -> None:
        used = indices[weights[indices] != 0]
        for index, weight in zip(used.tolist(), weights[used].tolist(), strict=True):
            row.SetCoefficient(self._variables[index], weight)
        self._entries += len(used)

    def set_ranges(self, low: Floats, high: Floats) -> None:
        changed = (low != self._low) | (high != self._high)
        for index in np.flatnonzero(changed & self.held).tolist():
            self._variables[index].SetBounds(low[index], high[index])
        self._low, self._high = low, high

    def solve(self, stop: StoppingRule) -> tuple[Floats, Floats] | None:
        """Returns the values, and the duals of the groups and then the rows. It may fail."""
        solver, rates = self._solver, stop.rates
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
        values = np.zeros(len(self.held))
        values[list(self._variables)] = np.delete(response.variable_value, self._excess.index())
        return values, np.array(response.dual_value) / _SCALE
