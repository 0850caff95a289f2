"""The sentences that every output begins with: whether a plan fits, and how long a step takes."""

from collections.abc import Sequence

from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, STEP_TIME, format_goal, goal_named
from ilp_planner.problem.hot_spots import FullestRank
from ilp_planner.problem.rating import Rating
from ilp_planner.problem.step import PRESETS
from ilp_planner.wording import format_bytes, format_list, format_ms

NOTABLE_GAIN = 0.02
"""Estimates that are closer than this are called the same."""
RUNS_NOW = "the plan that runs now"
_NO_PLAN = {
    "no_plan": "No plan exists.",
    "out_of_time": "No plan was found in time.",
    "unrated": "There is no plan to rate: {}.",
}
_ESTIMATES = {MAX_RANK.name: "the busiest rank", CRITICAL_PATH.name: "the critical path"}
_PURPOSES = {
    "table_weights": "of weights",
    "table_state_and_buffers": "of state and caches",
    "step_buffers": "of a step's buffers",
    "own_batch": "for its own batch",
    "reserved": "reserved",
}


def measure_of(ratings: Sequence[Rating]) -> str:
    """Names the one time that is shown for these plans: a profile's, or else their goal."""
    plans = [one for one in ratings if one.outcome == "plan"]
    if plans and all(one.step_ms is not None for one in plans):
        return STEP_TIME.name
    return MAX_RANK.name if {one.goal for one in plans} == {MAX_RANK.name} else CRITICAL_PATH.name


def time_of(rating: Rating, measure: str | None = None) -> float | None:
    """The goal also counts what the objective adds, such as prefetching."""
    measure = measure or measure_of([rating])
    if rating.goal == measure:
        return rating.cost
    return rating.step_ms if measure == STEP_TIME.name else getattr(rating, f"{measure}_ms")


def source_of_times(ratings: Sequence[Rating], measure: str | None = None) -> str:
    """Says what those times are, as in `predicted by the profile 2x4 CPU`."""
    conditions = (one.subject.problem.conditions for one in ratings if one.subject)
    if own := dict.fromkeys(one.cost_model for one in conditions if one and one.cost_model):
        return f"by the cost model {format_list(own)}, not measured"
    if (measure := measure or measure_of(ratings)) != STEP_TIME.name:
        if any(map(is_served, ratings)):
            return "by our estimate from the devices' bandwidths, not measured"
        return f"by TorchRec's estimate of {_ESTIMATES[measure]}, not measured"
    models = (one.subject.problem.step_model for one in ratings if one.subject)
    names = dict.fromkeys(model.profile for model in models if model)
    if names and all(name in PRESETS for name in names):
        return f"predicted by the preset {format_list(names)}, which we have not checked on a GPU"
    return f"predicted by the profile {format_list(names)}".rstrip()


def answer(
    rating: Rating,
    name: str = "The plan",
    measured_ms: float | None = None,
    measure: str | None = None,
) -> str:
    """`measure` names the time to show, where it stands beside plans that have no other."""
    if rating.outcome != "plan":
        return _NO_PLAN[rating.outcome].format(format_list(rating.faults, 1))
    time = f"{format_ms(time_of(rating, measure) or 0)}, {source_of_times([rating], measure)}"
    time = time if measured_ms is None else f"{format_ms(measured_ms)}, measured"
    unit = "batch" if is_served(rating) else "step"
    return f"{name} {_fit(rating)}. A {unit}'s embeddings take {time}."


def is_served(rating: Rating) -> bool:
    return bool(rating.subject and rating.subject.problem.is_serving)


def _fit(rating: Rating) -> str:
    if (fullest := rating.fullest_rank) is None:
        return "fits" if rating.valid else "is not valid"
    sizes = f"{format_bytes(fullest.used_bytes)} of {format_bytes(fullest.device_bytes)}"
    if fullest.share > 1:
        return (
            f"does not fit: its fullest device, rank {fullest.rank}, needs {sizes} with the reserve"
        )
    words = f"its fullest device is {fullest.share:.0%} full ({sizes} with the reserve)"
    return f"fits: {words}" if rating.valid else f"is not valid, though {words}"


def against(ours: Rating, other: Rating, other_name: str) -> str:
    """Says how a plan compares with another, such as `the plan that runs now`."""
    if ours.goal == other.goal and ours.cost and other.cost and not goal_named(ours.goal).is_time:
        values = (format_goal(ours.goal, cost) for cost in (ours.cost, other.cost))
        return "Its {} is {}, against {} for {}.".format(ours.goal, *values, other_name)
    measure = measure_of([ours, other])
    own, theirs = time_of(ours, measure), time_of(other, measure)
    if not own or not theirs:
        return f"There is no time to compare for {other_name}."
    words = "about as fast as"
    if abs(theirs / own - 1) > NOTABLE_GAIN:
        words = (
            f"{theirs / own:.2f} times as fast as"
            if own < theirs
            else f"{own / theirs:.2f} times as slow as"
        )
    alike = "at the same settings " * (other_name == RUNS_NOW)
    caveat = "" if other.valid else ", and is not valid by our count"
    return f"That is {words} {other_name}, which {alike}takes {format_ms(theirs)}{caveat}."


def hot_spots(rating: Rating) -> list[str]:
    """Has a sentence on the tables that cost the most, and one on what fills the fullest rank."""
    tables = [
        f"{one.table} ({one.sharding_type}/{one.kernel}) {one.share:.0%}"
        for one in rating.costliest_tables
    ]
    lines = [f"The tables that take the most time are {format_list(tables)}."] if tables else []
    fullest = rating.fullest_rank
    return lines + ([_what_fills(fullest)] if fullest and fullest.largest_tables else [])


def _what_fills(fullest: FullestRank) -> str:
    parts = (
        f"{format_bytes(size)} {_PURPOSES[name]}"
        for name, size in fullest.bytes_by_purpose.items()
        if size
    )
    tables = (f"{name} {format_bytes(size)}" for name, size in fullest.largest_tables.items())
    return (
        f"The fullest device, rank {fullest.rank}, has {format_list(parts)}. Its largest tables "
        f"are {format_list(tables)}."
    )
