"""A rating, and the differences between two plans, in a few lines each."""

from ilp_planner.problem.diff import PlanDiff
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.rating import Rating
from ilp_planner.wording import format_bytes, format_list, join_lines, plural

_OUTCOME_WORDS = {
    "no_plan": "No plan exists.",
    "out_of_time": "No plan was found in time.",
    "unrated": "The plan cannot be rated.",
}


def format_rating(rating: Rating) -> str:
    lines = [rating.name] if rating.name else []
    if rating.outcome == "plan":
        step = "" if rating.step_ms is None else f"step {rating.step_ms:.3f} ms, "
        lines.append(
            f"{step}max_rank {rating.max_rank_ms:.3f} ms, "
            f"critical path {rating.critical_path_ms:.3f} ms (estimated, not measured), "
            f"peak HBM {format_bytes(rating.peak_hbm_bytes or 0)}"
        )
    else:
        lines.append(_OUTCOME_WORDS[rating.outcome])
    if rating.gap is not None:
        bound = format_goal(rating.goal, rating.bound or 0)
        lines.append(f"Lower bound on {rating.goal} {bound}, gap {rating.gap:.2%}")
    lines += [f"Uneven: {words}" for words in rating.overloads[:5]]
    if rating.changes_training:
        lines.append(f"Changes the training of {format_list(rating.changes_training)}")
    lines += [f"Fault: {fault}" for fault in rating.faults[:20]]
    return join_lines([*lines, "No faults"] if rating.valid else lines)


def format_diff(diff: PlanDiff) -> str:
    size = format_bytes(diff.moved_bytes)
    lines = [f"Moved: {plural(len(diff.moves), 'table')}, {size}. Unchanged: {diff.unchanged}."]
    lines += [
        f"  {move.table}: {move.before} -> {move.after} ({format_bytes(move.moved_bytes)})"
        for move in diff.moves
    ]
    for label, names in (("Added", diff.added), ("Removed", diff.removed)):
        lines += [f"{label}: {format_list(names, 20)}"] if names else []
    return join_lines(lines)
