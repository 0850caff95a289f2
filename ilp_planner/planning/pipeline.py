"""Plans a model. Each step is a function from frozen data to frozen data."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read.model import read_model
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.adapter.write.options import decode, sharding_plan
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.garbage import collecting_rarely
from ilp_planner.planning.pricing import check_pricing_time, price_model, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.planning.restart import resume
from ilp_planner.planning.review import review
from ilp_planner.planning.solving import Solved, solve_catalog
from ilp_planner.problem.data import Plan
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.rating import GroupRating
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.solver.search import Solution, check, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class PlannedModel:
    """A checked plan, in our form and in TorchRec's, with what it was made from.

    Attributes:
        options: The chosen options, with the rank of each shard set.
        is_reused: It is the request's saved plan, unchanged.
        findings: What the user should be warned of.
        groups: The best plan found for each size of sharding group, if groups were asked for.
    """

    request: Request
    catalog: Catalog
    result: PlanResult
    options: list[ShardingOption]
    plan: ShardingPlan
    is_reused: bool = False
    findings: tuple[str, ...] = ()
    groups: tuple[GroupRating, ...] = ()


@collecting_rarely()
def plan_model(request: Request, search: Search, starts: Sequence[Plan] = ()) -> PlannedModel:
    """Reads, prices, solves, checks, writes and reviews. `search` says when to stop.

    `starts` are plans for the options of `build_problem`. With any, the deadline lets pricing
    finish, so that a plan in hand is not lost.
    """
    log, stop = search.log, None if starts else search.stop
    log.report("pricing", request.objective.minimize)
    with log.phase("pricing"):
        model = read_model(request, partial(check_pricing_time, stop) if stop else None)
        catalog = price_model(request, model, stop)
        problem = problem_of(request, catalog)
    solved = (resume if request.saved else solve_catalog)(request, catalog, problem, search, starts)
    return finish(solved, search)


def finish(solved: Solved, search: Search) -> PlannedModel:
    """Checks, writes and reviews a plan that the solver found, or that was picked otherwise."""
    request, catalog, solution, log = solved.request, solved.catalog, solved.solution, search.log
    result = check(solution, search)
    with log.phase("decoding"):
        options = decode(catalog, solution.problem, solution.plan)
        plan = sharding_plan(options, request.topology, solution.problem)
    planned = PlannedModel(request, catalog, result, options, plan, solved.is_reused)
    if request.callbacks and options:
        planned = _after_callbacks(planned, solution.bound, search)
    findings = *solved.findings, *review(request, catalog, planned.result, search.stop.deadline)
    log.report("done", result.goal, *cost_and_bound(planned.result))
    return replace(planned, result=log.added_to(planned.result), findings=findings)


def _after_callbacks(planned: PlannedModel, bound: float, search: Search) -> PlannedModel:
    """Callbacks may change anything, so what they return is priced and checked again."""
    request, problem, options = planned.request, planned.result.problem, planned.options
    before = shardings_of(planned.plan)
    for callback in request.callbacks:
        options = callback(options)
    options = keep_caches_apart(options, problem)
    plan = sharding_plan(options, request.topology, problem)
    planned = replace(planned, options=options, plan=plan)
    if shardings_of(planned.plan) == before:
        return planned
    checked = check_plan(planned.catalog, problem, planned.plan, request.budgets)
    if checked.plan is None or checked.faults:
        faults = format_list(checked.faults, 5)
        raise InvalidInputError(f"The callbacks made the plan invalid: {faults}.")
    if checked.problem != problem:  # The bound must cover the options that they added.
        bound = find_plan(checked.problem, search, [checked.plan]).bound
    result = check(Solution(checked.problem, checked.plan, bound), search)
    return replace(planned, result=result, is_reused=False)
