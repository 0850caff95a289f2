"""Raises the bound of a small problem by branch and bound, under ever higher cutoffs.

It learns nothing as it goes, unlike CP-SAT, but it visits about a million nodes a second. That
pays where a few large pieces nearly fill each rank, which is where the other bounds are weakest.
"""

import math
from collections.abc import Callable

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.bound.decision import DecisionProblem
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.compiled.library import library
from ilp_planner.solver.instance import LEAST_GAP, Instance
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.stopping import StoppingRule

_MOST_SIZE = 32
"""The most tables, and the most ranks. The nodes grow exponentially with both."""
_FIRST_STEP, _LEAST_STEP = 0.02, 0.01
"""Each cutoff lies a step above the bound, as a share of the wanted cost. An unfinished search
proves nothing, so the step starts small. It doubles after an easy search, and otherwise halves,
but not so far that the next search would only repeat the last."""
_EASY_WORK, _EASY_GROWTH = 0.015, 3
"""A search is easy if it ends within this work, or within so many times the last one's. While the
work grows that slowly, a longer step saves searches."""
_CALL_WORK = 0.005
"""The work in one call of the C code. The stopping rule is heeded between calls."""


class Exhaustive:
    """Searches under rising cutoffs. The next run resumes an unfinished search, at a lower one.

    Attributes:
        bound: No plan costs less than this.
        can_gain: The problem suits it, and it has not yet solved its relaxation to optimality.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance, self._library = instance, library()
        self._decision: DecisionProblem | None = None
        self._step, self._easy_work, self.bound = _FIRST_STEP, _EASY_WORK, 0.0
        is_small = max(len(instance.group_of), instance.world) <= _MOST_SIZE
        is_small &= 2 * len(instance.loads) <= self._library.MOST_LOADS
        counts_moves = any(goal.counts_moves for goal in instance.terms)
        self.can_gain = is_small and instance.goal.is_time and not counts_moves

    def run(
        self,
        usable_up_to: Callable[[float], Mask],
        relaxation: Relaxation,
        incumbent_cost: float,
        stop: StoppingRule,
    ) -> PartialPlan | None:
        """Raises the bound towards the incumbent's cost, and returns any better plan it meets."""
        instance, found, wanted = self._instance, None, incumbent_cost * (1 - LEAST_GAP / 2)
        while self.can_gain and self.bound < wanted and not stop.is_met():
            decision, most = self._decision, min(wanted, self.bound + wanted * self._step)
            if decision is None or decision.cost <= self.bound:
                usable = usable_up_to(most)
                stop.count(stop.rates.least_step + stop.rates.option_set_up * usable.sum())
                if not instance.covers_all(usable):
                    self.bound = most
                    continue
                decision = self._decision = DecisionProblem(instance, usable, relaxation, most)
                decision.branches.share_wanted = 1 - LEAST_GAP / 2
            decision.lower_to(most)
            is_answered, found = self._search(decision, stop), decision.found()
            if is_answered:
                # It proves nothing new only if the relaxation has a plan at the bound.
                self._decision, self.can_gain = None, decision.cost > self.bound
                self.bound = max(self.bound, decision.cost)
                if found:
                    break
            work = decision.branches.touched * stop.rates.compiled_load
            is_easy = is_answered and work < self._easy_work
            if is_answered:
                self._easy_work = max(_EASY_WORK, work * _EASY_GROWTH)
            self._step = max(self._step * (2 if is_easy else 0.5), _LEAST_STEP)
        return found

    def _search(self, decision: DecisionProblem, stop: StoppingRule) -> bool:
        """Returns whether the search ended before the stopping rule was met."""
        branches, rate = decision.branches, stop.rates.compiled_load
        while not stop.is_met():
            before = branches.touched
            branches.until = before + math.ceil(_CALL_WORK / rate)
            is_answered = self._library.branch(branches)
            stop.count((branches.touched - before) * rate)
            if is_answered:
                return True
        return False
