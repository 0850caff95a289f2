"""Builds the model for a scope, and solves it for a fixed amount of work."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from ilp_planner.problem.arrays import Floats
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.model import constraints, cuts, objective, rules
from ilp_planner.solver.model.scope import EXACT, ModelScope
from ilp_planner.solver.model.variables import Variables
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.parameters import RATES, TUNING
from ilp_planner.solver.stopping import StoppingRule

CONSTRAINTS = (
    constraints.take_one_option,
    constraints.place_pieces,
    constraints.pay_charges,
    constraints.sum_bases,
    constraints.fit_ranks,
    constraints.fit_cluster,
    rules.agree,
    rules.meet_needs,
    rules.keep_rules,
    objective.keep_limits,
    cuts.count_whole_pieces,
)
SEEDS = 2**30


@dataclass(frozen=True)
class ModelResult:
    """What CP-SAT found out.

    Attributes:
        bound: No solution in the scope costs less. It is `most_cost` if there is none at all.
        finished: The search ended by a proof, and was not stopped.
        solution: The best one found. Its unplaced options have no slots yet, and may not fit.
        cost, peaks: That solution's goal, and the largest value of each of its loads.
    """

    bound: float
    finished: bool
    solution: PartialPlan | None = None
    cost: float = np.inf
    peaks: Floats | None = None


def building_work(instance: Instance, variables: int) -> float:
    """Returns the work of building and loading a model, before any search."""
    terms = variables * (1 + len(instance.loads))
    return RATES.least_step + RATES.model_term * terms + RATES.lp_entry * instance.rows.size


def build(instance: Instance, scope: ModelScope) -> Variables:
    v = Variables(instance, scope)
    for add in CONSTRAINTS:
        add(v)
    objective.minimise_goal(v)
    return v


def solve_model(
    instance: Instance,
    scope: ModelScope,
    stop: StoppingRule,
    gap: float = 0.0,
    seed: int = 0,
    workers: int = 1,
) -> ModelResult:
    v, rates, deadline = build(instance, scope), stop.rates, stop.deadline
    building = building_work(instance, len(v.model.proto.variables))
    stop.count(building + rates.model_term * len(v.model.proto.constraints))
    work, seconds = max(stop.work_left, building), max(deadline.seconds_left, 0.0)
    settings: dict[str, Any] = {
        "num_workers": workers,
        "random_seed": seed % 2**31,
        "relative_gap_limit": gap,
        "max_deterministic_time": workers * work / rates.sat_second_in_all,
        # Trying a peak's values one at a time takes many conflicts, and little deterministic time.
        # Each comes with a branch at least.
        "max_number_of_conflicts": int(min(work / (2 * rates.sat_step), 2**62)),
        "max_time_in_seconds": seconds,
        "catch_sigint_signal": False,
        "presolve_inclusion_work_limit": 0,  # This avoids a false optimum: or-tools issue 5293.
        "cut_level": 0,  # CP-SAT's own cuts slow these models by more than they tighten them.
    }
    if v.pays:  # Presolve makes implications, which only this keeps in the LP.
        settings.update(linearization_level=2)
    if len(v.takes) > TUNING.many_options:
        settings.update(symmetry_level=0, cp_model_probing_level=0, max_presolve_iterations=1)
    if scope.resolution == EXACT:
        settings.update(cp_model_presolve=False, symmetry_level=0, cp_model_probing_level=0)
    solver = cp_model.CpSolver()
    for name, value in settings.items():
        setattr(solver.parameters, name, value)
    with deadline.interrupting(solver.stop_search):
        if deadline.has_passed():
            return ModelResult(0.0, finished=False)
        status = solver.solve(v.model)
    if status == cp_model.MODEL_INVALID:
        raise RuntimeError(f"The CP-SAT model is invalid: {v.model.validate()}")
    response = solver.response_proto
    stop.count(
        rates.sat_second * response.deterministic_time / workers
        + rates.sat_step * (response.num_conflicts + response.num_branches)
        + rates.lp_iteration * response.num_lp_iterations
    )
    if status == cp_model.INFEASIBLE:
        return ModelResult(scope.most_cost, finished=True)
    finished = status == cp_model.OPTIMAL
    if not finished:
        deadline.note_a_cut()
    unit = objective.goal_sum(v, instance.goal)[1]
    bound = min(scope.most_cost, max(0.0, solver.best_objective_bound * unit))
    if status == cp_model.UNKNOWN:
        return ModelResult(bound, finished)
    values = list(response.solution)
    peaks = np.array([values[peak.index] for peak in v.peaks]) * v.unit
    return ModelResult(bound, finished, v.read(values), instance.value(peaks), peaks)
