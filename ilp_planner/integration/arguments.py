"""Checks the arguments that the planner and the plug-ins have in common."""

from typing import Any

from ilp_planner.adapter.read.demand import Traffic, checked_traffic
from ilp_planner.files.profiles import ProfileLike, as_profile
from ilp_planner.planning.request import Settings
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective, SolverOptions
from ilp_planner.problem.validation import require_timeout, typed


def checked_settings(
    timeout_seconds: float | None,
    objective: Objective | None,
    rules: PlacementRules | None,
    solver: SolverOptions | None,
    profile: ProfileLike | None,
    traffic: Traffic | None,
    **others: Any,
) -> Settings:
    """`others` are further fields. The objective's first goal may still be unstated."""
    require_timeout(timeout_seconds)
    return Settings(
        timeout_seconds=timeout_seconds,
        objective=typed("objective", objective, Objective) or Objective(),
        rules=typed("rules", rules, PlacementRules) or PlacementRules(),
        solver=typed("solver", solver, SolverOptions) or SolverOptions(),
        profile=as_profile(profile),
        traffic=checked_traffic(traffic),
        **others,
    )
