"""Plans a model. Each step is a function from frozen data to frozen data."""

import warnings
from dataclasses import dataclass, replace
from functools import partial

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.price.foreign import price_plan
from ilp_planner.adapter.read import validation
from ilp_planner.adapter.read.model import read_model
from ilp_planner.adapter.risks import warn_of_risks
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.adapter.write.options import decode, sharding_plan
from ilp_planner.analysis.repricing import warn_of_doubts
from ilp_planner.planning.dedup import warn_of_dedup
from ilp_planner.planning.garbage import collecting_rarely
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pricing import check_pricing_time, price_model, problem_of
from ilp_planner.planning.replanning import warn_of_lost_checkpoints
from ilp_planner.planning.request import NO_HOOKS, Hooks, Request
from ilp_planner.planning.restart import resume
from ilp_planner.planning.solving import solve_catalog
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import InvalidInputError, PlanningWarning
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.problem.wording import format_list
from ilp_planner.solver.search import Solution, check, find_plan
from ilp_planner.solver.starting import Search


@dataclass(frozen=True)
class PlannedModel:
    """A checked plan, in our form and in TorchRec's, with what it was made from.

    Attributes:
        options: The chosen options, with the rank of each shard set.
    """

    request: Request
    catalog: Catalog
    result: PlanResult
    options: list[ShardingOption]
    plan: ShardingPlan


@collecting_rarely()
def plan_model(
    request: Request, search: Search, hooks: Hooks = NO_HOOKS, cuts_pricing: bool = True
) -> PlannedModel:
    """Reads, prices, solves, checks and writes. `search` says when to stop.

    Without `cuts_pricing`, the deadline lets pricing finish, so that a plan in hand is not lost.
    """
    log = search.log
    log.report("pricing", request.objective.minimize)
    with log.phase("pricing"):
        stop = search.stop if cuts_pricing else None
        model = read_model(request, partial(check_pricing_time, stop) if stop else None)
        catalog = price_model(request, model, stop)
        problem = problem_of(request, catalog)
    validation.warn_of_likely_slips(request.constraints, model.facts)
    validation.warn_of_other_pooling({t.facts.full_name: t.demand for t in model.tables})

    warn_of_lost_checkpoints(request.previous or {}, model)
    is_reused = False
    if saved := hooks.load_saved():
        catalog, solution, is_reused = resume(saved, request, catalog, problem, search, hooks)
    else:
        catalog, solution = solve_catalog(request, catalog, problem, search, hooks)
    result = check(solution, search)
    with log.phase("decoding"):
        options = decode(catalog, solution.problem, solution.plan)
        plan = sharding_plan(options, request.topology, solution.problem)

    planned = PlannedModel(request, catalog, result, options, plan)
    if hooks.callbacks and options:
        planned = _after_callbacks(planned, solution.bound, search, hooks)
    hooks.on_planned(planned, log)
    with log.phase("stats"):
        for report in hooks.reporters if planned.options else ():
            report(planned, log)
    log.report("done", result.goal, *cost_and_bound(planned.result))
    warn_of_risks(catalog.model, planned.result)
    if request.profile:
        kernels = (option.compute_kernel for option in planned.options)
        warn_of_doubts(request.profile, replace(problem, device=model.device), kernels)
    if search.stop.deadline.cut_short:
        _warn_of_short_timeout(planned.result, search)
    warn_of_dedup(catalog, planned.result)
    final = log.added_to(planned.result)
    # The file of a reused plan stays as it is, so that every restart finds what has changed since.
    if not is_reused or planned.result is not result:
        hooks.save(final)
    return replace(planned, result=final)


def _warn_of_short_timeout(result: PlanResult, search: Search) -> None:
    seconds = search.stop.deadline.seconds
    if result.gap > max(TUNING.wide_gap, search.options.gap):
        cost, bound = map(goal_named(result.goal).format, cost_and_bound(result))
        warnings.warn(
            f"timeout_seconds={seconds:g} left a wide gap. This plan's {result.goal} is {cost}, "
            f"and the best may be as low as {bound}. Raise the timeout, or leave it out.",
            PlanningWarning,
            stacklevel=5,
        )


def _after_callbacks(
    planned: PlannedModel, bound: float, search: Search, hooks: Hooks
) -> PlannedModel:
    """Callbacks may change anything, so what they return is priced and checked again."""
    request, problem, options = planned.request, planned.result.problem, planned.options
    before = shardings_of(planned.plan)
    for callback in hooks.callbacks:
        options = callback(options)
    options = keep_caches_apart(options, problem)
    plan = sharding_plan(options, request.topology, problem)
    planned = replace(planned, options=options, plan=plan)
    if shardings_of(planned.plan) == before:
        return planned
    priced = price_plan(planned.catalog, problem, planned.plan, request.budgets)
    if priced.plan is None or priced.faults:
        faults = format_list(priced.faults, 5)
        raise InvalidInputError(f"The callbacks made the plan invalid: {faults}.")
    if priced.problem != problem:  # The bound must cover the options that they added.
        bound = find_plan(priced.problem, search, [priced.plan]).bound
    return replace(planned, result=check(Solution(priced.problem, priced.plan, bound), search))
