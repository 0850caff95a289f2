"""Results for a terminal. Users' text is never read as markup or as control codes."""

import io
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ilp_planner.analysis.growth import Growth
from ilp_planner.analysis.sizes import Size, Sizing
from ilp_planner.analysis.verification import Verdict
from ilp_planner.describe.summary import format_assumptions
from ilp_planner.problem.goals import format_goal, goal_named
from ilp_planner.problem.rating import Comparison, GroupRating, Rating
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.report import grids
from ilp_planner.report.grids import TIMES, Grid, has_steps, shown, times
from ilp_planner.wording import format_bytes, format_list, format_ranks, one_line, plural

_MOST_TABLES = 30

_NOTABLE_GAIN = 0.02


def plain(text: str) -> Text:
    """Returns the text as one line, with its control characters written out and no markup."""
    return Text(one_line(text))


def estimates(ratings: Iterable[Rating]) -> str:
    """Says where the times of these ratings come from."""
    if has_steps(ratings):
        return "A step is the profile's prediction, and the other times are TorchRec's estimates."
    return "Times are TorchRec's estimates, not measured steps. --profile predicts real ones."


def table(grid: Grid) -> Table:
    made = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for position, header in enumerate(grid.headers):
        made.add_column(
            header, justify="left" if position < grid.words else "right", overflow="fold"
        )
    for row in grid.rows:
        made.add_row(*map(plain, row))
    return made


def as_string(grid: Grid) -> str:
    written = io.StringIO()
    Console(file=written, width=120, color_system=None, force_jupyter=False).print(table(grid))
    return written.getvalue()


def conditions(rows: Mapping[str, str]) -> list[str]:
    return format_assumptions(rows).split("\n") if rows else []


def placements(result: PlanResult) -> Table:
    """Lists where the largest tables are placed."""
    largest = sorted(result.choices(), key=lambda choice: -choice[0].weight_bytes)
    rows = [
        (
            one.full_name,
            option.sharding_type,
            option.kernel + shown(option.cache_factor, " {:g}").rstrip("-"),
            format_ranks(ranks, 4),
            format_bytes(one.weight_bytes),
        )
        for one, option, ranks in largest[:_MOST_TABLES]
    ]
    rows += [(f"and {len(largest) - _MOST_TABLES} smaller",)] if largest[_MOST_TABLES:] else []  # type: ignore[list-item]
    return table(Grid(("table", "sharding", "kernel", "ranks", "weights"), rows, words=4))


def chosen_group(result: PlanResult, trials: Sequence[GroupRating]) -> str:
    """The largest size that was refused stands for all such."""
    problem, nearly = result.problem, cost_and_bound(result)[0] * (1 - _NOTABLE_GAIN)
    lines = [f"A group of {one.name} is refused: {one.faults[0]}" for one in trials if one.faults]
    lines = lines[-1:]
    others = (one for one in trials if one.group_size != len(problem.ranks))
    if hopes := [
        o.group_size for o in others if o.outcome != "no_plan" and (o.bound or 0) < nearly
    ]:
        lines += [
            f"Groups of {format_list(hopes)} are not proved to be worse, and more time may tell."
        ]
    contiguous = bool(problem.replicas and problem.replicas.contiguous)
    lines += [
        f"For DMPCollection: sharding_group_size={len(problem.ranks)}, "
        f"node_group_size={problem.ranks_per_host}, use_inter_host_allreduce={contiguous}"
    ]
    return "\n".join(lines)


def comparison(compared: Comparison) -> list[Any]:
    bound, with_step = compared.lower_bound, has_steps(compared.contenders)
    rows = [
        (
            one.name,
            *times(one, with_step),
            "-" if one.peak_hbm_bytes is None else format_bytes(one.peak_hbm_bytes),
            shown(one.gap, "{:.2%}"),
            shown(one.seconds, "{:.1f}") + ("*" if one.stopped else " "),
        )
        for one in compared.contenders
    ]
    parts: list[Any] = [
        table(Grid(("", *TIMES[not with_step :], "peak HBM", "gap to bound", "seconds"), rows))
    ]
    parts += (
        []
        if bound is None
        else [f"Proved lower bound on {compared.goal}: {format_goal(compared.goal, bound)}"]
    )
    parts += ["* Stopped by its budget."] * any(one.stopped for one in compared.contenders)
    for one in compared.contenders:
        lead = "found no plan" if one.max_rank_ms is None else "is not valid"
        parts += [f"{one.name} {lead}: {fault}" for fault in one.faults[:5]]
        parts += [f"{one.name}: {format_list(one.overloads, 3)}."] * bool(one.overloads)
        if one.changes_training:
            parts.append(f"{one.name} changes the training of {format_list(one.changes_training)}.")
    return parts + (str(compared.diff).split("\n") if compared.diff else [])


def verification(verdict: Verdict) -> list[str]:
    with_step, hbm = has_steps([verdict]), format_bytes(verdict.peak_hbm_bytes or 0)
    figures = ", ".join(
        map(" ".join, zip(TIMES[not with_step :], times(verdict, with_step), strict=True))
    )
    if verdict.valid:
        lines = [f"The plan is valid: {figures}, peak HBM {hbm}."]
        sync = f"Synchronising its groups adds {verdict.sync_ms:.3f} ms a step."
        lines += [sync] * bool(verdict.sync_ms)
        if verdict.recomputed:
            lines.append(
                f"It fits only after apply_checkpoints(model, {list(verdict.recomputed)})."
            )
    else:
        lines = ["The plan is not valid:", *(f"  {fault}" for fault in verdict.faults)]
    lines += _growth(verdict.growth) if verdict.growth else []
    return lines + conditions(verdict.conditions)


def _growth(growth: Growth) -> list[str]:
    def rounded_down(share: float) -> str:
        if share >= 100:
            return f"{math.floor(share):,} times"
        return f"{math.floor(share * 1000) / 10:,g}%".lstrip("-")

    if growth.share <= -1:
        return [f"No growth is left: {growth.limit} is too small even for tables without rows."]
    if growth.share < 0:
        return [f"No growth is left: {growth.limit} needs {rounded_down(growth.share)} fewer rows."]
    finite = {name: share for name, share in growth.by_table.items() if math.isfinite(share)}
    alone = [f"{name} by {rounded_down(share)}" for name, share in finite.items()]
    return [
        f"All tables can grow by {rounded_down(growth.share)} in rows, until {growth.limit} "
        "is full.",
        f"One alone can grow, the least first: {format_list(alone, 5)}.",
    ]


def size_words(found: Sizing, size: Size) -> str:
    lead = "With offloading" if size.offloading else "Without offloading"
    if len({one.device for one in found.sizes}) > 1:
        lead = f"{size.device}, {lead.lower()}"
    if not size.fits:
        what = {"batch_size": "batch", "devices": "plan"}.get(found.unit, "size")
        return f"{lead}: no {what} " + (
            "fits (proved)." if size.proved else "was found to fit in time."
        )
    if size.most:
        sure = "proved the largest" if size.proved else "the largest found; more may fit"
        return f"{lead}: a batch of {size.most:,} a rank ({sure}, in steps of 3 to 6%)."
    sure = "proved the least" if size.proved else "the least found; less may fit"
    if found.unit == "hbm_bytes":
        return f"{lead}: {format_bytes(size.least or 0)} of HBM ({sure}, in steps of 0.1 GiB)."
    return (
        f"{lead}: {plural(size.least or 0, 'rank')}" + f" ({sure})" * (found.unit == "ranks") + "."
    )


def throughput_words(found: Sizing) -> list[str]:
    """Says where the times and the samples a second come from."""
    costs = [cost for size in found.sizes for cost in size.costs]
    time = found.goal if goal_named(found.goal).is_time else "the critical path"
    time = ("the step" if has_steps(costs) else time) + " plus dense" * any(
        c.dense_ms for c in costs
    )
    return [estimates(costs), f"Samples a second are ranks x batch / {time}."]


def side_by_side_words(found: Sizing) -> str:
    is_priced = any(cost.price_per_billion for size in found.sizes for cost in size.costs)
    return "The devices side by side" + ", each where its samples are the cheapest" * is_priced


def sizing(found: Sizing) -> list[Any]:
    parts: list[Any] = []
    for size in found.sizes:
        parts += [size_words(found, size)]
        parts += [table(grids.costs(found.goal, size)), ""] if size.costs else [""]
    if len({size.device for size in found.sizes}) > 1:
        parts += [f"{side_by_side_words(found)}:", table(grids.devices(found)), ""]
    return [*parts, *throughput_words(found), *conditions(found.conditions)]
