"""Solves each instance by our default method, the plain CP-SAT model, a greedy packer and SCIP."""

import time
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.instances import contest, load_instance, load_records
from benchmarks.instances.records import TOLERANCE
from benchmarks.runner import Job, Row, markdown
from benchmarks.scip import solve_textbook
from ilp_planner import InvalidInputError, OutOfTimeError, Problem, SolverOptions, rate_plan, solve
from ilp_planner.problem.data import Plan
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.rules.resolve import resolve_rules
from ilp_planner.solver.greedy import Greedy
from ilp_planner.solver.plain.cp_sat import MOST_BINARIES
from ilp_planner.solver.plain.model import binaries_of

OURS, PLAIN, GREEDY, SCIP = "ilp-planner", "plain model", "greedy", "SCIP"
SIZES = {"up to 100": 100, "up to 300": 300, "up to 1,000": 1000, "up to 10,000": 10**4}
SIZES["more"] = 10**9
"""Classes of tables times ranks."""
PROVED = 0.001
ABOVE_BEST = "above the best known: median / worst"


def _solved(options: SolverOptions, seconds: float | None, name: str) -> Row:
    problem, start = load_instance(name), time.perf_counter()
    try:
        result = solve(problem, solver=options, timeout_seconds=seconds)
        row: Row = {"cost": result.objective_ms, "bound": result.lower_bound_ms}
    except OutOfTimeError:
        row = {"outcome": "no plan"}
    except InvalidInputError:
        if binaries_of(problem) <= MOST_BINARIES:
            raise
        row = {"outcome": "too large"}
    size = len(problem.tables) * len(problem.ranks)
    return {**row, "seconds": time.perf_counter() - start, "size": size}


def greedy(problem: Problem) -> Plan | None:
    packer = Greedy(problem, resolve_rules(problem), goal_named(problem.objective.minimize))
    return packer.plan(lambda plan: rate_plan(problem, plan).valid)


def _by_scip(seconds: float, name: str) -> Row:
    """SCIP shares only the textbook model with us, so its answer tests our records."""
    problem = load_instance(name)
    if len(problem.tables) * len(problem.ranks) > SIZES["up to 300"]:
        return {"outcome": "not run"}
    status, cost = solve_textbook(problem, seconds)
    return {"outcome": status, **({} if cost is None else {"cost": cost})}


def jobs(names: Sequence[str], seconds: float) -> Iterator[Job]:
    """The plain model gets `seconds`, and all of CP-SAT's searches. SCIP gets half as long."""
    portfolio = SolverOptions(method="cp_sat", work=10 * seconds, reproducible=False)
    planners = {
        OURS: partial(_solved, SolverOptions(), None),
        PLAIN: partial(_solved, portfolio, seconds),
        GREEDY: partial(contest.attempt, greedy),
        SCIP: partial(_by_scip, seconds / 2),
    }
    for name in names:
        for planner, work in planners.items():
            yield Job({"instance": name, "planner": planner}, partial(work, name))


def contradictions(rows: Sequence[Row]) -> list[str]:
    """Names the rows with a plan under a record's bound, or with a proof above its plan."""
    records, found = load_records(), []
    for row in rows:
        record, outcome = records[row["instance"]], row.get("outcome")
        bound = row.get("cost", 0) if outcome == "OPTIMAL" else row.get("bound", 0)
        is_under = row.get("cost", record.bound) < record.bound * (1 - 10 * TOLERANCE)
        if is_under or bound > record.cost * (1 + 10 * TOLERANCE) or outcome == "INFEASIBLE":
            found.append(f"{row['planner']} on {row['instance']}")
    return found


def size_class(size: int) -> str:
    return next(name for name, most in SIZES.items() if size <= most)


def spread(shares: Sequence[float]) -> str:
    return f"{np.median(shares):.1%} / {max(shares):.1%}" if shares else ""


def without_scip(rows: Sequence[Row]) -> list[Row]:
    """Returns the other planners' rows, always in one order."""
    return [row for planner in (OURS, PLAIN, GREEDY) for row in rows if row["planner"] == planner]


def _by_size(rows: Sequence[Row]) -> str:
    records, planners, lines = load_records(), contest.by_planner(rows), []
    for size in SIZES:
        names = [name for name, row in planners[OURS].items() if size_class(row["size"]) == size]
        for planner in (OURS, PLAIN) if names else ():
            own = [planners[planner][name] for name in names]
            found = [row for row in own if "cost" in row]
            over = [row["cost"] / records[row["instance"]].cost - 1 for row in found]
            lines.append(
                (
                    size,
                    planner,
                    f"{len(found)} of {len(own)}",
                    sum(row.get("outcome") == "too large" for row in own),
                    sum(1 - row["bound"] / row["cost"] <= PROVED for row in found),
                    spread(over),
                    f"{np.median([row['seconds'] for row in found]):.1f}" if found else "",
                )
            )
    headers = "tables x ranks", "method", "plans", "refused", "proved within 0.1%"
    return markdown((*headers, ABOVE_BEST, "median seconds"), lines)


def tables(rows: Sequence[Row]) -> dict[str, str]:
    records = {row["instance"]: None for row in rows}
    known = {name: record for name, record in load_records().items() if name in records}
    second = [row for row in rows if row["planner"] == SCIP and row["outcome"] != "not run"]
    optima = [row for row in second if row["outcome"] == "OPTIMAL"]
    same = sum(row["cost"] * contest.TIE >= known[row["instance"]].cost for row in optima)
    return {
        "methods": _by_size(rows),
        "second_opinion": (
            f"Of {len(second)} instances, SCIP proved an optimum on {len(optima)}. Our best plan "
            f"is within 0.1% of it on {same}. The records meet {len(contradictions(rows))} "
            "contradictions from any method.\n"
        ),
    }


def draw(rows: Sequence[Row], path: Path) -> None:
    names = {row["instance"] for row in rows}
    records = {name: record for name, record in load_records().items() if name in names}
    contest.draw_profile(without_scip(rows), records, path)
