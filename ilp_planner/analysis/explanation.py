"""Says what to change, what limits a plan, or what a table's other options would cost."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

from ilp_planner.analysis.advice import (
    OUR_PLAN,
    Advice,
    Change,
    Trial,
    advice_on,
    more_hbm,
    most_gainful,
    our_plan,
)
from ilp_planner.analysis.bottleneck import what_limits
from ilp_planner.analysis.conflict import user_rules, uses_tier
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.what_if import Answer, Notify, what_if
from ilp_planner.describe.answer import RUNS_NOW, answer, hot_spots, time_of
from ilp_planner.problem.data import TIERS, Option, Problem, Table, shard_ms
from ilp_planner.problem.goals import CRITICAL_PATH, Term, format_goal, goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import Rating, result_of
from ilp_planner.problem.result import PlanResult, cost_and_bound, relative_gap
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    with_more,
    with_options,
)
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list, format_ms


@dataclass(frozen=True)
class Explanation:
    """What to make of one plan.

    Attributes:
        findings, trials: What limits it. The trials start with the plan itself.
        answer: Whether it fits, how long a step takes, and what our plan would gain.
        advice: The few changes that would gain the most, in order.
        untried: Why some changes were not tried.
        assumed: The defaults that were used, written as flags.
        conditions: All that the figures rest on, in words, under labels.
    """

    goal: str
    table: str | None
    findings: tuple[str, ...]
    trials: tuple[Rating, ...]
    answer: str = ""
    advice: tuple[Advice, ...] = ()
    untried: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()
    conditions: Mapping[str, str] = field(default_factory=dict)


def explain_rating(
    now: Rating,
    problem: Problem,
    more_trials: Mapping[str, Trial],
    each: StoppingRule,
    notify: Notify,
) -> Explanation:
    """Solves `problem`, which has the options that we would search, and then each change of it.

    `each` has the work of one solve, and the deadline of all.
    """
    lifted = dict(_lifted(problem))
    shares = _shares(each, len(lifted) + len(more_trials) + 3)
    notify(OUR_PLAN)
    best = _best_plan(now, problem, next(shares))
    now = _with_bound(now, best)
    advice, trials = [our_plan(now, best, next(shares))], []
    for name, changed in lifted.items():
        notify(name)
        found = what_if(
            changed, next(shares), name, [best.result.placements] if best.result else []
        )
        trials.append(found.rating)
        if name.startswith("no "):
            change = _lifting(name.removeprefix("no "))
            advice.append(advice_on(change, found, now, best))
        elif name == "unlimited HBM" and advice_on(Change(name, "", ""), found, now, best):
            advice.append(more_hbm(problem, best, now, next(shares)))
    for name, trial in more_trials.items():
        notify(name)
        advice += [advice_on(*pair, now, best) for pair in trial(best.result, next(shares))]
    limits = list(_limits(best.result, trials)) if best.result else []
    own = list(_findings(now)) if now.subject else []
    if advice[0]:  # The limits are then another plan's.
        findings = [*own, *(f"Our plan is {line[0].lower()}{line[1:]}" for line in limits)]
    else:
        findings = [*limits, *own]
    name = now.name.capitalize() if now.name == RUNS_NOW else "The plan"
    words = answer(now, name) + (
        f" {_ours_beside(now, best.rating)}" if advice[0] or not now.valid else ""
    )
    kept = most_gainful(list(filter(None, advice)))
    return Explanation(
        problem.objective.minimize, None, tuple(findings), (now, *trials), words, kept
    )


def _lifting(rule: str) -> Change:
    """A rule's words start with the name of its setting."""
    setting = re.split("[ =]", rule)[0]
    flag = f"without this --{setting.replace('_', '-')}" if setting != "budget" else ""
    return Change(f"lifting the {rule}", flag, f"the planner's arguments without this {setting}")


def _ours_beside(now: Rating, ours: Rating) -> str:
    if not (now.valid and ours.valid):
        return answer(ours, "Our plan")
    if not goal_named(now.goal).is_time:
        values = (format_goal(now.goal, one.cost or 0) for one in (now, ours))
        return "Our plan lowers {} from {} to {}.".format(now.goal, *values)
    own, other = time_of(ours) or 0, time_of(now) or 0
    return f"Our plan takes {format_ms(own)}" + (
        f", so it is {other / own:.2f} times as fast." if own else "."
    )


def _shares(each: StoppingRule, count: int) -> Iterator[StoppingRule]:
    """Yields a rule for each of so many solves, with an equal share of the time that is left."""
    for left in range(count, 0, -1):
        yield each.step(each.work, each.deadline.part(1 / left))


def _best_plan(now: Rating, problem: Problem, stop: StoppingRule) -> Answer:
    """A plan that is proved to be near the best is not searched for again."""
    if not (now.valid and now.subject and now.subject.problem.tables == problem.tables):
        return what_if(problem, stop)
    if now.gap is not None and now.gap <= TUNING.notable_gain:
        return Answer(now, result_of(now))
    return what_if(problem, stop, starts=[now.subject.plan])


def _with_bound(now: Rating, best: Answer) -> Rating:
    """The search's bound holds for the rated plan, if that uses only options that were searched."""
    if not (
        now.valid
        and now.subject
        and best.result
        and now.subject.problem.tables == best.result.problem.tables
    ):
        return now
    bound = max(now.bound or 0, best.rating.bound or 0)
    return replace(now, bound=bound, gap=relative_gap(now.cost or 0, bound))


def _findings(rating: Rating) -> Iterator[str]:
    result = result_of(rating)
    yield from (f"Fault: {fault}." for fault in rating.faults[:5])
    if tables := format_list(rating.changes_training, 5):
        yield f"It does not train {tables} as their declared optimizer would (see keep_training)."
    yield from hot_spots(rating)
    if result.problem.step_model:
        yield from what_limits(result.problem, result.placements)
    else:
        yield from (*_parts_of_critical_path(result), *_slowest_rank(result))
    yield from (f"By rows, {words}." for words in rating.overloads[:3])


def explain_table(now: Rating, table: str, each: StoppingRule, notify: Notify) -> Explanation:
    """Forces each of the table's other options in turn."""
    result = result_of(now)
    index = result.problem.index_of(table)
    forced, trials = dict(_forced(result, index)), []
    for (name, changed), share in zip(forced.items(), _shares(each, len(forced)), strict=True):
        notify(name)
        trials.append(what_if(changed, share, name).rating)
    chosen, option, _ = list(result.choices())[index]
    own = replace(now, name=f"{option.sharding_type}/{option.kernel} (as planned)")
    trials.sort(key=lambda trial: (trial.cost is None, trial.cost))
    findings = [f"{chosen.full_name} is {option.sharding_type}, with the {option.kernel} kernel."]
    findings += [] if trials else ["It has no other option."]
    findings += [f"Some options are left out, because {note}." for note in chosen.notes]
    return Explanation(result.goal, chosen.full_name, tuple(findings), (own, *trials), answer(now))


def _lifted(problem: Problem) -> Iterator[tuple[str, Callable[[], Problem]]]:
    for position, tier in enumerate(TIERS):
        if uses_tier(problem, position):
            yield f"unlimited {tier.upper()}", partial(with_more, problem, tier, AMPLE_BYTES)
    for words, drop in list(user_rules(problem))[: TUNING.most_trials]:
        yield f"no {words.removeprefix('the ')}", partial(drop, problem)


def _forced(result: PlanResult, index: int) -> Iterator[tuple[str, Callable[[], Problem]]]:
    table = result.problem.tables[index]
    chosen = table.options[result.placements[index].option]

    def is_allowed(pair: tuple[str, str], some: Table, option: Option) -> bool:
        return some is not table or (option.sharding_type, option.kernel) == pair

    for pair in dict.fromkeys((option.sharding_type, option.kernel) for option in table.options):
        if pair != (chosen.sharding_type, chosen.kernel):
            yield "/".join(pair), partial(with_options, result.problem, partial(is_allowed, pair))


def _limits(result: PlanResult, trials: list[Rating]) -> Iterator[str]:
    """Claims a gain only if it beats the plan's own bound, and its absence only if proved."""
    cost, bound = cost_and_bound(result)
    gains = [
        t
        for t in trials
        if t.cost is not None and t.cost < min(bound, cost * (1 - TUNING.notable_gain))
    ]
    for trial in sorted(gains, key=lambda trial: trial.cost or 0):
        subject = trial.name.split(" ", 1)[1]
        yield (
            f"Limited by {subject}: with {trial.name}, {result.goal} falls from "
            f"{format_goal(result.goal, cost)} to {format_goal(result.goal, trial.cost or 0)}."
        )
    idle = [
        t.name.split(" ", 1)[1]
        for t in trials
        if (t.bound or 0) >= cost * (1 - 2 * TUNING.notable_gain) and t not in gains
    ]
    if idle:
        most, them = 2 * TUNING.notable_gain, "any one limit" if idle[1:] else "that limit"
        yield f"Not limited by {format_list(idle)}: doing without {them} gains {most:.0%} at most."


def _parts_of_critical_path(result: PlanResult) -> Iterator[str]:
    if result.goal == CRITICAL_PATH.name and result.critical_path_ms:
        loads = PlanLoads(result.problem, result.placements, optional_costs=False)
        lookups = (Term(loads.runs[f"{way}_compute_ms"]) for way in ("fwd", "bwd"))
        share = sum(map(loads.term, lookups)) / result.critical_path_ms
        yield f"The critical path is {share:.0%} lookups and {max(0, 1 - share):.0%} collectives."


def _slowest_rank(result: PlanResult) -> Iterator[str]:
    loads = result.rank_loads
    slowest = max(loads, key=lambda load: load.total_ms)
    if not slowest.total_ms:
        return
    shares: Counter[str] = Counter()
    for table, option, ranks in result.choices():
        for run, rank in zip(option.shards(), ranks, strict=True):
            if rank == slowest.rank:
                name = f"{table.full_name} ({option.sharding_type}/{option.kernel})"
                shares[name] += shard_ms(run) / slowest.total_ms  # type: ignore[assignment]
    mean = sum(load.total_ms for load in loads) / len(loads)
    name, share = shares.most_common(1)[0]
    cause = "the total work, which is spread evenly"
    if mean < 0.95 * slowest.total_ms:
        cause = f"one table, {name}" if share > 0.5 else "shards that do not divide evenly"
    even = mean / slowest.total_ms
    yield f"The busiest rank is set by {cause}. The mean rank takes {even:.0%} of its time."
    yield (
        f"That is rank {slowest.rank}, with "
        f"{slowest.compute_ms / slowest.total_ms:.0%} compute and "
        f"{slowest.comms_ms / slowest.total_ms:.0%} communication. Its largest parts are "
        + format_list(f"{name} {share:.0%}" for name, share in shares.most_common(3))
        + "."
    )
