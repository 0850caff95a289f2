"""The search for one goal: presolve, a first plan, and then rounds of bounding and improving.

In each round two jobs run side by side. The `Bounder` raises the lower bound, and the `Improver`
lowers the cost of the incumbent, which is the best plan so far. They share nothing that changes
within a round, so the order in which their threads run cannot matter.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ilp_planner.problem.data import Plan
from ilp_planner.problem.goals import LIMIT_SLACK
from ilp_planner.problem.result import check_bound
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.bound.bounder import Bounder
from ilp_planner.solver.bound.relaxation import relax, without_capacities
from ilp_planner.solver.improve.improver import Improver, RoundStart
from ilp_planner.solver.instance import LEAST_GAP, ROUNDING, Instance
from ilp_planner.solver.model.run import ModelResult
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import Stall, StoppingRule, side_by_side


class Stage:
    """Holds the incumbent, `best`, with its cost and the bound for one presolved instance."""

    def __init__(
        self,
        instance: Instance,
        starts: Sequence[Plan],
        options: SolverOptions,
        on_round: Callable[["Stage"], None] = lambda _: None,
    ) -> None:
        """`starts` are valid plans, whose options the instance was told to keep."""
        self.instance, self._on_round = instance, on_round
        self.best: Packing | None = None
        self.cost, self.bound, self.is_infeasible = math.inf, 0.0, False
        self._relaxation, self._relaxed_at = without_capacities(instance), math.inf
        self._bounder, self._improver = Bounder(instance, options), Improver(instance, options.seed)
        self._solutions: list[ModelResult] = []
        for plan in starts:
            self._offer(Packing.of(instance, instance.to_choices(plan)))
        hardest_table = float(instance.least_by_group(instance.least_cost).max())
        self._raise_bound(max(self._relaxation.bound, hardest_table * (1 - ROUNDING)))

    def search(
        self, gap: float, stop: StoppingRule, limit: float = math.inf, target: float = 0.0
    ) -> None:
        """Runs until the goal is settled, the work or the time is spent, or the gap stalls.

        Args:
            limit: A plan that costs more is of no use. Until one costs no more, the gap does not
                count, and the search is settled only by a bound above this.
            target: A plan of this cost settles it, whatever the gap.
        """
        cutoff = limit * (1 + 2 * LIMIT_SLACK)

        def has_plan() -> bool:
            return bool(self.best) and self.cost <= cutoff

        def is_settled() -> bool:
            if self.is_infeasible or self.bound > limit * (1 + LIMIT_SLACK):
                return True
            return has_plan() and (self.is_within(gap) or self.cost <= target)

        stall, work = Stall(gap, stop), self._improver.turn_work
        if not is_settled():
            self._find_first_plan(stop)
        while not (is_settled() or stop.is_met()):
            if has_plan() and stall.is_reached(self.gap):
                return
            asked = max(gap, LEAST_GAP) if has_plan() else LEAST_GAP
            # A proof at exactly the gap could fall short of it by rounding, so a bit more is asked.
            wanted = self.cost * (1 - asked * 0.999) if has_plan() else self._first_wanted(cutoff)
            self._run_round(asked, wanted, target, min(work, stop.work_left), stop)
            work = min(work * TUNING.round_growth, stop.work * TUNING.most_round_share)

    def _first_wanted(self, cutoff: float) -> float:
        """Any plan at all is wanted first, and then one within the limit."""
        return cutoff if self.best else self._ceiling()

    def _find_first_plan(self, stop: StoppingRule) -> None:
        step = stop.share(TUNING.first_plan_share)
        self._offer(self._improver.round_relaxation(self._known(self.bound), step))
        self._relax_again(stop)
        if self.instance.is_a_sum and not (self.is_within(0) or stop.deadline.has_passed()):
            step = stop.share(TUNING.first_plan_share)
            self._offer(self._improver.pack_first_assignments(self._known(self.bound), step))
        self._on_round(self)

    def _run_round(
        self, gap: float, wanted: float, target: float, work: float, stop: StoppingRule
    ) -> None:
        """Asks whether any plan costs `wanted` or less.

        Each job gets `work`, and the round counts as much as the busier one did.
        """
        known = self._known(max(target, self.bound / (1 - gap)))
        bounding, improving = (StoppingRule(work, stop.deadline) for _ in range(2))
        cost = self.cost if self.best else None
        jobs = (
            partial(self._bounder.run, self._relaxation, cost, self.bound, wanted, gap, bounding),
            partial(self._improver.run, known, improving),
        )
        proof, packing = side_by_side(jobs, stop.deadline)
        stop.count(max(stop.rates.least_step, bounding.work_done, improving.work_done))
        self._offer(packing)
        if proof.plan:
            self._offer(self._improver.packed(self._known(self.bound), proof.plan, stop))
        self._solutions = proof.solutions
        self.is_infeasible = proof.is_refuted and not self.best
        is_whole = proof.is_refuted and not self.instance.goal.is_time  # Bytes are whole numbers.
        self._raise_bound(math.floor(wanted) + 1 if is_whole else proof.bound)
        self._relax_again(stop)
        self._on_round(self)

    def _relax_again(self, stop: StoppingRule) -> None:
        """A better plan rules out more options, and the relaxation without them is tighter."""
        instance, ceiling = self.instance, self._ceiling()
        if ceiling * TUNING.near < self._relaxed_at and not stop.deadline.has_passed():
            usable = without_capacities(instance).usable_up_to(instance, ceiling)
            self._relaxation = relax(instance, stop, usable) or self._relaxation
            self._relaxed_at = ceiling
            self._raise_bound(self._relaxation.bound)

    def _known(self, enough: float) -> RoundStart:
        return RoundStart(
            best=self.best,
            solutions=self._solutions,
            relaxation=self._relaxation,
            placed=self._bounder.placed,
            bound=self.bound,
            enough=enough,
            ceiling=self._ceiling(),
        )

    def _offer(self, packing: Packing | None) -> None:
        if packing and (cost := packing.cost()) < self.cost:
            self.best, self.cost = packing, cost

    def _ceiling(self) -> float:
        """Returns the incumbent's cost, or else a little more than any plan can cost."""
        instance = self.instance
        if self.best:
            return self.cost
        worst = instance.most_by_group(instance.sum_by_option(instance.rows) + instance.base)
        loads = (worst * instance.group_sizes[:, None]).sum(0) + instance.charges.amounts.sum(0)
        loads = np.minimum(loads, instance.room.max(1))
        return instance.value(loads) * 1.001 + ROUNDING

    def _raise_bound(self, bound: float) -> None:
        """Plans that cost more than the ceiling were not searched, so the bound stops there."""
        if self.best:
            check_bound(self.instance.goal, self.cost, bound)
        self.bound = min(max(self.bound, bound), self._ceiling())

    def is_within(self, gap: float) -> bool:
        return bool(self.best) and self.cost * (1 - max(gap, LEAST_GAP)) <= self.bound

    @property
    def plan(self) -> Plan | None:
        return self.instance.to_plan(self.best.choices()) if self.best else None

    @property
    def gap(self) -> float:
        return 1 - self.bound / self.cost if self.cost else 0.0
