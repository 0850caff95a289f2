"""Cools a packing from some temperature, in as many moves as the work allows."""

import math
import random
from functools import cached_property

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.solver.anneal.state import Translator
from ilp_planner.solver.compiled.library import SETTINGS, State, compiled
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import AnnealerParameters
from ilp_planner.solver.stopping import StoppingRule


class Annealer:
    """It keeps nothing between runs, so two threads may use it at once."""

    def __init__(self, instance: Instance, parameters: AnnealerParameters) -> None:
        self._instance, self._tuning = instance, parameters

    @cached_property
    def _translator(self) -> Translator:
        return Translator(self._instance)

    def free_tables(self, packing: Packing) -> int:
        """Returns how many of the packing's tables it can move."""
        if compiled() is None or not self._translator.is_possible:
            return 0
        return len(self._translator.free_tables(packing))

    def cool(
        self,
        packing: Packing,
        regret: Floats,
        enough: float,
        rng: random.Random,
        stop: StoppingRule,
    ) -> Packing | None:
        """Returns the cheapest packing that it meets which fits. The given one need not fit.

        It uses all of the work, unless it gets below a cost of `enough`.
        """
        instance, tuning, rates = self._instance, self._tuning, stop.rates
        cost, moves, tables = packing.cost(), compiled(), len(packing.option)
        if not (moves and cost > 0 and self.free_tables(packing)) or stop.is_met():
            return None
        run = self._translator.start(packing, regret, cost)
        state, each = run.state, stop.work_left / tuning.levels
        stop.count(rates.annealing_table * tables)
        stop.count_array_calls(60, instance.rows.size)
        self._draw_settings(state, rng)
        moves.prepare(state)
        per_try, done = round(rates.annealing_try / rates.annealing_load), 0
        for _ in range(tuning.levels):
            if state.best_cost * cost < enough or stop.deadline.has_passed():
                break
            level = stop.step(each)
            run.sort_pieces()  # Tables change their options, and so their pieces.
            stop.count_array_calls(20, 4 * state.cells)
            while not level.is_met() and not state.best_cost * cost < enough:
                work = min(level.work_left, tuning.most_call_work)
                moves.anneal(state, per_try, done + math.ceil(work / rates.annealing_load))
                before, done = done, state.touched + per_try * state.tried
                level.count((done - before) * rates.annealing_load)
            state.temperature *= tuning.cooling
            state.softness *= tuning.hardening
        return run.best() if state.best_cost < np.inf else None

    def _draw_settings(self, state: State, rng: random.Random) -> None:
        """No one setting suits every problem, so each run has its own."""
        tuning, tables, pace = self._tuning, state.tables, rng.choice(self._tuning.weight_paces)
        state.best_cost, state.random = np.inf, rng.getrandbits(63) + 1
        state.temperature = rng.choice(tuning.temperatures) / (tables * math.sqrt(tables))
        state.softness = rng.choice(tuning.softnesses) * min(state.ranks, tuning.soft_ranks)
        state.weight_rise, state.weight_fall = 1 + pace, 1 - pace * tuning.falling_pace
        state.arrays["weight"][state.arrays["term"] < 0] = tuning.first_weight
        for name in SETTINGS.split():
            setattr(state, name, getattr(tuning, name))
