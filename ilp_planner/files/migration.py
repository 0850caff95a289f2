"""Brings a plan file of an earlier version up to the newest. Nothing else knows of versions.

Versions 2, 3 and 4 only added fields, whose defaults mean what the earlier versions did. So a
problem needs no change, and a plan only where a release counted a figure in another way.
"""

from collections.abc import Mapping
from typing import Any

from ilp_planner.problem.checker import find_malformed
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.goals import MOVED_BYTES
from ilp_planner.problem.result import figures_of

FORMAT_VERSION = 4


def migrated(
    version: int, stated: Mapping[str, Any], problem: Problem, plan: Plan
) -> dict[str, Any]:
    """Returns the figures that the newest version states differently.

    Before version 4, a table that only got another cache size could count as moved. A bound on
    moved bytes that was proved by that count does not hold, and is dropped.
    """
    if version == FORMAT_VERSION or find_malformed(problem, plan):
        return {}
    pairs = zip(problem.tables, plan, strict=True)
    resized = sum(
        table.move_bytes for table, at in pairs if table.stays_at(at) and at != table.stay
    )
    if not resized:
        return {}
    result = figures_of(problem, plan, 0)
    if stated["moved_bytes"] != result.moved_bytes + resized:
        return {}
    names = ["moved_bytes"]
    if result.goal == MOVED_BYTES.name:
        names += ["objective_bytes", "lower_bound_bytes", "gap", "status"]
    return {name: getattr(result, name) for name in names}
