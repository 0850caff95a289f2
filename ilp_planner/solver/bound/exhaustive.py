"""Raises the bound of a small problem by branch and bound, under ever higher cutoffs.

It learns nothing as it goes, unlike CP-SAT, but it visits about a million nodes a second. That
pays where a few large pieces nearly fill each rank, which is where the other bounds are weakest.
"""

import math
from collections.abc import Callable

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.bound.question import Question
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.compiled.library import library
from ilp_planner.solver.instance import Instance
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
_GAP_SHARE = 0.25
"""An incumbent lowers the cutoff to this share of the allowed gap below its cost. That prunes the
plans which tie with it, and still proves a bound well within the gap."""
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
        self._question: Question | None = None
        self._step, self._easy_work, self.bound = _FIRST_STEP, _EASY_WORK, 0.0
        is_small = max(len(instance.group_of), instance.world) <= _MOST_SIZE
        is_small &= 2 * len(instance.loads) <= self._library.MOST_LOADS
        counts_moves = any(goal.counts_moves for goal in instance.terms)
        self.can_gain = is_small and instance.goal.is_time and not counts_moves

    def run(
        self,
        worth_having: Callable[[float], Mask],
        relaxation: Relaxation,
        wanted: float,
        gap: float,
        stop: StoppingRule,
    ) -> PartialPlan | None:
        """Raises the bound towards `wanted`, and returns the incumbent, if it meets one."""
        instance, found = self._instance, None
        while self.can_gain and self.bound < wanted and not stop.is_met():
            question, most = self._question, min(wanted, self.bound + wanted * self._step)
            if question is None or question.cost <= self.bound:
                usable = worth_having(most)
                stop.count(stop.rates.least_step + stop.rates.option_set_up * usable.sum())
                if not instance.covers_all(usable):
                    self.bound = most
                    continue
                question = self._question = Question(instance, usable, relaxation, most)
                question.branches.share_wanted = 1 - gap * _GAP_SHARE
            question.lower_to(most)
            is_answered, found = self._search(question, stop), question.found()
            if is_answered:
                # It proves nothing new only if the relaxation has a plan at the bound.
                self._question, self.can_gain = None, question.cost > self.bound
                self.bound = max(self.bound, question.cost)
                if found:
                    break
            work = question.branches.touched * stop.rates.branching_load
            is_easy = is_answered and work < self._easy_work
            if is_answered:
                self._easy_work = max(_EASY_WORK, work * _EASY_GROWTH)
            self._step = max(self._step * (2 if is_easy else 0.5), _LEAST_STEP)
        return found

    def _search(self, question: Question, stop: StoppingRule) -> bool:
        """Returns whether the search ended before the stopping rule was met."""
        branches, rate = question.branches, stop.rates.branching_load
        while not stop.is_met():
            before = branches.touched
            branches.until = before + math.ceil(_CALL_WORK / rate)
            is_answered = self._library.branch(branches)
            stop.count((branches.touched - before) * rate)
            if is_answered:
                return True
        return False
