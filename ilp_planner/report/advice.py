"""Advice, and a plan beside the one that runs now, in words for the terminal and the page alike."""

from collections.abc import Iterator, Sequence

from ilp_planner.analysis.advice import OUR_PLAN, Advice, lost_state
from ilp_planner.analysis.explanation import Explanation
from ilp_planner.describe.answer import NOTABLE_GAIN, against, source_of_times, time_of
from ilp_planner.describe.summary import headline
from ilp_planner.problem.data import chosen_kernels
from ilp_planner.problem.diff import Move
from ilp_planner.problem.goals import format_goal, goal_named
from ilp_planner.problem.rating import Rating, rate_result
from ilp_planner.problem.result import PlanResult
from ilp_planner.report.grids import Grid
from ilp_planner.wording import format_bytes, format_list, format_ms, plural


def _loses(tables: Sequence[str]) -> str:
    names = format_list(tables, 3)
    return f"Its plan changes how the optimizer updates {names}, whose saved state would not load."


def opening(result: PlanResult, running: Rating | None) -> list[str]:
    """Returns the answer for a new plan, and how it compares with any that is `running`."""
    if running is None:
        return [headline(result)]
    lines = [f"{headline(result)} {against(rate_result('', result), running, running.name)}"]
    if lost := lost_state(running, result):
        way_out = "To go on from a checkpoint, give the same input as --previous too."
        lines.append(f"{_loses(lost)} {way_out}")
    return lines


def advice_of(found: Explanation) -> list[tuple[str, list[str]]]:
    """Returns a heading and a few lines for each piece of advice."""
    has_ours = any(one.name == OUR_PLAN for one in found.advice)
    now = found.trials[0]
    return [(_heading(one, has_ours), [*_reason(one, now), *_details(one)]) for one in found.advice]


def _reason(advice: Advice, now: Rating) -> Iterator[str]:
    """Names the table that takes the most time now, of those that our plan moves."""
    moved = {one.table: one for one in advice.moves}
    if most := next((one for one in now.costliest_tables if one.table in moved), None):
        yield (
            f"It moves {most.table}, which has {most.share:.0%} of all shards' time now, from "
            f"{moved[most.table].before} to {moved[most.table].after}."
        )


def _overstates_offloading(now: Rating) -> bool:
    kernels = chosen_kernels(now.subject.problem, now.subject.plan) if now.subject else ()
    return "TorchRec's estimate" in source_of_times([now]) and any("uvm" in k for k in kernels)


def closing(found: Explanation) -> list[str]:
    lines, is_valid = [], found.trials[0].valid
    if not (found.advice or found.table):
        words = f"gains over {NOTABLE_GAIN:.0%}" if is_valid else "makes it fit"
        lines.append(f"Nothing that was tried {words}.")
    if not (is_valid or found.table or any(one.name == OUR_PLAN for one in found.advice)):
        lines.append("`ilp-planner plan` names the conflict, and fixes such as more ranks or DDR.")
    if found.advice and _overstates_offloading(found.trials[0]):
        lines.append(
            "TorchRec's estimate makes host memory far slower than published timings do, so gains "
            "from offloading less may be too high. Trust a --profile more, such as auto."
        )
    return [*lines, *found.untried]


def _cost(rating: Rating) -> str:
    if goal_named(rating.goal).is_time:
        return f"a step takes {format_ms(time_of(rating) or 0)}"
    return f"{rating.goal} is {format_goal(rating.goal, rating.cost or 0)}"


def _heading(advice: Advice, has_ours: bool) -> str:
    name = advice.name[0].upper() + advice.name[1:] if advice.name[:2] != "fp" else advice.name
    name += ", on top of our plan" * (has_ours and advice.name != OUR_PLAN)
    if advice.gain is None:
        return f"{name}: it fits, and {_cost(advice.rating)}."
    return f"{name}: {_cost(advice.rating)}, which is {advice.gain:.0%} less."


def _details(advice: Advice) -> Iterator[str]:
    command = "ilp-planner plan, with " if advice.flag.startswith("--") else ""
    yield f"Command line: {command}{advice.flag}"
    yield f"Python: {advice.line}"
    effects = ["the model's numbers"] * advice.changes_numbers
    effects += ["its checkpoints" if effects else "checkpoints"] * advice.changes_checkpoints
    if effects:
        yield f"It changes {' and '.join(effects)}."
    else:
        yield "In itself it changes neither the model's numbers nor its checkpoints."
    if advice.lost_state:
        yield _loses(advice.lost_state) + " --previous avoids such moves, and may gain less." * (
            advice.name != OUR_PLAN
        )
    if advice.keeping_state and advice.keeping_state.valid:
        yield f"With --previous or previous=, all state loads, and {_cost(advice.keeping_state)}."
    if advice.name == OUR_PLAN:
        yield (
            "A new plan reorders a collection's output columns. If your trained model reads them "
            "by position, use shard_model(previous=), which keeps their order."
        )


def moves_of(found: Explanation) -> Sequence[Move]:
    return next((one.moves for one in found.advice if one.name == OUR_PLAN), ())


def moves(found: Sequence[Move], most: int) -> Grid:
    """Those that change their sharding or kernel come first, since the others only change ranks."""
    ordered = sorted(found, key=lambda one: one.before.split(" ")[0] == one.after.split(" ")[0])
    rows: list[Sequence[str]] = [
        (one.table, one.before, one.after, format_bytes(one.moved_bytes)) for one in ordered[:most]
    ]
    rows += [(f"and {plural(len(found) - most, 'other')}",)] * (len(found) > most)
    return Grid(("table", "now", "in our plan", "moved"), rows, words=3)
