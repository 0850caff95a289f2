"""Self-contained HTML reports, and a short view for notebooks."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ilp_planner.analysis.bottleneck import what_limits
from ilp_planner.analysis.explanation import Explanation
from ilp_planner.analysis.sizes import Sizing
from ilp_planner.describe.answer import answer, hot_spots
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.describe.summary import headline, plan_rows, search_rows, title_of
from ilp_planner.files.text import PathLike, write_atomically
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.diff import Move, diff_plans
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.hot_spots import option_time
from ilp_planner.problem.loads import bytes_by_purpose
from ilp_planner.problem.rating import GroupRating, Rating, rate_result, result_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.report import advice, buying, grids, plots, text, timeline
from ilp_planner.wording import format_bytes, format_ranks

_TEMPLATES = Environment(
    loader=PackageLoader("ilp_planner.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(size=format_bytes, ranks=format_ranks)
_MOST_MOVES = 25


@dataclass(frozen=True)
class Page:
    """A plan to draw, and what is said around it. There is none if its planner failed.

    Attributes:
        execution: A `ModelExecutionPlan`, which adds the dense model's memory.
        groups: The best plan of each size of sharding group.
    """

    answer: Sequence[str]
    result: PlanResult | None
    findings: Sequence[str]
    explanation: Explanation | None = None
    moves: Sequence[Move] = ()
    assumed: Sequence[str] = ()
    execution: Any = None
    groups: Sequence[GroupRating] = ()


def _image(draw: Callable[[Axes], None], height: float) -> str:
    figure, buffer = Figure(figsize=(10, height), layout="constrained"), io.BytesIO()
    axes = figure.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The table list has the true names.
        draw(axes)
        figure.savefig(buffer, format="png", dpi=140)
    return "data:image/png;base64," + base64.b64encode(buffer.getvalue()).decode()


def _figures(result: PlanResult, purposes: dict[str, list[int]]) -> Iterator[tuple[str, str]]:
    problem, count = result.problem, len(result.problem.tables)
    if not result.step_ms:
        yield (
            "TorchRec's estimate for each rank",
            _image(partial(plots.plot_rank_times, result), 2.8),
        )
    tier = device_tier(problem.device)
    whole = [
        getattr(r, f"{tier}_bytes") + getattr(r, f"reserved_{tier}_bytes") for r in problem.ranks
    ]
    yield (
        f"{tier.upper()} per rank, by purpose",
        _image(partial(plots.plot_rank_memory, purposes, whole), 2.8),
    )
    for other in ("ddr", "ssd"):
        used = [getattr(load, f"{other}_bytes") for load in result.rank_loads]
        if other != tier and any(used):
            room = [getattr(rank, f"{other}_bytes") for rank in problem.ranks]
            yield (
                f"{other.upper()} per rank",
                _image(partial(plots.plot_rank_memory, {"tables": used}, room), 2.2),
            )
    if count:
        title = (
            "Tables on ranks"
            if count <= plots.MAP_TABLES
            else f"The {plots.MAP_TABLES} largest tables on ranks"
        )
        yield (
            title,
            _image(partial(plots.plot_map, result), 1.6 + 0.14 * min(count, plots.MAP_TABLES)),
        )


def _step(result: PlanResult) -> dict[str, Any] | None:
    """Returns the timeline of a step, if the plan has a profile."""
    if not result.step_ms:
        return None
    rows, lines = timeline.rows_of(result), []
    if (shown := len({rank for rank, _ in rows})) < len(result.problem.ranks):
        lines.append(f"Only the {shown} ranks that matter most are drawn.")
    image = _image(partial(timeline.plot_timeline, result), max(2.0, 0.9 + 0.2 * len(rows)))
    return {"lines": lines, "image": image}


def _page_of(plan: Any) -> Page:
    if isinstance(plan, Explanation):
        now = plan.trials[0]
        drawn = result_of(now) if now.subject else None
        return Page([plan.answer], drawn, plan.findings, plan, advice.moves_of(plan), plan.assumed)
    if isinstance(plan, Rating):
        faults = [f"Fault: {fault}." for fault in plan.faults[:_MOST_MOVES]]
        return Page([answer(plan)], result_of(plan), [*faults, *hot_spots(plan)])
    result = plan if isinstance(plan, PlanResult) else getattr(plan, "result", None)
    if not isinstance(result, PlanResult):
        raise InvalidInputError(
            f"save_report takes a result, a rating or an explanation, not a {type(plan).__name__}. "
            "For a ShardingPlan, give it planner.evaluate(plan, model, sharders)."
        )
    running = getattr(plan, "running", None)
    return Page(
        advice.opening(result, running),
        result,
        [*hot_spots(rate_result("", result)), *_limits(result)],
        moves=diff_plans(result_of(running), result).moves if running and running.subject else (),
        assumed=getattr(plan, "assumed", ()),
        execution=plan if hasattr(plan, "partitions") else getattr(plan, "execution", None),
        groups=getattr(plan, "trials", getattr(plan, "groups", ())),
    )


def _limits(result: PlanResult) -> list[str]:
    return what_limits(result.problem, result.placements) if result.step_ms else []


def _tables(result: PlanResult) -> list[dict[str, Any]]:
    chosen = sorted(result.choices(), key=lambda choice: -choice[0].weight_bytes)
    times = [option_time(option) for _, option, _ in chosen]
    total = sum(times) or 1
    return [
        {
            "table": table,
            "option": option,
            "ranks": ranks,
            "hbm": sum(run.count * run.hbm_bytes for run in option.runs),
            "share": ms / total,
        }
        for (table, option, ranks), ms in zip(chosen, times, strict=True)
    ]


def _drawn(page: Page, result: PlanResult) -> dict[str, Any]:
    rows, purposes = plan_rows(result), bytes_by_purpose(result.problem, result.placements)
    if execution := page.execution:
        purposes = {
            name: [p.bytes_by_purpose[name] for p in execution.partitions]
            for name in execution.partitions[0].bytes_by_purpose
        }
        rows |= execution.summary_rows()
    groups = page.groups
    return {
        "rows": rows,
        "groups": groups and (grids.groups(groups), text.chosen_group(result, groups)),
        "job": result.job and (result.job, grids.race(result.job.race)),
        "step": _step(result),
        "figures": _figures(result, purposes),
        "tables": _tables(result),
        "search": search_rows(result),
        "progress": result.history and _image(partial(plots.plot_progress, result), 2.6),
        "conditions": assumption_rows(result.problem),
    }


def render_report(plan: Any) -> str:
    page = _page_of(plan)
    result, found = page.result, page.explanation
    return _TEMPLATES.get_template("report.html.jinja").render(
        title=title_of(result) if result else "A job without a plan",
        page=page,
        advice=advice.advice_of(found) if found else (),
        closing=advice.closing(found) if found else (),
        trials=found and grids.trials(found.goal, found.trials),
        moves=advice.moves(page.moves, _MOST_MOVES),
        plan=result and _drawn(page, result),
    )


def render_sizing(found: Sizing) -> str:
    clusters = found.clusters
    figures = {
        "Samples a second": "samples_per_second",
        "Price of 10^9 samples": "price_per_billion",
    }
    return _TEMPLATES.get_template("sizing.html.jinja").render(
        title="Which cluster to take",
        answer=buying.recommendation(found),
        basis=buying.basis(found),
        clusters=buying.clusters(found),
        limits=list(buying.limits(found)),
        found=found,
        figures=[
            (name, _image(partial(plots.plot_sizes, found, figure), 0.8 + 0.22 * len(clusters)))
            for name, figure in figures.items()
            if any(getattr(cost, figure) for cost in clusters)
        ],
    )


def write_page(path: PathLike, page: str) -> None:
    write_atomically(path, page.encode(errors="replace"))


def save_report(plan: Any, path: PathLike) -> None:
    """Writes a page that works offline.

    It takes a `PlanResult`, any planner's rating, or what `explain_plan`, `plan_tables`,
    `plan_execution`, `plan_2d` or `size_cluster` returns.
    """
    write_page(path, render_sizing(plan) if isinstance(plan, Sizing) else render_report(plan))


def render_summary(result: PlanResult) -> str:
    rows = plan_rows(result) | search_rows(result) | assumption_rows(result.problem)
    image = _step(result) or {"image": _image(partial(plots.plot_rank_times, result), 2.2)}
    template = _TEMPLATES.get_template("summary.html.jinja")
    return template.render(
        title=title_of(result), answer=headline(result), rows=rows, image=image["image"]
    )
