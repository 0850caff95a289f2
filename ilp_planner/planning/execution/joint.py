"""Solves for the tables and the dense model's recomputation together."""

import dataclasses
from dataclasses import dataclass

from ilp_planner.analysis.what_if import what_if
from ilp_planner.memory.recomputing import DenseOption
from ilp_planner.planning.pricing import reprice
from ilp_planner.planning.request import Request
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Option, Placement, Plan, Problem, Run, Table
from ilp_planner.problem.goals import MAX_RANK, Goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.problem.settings import SolverOptions, goals_of
from ilp_planner.problem.step import StepPrice
from ilp_planner.solver.stopping import StoppingRule

_FORWARD_SHARE = 1 / 3
"""A backward pass has twice the arithmetic of a forward one."""


@dataclass(frozen=True)
class Step:
    """The best step found: the dense model's option, the tables' plan, and the time of both."""

    dense: DenseOption
    plan: Plan
    step_ms: float
    bound_ms: float
    samples_per_second: float


def time_goal(request: Request) -> Goal:
    return next((goal for goal in goals_of(request.objective) if goal.is_time), MAX_RANK)


def best_step(
    request: Request, choices: list[DenseOption], stop: StoppingRule, options: SolverOptions
) -> Step | None:
    """Returns the best step, if any is found. The request must not reserve for the dense model."""
    unsized = dataclasses.replace(choices[0].step, size=0)
    request = dataclasses.replace(request, reservation=request.reservation.beside(unsized))

    def joint() -> Problem:
        return _with_dense(reprice(request), choices, time_goal(request))

    result = what_if(joint, stop, options=options).result
    if result is None:
        return None
    problem, (*tables, last) = result.problem, result.placements
    # Within the gap, a plan may recompute more than it has to.
    plans = ((*tables, Placement(index, last.ranks)) for index in range(last.option + 1))
    plan = next(plan for plan in plans if not find_faults(problem, plan))
    step_ms = PlanLoads(problem, plan).value(time_goal(request))
    rate = request.batch_size * len(problem.ranks) / step_ms * 1000 if step_ms else 0.0
    return Step(choices[plan[-1].option], tuple(tables), step_ms, cost_and_bound(result)[1], rate)


def _with_dense(problem: Problem, choices: list[DenseOption], goal: Goal) -> Problem:
    """Adds the dense model as one more table, which has a shard on every rank.

    The user's limits are about the real tables alone, so they are left to the final plan.
    """

    def option(choice: DenseOption) -> Option:
        hbm, ddr = (0, choice.size) if problem.device == "cpu" else (choice.size, 0)
        times = {
            "fwd_compute_ms": choice.compute_ms * _FORWARD_SHARE,
            "bwd_compute_ms": choice.compute_ms * (1 - _FORWARD_SHARE),
        }
        # It is the same on every rank, so all of it can count as one phase of a step.
        step = StepPrice(fwd_lookup_ms=choice.total_ms) if problem.step_model else None
        run = Run(len(problem.ranks), 0, 0, hbm, ddr, bwd_comms_ms=choice.all_reduce_ms, **times)  # type: ignore[arg-type]
        run = dataclasses.replace(run, budget_loads=(0,) * len(problem.budgets), step=step)
        return Option("data_parallel", "dense", "every_rank", (run,))

    most = problem.rules.max_tables_per_rank
    return dataclasses.replace(
        problem,
        tables=(
            *problem.tables,
            Table("dense model", tuple(map(option, choices)), module="(dense)"),
        ),
        rules=dataclasses.replace(problem.rules, max_tables_per_rank=most and most + 1),
        objective=dataclasses.replace(problem.objective, minimize=goal.name, then=(), limits={}),
    )
