"""A result in a few lines, which is how it prints and how its report begins."""

import textwrap
from collections.abc import Mapping
from operator import attrgetter

from ilp_planner.describe.answer import answer
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.problem.data import TIERS, Problem, device_tier
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.live_rows import room_in_words
from ilp_planner.problem.loads import PlanLoads, bytes_by_purpose
from ilp_planner.problem.rating import Rating, rate_result
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.wording import format_bytes, format_ms, format_rows, format_tally, one_line, plural


def headline(result: PlanResult, rating: Rating | None = None) -> str:
    """A `rating` of the same plan adds its faults. A plan that won a race has a measured time."""
    measured_ms = result.job and result.job.measured_ms
    return answer(rating or rate_result("", result), measured_ms=measured_ms or None)


def title_of(result: PlanResult) -> str:
    count = result.problem.replicas.count if result.problem.replicas else 1
    where = f"{count:,} groups of " * (count > 1) + plural(len(result.rank_loads), "rank")
    return f"Plan for {plural(len(result.problem.tables), 'table')} on {where}"


def plan_rows(result: PlanResult) -> dict[str, str]:
    """Returns what the plan is, under labels."""
    problem, chosen = result.problem, [option for _, option, _ in result.choices()]
    rows = {
        "sharding": format_tally(option.sharding_type for option in chosen),
        "kernels": format_tally(option.kernel for option in chosen),
        **_memory_rows(result),
    }
    if room := room_in_words(result):
        rows["live rows"] = f"there is room for {room}"
    if sync_ms := PlanLoads(problem, result.placements).sync_ms():
        rows["sync"] = f"{format_ms(sync_ms)} of a step goes to synchronising the groups"
    if result.history and any(table.move_bytes for table in problem.tables):
        rows["moved"] = format_bytes(result.moved_bytes)
    return rows


def search_rows(result: PlanResult) -> dict[str, str]:
    """Returns what is proved of the plan, and how it was found. Another planner's has no search."""
    bound, rows = cost_and_bound(result)[1], {}
    if bound or result.history:
        words = (
            "no plan is better"
            if result.status == "optimal"
            else f"no plan is more than {result.gap:.2%} better"
        )
        rows["bound"] = (
            f"{words}, by the proved lower bound {format_goal(result.goal, bound)} on {result.goal}"
        )
        rows["it covers"] = result.search_space
    if result.history:
        phases = ", ".join(f"{phase} {spent:.1f}" for phase, spent in result.phase_seconds.items())
        rows["seconds"] = f"{sum(result.phase_seconds.values()):.1f} ({phases})"
        rows["reproducible"] = "yes" if result.reproducible else "no: the clock steered the search"
    return rows


def _memory_rows(result: PlanResult) -> dict[str, str]:
    problem, rows = result.problem, {}
    for position, tier in enumerate(TIERS):
        fullest = max(result.rank_loads, key=attrgetter(f"{tier}_bytes"))
        if used := getattr(fullest, f"{tier}_bytes"):
            room = format_bytes(problem.ranks[fullest.rank].storage[position])
            if tier == "ddr" and problem.rules.pool_ddr:
                room = "its host's pool"
            rows[f"peak {tier.upper()}"] = f"{format_bytes(used)} of {room}, on rank {fullest.rank}"
            if tier == device_tier(problem.device):
                rows |= _buffer_rows(result, fullest.rank)
    return rows


def _buffer_rows(result: PlanResult, rank: int) -> dict[str, str]:
    purposes = bytes_by_purpose(result.problem, result.placements)
    weights, state, buffers, batch, _ = (sizes[rank] for sizes in purposes.values())
    if not buffers + batch:
        return {}
    other = "scales, padding and caches" if result.problem.is_serving else "state"
    rows = {
        "of that": f"{format_bytes(weights)} of weights, {format_bytes(state)} of {other}, and "
        f"{format_bytes(buffers)} of a step's buffers",
        "own batch": f"{format_bytes(batch)} more on every rank, for its ids and embeddings",
    }
    if buffers + batch > weights + state:
        rows["to shrink"] = what_shrinks_buffers(result.problem)
    return rows


def what_shrinks_buffers(problem: Problem) -> str:
    if problem.is_serving:
        return "buffers shrink with a smaller batch"
    words = "buffers shrink with a smaller batch, which more ranks allow at the same global batch"
    demands = [table.demand for table in problem.tables if table.demand]
    if any(not one.bags and not one.sends_distinct for one in demands) and problem.device == "cuda":
        words += "; a sequence's also with use_index_dedup, if its distinct_share is given"
    return words


def format_assumptions(rows: Mapping[str, str]) -> str:
    return format_rows("Priced for", rows, most_lines=None)


def format_details(result: PlanResult) -> str:
    rows = format_rows(title_of(result), plan_rows(result) | search_rows(result))
    return f"{rows}\n{format_assumptions(assumption_rows(result.problem))}"


def format_result(result: PlanResult) -> str:
    return f"{textwrap.fill(one_line(headline(result)), 100)}\n{format_details(result)}"
