"""Solves the textbook program with CP-SAT alone, one goal after another.

CP-SAT takes whole numbers, so loads are rounded down to steps. That rules out no real plan, so its
bound holds. A solution that fits only by the rounding is cut off, and the search goes on.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from ortools.sat.python import cp_model

from ilp_planner.problem.data import Placement, Plan, Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError
from ilp_planner.problem.goals import LIMIT_SLACK, Goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import OPTIMAL_GAP, relative_gap
from ilp_planner.problem.settings import limits_of
from ilp_planner.solver.plain.model import Program, add_goal, binaries_of, unit_of
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule, side_by_side

MOST_BINARIES = 200_000
_WORKERS = 8
"""With fewer, CP-SAT leaves out some of its searches. One alone repeats exactly."""
_STEPS = 2**30
"""With coefficients above 2^32, CP-SAT's presolve has called a feasible model infeasible."""


@dataclass(frozen=True)
class PlainSolver:
    """`is_valid` is the checker's verdict on a plan."""

    problem: Problem
    search: Search
    gap: float
    is_valid: Callable[[Plan], bool]

    def solve(
        self, goals: Mapping[Goal, float], starts: Sequence[Plan], stop: StoppingRule
    ) -> tuple[Plan, float]:
        """Returns the plan and the first goal's bound. `goals` has each one's share of the work."""
        if (size := binaries_of(self.problem)) > MOST_BINARIES:
            raise InvalidInputError(
                f"The method cp_sat would need about {size:,} binaries here, and its limit is "
                f'{MOST_BINARIES:,}. Use the default method, "search": leave method (--method) out.'
            )
        limits, plans, bounds = limits_of(self.problem.objective), list(starts), []
        for goal, share in goals.items():
            plan, bound = self._minimise(goal, limits, plans, stop.step(stop.work * share))
            most = self._cost(plan, goal) * (1 + self.problem.objective.tolerance)
            limits[goal], plans = min(most, limits.get(goal, most)), [plan]
            bounds.append(bound)
        return plans[0], bounds[0]

    def _minimise(
        self, goal: Goal, limits: Mapping[Goal, float], plans: list[Plan], stop: StoppingRule
    ) -> tuple[Plan, float]:
        """A proof in coarse steps may leave a gap. It is then made again, in steps of that plan."""
        bound, cut_off, most = 0.0, list[Plan](), math.inf
        best = min(filter(self.is_valid, plans), key=lambda p: self._cost(p, goal), default=None)
        while not stop.is_met():
            before, most = most, self._cost(best, goal) if best else limits.get(goal, math.inf)
            plan, proved, is_finished = self._run(goal, {**limits, goal: most}, best, cut_off, stop)
            if plan and not self.is_valid(plan):
                cut_off.append(plan)
                continue
            if plan is None and is_finished and best is None:
                raise NoPlanError("No plan exists: CP-SAT has proved that the tables do not fit.")
            best = min(filter(None, (best, plan)), key=lambda p: self._cost(p, goal), default=None)
            bound, cost = max(bound, proved), self._cost(best, goal) if best else None
            self.search.log.report("searching", goal.name, cost, bound)
            is_close = cost is not None and relative_gap(cost, bound) <= max(self.gap, OPTIMAL_GAP)
            if is_close or not is_finished or cost == most or most == before < math.inf:
                break
        if best is None:
            raise stop.deadline.error("CP-SAT alone searched for a first plan")
        return best, bound

    def _cost(self, plan: Plan, goal: Goal) -> float:
        return PlanLoads(self.problem, plan).value(goal)

    def _run(
        self,
        goal: Goal,
        limits: Mapping[Goal, float],
        hint: Plan | None,
        cut_off: Sequence[Plan],
        stop: StoppingRule,
    ) -> tuple[Plan | None, float, bool]:
        """Returns CP-SAT's best solution, its bound, and whether it ended by a proof."""
        program, totals = Program(self.problem), {}
        for one, most in limits.items():
            most = min(most, _ceiling(program, one)) * (1 + LIMIT_SLACK / 2)
            totals[one] = add_goal(program, one, max(most, 1e-9))
        for plan in cut_off:
            chosen = _binaries_of(program, plan)
            program.model.add(sum(chosen.values()) <= len(chosen) - 1)
        model, variables = in_steps(program.model.export_to_proto())
        stop.count(binaries_of(self.problem) * stop.rates.plain_binary)
        model.minimize(variables[totals[goal].index])
        for index in _binaries_of(program, hint) if hint else ():
            model.add_hint(variables[index], 1)
        solver = self._solver(stop)
        with stop.deadline.interrupting(solver.stop_search):
            (status,) = side_by_side([lambda: solver.solve(model)], stop.deadline)
        stop.count(solver.response_proto.deterministic_time * stop.rates.sat_second_in_all)
        if not (is_finished := status in (cp_model.OPTIMAL, cp_model.INFEASIBLE)):
            stop.deadline.note_a_cut()
        if status not in (cp_model.OPTIMAL, cp_model.FEASIBLE):
            return None, 0.0, is_finished
        step = totals[goal].upper_bound * unit_of(goal) / _STEPS
        plan = _plan_of(program, list(solver.response_proto.solution))
        return plan, solver.best_objective_bound * step * (1 - LIMIT_SLACK), is_finished

    def _solver(self, stop: StoppingRule) -> cp_model.CpSolver:
        solver, options = cp_model.CpSolver(), self.search.options
        for name, value in {
            "num_workers": 1 if options.reproducible else _WORKERS,
            "max_number_of_conflicts": int(stop.work_left / (2 * stop.rates.sat_step)),
            "linearization_level": 2,  # A lone worker otherwise leaves most rows out of its LP.
            "random_seed": options.seed,
            "relative_gap_limit": self.gap,
            "max_deterministic_time": stop.work_left / stop.rates.sat_second_in_all,
            "max_time_in_seconds": max(stop.deadline.seconds_left, 0.0),
            "catch_sigint_signal": False,
            "presolve_inclusion_work_limit": 0,  # This avoids a false optimum: or-tools issue 5293.
        }.items():
            setattr(solver.parameters, name, value)
        return solver


def in_steps(program: Any) -> tuple[cp_model.CpModel, list[cp_model.IntVar]]:
    """Returns the program in whole numbers. A real variable gets `_STEPS` up to its upper bound."""
    model = cp_model.CpModel()
    is_real = np.array([not one.is_integer for one in program.variable])
    steps = np.array(
        [1 if one.is_integer else one.upper_bound / _STEPS for one in program.variable]
    )
    variables = [model.new_int_var(0, _STEPS if real else 1, "") for real in is_real]
    for row in program.constraint:
        indices, low, high = list(row.var_index), row.lower_bound, row.upper_bound
        weights = np.array(row.coefficient) * steps[indices]
        if (reals := is_real[indices]).any():  # They are one goal's, and so have one step.
            weights = np.where(reals, np.sign(weights), weights / steps[indices][reals][0])
        elif (weights % 1).any() or (high > _STEPS and high < math.inf):
            weights, high = weights * (_STEPS / high), _STEPS
        whole = np.floor(np.minimum(weights, _STEPS + 1)).astype(int).tolist()
        load = cp_model.LinearExpr.weighted_sum([variables[index] for index in indices], whole)
        model.add_linear_constraint(load, int(max(low, -(2**60))), int(min(high, 2**60)))
    return model, variables


def _ceiling(program: Program, goal: Goal) -> float:
    """Returns a cost that no plan is above: every table's dearest option, all on one rank."""
    runs, tables = program.runs, program.problem.tables
    loads = sum((t.per_shard + t.everywhere for t in goal.terms(runs)), np.zeros(len(runs.counts)))
    dearest = np.zeros(len(tables))
    by_option = np.diff(np.cumsum([0, *(loads * runs.counts)])[np.cumsum([0, *runs.lengths])])
    np.maximum.at(dearest, np.array([t for t, _ in program.options], int), by_option)
    return float(dearest.sum()) + goal.counts_moves * sum(table.move_bytes for table in tables)


def _binaries_of(program: Program, plan: Plan) -> dict[int, Any]:
    """Returns the y and the x that are 1 in the plan, by their index."""
    found = []
    for t, at in enumerate(plan):
        shards = zip(program.x[t, at.option], at.ranks, strict=True)
        found += [program.y[t, at.option], *(shard[rank] for shard, rank in shards)]
    return {one.index: one for one in found}


def _plan_of(program: Program, values: Sequence[int]) -> Plan:
    return tuple(
        Placement(o, tuple(r for xs in program.x[t, o] for r, x in xs.items() if values[x.index]))
        for (t, o), y in program.y.items()
        if values[y.index]
    )
