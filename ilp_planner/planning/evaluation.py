"""Rates a plan from any planner against our bound."""

from contextlib import suppress
from dataclasses import replace

from torchrec.distributed.types import ShardingPlan

from ilp_planner.analysis.repricing import doubts_of
from ilp_planner.planning.checking import check_plan, rate_as_given
from ilp_planner.planning.growth import stretched
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.planning.restart import with_goal_of
from ilp_planner.planning.solving import solve_catalog, with_plans
from ilp_planner.problem.data import chosen_kernels
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.rating import Rating, rating_of, with_request
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.problem.variations import first_goal_only
from ilp_planner.solver.search import find_plan
from ilp_planner.solver.starting import Search


def evaluate(
    request: Request, plan: ShardingPlan, search: Search, known: PlanResult | None = None
) -> tuple[Rating, list[str]]:
    """Returns the rating, and the findings. A `known` result for the same problem gives the bound.

    A valid plan's own options count towards the bound, even where the search would not offer them.
    """
    catalog = catalog_of(request)
    problem = problem_of(request, catalog)
    if known and request.keeps_saved_goal:
        problem = with_goal_of(problem, known.problem)
    request = replace(request, objective=problem.objective, proposers=())
    checked = check_plan(catalog, problem, plan, request.budgets)
    covered, starts = checked.problem if checked.valid_plans else problem, checked.valid_plans
    bound: float | None = None
    if known and known.problem == covered:
        bound = cost_and_bound(known)[1]
    else:
        with suppress(NoPlanError, OutOfTimeError):
            if request.is_widened:
                wide = solve_catalog(request, catalog, problem, search)
                covered, starts = with_plans(request, wide.catalog, wide.solution.problem, [plan])
            bound = find_plan(first_goal_only(covered), search, starts).bound
    if checked.plan is not None:
        doubts = doubts_of(request.profile, problem, chosen_kernels(checked.problem, checked.plan))
        return with_request(rate_as_given(catalog, checked, plan, bound), request), doubts
    # Its tables may only have grown. Then the same layout has figures, at the new sizes.
    grown = check_plan(catalog, problem, stretched(shardings_of(plan), problem))
    faults = list(dict.fromkeys((*checked.faults, *grown.faults)))
    return rating_of(grown.problem, grown.plan, faults, bound), doubts_of(request.profile, problem)
