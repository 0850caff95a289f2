"""How far from optimal is the stock planner, and when? And what does each part of ours add?"""

import contextlib
import dataclasses
import math
import random
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from matplotlib.figure import Figure

from benchmarks.peers import figures
from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import Case, generate
from ilp_planner import NoPlanError, OutOfTimeError, Problem, SolverOptions
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.request import search_for
from ilp_planner.planning.stock import run_stock
from ilp_planner.problem.data import Plan
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.variations import first_goal_only
from ilp_planner.report.plots import COLOURS
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.bounder import Bounder
from ilp_planner.solver.bound.cp_sat import CpSatBound
from ilp_planner.solver.bound.exhaustive import Exhaustive
from ilp_planner.solver.improve.assigner import Assigner
from ilp_planner.solver.improve.local_search import LocalSearch
from ilp_planner.solver.search import check, find_plan
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.starting import start_search

STOCK_SECONDS = 20
ESTIMATES = ("max_rank_ms", "critical_path_ms")
FACTORS = {
    "pressure": (0.3, 0.7, 0.95, 1.3, 2.5),
    "tables": (8, 14, 24),
    "ranks": (4, 8, 16),
    "skew": (0.5, 1.5, 2.5),
}
ABLATIONS: dict[str, Callable[[], Any]] = {
    "all of it": contextlib.nullcontext,
    "the first plan only": lambda: patch.object(
        Stage, "_run_round", lambda *given: given[-1].count(1e9)
    ),
    "no option placed": lambda: patch.object(CpSatBound, "_place_more", lambda *_: False),
    "no branch and bound": lambda: patch.object(Bounder, "_branch", lambda *given: given[3]),
    "no exhaustive search": lambda: patch.object(
        Exhaustive, "run", lambda self, *_: setattr(self, "can_gain", False)
    ),
    "no annealing": lambda: patch.object(Annealer, "free_tables", lambda *_: 0),
    "no assignments": lambda: patch.object(Assigner, "_add", lambda *_: None),
    "no local search": lambda: patch.object(
        LocalSearch,
        "improve",
        lambda self, packing, _enough, stop, *_: self.offer(packing, stop),
    ),
}


def draw_factors(seed: int) -> Row:
    rng = random.Random(seed)
    return {name: rng.choice(levels) for name, levels in FACTORS.items()}


def _solve(problem: Problem, starts: tuple[Plan, ...] = ()) -> Row:
    search = start_search(len(problem.tables), len(problem.ranks), SolverOptions())
    try:
        return figures(check(find_plan(problem, search, starts), search))
    except (NoPlanError, OutOfTimeError) as error:
        return {"impossible": isinstance(error, NoPlanError)}


def _default_call(case: Case) -> Row | None:
    """Unlike `_solve`, it minimises the critical path."""
    request = case.request(objective=None, timeout_seconds=None)
    try:
        result = plan_model(request, search_for(request)).result
    except (NoPlanError, OutOfTimeError):
        return None
    return {**figures(result), "goal": result.goal}


def instance(seed: int, ablate: bool = False) -> Row:
    case = generate(seed, **draw_factors(seed))
    request = case.request()
    catalog = catalog_of(request)
    problem = problem_of(request, catalog)
    untied = first_goal_only(problem)
    stock = run_stock(request, STOCK_SECONDS)
    row = {
        **draw_factors(seed),
        "ours": _solve(problem),
        "default_call": _default_call(case),
        "stock": None,
        "stock_stopped": stock.stopped,
    }
    priced = check_plan(catalog, untied, stock.plan, ()) if stock.plan else None
    if priced and priced.plan and not priced.faults:
        costs = PlanLoads(priced.problem, priced.plan)
        row["stock"] = {
            "max_rank_ms": costs.max_rank_ms(),
            "critical_path_ms": costs.critical_path_ms(),
        }
        pairs = zip(priced.problem.tables, priced.plan, strict=True)
        chosen = tuple(dataclasses.replace(t, options=(t.options[at.option],)) for t, at in pairs)
        start = tuple(dataclasses.replace(at, option=0) for at in priced.plan)
        row["replaced_ms"] = _solve(dataclasses.replace(untied, tables=chosen), (start,))[
            "max_rank_ms"
        ]
    for name, without in ABLATIONS.items() if ablate else ():
        with without():
            row.setdefault("ablations", {})[name] = _solve(untied)
    return row


def jobs(count: int) -> Iterator[Job]:
    return (
        Job({"seed": seed}, partial(instance, seed, ablate=seed % 7 == 0)) for seed in range(count)
    )


def _ratios(rows: list[Row], field: str = "max_rank_ms", of: str = "ours") -> list[float]:
    return [
        row["stock"][field] / row[of][field] for row in rows if row["stock"] and field in row[of]
    ]


def _spread(values: list[float]) -> list[str]:
    return (
        [f"{x:.2f}" for x in np.percentile(values, (0, 25, 50, 75, 90, 100))]
        if values
        else [""] * 6
    )


def summary(rows: list[Row]) -> str:
    solved = [row for row in rows if "gap" in row["ours"]]
    gaps = [row["ours"]["gap"] for row in solved]
    groups = {"all": solved} | {
        f"{name} {level}": [row for row in solved if row[name] == level]
        for name, levels in FACTORS.items()
        for level in levels
    }
    lines = [
        (
            name,
            len(some),
            sum(not row["stock"] for row in some),
            *_spread(_ratios(some)),
            _spread(_ratios(some, "critical_path_ms"))[2],
        )
        for name, some in groups.items()
    ]
    both = [row for row in solved if row["stock"]]
    total = sum(math.log(row["stock"]["max_rank_ms"] / row["ours"]["max_rank_ms"]) for row in both)
    placing = sum(math.log(row["stock"]["max_rank_ms"] / row["replaced_ms"]) for row in both) / (
        total or 1
    )
    path = _ratios(solved, "critical_path_ms")
    impossible = sum(row["ours"].get("impossible", False) for row in rows)
    counts = {
        "We proved that {} have no plan.": impossible,
        "On {} we ran out of time.": len(rows) - len(solved) - impossible,
        "Stock was stopped by its time limit on {}.": sum(row["stock_stopped"] for row in rows),
        "It found a plan on {} where we did not.": sum(
            bool(row["stock"]) and "gap" not in row["ours"] for row in rows
        ),
    }
    exceptions = "".join(f" {words.format(count)}" for words, count in counts.items() if count)
    return "\n".join(
        [
            f"We found a plan for {len(solved)} of the {len(rows)} instances. Our proved gap has a "
            f"median of {np.median(gaps):.2%} and a maximum of {max(gaps):.2%}.{exceptions}\n",
            "Stock's max_rank over ours, on instances that have a plan:\n",
            markdown(
                (
                    "instances",
                    "count",
                    "stock finds none",
                    "min",
                    "25%",
                    "median",
                    "75%",
                    "90%",
                    "max",
                    "median, critical path",
                ),
                lines,
            ),
            f"Placing stock's own options with our solver gives {placing:.0%} of the gain, and "
            f"choosing other options gives the other {1 - placing:.0%} (of the logarithm of the "
            "gain, summed over instances). On the critical path, our max_rank plan is over 1% "
            "worse than stock's on "
            f"{sum(r < 0.99 for r in path)} of {len(path)} instances, at worst "
            f"{1 / min(path, default=1):.2f} times.\n",
            _default_call_summary(solved),
            _ablation_table([row["ablations"] for row in solved if "ablations" in row]),
        ]
    )


def _default_call_summary(rows: list[Row]) -> str:
    asked, rows = len(rows), [row for row in rows if row["default_call"]]
    calls = [row["default_call"] for row in rows]
    behind = [
        max(row["default_call"][field] / row["stock"][field] for field in ESTIMATES) - 1
        for row in rows
        if row["stock"]
    ]
    gains = [np.median(_ratios(rows, field, "default_call") or [math.nan]) for field in ESTIMATES]
    return (
        f"The default call found no plan for {asked - len(calls)} instances. "
        * (asked > len(calls))
        + f"Stock's median is {gains[0]:.2f} times the default call's max_rank, and "
        f"{gains[1]:.2f} times its critical path. "
        f"Its proved gap is under 3% on {sum(call['gap'] < 0.03 for call in calls)}, and at most "
        f"{max(call['gap'] for call in calls):.2%}. Stock is over 0.1% ahead on one of the two "
        f"estimates on {sum(share > 0.001 for share in behind)}, and by at most "
        f"{max([0, *behind]):.2%}.\n"
    )


def _ablation_table(runs: list[Row]) -> str:
    lines = []
    for name in ABLATIONS:
        pairs = [
            (one[name], one["all of it"])
            for one in runs
            if "gap" in one[name] and "gap" in one["all of it"]
        ]
        costs = [part["max_rank_ms"] / whole["max_rank_ms"] for part, whole in pairs] or [math.nan]
        gaps = [part["gap"] for part, _ in pairs] or [math.nan]
        lines.append(
            (
                name,
                f"{len(pairs)} of {len(runs)}",
                f"{np.mean(costs):.3f}",
                f"{max(costs):.3f}",
                f"{np.mean(gaps):.2%}",
            )
        )
    return markdown(("solver", "plans found", "mean cost", "worst cost", "mean proved gap"), lines)


def draw(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    for axes, field in zip(figure.subplots(1, 2, sharey=True), ESTIMATES, strict=True):
        for level, colour in zip(FACTORS["pressure"], COLOURS, strict=False):
            if ratios := _ratios([row for row in rows if row["pressure"] == level], field):
                axes.ecdf(ratios, color=colour, label=f"{level:g}")
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.axvline(1, color="black", linewidth=1)
        axes.set_xlabel(f"stock / ours, on estimated {field.removesuffix('_ms')}")
    figure.axes[0].set_ylabel("share of instances")
    axes.legend(title="weights / usable HBM", frameon=False)
    figure.savefig(path, dpi=110)
