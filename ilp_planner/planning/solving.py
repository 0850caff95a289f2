"""The third step of the pipeline, which finds the best plan or says why there is none."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.price.foreign import price_plan
from ilp_planner.analysis.diagnosis import diagnosed
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.planning.pricing import (
    problem_of,
    reprice,
)
from ilp_planner.planning.proposals import propose_plans
from ilp_planner.planning.replanning import must_lose_checkpoints
from ilp_planner.planning.request import NO_HOOKS, Hooks, Request
from ilp_planner.planning.wider_search import widen
from ilp_planner.problem.data import Plan, Problem, device_tier
from ilp_planner.problem.errors import NoPlanError
from ilp_planner.problem.wording import format_list, format_ranks
from ilp_planner.solver.search import Solution, insist_on_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule


def solve_catalog(
    request: Request, catalog: Catalog, problem: Problem, search: Search, hooks: Hooks = NO_HOOKS
) -> tuple[Catalog, Solution]:
    """Returns the solution, and the catalog with every option that was searched.

    `problem` is that of the catalog as given.
    """
    with search.log.phase("pricing"):
        proposed = propose_plans(hooks, catalog, problem, search.stop)
    known: Sequence[Plan] = hooks.starts
    try:
        if request.is_widened:
            grown, starts = with_plans(request, catalog, problem, proposed)
            starts = starts if grown.tables == problem.tables else []
            wider, found = widen(request, catalog, problem, search, starts)
            known = [*found, *known]
            if wider is not catalog:
                catalog, problem = wider, problem_of(request, wider)
        grown, starts = with_plans(request, catalog, problem, proposed)
        return catalog, insist_on_plan(grown, search, [*known, *starts])
    except NoPlanError as error:
        raise _explained(error, request, catalog, problem) from None


def with_plans(
    request: Request, catalog: Catalog, problem: Problem, plans: Sequence[ShardingPlan]
) -> tuple[Problem, list[Plan]]:
    """Returns those of the plans that are valid, and the problem with any options that they add.

    A proposer may invent options, such as larger caches.
    """
    valid = []
    for plan in plans:
        priced = price_plan(catalog, problem, plan, request.budgets)
        if priced.plan is not None and not priced.faults:
            problem = priced.problem
            valid.append(priced.plan)
    return problem, valid


def _explained(
    error: NoPlanError, request: Request, catalog: Catalog, problem: Problem
) -> NoPlanError:
    if request.previous is not None and request.keep_checkpoints:
        free = problem_of(replace(request, keep_checkpoints=False), catalog)
        stop = StoppingRule(TUNING.diagnosis_work)
        if names := must_lose_checkpoints(free, request.previous, catalog.model, stop):
            return NoPlanError(
                "No plan exists in which all optimizer checkpoints of the previous plan load. "
                "There is one if these tables change between fused and dense, or change their "
                f"column width: {format_list(names, 20)}. Pass keep_checkpoints=False, and "
                "start their optimizer state afresh."
            )
    tier = device_tier(problem.device)
    full = [n for n, rank in enumerate(problem.ranks) if not getattr(rank, f"{tier}_bytes")]
    if full and getattr(problem.ranks[full[0]], f"reserved_{tier}_bytes"):
        note = (
            f"There is no {tier.upper()} for tables on rank {format_ranks(full)} after the storage "
            f"reservation ({compat.describe_reservation(request.reservation)}). Reserve less."
        )
        error = NoPlanError(str(error), detail=note)
    return diagnosed(error, problem, partial(reprice, request, catalog))
