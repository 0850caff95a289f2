"""Prices a saved problem or plan by another profile, which needs no torch."""

from collections.abc import Iterable
from dataclasses import replace

from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.step_prices import pricer_for, with_profile
from ilp_planner.files.profiles import ProfileLike, as_profile
from ilp_planner.problem.data import Problem, chosen_kernels
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.result import PlanResult, cost_and_bound, figures_of


def doubts_of(
    profile: MachineProfile | None, problem: Problem, kernels: Iterable[str] = (), device: str = ""
) -> list[str]:
    """Finds each way in which the profile is a poor guide to a plan with these kernels.

    `device` is the kind that runs the plan, if it is priced as another.
    """
    if profile is None:
        return []
    return list(pricer_for(problem, profile).doubts(device or problem.device, sorted(set(kernels))))


def priced_by(problem: Problem, profile: MachineProfile) -> Problem:
    if problem.conditions and (name := problem.conditions.cost_model):
        raise InvalidInputError(
            f"These times are from the cost model {name}, and the profile {profile.name} would "
            "replace them. Leave the profile out, or give the planner both."
        )
    return with_profile(problem, profile)


def repriced(problem: Problem, given: ProfileLike | None, kernels: Iterable[str] = ()) -> Problem:
    """Returns the problem with the profile's step prices, or as it is if there is no profile."""
    if (profile := as_profile(given)) is None:
        return problem
    problem = priced_by(problem, profile)
    warn(*doubts_of(profile, problem, kernels))
    return problem


def repriced_result(result: PlanResult, given: ProfileLike | None) -> PlanResult:
    """Returns the same plan's figures. A bound that rests on the old step prices is dropped."""
    if given is None:
        return result
    problem = repriced(result.problem, given, chosen_kernels(result.problem, result.placements))
    objective = problem.objective
    is_counted = problem.replicas or STEP_TIME.name in (objective.minimize, *objective.limits)
    if problem != result.problem and is_counted:
        return figures_of(problem, result.placements)
    fresh = figures_of(problem, result.placements, cost_and_bound(result)[1])
    return replace(result, problem=problem, step_ms=fresh.step_ms)
