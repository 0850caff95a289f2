"""Rates a plan that is given as plain numbers."""

import operator
from collections.abc import Iterable

from ilp_planner.problem.checker import find_faults, find_malformed
from ilp_planner.problem.data import Placement, Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import Rating, rating_of
from ilp_planner.wording import format_list


def rate_plan(problem: Problem, placements: Iterable[Placement]) -> Rating:
    """Returns the plan's figures and its faults. It has a `Placement` for each table, in order.

    A plan that overfills a rank or breaks a rule is rated, and is not `valid`.

    Raises:
        InvalidInputError: The plan does not give each table an option, and each shard a rank.
    """
    if not isinstance(problem, Problem):
        raise InvalidInputError(f"rate_plan takes a Problem first, not a {type(problem).__name__}.")
    try:
        plan = tuple(
            Placement(operator.index(one.option), tuple(map(operator.index, one.ranks)))
            for one in placements
        )
    except (AttributeError, TypeError) as error:
        raise InvalidInputError(
            "A plan is a list with a Placement(option, ranks) for each table, which has a whole "
            f"number and a list of them, as in Placement(0, [3]): {error}."
        ) from error
    if malformed := find_malformed(problem, plan):
        raise InvalidInputError(f"The plan cannot be rated: {format_list(malformed, 5)}.")
    loads = PlanLoads(problem, plan)
    return rating_of(problem, plan, find_faults(problem, plan, loads), loads=loads)
