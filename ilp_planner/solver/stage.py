"""The search for one goal, in which a prover and an improver run side by side in rounds."""

import math
import random
from collections.abc import Callable, Sequence

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.data import Plan
from ilp_planner.problem.result import check_bound
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.bound.program import root_work
from ilp_planner.solver.bound.relaxation import (
    Relaxation,
    relax,
    without_capacities,
    without_misfits,
)
from ilp_planner.solver.bound.tree import Tree
from ilp_planner.solver.improve.improver import RoundStart
from ilp_planner.solver.improve.local_search import LocalSearch, round_counts
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.model.run import ModelResult, building_work
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import Patience, SolverParameters
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.solver.workers import Asked, Workers

_LEAST_GAP = 1e-7
"""The model's integer steps cannot prove a narrower gap."""


class Stage:
    """Holds the best plan and the bound for one instance.

    Attributes:
        impossible: It is proved that the instance has no plan.
    """

    def __init__(
        self,
        instance: Instance,
        starts: Sequence[Plan],
        options: SolverOptions,
        parameters: SolverParameters,
        on_round: Callable[["Stage"], None] = lambda _: None,
    ) -> None:
        """`starts` are valid plans, whose options the instance was told to keep."""
        self.instance, self._on_round, self._seed = instance, on_round, options.seed
        self._parameters, self._tuning = parameters, parameters.stage
        self.best: Packing | None = None
        self.cost, self.bound, self.impossible = math.inf, 0.0, False
        self._relaxation = self._without_capacities = without_capacities(instance)
        self._relaxed_at = math.inf
        self._workers = Workers(instance, options, parameters)
        self._improver = self._workers.improver
        self._tree: Tree | None = None
        self._is_refined = False
        self._tree_work, self._round_work = 0.0, self._tuning.first_round_work
        for plan in starts:
            self._offer(Packing.of(instance, instance.to_choices(plan)))

    @property
    def plan(self) -> Plan | None:
        return self.instance.to_plan(self.best.choices()) if self.best else None

    @property
    def gap(self) -> float:
        return 1 - self.bound / self.cost if self.cost else 0.0

    def _offer(self, packing: Packing | None) -> None:
        if packing and (cost := packing.cost()) < self.cost:
            self.best, self.cost = packing, cost

    def _ceiling(self) -> float:
        """Returns the best cost so far, or else a little more than any plan can cost."""
        instance = self.instance
        if self.best:
            return self.cost
        worst = instance.most_by_group(instance.sum_by_option(instance.rows) + instance.base)
        loads = (worst * instance.group_sizes[:, None]).sum(0) + instance.charges.amounts.sum(0)
        loads = np.minimum(loads, instance.room.max(1))
        limit = instance.limits.get(instance.goal, math.inf)
        return min(instance.value(loads) * 1.001 + ROUNDING, limit)

    def _wanted(self, gap: float) -> float:
        """A proof at exactly the gap could fall short of it by rounding, so a bit more is asked."""
        return self.cost * (1 - gap * 0.999) if self.best else self._ceiling()

    def find_first_plan(self, stop: StoppingRule) -> None:
        """Rounds the linear relaxation and packs it, with ever more room to spare if that fails."""
        instance, tuning, rng = self.instance, self._tuning, random.Random(self._seed)
        hardest_table = float(instance.least_by_group(instance.least_cost).max())
        self.raise_bound(max(self._without_capacities.bound, hardest_table * (1 - ROUNDING)))
        aim, share, patience = self.bound, tuning.first_share, tuning.first_patience
        if instance.limits:
            share, patience = tuning.limited_first_share, tuning.limited_first_patience
        elif self.best and instance.is_a_sum:
            share = tuning.outlined_first_share
        for fill in tuning.first_fills:
            if self.is_within(0) or (self.best and stop.deadline.has_passed()):
                break
            aim, relaxation = self._least_aim(aim, fill, stop)
            if relaxation is None:
                break
            relaxation = without_misfits(instance, stop, relaxation, fill)
            aim = max(aim, relaxation.bound)
            how = rng, self._parameters.local_search, self._improver.annealer
            local = LocalSearch(instance, relaxation.regret, *how)
            rounded = round_counts(instance, relaxation.counts, relaxation.regret)
            least = tuning.least_first_work + tuning.least_first_work_per_table * len(rounded)
            step = stop.step(max(stop.work_left * share, 0 if self.best else least))
            if packing := local.complete(rounded, aim, step):
                local.improve(packing, math.inf, patience, step, aim)
            self._offer(local.best)
            if self.best or stop.is_met():
                break
            aim *= tuning.retry_aim_growth
        if instance.is_a_sum and not (self.is_within(0) or stop.deadline.has_passed()):
            self._relax_again(stop)
            step = stop.share(self._parameters.outliner.first_share)
            known = self._relaxation, self.best, self.bound, self._ceiling()
            self._offer(self._improver.pack_first_outlines(*known, step))
        self._on_round(self)

    def _least_aim(
        self, aim: float, fill: float, stop: StoppingRule
    ) -> tuple[float, Relaxation | None]:
        """Finds about the least cost that the relaxation reaches with no piece above that cost."""
        instance, ceiling = self.instance, self._ceiling()
        for growth in self._tuning.aim_growths:
            aim = min(ceiling, aim * growth if aim else ceiling)
            relaxation = relax(instance, stop, instance.least_cost <= aim * (1 + ROUNDING), fill)
            if relaxation and relaxation.bound <= aim * self._tuning.most_bound_over_aim:
                return max(aim, relaxation.bound), relaxation
            if aim == ceiling or stop.deadline.has_passed():
                break
        return ceiling, None

    def _relax_again(self, stop: StoppingRule) -> None:
        """A better plan rules out more options, and the relaxation without them is tighter."""
        ceiling = self._ceiling()
        if ceiling < self._relaxed_at * self._tuning.relax_again_below:
            usable = self._without_capacities.worth_having(self.instance, ceiling)
            self._relaxation = relax(self.instance, stop, usable) or self._relaxation
            self._relaxed_at = ceiling
            self.raise_bound(self._relaxation.bound)

    def _tree_allowance(self, usable: Mask, stop: StoppingRule) -> float:
        """It gets more where CP-SAT's model is too large to prove much."""
        tuning, options = self._parameters.tree, int(usable.sum())
        is_wide = self.gap > tuning.wide_gap and self._tuning.is_large(options, self.instance.world)
        share = tuning.large_share if is_wide or tuning.are_many(options) else tuning.share
        return stop.work * share

    def _usable(self) -> Mask:
        return self._relaxation.worth_having(self.instance, self._ceiling())

    def _grow_tree(self, gap: float, stop: StoppingRule) -> None:
        """The narrower the gap, the finer the splits that are worth making."""
        if not self.best or self.is_within(gap):
            return
        instance, tuning, usable = self.instance, self._parameters.tree, self._usable()
        step = stop.at_most(self._tree_allowance(usable, stop) - self._tree_work)
        if step.is_met():
            return
        if self._tree is None:
            if root_work(instance, usable, stop.rates, tuning) > step.work:
                return
            self._tree = Tree(instance, usable, self.cost, tuning, step)
        self._tree.grow(self._wanted(gap), self.gap / tuning.gap_per_tolerance, step)
        self._tree_work += step.work_done
        self.raise_bound(self._tree.bound)
        self._on_round(self)

    def _refine_tree(self, gap: float, work: float, stop: StoppingRule) -> None:
        """Gives the tree the `work` of a round that stalled.

        Its best outline is packed once, when no error is left. Before that, packing is wasted.
        """
        instance, tree, usable = self.instance, self._tree, self._usable()
        is_large = self._tuning.is_large(int(usable.sum()), instance.world)
        step = stop.at_most(min(work, self._tree_allowance(usable, stop) - self._tree_work))
        is_wide = self.gap > max(gap, self._parameters.tree.refined_gap)
        if not (tree and is_large and is_wide) or self._is_refined or step.is_met():
            return
        tree.refine(self._wanted(gap), step)
        self._tree_work += step.work_done
        self.raise_bound(tree.bound)
        self._is_refined = not step.is_met()
        if self._is_refined and (outline := tree.best_outline()) and outline.cost < self.cost:
            rounded = round_counts(instance, outline.counts, outline.regret)
            found = ModelResult(self.bound, False, rounded, outline.cost, outline.peaks)
            self._workers.solutions.append(found)

    def grow_tree_on_credit(self, gap: float, stop: StoppingRule) -> None:
        """Gives the tree its whole share, if the first plan left less than that and a wide gap."""
        is_short = stop.work_left < self._tree_allowance(self._usable(), stop)
        if is_short and self.gap > self._parameters.tree.wide_gap:
            credit, wider = stop.step(stop.work), math.inf
            while self.gap < wider:  # Each narrower gap calls for finer splits.
                wider = self.gap
                self._grow_tree(gap, credit)

    def _worth_having(self, cost: float) -> Mask:
        usable = self._relaxation.worth_having(self.instance, cost)
        return usable & self._tree.worth_having(cost) if self._tree else usable

    def raise_bound(self, bound: float) -> None:
        """Plans that cost more than the ceiling were not searched, so the bound stops there."""
        if self.best:
            check_bound(self.instance.goal, self.cost, bound)
        self.bound = min(max(self.bound, bound), self._ceiling())

    def is_within(self, gap: float) -> bool:
        return bool(self.best) and self.cost * (1 - max(gap, _LEAST_GAP)) <= self.bound

    def search(
        self,
        gap: float,
        stop: StoppingRule,
        target: float = 0.0,
        most_bound: float = math.inf,
        patience: Patience | None = None,
        is_moot: Callable[[], bool] | None = None,
    ) -> None:
        """Runs rounds until the gap is proved or `stop` is met.

        It also ends once the cost is at most `target`, the bound is above `most_bound`, its
        `patience` is over, or it `is_moot`.
        """
        gaps = [(stop.work_done, self.gap)]
        gap, tuning = max(gap, _LEAST_GAP), self._tuning
        self._round_work = min(self._round_work, stop.work / 2)
        while not (self.impossible or self.is_within(gap) or self.cost <= target):
            if self.bound > most_bound or stop.is_met() or (is_moot and is_moot()):
                return
            self._relax_again(stop)
            self._grow_tree(gap, stop)
            if patience and len(gaps) > 1 and self.gap <= patience.least_gap:
                break
            building = building_work(self.instance, int(self._usable().sum()), stop.rates)
            work = max(self._round_work, tuning.models_per_round * building)
            growth, share = tuning.round_growth, tuning.most_round_share
            given = stop.work_left if stop.work_left < growth * work else work
            if patience and patience.is_futile(self.gap, stop.work_done, given, stop.work):
                return
            if stop.work_left > 0 and not self.is_within(gap):
                before = self.gap
                self._run_round(gap, target, given, stop)
                if self.gap > before * (1 - tuning.least_gain):
                    self._refine_tree(gap, given, stop)
            if self._workers.prover.by_hosts:
                growth, share = tuning.host_round_growth, tuning.most_host_round_share
            self._round_work = min(work * growth, max(work, stop.work * share))
            self._on_round(self)
            if patience and self.best:
                gaps.append((stop.work_done, self.gap))
                if patience.is_over(gaps, stop.work):
                    break
        if patience and self.gap <= patience.least_gap and not self.is_within(gap):
            self._pack_last_solution(stop)

    def _pack_last_solution(self, stop: StoppingRule) -> None:
        """It was meant for the next round. Packed as it is, it takes next to no work."""
        solutions = self._workers.solutions
        if solutions and (last := solutions[-1]).cost < self.cost:
            known = self._round_start(self.bound)
            self._offer(self._improver.with_plan(known, last.solution or [], stop).best)
            self._on_round(self)

    def _round_start(self, enough: float) -> RoundStart:
        found = self.best, self._workers.solutions, self._relaxation, self._workers.prover.placed
        return RoundStart(*found, self.bound, enough, self._ceiling())

    def _run_round(self, gap: float, target: float, work: float, stop: StoppingRule) -> None:
        workers, wanted = self._workers, self._wanted(gap)
        known = self._round_start(max(target, self.bound / (1 - gap)))
        asked = Asked(wanted, gap, self._worth_having)
        packings = workers.run_round(known, asked, work, stop)
        self.impossible = workers.refuted and not self.best
        for packing in packings:
            self._offer(packing)
        is_whole = workers.refuted and not self.instance.goal.is_time
        self.raise_bound(math.floor(wanted) + 1 if is_whole else workers.bound)
