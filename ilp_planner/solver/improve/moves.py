"""The steps of packing and local search: insert a table, change its option, or exchange pieces."""

import random
from collections.abc import Sequence
from itertools import combinations

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.solver.improve.penalty import Penalty
from ilp_planner.solver.options import GroupOption
from ilp_planner.solver.packing import Packing, PlacedPieces
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_LEAST_GAIN = 1e-13
"""A smaller gain may be only floating-point rounding."""
_BY_REDUCED_COST, _BY_EMPTINESS = 1e-3, 1e-7
"""Ties in the penalty are broken by reduced cost, and then towards the emptier rank."""
_MOST_OFFERS = 24
"""Of a crowded rank's pieces and pairs of pieces, a sample of so many is offered for exchange."""


class Moves:
    """Changes one packing so as to lower one penalty. No move leaves a table's rules broken."""

    def __init__(
        self,
        packing: Packing,
        penalty: Penalty,
        reduced_costs: Floats,
        rng: random.Random,
        stop: StoppingRule,
    ) -> None:
        """`reduced_costs` say how much of the cluster each option wastes. Infinity rules it out."""
        self.packing, self.penalty, self._reduced_costs = packing, penalty, reduced_costs
        self._instance, self._rng, self._stop = packing.instance, rng, stop
        self._cells = packing.load.size

    def _scaled(self, load: Floats) -> Floats:
        """Converts pieces' loads, [d, rank in slot, ...], to the units of the penalty."""
        scaled = load * self.penalty.per_unit.reshape(-1, *[1] * (load.ndim - 1))
        if self._instance.host_load is not None:
            scaled[self._instance.host_load] = scaled[self._instance.host_load].sum(axis=0)
        return scaled

    def _reduced_cost_weight(self) -> float:
        """Returns the penalty that one unit of reduced cost is worth."""
        weight = _BY_REDUCED_COST * self.penalty.knee
        return weight * self._instance.world / (self.penalty.aim or 1.0)

    def insert(self, table: int, o: int) -> bool:
        """Puts each piece where it adds least. It fails only if the rules leave no slot."""
        option = self._instance.options[o]
        self._stop.count_array_calls(10 + 16 * len(option.piece_loads), self._cells)
        slots = () if option.ranks is not None else self._best_slots(table, option)
        return slots is not None and self.packing.put_if_allowed(table, (o, slots))

    def _best_slots(self, table: int, option: GroupOption) -> tuple[int, ...] | None:
        instance, penalty, span = self._instance, self.penalty, option.span
        slots: list[int] = []
        free = np.ones(instance.world // span, dtype=bool)
        free &= self._open_slots(table, option, slots)
        block = instance.rules.most_ranks(table)
        block = min(block, instance.host) if option.one_host else block
        if option.distinct and block < instance.world:  # The first piece must leave room for all.
            blocks = np.arange(len(free)) // block
            free &= np.bincount(blocks, free)[blocks] >= len(option.piece_loads)
        excess = _by_slot(penalty.excess(self.packing), span)
        weight = _by_slot(penalty.weight, span)
        for load in option.piece_loads:
            if slots:
                free &= self._open_slots(table, option, slots)
            scaled = self._scaled(load)[:, :, None]
            added = penalty.of(excess + scaled, weight) - penalty.of(excess, weight)
            added += np.maximum(excess, -1.0) * scaled * _BY_EMPTINESS
            slot = int(np.where(free, added.sum(axis=(0, 1)), np.inf).argmin())
            if not free[slot]:
                return None
            slots.append(slot)
            excess[:, :, slot] += scaled[:, :, 0]
            if option.one_host:
                free &= instance.hosts == instance.hosts[slot]
            free[slot] = not option.distinct
        return tuple(slots)

    def _open_slots(self, table: int, option: GroupOption, taken: list[int]) -> Mask | bool:
        """Marks the slots that the rules allow for the next piece. True means all of them."""
        if table not in self._instance.rules.ruled:
            return True
        ranks = self.packing.open_ranks(table, option.ranks_in(taken))
        return True if ranks is None else ranks.reshape(-1, option.span).min(axis=1)

    def insert_best(self, table: int, but: int = -1, tries: int | None = None) -> bool:
        """Inserts a table with the option that looks cheapest now, leaving out option `but`.

        If the rules refuse that one, it goes on to the next, for at most so many `tries`.
        """
        options = [
            o
            for o in self._instance.options_of(self._instance.group_of[table])
            if o != but and self._reduced_costs[o] < np.inf and self.packing.agrees_with(o)
        ]
        if len(options) > 1:
            costs = self._estimate(options, self.packing.open_ranks(table))
            options = [options[i] for i in np.argsort(costs, kind="stable")]
        return any(self.insert(table, o) for o in options[:tries])

    def _estimate(self, options: Sequence[int], is_open: Mask | None) -> Floats:
        """Guesses what each option adds to the penalty, as if its pieces were equal and apart."""
        instance, penalty = self._instance, self.penalty
        excess, weight = penalty.excess(self.packing), penalty.weight
        loads = (instance.largest[options] + instance.base[options])[:, :, None] * penalty.per_unit
        added = (penalty.of(excess + loads, weight) - penalty.of(excess, weight)).sum(axis=1)
        charged = self._new_charges(options, excess) if len(instance.charges) else 0.0
        added = added if is_open is None else np.where(is_open, added, np.inf)
        self._stop.count_array_calls(12, len(options) * self._cells)
        self._stop.count_array_calls(3 * len(options), instance.world)
        costs = [
            _on_best_slots(instance.options[o], r) for o, r in zip(options, added, strict=True)
        ]
        return (
            np.array(costs) + charged + self._reduced_cost_weight() * self._reduced_costs[options]
        )

    def _new_charges(self, options: Sequence[int], excess: Floats) -> Floats:
        """Returns what each option adds to the penalty by fixed charges that are not paid yet."""
        charges, penalty = self._instance.charges, self.penalty
        unpaid = np.array([charges.unpaid(o, self.packing.payers) for o in options])
        after = penalty.of(excess + unpaid[:, :, None] * penalty.per_unit, penalty.weight)
        self._stop.count_array_calls(8, len(options) * self._cells)
        self._stop.count_array_calls(3 * len(options), 0)
        return (after - penalty.of(excess, penalty.weight)).sum(axis=(1, 2))

    def change_option(self, table: int) -> bool:
        """Lifts a table and inserts it again, and keeps the change if that gains.

        Some of the time, the tables that must share its host are lifted with it.
        """
        packing, rng = self.packing, self._rng
        before, lifted = self.penalty.total(packing), [table]
        if rng.random() < 0.5:
            lifted += [t for t in self._instance.rules.host_groups.get(table, ()) if t != table]
        old = [packing.lift(member) for member in lifted]
        must_change = len(lifted) == 1 and rng.random() < 0.5
        placed = self.insert_best(table, old[0][0] if must_change else -1, TUNING.patience)
        placed = placed and all(
            packing.agrees_with(o) and self.insert(member, o)
            for member, (o, _) in zip(lifted[1:], old[1:], strict=True)
        )
        self._stop.count_array_calls(14 + 22 * len(lifted), self._cells)
        if placed and not packing.ties.unmet_needs():
            reduced_costs = sum(
                self._reduced_costs[packing.option[member]] - self._reduced_costs[o]
                for member, (o, _) in zip(lifted, old, strict=True)
            )
            if (
                self.penalty.total(packing) + reduced_costs * self._reduced_cost_weight()
                < before - _LEAST_GAIN
            ):
                return True
        for member in lifted:
            if packing.option[member] >= 0:
                packing.lift(member)
        for member, choice in zip(lifted, old, strict=True):
            packing.put(member, choice)
        return False

    def exchange(self, pieces: PlacedPieces, slot: int, excess: Floats) -> bool:
        """Makes the best exchange of one or two pieces of this slot for a piece elsewhere."""
        penalty, span = self.penalty, pieces.span
        own = np.flatnonzero((pieces.slot == slot) & (pieces.table >= 0)).tolist()
        self._stop.count_array_calls(3, len(pieces.slot))
        if not own or pieces.slots == 1:
            return False
        most = TUNING.exchanges_rated
        others = self._sample(len(pieces.slot), most // (3 * span))
        slots = pieces.slot[others]
        firsts, seconds = self._offers(own, slot, most // (len(slots) * span))
        given = self._scaled(pieces.load[:, :, firsts] + pieces.load[:, :, seconds])
        change = self._scaled(pieces.load[:, :, others])[:, :, None, :] - given[:, :, :, None]
        if self._instance.host_load is not None and span == 1:
            hosts = self._instance.hosts
            change[self._instance.host_load] *= hosts[slots] != hosts[slot]
        excess, weight = _by_slot(excess, span), _by_slot(penalty.weight, span)
        before = penalty.of(excess, weight).sum(axis=(0, 1))
        after = penalty.of(excess[:, :, slot, None, None] + change, weight[:, :, slot, None, None])
        after += penalty.of(excess[:, :, None, slots] - change, weight[:, :, None, slots])
        gain = (
            before[slot] + np.where(slots == slot, -np.inf, before[slots]) - after.sum(axis=(0, 1))
        )
        self._stop.count_array_calls(28, self._cells // 2)
        self._stop.count_array_calls(14, change.size)
        for _ in range(TUNING.patience):
            offer, other = divmod(int(gain.argmax()), len(slots))
            if gain[offer, other] <= _LEAST_GAIN:
                break
            taken = other if isinstance(others, slice) else int(others[other])
            if self._swap(pieces, [firsts[offer], seconds[offer]], taken, slot, int(slots[other])):
                return True
            if self._rng.random() < 0.5:  # A rule refused one of the sides.
                gain[offer, :] = -np.inf
            else:
                gain[:, other] = -np.inf
        return False

    def _sample(self, size: int, most: int) -> slice | Ints:
        """Picks at most `most` of so many columns, at even strides from a random start."""
        if size <= most:
            return slice(None)
        start = self._rng.randrange(size)
        stride = -(-size // most) + self._rng.randrange(size // most + 1)
        return (start + np.arange(most) * stride) % size

    def _offers(self, own: list[int], slot: int, most: int) -> tuple[list[int], list[int]]:
        """Picks pairs of pieces to give away. A single piece is paired with the empty one."""
        most = min(_MOST_OFFERS, max(3, most))
        offers: list[Sequence[int]]
        if len(own) * (len(own) + 1) // 2 <= most:
            offers = [*((piece, slot) for piece in own), *combinations(own, 2)]
        else:
            singles = self._rng.sample(own, min(len(own), most * 2 // 3))
            offers = [(piece, slot) for piece in singles]
            offers += [self._rng.sample(own, 2) for _ in range(most - len(singles))]
        return [first for first, _ in offers], [second for _, second in offers]

    def _swap(
        self, pieces: PlacedPieces, given: list[int], taken: int, here: int, there: int
    ) -> bool:
        """Makes the exchange, and undoes it if it breaks a rule."""

        def send(out: int, back: int) -> None:
            for column in given:
                self.packing.move(pieces, column, out)
            self.packing.move(pieces, taken, back)

        send(there, here)
        self._stop.count_array_calls(12, 0)
        tables = [int(pieces.table[column]) for column in (*given, taken)]
        if all(self.packing.keeps_rules(table) for table in tables if table >= 0):
            return True
        send(here, there)
        return False


def _by_slot(values: Floats, span: int) -> Floats:
    """Views [d, rank] as [d, rank in slot, slot]."""
    return values.reshape(len(values), -1, span).transpose(0, 2, 1)


def _on_best_slots(option: GroupOption, added: Floats) -> float:
    """Returns the option's cost on its cheapest slots, given what one shard adds on each rank."""
    if option.ranks is not None:
        everywhere = len(option.ranks) >= len(added)
        return float(added.sum() if everywhere else added[list(option.ranks)].sum())
    slots = added if option.span == 1 else added.reshape(-1, option.span).sum(axis=1)
    count = len(option.piece_loads)
    if count == 1:
        return float(slots.min())
    return float(np.sort(slots)[:count].sum() * max(1, count / len(slots)) ** 2)
