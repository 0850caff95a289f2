"""How far from the proved bound is the stock planner, when, and why?"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from scipy import stats

from benchmarks.instances import load_records
from benchmarks.instances.recipes import FACTORS, GOALS, Recipe, recipes
from benchmarks.methods import ABOVE_BEST, SIZES, size_class, spread
from benchmarks.runner import Job, Row, markdown
from ilp_planner import NoPlanError, Objective, OutOfTimeError, Problem, rate_plan, solve
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.stock import run_stock
from ilp_planner.problem.data import Plan
from ilp_planner.report.plots import COLOURS

STOCK_SECONDS = 300
STOCK_UP_TO = 2500
"""Tables times ranks. Stock's enumeration grows with that, and no time limit covers it."""
TIE = 1.01


def _with_only(problem: Problem, plan: Plan) -> Problem:
    pairs = zip(problem.tables, plan, strict=True)
    chosen = tuple(replace(table, options=(table.options[at.option],)) for table, at in pairs)
    return replace(problem, tables=chosen)


def _under_goal(offered: Problem, priced: Problem, plan: Plan, goal: str) -> Row:
    """`priced` also has the options of stock's `plan`."""
    objective = Objective(goal, then=())
    ours, stock = solve(offered, objective=objective), replace(priced, objective=objective)
    row = {"stock": rate_plan(stock, plan).cost, "ours": ours.objective_ms}
    try:
        row["placed_again"] = solve(_with_only(stock, plan)).objective_ms
    except (NoPlanError, OutOfTimeError):  # Stock's options do not fit a step's peak.
        row["placed_again"] = None
    return {**row, "bound": ours.lower_bound_ms}


def _run(recipe: Recipe) -> Row:
    request = recipe.request()
    stock, catalog = run_stock(request, STOCK_SECONDS), catalog_of(request)
    problem, size = problem_of(request, catalog), len(recipe.case.tables) * recipe.case.ranks
    row: Row = {"factors": recipe.factors, "size": size, "seconds": stock.seconds}
    priced = check_plan(catalog, problem, stock.plan) if stock.plan else None
    if not (priced and priced.plan):
        return row
    goals = {goal: _under_goal(problem, priced.problem, priced.plan, goal) for goal in GOALS}
    return {**row, "faults": priced.faults, "goals": goals}


def jobs(chosen: Sequence[Recipe]) -> Iterator[Job]:
    """Stock knows no placement rules."""
    for one in chosen:
        if one.rules is None and len(one.case.tables) * one.case.ranks <= STOCK_UP_TO:
            yield Job({"instance": one.name}, partial(_run, one))


def _ratios(rows: Sequence[Row], goal: str, over: str) -> list[float]:
    return [row["goals"][goal]["stock"] / row["goals"][goal][over] for row in rows]


def _interval(ratios: Sequence[float]) -> str:
    """Returns the geometric mean, with a 95% interval from resampling the instances."""
    draws = np.random.default_rng(0).choice(ratios, (2000, len(ratios)))
    low, high = np.percentile(stats.gmean(draws, axis=1), (2.5, 97.5))
    return f"{stats.gmean(ratios):.2f} ({low:.2f} to {high:.2f})"


def _placement_share(rows: Sequence[Row], goal: str) -> str:
    """Returns the share of the logarithm of our gain that placing stock's options again gives."""
    costs = [row["goals"][goal] for row in rows if not row["faults"]]
    whole = sum(math.log(one["stock"] / one["ours"]) for one in costs)
    part = sum(math.log(one["stock"] / min(one["placed_again"], one["stock"])) for one in costs)
    return f"{part / whole:.0%}" if whole > math.log(TIE) else ""


def _line(label: str, rows: Sequence[Row], goal: str) -> tuple[object, ...]:
    gains = _ratios(rows, goal, "ours")
    return (
        label,
        len(rows),
        _interval(_ratios(rows, goal, "bound")),
        _interval(gains),
        sum(gain <= TIE for gain in gains),
        sum(bool(row["faults"]) for row in rows),
        _placement_share(rows, goal),
    )


def _by_size(rows: Sequence[Row]) -> str:
    records, known, lines = load_records(), recipes(), []
    for size in SIZES:
        if some := [row for row in rows if size_class(row["size"]) == size]:
            fit = {row["instance"]: row["goals"] for row in some if not row.get("faults", True)}
            over = [own[known[n].goal]["stock"] / records[n].cost - 1 for n, own in fit.items()]
            seconds = np.median([row["seconds"] for row in some])
            lines.append((size, f"{len(fit)} of {len(some)}", spread(over), f"{seconds:.1f}"))
    return markdown(("tables x ranks", "plans that fit", ABOVE_BEST, "median seconds"), lines)


def tables(rows: Sequence[Row]) -> dict[str, str]:
    planned = [row for row in rows if "goals" in row]
    groups = {
        f"{name} {level}": [row for row in planned if row["factors"].get(name) == level]
        for name, levels in FACTORS.items()
        for level in levels
    } | {"published tables": [row for row in planned if not row["factors"]]}
    headers = "count", "stock / bound", "stock / ours", "stock is as good", "it does not fit"
    headers += ("gain from placement",)
    first, gains = GOALS[0], _ratios(planned, GOALS[0], "ours")
    return {
        "study_goals": markdown(("goal", *headers), (_line(g, planned, g) for g in GOALS)),
        "study_factors": markdown(
            ("instances", *headers), (_line(k, some, first) for k, some in groups.items() if some)
        ),
        "stock_by_size": _by_size(rows),
        "study_headline": (
            f"**By TorchRec's own estimate** of the busiest rank, on {len(planned)} instances, "
            f"stock takes {stats.gmean(gains):.2f} times as long (geometric mean), and ties on "
            f"{sum(gain <= TIE for gain in gains)}.\n"
        ),
    }


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(9, 3), layout="constrained")
    designed = [row for row in rows if "goals" in row and row["factors"]]
    for axes, (name, levels) in zip(
        figure.subplots(1, len(FACTORS), sharey=True), FACTORS.items(), strict=True
    ):
        for place, level in enumerate(levels):
            ratios = _ratios(
                [r for r in designed if r["factors"][name] == level], GOALS[0], "bound"
            )
            spread = place + np.linspace(-0.15, 0.15, len(ratios))
            axes.scatter(spread, ratios, s=16, color=COLOURS[0])
        axes.set_xticks(range(len(levels)), map(str, levels))
        axes.set(xlabel=name, yscale="log")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter("{x:g}")
        axes.axhline(1, color="black", linewidth=1)
        axes.spines[["top", "right"]].set_visible(False)
    figure.axes[0].set_ylabel("stock's max_rank / bound")
    figure.savefig(path, dpi=110)
