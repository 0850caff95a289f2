"""Solves a priced problem, and diagnoses it if it has no plan."""

import dataclasses
from collections.abc import Sequence

from ilp_planner.analysis.diagnosis import diagnosed
from ilp_planner.analysis.repricing import doubts_of, priced_by
from ilp_planner.files.profiles import ProfileLike, as_profile
from ilp_planner.problem.budgets import Budget, with_budgets
from ilp_planner.problem.data import Problem, chosen_kernels
from ilp_planner.problem.errors import NoPlanError, warn
from ilp_planner.problem.goals import STEP_TIME, goal_named
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import Objective, SolverOptions
from ilp_planner.problem.validation import typed
from ilp_planner.solver.progress import ProgressCallback
from ilp_planner.solver.search import check, insist_on_plan
from ilp_planner.solver.starting import start_search


def for_steps(objective: Objective) -> Objective:
    """Returns the objective with `step_time` in place of a first goal that only estimates it."""
    if STEP_TIME.name in objective.goals or not goal_named(objective.minimize).is_time:
        return objective
    return dataclasses.replace(objective, minimize=STEP_TIME.name)


def solve(
    problem: Problem,
    *,
    objective: Objective | None = None,
    budgets: Sequence[Budget] | None = None,
    timeout_seconds: float | None = None,
    solver: SolverOptions | None = None,
    on_progress: ProgressCallback | None = None,
    profile: ProfileLike | None = None,
) -> PlanResult:
    """Returns the best plan that the work finds, with a proved bound.

    `objective` and `budgets` replace the problem's own. With `profile`, steps are priced by that
    one, and without an `objective` the problem's first goal becomes `step_time` if it is a time.

    Raises:
        NoPlanError: It is proved that there is no plan. Its `diagnosis` says why.
        OutOfTimeError: No plan was found in time.
    """
    typed("problem", problem, Problem)
    typed("objective", objective, Objective)
    typed("solver", solver, SolverOptions)
    profile = as_profile(profile)
    problem = priced_by(problem, profile) if profile else problem
    if objective is None and profile is not None:
        objective = for_steps(problem.objective)
    if objective is not None:
        problem = dataclasses.replace(problem, objective=objective)
    if budgets is not None:
        problem = with_budgets(problem, budgets)
    size = len(problem.tables), len(problem.ranks)
    search = start_search(*size, solver or SolverOptions(), timeout_seconds, on_progress)
    try:
        result = check(insist_on_plan(problem, search), search)
    except NoPlanError as error:
        raise diagnosed(error, problem) from None
    warn(*doubts_of(profile, problem, chosen_kernels(problem, result.placements)))
    return result
