"""Holds the figures that a plan file states against those that its plan and prices give."""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from typing import Any

from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.result import (
    OPTIMAL_GAP,
    PlanResult,
    cost_and_bound,
    exceeds,
    relative_gap,
)

Stated = Mapping[str, Any]
"""The fields of a `PlanResult`, as a file has them."""

_NOT_COMPUTED = ("problem", "placements", "reproducible", "phase_seconds", "history")
_FROM_THE_BOUND = ("status", "gap", "lower_bound_ms", "lower_bound_bytes")


def _stated(stated: Stated, figure: str, result: PlanResult) -> float:
    return stated[f"{figure}_{'ms' if goal_named(result.goal).is_time else 'bytes'}"] or 0


def _is_same(stated: Any, actual: Any) -> bool:
    if isinstance(stated, int | float) and isinstance(actual, float):
        return math.isclose(stated, actual, rel_tol=1e-9, abs_tol=1e-12)
    return bool(stated == actual)


def false_bound(stated: Stated, result: PlanResult) -> str | None:
    """Says so if the file's bound is one that its own plan refutes."""
    cost, bound = cost_and_bound(result)[0], _stated(stated, "lower_bound", result)
    if exceeds(bound, cost):
        return f"the file's lower bound, {bound:.6g}, is above the plan's own {cost:.6g}"
    return f"the file's lower bound, {bound:.6g}, is negative" if bound < 0 else None


def trusted_bound(stated: Stated, result: PlanResult) -> float:
    """Returns the file's bound, or the one that its gap implies where that is lower."""
    cost, bound = _stated(stated, "objective", result), _stated(stated, "lower_bound", result)
    gap = stated["gap"]
    return max(0, cost * (1 - gap)) if gap > relative_gap(cost, bound) + 1e-9 else bound


def is_status_true(stated: Stated, result: PlanResult) -> bool:
    """The file does not have the gap that was asked for, so only `optimal` can be told apart."""
    is_unedited = _is_same(_stated(stated, "objective", result), cost_and_bound(result)[0])
    return is_unedited and (stated["status"] == "optimal") == (result.gap <= OPTIMAL_GAP)


def false_claims(stated: Stated, result: PlanResult) -> Iterator[str]:
    """Yields a sentence for each wrong figure. `result` has them afresh, without a bound."""
    for field in dataclasses.fields(result):
        if field.name in stated and field.name not in (*_NOT_COMPUTED, *_FROM_THE_BOUND):
            yield from _differences(field.name, stated[field.name], getattr(result, field.name))
    unused = "lower_bound_bytes" if goal_named(result.goal).is_time else "lower_bound_ms"
    yield from _differences(unused, stated[unused], None)
    if fault := false_bound(stated, result):
        yield fault
        return
    gap = relative_gap(*(_stated(stated, name, result) for name in ("objective", "lower_bound")))
    yield from _differences("gap", stated["gap"], gap)
    if (stated["status"] == "optimal") != (gap <= OPTIMAL_GAP):
        yield f"the file gives status as {stated['status']}, and the gap is {gap:.6g}"


def _differences(name: str, stated: Any, actual: Any) -> Iterator[str]:
    if isinstance(actual, tuple) and len(stated) != len(actual):
        yield f"the file gives {name} for {len(stated)} ranks, and there are {len(actual)}"
    elif isinstance(actual, tuple):
        for rank, (given, right) in enumerate(zip(stated, actual, strict=True)):
            for part in (field.name for field in dataclasses.fields(right)):
                label = f"{part} in {name} of rank {rank}"
                yield from _differences(label, getattr(given, part), getattr(right, part))
    elif not _is_same(stated, actual):
        yield f"the file gives {name} as {stated!r}, and the plan's is {actual!r}"
