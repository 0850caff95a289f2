"""The third step of the pipeline, which finds the best plan or says why there is none."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read.validation import stray_constraints
from ilp_planner.analysis.diagnosis import diagnosed
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.what_if import probe
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.fixes import request_fixes
from ilp_planner.planning.pricing import (
    catalog_of,
    problem_of,
)
from ilp_planner.planning.proposals import propose_plans
from ilp_planner.planning.replanning import must_lose_checkpoints
from ilp_planner.planning.request import Request, search_for
from ilp_planner.planning.wider_search import widen
from ilp_planner.problem.data import Plan, Problem, device_tier, offloads_by_choice
from ilp_planner.problem.errors import NoPlanError
from ilp_planner.problem.variations import with_options
from ilp_planner.solver.search import Solution, insist_on_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list, format_ranks


@dataclass(frozen=True)
class Solved:
    """A plan that is not checked yet.

    Attributes:
        request, catalog: As they were solved, with a restart's previous plan and any wider options.
        is_reused: It is the request's saved plan.
        findings: What the user should know of that saved plan.
    """

    request: Request
    catalog: Catalog
    solution: Solution
    is_reused: bool = False
    findings: tuple[str, ...] = ()


def solve_catalog(
    request: Request,
    catalog: Catalog,
    problem: Problem,
    search: Search,
    starts: Sequence[Plan] = (),
) -> Solved:
    """`problem` is that of the catalog as given, and `starts` are plans for `build_problem`'s."""
    with search.log.phase("pricing"):
        proposed = propose_plans(request, catalog, problem, search.stop)
    try:
        if request.is_widened:
            grown, valid = with_plans(request, catalog, problem, proposed)
            valid = valid if grown.tables == problem.tables else []
            catalog, found = widen(request, catalog, problem, search, valid)
            problem, starts = problem_of(request, catalog), [*found, *starts]
        problem = _resident_if_served(problem, search)
        grown, valid = with_plans(request, catalog, problem, proposed)
        return Solved(request, catalog, insist_on_plan(grown, search, [*starts, *valid]))
    except NoPlanError as error:
        raise _explained(error, request, catalog, problem) from None


def problem_to_search(request: Request) -> Problem:
    """The finest cache factors lie around those that a rough search chooses, so that one is run."""
    problem, search = problem_of(request, catalog := catalog_of(request)), search_for(request)
    if request.is_widened:
        problem = problem_of(request, widen(request, catalog, problem, search, [])[0])
    return _resident_if_served(problem, search)


def _resident_if_served(problem: Problem, search: Search) -> Problem:
    """Serving offloads only where HBM is short, since a miss's latency is in no estimate."""
    if not problem.is_serving:
        return problem
    resident = with_options(problem, lambda _, option: not offloads_by_choice(option))
    if probe(resident, search.stop.step(search.stop.work)) != "plan":
        return problem
    return replace(resident, search_space=f"{problem.search_space}, without offloading")


def with_plans(
    request: Request, catalog: Catalog, problem: Problem, plans: Sequence[ShardingPlan]
) -> tuple[Problem, list[Plan]]:
    """Returns those of the plans that are valid, and the problem with any options that they add.

    A proposer may invent options, such as larger caches.
    """
    valid: list[Plan] = []
    for plan in plans:
        checked = check_plan(catalog, problem, plan, request.budgets)
        if checked.valid_plans:
            problem, valid = checked.problem, [*valid, *checked.valid_plans]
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
    tier, notes = device_tier(problem.device), [error.detail] if error.detail else []
    full = [n for n, rank in enumerate(problem.ranks) if not getattr(rank, f"{tier}_bytes")]
    if full and getattr(problem.ranks[full[0]], f"reserved_{tier}_bytes"):
        notes.append(
            f"There is no {tier.upper()} for tables on rank {format_ranks(full)} after the storage "
            f"reservation ({compat.describe_reservation(request.reservation)}). Reserve less."
        )
    notes += stray_constraints(request.constraints, catalog.model.facts)
    error = NoPlanError(str(error), detail="\n".join(notes))
    return diagnosed(error, problem, partial(request_fixes, request, catalog, problem))
