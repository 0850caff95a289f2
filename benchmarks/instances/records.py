"""Improves and checks the best plans and bounds that are known."""

import math
from collections.abc import Iterator
from dataclasses import asdict, replace

from benchmarks.instances import Record
from ilp_planner import InvalidInputError, OutOfTimeError, Problem, SolverOptions, rate_plan, solve

TOLERANCE = 1e-6


def improved(problem: Problem, record: Record | None, options: SolverOptions) -> Record | None:
    """Solves the problem, and keeps the better plan and the higher bound."""
    try:
        result = solve(problem, solver=options)
    except (OutOfTimeError, InvalidInputError):  # The plain model may be too slow, or too large.
        return record
    cost, bound = result.objective_ms or 0.0, result.lower_bound_ms or 0.0
    record = record or Record(result.goal, cost, bound, asdict(options), result.placements)
    if cost < record.cost:
        record = replace(record, cost=cost, placements=result.placements)
    return replace(record, bound=bound, proof=asdict(options)) if bound > record.bound else record


def faults_of(problem: Problem, record: Record, prove: bool) -> Iterator[str]:
    """Rates the plan afresh. With `prove`, it also runs the bound's proof again."""
    rating = rate_plan(problem, record.placements)
    yield from rating.faults
    if not math.isclose(rating.cost or 0, record.cost, rel_tol=TOLERANCE):
        yield f"its plan costs {rating.cost} ms, and not {record.cost}"
    if record.bound > record.cost * (1 + TOLERANCE):
        yield f"its bound of {record.bound} ms is above its plan's {record.cost}"
    elif prove:
        proved = solve(problem, solver=SolverOptions(**record.proof)).lower_bound_ms or 0
        if proved < record.bound * (1 - TOLERANCE):
            yield f"its proof gives a bound of {proved} ms, and not {record.bound}"
