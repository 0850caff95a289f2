"""A plan that is being built or changed, with each rank's loads kept up to date."""

import copy
from collections.abc import Iterable

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.problem.layouts import layout_fault
from ilp_planner.problem.ties import OptionTies
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.options import Choice, GroupOption


class PlacedPieces:
    """The placed pieces that span so many ranks, as arrays, so that moves are rated in bulk.

    Each piece is a column. For each slot s, column s is an empty piece that never moves, so to
    exchange a piece with that column is to move the piece to s.

    Attributes:
        load: [d, rank in slot, column]
        slot, table: For each column, where its piece is and whose it is. No table is -1.
    """

    def __init__(self, loads: int, slots: int, span: int) -> None:
        self.slots, self.span = slots, span
        self.load = np.zeros((loads, span, slots))
        self.slot = np.arange(slots)
        self.table = np.full(slots, -1)
        self._unused: list[int] = []

    def add(self, table: int, load: Floats, slot: int) -> int:
        if not self._unused:
            size, more = len(self.slot), 8 + len(self.slot) // 8
            self._unused = list(range(size + more - 1, size - 1, -1))
            self.load = np.pad(self.load, ((0, 0), (0, 0), (0, more)))
            self.slot = np.pad(self.slot, (0, more))
            self.table = np.pad(self.table, (0, more), constant_values=-1)
        column = self._unused.pop()
        self.load[:, :, column], self.slot[column], self.table[column] = load, slot, table
        return column

    def remove(self, column: int) -> None:
        self.load[:, :, column], self.table[column] = 0, -1
        self._unused.append(column)

    def repeats(self) -> Ints:
        """Counts, in each slot, the pieces that share it with an earlier piece of their table."""
        pairs = np.sort((self.table * self.slots + self.slot)[self.table >= 0])
        return np.bincount(pairs[1:][pairs[1:] == pairs[:-1]] % self.slots, minlength=self.slots)

    def copy(self) -> "PlacedPieces":
        other = copy.copy(self)
        vars(other).update({name: copy.copy(value) for name, value in vars(self).items()})
        return other


class Packing:
    """Some or all of the tables, each with an option and slots. It may overflow or break rules.

    Attributes:
        load: [d, rank]
        option: The number of each table's option, or -1 while the table is not placed.
        payers: For each fixed charge, the number of placed tables that have it.
        pieces: The placed pieces, by their span: one rank, or one host.
    """

    def __init__(self, instance: Instance) -> None:
        self.instance, self.ties = instance, OptionTies()
        tables, loads, world = len(instance.group_of), len(instance.loads), instance.world
        self.load = np.zeros((loads, world))
        self.option = np.full(tables, -1)
        self.payers = np.zeros(len(instance.charges), dtype=int)
        self.pieces = {n: PlacedPieces(loads, world // n, n) for n in (1, instance.host)}
        self._columns: list[tuple[int, ...]] = [()] * tables
        self._known_ranks: dict[int, tuple[int, ...]] = {}

    @classmethod
    def of(cls, instance: Instance, choices: Iterable[Choice]) -> "Packing":
        packing = cls(instance)
        for table, choice in enumerate(choices):
            packing.put(table, choice)
        return packing

    def copy(self) -> "Packing":
        other = copy.copy(self)
        for name in ("load", "option", "payers", "ties", "_columns", "_known_ranks"):
            setattr(other, name, getattr(self, name).copy())
        other.pieces = {span: pieces.copy() for span, pieces in self.pieces.items()}
        return other

    def option_of(self, table: int) -> GroupOption:
        return self.instance.options[self.option[table]]

    def choice(self, table: int) -> Choice:
        slots = self.pieces[self.option_of(table).span].slot
        return int(self.option[table]), tuple(int(slots[column]) for column in self._columns[table])

    def choices(self) -> list[Choice]:
        return [self.choice(table) for table in range(len(self.option))]

    def ranks_of(self, table: int) -> tuple[int, ...]:
        """Returns the rank of each of the table's shards, of which an unplaced table has none."""
        if table not in self._known_ranks:
            is_placed = self.option[table] >= 0
            ranks = self.option_of(table).ranks_in(self.choice(table)[1]) if is_placed else ()
            self._known_ranks[table] = ranks
        return self._known_ranks[table]

    def cost(self) -> float:
        return self.instance.value(self.load.max(axis=1))

    def shard_count(self) -> int:
        return sum(self.instance.options[o].priced.shard_count for o in self.option.tolist())

    def put(self, table: int, choice: Choice) -> None:
        option = self.instance.options[choice[0]]
        pieces, placed = self.pieces[option.span], zip(option.piece_loads, choice[1], strict=True)
        self.option[table] = choice[0]
        self._columns[table] = tuple(pieces.add(table, load, slot) for load, slot in placed)
        self._count(table, choice, 1)

    def put_if_allowed(self, table: int, choice: Choice) -> bool:
        """Places the table, unless that breaks its layout or one of its rules."""
        self.put(table, choice)
        if self.keeps_rules(table):
            return True
        self.lift(table)
        return False

    def lift(self, table: int) -> Choice:
        """Takes the table out, and returns where it was."""
        choice = self.choice(table)
        for column in self._columns[table]:
            self.pieces[self.option_of(table).span].remove(column)
        self.option[table], self._columns[table] = -1, ()
        self._count(table, choice, -1)
        return choice

    def _count(self, table: int, choice: Choice, sign: int) -> None:
        option = self.instance.options[choice[0]]
        if option.base.any():
            self.load += sign * option.base[:, None]
        for c in self.instance.charges.of_option[choice[0]]:
            self.payers[c] += sign
            if self.payers[c] == (sign > 0):  # It is the first to have the charge, or the last.
                self.load += sign * self.instance.charges.amounts[c, :, None]
        for first, end, load in option.fixed_loads:
            self.load[:, first:end] += sign * load[:, None]
        for load, slot in zip(option.piece_loads, choice[1], strict=True):
            self.load[:, slot * option.span : (slot + 1) * option.span] += sign * load
        self.ties.count(option.priced, sign)
        self._known_ranks.pop(table, None)

    def move(self, pieces: PlacedPieces, column: int, slot: int) -> None:
        """Moves one piece to another slot. An empty piece stays where it is."""
        if pieces.table[column] >= 0:
            span, old = pieces.span, pieces.slot[column]
            self.load[:, old * span : (old + 1) * span] -= pieces.load[:, :, column]
            self.load[:, slot * span : (slot + 1) * span] += pieces.load[:, :, column]
            pieces.slot[column] = slot
            self._known_ranks.pop(int(pieces.table[column]), None)

    def held(self) -> Floats:
        """Returns the loads as `Instance.room` counts them: by host, or each table just once."""
        shared, counted = self.instance.host_load, self.instance.table_load
        if shared is None and counted is None:
            return self.load
        held = self.load.copy()
        if shared is not None:
            held[shared] = self.instance.host_sums(held[shared])
        if counted is not None:
            for span, pieces in self.pieces.items():
                held[counted, : pieces.slots * span] -= pieces.repeats().repeat(span)
        return held

    def agrees_with(self, o: int) -> bool:
        """Whether this option can join those of the tables that are placed."""
        return self.ties.agree_with(self.instance.options[o].priced)

    def open_ranks(self, table: int, own: tuple[int, ...] = ()) -> Mask | None:
        return self.instance.rules.open_ranks(table, own, self.ranks_of)

    def keeps_rules(self, table: int) -> bool:
        """Whether a placed table keeps its layout, and every rule that names it."""
        instance, option = self.instance, self.option_of(table)
        can_break = (
            option.one_host or option.distinct
        )  # Slots keep the other layouts by themselves.
        if can_break and layout_fault(instance.problem, option.priced, self.ranks_of(table)):
            return False
        return instance.rules.are_kept(instance.rules.by_table.get(table, ()), self.ranks_of)

    def keeps_plan_rules(self) -> bool:
        """Whether it keeps the rules that are about the whole plan, and meets every need."""
        rules = self.instance.rules
        return not self.ties.unmet_needs() and rules.are_kept(rules.plan_rules, self.ranks_of)
