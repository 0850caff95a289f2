"""Raises the bound by solving ever more exact CP-SAT models."""

import os
import random
from collections.abc import Callable

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.model.run import SEEDS, ModelResult, building_work, solve_model
from ilp_planner.solver.model.scope import COARSE, EXACT, FINE, ModelScope
from ilp_planner.solver.options import GroupOption
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_LEAST_REACH = 0.1
"""A cutoff that is nearer to the bound would prove too little, so the whole gap is tried again."""
_SPARE_SHARE = 0.1
"""One step places options beyond the chosen ones only within this share of the spare variables."""


class CpSatBound:
    """Starts with no option placed, and after each solve places the largest that were chosen.

    When a model is too hard to optimise, it only decides whether any solution
    reaches some cost between the bound and the best plan.

    Attributes:
        placed: Marks the options whose pieces the model puts in slots.
        refuted: The last run proved that no plan costs as little as was wanted.
    """

    def __init__(self, instance: Instance, options: SolverOptions) -> None:
        self._instance, self._rng = instance, random.Random(options.seed)
        self._workers = 1 if options.reproducible else os.cpu_count() or 1
        self.bound, self.refuted = 0.0, False
        self.placed = np.zeros(len(instance.options), dtype=bool)
        self._resolution = FINE if options.gap * COARSE < len(instance.group_of) else COARSE
        self._even_rows, self._all_placed = True, False
        self._is_stuck = False  # The model is solved, and cannot be made more exact.
        self._reach = 1.0  # The next cutoff lies this far from the bound to the best plan.
        self._variables = np.array([self._variable_count(option) for option in instance.options])
        rules, firsts = instance.rules, [group.tables[0] for group in instance.groups]
        self._has_rules = np.array([t in rules.ruled for t in firsts])[instance.option_groups]

    def _variable_count(self, option: GroupOption) -> int:
        if option.ranks is not None:  # It adds no variables, but a term for each shard.
            return len(option.ranks)
        allowed = self._instance.rules.allowed.get(self._instance.groups[option.group].tables[0])
        return len(allowed) if allowed else self._instance.world

    def run(
        self, usable_up_to: Callable[[float], Mask], wanted: float, gap: float, stop: StoppingRule
    ) -> list[ModelResult]:
        """Works on whether any plan costs `wanted` or less, and returns the solutions it meets."""
        instance, solutions, self.refuted = self._instance, [], False
        while self.bound <= wanted and not (self._is_stuck or self.refuted or stop.is_met()):
            is_close = self._reach == 1 or wanted - self.bound < gap * wanted
            most = wanted if is_close else self.bound + (wanted - self.bound) * self._reach
            usable = usable_up_to(most)
            if 2 * building_work(instance, int(usable.sum())) > stop.work_left:
                break  # Building the model would leave too little for solving it.
            scope = ModelScope(usable, self.placed, most, self._resolution, self._even_rows)
            seed = self._rng.randrange(SEEDS)
            found = solve_model(instance, scope, stop, gap / 4, seed, self._workers)
            self.bound = max(self.bound, found.bound)
            if found.solution:
                solutions.append(found)
            if found.finished and not found.solution:
                self.refuted = most == wanted
                self._reach = min(1.0, self._reach * 2)
            elif found.finished:
                self._is_stuck = not self._place_more(found, usable, wanted) and not self._refine()
            elif not (found.solution and self._place_more(found, usable, wanted)):
                self._reach = self._reach / 2 if self._reach > _LEAST_REACH else 1.0
        return solutions

    def _place_more(self, found: ModelResult, usable: Mask, wanted: float) -> bool:
        """Places more options, since a solution shows that this model cannot prove `wanted`.

        Returns whether there were any to place.
        """
        chosen = np.zeros(len(self._instance.options), dtype=bool)
        chosen[[o for o, _ in found.solution or ()]] = True
        size, unplaced = self._sizes(wanted), usable & ~self.placed
        self._all_placed = not (chosen & unplaced & (size > 0)).any()
        if self._all_placed:
            return False
        more = unplaced & (2 * size >= size[chosen & unplaced].max())
        spare = TUNING.most_variables - self._variables[usable & self.placed].sum()
        if self._variables[more].sum() > spare * _SPARE_SHARE:  # Then only the chosen ones.
            options = np.flatnonzero(more & chosen)
            options = options[np.argsort(-size[options], kind="stable")]
            more = np.zeros_like(more)
            more[options[self._variables[options].cumsum() <= spare]] = True
        self.placed = self.placed | more
        return bool(more.any())

    def _refine(self) -> bool:
        """Once every chosen option is placed, stops evening out rows, and then rounds less."""
        if not self._all_placed or self._resolution == EXACT:
            return False
        if not self._even_rows:
            self._resolution = FINE if self._resolution == COARSE else EXACT
        self._even_rows = False
        return True

    def _sizes(self, wanted: float) -> Floats:
        """Returns how much it matters to place each option. Rules bind only what is placed."""
        size = self._instance.piece_sizes(wanted)
        has_pieces = np.array([option.ranks is None for option in self._instance.options])
        return np.where(has_pieces, np.maximum(size, np.where(self._has_rules, 1.0, 1e-12)), size)
