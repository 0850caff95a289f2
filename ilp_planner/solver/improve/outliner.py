"""Has small trees choose all options under several restrictions, and packs the best choices.

The cheapest options often cannot be packed. Those with smaller pieces, with room to spare, or in
fewer collectives cost a little more and can. Only packing tells how much restriction is needed.
"""

import random
from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.program import root_work
from ilp_planner.solver.bound.tree import Outline, Tree
from ilp_planner.solver.improve.local_search import LocalSearch, round_counts
from ilp_planner.solver.improve.restrictions import (
    in_one_collective,
    over_whole_hosts,
    up_to,
)
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import SolverParameters
from ilp_planner.solver.stopping import StoppingRule


@dataclass(frozen=True)
class _Start:
    """A first packing of an outline, which may overflow. The least `score` is the most hopeful."""

    score: float
    outline: Outline
    search: LocalSearch
    packing: Packing


class Outliner:
    """Keeps the outlines that wait to be improved.

    Attributes:
        effort: How many times the usual work a turn calls for. It grows as outlines pack badly,
            since one long annealing then gets further than several short ones.
    """

    def __init__(
        self,
        instance: Instance,
        annealer: Annealer,
        rng: random.Random,
        parameters: SolverParameters,
    ) -> None:
        self._instance, self._rng, self._parameters = instance, rng, parameters
        self._annealer, self._tuning = annealer, parameters.outliner
        self._sizes = instance.piece_sizes(np.inf)
        self._times = (instance.largest * instance.terms[instance.goal]).sum(axis=1)
        self._types = np.array([option.priced.sharding_type for option in instance.options])
        self._waiting: list[_Start] = []
        self._seen: set[bytes] = set()
        self.effort = 1.0

    def add_ladder(self, usable: Mask, ceiling: float, stop: StoppingRule) -> None:
        """Adds outlines with ever smaller pieces, until those cost more than the ceiling."""
        usable, largest = in_one_collective(self._instance, usable, self._types), np.inf
        for most, fill in self._tuning.ladder:
            if stop.is_met():
                return
            if most < largest:
                outline = self._add(
                    up_to(self._instance, most, usable, self._sizes), fill, ceiling, stop
                )
                if outline is None:
                    return
                largest = self._sizes[outline.counts > 0].max()

    def add_by_hosts(self, usable: Mask, ceiling: float, stop: StoppingRule) -> None:
        """Splits every table over whole hosts. On full devices, no series of moves leads there."""
        if (usable & self._instance.in_blocks).any() and not stop.deadline.has_passed():
            self._add(over_whole_hosts(self._instance, usable), 1.0, ceiling, stop)

    def add_at_random(
        self, usable: Mask, best: Packing | None, ceiling: float, stop: StoppingRule
    ) -> None:
        instance, rng, tuning = self._instance, self._rng, self._tuning
        if rng.random() < tuning.whole_hosts_chance:
            usable = over_whole_hosts(instance, usable)
        if rng.random() < tuning.one_collective_chance:
            usable = in_one_collective(instance, usable, self._types)
        usable = up_to(instance, rng.choice(tuning.most_sizes), usable, self._sizes)
        if best:
            most = rng.choice(tuning.most_times) * self._times[best.option].max()
            usable = up_to(instance, most, usable, self._times)
        self._add(usable, rng.choice(tuning.fills), ceiling, stop)

    def _add(self, usable: Mask, fill: float, ceiling: float, stop: StoppingRule) -> Outline | None:
        instance, parameters = self._instance, self._parameters
        stop.count_array_calls(40, len(usable))
        is_too_large = root_work(instance, usable, stop.rates, parameters.tree) > stop.work
        if is_too_large or not instance.covers_all(usable):
            return None
        step = stop.step(self._tuning.tree_work + self._tuning.tree_work_per_option * usable.sum())
        tree = Tree(instance, usable, ceiling, parameters.tree, step, fill)
        tree.grow(ceiling, self._tuning.tolerance, step)
        if (outline := tree.best_outline()) is None:
            return None
        rounded = round_counts(instance, outline.counts, outline.regret)
        if (key := np.array([o for o, _ in rounded]).tobytes()) not in self._seen:
            self._seen.add(key)
            search = LocalSearch(
                instance, outline.regret, self._rng, parameters.local_search, self._annealer
            )
            if packing := search.complete(rounded, outline.cost, stop, outline.peaks):
                overflow = (packing.held() / np.maximum(instance.room, 1)).max(initial=1)
                self._waiting.append(_Start(packing.cost() * overflow, outline, search, packing))
        return outline

    def improve_next(self, ceiling: float, enough: float, stop: StoppingRule) -> Packing | None:
        """Improves the most hopeful outline, and goes on if that comes near the ceiling."""
        tuning = self._tuning
        most = ceiling * (1 - tuning.least_gain)
        self._waiting = [start for start in self._waiting if start.outline.cost < most]
        start = min(self._waiting, key=lambda one: one.score, default=None)
        if start is None:
            return None
        self._waiting = [one for one in self._waiting if one is not start]
        aim, patience = start.outline.cost, round(tuning.patience * self.effort)
        step = stop.share(tuning.trial_share)
        found = start.search.improve(start.packing, max(aim, enough), patience, step, aim)
        if found and step.is_met() and found.cost() < ceiling * tuning.near_within:
            found = start.search.improve(found.copy(), max(aim, enough), patience, stop)
        if not found or found.cost() > aim * tuning.packed_within:
            self.effort = min(self.effort * tuning.effort_growth, tuning.most_effort)
        return found
