"""The job that finds a first plan, and lowers the incumbent's cost in each round."""

import random
from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.relaxation import Relaxation, relax
from ilp_planner.solver.improve.assigner import Assigner
from ilp_planner.solver.improve.local_search import LocalSearch, round_counts
from ilp_planner.solver.improve.restrictions import up_to
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.model.run import SEEDS, ModelResult, solve_model
from ilp_planner.solver.model.scope import ModelScope
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.starting import default_work
from ilp_planner.solver.stopping import StoppingRule


@dataclass(frozen=True)
class RoundStart:
    """What is known at the start of a round.

    Attributes:
        best: The incumbent.
        solutions: What CP-SAT met in the last round.
        placed: Marks the options that its model places.
        enough: A plan of this cost ends the search.
        ceiling: No plan that costs more is of any use.
    """

    best: Packing | None
    solutions: list[ModelResult]
    relaxation: Relaxation
    placed: Mask
    bound: float
    enough: float
    ceiling: float


class Improver:
    """Takes turns at two tactics: local search from the incumbent, and choosing options afresh.

    Attributes:
        turn_work: The work of one turn. It suits the problem's size, whatever the whole work is.
    """

    def __init__(self, instance: Instance, seed: int) -> None:
        self._instance, self._rng = instance, random.Random(seed)
        self._annealer = Annealer(instance)
        self.turn_work = TUNING.turn_share * default_work(len(instance.group_of), instance.world)
        self._assigner = Assigner(instance, self._annealer, self._rng)
        self._work_by_tactic = {self._search_locally: 0.0, self._assign_again: 0.0}

    def round_relaxation(self, known: RoundStart, stop: StoppingRule) -> Packing | None:
        """Rounds the linear relaxation and packs it, with ever more room to spare if that fails."""
        instance, aim = self._instance, known.bound
        for fill in TUNING.fills[1:]:
            if known.best and stop.is_met():
                break
            aim, relaxation = self._least_aim(aim, known.ceiling, fill, stop)
            if relaxation is None:
                break
            local = LocalSearch(instance, relaxation.reduced_costs, self._rng, self._annealer)
            step = stop.step(self.turn_work)
            rounded = round_counts(instance, relaxation.counts, relaxation.reduced_costs)
            if packing := local.complete(rounded, aim, step):
                local.improve(packing, np.inf, step, aim)
            if local.best or known.best or stop.is_met():
                return local.best
            aim *= TUNING.within_reach
        return None

    def _least_aim(
        self, aim: float, ceiling: float, fill: float, stop: StoppingRule
    ) -> tuple[float, Relaxation | None]:
        """Finds about the least cost that the relaxation reaches with no piece above that cost."""
        instance, growth = self._instance, TUNING.near
        while True:
            aim, growth = min(ceiling, aim * growth if aim else ceiling), growth * growth
            relaxation = relax(instance, stop, instance.least_cost <= aim * (1 + ROUNDING), fill)
            if relaxation and relaxation.bound <= 1.5 * aim:
                return max(aim, relaxation.bound), relaxation
            if aim == ceiling or stop.deadline.has_passed():
                return ceiling, None

    def pack_first_assignments(self, known: RoundStart, stop: StoppingRule) -> Packing | None:
        """Rounding does poorly on a sum of terms, so that also gets assignments at the start."""
        local = self._local_search(known)
        usable = known.relaxation.usable_up_to(self._instance, known.ceiling)
        self._assigner.add_ladder(usable, known.ceiling, stop)
        for _ in range(TUNING.patience):
            self._improve_next_assignment(local, known, stop.step(self.turn_work))
            if stop.is_met():
                break
        return local.best

    def packed(self, known: RoundStart, plan: PartialPlan, stop: StoppingRule) -> Packing | None:
        """Returns this plan if it is valid and cheaper, and otherwise the incumbent."""
        local = self._local_search(known)
        if packing := local.complete(plan, known.ceiling, stop):
            local.offer(packing, stop)
        return local.best

    def run(self, known: RoundStart, stop: StoppingRule) -> Packing | None:
        """Works for one round, and returns the incumbent at its end. A turn is never cut short."""
        local, used = self._local_search(known), self._work_by_tactic
        for found in reversed(known.solutions):
            if local.cost > known.enough and not stop.is_met():
                self._complete(found, local, known, stop)
        while local.cost > known.enough and not stop.is_met():
            turn = stop.step(self.turn_work)
            if local.best:
                tactic = min(used, key=used.__getitem__)
                tactic(local, known, turn)
                used[tactic] += turn.work_done
            else:
                self._ask_cp_sat(local, known, turn)
            stop.count(stop.rates.least_step)
        return local.best

    def _local_search(self, known: RoundStart) -> LocalSearch:
        instance, relaxation = self._instance, known.relaxation
        usable = relaxation.usable_up_to(instance, known.ceiling * TUNING.near)
        reduced_costs = np.where(usable, relaxation.reduced_costs, np.inf)
        local = LocalSearch(instance, reduced_costs, self._rng, self._annealer)
        if known.best:
            local.best, local.cost = known.best, known.ceiling
        return local

    def _complete(
        self, found: ModelResult, local: LocalSearch, known: RoundStart, stop: StoppingRule
    ) -> None:
        """Packs a solution of CP-SAT's, and improves it."""
        aim, turn = max(found.cost, known.bound), stop.step(self.turn_work)
        if packing := local.complete(found.solution or [], aim, turn, found.peaks):
            local.improve(packing, max(known.enough, aim), turn, aim)

    def _search_locally(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        assert local.best
        local.improve(local.best.copy(), known.enough, stop)

    def _assign_again(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        assert local.best
        usable = known.relaxation.usable_up_to(self._instance, local.cost)
        for _ in range(2):  # The more hopeful one is improved.
            self._assigner.add_at_random(usable, local.best, stop)
        self._improve_next_assignment(local, known, stop.step(self.turn_work))

    def _improve_next_assignment(
        self, local: LocalSearch, known: RoundStart, stop: StoppingRule
    ) -> None:
        ceiling = min(known.ceiling, local.cost)
        if found := self._assigner.improve_next(ceiling, known.enough, stop):
            local.offer(found, stop)

    def _ask_cp_sat(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        """Where rules defeat packing, CP-SAT places the larger pieces, with room for the rest."""
        instance, rng = self._instance, self._rng
        room = instance.room * rng.choice(TUNING.fills)
        if instance.table_load is not None:
            room[instance.table_load] = instance.room[instance.table_load]
        usable = known.relaxation.usable_up_to(instance, known.ceiling)
        sizes = instance.piece_sizes(known.ceiling)
        usable = up_to(instance, rng.choice(TUNING.piece_sizes), usable, sizes)
        if instance.covers_all(usable):
            scope = ModelScope(usable, known.placed, known.ceiling, even_rows=True, room=room)
            found = solve_model(instance, scope, stop, TUNING.near - 1, rng.randrange(SEEDS))
            if found.solution:
                self._complete(found, local, known, stop)
