"""The linear relaxation, in which options are taken in fractions and no piece is placed.

It gives a first bound and a first plan, and it rules out options that no good plan can have.
"""

from dataclasses import dataclass

import numpy as np
from ortools.linear_solver import pywraplp

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.stopping import StoppingRule

_LEAST_ROOM_SLACK = 1.001
"""However little of a capacity may be filled, the smallest options still fit with this to spare."""


@dataclass(frozen=True)
class Relaxation:
    """A weight for each load, and what follows from those weights.

    Whatever the weights are, a plan costs at least `bound` plus the `reduced_costs` of each table's
    option. So a wrong answer from the LP solver would weaken the bound, and never falsify it.

    Attributes:
        weights: What one unit of each load costs, in the goal's unit. These are the dual values.
        reduced_costs: How much more each option costs at those weights than its group's best.
        counts: How many tables take each option in the relaxation.
    """

    weights: Floats
    reduced_costs: Floats
    bound: float
    counts: Floats

    def usable_up_to(self, instance: Instance, cutoff: float) -> Mask:
        """Marks the options that can be part of a plan that costs at most `cutoff`."""
        return np.maximum(self.bound + self.reduced_costs, instance.least_cost) <= cutoff * (
            1 + ROUNDING
        )


def relax(
    instance: Instance, stop: StoppingRule, usable: Mask | None = None, fill: float = 1.0
) -> Relaxation | None:
    """Solves it with only the `usable` options, filling each capacity to at most `fill`.

    Returns None if it has no solution.
    """
    options = np.arange(len(instance.options)) if usable is None else np.flatnonzero(usable)
    mean = instance.total / instance.world
    room = instance.total_room / instance.world
    least = instance.least_by_group(mean)
    goal, rivals = instance.terms[instance.goal].copy(), instance.rivals[instance.goal]
    goal[rivals] = 0
    cost = (mean * goal).sum(axis=1)
    cheapest = float((instance.least_by_group(cost) * instance.group_sizes).sum())
    unit = cheapest or float(cost.max()) or 1.0
    rows = [(np.eye(len(room))[d], room[d]) for d in np.flatnonzero(np.isfinite(room))]
    capacities = len(rows)
    rows += [(instance.linear_terms(limited), limit) for limited, limit in instance.limits.items()]

    solver = pywraplp.Solver.CreateSolver("GLOP")
    counts = [solver.NumVar(0, solver.infinity(), "") for _ in options]
    takes = [solver.Constraint(float(size), float(size)) for size in instance.group_sizes]
    objective, groups = solver.Objective(), instance.option_groups[options]
    for count, group, value in zip(counts, groups, cost[options] / unit, strict=True):
        takes[group].SetCoefficient(count, 1)
        objective.SetCoefficient(count, value)
    constraints = []
    for number, (terms, limit) in enumerate(rows):
        used, most = (mean[options] * terms).sum(axis=1), limit
        if number < capacities:
            needed = float(((least * terms).sum(axis=1) * instance.group_sizes).sum())
            most = max(limit * fill, min(limit, needed * _LEAST_ROOM_SLACK))
        constraints.append(solver.Constraint(-solver.infinity(), most / (limit or 1.0)))
        for index in np.flatnonzero(used).tolist():
            constraints[-1].SetCoefficient(counts[index], used[index] / (limit or 1.0))
    below_largest = [solver.Constraint(-solver.infinity(), 0) for _ in rivals]
    if below_largest:
        objective.SetCoefficient(largest := solver.NumVar(0, solver.infinity(), ""), 1)
    for d, constraint in zip(rivals, below_largest, strict=True):
        constraint.SetCoefficient(largest, -1)
        for index in np.flatnonzero(mean[options, d]).tolist():
            constraint.SetCoefficient(counts[index], mean[options[index], d] / unit)
    solver.SetSolverSpecificParametersAsString("use_dual_simplex: true")
    status, rates = solver.Solve(), stop.rates
    each = rates.lp_new_entry * (2 + len(rows)) + rates.array_element * solver.iterations()
    stop.count(rates.least_step + len(options) * each)
    if status != solver.OPTIMAL:
        return None

    weights, credit = goal.copy(), 0.0
    shares = np.array([max(0.0, -constraint.dual_value()) for constraint in below_largest])
    weights[rivals] = shares / max(1.0, shares.sum())  # No mix of them is above the largest.
    for constraint, (terms, limit) in zip(constraints, rows, strict=True):
        dual = max(0.0, -constraint.dual_value()) * unit / (limit or 1.0)
        weights, credit = weights + dual * terms, credit + dual * limit
    taken = np.zeros(len(instance.options))
    taken[options] = [count.solution_value() for count in counts]
    return _from_weights(instance, weights, credit, taken, usable)


def without_capacities(instance: Instance) -> Relaxation:
    """Returns the relaxation that weighs the goal alone, which always has a solution."""
    no_counts = np.zeros(len(instance.options))
    return _from_weights(instance, instance.linear_terms(instance.goal), 0.0, no_counts)


def _from_weights(
    instance: Instance, weights: Floats, credit: float, counts: Floats, usable: Mask | None = None
) -> Relaxation:
    """`credit` is what all capacities and limits are worth at these weights."""
    cost = (instance.total * weights).sum(axis=1) / instance.world
    cost = cost if usable is None else np.where(usable, cost, np.inf)
    cheapest = instance.least_by_group(cost)
    total = float((cheapest * instance.group_sizes).sum())
    bound = total - credit - ROUNDING / 10 * (total + credit)
    return Relaxation(weights, cost - cheapest[instance.option_groups], bound, counts)
