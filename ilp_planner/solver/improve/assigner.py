"""Makes option assignments by a short branch and bound under restrictions, and packs the best.

The cheapest options often cannot be packed. Those with smaller pieces, with room to spare, or in
fewer collectives cost a little more and can. Only packing tells how much restriction is needed.
"""

import random
from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.aggregate_lp import root_work
from ilp_planner.solver.bound.branch_and_bound import Assignment, BranchAndBound
from ilp_planner.solver.improve import restrictions
from ilp_planner.solver.improve.local_search import LocalSearch, round_counts
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_LEAST_WORK, _ROOT_SOLVES = 0.04, 10
"""An assignment need not be optimal, so its branch and bound gets the work of only a few solves."""
_TOLERANCE = 0.015
"""Packing errs by more than this share of a load, so a smaller violation is not branched on."""


@dataclass(frozen=True)
class _Start:
    """An assignment's first packing, which may overflow. The least `score` is the most hopeful."""

    score: float
    assignment: Assignment
    search: LocalSearch
    packing: Packing


class Assigner:
    """Keeps the assignments that wait to be improved."""

    def __init__(self, instance: Instance, annealer: Annealer, rng: random.Random) -> None:
        self._instance, self._annealer, self._rng = instance, annealer, rng
        self._sizes = instance.piece_sizes(np.inf)
        self._times = (instance.largest * instance.terms[instance.goal]).sum(axis=1)
        self._types = np.array([option.priced.sharding_type for option in instance.options])
        self._waiting: list[_Start] = []
        self._seen: set[bytes] = set()

    def add_ladder(self, usable: Mask, ceiling: float, stop: StoppingRule) -> None:
        """Adds assignments with ever smaller pieces, until those cost more than the ceiling."""
        instance, largest = self._instance, np.inf
        usable = restrictions.in_one_collective(instance, usable, self._types)
        for most, fill in zip(TUNING.piece_sizes, TUNING.fills[1:], strict=False):
            if most < largest and not stop.is_met():
                smaller = restrictions.up_to(instance, most, usable, self._sizes)
                if (assignment := self._add(smaller, fill, ceiling, stop)) is None:
                    return
                largest = self._sizes[assignment.counts > 0].max()

    def add_at_random(self, usable: Mask, best: Packing, stop: StoppingRule) -> None:
        """Draws restrictions, some of which lead where no series of moves from `best` does."""
        instance, rng = self._instance, self._rng
        usable = usable & restrictions.with_topics_settled(best, rng)
        if best.payers.any() and rng.random() < 0.5:
            charge = rng.choice(np.flatnonzero(best.payers).tolist())
            usable[instance.charges.options_with(charge)] = False
        if rng.random() < 0.5:
            usable = restrictions.in_one_collective(instance, usable, self._types)
        usable = restrictions.up_to(instance, rng.choice(TUNING.piece_sizes), usable, self._sizes)
        if rng.random() < 0.5:
            most = rng.choice(TUNING.piece_sizes) * self._times[best.option].max()
            usable = restrictions.up_to(instance, most * (1 - ROUNDING), usable, self._times)
        self._add(usable, rng.choice(TUNING.fills), best.cost(), stop)

    def _add(
        self, usable: Mask, fill: float, ceiling: float, stop: StoppingRule
    ) -> Assignment | None:
        instance = self._instance
        stop.count_array_calls(40, len(usable))
        if stop.is_met() or not instance.covers_all(usable):
            return None
        if (root := root_work(instance, usable)) > stop.work:
            return None
        step = stop.step(_LEAST_WORK + _ROOT_SOLVES * root)
        branching = BranchAndBound(instance, usable, ceiling, step, fill)
        branching.grow(ceiling, _TOLERANCE, step)
        if (assignment := branching.best_assignment()) is None:
            return None
        rounded = round_counts(instance, assignment.counts, assignment.reduced_costs)
        if (key := np.array([o for o, _ in rounded]).tobytes()) not in self._seen:
            self._seen.add(key)
            search = LocalSearch(instance, assignment.reduced_costs, self._rng, self._annealer)
            if packing := search.complete(rounded, assignment.cost, stop, assignment.peaks):
                overflow = (packing.held() / np.maximum(instance.room, 1)).max(initial=1)
                self._waiting.append(_Start(packing.cost() * overflow, assignment, search, packing))
        return assignment

    def improve_next(self, ceiling: float, enough: float, stop: StoppingRule) -> Packing | None:
        """Improves the most hopeful one for half a turn, and goes on if it is near the best."""
        self._waiting = [one for one in self._waiting if one.assignment.cost < ceiling * (1 - 1e-5)]
        start = min(self._waiting, key=lambda one: one.score, default=None)
        if start is None:
            return None
        self._waiting = [one for one in self._waiting if one is not start]
        aim, step = start.assignment.cost, stop.share(0.5)
        found = start.search.improve(start.packing, max(aim, enough), step, aim)
        if found and step.is_met() and found.cost() < ceiling * TUNING.near:
            found = start.search.improve(found.copy(), max(aim, enough), stop)
        return found
