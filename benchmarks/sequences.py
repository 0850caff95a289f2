"""Prices DLRMv4 under stock's plan, its authors' placements and ours. No step is run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import product

from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import GIB
from ilp_planner import Goals, Setup
from ilp_planner.commands.demo import DLRM_V4_CLUSTERS, compare_on_dlrm_v4


def _run(setup: Setup) -> Row:
    found = compare_on_dlrm_v4(setup, Goals())
    fields = "cost", "peak_hbm_bytes", "gap", "overloads", "faults"
    plans = {one.name: {name: getattr(one, name) for name in fields} for one in found.contenders}
    return {"goal": found.goal, "plans": plans}


def jobs(quick: bool) -> Iterator[Job]:
    cases = list(product((True, False), DLRM_V4_CLUSTERS.values()))
    for dedup, setup in cases[:1] if quick else cases:
        key = {"dedup": dedup, "ranks": setup.ranks}
        free = replace(setup, profile="h100", index_dedup=dedup, keep_training=False)
        yield Job(key, partial(_run, free))


def tables(rows: list[Row]) -> dict[str, str]:
    def cell(plan: Row) -> str:
        if plan["cost"] is None:
            return "no plan"
        marks = "§" * bool(plan["overloads"]) + "†" * bool(plan["faults"])
        return f"{plan['cost']:.1f} / {plan['peak_hbm_bytes'] / GIB:.0f}{marks}"

    lines = [
        (
            "on" if row["dedup"] else "off",
            row["ranks"],
            *map(cell, row["plans"].values()),
            f"{row['plans']['ilp-planner']['gap']:.2%}",
        )
        for row in rows
    ]
    return {"sequences": markdown(("dedup", "ranks", *rows[0]["plans"], "proved gap"), lines)}
