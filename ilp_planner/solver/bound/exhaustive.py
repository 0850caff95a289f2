"""Raises the bound of a small problem by trying every plan below ever higher costs.

It learns nothing as it goes, unlike CP-SAT, but it visits about a million nodes a second. That
pays where a few large pieces nearly fill each rank, which is where the other bounds are weakest.
"""

import math
from collections.abc import Callable

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.bound.question import Question
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.compiled.library import MOST_LOADS, compiled
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.parameters import ExhaustiveParameters
from ilp_planner.solver.stopping import StoppingRule


class Exhaustive:
    """Keeps an unanswered question from one run to the next, and then asks for less.

    Attributes:
        can_gain: The problem suits it, and it has not yet solved the easier one that it is shown.
    """

    def __init__(self, instance: Instance, parameters: ExhaustiveParameters) -> None:
        self._instance, self._tuning = instance, parameters
        self._question: Question | None = None
        self._step, self._easy_work, self.bound = parameters.first_step, parameters.easy_work, 0.0
        is_small = len(instance.group_of) <= parameters.most_tables
        is_small &= (
            instance.world <= parameters.most_ranks and 2 * len(instance.loads) <= MOST_LOADS
        )
        counts_moves = any(goal.counts_moves for goal in instance.terms)
        self.can_gain = is_small and instance.goal.is_time and not counts_moves and bool(compiled())

    def run(
        self,
        worth_having: Callable[[float], Mask],
        relaxation: Relaxation,
        wanted: float,
        gap: float,
        stop: StoppingRule,
    ) -> PartialPlan | None:
        """Works on whether any plan costs `wanted` or less, and returns the best that it meets."""
        instance, tuning, found = self._instance, self._tuning, None
        while self.can_gain and self.bound < wanted and not stop.is_met():
            question, most = self._question, min(wanted, self.bound + wanted * self._step)
            if question is None or question.cost <= self.bound:
                usable = worth_having(most)
                stop.count(stop.rates.least_step + stop.rates.option_set_up * usable.sum())
                if not instance.covers_all(usable):
                    self.bound = most
                    continue
                question = self._question = Question(instance, usable, relaxation, most, tuning)
                question.branches.share_wanted = 1 - gap * tuning.gap_share
            question.lower_to(most)
            is_answered, found = self._search(question, stop), question.found()
            if is_answered:
                # It proves nothing new only if the easier problem has a plan at the bound.
                self._question, self.can_gain = None, question.cost > self.bound
                self.bound = max(self.bound, question.cost)
                if found:
                    break
            work = question.branches.touched * stop.rates.branching_load
            is_easy = is_answered and work < self._easy_work
            if is_answered:
                self._easy_work = max(tuning.easy_work, work * tuning.easy_growth)
            self._step = max(self._step * (2 if is_easy else 0.5), tuning.least_step)
        return found

    def _search(self, question: Question, stop: StoppingRule) -> bool:
        library, branches, rate = compiled(), question.branches, stop.rates.branching_load
        assert library
        while not stop.is_met():
            before, work = branches.touched, self._tuning.call_work
            branches.until = before + math.ceil(work / rate)
            is_answered = library.branch(branches)
            stop.count((branches.touched - before) * rate)
            if is_answered:
                return True
        return False
