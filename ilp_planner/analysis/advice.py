"""Tries changes to a job, and keeps the few that would gain the most."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial

from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.what_if import Answer, what_if
from ilp_planner.describe.answer import NOTABLE_GAIN
from ilp_planner.problem.data import Option, Problem, Table, choices_of, device_tier
from ilp_planner.problem.diff import Move, diff_plans
from ilp_planner.problem.rating import Rating, result_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.variations import on_devices, with_options
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import GIB, format_bytes

OUR_PLAN = "our plan"
_MORE_HBM = 1.25, 1.5, 2.0
"""Of these multiples of the devices' memory, the least that gains as much as any is advised.

For a job without a plan it is the least that fits, of these and their doublings.
"""


@dataclass(frozen=True)
class Change:
    """Something that a user could do.

    Attributes:
        flag, line: What makes it on the command line, and in Python.
        changes_numbers: It changes what the model computes, under any plan.
        changes_checkpoints: It changes what the model saves, under any plan.
        frees_shards: It gains by other shards, so it changes both if saved state is lost with them.
    """

    name: str
    flag: str
    line: str
    changes_numbers: bool = False
    changes_checkpoints: bool = False
    frees_shards: bool = False


Trial = Callable[[PlanResult | None, StoppingRule], Iterable[tuple[Change, Answer]]]
"""Makes a change, and solves from the best plan before it. It yields nothing if none applies."""


@dataclass(frozen=True)
class Advice:
    """A change that gains, confirmed by solving again. All but our plan come on top of our plan.

    Attributes:
        gain: The share of the goal that it saves. It is None if it makes a job fit that did not.
        rating: That of the best plan found with it.
        changes_numbers: The model would compute or learn something else than it does now.
        changes_checkpoints: It would save something else than it does now.
        lost_state: The tables whose saved optimizer state would not load under that plan.
        moves: For our plan, the tables that go elsewhere.
        keeping_state: For our plan, the best one that does load all of that state.
    """

    name: str
    flag: str
    line: str
    gain: float | None
    rating: Rating
    changes_numbers: bool = False
    changes_checkpoints: bool = False
    lost_state: tuple[str, ...] = ()
    moves: tuple[Move, ...] = ()
    keeping_state: Rating | None = None


def _keeps_state(table: Table, old: Option, new: Option) -> bool:
    """A replica has the dense optimizer's state. Row-wise state is kept for each column shard."""
    if "dense" in (old.kernel, new.kernel):
        return old.kernel == new.kernel
    has_row_state = table.demand and table.demand.row_state_bytes
    return not has_row_state or old.runs[0].columns == new.runs[0].columns


def _options_of(rating: Rating) -> dict[str, Option]:
    chosen = choices_of(rating.subject.problem, rating.subject.plan) if rating.subject else ()
    return {table.full_name: option for table, option, _ in chosen}


def lost_state(now: Rating, after: PlanResult) -> tuple[str, ...]:
    """Names the tables whose optimizer state under the first plan does not load under the other."""
    old = _options_of(now)
    return tuple(
        table.full_name
        for table, option, _ in after.choices()
        if table.full_name in old and not _keeps_state(table, old[table.full_name], option)
    )


def our_plan(now: Rating, best: Answer, stop: StoppingRule) -> Advice | None:
    """Advises our plan in place of the one that is rated, if that is slower or not valid."""
    if (ours := best.result) is None:
        return None
    gain = _gain(now, best.rating)
    if gain is not None and gain <= NOTABLE_GAIN:
        return None
    lost, keeping = lost_state(now, ours), None
    if lost:
        old = _options_of(now)
        kept = with_options(
            ours.problem, lambda t, option: _keeps_state(t, old[t.full_name], option)
        )
        keeping = what_if(kept, stop).rating
    moves = diff_plans(result_of(now), ours).moves if now.subject else ()
    return Advice(
        OUR_PLAN,
        "ilp-planner plan, with the same input and flags",
        "shard_model, or ILPShardingPlanner in place of EmbeddingShardingPlanner",
        gain,
        best.rating,
        bool(lost),
        bool(lost),
        lost,
        tuple(sorted(moves, key=lambda move: -move.moved_bytes)),
        keeping,
    )


def _gain(before: Rating, after: Rating) -> float | None:
    if not before.valid:
        return None
    return 1 - (after.cost or 0) / before.cost if before.cost else 0.0


def advice_on(change: Change, found: Answer, now: Rating, best: Answer) -> Advice | None:
    """`found` is the best plan after the change, and `best` the one before it."""
    gain = _gain(best.rating, found.rating)
    if found.result is None or (gain is not None and gain <= NOTABLE_GAIN):
        return None
    lost = lost_state(now, found.result)
    loses = change.frees_shards and bool(lost)
    effects = change.changes_numbers or loses, change.changes_checkpoints or loses
    return Advice(change.name, change.flag, change.line, gain, found.rating, *effects, lost)


def most_gainful(found: Sequence[Advice]) -> tuple[Advice, ...]:
    """Those that make the job fit come first, and then each by its gain."""
    ordered = sorted(
        found, key=lambda one: (one.gain is not None, -(one.gain or 0), one.rating.cost)
    )
    kept = [one for one in ordered if one.name != OUR_PLAN][: TUNING.most_advice]
    return tuple(one for one in ordered if one.name == OUR_PLAN or any(one is k for k in kept))


def more_hbm(problem: Problem, best: Answer, now: Rating, stop: StoppingRule) -> Advice | None:
    if device_tier(problem.device) != "hbm" or problem.replicas:
        return None
    whole = max(rank.hbm_bytes + rank.reserved_hbm_bytes for rank in problem.ranks)
    starts, advice = [best.result.placements] if best.result else [], None
    factors = reversed(_MORE_HBM) if best.result else (*_MORE_HBM, *(2**n for n in range(2, 11)))
    for factor in factors:
        size = whole * factor
        size = int(size) if size < GIB else -(-int(size) // GIB) * GIB
        found = what_if(
            partial(on_devices, problem, hbm=size), stop.share_with_time(), starts=starts
        )
        if not (found.result or best.result):
            continue
        most_cost = advice and (advice.rating.cost or 0) * (1 + NOTABLE_GAIN)
        if found.result is None or (most_cost and (found.rating.cost or 0) > most_cost):
            break
        flag = f"--hbm {format_bytes(size, 0).replace(' ', '')}"
        change = Change(
            f"{format_bytes(size, 0)} of HBM a device", flag, f"Topology(hbm_cap={size})"
        )
        advice = advice_on(change, found, now, best) or advice
        if not best.result:
            break
    return advice
