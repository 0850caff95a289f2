"""Completes a partial plan by packing, and lowers a plan's cost by local search."""

import random

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.moves import Moves
from ilp_planner.solver.improve.penalty import Penalty, is_valid
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_UNCUT_TABLES = 64
"""So many are packed even after the deadline, since that takes no longer than giving up does."""
_MOVES_PER_FADE = 16


class LocalSearch:
    """Works on packings, and keeps the cheapest valid one that it meets in `best`."""

    def __init__(
        self,
        instance: Instance,
        reduced_costs: Floats,
        rng: random.Random,
        annealer: Annealer,
    ) -> None:
        self._instance, self._reduced_costs, self._rng, self._annealer = (
            instance,
            reduced_costs,
            rng,
            annealer,
        )
        self.best: Packing | None = None
        self.cost = np.inf

    def complete(
        self, partial: PartialPlan, aim: float, stop: StoppingRule, peaks: Floats | None = None
    ) -> Packing | None:
        """Places what is still open, the largest pieces first. The result may overflow.

        It is None if the rules leave some table no place, or if the deadline passes and this is
        not a small problem. `peaks` are the loads to expect.
        """
        instance, packing, penalty = (
            self._instance,
            Packing(self._instance),
            Penalty(self._instance, aim),
        )
        moves = Moves(packing, penalty, self._reduced_costs, self._rng, stop)
        options = [o for o, _ in partial]
        means = instance.total[options].sum(axis=0) / instance.world
        means += instance.charges.total(options)
        penalty.set_ceilings(packing, means if peaks is None else peaks)
        size = (instance.largest[options] * penalty.per_unit.T).max(axis=1)
        hosts_first = self._rng.random() < 0.5

        def order(table: int) -> tuple[float, ...]:
            option = instance.options[options[table]]
            is_open, is_free = partial[table][1] is None, table not in instance.rules.ruled
            is_late = hosts_first and option.span == 1
            return is_open, is_free, option.ranks is None, is_late, -size[table]

        for number, table in enumerate(sorted(range(len(partial)), key=order)):
            if number >= _UNCUT_TABLES and stop.deadline.has_passed():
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
        self._record(packing, stop, self.cost)

    def improve(
        self, packing: Packing, enough: float, stop: StoppingRule, aim: float | None = None
    ) -> Packing | None:
        """Returns the best valid packing that this one leads to, even if `best` is cheaper.

        It ends at a cost of `enough`. The annealer gets further than a descent does. But it cannot
        move the tables that rules bind, it seldom keeps within a tight limit, and it stirs up the
        whole plan even where little is amiss. So in those cases a descent comes first.
        """
        near = enough * (1 + TUNING.annealed_gap)
        self.offer(packing, stop)
        free = self._annealer.free_tables(packing)
        if not free or (self.best and self.cost <= near):
            return self._aim_ever_lower(packing, enough, stop, aim)
        is_restricted = free < len(packing.option) or bool(self._instance.limits)
        is_close = aim is not None and packing.cost() < aim * TUNING.within_reach
        step = stop.share(0.5 if is_restricted or is_close else 0)
        own_best = self._aim_ever_lower(packing, enough, step, aim)
        if self.best and self.cost <= near:
            return own_best
        found = self._annealer.cool(own_best or packing, self._reduced_costs, near, self._rng, stop)
        below = own_best.cost() if own_best else np.inf
        return (found and self._record(found, stop, below)) or own_best

    def _aim_ever_lower(
        self, packing: Packing, enough: float, stop: StoppingRule, aim: float | None = None
    ) -> Packing | None:
        """Aims a step below its best cost, and shortens the step each time that fails.

        Until it has a valid packing, each failure raises the aim and the weight of the limits.
        """
        own_best, aim = self._record(packing, stop), aim or packing.cost()
        step, failures = 0.5, 0
        while failures < TUNING.patience and not stop.is_met():
            if self.best and self.cost <= enough:
                break
            reached = own_best.cost() if own_best else np.inf
            if own_best:
                aim = reached - max((reached - enough) * step, reached * 1e-6)
            penalty = Penalty(self._instance, aim, self._rng.choice(TUNING.knees))
            penalty.weigh_limits(4 ** (self._rng.randrange(3) if own_best else failures + 1))
            found = self._descend(
                Moves(packing, penalty, self._reduced_costs, self._rng, stop), reached, stop
            )
            own_best, failures = found or own_best, 0 if found else failures + 1
            if own_best is None:
                aim *= 1 + TUNING.annealed_gap * 2**failures
            elif own_best.cost() > aim:
                packing, step = own_best.copy(), step / 3
        return own_best

    def _record(
        self, packing: Packing, stop: StoppingRule, below: float = np.inf
    ) -> Packing | None:
        """Returns a copy of the packing if it is valid and costs less than `below`."""
        peaks = packing.load.max(axis=1)
        cost = self._instance.value(peaks)
        if cost >= below * (1 - 1e-12) or not is_valid(packing, peaks):
            return None
        kept = packing.copy()
        stop.count_array_calls(20, len(packing.option))
        if cost < self.cost:
            self.best, self.cost = kept, cost
        return kept

    def _descend(self, moves: Moves, below: float, stop: StoppingRule) -> Packing | None:
        """Makes moves until no excess is left, or it stops falling. Returns any better plan met."""
        packing, penalty, rng, found = moves.packing, moves.penalty, self._rng, None
        least, idle, steps = np.inf, 0, 0
        most_idle = rng.choice(TUNING.idle_moves) + 2 * self._instance.world
        while idle < most_idle and not stop.is_met():
            if steps % _MOVES_PER_FADE == 0:
                penalty.fade()
                penalty.set_ceilings(packing)
                stop.count_array_calls(25, 6 * packing.load.size)
            steps += 1
            excess = penalty.excess(packing)
            over = np.maximum(excess, 0.0)
            if kept := self._record(packing, stop, below):
                found, below = kept, kept.cost()
            by_rank = penalty.of(over, penalty.weight).sum(axis=0)
            total = float((over * (over + penalty.knee)).sum())
            stop.count_array_calls(20, packing.load.size)
            if total == 0:
                break
            is_falling = total < least * (1 - TUNING.annealed_gap)
            least, idle = (total, 0) if is_falling else (least, idle + 1)
            running = by_rank.cumsum()  # A rank is drawn in proportion to its penalty.
            rank = int(running.searchsorted(running[-1] * (1 - rng.random())))
            if not self._relieve(moves, rank, excess):
                penalty.weight[:, rank] *= np.where(over[:, rank] > 0, TUNING.weight_growth, 1.0)
        return found

    def _relieve(self, moves: Moves, rank: int, excess: Floats) -> bool:
        """Tries each kind of move on an overloaded rank, until one gains."""
        packing, size = moves.packing, self._instance.host
        shards, blocks, host = packing.pieces[1], packing.pieces[size], rank // size
        if moves.exchange(shards, rank, excess):
            return True
        if size > 1 and host < blocks.slots and moves.exchange(blocks, host, excess):
            return True
        return moves.change_option(self._pick_table(packing, rank))

    def _pick_table(self, packing: Packing, rank: int) -> int:
        """Picks a table on this rank, or as often any table."""
        here: list[int] = []
        if self._rng.random() < 0.5:
            for span, pieces in packing.pieces.items():
                here += pieces.table[(pieces.slot == rank // span) & (pieces.table >= 0)].tolist()
        return self._rng.choice(here) if here else self._rng.randrange(len(packing.option))


def round_counts(instance: Instance, counts: Floats, reduced_costs: Floats) -> PartialPlan:
    """Gives each table an option, in about the numbers that the linear relaxation has."""
    partial: PartialPlan = [(0, None)] * len(instance.group_of)
    for number, group in enumerate(instance.groups):
        options = sorted(instance.options_of(number), key=lambda o: reduced_costs[o])
        left = [counts[o] for o in options]
        for table in group.tables:
            position = left.index(max(left))
            left[position] -= 1 if counts[options[position]] else 0
            partial[table] = options[position], None
    return partial
