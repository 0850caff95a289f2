"""Decides which plans race, and says what came of it. This runs on rank 0."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ilp_planner.adapter.read.host_memory import host_bytes
from ilp_planner.adapter.write.options import decode, sharding_plan
from ilp_planner.measure.job import Job
from ilp_planner.planning.pipeline import PlannedModel
from ilp_planner.problem.data import Plan, is_key_value
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.job_record import RacedPlan
from ilp_planner.problem.result import PlanResult, figures_of
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.sharding.race import Entrant, Timing, winner
from ilp_planner.sharding.rivals import our_rivals, stock_rival
from ilp_planner.solver import stopping
from ilp_planner.solver.starting import Search
from ilp_planner.wording import format_bytes, format_tally

BEST, STOCK = "our plan", "stock's plan"


@dataclass(frozen=True)
class Lineup:
    """The plans to time, of which the first is the predicted best.

    Attributes:
        results: Each distinct plan, under the first name that it was found by.
        stock: The name under which stock's plan is among those, if it is.
        no_race: Why none is timed, if none is.
    """

    results: Mapping[str, PlanResult]
    stock: str | None = None
    stock_remark: str = ""
    no_race: str = ""

    def entrants(self, best: PlannedModel) -> list[Entrant]:
        def entrant(name: str, result: PlanResult) -> Entrant:
            options = decode(best.catalog, result.problem, result.placements)
            plan = sharding_plan(options, best.request.topology, result.problem)
            return Entrant(name, plan, result.step_ms or 0.0)

        return [] if self.no_race else [entrant(*pair) for pair in self.results.items()]


def line_up(job: Job, best: PlannedModel, search: Search, seconds: float, left: float) -> Lineup:
    """`seconds` is the user's whole allowance, of which so many are `left`."""
    results, problem = {BEST: best.result}, best.result.problem
    if reason := _why_not_race(job, best, seconds, left):
        return Lineup(results, no_race=reason)

    def enter(name: str, plan: Plan) -> str | None:
        """Returns the name under which the plan races, if it can."""
        result = figures_of(problem, plan)
        same = (known for known, other in results.items() if other.placements == plan)
        if (name := next(same, name)) not in results and not _why_not_time(job, best, result):
            results[name] = result
        return name if name in results else None

    deadline = stopping.deadline_in(seconds * TUNING.rivals_share)
    for name, plan in our_rivals(best, stopping.StoppingRule(search.stop.work, deadline)):
        enter(name, plan)
    stock_plan, remark = stock_rival(best, seconds * TUNING.stock_share)
    stock = None if stock_plan is None else enter(STOCK, stock_plan)
    if stock_plan is not None and stock is None:
        remark = _why_not_time(job, best, figures_of(problem, stock_plan))
    by_prediction = sorted(results.items(), key=lambda pair: pair[1].objective_ms or 0.0)
    return Lineup(dict(by_prediction), stock, remark)


def _why_not_race(job: Job, best: PlannedModel, seconds: float, left: float) -> str:
    objective = best.request.objective
    if left <= 0:
        return f"seconds={seconds:g} left no time, so give more" if seconds else "seconds=0"
    if not goal_named(objective.minimize).is_time or objective.then:
        return "the objective asks for more than speed"
    if best.request.callbacks:
        return "callbacks decide the plan"
    return _why_not_time(job, best, best.result)


def _why_not_time(job: Job, best: PlannedModel, result: PlanResult) -> str:
    """A race holds a copy of each shard, beside any tables that are not on the meta device."""
    if any(is_key_value(option.kernel) for _, option, _ in result.choices()):
        return "a key-value kernel would write to the job's own storage"
    held = sum(t.weight.nbytes for t in best.catalog.model.facts.values() if t.weight.is_cpu)
    room = {"hbm": job.free_bytes, "ddr": host_bytes() // job.ranks_per_machine - held}
    for tier, free in room.items():
        needed = max(
            getattr(load, f"{tier}_bytes") + getattr(rank, f"batch_{tier}_bytes")
            for load, rank in zip(result.rank_loads, result.problem.ranks, strict=True)
        )
        if needed > (free := max(0, free if job.accelerators else job.free_bytes - held)):
            needs, has = format_bytes(needed), format_bytes(free)
            return f"a copy of the shards needs {needs}, and {has} is free"
    return ""


@dataclass(frozen=True)
class Outcome:
    """The plan that is taken, the race's table, and one sentence on both."""

    result: PlanResult
    race: tuple[RacedPlan, ...]
    words: str
    measured_ms: float | None = None


def outcome_of(lineup: Lineup, timings: Sequence[Timing]) -> Outcome:
    if lineup.no_race:
        result = lineup.results[BEST]
        return Outcome(result, (), _untimed(result, lineup.no_race))
    rows = {
        name: RacedPlan(
            name,
            _sharding_words(result),
            result.step_ms,
            timing.ms,
            len(timing.steps_ms),
            timing.failure or ("" if timing.ms else "time was too short"),
        )
        for (name, result), timing in zip(lineup.results.items(), timings, strict=True)
    }
    chosen = list(rows.values())[winner(timings)]
    stock = rows[lineup.stock] if lineup.stock else RacedPlan(STOCK)
    same = "" if stock.name == STOCK else f"it is the same as {stock.name}"
    remarks = same, stock.remark, lineup.stock_remark
    stock = rows[STOCK] = replace(stock, name=STOCK, remark="; ".join(filter(None, remarks)))
    result = lineup.results[chosen.name]
    if chosen.measured_ms is None:
        return Outcome(result, tuple(rows.values()), _untimed(result, chosen.remark))
    words = f"Took {chosen.name} ({chosen.sharding}): {chosen.measured_ms:.4g} ms a step, measured."
    if stock.measured_ms is None:
        words += f" Stock's was not timed: {stock.remark}."
    else:
        tie = ", a tie within the noise" if stock.measured_ms < chosen.measured_ms else ""
        words += f" Stock's, planned afresh ({stock.sharding}): {stock.measured_ms:.4g} ms{tie}."
    return Outcome(result, tuple(rows.values()), words, chosen.measured_ms)


def _untimed(result: PlanResult, reason: str) -> str:
    predicted = f": {result.step_ms:.4g} ms a step, predicted" if result.step_ms else ""
    return (
        f"Took the predicted best plan ({_sharding_words(result)}){predicted}. No race: {reason}."
    )


def _sharding_words(result: PlanResult) -> str:
    return format_tally(option.sharding_type for _, option, _ in result.choices())
