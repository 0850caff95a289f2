"""Draws one predicted step, with a row for each rank's device and for each of its links."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.patches import Patch

from ilp_planner.costs.timeline import PHASES, Span, timeline
from ilp_planner.problem.result import PlanResult
from ilp_planner.report.plots import COLOURS

MOST_RANKS = 8
_ROWS = {"device": "device", "within": "link in host", "across": "link to hosts"}
_FIXED = "latency, launches, copies"


def ranks_shown(spans: Sequence[Span], world: int) -> list[int]:
    """Picks the ranks that end some span, and then the busiest others."""
    slowest = [int(span.busy_ms.argmax()) for span in sorted(spans, key=lambda span: -span.ms)]
    busy = sum((span.busy_ms for span in spans), np.zeros(world))
    return sorted(
        list(dict.fromkeys([*slowest, *np.argsort(-busy, kind="stable").tolist()]))[:MOST_RANKS]
    )


def rows_of(result: PlanResult) -> list[tuple[int, str]]:
    spans = timeline(result.problem, result.placements)
    used = {"device", *(span.resource for span in spans)}
    ranks = ranks_shown(spans, len(result.problem.ranks))
    return [(rank, resource) for rank in ranks for resource in _ROWS if resource in used]


def plot_timeline(result: PlanResult, axes: Axes) -> None:
    """Each span starts when the slowest rank has ended the one before. What is blank is waiting."""
    spans, rows, start = timeline(result.problem, result.placements), rows_of(result), 0.0
    colours = dict(zip(PHASES, COLOURS, strict=False)) | {_FIXED: COLOURS[-1]}
    labels = [_FIXED if span.resource == "fixed" else span.phase for span in spans]
    for span, label in zip(spans, labels, strict=True):
        for row, (rank, resource) in enumerate(rows):
            if span.resource in (resource, "fixed"):
                axes.barh(row, span.busy_ms[rank], 0.8, start, color=colours[label])
        start += span.ms
        axes.axvline(start, color=COLOURS[6], linewidth=0.4)
    names = [f"rank {rank} {_ROWS[resource]}" for rank, resource in rows]
    axes.set_yticks(range(len(rows)), names, fontsize=8)
    axes.set(xlabel="predicted ms", xlim=(0, start or 1), ylim=(len(rows) - 0.5, -0.5))
    handles = [
        Patch(color=colour, label=name) for name, colour in colours.items() if name in labels
    ]
    axes.legend(handles=handles, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
