"""Chooses between TorchRec's two estimates for a user who names no goal."""

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace

from ilp_planner.planning.parameters import TUNING
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.errors import PlanningWarning
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, Goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.settings import NOTABLE_WAIT
from ilp_planner.problem.variations import with_objective
from ilp_planner.solver.presolve.collectives import merge_collectives
from ilp_planner.solver.progress import ProgressLog
from ilp_planner.solver.search import Solution, find_plan, insist_on_plan
from ilp_planner.solver.starting import Search

MOST_BEHIND_STOCK = 1.02
_ESTIMATES = MAX_RANK, CRITICAL_PATH


def find_default_plan(
    problem: Problem,
    search: Search,
    starts: Sequence[Plan],
    like_stock: Callable[[float], Plan | None],
) -> Solution:
    """Minimises `max_rank`, or `critical_path` if that leaves it far above, or behind stock's.

    `like_stock` returns the stock planner's plan, if its `max_rank` is below the given time.
    """

    def figures(plan: Plan) -> dict[Goal, float]:
        loads = PlanLoads(problem, plan)
        return {goal: loads.value(goal) for goal in _ESTIMATES}

    def for_path(*plans: Plan) -> Solution:
        path = with_objective(problem, minimize=CRITICAL_PATH.name)
        more = _with_share(search, TUNING.second_goal_share)
        return find_plan(path, more, plans, easier_bound=first.bound)

    def is_moot(plan: Plan, gap: float) -> bool:
        """The work that is left goes to the critical path, once that is sure to be wanted."""
        done = search.stop.work_done / search.stop.work
        is_near = gap <= TUNING.moot_gap and len(problem.tables) > TUNING.moot_tables
        if done <= TUNING.moot_share and not is_near:
            return False
        rough = figures(merge_collectives(problem, plan))
        wait = TUNING.late_moot_wait if done > TUNING.late_moot_share else TUNING.moot_wait
        return rough[CRITICAL_PATH] > (1 + wait) * rough[MAX_RANK]

    found = first = insist_on_plan(problem, search, starts, is_moot)
    ours = figures(found.plan)
    if ours[CRITICAL_PATH] > (1 + NOTABLE_WAIT) * ours[MAX_RANK]:
        found = for_path(found.plan, *starts)
        ours = figures(found.plan)
    bounds = {MAX_RANK: first.bound, CRITICAL_PATH: 0.0 if found is first else found.bound}
    if is_longer := CRITICAL_PATH.is_at_least_easier(problem):
        bounds[CRITICAL_PATH] = max(bounds.values())
    if not (doubtful := _behind(ours, bounds)):
        return found
    most = max(ours[goal] for goal in doubtful) / MOST_BEHIND_STOCK
    # With prefetching, a plan of any `max_rank` may have the shorter critical path.
    stock = like_stock(most if is_longer or CRITICAL_PATH not in doubtful else math.inf)
    if stock is None:
        return found
    theirs = figures(stock)
    if found is first and CRITICAL_PATH in _behind(ours, theirs):
        found = for_path(found.plan, stock)
    if not _behind(figures(found.plan), theirs):
        return found
    # The bound that is kept was proved without this limit, so the gap shows what it costs.
    goal, other = _ESTIMATES if found is first else reversed(_ESTIMATES)
    limits = {other.name: theirs[other] * (MOST_BEHIND_STOCK - 1e-6)}
    limited = with_objective(found.problem, limits=limits)
    unreported = replace(_with_share(search, TUNING.catching_up_share), log=ProgressLog())
    with search.log.phase("search"):
        known = [stock, found.plan, first.plan]
        caught_up = find_plan(limited, unreported, known, easier_bound=0.0)
    _warn_of_catching_up(goal, other, figures(found.plan)[goal], figures(caught_up.plan)[goal])
    return replace(found, plan=caught_up.plan)


def _warn_of_catching_up(goal: Goal, other: Goal, free_ms: float, held_ms: float) -> None:
    if held_ms > free_ms * (1 + TUNING.notable_catching_up):
        warnings.warn(
            f"To keep {other.name} within {MOST_BEHIND_STOCK - 1:.0%} of the stock planner's, this "
            f"plan has a {goal.name} of {goal.format(held_ms)}, where another has "
            f"{goal.format(free_ms)}. The gap includes that difference. For "
            f"the least {goal.name}, plan with objective=Objective(minimize='{goal.name}').",
            PlanningWarning,
            stacklevel=2,
        )


def with_goal_of(problem: Problem, earlier: Problem) -> Problem:
    """Takes over the goal that was chosen for an earlier plan, if it is one that may be chosen."""
    goal = earlier.objective.minimize
    is_choice = goal in (estimate.name for estimate in _ESTIMATES)
    return with_objective(problem, minimize=goal) if is_choice else problem


def _behind(ours: dict[Goal, float], theirs: dict[Goal, float]) -> list[Goal]:
    return [goal for goal in _ESTIMATES if ours[goal] > theirs[goal] * MOST_BEHIND_STOCK]


def _with_share(search: Search, least_share: float) -> Search:
    return replace(search, stop=search.stop.at_least(search.stop.work * least_share))
