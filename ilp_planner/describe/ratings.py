"""A rating, and the differences between two plans, in a few lines each."""

from ilp_planner.describe.answer import answer, hot_spots
from ilp_planner.problem.diff import PlanDiff
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.rating import Rating
from ilp_planner.wording import format_bytes, format_list, join_lines, plural


def format_rating(rating: Rating) -> str:
    lines = [rating.name] if rating.name else []
    lines += [answer(rating), *hot_spots(rating)]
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
