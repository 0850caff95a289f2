"""Searches for the least that is enough, by asking again and again whether there is a plan."""

from collections.abc import Callable
from typing import TypeVar

from ilp_planner.problem.rating import Outcome
from ilp_planner.solver.stopping import StoppingRule

T = TypeVar("T")


def shrink(
    items: list[T], is_enough: Callable[[list[T]], bool], stop: StoppingRule
) -> tuple[list[T], bool]:
    """Drops ever shorter runs of items while the rest are enough, and keeps at least one.

    It also says whether it finished before `stop` was met.
    """
    chunk = len(items)
    while chunk > 1:
        chunk, start = (chunk + 1) // 2, 0
        while start < len(items) and len(items) > 1:
            if stop.is_met():
                return items, False
            rest = items[:start] + items[start + chunk :]
            if rest and is_enough(rest):
                items = rest
            else:
                start += chunk
    return items, True


def least(outcome_of: Callable[[int], Outcome], most: int) -> int | None:
    """Returns the least number from 1 to `most` that is found to give a plan, if any is.

    A number is taken to give a plan whenever a smaller one does.
    """
    low, step, high = 0, 1, None
    while high is None or high - low > 1:
        guess = min(most, low + step) if high is None else (low + high) // 2
        if guess <= low:
            return None
        if outcome_of(guess) == "plan":
            high = guess
        else:
            low, step = guess, step * 4
    return high


def rank_counts(ranks_per_host: int, most: int) -> list[int]:
    """Lists the sizes that a cluster can have: part of one host, or whole hosts."""
    part = range(1, min(ranks_per_host, most + 1))
    return [*part, *range(ranks_per_host, most + 1, ranks_per_host)]
