"""Ratings as rows of text, which the terminal and the HTML pages both show."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from ilp_planner.analysis.sizes import Size, SizeRating, Sizing
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, STEP_TIME, format_goal
from ilp_planner.problem.job_record import RacedPlan
from ilp_planner.problem.rating import GroupRating, Rating

TIMES = "step", "max_rank", "critical path"


@dataclass(frozen=True)
class Grid:
    """The first `words` columns are text, and the rest are numbers. A row may end early."""

    headers: Sequence[str]
    rows: Sequence[Sequence[str]]
    words: int = 1


def shown(value: float | None, pattern: str) -> str:
    return "-" if value is None else pattern.format(value)


def has_steps(ratings: Iterable[Rating]) -> bool:
    return any(one.step_ms is not None for one in ratings)


def times(rating: Rating, with_step: bool) -> list[str]:
    figures = rating.step_ms, rating.max_rank_ms, rating.critical_path_ms
    return [shown(time, "{:.3f} ms") for time in figures[not with_step :]]


def _failure(rating: Rating) -> str:
    if rating.faults:
        return "refused"
    return "no plan (proved)" if rating.outcome == "no_plan" else "out of time"


def trials(goal: str, found: Sequence[Rating]) -> Grid:
    """A goal that is not one of the times gets a column of its own."""
    own = [] if goal in (MAX_RANK.name, CRITICAL_PATH.name, STEP_TIME.name) else [goal]
    with_step = has_steps(found)

    def cells(trial: Rating) -> tuple[str, ...]:
        if trial.outcome != "plan":
            return trial.name, _failure(trial)
        values = (format_goal(goal, v or 0) for v in (*(trial.cost for _ in own), trial.bound))
        return trial.name, *times(trial, with_step), *values, shown(trial.gap, "{:.2%}")

    headers = "", *TIMES[not with_step :], *own, f"bound on {goal}", "gap"
    return Grid(headers, list(map(cells, found)))


def groups(found: Sequence[GroupRating]) -> Grid:
    goal, with_step = found[0].goal, has_steps(found)

    def cells(trial: GroupRating) -> tuple[str, ...]:
        lead = trial.name, str(trial.node_group_size)
        if trial.outcome != "plan":
            return *lead, _failure(trial)
        figures = *times(trial, with_step), shown(trial.sync_ms, "{:.3f} ms")
        return *lead, *figures, format_goal(goal, trial.cost or 0), shown(trial.gap, "{:.2%}")

    headers = "group", "to a host", *TIMES[not with_step :], "sync", f"{goal} in all", "gap"
    return Grid(headers, list(map(cells, found)))


def _bought(found: Sequence[SizeRating]) -> dict[str, list[str]]:
    """Returns the columns on what each cluster does and costs, where any has a figure."""
    columns: dict[str, tuple[list[float | None], str]] = {
        "dense": ([one.dense_ms or None for one in found], "{:.3f} ms"),
        "samples/s": ([one.samples_per_second for one in found], "{:,.0f}"),
        "price an hour": ([one.price_per_hour for one in found], "{:,.2f}"),
        "per 10^9 samples": ([one.price_per_billion for one in found], "{:#,.4g}"),
    }
    return {
        header: [shown(value, pattern).rstrip(".") for value in values]
        for header, (values, pattern) in columns.items()
        if any(value is not None for value in values)
    }


def costs(goal: str, size: Size) -> Grid:
    """The gap says as much as the bound, which is left out for room."""
    base, bought = trials(goal, size.costs), _bought(size.costs)
    rows = [
        (*row[:-2], row[-1], *(cells[number] for cells in bought.values())) if row[2:] else row
        for number, row in enumerate(base.rows)
    ]
    return Grid((*base.headers[:-2], base.headers[-1], *bought), rows)


def devices(found: Sizing) -> Grid:
    """Lists each device at its size with the cheapest samples, or without a price at its first.

    The cheapest samples come first, and then the most of them.
    """

    def price(cost: SizeRating) -> float:
        return cost.price_per_billion or math.inf

    best = [
        (size, min(valid, key=price))
        for size in found.sizes
        if (valid := [cost for cost in size.costs if cost.valid])
    ]
    best.sort(key=lambda pair: (price(pair[1]), -(pair[1].samples_per_second or 0)))
    bought = _bought([cost for _, cost in best])
    rows = [
        (
            size.device,
            "allowed" if size.offloading else "no",
            cost.name,
            *(cells[number] for cells in bought.values()),
        )
        for number, (size, cost) in enumerate(best)
    ]
    return Grid(("device", "offloading", "at", *bought), rows, words=3)


def race(plans: Sequence[RacedPlan]) -> Grid:
    rows = [
        (
            one.name,
            one.sharding,
            one.remark,
            shown(one.measured_ms, "{:.4g} ms"),
            shown(one.predicted_ms, "{:.4g} ms"),
            str(one.steps or "-"),
        )
        for one in plans
    ]
    return Grid(("plan", "tables", "remark", "measured", "predicted", "steps timed"), rows, words=3)
