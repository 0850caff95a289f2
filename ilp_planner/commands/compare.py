"""`compare`, which shows the stock planner beside ours, or two saved plans."""

from dataclasses import replace

from ilp_planner.analysis.repricing import repriced_result
from ilp_planner.commands.parsing import read_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.describe.assumptions import assumption_rows, side_by_side
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.diff import diff_plans
from ilp_planner.problem.errors import warn
from ilp_planner.problem.rating import Comparison, Rating, rate_result
from ilp_planner.problem.result import PlanResult
from ilp_planner.solver.progress import ProgressCallback


def compare_planners(
    source: Source,
    setup: Setup,
    goals: Goals = DEFAULT_GOALS,
    *,
    on_progress: ProgressCallback | None = None,
) -> Comparison:
    """Runs TorchRec's default planner beside ours. Each gets the same timeout."""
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


def compare_plans(
    first: PathLike, second: PathLike, *, profile: ProfileLike | None = None
) -> Comparison:
    """Rates two saved plans, each against its own bound, and says what moves between them.

    With `profile`, the steps of both are priced by that one.
    """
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
