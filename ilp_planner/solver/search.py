"""Solves a problem: it meets the limits first, and then minimises the goals in their order."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ilp_planner.problem.checker import LIMIT_SLACK, find_faults
from ilp_planner.problem.data import Placement, Plan, Problem
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.goals import Goal, goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import PlanResult, make_result, relative_gap
from ilp_planner.problem.rules.resolve import ResolvedRules, resolve_rules
from ilp_planner.problem.settings import goals_of, limits_of
from ilp_planner.problem.variations import first_goal_only, with_objective
from ilp_planner.problem.wording import plural
from ilp_planner.solver.greedy import Greedy
from ilp_planner.solver.improve.rank_order import busiest_first
from ilp_planner.solver.instance import Instance, task_of
from ilp_planner.solver.parameters import Patience
from ilp_planner.solver.presolve.collectives import merge_collectives
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule

Limits = Mapping[Goal, float]
IsMoot = Callable[[Plan, float], bool]
"""Given the first goal's best plan and its gap, says that no more search is wanted."""
ANY_GAP = 0.999999
"""A search for this gap ends at its first plan."""


@dataclass(frozen=True)
class Solution:
    """A plan that is not checked yet, and the bound that is proved on its problem's first goal."""

    problem: Problem
    plan: Plan
    bound: float


def find_plan(
    problem: Problem,
    search: Search,
    starts: Sequence[Plan] = (),
    share: float = 1.0,
    gap: float = 0.0,
    easier_bound: float | None = None,
    is_moot: IsMoot | None = None,
) -> Solution:
    """Returns the best plan that this share of the remaining work finds.

    Args:
        starts: Plans to start from. Any that are not valid are passed over.
        gap: A gap to settle for, if it is wider than the one in the search's options.
        easier_bound: What is proved for the first goal's `easier` one, whose best plan is a start.

    Raises:
        NoPlanError: It is proved that there is no plan.
        OutOfTimeError: The search stopped before it found one.
    """
    gap = max(gap, search.options.gap)
    solver = _Solver(problem, resolve_rules(problem), search, gap, easier_bound, is_moot)
    if not problem.tables:
        return Solution(problem, (), 0.0)
    least = search.stop.work * search.parameters.search.least_share
    with search.log.phase("search"):
        return solver.solve(starts, search.stop.step(max(search.stop.work_left, least) * share))


def insist_on_plan(
    problem: Problem, search: Search, starts: Sequence[Plan] = (), is_moot: IsMoot | None = None
) -> Solution:
    """Is `find_plan`, but with no plan it goes on with far more work, or until the deadline."""
    growths, any_plan = search.parameters.search.retry_growths, first_goal_only(problem)
    for growth in (None, *growths):
        try:
            if growth is None:
                return find_plan(problem, search, starts, is_moot=is_moot)
            longer = replace(search, stop=search.stop.step(search.stop.work * growth))
            first = find_plan(any_plan, longer, starts, gap=ANY_GAP)
            found = find_plan(problem, search, [first.plan], is_moot=is_moot)
            return replace(found, bound=max(found.bound, first.bound))
        except OutOfTimeError:
            if search.stop.deadline.has_passed():
                raise
    raise OutOfTimeError(
        f"No plan was found in {sum(growths)} times the usual work, and none is proved to be "
        "impossible. The memory, the rules or the limits leave next to no room: ease them, or "
        "give a long timeout_seconds."
    )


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
    easier_bound: float | None
    is_moot: IsMoot | None

    def solve(self, starts: Sequence[Plan], stop: StoppingRule) -> Solution:
        problem, objective, tuning = (
            self.problem,
            self.problem.objective,
            self.search.parameters.search,
        )
        first, *later = goals_of(objective)
        self._keep_time_back(stop)
        unlimited = with_objective(problem, limits={})
        stays = tuple(table.stay or Placement(-1, ()) for table in problem.tables)
        plans = [plan for plan in (*starts, stays) if not find_faults(unlimited, plan)]
        are_named = objective.tolerance > 0 or objective.then is not None
        if self._is_hasty(first) and not are_named:  # TorchRec's estimates add nothing to it.
            later = [goal for goal in later if not goal.is_time]
        later_share = tuning.sum_later_goals_share if first.easier else tuning.later_goals_share
        later_share = tuning.named_later_goals_share if are_named else later_share
        main = stop.share(1 - later_share if later else 1)
        for goal in later:
            if goal.counts_moves and stays not in plans:
                plans += self._without_moves(first, goal, main.share(tuning.no_moves_share))
        plans = self._meet_limits(first, plans, main)
        plan, bound, set_up_work = self._minimise_first(first, plans, main)
        if self._is_moot(plan, relative_gap(self._value(plan, first), bound)):
            return Solution(problem, plan, bound)
        limits, earlier = limits_of(objective), first
        for goal in later:
            most = self._value(plan, earlier) * (1 + objective.tolerance)
            limits[earlier], earlier = min(most, limits.get(earlier, most)), goal
            work = stop.work * later_share / len(later)
            if not are_named:
                items = len(problem.tables) + len(problem.ranks)
                work = min(work, tuning.tie_break_work + tuning.tie_break_work_per_item * items)
            known = [plan, *(start for start in plans if self._meets(start, limits))]
            plan = min(known, key=lambda one: self._value(one, goal))
            if are_named or work > set_up_work:
                plan = self._minimise_later(goal, limits, plan, stop.step(work))
        if self._is_hasty(first) and not are_named:
            plan = self._with_fewer_collectives(plan, first)
        return Solution(problem, busiest_first(problem, plan, self._is_valid), bound)

    def _is_valid(self, plan: Plan) -> bool:
        return not find_faults(self.problem, plan)

    def _with_fewer_collectives(self, plan: Plan, goal: Goal) -> Plan:
        """What all-to-alls gain by overlapping is a profile's least certain figure."""
        merged = merge_collectives(self.problem, plan, "table_wise")
        most = self._value(plan, goal) * (1 + self.search.parameters.search.least_overlap_gain)
        is_taken = merged != plan and self._value(merged, goal) <= most and self._is_valid(merged)
        return merged if is_taken else plan

    def _is_moot(self, plan: Plan | None, gap: float) -> bool:
        return bool(self.is_moot and plan and self.is_moot(plan, gap))

    def _is_hasty(self, goal: Goal) -> bool:
        return goal.ends_at_stall and self.gap >= self.search.parameters.search.least_hasty_gap

    def _patience(self, goal: Goal) -> Patience | None:
        tuning = self.search.parameters.search
        if self._is_hasty(goal):
            return tuning.hasty_patience
        if not self.search.is_untimed or self.gap < tuning.least_hasty_gap:
            return None
        return tuning.untimed_sum_patience if goal.easier else tuning.untimed_patience

    def _value(self, plan: Plan, goal: Goal) -> float:
        return PlanLoads(self.problem, plan).value(goal)

    def _meets(self, plan: Plan, limits: Limits) -> bool:
        """Allows half of the checker's slack, so that the checker is sure to accept the plan."""
        slack = 1 + LIMIT_SLACK / 2
        return all(self._value(plan, goal) <= limit * slack for goal, limit in limits.items())

    def _starts(self, goal: Goal, limits: Limits, plans: Sequence[Plan]) -> list[Plan]:
        if task_of(self.problem, self.rules, goal, limits).can_merge_collectives:
            plans = [merge_collectives(self.problem, plan) for plan in plans]
        return [plan for plan in plans if self._meets(plan, limits)]

    @cached_property
    def _options(self) -> int:
        return sum(
            {id(table.options): len(table.options) for table in self.problem.tables}.values()
        )

    def _keep_time_back(self, stop: StoppingRule, shards: int = 0) -> None:
        tuning, tables = self.search.parameters.search, len(self.problem.tables)
        seconds = tuning.kept_seconds_per_table * tables + self.search.seconds_per_shard * shards
        seconds += tuning.kept_seconds_per_option * self._options
        stop.deadline.keep_back(tuning.kept_share, seconds)

    def _stage(
        self,
        phase: str | None,
        goal: Goal,
        limits: Limits,
        plans: Sequence[Plan],
        stop: StoppingRule,
    ) -> Stage | None:
        """Sets up a stage and looks for its first plan. Without a `phase`, it reports nothing.

        It is None if the deadline passes during the set-up.
        """
        search = self.search
        is_cut = plans or self._options > search.parameters.search.most_uncut_options

        def check_time() -> None:
            if is_cut and stop.deadline.has_passed():
                raise self._out_of_time(stop)

        def on_round(stage: Stage) -> None:
            if phase:
                search.log.report(phase, goal.name, stage.cost if stage.best else None, stage.bound)
                self._keep_time_back(stop, stage.best.shard_count() if stage.best else 0)

        try:
            check_time()
            starts = self._starts(goal, limits, plans)
            instance = Instance(self.problem, self.rules, goal, limits, starts, check_time)
            check_time()
        except OutOfTimeError:
            return None
        stop.count(_set_up_work(instance, starts, stop))
        stage = Stage(instance, starts, search.options, search.parameters, on_round)
        stage.find_first_plan(stop)
        return stage

    def _without_moves(self, first: Goal, moves: Goal, stop: StoppingRule) -> list[Plan]:
        """Returns the previous plan with the other tables fitted in, if that is found at once.

        It reports no progress, since its bound holds only for plans that move nothing.
        """
        tables = self.problem.tables
        if not any(table.stay for table in tables):
            return []
        least = {moves: sum(table.move_bytes for table in tables if not table.stay)}
        stage = self._stage(None, first, least, [], stop)
        return [plan] if stage and (plan := stage.plan) else []

    def _meet_limits(self, first: Goal, plans: list[Plan], stop: StoppingRule) -> list[Plan]:
        """Minimises each limited goal in turn, just until its limit holds."""
        met = {}
        for goal, limit in limits_of(self.problem.objective).items():
            met[goal] = limit
            if goal is first or any(self._meets(plan, met) for plan in plans):
                continue
            step = stop.share(self.search.parameters.search.limit_share)
            earlier = {g: most for g, most in met.items() if g not in (goal, first)}
            if not (stage := self._stage("meeting limits", goal, earlier, plans, step)):
                break
            stage.search(0, step, target=limit, most_bound=limit * (1 + LIMIT_SLACK))
            _refuse_if_impossible(stage, limit)
            plans = [*plans, *filter(None, [stage.plan])]
        return plans

    def _minimise_first(
        self, goal: Goal, plans: list[Plan], stop: StoppingRule
    ) -> tuple[Plan, float, float]:
        """Returns the plan, the bound, and about the work of setting up a later goal."""
        problem, gap, tuning = self.problem, self.gap, self.search.parameters.search
        limits = limits_of(problem.objective)
        limit, known_bound = limits.pop(goal, math.inf), 0.0
        if self.easier_bound is not None:
            known_bound = self.easier_bound
        elif goal.easier:
            step = stop.share(tuning.easier_goal_share)
            if easier := self._stage(
                "finding a start", goal_named(goal.easier), limits, plans, step
            ):
                easier.search(tuning.easier_goal_gap, step)
                _refuse_if_impossible(easier)
                plans = [*plans, *filter(None, [easier.plan])]
                known_bound = easier.bound
        known_bound = known_bound if goal.is_at_least_easier(problem) else 0.0
        if not (stage := self._stage("searching", goal, limits, plans, stop)):
            return *self._or_greedy(goal, plans, known_bound, stop), 0.0
        most_bound = limit * (1 + LIMIT_SLACK)
        stage.raise_bound(known_bound)
        if self.search.is_untimed:
            stage.grow_tree_on_credit(gap, stop)
        stage.search(
            gap,
            stop,
            most_bound=most_bound,
            patience=self._patience(goal),
            is_moot=self.is_moot and (lambda: self._is_moot(stage.plan, stage.gap)),
        )
        is_small = len(problem.tables) <= tuning.finish_tables
        is_wanted = not (self._is_hasty(goal) or self._is_moot(stage.plan, stage.gap))
        if is_wanted and not self.search.is_untimed:  # Before a deadline, the plan comes first.
            stage.grow_tree_on_credit(gap, stop)
        if is_small and gap < tuning.finish_gap and is_wanted:
            stage.search(0, stop.at_most(tuning.finish_work), most_bound=most_bound)
        if stage.cost > limit * (1 + LIMIT_SLACK / 2) >= stage.bound:
            stage.search(0, stop, limit, most_bound)
        _refuse_if_impossible(stage, limit)
        plan = stage.plan
        if plan is None or not self._meets(plan, limits_of(problem.objective)):
            if not stop.deadline.has_passed():
                raise self._out_of_time(stop)
            return *self._or_greedy(goal, plans, stage.bound, stop), 0.0
        bound = stage.bound
        if not self.search.is_untimed and self._is_poor(goal, [plan], bound):
            plan, bound = self._or_greedy(goal, [plan], bound, stop)
        return plan, bound, _set_up_work(stage.instance, [plan], stop)

    def _is_poor(self, goal: Goal, plans: Sequence[Plan], bound: float) -> bool:
        """With an `easier_bound`, the plans come from a search that has asked this already."""
        if plans and self.easier_bound is not None:
            return False
        most = max(self.gap, self.search.parameters.search.poor_gap)
        return all(relative_gap(self._value(plan, goal), bound) > most for plan in plans)

    def _or_greedy(
        self, goal: Goal, plans: Sequence[Plan], bound: float, stop: StoppingRule
    ) -> tuple[Plan, float]:
        """Returns the best of these plans and, if they are poor, a greedy one, with a bound."""
        problem = self.problem
        plans = self._starts(goal, limits_of(problem.objective), plans)
        is_wanted = not bound or self._is_poor(goal, plans, bound)
        if is_wanted and all(table.options for table in problem.tables):
            greedy = Greedy(problem, self.rules, goal, self.search.parameters.greedy)
            bound = max(bound, greedy.bound())
            if self._is_poor(goal, plans, bound) and (plan := greedy.plan(self._is_valid)):
                plans += self._starts(goal, {}, [plan])
        if not plans:
            raise self._out_of_time(stop)
        return min(plans, key=lambda plan: self._value(plan, goal)), bound

    def _out_of_time(self, stop: StoppingRule) -> OutOfTimeError:
        problem = self.problem
        wanted = " that meets the limits" if problem.objective.limits else ""
        size = f"{plural(len(problem.tables), 'table')} on {plural(len(problem.ranks), 'rank')}"
        return stop.deadline.error(f"searching for a first plan{wanted} for {size}")

    def _minimise_later(self, goal: Goal, limits: Limits, plan: Plan, stop: StoppingRule) -> Plan:
        others = {limited: most for limited, most in limits.items() if limited is not goal}
        if stage := self._stage("breaking ties", goal, others, [plan], stop):
            stage.search(self.gap, stop)
        return (stage and stage.plan) or plan


def _set_up_work(instance: Instance, plans: Sequence[Plan], stop: StoppingRule) -> float:
    tables_work = stop.rates.table_set_up * len(instance.group_of) * (1 + len(plans))
    return stop.rates.option_set_up * len(instance.options) + tables_work


def _refuse_if_impossible(stage: Stage, limit: float = math.inf) -> None:
    """Raises if the stage has proved that there is no plan, or none within the goal's limit."""
    if stage.impossible:
        raise NoPlanError("No plan exists: the tables do not fit within the rules and limits.")
    if stage.bound > limit * (1 + LIMIT_SLACK):
        goal = stage.instance.goal
        least, most = goal.format(stage.bound), goal.format(limit)
        detail = f"{goal.name} is at least {least}, and its limit is {most}."
        raise NoPlanError(f"No plan exists: {detail}", detail=detail)
