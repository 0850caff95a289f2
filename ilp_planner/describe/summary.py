"""A result in a few lines, which is how it prints and how its report begins."""

from collections.abc import Mapping
from operator import attrgetter

from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.problem.data import TIERS, Problem, device_tier
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.loads import PlanLoads, bytes_by_purpose
from ilp_planner.problem.result import PlanResult
from ilp_planner.wording import format_bytes, format_rows, format_tally, plural

NO_PROFILE = "no profile: one from `calibrate`, or a preset, plans for the cluster's real step time"
_STATUS_WORDS = {
    "optimal": "optimal",
    "within_gap": "within the asked gap",
    "within_tolerance": "within the asked gap and tolerance",
    "budget": "stopped by the budget",
}


def summary_rows(result: PlanResult) -> tuple[str, dict[str, str]]:
    """Returns a title, and the main figures by their labels."""
    problem, loads = result.problem, result.rank_loads
    cost = format_goal(result.goal, result.objective_ms or result.objective_bytes or 0)
    bound = format_goal(result.goal, result.lower_bound_ms or result.lower_bound_bytes or 0)
    times = [load.total_ms for load in loads]
    chosen = [option for _, option, _ in result.choices()]
    rows = {
        "goal": f"{result.goal} {cost}, lower bound {bound}, gap {result.gap:.2%}",
        "step": _step_words(result),
        "estimates": f"max_rank {result.max_rank_ms:.3f} ms, critical path "
        f"{result.critical_path_ms:.3f} ms (estimated, not measured)",
        "rank times": f"{min(times):.3f} to {max(times):.3f} ms",
        "sharding": format_tally(option.sharding_type for option in chosen),
        "kernels": format_tally(option.kernel for option in chosen),
    }
    rows |= _memory_rows(result)
    if sync_ms := PlanLoads(problem, result.placements).sync_ms():
        rows["sync"] = f"{sync_ms:.3f} ms a step, which the goal counts and the estimates do not"
    if any(table.move_bytes for table in problem.tables):
        rows["moved"] = format_bytes(result.moved_bytes)
    rows["bound covers"] = result.search_space
    phases = ", ".join(f"{phase} {spent:.1f}" for phase, spent in result.phase_seconds.items())
    rows["seconds"] = f"{sum(result.phase_seconds.values()):.1f} ({phases})"
    rows["reproducible"] = "yes" if result.reproducible else "no: the clock steered the search"
    count = problem.replicas.count if problem.replicas else 1
    where = f"{count:,} groups of " * (count > 1) + plural(len(loads), "rank")
    title = f"Plan for {plural(len(chosen), 'table')} on {where}"
    return f"{title}: {_STATUS_WORDS[result.status]}", rows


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
    rows = {
        "of that": f"{format_bytes(weights)} of weights, {format_bytes(state)} of state, and "
        f"{format_bytes(buffers)} of a step's buffers",
        "own batch": f"{format_bytes(batch)} more on every rank, for its ids and embeddings",
    }
    if buffers + batch > weights + state:
        rows["to shrink"] = what_shrinks_buffers(result.problem)
    return rows


def what_shrinks_buffers(problem: Problem) -> str:
    words = "buffers shrink with a smaller batch, which more ranks allow at the same global batch"
    demands = [table.demand for table in problem.tables if table.demand]
    if any(not one.bags and not one.sends_distinct for one in demands) and problem.device == "cuda":
        words += "; a sequence's also with use_index_dedup, if its distinct_share is given"
    return words


def format_assumptions(rows: Mapping[str, str]) -> str:
    return format_rows("Priced for", rows, most_lines=None)


def format_result(result: PlanResult) -> str:
    assumed = format_assumptions(assumption_rows(result.problem))
    return f"{format_rows(*summary_rows(result))}\n{assumed}"


def _step_words(result: PlanResult) -> str:
    model = result.problem.step_model
    if model is None:
        return NO_PROFILE
    return f"{result.step_ms:.3f} ms, predicted by the profile {model.profile}"
