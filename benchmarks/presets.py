"""Prices stock's plan and ours by the `h100` preset. No step is run."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from statistics import median

from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import Case
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.request import search_for
from ilp_planner.planning.stock import rate_stock, run_stock

PROFILE = "h100"


def _run(case: Case, with_stock: bool) -> Row:
    row: Row = {}
    for name, keep_training in (("free", False), ("default", True)):
        request = case.request(objective=None, profile=PROFILE, keep_training=keep_training)
        start = time.perf_counter()
        planned = plan_model(request, search_for(request))
        result, seconds = planned.result, time.perf_counter() - start
        row[name] = {"step_ms": result.step_ms, "gap": result.gap, "seconds": seconds}
    if with_stock:
        stock = rate_stock(run_stock(request, 300), request, planned.catalog)
        fields = "step_ms", "seconds", "faults", "changes_training"
        row["stock"] = {name: getattr(stock, name) for name in fields}
    return row


def jobs(cases: Sequence[Case], stock_up_to: int) -> Iterator[Job]:
    for case in cases:
        with_stock = len(case.tables) * case.ranks <= stock_up_to
        yield Job({"case": case.name}, partial(_run, case, with_stock))


def marks(plan: Row) -> str:
    return "†" * bool(plan["faults"]) + "‡" * bool(plan["changes_training"])


def tables(rows: Sequence[Row]) -> dict[str, str]:
    lines, gains = [], []
    for row in rows:
        ours, stock, beside = row["default"], row.get("stock"), ("not run", "", "")
        if stock:
            gains.append(stock["step_ms"] / ours["step_ms"])
            cost = f"{stock['step_ms']:.2f}{marks(stock)}"
            beside = cost, f"{gains[-1]:.2f}", f" / {stock['seconds']:.0f}"
        figures = f"{ours['step_ms']:.2f}", f"{row['free']['step_ms']:.2f}", beside[1]
        proof = f"{ours['gap']:.1%}", f"{ours['seconds']:.0f}{beside[2]}"
        lines.append((row["case"], beside[0], *figures, *proof))
    headers = "case", "stock", "ours", "ours, free", "stock / ours", "proved gap"
    largest = max(rows, key=lambda row: row.get("stock", {}).get("seconds", 0))
    return {
        "presets": markdown((*headers, "seconds to plan: ours / stock"), lines),
        "presets_headline": (
            f"**Estimated for H100s**, on {len(gains)} cases from published table lists, stock's "
            f"step is {median(gains):.2f} times ours at the median, and from {min(gains):.2f} to "
            f"{max(gains):.2f}. Where stock plans longest, it takes "
            f"{largest['stock']['seconds']:.0f} s and we take "
            f"{largest['default']['seconds']:.0f}.\n"
        ),
    }
