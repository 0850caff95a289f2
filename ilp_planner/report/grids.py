"""Ratings as rows of text, which the terminal and the HTML pages both show."""

from collections.abc import Sequence
from dataclasses import dataclass

from ilp_planner.describe.answer import measure_of, time_of
from ilp_planner.problem.goals import format_goal, goal_named
from ilp_planner.problem.job_record import RacedPlan
from ilp_planner.problem.rating import GroupRating, Rating
from ilp_planner.wording import format_ms

STEP, GAP = "a step", "gap to bound"


@dataclass(frozen=True)
class Grid:
    """The first `words` columns are text, and the rest are numbers. A row may end early."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1


def shown(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def times(ratings: Sequence[Rating]) -> list[str]:
    """Returns one time for each, of the kind that `source_of_times` names."""
    measure = measure_of(ratings)
    found = (time_of(one, measure) for one in ratings)
    return ["-" if ms is None else format_ms(ms) for ms in found]


def _failure(rating: Rating) -> str:
    if rating.faults:
        return "refused"
    return "no plan (proved)" if rating.outcome == "no_plan" else "out of time"


def trials(goal: str, found: Sequence[Rating]) -> Grid:
    """A goal that is no time gets a column of its own."""
    own = [] if goal_named(goal).is_time else [goal]

    def cells(trial: Rating, time: str) -> tuple[str, ...]:
        if trial.outcome != "plan":
            return trial.name, _failure(trial)
        values = (format_goal(goal, trial.cost or 0) for _ in own)
        return trial.name, time, *values, shown(trial.gap, "{:.2%}")

    return Grid(("", STEP, *own, GAP), list(map(cells, found, times(found))))


def groups(found: Sequence[GroupRating]) -> Grid:
    base = trials(found[0].goal, found)
    rows = [
        (name, str(one.node_group_size), *rest, *[format_ms(one.sync_ms or 0)] * bool(rest[1:]))
        for one, (name, *rest) in zip(found, base.rows, strict=True)
    ]
    return Grid(("group", "to a host", *base.headers[1:], "to synchronise"), rows)


def race(plans: Sequence[RacedPlan]) -> Grid:
    rows = [
        (
            one.name,
            one.sharding,
            one.remark,
            shown(one.measured_ms, "{:.4g} ms"),
            str(one.steps or "-"),
        )
        for one in plans
    ]
    return Grid(("plan", "tables", "remark", "measured", "steps timed"), rows, words=3)
