"""Finds what limits a plan, or what a table's other options would cost, by solving again."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

from ilp_planner.analysis.bottleneck import what_limits
from ilp_planner.analysis.conflict import user_rules, uses_tier
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.what_if import what_if
from ilp_planner.problem.data import TIERS, Option, Problem, Table, shard_ms
from ilp_planner.problem.goals import CRITICAL_PATH, Term, format_goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import Rating, rate_result
from ilp_planner.problem.result import PlanResult, cost_and_bound, figures_of
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.problem.shard_ids import overloads
from ilp_planner.problem.variations import (
    AMPLE_BYTES,
    with_more,
    with_options,
)
from ilp_planner.solver.starting import start_search
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class Explanation:
    """`trials` starts with the plan itself, and `findings` says in words what they show."""

    goal: str
    table: str | None
    findings: tuple[str, ...]
    trials: tuple[Rating, ...]


def explain_plan(
    result: PlanResult,
    table: str | None = None,
    *,
    timeout_seconds: float | None = None,
    work: float | None = None,
    on_trial: Callable[[str], None] = lambda _: None,
) -> Explanation:
    """Says what limits a plan, by lifting each capacity and rule in turn and solving again.

    Given a table's name, it forces each of that table's other options instead. Each solve gets
    `work`, which by default suits the problem's size, and a timeout is for all of them together.
    """
    problem = result.problem
    index = None if table is None else problem.index_of(table)
    variations = dict(_lifted(problem) if index is None else _forced(result, index))
    starts = [result.placements] if index is None else []
    size = len(problem.tables), len(problem.ranks)
    one = start_search(*size, SolverOptions(work=work), timeout_seconds).stop
    stop = one.step(one.work * (len(variations) + 1))
    if problem.step_model and not cost_and_bound(result)[1]:  # It was priced by another profile.
        share = stop.share_with_time(1 / (len(variations) + 1))
        if again := what_if(problem, share, starts=[result.placements]).result:
            result = figures_of(problem, result.placements, cost_and_bound(again)[1])
    trials = []
    for number, (name, changed) in enumerate(variations.items()):
        on_trial(name)
        share = stop.share_with_time(1 / (len(variations) - number))
        trials.append(what_if(changed, share, name, starts).rating)
    if index is None:
        findings = [
            *_limits(result, trials),
            *(
                what_limits(problem, result.placements)
                if problem.step_model
                else (*_parts_of_critical_path(result), *_slowest_rank(result))
            ),
            *(f"By rows, {words}." for words in overloads(problem, result.placements)[:3]),
        ]
        return Explanation(
            result.goal, None, tuple(findings), (rate_result("as planned", result), *trials)
        )
    chosen, option, _ = list(result.choices())[index]
    own = rate_result(f"{option.sharding_type}/{option.kernel} (as planned)", result)
    trials.sort(key=lambda trial: (trial.cost is None, trial.cost))
    findings = [f"{chosen.full_name} is {option.sharding_type}, with the {option.kernel} kernel."]
    findings += [] if trials else ["It has no other option."]
    findings += [f"Not on offer, because {note}." for note in chosen.notes]
    return Explanation(result.goal, chosen.full_name, tuple(findings), (own, *trials))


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
        most, them = 2 * TUNING.notable_gain, "any one" if idle[1:] else "it"
        yield f"Not limited by {format_list(idle)}: lifting {them} gains {most:.0%} at most."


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
    yield f"max_rank is set by {cause}: ranks average {mean / slowest.total_ms:.0%} of the slowest."
    yield (
        f"The slowest is rank {slowest.rank}, at {slowest.total_ms:.3f} ms: "
        f"{slowest.compute_ms / slowest.total_ms:.0%} compute and "
        f"{slowest.comms_ms / slowest.total_ms:.0%} communication. Its largest parts are "
        + format_list(f"{name} {share:.0%}" for name, share in shares.most_common(3))
        + "."
    )
