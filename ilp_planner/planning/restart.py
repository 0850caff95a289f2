"""Reuses a saved plan while it fits, and otherwise plans again from it."""

import logging
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.read.recomputed import check_recomputes
from ilp_planner.adapter.risks import other_training
from ilp_planner.planning.checking import CheckedPlan, check_plan
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pricing import (
    problem_of,
    with_previous_options,
)
from ilp_planner.planning.replanning import in_model
from ilp_planner.planning.request import Request, Saved
from ilp_planner.planning.solving import Solved, solve_catalog
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.diff import Shardings, shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, MOVED_BYTES, goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.matching import full_name
from ilp_planner.problem.priced_for import recomputed_in
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.variations import first_goal_only, with_objective
from ilp_planner.solver.search import Solution, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.wording import format_list, plural

logger = logging.getLogger("ilp_planner")


def resume(
    request: Request,
    catalog: Catalog,
    problem: Problem,
    search: Search,
    starts: Sequence[Plan] = (),
) -> Solved:
    """Returns the request's saved plan with a bound for it, or else a new plan near to it."""
    saved = request.saved
    assert saved
    shardings = in_model(shardings_of(saved.plan), catalog.model)
    _check_model(saved, shardings, request, catalog.model)
    if request.keeps_saved_goal and isinstance(saved.plan, PlanResult):
        problem = with_goal_of(problem, saved.plan.problem)
    request = replace(request, objective=problem.objective)
    old = saved.plan.problem if isinstance(saved.plan, PlanResult) else problem
    if not (faults := other_shape(old, problem)):
        checked = check_plan(catalog, problem, shardings, request.budgets)
        if not (faults := checked.faults):
            solution, findings = _reuse(saved, checked, problem, search)
            if isinstance(saved.plan, PlanResult):
                findings += other_training(catalog.model, shardings, saved.plan)
            return Solved(request, catalog, solution, True, tuple(findings))
    logger.warning(
        "Planning again from the plan in %s, which no longer fits: %s.",
        saved.source,
        format_list(faults, 3),
    )
    if request.previous is None:
        objective = _moving_least(request.objective, saved.tolerance)
        request = replace(request, previous=shardings, objective=objective)
        catalog = with_previous_options(request, catalog)
        problem = problem_of(request, catalog)
    return solve_catalog(request, catalog, problem, search, starts)


def with_goal_of(problem: Problem, earlier: Problem) -> Problem:
    """Takes over an earlier plan's first goal, if that is one of TorchRec's two estimates."""
    old = earlier.objective
    if old.minimize not in (MAX_RANK.name, CRITICAL_PATH.name):
        return problem
    return with_objective(problem, minimize=old.minimize, prefetch=old.prefetch)


def _check_model(saved: Saved, shardings: Shardings, request: Request, model: Model) -> None:
    """Refuses to replace another model's plan, or to run without recomputing what it must."""
    keys = shardings.keys()
    if saved.is_replaced and keys and keys.isdisjoint(model.facts):
        names, own = list(map(full_name, keys)), list(map(full_name, model.facts))
        found = f"this model has {format_list(own)}" if own else "the sharders find no table"
        raise InvalidInputError(
            f"The plan in {saved.source} is for the tables {format_list(names)}, and {found}. It "
            "is left as it is. Check the model and the sharders, or give the loader another file."
        )
    traced = model.reserved.traced
    if isinstance(saved.plan, PlanResult) and not traced.chooses_recomputed:
        points = [p for p in recomputed_in(saved.plan.problem) if p not in traced.recomputed]
        check_recomputes(request.module, points, saved.source)


def _moving_least(objective: Objective, tolerance: float) -> Objective:
    if MOVED_BYTES.name in objective.goals:
        return objective
    later = MOVED_BYTES.name, *(objective.then or ())
    return replace(objective, then=later, tolerance=max(tolerance, objective.tolerance))


def _reuse(
    saved: Saved, checked: CheckedPlan, problem: Problem, search: Search
) -> tuple[Solution, list[str]]:
    """Searches for a bound, unless the saved one still holds and is close."""
    assert checked.plan is not None
    old, bound = saved.plan, 0.0
    if isinstance(old, PlanResult) and _covers(old.problem, problem):
        bound = cost_and_bound(old)[1]
        if old.gap <= TUNING.wide_gap:
            same = replace(old.problem, conditions=problem.conditions)
            return Solution(same, old.placements, bound), []
    fresh = find_plan(first_goal_only(checked.problem), search, [checked.plan])
    kept = Solution(checked.problem, checked.plan, max(bound, fresh.bound))
    return kept, list(_staleness(saved, kept, fresh))


def other_shape(saved: Problem, problem: Problem) -> list[str]:
    old, now = _shape(saved), _shape(problem)
    return [] if old == now else [f"it is for {old}, and the topology has {now}"]


def _shape(problem: Problem) -> str:
    return f"{plural(len(problem.ranks), 'rank')}, {problem.ranks_per_host} to a host"


def _aim(objective: Objective) -> str:
    """Says what is minimised. A restart adds moves by itself, in place of the usual tie-break."""
    later = [goal for goal in objective.goals[1:] if goal != MOVED_BYTES.name]
    if later == [goal_named(objective.minimize).tie_break]:
        later = []
    extras = ["input distribution"] * objective.input_dist
    extras += [f"{objective.shard_overhead_ms:g} ms a shard"] * bool(objective.shard_overhead_ms)
    return " then ".join((objective.minimize, *later)) + "".join(f" with {e}" for e in extras)


def _costs(kept: Solution, fresh: Solution) -> list[float]:
    goal = goal_named(kept.problem.objective.minimize)
    return [PlanLoads(one.problem, one.plan).value(goal) for one in (kept, fresh)]


def _staleness(saved: Saved, kept: Solution, fresh: Solution) -> Iterator[str]:
    objective, (now, best) = kept.problem.objective, _costs(kept, fresh)
    goal, aim = goal_named(objective.minimize), _aim(objective)
    old_aim = _aim(saved.plan.problem.objective) if isinstance(saved.plan, PlanResult) else aim
    if old_aim != aim:
        why = f"it was made for {old_aim}, and the objective is now {aim}"
    elif saved.is_stale(now, best):
        why = "it has gone stale"
    else:
        return
    yield (
        f"The plan in {saved.source} still fits and is reused, but {why}. Its {goal.name} is "
        f"{goal.format(now)}, where a new plan has {goal.format(best)}. For a new plan that loads "
        "its checkpoints, give it as previous= in place of plan_loader=, and save the result."
    )


def _covers(saved: Problem, now: Problem) -> bool:
    """Whether the saved bound still holds. The saved problem may differ only by more options."""
    if replace(saved, tables=now.tables, search_space=now.search_space) != now:
        return False
    return all(
        replace(old, options=new.options) == new
        and [option.runs for option in old.options[: len(new.options)]]
        == [o.runs for o in new.options]
        for old, new in zip(saved.tables, now.tables, strict=True)
    )
