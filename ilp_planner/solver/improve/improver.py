"""Turns the model's solutions into plans, and makes the best plan better."""

import random
from dataclasses import dataclass, replace

import numpy as np

from ilp_planner.problem.arrays import Mask
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.relaxation import Relaxation, relax
from ilp_planner.solver.improve.local_search import LocalSearch
from ilp_planner.solver.improve.outliner import Outliner
from ilp_planner.solver.improve.restrictions import up_to
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.model.hosts import suits_hosts
from ilp_planner.solver.model.run import SEEDS, STRATEGIES, WITHOUT_LP, ModelResult, solve_model
from ilp_planner.solver.model.scope import ModelScope
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import SolverParameters
from ilp_planner.solver.stopping import StoppingRule


@dataclass(frozen=True)
class RoundStart:
    """What is known at the start of a round.

    Attributes:
        solutions: What the prover met in the last round.
        placed: Marks the options that the prover places.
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
    """Gives turns to its tactics, and more of them to those that have paid off lately."""

    def __init__(
        self, instance: Instance, annealer: Annealer, seed: int | str, parameters: SolverParameters
    ) -> None:
        self._instance, self._rng = instance, random.Random(seed)
        self._parameters, self._tuning = parameters, parameters.improver
        self.annealer = annealer
        self._outliner = Outliner(instance, self.annealer, self._rng, parameters)
        self._topics: dict[str, list[str]] = {}
        for topic, value in sorted({pair for o in instance.options for pair in o.priced.agrees}):
            self._topics.setdefault(topic, []).append(value)
        self._tactics = [self._search_locally, self._outline_again]
        # For a sum of terms, trees choose better than CP-SAT does, but they know no rules.
        if instance.rules.ruled or self._topics or not instance.is_a_sum:
            self._tactics.append(self._choose_again)
        every_option = np.ones(len(instance.options), dtype=bool)
        self._tactics += [self._choose_hosts] * suits_hosts(
            instance, every_option, parameters.model
        )
        self._work_used = dict.fromkeys([*self._tactics, self._choose_again], 0.0)
        self._runners_up: list[tuple[float, int, Packing]] = []
        self._turn_work = self._tuning.turn_work + self._tuning.turn_work_per_rank * instance.world
        self._turn_work += self._tuning.turn_work_per_table * len(instance.group_of)

    def _local_search(self, known: RoundStart) -> LocalSearch:
        instance, relaxation, rng = self._instance, known.relaxation, self._rng
        usable = relaxation.worth_having(instance, known.ceiling * self._tuning.option_slack)
        regret = np.where(usable, relaxation.regret, np.inf)
        local = LocalSearch(instance, regret, rng, self._parameters.local_search, self.annealer)
        if known.best:
            local.best, local.cost = known.best, known.ceiling
        return local

    def with_plan(self, known: RoundStart, plan: PartialPlan, stop: StoppingRule) -> RoundStart:
        """Returns what is known with this plan, if that is valid and cheaper."""
        local = self._local_search(known)
        if packing := local.complete(plan, known.ceiling, stop):
            local.offer(packing, stop)
        return replace(known, best=local.best, ceiling=min(known.ceiling, local.cost))

    def _turn(self, stop: StoppingRule) -> StoppingRule:
        """A turn has the usual work even if less is left, and more only if that is left."""
        wanted = min(self._turn_work * self._outliner.effort, stop.work_left)
        return stop.step(max(self._turn_work, wanted))

    def run(self, known: RoundStart, stop: StoppingRule) -> Packing | None:
        """Works for one round, and returns the best plan that is known at its end."""
        tuning, local = self._tuning, self._local_search(known)
        for number, found in enumerate(reversed(known.solutions)):
            if local.cost > known.enough and not (number and stop.is_met()):
                self._complete(found, local, known, stop)
        while local.cost > known.enough and not stop.is_met():
            tactic = min(self._tactics, key=self._work_used.__getitem__)
            tactic = tactic if local.best else self._choose_again
            before, work_before = local.cost, stop.work_done
            tactic(local, known, self._turn(stop))
            stop.count(stop.rates.least_step)
            paid_off = before - local.cost > tuning.notable_gain * (local.cost - known.bound)
            discount = tuning.paid_off_discount if paid_off else 1.0
            self._work_used[tactic] += (stop.work_done - work_before) * discount
        return local.best

    def _complete(
        self, found: ModelResult, local: LocalSearch, known: RoundStart, stop: StoppingRule
    ) -> None:
        """Packs a solution and improves it. The more it promises to gain, the more work it gets."""
        tuning, aim = self._tuning, max(found.cost, known.bound)
        promise = tuning.turns_per_promise * (local.cost / aim - 1) if aim else 0.0
        stop = stop.step(self._turn_work * (1 + max(0.0, min(tuning.most_extra_turns, promise))))
        if packing := local.complete(found.solution or [], aim, stop, found.peaks):
            enough = max(known.enough, aim)
            self._remember(
                local.improve(packing, enough, tuning.solution_patience, stop, aim), local
            )

    def _remember(self, packing: Packing | None, local: LocalSearch, turns: int = 0) -> None:
        """Keeps a few plans that are not the best, since one of them may lead to a better one."""
        if packing and packing is not local.best:
            cost = packing.cost() * (1 + self._tuning.runner_up_handicap * turns)
            ranked = sorted([*self._runners_up, (cost, turns, packing)], key=lambda one: one[0])
            self._runners_up = ranked[: self._tuning.runners_up]

    def _search_locally(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        """Goes on from the best plan, or from one that is nearly as good."""
        tuning, others = self._tuning, self._runners_up
        patience = round(tuning.best_patience * self._outliner.effort)
        is_close = others and others[0][0] < local.cost * tuning.runner_up_within
        if is_close and self._rng.random() < tuning.runner_up_chance:
            _, turns, packing = others.pop(0)
            better = local.improve(packing.copy(), known.enough, patience, stop)
            self._remember(better, local, turns + 1)
        elif local.best:
            local.improve(local.best.copy(), known.enough, patience, stop)

    def pack_first_outlines(
        self,
        relaxation: Relaxation,
        best: Packing | None,
        bound: float,
        ceiling: float,
        stop: StoppingRule,
    ) -> Packing | None:
        """Packs the most hopeful outlines, and returns the best plan that is then known."""
        tuning, usable = self._parameters.outliner, relaxation.worth_having(self._instance, ceiling)
        self._outliner.add_ladder(usable, ceiling, stop)
        self._outliner.add_by_hosts(usable, ceiling, stop)
        for _ in range(tuning.first_turns):
            found = self._outliner.improve_next(ceiling, bound, self._turn(stop))
            if found and found.cost() < ceiling:
                best, ceiling = found, found.cost()
            if stop.is_met():
                break
        return best

    def _outline_again(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        most_cost = min(known.ceiling, local.cost)
        for _ in range(self._parameters.outliner.added_per_turn):
            usable = known.relaxation.worth_having(self._instance, most_cost)
            usable &= self._with_topics_settled(local.best) & self._without_a_charge(local.best)
            if not stop.is_met():
                self._outliner.add_at_random(usable, local.best, most_cost, stop)
        if found := self._outliner.improve_next(most_cost, known.enough, self._turn(stop)):
            local.offer(found, stop)
            self._remember(found, local)

    def _choose_again(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        """Has CP-SAT choose all options again, with room to spare and without the largest pieces.

        Options that fit in the cluster's totals often cannot be packed, and roomier ones can.
        """
        instance, rng, tuning = self._instance, self._rng, self._tuning
        most_cost = min(known.ceiling, local.cost)
        usable = known.relaxation.worth_having(instance, most_cost)
        gap = 1 - known.bound / most_cost if most_cost else 0.0
        margin = min(tuning.most_margin, max(tuning.least_margin, gap / tuning.gap_per_margin))
        fill = 1 - rng.choice(tuning.margin_scales) * margin
        room = instance.room * fill
        if instance.table_load is not None:
            room[instance.table_load] = instance.room[instance.table_load]
        usable &= self._with_topics_settled(local.best) & self._without_a_charge(local.best)
        size = instance.piece_sizes(most_cost)
        usable = up_to(instance, rng.choice(tuning.most_sizes), usable, size)
        if not instance.covers_all(usable):
            return
        if usable.sum() > len(instance.groups) + tuning.spare_options:
            usable = self._most_promising(
                usable, relax(instance, stop, usable, fill) or known.relaxation
            )
        placed = known.placed & (size > rng.choice(tuning.placed_sizes))
        scope = ModelScope(usable, placed, most_cost, even_rows=True, room=room)
        how = tuning.model_gap, rng.randrange(SEEDS), rng.choice(STRATEGIES)
        found = solve_model(
            instance, scope, self._parameters.model, stop.step(self._turn_work), *how
        )
        if found.solution:
            self._complete(found, local, known, stop)

    def _choose_hosts(self, local: LocalSearch, known: RoundStart, stop: StoppingRule) -> None:
        """Has CP-SAT look for cheaper options that fit in each host, which can mostly be packed."""
        instance, rng, tuning = self._instance, self._rng, self._tuning
        most_cost = min(known.ceiling, local.cost)
        most_cost -= (most_cost - known.bound) * rng.choice(tuning.host_reaches)
        usable = known.relaxation.worth_having(instance, most_cost)
        scope = ModelScope(usable, instance.in_blocks, most_cost, even_rows=True, by_hosts=True)
        how = tuning.model_gap, rng.randrange(SEEDS), WITHOUT_LP
        longer = stop.step(self._turn_work * tuning.host_turns)
        found = solve_model(instance, scope, self._parameters.model, longer, *how)
        if found.solution:
            self._complete(found, local, known, stop)

    def _with_topics_settled(self, best: Packing | None) -> Mask:
        """Gives each topic the best plan's value or one near it, which shrinks the model a lot."""
        options, rng, values = self._instance.options, self._rng, {}
        if not best or not self._topics:
            return np.ones(len(options), dtype=bool)
        for topic, known in self._topics.items():
            at = next((i for i, value in enumerate(known) if best.ties.values[topic, value]), None)
            at = (
                rng.randrange(len(known))
                if at is None
                else at + rng.choice(self._tuning.topic_steps)
            )
            values[topic] = known[max(0, min(at, len(known) - 1))]
        return np.array([all(values[t] == v for t, v in o.priced.agrees) for o in options])

    def _without_a_charge(self, best: Packing | None) -> Mask:
        """Now and then rules out a charge of the best plan, which no single move can get rid of."""
        usable = np.ones(len(self._instance.options), dtype=bool)
        if best and best.payers.any() and self._rng.random() < self._tuning.drop_charge_chance:
            charge = self._rng.choice(np.flatnonzero(best.payers).tolist())
            usable[self._instance.charges.options_with(charge)] = False
        return usable

    def _most_promising(self, usable: Mask, relaxation: Relaxation) -> Mask:
        """Marks the relaxation's options, and the others whose regret is least for their size."""
        instance = self._instance
        size = (instance.total * relaxation.weights).sum(axis=1) + 1e-300
        regret = np.where(usable, relaxation.regret / size / size, np.inf)
        kept, count = relaxation.counts > 0, len(instance.groups) + self._tuning.spare_options
        kept[np.argsort(regret, kind="stable")[:count]] = True
        return usable & kept
