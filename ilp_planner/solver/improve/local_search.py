"""Completes a partial plan by packing, and lowers a plan's cost by local search."""

import random

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.moves import Moves
from ilp_planner.solver.improve.penalty import Penalty
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import LocalSearchParameters
from ilp_planner.solver.stopping import StoppingRule


class LocalSearch:
    """Works on packings, and keeps the cheapest valid one that it meets in `best`."""

    def __init__(
        self,
        instance: Instance,
        regret: Floats,
        rng: random.Random,
        parameters: LocalSearchParameters,
        annealer: Annealer | None = None,
    ) -> None:
        self._instance, self._regret, self._rng, self._tuning = instance, regret, rng, parameters
        self._annealer = annealer
        self.best: Packing | None = None
        self.cost = np.inf

    def _penalty(self, aim: float, knee: float | None = None) -> Penalty:
        return Penalty(self._instance, aim, self._instance.room, self._tuning, knee)

    def complete(
        self, partial: PartialPlan, aim: float, stop: StoppingRule, peaks: Floats | None = None
    ) -> Packing | None:
        """Places what is still open, the largest pieces first. The result may overflow.

        It is None if the rules leave some table no place, or if the deadline passes and this is
        not a small problem. `peaks` are the loads to expect.
        """
        instance, packing, penalty = self._instance, Packing(self._instance), self._penalty(aim)
        moves = Moves(packing, penalty, self._regret, self._rng, stop)
        options = [o for o, _ in partial]
        means = instance.total[options].sum(axis=0) / instance.world
        means += instance.charges.total(options)
        penalty.set_ceilings(packing, means if peaks is None else peaks)
        size = (instance.largest[options] * penalty.per_unit.T).max(axis=1)
        hosts_first = self._rng.random() < self._tuning.hosts_first_chance

        def order(table: int) -> tuple[float, ...]:
            option = instance.options[options[table]]
            is_open, is_free = partial[table][1] is None, table not in instance.rules.ruled
            is_late = hosts_first and option.span == 1
            return is_open, is_free, option.ranks is None, is_late, -size[table]

        for number, table in enumerate(sorted(range(len(partial)), key=order)):
            if number >= self._tuning.most_uncut_tables and stop.deadline.has_passed():
                return None
            o, slots = partial[table]
            if packing.agrees_with(o):
                if slots is not None:
                    stop.count_array_calls(12, packing.load.size)
                    if packing.put_if_allowed(table, (o, slots)):
                        continue
                if moves.insert(table, o):
                    continue
            if stop.deadline.cancelled or not moves.insert_best(table, but=o):
                return None
        return packing

    def offer(self, packing: Packing, stop: StoppingRule) -> None:
        """Keeps the packing if it is valid and the best so far."""
        self._record(packing, self._penalty(1.0), stop, self.cost)

    def improve(
        self,
        packing: Packing,
        enough: float,
        patience: int,
        stop: StoppingRule,
        aim: float | None = None,
    ) -> Packing | None:
        """Returns the best valid packing that this one leads to, even if `best` is cheaper.

        It ends at a cost of `enough`, and goes on for longer with more `patience`. The annealer
        gets further than a descent does. But it cannot move the tables that rules bind, it seldom
        keeps within a tight limit, and it stirs up the whole plan even where little is amiss.
        """
        annealer, tuning, tables = self._annealer, self._tuning, len(packing.option)
        near = enough * (1 + tuning.least_annealed_gap)
        self.offer(packing, stop)
        is_near = self.best and self.cost <= near
        if is_near or not (annealer and (free := annealer.free_tables(packing))):
            return self._aim_ever_lower(packing, enough, patience, stop, aim)
        is_bound = free < tables or bool(self._instance.limits)
        is_close = aim is not None and packing.cost() < aim * tuning.close_within
        descends = is_bound or is_close or self._rng.random() < tuning.descent_chance
        step = stop.share(tuning.descent_share * descends)
        own_best = self._aim_ever_lower(packing, enough, patience, step, aim)
        if self.best and self.cost <= near:
            return own_best
        work = tuning.annealing_work + tuning.annealing_work_per_table * tables
        step = stop.at_most(work * patience)
        found = annealer.cool(own_best or packing, self._regret, near, self._rng, step)
        below = own_best.cost() if own_best else np.inf
        return (found and self._record(found, self._penalty(1.0), stop, below)) or own_best

    def _aim_ever_lower(
        self,
        packing: Packing,
        enough: float,
        patience: int,
        stop: StoppingRule,
        aim: float | None = None,
    ) -> Packing | None:
        """Aims a step below the best cost, and shortens the step each time that fails.

        It ends after `patience` failures in a row.
        """
        rng, tuning, start = self._rng, self._tuning, packing.cost()
        own_best = self._record(packing, self._penalty(aim or start), stop)
        reached, step, failures = start if own_best else None, tuning.first_step, 0
        while not stop.is_met() and failures < patience:
            if self.best and self.cost <= enough:
                break
            if reached is not None:
                aim = reached - max((reached - enough) * step, reached * tuning.least_aim_gain)
            penalty = self._penalty(aim or start, rng.choice(tuning.knees))
            grown = min(tuning.limit_weight_growth ** (failures + 1), tuning.most_limit_weight)
            penalty.weigh_limits(rng.choice(tuning.limit_weights) if own_best else grown)
            moves = Moves(packing, penalty, self._regret, rng, stop)
            found, cost = self._descend(moves, reached, stop), packing.cost()
            if found is None and reached is not None and penalty.aim < cost < reached:
                # The packing is cheaper but not valid. It may become valid if less is asked of it.
                penalty.aim = cost + (reached - cost) * tuning.eased_aim_share
                found = self._descend(moves, reached, stop)
            if found is not None:
                own_best, cost = found, found.cost()
                gained = reached is None or cost < reached * (1 - tuning.notable_gain)
                reached, failures = cost, 0 if gained else failures + 1
                if cost <= penalty.aim:
                    continue
            failures += found is None
            if own_best is None:
                aim = (aim or start) * (1 + tuning.failed_aim_growth * 2**failures)
            else:
                is_long = step > tuning.least_step
                step = step * tuning.step_shrinkage if is_long else tuning.restart_step
                packing = own_best.copy()
        return own_best

    def _record(
        self, packing: Packing, penalty: Penalty, stop: StoppingRule, below: float = np.inf
    ) -> Packing | None:
        """Returns a copy of the packing if it is valid and costs less than `below`."""
        peaks = packing.load.max(axis=1)
        cost = self._instance.value(peaks)
        if cost >= below * (1 - 1e-12) or not penalty.is_valid(packing, peaks):
            return None
        kept = packing.copy()
        stop.count_array_calls(20, len(packing.option))
        if cost < self.cost:
            self.best, self.cost = kept, cost
        return kept

    def _descend(self, moves: Moves, reached: float | None, stop: StoppingRule) -> Packing | None:
        """Makes moves until no excess is left, or it stops falling. Returns any better plan met."""
        packing, penalty, rng, tuning = moves.packing, moves.penalty, self._rng, self._tuning
        found, below = None, np.inf if reached is None else reached
        least, idle, steps = np.inf, 0, 0
        most_idle = rng.choice(tuning.idle_steps) if reached else tuning.first_idle_steps
        most_idle += tuning.idle_steps_per_rank * self._instance.world
        while idle < most_idle and not stop.is_met():
            if steps % tuning.steps_per_fade == 0:
                penalty.fade()
                penalty.set_ceilings(packing)
                stop.count_array_calls(25, 6 * packing.load.size)
            steps += 1
            excess = penalty.excess(packing)
            over = np.maximum(excess, 0.0)
            if kept := self._record(packing, penalty, stop, below):
                found, below = kept, kept.cost()
            by_rank = penalty.of(over, penalty.weight).sum(axis=0)
            total = float((over * (over + penalty.knee)).sum())
            stop.count_array_calls(20, packing.load.size)
            if total == 0:
                break
            least, idle = (total, 0) if total < least * tuning.progress_below else (least, idle + 1)
            running = by_rank.cumsum()  # A rank is drawn in proportion to its penalty.
            rank = int(running.searchsorted(running[-1] * (1 - rng.random())))
            if not self._relieve(moves, rank, excess):
                penalty.weight[:, rank] *= np.where(over[:, rank] > 0, tuning.weight_growth, 1.0)
        return found

    def _relieve(self, moves: Moves, rank: int, excess: Floats) -> bool:
        """Tries each kind of move on an overloaded rank, until one gains."""
        packing, size = moves.packing, self._instance.host
        shards, blocks, host = packing.pieces[1], packing.pieces[size], rank // size
        if moves.exchange(shards, rank, excess):
            return True
        if size > 1 and host < blocks.slots and moves.exchange(blocks, host, excess):
            return True
        is_tried = self._rng.random() < self._tuning.change_option_chance
        return is_tried and moves.change_option(self._pick_table(packing, rank))

    def _pick_table(self, packing: Packing, rank: int) -> int:
        """Picks a table on this rank, or now and then any table."""
        here: list[int] = []
        if self._rng.random() < self._tuning.own_table_chance:
            for span, pieces in packing.pieces.items():
                here += pieces.table[(pieces.slot == rank // span) & (pieces.table >= 0)].tolist()
        return self._rng.choice(here) if here else self._rng.randrange(len(packing.option))


def round_counts(instance: Instance, counts: Floats, regret: Floats) -> PartialPlan:
    """Gives each table an option, in about the numbers that the linear relaxation has."""
    partial: PartialPlan = [(0, None)] * len(instance.group_of)
    for number, group in enumerate(instance.groups):
        options = sorted(instance.options_of(number), key=lambda o: regret[o])
        left = [counts[o] for o in options]
        for table in group.tables:
            position = left.index(max(left))
            left[position] -= 1 if counts[options[position]] else 0
            partial[table] = options[position], None
    return partial
