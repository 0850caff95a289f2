"""Solves a problem: it meets the limits first, and then minimises the goals in their order.

Each of those steps is one `Stage`, and stage.py has its loop.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement, Plan, Problem
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.goals import LIMIT_SLACK, STEP_TIME, Goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import PlanResult, make_result, relative_gap
from ilp_planner.problem.rules.resolve import ResolvedRules, resolve_rules
from ilp_planner.problem.settings import goals_of, limits_of
from ilp_planner.problem.variations import first_goal_only, with_objective
from ilp_planner.solver.greedy import Greedy
from ilp_planner.solver.improve.rank_order import busiest_first
from ilp_planner.solver.improve.residence import without_needless_offloading
from ilp_planner.solver.instance import Instance, task_of
from ilp_planner.solver.parameters import RATES, TUNING
from ilp_planner.solver.plain.cp_sat import PlainSolver
from ilp_planner.solver.presolve.collectives import merge_collectives
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import plural

Limits = Mapping[Goal, float]
ANY_GAP = 0.999999
"""A search for this gap ends at its first plan."""
_UNCUT_OPTIONS = 1000
"""With so few, a first packing takes no longer than a greedy plan, so no deadline cuts it."""


@dataclass(frozen=True)
class Solution:
    """A plan that is not checked yet, and the bound that is proved on its problem's first goal."""

    problem: Problem
    plan: Plan
    bound: float


def find_plan(
    problem: Problem, search: Search, starts: Sequence[Plan] = (), gap: float = 0.0
) -> Solution:
    """Returns the best plan that the search's work finds. Each call gets all of that work.

    Args:
        starts: Plans to start from. Any that are not valid are passed over.
        gap: A gap to settle for, if it is wider than the one in the search's options.

    Raises:
        NoPlanError: It is proved that there is no plan.
        OutOfTimeError: The search stopped before it found one.
    """
    solver = _Solver(problem, resolve_rules(problem), search, max(gap, search.options.gap))
    if not problem.tables:
        return Solution(problem, (), 0.0)
    with search.log.phase("search"):
        return solver.solve(starts, search.stop.step(search.stop.work))


def insist_on_plan(problem: Problem, search: Search, starts: Sequence[Plan] = ()) -> Solution:
    """Is `find_plan`, but with neither a plan nor a proof of none it goes on with far more work."""
    try:
        return find_plan(problem, search, starts)
    except OutOfTimeError:
        if search.stop.deadline.has_passed():
            raise
    longer = replace(search, stop=search.stop.step(search.stop.work * TUNING.retry_growth))
    first = find_plan(first_goal_only(problem), longer, starts, ANY_GAP)
    found = find_plan(problem, search, [first.plan])
    return replace(found, bound=max(found.bound, first.bound))


def check(solution: Solution, search: Search) -> PlanResult:
    """Has the checker validate the plan, and computes its figures afresh from the prices."""
    with search.log.phase("check"):
        repeats = search.options.reproducible and not search.stop.deadline.cut_short
        gap = search.options.gap
        result = make_result(solution.problem, solution.plan, solution.bound, gap, repeats)
    return search.log.added_to(result)


@dataclass(frozen=True)
class _Solver:
    """Runs a `Stage` for each limit and each goal of one problem."""

    problem: Problem
    rules: ResolvedRules
    search: Search
    gap: float

    def solve(self, starts: Sequence[Plan], stop: StoppingRule) -> Solution:
        problem, objective = self.problem, self.problem.objective
        first, *later = goals_of(objective)
        are_named = objective.tolerance > 0 or objective.then is not None
        if first is STEP_TIME and not are_named:  # TorchRec's estimates add nothing to a profile's.
            later = []
        later_share = TUNING.later_goals_share if are_named else TUNING.tie_break_share
        main = stop.share(1 - later_share if later else 1)
        self._keep_time_back(stop)
        if self.search.options.method == "cp_sat":
            shares = {first: main.work / stop.work, **{g: later_share / len(later) for g in later}}
            plain = PlainSolver(problem, self.search, self.gap, self._is_valid)
            return Solution(problem, *plain.solve(shares, starts, stop))
        plans = self._meet_limits(first, self._valid_starts(starts, first, later, main), main)
        plan, bound = self._minimise_first(first, plans, main)

        limits, earlier = limits_of(objective), first
        for goal in later:
            most = self._value(plan, earlier) * (1 + objective.tolerance)
            limits[earlier], earlier = min(most, limits.get(earlier, most)), goal
            known = [plan, *(start for start in plans if self._meets(start, limits))]
            plan = min(known, key=lambda one: self._value(one, goal))
            step = stop.step(stop.work * later_share / len(later))
            if are_named or step.work > self._set_up_work([plan]):
                plan = self._minimise_later(goal, limits, plan, step)
        if first is STEP_TIME and self.gap and not are_named:
            plan = self._with_fewer_collectives(plan, first)
        plan = without_needless_offloading(problem, plan, self._is_valid)
        return Solution(problem, busiest_first(problem, plan, self._is_valid), bound)

    def _valid_starts(
        self, starts: Sequence[Plan], first: Goal, later: Sequence[Goal], stop: StoppingRule
    ) -> list[Plan]:
        """The previous plan is a start too. If moves count, other tables are fitted around it."""
        tables, unlimited = self.problem.tables, with_objective(self.problem, limits={})
        stays = tuple(table.stay or Placement(-1, ()) for table in tables)
        plans = [plan for plan in (*starts, stays) if not find_faults(unlimited, plan)]
        for goal in later:
            if goal.counts_moves and stays not in plans and any(table.stay for table in tables):
                least = {goal: sum(table.move_bytes for table in tables if not table.stay)}
                step = stop.share(TUNING.first_plan_share)
                if stage := self._stage(None, first, least, [], step):
                    stage.search(ANY_GAP, step)
                    plans += filter(None, [stage.plan])
        return plans

    def _meet_limits(self, first: Goal, plans: list[Plan], stop: StoppingRule) -> list[Plan]:
        """Minimises each limited goal in turn, just until its limit holds."""
        met = {}
        for goal, limit in limits_of(self.problem.objective).items():
            met[goal] = limit
            if goal is first or any(self._meets(plan, met) for plan in plans):
                continue
            earlier = {g: most for g, most in met.items() if g not in (goal, first)}
            step = stop.share(0.5)
            if not (stage := self._stage("meeting limits", goal, earlier, plans, step)):
                break
            stage.search(0, step, limit, target=limit)
            _refuse_if_infeasible(stage, limit)
            plans = [*plans, *filter(None, [stage.plan])]
        return plans

    def _minimise_first(
        self, goal: Goal, plans: list[Plan], stop: StoppingRule
    ) -> tuple[Plan, float]:
        """Returns the plan and its bound."""
        limits = limits_of(self.problem.objective)
        limit, bound = limits.pop(goal, math.inf), 0.0
        if stage := self._stage("searching", goal, limits, plans, stop):
            stage.search(self.gap, stop, limit)
            _refuse_if_infeasible(stage, limit)
            plans, bound = list(filter(None, [stage.plan])), stage.bound
        plans = self._starts(goal, limits_of(self.problem.objective), plans)
        if stop.deadline.cut_short or (not plans and stop.deadline.has_passed()):
            plans, bound = self._with_greedy(goal, plans, bound)
        if not plans:
            raise self._out_of_time(stop)
        return min(plans, key=lambda plan: self._value(plan, goal)), bound

    def _minimise_later(self, goal: Goal, limits: Limits, plan: Plan, stop: StoppingRule) -> Plan:
        others = {limited: most for limited, most in limits.items() if limited is not goal}
        if stage := self._stage("breaking ties", goal, others, [plan], stop):
            stage.search(self.gap, stop)
        return (stage and stage.plan) or plan

    def _stage(
        self,
        phase: str | None,
        goal: Goal,
        limits: Limits,
        plans: Sequence[Plan],
        stop: StoppingRule,
    ) -> Stage | None:
        """Presolves. It is None if the deadline passes meanwhile. Only a `phase` is reported."""

        def check_time() -> None:
            if (plans or self._options > _UNCUT_OPTIONS) and stop.deadline.has_passed():
                raise self._out_of_time(stop)

        def on_round(stage: Stage) -> None:
            if phase:
                best = stage.cost if stage.best else None
                self.search.log.report(phase, goal.name, best, stage.bound)
                self._keep_time_back(stop, stage.best.shard_count() if stage.best else 0)

        try:
            check_time()
            starts = self._starts(goal, limits, plans)
            instance = Instance(self.problem, self.rules, goal, limits, starts, check_time)
            check_time()
        except OutOfTimeError:
            return None
        stop.count(self._set_up_work(starts))
        return Stage(instance, starts, self.search.options, on_round)

    def _with_greedy(self, goal: Goal, plans: list[Plan], bound: float) -> tuple[list[Plan], float]:
        """Adds a greedy plan and its bound, if the deadline has left no plan or only poor ones."""

        def are_poor() -> bool:
            most = max(self.gap, TUNING.poor_gap)
            return all(relative_gap(self._value(plan, goal), bound) > most for plan in plans)

        if are_poor() and all(table.options for table in self.problem.tables):
            greedy = Greedy(self.problem, self.rules, goal)
            bound = max(bound, greedy.bound())
            if are_poor() and (plan := greedy.plan(self._is_valid)):
                plans = [*plans, *self._merged(goal, {}, [plan])]
        return plans, bound

    def _with_fewer_collectives(self, plan: Plan, goal: Goal) -> Plan:
        """What all-to-alls gain by overlapping is a profile's least certain figure."""
        merged = merge_collectives(self.problem, plan, "table_wise")
        most = self._value(plan, goal) * (1 + TUNING.least_overlap_gain)
        is_taken = merged != plan and self._value(merged, goal) <= most and self._is_valid(merged)
        return merged if is_taken else plan

    def _starts(self, goal: Goal, limits: Limits, plans: Sequence[Plan]) -> list[Plan]:
        return [plan for plan in self._merged(goal, limits, plans) if self._meets(plan, limits)]

    def _merged(self, goal: Goal, limits: Limits, plans: Sequence[Plan]) -> list[Plan]:
        """Returns the plans in as few collectives as presolve leaves, where that costs nothing."""
        if task_of(self.problem, self.rules, goal, limits).can_merge_collectives:
            return [merge_collectives(self.problem, plan) for plan in plans]
        return list(plans)

    def _is_valid(self, plan: Plan) -> bool:
        return not find_faults(self.problem, plan)

    def _value(self, plan: Plan, goal: Goal) -> float:
        return PlanLoads(self.problem, plan).value(goal)

    def _meets(self, plan: Plan, limits: Limits) -> bool:
        """Allows half of the checker's slack, so that the checker is sure to accept the plan."""
        slack = 1 + LIMIT_SLACK / 2
        return all(self._value(plan, goal) <= limit * slack for goal, limit in limits.items())

    @cached_property
    def _options(self) -> int:
        distinct = {id(table.options): len(table.options) for table in self.problem.tables}
        return sum(distinct.values())

    def _set_up_work(self, starts: Sequence[Plan]) -> float:
        tables = len(self.problem.tables) * (1 + len(starts))
        return RATES.option_set_up * self._options + RATES.table_set_up * tables

    def _keep_time_back(self, stop: StoppingRule, shards: int = 0) -> None:
        items = self._options + len(self.problem.tables) + shards
        stop.deadline.keep_back(TUNING.kept_share, TUNING.kept_seconds_per_item * items)

    def _out_of_time(self, stop: StoppingRule) -> OutOfTimeError:
        problem = self.problem
        wanted = " that meets the limits" if problem.objective.limits else ""
        size = f"{plural(len(problem.tables), 'table')} on {plural(len(problem.ranks), 'rank')}"
        return stop.deadline.error(f"searching for a first plan{wanted} for {size}")


def _refuse_if_infeasible(stage: Stage, limit: float = math.inf) -> None:
    """Raises if the stage has proved that there is no plan, or none within the goal's limit."""
    if stage.is_infeasible:
        raise NoPlanError("No plan exists: the tables do not fit within the rules and limits.")
    if stage.bound > limit * (1 + LIMIT_SLACK):
        goal = stage.instance.goal
        least, most = goal.format(stage.bound), goal.format(limit)
        detail = f"{goal.name} is at least {least}, and its limit is {most}."
        raise NoPlanError(f"No plan exists: {detail}", detail=detail)
