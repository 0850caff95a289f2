"""Rates a plan from any planner against our bound."""

from contextlib import suppress
from dataclasses import replace
from math import nan

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.foreign import price_plan, rate_as_given
from ilp_planner.analysis.repricing import warn_of_doubts
from ilp_planner.planning.growth import price_stretched
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.planning.restart import with_goal_of
from ilp_planner.planning.solving import solve_catalog, with_plans
from ilp_planner.problem.data import choices_of
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.rating import Rating, rate_plan
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.problem.variations import first_goal_only
from ilp_planner.solver.search import find_plan
from ilp_planner.solver.starting import Search


def evaluate(
    request: Request, plan: ShardingPlan, search: Search, known: PlanResult | None = None
) -> Rating:
    """If `known` is a result for the same problem, its bound is used and nothing is searched.

    A valid plan's own options count towards the bound, even where the search would not offer them.
    """
    catalog = catalog_of(request)
    problem = problem_of(request, catalog)
    if known and request.keeps_saved_goal:
        problem = with_goal_of(problem, known.problem)
    request = replace(request, objective=problem.objective)
    priced = price_plan(catalog, problem, plan, request.budgets)
    starts = [priced.plan] if priced.plan is not None and not priced.faults else []
    covered = priced.problem if starts else problem
    bound: float | None = None
    if known and known.problem == covered:
        bound = cost_and_bound(known)[1]
    else:
        with suppress(NoPlanError, OutOfTimeError):
            if request.is_widened:
                catalog, wide = solve_catalog(request, catalog, problem, search)
                covered, starts = with_plans(request, catalog, wide.problem, [plan])
            bound = find_plan(first_goal_only(covered), search, starts).bound
    chosen = choices_of(priced.problem, priced.plan) if priced.plan else ()
    warn_of_doubts(request.profile, problem, (option.kernel for _, option, _ in chosen))
    rating = rate_as_given(catalog, priced, plan, bound)
    if priced.plan is None:
        grown = price_stretched(catalog, problem, shardings_of(plan))
        if grown.plan is not None:  # These are the figures of the same layout, at the new sizes.
            faults = dict.fromkeys((*priced.faults, *grown.faults))
            return rate_plan(grown.problem, grown.plan, list(faults), bound)
        return replace(rating, max_rank_ms=nan, critical_path_ms=nan, peak_hbm_bytes=nan)
    return rating
