"""Results for a terminal. Users' text is never read as markup or as control codes."""

import io
import math
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from ilp_planner.analysis.explanation import Explanation
from ilp_planner.analysis.growth import Growth
from ilp_planner.analysis.sizes import Sizing
from ilp_planner.analysis.verification import Verdict
from ilp_planner.describe.answer import NOTABLE_GAIN, against, answer, measure_of
from ilp_planner.describe.summary import format_assumptions
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.rating import Comparison, GroupRating
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.report import advice, buying, grids
from ilp_planner.report.grids import GAP, STEP, Grid, shown
from ilp_planner.wording import format_bytes, format_list, format_ms, format_ranks, one_line, plural

_MOST_TABLES, _MOST_MOVES = 30, 10


def plain(text: str) -> Text:
    """Returns the text as one line, with its control characters written out and no markup."""
    return Text(one_line(text))


def assumed(flags: Sequence[str]) -> list[str]:
    return [f"Assumed: {'; '.join(flags)}"] if flags else []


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
    problem, nearly = result.problem, cost_and_bound(result)[0] * (1 - NOTABLE_GAIN)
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


def explanation(found: Explanation) -> list[Any]:
    parts: list[Any] = [found.answer, ""]
    for number, (heading, lines) in enumerate(advice.advice_of(found), 1):
        parts += [f"{number}. {heading}", *(f"   {line}" for line in lines)]
    parts += advice.closing(found)
    if moves := advice.moves_of(found):
        parts += ["", f"Our plan moves {plural(len(moves), 'table')}:"]
        parts += [table(advice.moves(moves, _MOST_MOVES))]
    parts += [""] if found.table else ["", "Where time and memory go now:"]
    parts += [*found.findings, table(grids.trials(found.goal, found.trials))]
    return parts + conditions(found.conditions) + assumed(found.assumed)


def comparison(compared: Comparison) -> list[Any]:
    bound, contenders = compared.lower_bound, compared.contenders
    first, last = contenders[0], contenders[-1]
    rows = [
        (
            one.name,
            time,
            "-" if one.peak_hbm_bytes is None else format_bytes(one.peak_hbm_bytes),
            shown(one.gap, "{:.2%}"),
            shown(one.seconds, "{:.1f}") + ("*" if one.stopped else " "),
        )
        for one, time in zip(contenders, grids.times(contenders), strict=True)
    ]
    words = answer(last, f"The plan of {last.name}", measure=measure_of(contenders))
    words += "" if first is last else f" {against(last, first, first.name)}"
    parts: list[Any] = [words, table(Grid(("", STEP, "peak HBM", GAP, "seconds"), rows))]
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
            tables = format_list(one.changes_training)
            parts.append(f"{one.name} changes the training of {tables} from what is declared.")
    return parts + (str(compared.diff).split("\n") if compared.diff else [])


def verification(verdict: Verdict) -> list[str]:
    lines = [answer(verdict)]
    if verdict.valid:
        sync = f"Synchronising its groups takes {format_ms(verdict.sync_ms)} of a step."
        lines += [sync] * bool(verdict.sync_ms)
        if verdict.recomputed:
            lines.append(
                f"It fits only after apply_checkpoints(model, {list(verdict.recomputed)})."
            )
    else:
        lines += ["The plan is not valid:", *(f"  {fault}" for fault in verdict.faults)]
    lines += _growth(verdict.growth) if verdict.growth else []
    return lines + conditions(verdict.conditions) + assumed(verdict.assumed)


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


def sizing(found: Sizing) -> list[Any]:
    lead = [*buying.recommendation(found), *buying.basis(found), "", table(buying.clusters(found))]
    return [
        *lead,
        "",
        *buying.limits(found),
        *conditions(found.conditions),
        *assumed(found.assumed),
    ]
