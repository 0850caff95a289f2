"""Rates a packing by how far its loads stand above their ceilings. Moves try to lower that."""

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.goals import Goal
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import TUNING

_CEILING_STEPS = 12
"""What an aim takes off the peaks is dealt to the terms in so many equal parts."""


class Penalty:
    """Each load has a ceiling: its capacity, or its share of the cost that is aimed at.

    An excess x, as a share of that capacity or cost, is penalised by weight * x * (x + knee). A
    small knee spreads an excess over many ranks, and a large one only asks for less in all. Weights
    grow where an excess will not go away, which pushes it elsewhere.

    Only IEEE arithmetic is used, and no BLAS, so that every machine takes the same steps.
    """

    def __init__(self, instance: Instance, aim: float, knee: float = TUNING.knees[0]) -> None:
        self.instance, self.aim, self.knee, room = instance, aim, knee, instance.room
        self._limits = _limits_of(instance)
        scale = np.where(np.isfinite(room), room, 0).max(axis=1)
        for goal, size in {**self._limits, instance.goal: aim}.items():
            is_term = instance.terms[goal] > 0
            scale[is_term] = size
            if goal.counts_moves:  # A move loads every rank, so it would count many times over.
                scale[is_term] = max(size, instance.base[:, is_term].max()) * instance.world**0.5
        self.per_unit = (1 / np.where(scale > 0, scale, 1.0))[:, None]
        self.weight, self._resting_weight = np.ones(room.shape), np.ones((len(room), 1))
        self.ceiling = room

    def weigh_limits(self, weight: float) -> None:
        """Makes an excess over a capacity or a limit weigh this much more than one over the aim."""
        is_term = self.instance.terms[self.instance.goal] > 0
        self._resting_weight = np.where(is_term, 1.0, weight)[:, None]
        self.weight = self.weight * self._resting_weight

    def fade(self) -> None:
        """Lets the weights that have grown fall part of the way back."""
        grown = self.weight - self._resting_weight
        self.weight = self._resting_weight + grown * TUNING.weight_fade

    def set_ceilings(self, packing: Packing, peaks: Floats | None = None) -> None:
        """Divides the aim and each limit among their terms, and cuts where that costs least."""
        peaks = packing.load.max(axis=1) if peaks is None else peaks
        ceiling, steps = self.instance.room.copy(), _CEILING_STEPS
        aim = min(self.aim, self._limits.get(self.instance.goal, np.inf))
        for goal, most in {**self._limits, self.instance.goal: aim}.items():
            terms, owners = self.instance.term_numbers[goal]
            shares = np.full(owners.max(initial=-1) + 1, -np.inf)
            np.maximum.at(shares, owners, peaks[terms])
            excess = shares.sum() - most
            if len(shares) == 1:
                shares = np.array([most])
            elif excess <= 0:
                shares = shares - excess / max(1, len(shares))
            else:
                levels = shares[:, None] - np.arange(steps + 1) * (excess / steps)
                over = packing.load[terms, None, :] - levels[owners, :, None]
                cost = self.of(over * self.per_unit[terms, None], self.weight[terms, None])
                costs = np.zeros(levels.shape)
                np.add.at(costs, owners, cost.sum(axis=2))
                rises = np.where(levels[:, 1:] < 0, np.inf, np.diff(costs, axis=1))
                cuts = np.argsort(rises, axis=None, kind="stable")[:steps] // steps
                shares = shares - np.bincount(cuts, minlength=len(shares)) * (excess / steps)
            ceiling[terms] = np.minimum(ceiling[terms], shares[owners, None])
        self.ceiling = ceiling

    def excess(self, packing: Packing) -> Floats:
        """Returns how far each load is above its ceiling. It is negative where there is room."""
        return (packing.held() - self.ceiling) * self.per_unit

    def of(self, excess: Floats, weight: Floats) -> Floats:
        over = np.maximum(excess, 0.0)
        return over * (over + self.knee) * weight

    def total(self, packing: Packing) -> float:
        return float(self.of(self.excess(packing), self.weight).sum())


def _limits_of(instance: Instance) -> dict[Goal, float]:
    return {goal: most * (1 + ROUNDING / 10) for goal, most in instance.limits.items()}


def is_valid(packing: Packing, peaks: Floats) -> bool:
    """Whether the packing is a plan at all, whatever its cost."""
    instance = packing.instance
    return (
        bool((packing.held() <= instance.room).all())
        and all(instance.value(peaks, goal) <= most for goal, most in _limits_of(instance).items())
        and packing.keeps_plan_rules()
    )
