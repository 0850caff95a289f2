"""`explain`, for a plan of any planner: from a file, a log, a checkpoint or a rating."""

import math
import os
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

from ilp_planner.analysis.advice import Trial
from ilp_planner.analysis.explanation import Explanation, explain_rating, explain_table
from ilp_planner.analysis.repricing import repriced_result
from ilp_planner.analysis.what_if import Notify
from ilp_planner.commands.running import rate_job, refuse_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Setup
from ilp_planner.commands.workload import load_workload, reporting_any_failure
from ilp_planner.describe.answer import NOTABLE_GAIN
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.files.running import read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.data import Problem
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import InvalidInputError, PlanningError
from ilp_planner.problem.rating import Rating, rate_result, result_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.starting import start_search
from ilp_planner.spec.earlier import tables_of, with_saved_settings
from ilp_planner.spec.job import JobSpec

_NOT_PRICED_AGAIN = "Other dtypes, dedup, cache sizes, column widths, constraints and 2D groups"


def explain_plan(
    result: PlanResult | Rating | PathLike,
    table: str | None = None,
    *,
    setup: Setup | None = None,
    timeout_seconds: float | None = None,
    work: float | None = None,
    on_trial: Notify = lambda _: None,
) -> Explanation:
    """Says which changes would gain the most, and what limits a plan. Each is solved again.

    Given a table's name, it forces each of that table's other options instead.

    Args:
        result: A result, any planner's rating, a plan file, a job's log or a checkpoint.
        setup: What a log or a checkpoint lacks. A plan file takes only its `profile`.
        timeout_seconds: For all solves together.
        work: For each solve. By default it suits the problem's size.
    """
    setup, assumed = setup or Setup(), tuple[str, ...]()
    request: Any
    if job := read_running_job(result):
        rated = rate_job(job, setup, DEFAULT_GOALS)
        now, problem, assumed = rated.rating, rated.problem, rated.workload.assumed
        request = rated.workload.request
    else:
        now = _rating_of(result, setup)
        problem, request = result_of(now).problem, now.subject and now.subject.request
        problem = _searched(request) if request else problem
    size = len(problem.tables), len(problem.ranks)
    each = start_search(*size, SolverOptions(work=work), timeout_seconds).stop
    if table is not None:
        found, untried = explain_table(now, table, each, on_trial), list[str]()
    else:
        trials, untried = _trials(now, problem, request, setup.profile)
        found = explain_rating(now, problem, trials, each, on_trial)
    if each.deadline.has_passed():
        untried.append("The timeout cut some trials short.")
    return replace(
        found, untried=tuple(untried), assumed=assumed, conditions=assumption_rows(problem)
    )


def _rating_of(given: PlanResult | Rating | PathLike, setup: Setup) -> Rating:
    if isinstance(given, Rating):
        return given
    if not isinstance(given, PlanResult | str | os.PathLike):
        raise InvalidInputError(
            f"explain_plan takes a PlanResult, a rating or a path, not a {type(given).__name__}. "
            "For a ShardingPlan, give it planner.evaluate(plan, model, sharders)."
        )
    refuse_flags(setup, "This" if isinstance(given, PlanResult) else given, but=("profile",))
    result = given if isinstance(given, PlanResult) else load_plan(given)
    return rate_result("as planned", repriced_result(result, setup.profile))


def _searched(request: Any) -> Problem:
    from ilp_planner.planning.pricing import build_problem

    with reporting_any_failure():
        return build_problem(request)


def _trials(
    now: Rating, problem: Problem, request: Any, profile: str | None
) -> tuple[Mapping[str, Trial], list[str]]:
    """Returns the trials that price the model again, and why any cannot be made."""
    if reason := _why_not_priced_again(problem, request, profile):
        return {}, [f"{_NOT_PRICED_AGAIN} were not tried, since {reason}."]
    from ilp_planner.planning.trials import trials_of

    if (request := request or _stand_in(now, profile)) is None:
        reason = "the plan does not hold all that it was priced by"
        return {}, [
            f"{_NOT_PRICED_AGAIN} were not tried, since {reason}. Explain its rating "
            "from planner.evaluate."
        ]
    demands = [table.demand for table in problem.tables if table.demand]
    unknown = not problem.is_serving and any(
        not (one.bags or one.index_dedup or one.traffic.distinct_share) for one in demands
    )
    return trials_of(request, problem), [
        "Dedup was not tried, for want of --distinct-share."
    ] * unknown


def _why_not_priced_again(problem: Problem, request: Any, profile: str | None) -> str:
    if request:
        return "the planner has an enumerator of its own" * (request.enumerator is not None)
    if not all(table.demand for table in problem.tables):
        return "the plan does not say what its tables look up"
    if not find_spec("torchrec"):
        return "TorchRec is not installed"
    if problem.replicas or problem.budgets or problem.host_order:
        return "the plan has groups, budgets or towers"
    if problem.step_model and not with_saved_settings(JobSpec(profile=profile), problem).profile:
        return "the plan's --profile was not given"
    return ""


def _stand_in(now: Rating, profile: str | None) -> Any:
    """Returns a request for tables like the plan's, if that prices the plan as it was priced."""
    from ilp_planner.planning.pricing import catalog_of, problem_of
    from ilp_planner.planning.running import rate_running

    result = result_of(now)
    saved, shardings = result.problem, shardings_of(result)
    spec = with_saved_settings(JobSpec(profile=profile), saved)
    try:
        with reporting_any_failure():
            request = load_workload(tables_of(saved), spec).request
            request = replace(request, previous=shardings, objective=saved.objective)
            catalog = catalog_of(request)
            again = rate_running("", shardings, request, catalog, problem_of(request, catalog))
    except PlanningError:
        return None
    is_alike = again.valid == now.valid and math.isclose(
        again.cost or 0, now.cost or 0, rel_tol=NOTABLE_GAIN / 2
    )
    return request if is_alike else None
