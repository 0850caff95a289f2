"""Turns a packing into the arrays that the compiled moves work on, and their best plan back."""

from dataclasses import dataclass
from itertools import chain

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.solver.compiled.library import Struct, dtype_of, library
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.options import GroupOption
from ilp_planner.solver.packing import Packing


@dataclass(frozen=True)
class AnnealingRun:
    """One run of the annealer, which started from `packing` and moves only these `tables`."""

    state: Struct
    packing: Packing
    tables: Ints

    def sort_pieces(self) -> None:
        """Lists the pieces that can move, by span and then by size in the first capacity."""
        arrays = self.state.arrays
        runs, spans = arrays["pieces"]["run"], arrays["pieces"]["span"]
        cells = np.flatnonzero((spans > 0) & (spans < self.state.c.ranks))
        sizes = arrays["rows"][runs[cells], np.argmax(arrays["term"] < 0)]
        arrays["by_size"][: len(cells)] = cells[np.lexsort((sizes, spans[cells]))]
        self.state.c.movable = len(cells)

    def best(self) -> Packing:
        """Returns the incumbent. There must be one."""
        arrays, options = self.state.arrays, self.packing.instance.options
        slots, choices = arrays["best_pieces"]["slot"].tolist(), self.packing.choices()
        moved = self.tables, arrays["best_option"], arrays["first_cell"][:-1]
        for table, o, first in zip(*(array.tolist() for array in moved), strict=True):
            choices[table] = o, tuple(slots[first : first + len(options[o].piece_loads)])
        return Packing.of(self.packing.instance, choices)


class Translator:
    """Builds the C `State` for a packing.

    The moves know no placement rules, so a table that a rule or a need binds stays where it is.

    Attributes:
        is_possible: The moves can rate this instance's plans. They know no limit on a sum of terms.
    """

    def __init__(self, instance: Instance) -> None:
        self._instance, self._room = instance, instance.limited_room(1 + ROUNDING / 20)
        minimised, terms = instance.term_numbers[instance.goal]
        self._limited = np.flatnonzero(np.isfinite(self._room).all(axis=1))
        self._columns = np.concatenate([minimised, self._limited])
        self._terms = np.concatenate([terms, np.full(len(self._limited), -1)])
        has_sums = any(instance.term_numbers[goal][1].any() for goal in instance.limits)
        has_few_loads = len(self._columns) <= library().MOST_LOADS
        self.is_possible = not has_sums and has_few_loads and len(terms) > 0

        options = instance.options
        self._is_plain = np.array([self._is_free_to_place(option) for option in options])
        self._spans = np.array([o.span if o.ranks is None else instance.world for o in options])
        self._piece_counts = np.add.reduceat(instance.counts, instance.firsts) // self._spans
        self._tied = [(o, one.priced) for o, one in enumerate(options) if one.priced.agrees]
        charges = instance.charges.of_option
        self._first_charges = np.cumsum([0, *map(len, charges)])
        self._charges = np.array(list(chain(*charges)), dtype=int)
        self._means = instance.sum_by_option(instance.rows) / instance.world
        self._groups = np.array(instance.group_of)

    def _is_free_to_place(self, option: GroupOption) -> bool:
        instance = self._instance
        if option.priced.needs is not None:
            return False
        if option.ranks is not None:
            return option.ranks is instance.every_rank
        keeps_host = option.one_host and instance.host < instance.world
        return not (keeps_host or option.distinct) or option.priced.shard_count == 1

    def start(self, packing: Packing, reduced_costs: Floats, cost: float) -> AnnealingRun:
        """Sets up a run, which measures costs as shares of `cost`.

        `reduced_costs` has each option's reduced cost, and an infinite one rules the option out.
        """
        instance, tables = self._instance, self.free_tables(packing)
        groups, options = self._groups[tables], packing.option[tables]
        usable = np.flatnonzero(self._usable(packing, reduced_costs))
        choices = usable[np.lexsort((reduced_costs[usable], instance.option_groups[usable]))]
        firsts = np.searchsorted(
            instance.option_groups[choices], np.arange(len(instance.groups) + 1)
        )
        most_pieces = np.zeros(len(instance.groups), dtype=int)
        np.maximum.at(most_pieces, instance.option_groups[choices], self._piece_counts[choices])
        first_cells = np.cumsum([0, *most_pieces[groups]])
        pieces = np.zeros(first_cells[-1], dtype_of("Piece"))
        for table, first in zip(tables.tolist(), first_cells.tolist(), strict=False):
            slots = packing.choice(table)[1]
            pieces["slot"][first : first + len(slots)] = slots
        arrays = self._loads(packing, cost) | {
            "term": self._terms,
            "counts": instance.counts,
            "first_run": instance.firsts,
            "span": self._spans,
            "piece_count": self._piece_counts,
            "first_charge": self._first_charges,
            "charges": self._charges,
            "first_choice": firsts[groups],
            "choice_count": np.diff(firsts)[groups],
            "choices": choices,
            "first_cell": first_cells,
            "option": options,
            "payers": packing.payers.copy(),
            "pieces": pieces,
            "weight": np.zeros(len(self._columns)),
            "best_option": options.copy(),
            "best_pieces": pieces.copy(),
            "lifted": np.zeros(len(pieces), dtype_of("Lifted")),
            "by_size": np.zeros(len(pieces), dtype=int),
            "burdened": np.zeros(len(pieces), dtype=int),
            "near_top": np.zeros(instance.world * len(self._columns) + 1),
        }
        sizes = {"ranks": instance.world, "loads": len(self._columns), "cells": len(pieces)}
        sizes |= {"terms": int(self._terms.max()) + 1, "tables": len(tables)}
        return AnnealingRun(Struct("State", arrays, **sizes), packing, tables)

    def free_tables(self, packing: Packing) -> Ints:
        """Returns the tables that may move: none if a need is unmet, which no move could mend."""
        is_free = self._is_plain[packing.option] & (not packing.ties.unmet_needs())
        is_free[list(self._instance.rules.ruled)] = False
        if needed := {need for need, count in packing.ties.needed.items() if count} - {None}:
            is_free &= [
                packing.option_of(t).priced.provides not in needed for t in range(len(is_free))
            ]
        return np.flatnonzero(is_free)

    def _usable(self, packing: Packing, reduced_costs: Floats) -> Mask:
        """Marks the options to draw from. All agree with the packing, and so with each other."""
        usable, values = reduced_costs < np.inf, packing.ties.values
        usable[packing.option] = True
        for o, option in self._tied:
            usable[o] &= all(values[pair] for pair in option.agrees)
        return usable & self._is_plain

    def _loads(self, packing: Packing, cost: float) -> dict[str, Floats]:
        """Returns the scaled loads. A capacity's unit is a power of two, so bytes stay exact."""
        instance, columns, room = self._instance, self._columns, self._room.copy()
        if (shared := instance.host_load) is not None:  # A host's ranks share out what is free.
            free = (room[shared] - packing.held()[shared]) / np.bincount(instance.hosts)[
                instance.hosts
            ]
            room[shared] = packing.load[shared] + np.floor(free)
        is_term = self._terms >= 0
        room = np.where(is_term[:, None], 0, room[columns])
        unit = np.where(is_term, cost, np.ldexp(1.0, np.frexp(room.max(axis=1))[1]))
        floor = instance.base[packing.option].sum(axis=0) + instance.charges.total(
            packing.option.tolist()
        )
        height = ((packing.load - floor[:, None])[columns] - room).T / unit
        by_load = {
            "rows": instance.rows,
            "base": instance.base,
            "mean": self._means,
            "largest": instance.largest,
            "amounts": instance.charges.amounts,
            "floor": floor,
        }
        scaled = {name: array[..., columns] / unit for name, array in by_load.items()}
        return scaled | {"height": height, "mean_height": height.mean(axis=0)}
