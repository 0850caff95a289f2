"""`compare`, which shows the stock planner beside ours, or two saved plans."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ilp_planner.analysis.repricing import repriced_result
from ilp_planner.commands.parsing import read_flags
from ilp_planner.commands.plan import plan_tables
from ilp_planner.commands.running import check_ranks, rate_job, refuse_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.describe.assumptions import assumption_rows, side_by_side
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.running import RunningJob, read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.diff import diff_plans, shardings_of
from ilp_planner.problem.errors import warn
from ilp_planner.problem.rating import Comparison, Rating, rate_result, result_of
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.solver.progress import ProgressCallback


def compare_planners(
    source: Source,
    setup: Setup,
    goals: Goals = DEFAULT_GOALS,
    *,
    on_progress: ProgressCallback | None = None,
) -> Comparison:
    """Runs TorchRec's default planner beside ours. Each gets the same timeout.

    For a log or a checkpoint, the plan that runs now takes the place of TorchRec's.
    """
    if job := read_running_job(source):
        check_ranks(job, setup.ranks)
        planned = plan_tables(source, setup, goals, on_progress=on_progress)
        result = planned.result
        assert planned.running
        bound, contenders = (
            cost_and_bound(result)[1],
            (planned.running, rate_result("ilp-planner", result)),
        )
        diff = diff_plans(result_of(planned.running), result) if planned.running.subject else None
        return Comparison(
            result.goal, bound, contenders, diff, assumption_rows(result.problem), planned.assumed
        )
    workload = load_workload(source, read_flags(setup, goals), on_progress)
    from ilp_planner.planning.stock import compare_with_stock

    with reporting_any_failure():
        comparison, findings = compare_with_stock(workload.request)
    warn(*findings)
    return comparison


def _rated(path: PathLike, result: PlanResult) -> Rating:
    """A plan that was priced again has no bound, and no search of it was cut short."""
    rating = rate_result(str(path), result)
    return (
        rating
        if rating.bound or result.history
        else replace(rating, bound=None, gap=None, stopped=False)
    )


def _compare_with_job(
    job: RunningJob,
    paths: Sequence[PathLike],
    jobs: Sequence[RunningJob | None],
    setup: Setup,
    profile: Any,
) -> Comparison:
    plans = {}
    for path, own in zip(paths, jobs, strict=True):
        if own:
            told = read_flags(setup, DEFAULT_GOALS, own).running or own
            ranks, plans[str(path)] = own.ranks, told.plan_that_ran()
        else:
            saved = load_plan(path)
            ranks, plans[str(path)] = len(saved.problem.ranks), shardings_of(saved)
        check_ranks(job, ranks)
    rated = rate_job(job, replace(setup, profile=profile or setup.profile), DEFAULT_GOALS, plans)
    old, new = rated.others[0], rated.others[-1]
    diff = diff_plans(result_of(old), result_of(new)) if old.subject and new.subject else None
    goal, conditions = rated.problem.objective.minimize, assumption_rows(rated.problem)
    return Comparison(goal, None, (old, new), diff, conditions, rated.workload.assumed)


def compare_plans(
    first: PathLike,
    second: PathLike,
    *,
    profile: ProfileLike | None = None,
    setup: Setup | None = None,
) -> Comparison:
    """Rates two saved plans, each against its own bound, and says what moves between them.

    With `profile`, the steps of both are priced by that one. If either is a log or a checkpoint,
    both are priced for that job, and `setup` supplies what it lacks.
    """
    jobs = [read_running_job(path) for path in (first, second)]
    if job := jobs[0] or jobs[1]:
        return _compare_with_job(job, (first, second), jobs, setup or Setup(), profile)
    refuse_flags(setup or Setup(), first, but=("profile",))
    old, new = (repriced_result(load_plan(path), profile) for path in (first, second))
    models = old.problem.step_model, new.problem.step_model
    if models[0] and models[1] and models[0] != models[1]:
        warn(
            f"The steps are priced by two profiles, {models[0].profile} and {models[1].profile}, "
            "so they cannot be compared. Give --profile, to price both by one."
        )
    contenders = _rated(first, old), _rated(second, new)
    goal = " and ".join(dict.fromkeys((old.goal, new.goal)))
    rows = {"first": assumption_rows(old.problem), "second": assumption_rows(new.problem)}
    return Comparison(goal, None, contenders, diff_plans(old, new), side_by_side(rows))
