"""Simulated annealing with geometric cooling, in as many moves as the work allows."""

import math
import random
from functools import cached_property

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.solver.anneal.state import AnnealingRun, Translator
from ilp_planner.solver.compiled.library import library
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.stopping import StoppingRule

_TEMPERATURES = (0.2, 0.5, 1.2)
"""First temperatures, as shares of the cost over tables ** 1.5. With more tables, a move changes
the cost by less."""
_SOFTNESSES = (0.004, 0.012, 0.03)
"""How much the maximum over ranks is smoothed at first, as shares of the cost for each rank. Under
a true maximum, only a move on the highest rank would change the energy."""
_MOST_SOFT_RANKS = 64
"""The smoothing grows with the ranks only up to so many, or it would hide the maximum."""
_WEIGHT_PACES = (0.006, 0.03, 0.1)
"""How fast the penalty of a violated capacity adapts. A slow pace explores infeasible plans for
longer, and a fast one returns to feasible plans sooner."""
_LEVELS, _COOLING = 16, 0.77
"""Each level multiplies the temperature and the smoothing by `_COOLING`. The last has a fiftieth of
the first's, so the run ends as a descent on nearly the true objective."""
_CALL_WORK = 0.02
"""The most work in one call of the C code. The deadline and Ctrl-C are heeded between calls."""


class Annealer:
    """Improves packings by simulated annealing. It keeps nothing between runs."""

    def __init__(self, instance: Instance) -> None:
        self._instance, self._library = instance, library()

    @cached_property
    def _translator(self) -> Translator:
        return Translator(self._instance)

    def free_tables(self, packing: Packing) -> int:
        """Returns how many of the packing's tables it can move."""
        if not self._translator.is_possible:
            return 0
        return len(self._translator.free_tables(packing))

    def cool(
        self,
        packing: Packing,
        reduced_costs: Floats,
        enough: float,
        rng: random.Random,
        stop: StoppingRule,
    ) -> Packing | None:
        """Returns the cheapest feasible packing that it meets. The given one may be infeasible.

        It prefers options with low `reduced_costs`. It uses all of the work, unless it gets
        below a cost of `enough`.
        """
        instance, rates = self._instance, stop.rates
        cost, tables = packing.cost(), len(packing.option)
        if not (cost > 0 and self.free_tables(packing)) or stop.is_met():
            return None
        run = self._translator.start(packing, reduced_costs, cost)
        state, each = run.state.c, stop.work_left / _LEVELS
        stop.count(rates.table_set_up * tables)
        stop.count_array_calls(60, instance.rows.size)
        _draw_settings(run, rng)
        self._library.prepare(state)
        per_try, done = round(rates.annealing_try / rates.compiled_load), 0
        for _ in range(_LEVELS):
            if state.best_cost * cost < enough or stop.deadline.has_passed():
                break
            level = stop.step(each)
            run.sort_pieces()  # Tables change their options, and so their pieces.
            stop.count_array_calls(20, 4 * state.cells)
            while not level.is_met() and not state.best_cost * cost < enough:
                work = min(level.work_left, _CALL_WORK)
                self._library.anneal(state, per_try, done + math.ceil(work / rates.compiled_load))
                before, done = done, state.touched + per_try * state.tried
                level.count((done - before) * rates.compiled_load)
            state.temperature *= _COOLING
            state.softness *= _COOLING
        return run.best() if state.best_cost < np.inf else None


def _draw_settings(run: AnnealingRun, rng: random.Random) -> None:
    """Draws a run's settings at random, since no one setting suits every problem."""
    state = run.state.c
    state.weight_pace = rng.choice(_WEIGHT_PACES)
    state.best_cost, state.random = np.inf, rng.getrandbits(63) + 1
    state.temperature = rng.choice(_TEMPERATURES) / (state.tables * math.sqrt(state.tables))
    state.softness = rng.choice(_SOFTNESSES) * min(state.ranks, _MOST_SOFT_RANKS)
