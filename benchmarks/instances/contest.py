"""Runs anyone's planner on the instances, and shows it beside the saved rows of ours."""

import math
import time
import traceback
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from benchmarks.instances import Record, load_instance
from benchmarks.runner import Row, markdown
from ilp_planner import Placement, Problem, rate_plan
from ilp_planner.report.plots import COLOURS

Planner = Callable[[Problem], Iterable[Placement] | None]
"""Returns a `Placement` for each table, or None if it finds no plan."""
TIE = 1.001
ABOUT = "instance", "goal", "best known, ms", "bound"


def attempt(planner: Planner, name: str) -> Row:
    """Returns the plan's cost, or else an `outcome` and the `reason` that there is none."""
    problem = load_instance(name)
    start = time.perf_counter()
    try:
        given = planner(problem)
        placements = None if given is None else list(given)
        row: Row = {"seconds": time.perf_counter() - start}
        if placements is None:
            return {**row, "outcome": "no plan"}
        rating = rate_plan(problem, placements)
    except Exception as error:  # One instance's failure must not lose the others' results.
        return {"outcome": "error", "reason": "".join(traceback.format_exception(error))}
    if not rating.valid:
        return {**row, "outcome": "not valid", "reason": rating.faults[0]}
    return {**row, "cost": rating.cost}


def by_planner(rows: Iterable[Row]) -> dict[str, dict[str, Row]]:
    found: dict[str, dict[str, Row]] = {}
    for row in rows:
        found.setdefault(row["planner"], {})[row["instance"]] = row
    return found


def about(name: str, record: Record) -> tuple[str, ...]:
    return name, record.goal, f"{record.cost:.3f}", f"{record.bound:.3f}"


def gap_cell(row: Row, record: Record) -> str:
    if "cost" in row:
        return f"{max(0, 1 - record.bound / row['cost']):.2%}"
    return row.get("outcome", "out of time")


def gaps(rows: Sequence[Row], records: Mapping[str, Record]) -> str:
    """Returns each plan's gap to the best proved bound, and then each planner's totals."""
    planners = by_planner(rows)
    lines = [
        (*about(name, best), *(gap_cell(own[name], best) for own in planners.values()))
        for name, best in records.items()
    ]
    table = markdown((*ABOUT, *planners), lines)
    return f"{table}\n{totals(rows, records)}"


def totals(rows: Sequence[Row], records: Mapping[str, Record]) -> str:
    lines = []
    for planner, own in by_planner(rows).items():
        costs = {name: row["cost"] for name, row in own.items() if "cost" in row}
        shares = [max(0, 1 - records[name].bound / cost) for name, cost in costs.items()]
        best = sum(cost <= records[name].cost * TIE for name, cost in costs.items())
        spread = [f"{np.median(shares):.2%}", f"{max(shares):.2%}"] if shares else ["", ""]
        seconds = f"{np.median([own[name]['seconds'] for name in costs]):.1f}" if costs else ""
        lines.append((planner, f"{len(costs)} of {len(own)}", best, *spread, seconds))
    headers = "planner", "valid plans", "of those: within 0.1% of the best known"
    return markdown((*headers, "median gap", "widest gap", "median seconds"), lines)


def draw_profile(rows: Sequence[Row], records: Mapping[str, Record], path: Path) -> None:
    """Draws the performance profile of Dolan and Moré, on costs."""
    figure = Figure(figsize=(7, 3.6), layout="constrained")
    axes, planners = figure.subplots(), by_planner(rows)
    best = {
        name: min(one.cost, *(own[name].get("cost", math.inf) for own in planners.values()))
        for name, one in records.items()
    }
    widest = 2 * max(1, *(row.get("cost", 0) / best[row["instance"]] for row in rows))
    excess = np.concatenate([[0], np.geomspace(1e-5, widest, 400)])
    for (planner, own), colour in zip(planners.items(), COLOURS, strict=False):
        over = np.array([row.get("cost", math.inf) / best[name] - 1 for name, row in own.items()])
        shares = (over[:, None] <= excess + 1e-9).mean(axis=0)
        axes.step(excess, shares, where="post", color=colour, label=planner)
    axes.set_xscale("symlog", linthresh=1e-3, linscale=0.5)
    axes.xaxis.set_major_formatter(lambda share, _: f"{share * 100:g}%")
    axes.set(xlim=(0, widest), ylim=(0, 1.02), ylabel=f"share of {len(records)} instances")
    axes.set_xlabel("cost above the best known plan's, at most (logarithmic from 0.1%)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper center", ncols=len(planners))
    figure.savefig(path, dpi=110)
