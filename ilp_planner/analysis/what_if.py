"""Finds out what a change would lead to. Every fix, piece of advice and size is tried here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from ilp_planner.analysis.parameters import TUNING
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError, OutOfTimeError
from ilp_planner.problem.goals import MAX_RANK
from ilp_planner.problem.rating import Outcome, Rating, rate_result
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.problem.variations import first_goal_only, with_objective
from ilp_planner.solver.search import ANY_GAP, check, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule

Changed = Problem | Callable[[], Problem]
"""The problem after a change, or what makes it. That may price a changed request."""
Notify = Callable[[str], None]
"""Is told the name of each trial as it begins."""

_ROUGHLY, _ANY_PLAN = SolverOptions(gap=TUNING.trial_gap), SolverOptions(gap=ANY_GAP)


@dataclass(frozen=True)
class Answer:
    """What was found out. There is a `result` if the rating's outcome is a plan."""

    rating: Rating
    result: PlanResult | None = None


def what_if(
    changed: Changed,
    stop: StoppingRule,
    name: str = "",
    starts: Sequence[Plan] = (),
    options: SolverOptions = _ROUGHLY,
) -> Answer:
    """Makes the change, minimises the first goal with what is left of `stop`, and rates the plan.

    A change that the rules or the model do not allow has no plan, and its fault says why.
    """
    try:
        problem, least = _made(changed), TUNING.least_trial_work
        stop.count(stop.rates.least_step + stop.rates.table_set_up * len(problem.tables))
        step = stop.step(max(stop.work_left, least), stop.deadline.part(1, least_seconds=least))
        search = Search(step, options)
        result = check(find_plan(first_goal_only(problem), search, starts), search)
    except NoPlanError:
        return Answer(Rating(name, "no_plan"))
    except InvalidInputError as error:
        return Answer(Rating(name, "no_plan", faults=(str(error),)))
    except OutOfTimeError:
        return Answer(Rating(name, "out_of_time"))
    return Answer(rate_result(name, result), result)


def roughly(options: SolverOptions) -> SolverOptions:
    """Returns the user's options, with a gap that is no narrower than a trial needs."""
    return replace(options, gap=max(options.gap, TUNING.trial_gap))


def any_plan(changed: Changed, stop: StoppingRule) -> Answer:
    """Ends at the first plan, which it looks for under the goal that is quickest to search."""

    def simplified() -> Problem:
        problem = _made(changed)
        if problem.objective.limits:
            return problem
        return with_objective(problem, minimize=MAX_RANK.name, then=())

    return what_if(simplified, stop, options=_ANY_PLAN)


def probe(changed: Changed, stop: StoppingRule) -> Outcome:
    """Finds out only whether there is a plan, with half of what is left of `stop`."""
    if stop.is_met():
        return "out_of_time"
    return any_plan(changed, stop.share_with_time()).rating.outcome


def _made(changed: Changed) -> Problem:
    return changed if isinstance(changed, Problem) else changed()
