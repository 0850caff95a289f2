"""Self-contained HTML reports, and a short view for notebooks."""

import base64
import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from ilp_planner.analysis.bottleneck import what_limits
from ilp_planner.analysis.sizes import Sizing
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.describe.summary import summary_rows
from ilp_planner.files.text import PathLike, write_atomically
from ilp_planner.problem.data import device_tier, shard_ms
from ilp_planner.problem.loads import bytes_by_purpose
from ilp_planner.problem.rating import GroupRating
from ilp_planner.problem.result import PlanResult
from ilp_planner.report import grids, plots, text, timeline
from ilp_planner.wording import format_bytes, format_ranks

_TEMPLATES = Environment(
    loader=PackageLoader("ilp_planner.report"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_TEMPLATES.filters.update(size=format_bytes, ranks=format_ranks)
_SIZING_TITLES = {
    "ranks": "The fewest ranks that fit",
    "hbm_bytes": "The least HBM that fits",
    "batch_size": "The largest batch that fits",
    "devices": "Devices compared",
}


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
    yield "The estimates", _image(partial(plots.plot_estimates, result), 1.7)
    yield "TorchRec's estimate for each rank", _image(partial(plots.plot_rank_times, result), 2.8)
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
    yield "The search", _image(partial(plots.plot_progress, result), 2.6)


def _step(result: PlanResult) -> dict[str, Any] | None:
    """Returns the timeline of a step, and what limits it, if the plan has a profile."""
    if not result.step_ms:
        return None
    rows, lines = timeline.rows_of(result), what_limits(result.problem, result.placements)
    if (shown := len({rank for rank, _ in rows})) < len(result.problem.ranks):
        lines.append(f"Only the {shown} ranks that matter most are drawn.")
    image = _image(partial(timeline.plot_timeline, result), max(2.0, 0.9 + 0.2 * len(rows)))
    return {"lines": lines, "image": image}


def render_report(
    result: PlanResult, execution: Any = None, groups: Sequence[GroupRating] = ()
) -> str:
    """A `ModelExecutionPlan` adds the dense model's memory, and `groups` the other group sizes."""
    title, rows = summary_rows(result)
    purposes = bytes_by_purpose(result.problem, result.placements)
    if execution:
        purposes = {
            name: [p.bytes_by_purpose[name] for p in execution.partitions]
            for name in execution.partitions[0].bytes_by_purpose
        }
        rows |= execution.summary_rows()
    tables = [
        {
            "table": table,
            "option": option,
            "ranks": ranks,
            "hbm": sum(run.count * run.hbm_bytes for run in option.runs),
            "ms": max(shard_ms(run) for run in option.runs),
        }
        for table, option, ranks in sorted(result.choices(), key=lambda c: -c[0].weight_bytes)
    ]
    template = _TEMPLATES.get_template("report.html.jinja")
    return template.render(
        title=title,
        rows=rows,
        conditions=assumption_rows(result.problem),
        groups=groups and (grids.groups(groups), text.chosen_group(result, groups)),
        job=result.job and (result.job, grids.race(result.job.race)),
        step=_step(result),
        figures=_figures(result, purposes),
        tables=tables,
    )


def render_sizing(found: Sizing) -> str:
    several = len({size.device for size in found.sizes}) > 1
    sizes = [
        (text.size_words(found, size), grids.costs(found.goal, size) if size.costs else None)
        for size in found.sizes
    ]
    bars = sum(bool(cost.samples_per_second) for size in found.sizes for cost in size.costs)
    figures = {
        "Samples a second": "samples_per_second",
        "Price of 10^9 samples": "price_per_billion",
    }
    return _TEMPLATES.get_template("sizing.html.jinja").render(
        title=_SIZING_TITLES[found.unit],
        devices=grids.devices(found) if several else None,
        side_by_side=text.side_by_side_words(found),
        sizes=sizes,
        notes=text.throughput_words(found),
        conditions=found.conditions,
        figures=[
            (name, _image(partial(plots.plot_sizes, found, figure), 0.8 + 0.22 * bars))
            for name, figure in figures.items()
            if any(getattr(cost, figure) for size in found.sizes for cost in size.costs)
        ],
    )


def write_page(path: PathLike, page: str) -> None:
    write_atomically(path, page.encode(errors="replace"))


def save_report(plan: Any, path: PathLike) -> None:
    """Writes a page that works offline.

    It takes a `PlanResult`, or what `plan_execution`, `plan_2d` or `size_cluster` returns.
    """
    if isinstance(plan, Sizing):
        return write_page(path, render_sizing(plan))
    result = plan if isinstance(plan, PlanResult) else plan.result
    execution = plan if hasattr(plan, "partitions") else None
    return write_page(path, render_report(result, execution, getattr(plan, "trials", ())))


def render_summary(result: PlanResult) -> str:
    title, rows = summary_rows(result)
    rows |= assumption_rows(result.problem)
    image = _image(partial(plots.plot_rank_times, result), 2.2)
    return _TEMPLATES.get_template("summary.html.jinja").render(title=title, rows=rows, image=image)
