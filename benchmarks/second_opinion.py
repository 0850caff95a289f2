"""Solves the textbook model with another solver, to check our optima and bounds."""

import dataclasses
from collections.abc import Iterator
from functools import partial

from benchmarks.runner import Job, Row, markdown
from benchmarks.scip import solve_textbook
from benchmarks.study import draw_factors
from benchmarks.workloads import generate
from ilp_planner import NoPlanError, Objective, SolverOptions, solve
from ilp_planner.planning.pricing import build_problem

TOLERANCE = 1e-5


def _compare(seed: int, tables: int, ranks: int, seconds: float) -> Row:
    case = generate(seed, **{**draw_factors(seed), "tables": tables, "ranks": ranks})
    objective = Objective(("max_rank", "critical_path")[seed % 2], then=())
    problem = dataclasses.replace(build_problem(case.request()), objective=objective)
    status, cost = solve_textbook(problem, seconds)
    try:
        result = solve(problem, timeout_seconds=seconds, solver=SolverOptions(gap=0, work=seconds))
    except NoPlanError:
        return {"theirs": status, "ours": "no plan", "contradiction": cost is not None}
    ours, bound = result.objective_ms or 0, result.lower_bound_ms or 0
    under_bound = cost is not None and cost < bound * (1 - TOLERANCE)
    over_ours = status == "OPTIMAL" and (cost or 0) > ours * (1 + TOLERANCE)
    contradiction = under_bound or over_ours or status == "INFEASIBLE"
    return {
        "theirs": status,
        "ours": result.status,
        "their_cost": cost,
        "our_cost": ours,
        "bound": bound,
        "contradiction": contradiction,
    }


def jobs(count: int, sizes: tuple[tuple[int, int], ...], seconds: float) -> Iterator[Job]:
    for tables, ranks in sizes:
        for seed in range(count):
            yield Job(
                {"tables": tables, "ranks": ranks, "seed": seed},
                partial(_compare, seed, tables, ranks, seconds),
            )


def summary(rows: list[Row]) -> str:
    lines = []
    for size in dict.fromkeys((row["tables"], row["ranks"]) for row in rows):
        some = [row for row in rows if (row["tables"], row["ranks"]) == size]
        proved = [row for row in some if row["theirs"] == "OPTIMAL"]
        same = sum(
            abs(row.get("our_cost", 0) / row["their_cost"] - 1) < TOLERANCE for row in proved
        )
        none = sum(row["theirs"] == "INFEASIBLE" and row["ours"] == "no plan" for row in some)
        lines.append(
            (*size, len(some), len(proved), same, none, sum(row["contradiction"] for row in some))
        )
    return markdown(
        (
            "tables",
            "ranks",
            "problems",
            "SCIP proves an optimum",
            "ours is the same",
            "both prove no plan",
            "contradictions",
        ),
        lines,
    )
