"""Solves variations of a problem, and keeps what was found out, whether or not there is a plan."""

from collections.abc import Callable, Iterator, Mapping, Sequence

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

Notify = Callable[[str], None]
"""Is told the name of each trial as it begins."""

_ROUGHLY, _ANY_PLAN = SolverOptions(gap=TUNING.trial_gap), SolverOptions(gap=ANY_GAP)


def attempt(
    problem: Problem,
    stop: StoppingRule,
    starts: Sequence[Plan] = (),
    options: SolverOptions = _ROUGHLY,
    least_work: float = TUNING.least_trial_work,
) -> tuple[Outcome, PlanResult | None]:
    """Minimises the first goal alone, with what is left of `stop`."""
    stop.count(stop.rates.least_step + TUNING.trial_work_per_table * len(problem.tables))
    deadline = stop.deadline.part(1, least_seconds=least_work)
    search = Search(stop.step(max(stop.work_left, least_work), deadline), options)
    try:
        return "plan", check(find_plan(first_goal_only(problem), search, starts), search)
    except (NoPlanError, InvalidInputError):  # A variation can make the rules contradict.
        return "no_plan", None
    except OutOfTimeError:
        return "out_of_time", None


def probe(problem: Problem, stop: StoppingRule) -> Outcome:
    """Finds out only whether the problem has any plan."""
    if stop.is_met():
        return "out_of_time"
    return any_plan(problem, stop.share_with_time(TUNING.probe_share))[0]


def any_plan(problem: Problem, stop: StoppingRule) -> tuple[Outcome, PlanResult | None]:
    if not problem.objective.limits:
        problem = with_objective(problem, minimize=MAX_RANK.name, then=())
    return attempt(problem, stop, options=_ANY_PLAN)


def attempt_each(
    variations: Mapping[str, Callable[[], Problem]],
    stop: StoppingRule,
    notify: Notify,
    starts: Sequence[Plan] = (),
) -> Iterator[Rating]:
    """Builds and rates each named problem in turn, with an equal share of what is left."""
    for number, (name, build) in enumerate(variations.items()):
        notify(name)
        problem = build()
        share = stop.share_with_time(1 / (len(variations) - number))
        outcome, result = attempt(problem, share, starts)
        yield rate_result(name, result) if result else Rating(name, outcome)
