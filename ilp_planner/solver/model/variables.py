"""The model's variables, and the integer steps in which it measures loads."""

from collections import defaultdict

import numpy as np
from ortools.sat.python.cp_model import CpModel, IntVar, LinearExpr

from ilp_planner.problem.arrays import Floats, Ints
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.model.scope import EXACT, ModelScope
from ilp_planner.solver.options import PartialPlan


class Sum:
    """A linear expression that is collected one term at a time."""

    def __init__(self) -> None:
        self.variables: list[IntVar] = []
        self.weights: list[int] = []

    def add(self, variable: IntVar, weight: int = 1) -> None:
        if weight:
            self.variables.append(variable)
            self.weights.append(weight)

    @property
    def expr(self) -> LinearExpr:
        return LinearExpr.weighted_sum(self.variables, self.weights)


def _units(instance: Instance, scope: ModelScope, room: Floats) -> Floats:
    """Returns what one integer step of each load stands for. A goal's terms have equal steps."""
    size = np.where(np.isfinite(room), room, 0).max(axis=1)
    for goal, most in {**instance.limits, instance.goal: scope.most_cost}.items():
        size[instance.terms[goal] > 0] = most
    timed = [bool(load.goal and load.goal.is_time) for load in instance.loads]
    units = np.exp2(np.frexp(np.maximum(size, 1e-30) / scope.resolution)[1])
    return np.where(timed, units, 1.0 if scope.resolution == EXACT else np.maximum(units, 1.0))


class Variables:
    """The variables of one model, with the instance's loads in integer steps.

    Attributes:
        tables: The tables of each table group.
        takes: y[o], the number of tables that take each of the `usable` options.
        puts: x[o][piece][slot], the number of a placed option's equal pieces in each slot.
        pays: z[c], which is 1 if any chosen option has the fixed charge.
        peaks: M[d], which is at least the largest value of the load on any rank. Rivals share one.
        bases: For each load, what the chosen options put on every rank.
        most: For each load, the most that a rank can bear.
        room: [d, rank] The capacity, or -1 where there is none.
    """

    def __init__(self, instance: Instance, scope: ModelScope) -> None:
        self.instance, self.scope = instance, scope
        self.cluster = instance.rules.cluster
        self.model = CpModel()
        room = instance.room if scope.room is None else scope.room
        self.unit = _units(instance, scope, room)
        self.limits = {**instance.limits, instance.goal: scope.most_cost}
        self.most = self._ceilings(room)
        self.room = np.where(np.isfinite(room), room / self.unit[:, None], -1).astype(np.int64)
        self.rows, self.base = self._steps(instance.rows), self._steps(instance.base)
        self.tables = {number: group.tables for number, group in enumerate(instance.groups)}
        peak = np.maximum.reduceat(self.rows, instance.firsts) + self.base
        usable = scope.usable & (peak <= self.most).all(axis=1)
        self.takes = {
            o: self.model.new_int_var(0, len(tables), "")
            for number, tables in self.tables.items()
            for o in instance.options_of(number)
            if usable[o]
        }
        self.usable = np.array(list(self.takes), dtype=int)
        self.puts: dict[int, list[dict[int, IntVar]]] = {
            o: self._slot_variables(o) for o in self.takes if scope.placed[o]
        }
        self.charges = self._steps(instance.charges.amounts)
        offered = np.isin(np.arange(len(usable)), self.usable)
        due = instance.charges.among(offered)
        self.pays = {c: self.model.new_bool_var("") for c in np.flatnonzero(due).tolist()}
        # The peaks come last, since CP-SAT falls back on branching in the variables' order. Where
        # it branches on a peak, it tries the values one at a time, and there are millions.
        self.peaks = [self.model.new_int_var(0, int(most), "") for most in self.most]
        for rivals in instance.rivals.values():
            for d in rivals[1:]:
                self.peaks[d] = self.peaks[rivals[0]]
        self.bases = [self.model.new_int_var(0, int(most), "") for most in self.most]
        self._present: dict[tuple[int, int], IntVar] = {}

    def _ceilings(self, room: Floats) -> Ints:
        most = room.max(axis=1)
        for goal, limit in self.limits.items():
            is_term = self.instance.terms[goal] > 0
            most[is_term] = np.minimum(most[is_term], limit * (1 + ROUNDING))
        return (most / self.unit).astype(np.int64)

    def _steps(self, loads: Floats) -> Ints:
        """Rounds loads [..., d] down to steps. One that cannot fit becomes one step too large."""
        return np.minimum(loads / self.unit, self.most + 1).astype(np.int64)

    def piece_steps(self, o: int) -> list[Ints]:
        """Returns the loads [rank in slot, d] of each of the option's pieces, in steps."""
        found = [self._steps(piece.load.T) for piece in self.instance.options[o].pieces]
        return (
            [np.minimum(steps, steps.min(axis=0)) for steps in found]
            if self.scope.even_rows
            else found
        )

    def fixed_steps(self, o: int) -> list[tuple[int, int, Ints]]:
        option = self.instance.options[o]
        if self.scope.even_rows and option.priced.layout in ("every_rank", "whole_hosts"):
            return []
        return [(first, stop, self._steps(load)) for first, stop, load in option.fixed_loads]

    def count(self, o: int) -> int:
        """Returns the number of tables that could take the option."""
        return len(self.tables[self.instance.options[o].group])

    def _slot_variables(self, o: int) -> list[dict[int, IntVar]]:
        instance, option = self.instance, self.instance.options[o]
        anywhere = np.ones(instance.world, bool)
        allowed = instance.rules.allowed_masks.get(self.tables[option.group][0], anywhere)
        found = []
        for piece, steps in zip(option.pieces, self.piece_steps(o), strict=True):
            slots = np.flatnonzero(allowed.reshape(-1, option.span).all(axis=1)).tolist()
            largest = steps.max(axis=0)
            if instance.table_load is not None:
                largest[instance.table_load] = 0
            fit = (self.most[largest > 0] // largest[largest > 0]).min(initial=2**40)
            most = int(min(fit, self.count(o) * (1 if option.distinct else piece.count)))
            found.append({slot: self.model.new_int_var(0, most, "") for slot in slots})
        return found

    def slots_of(self, o: int) -> dict[int, list[IntVar]]:
        """Returns the variables of a placed option's pieces, by slot."""
        by_slot = defaultdict(list)
        for variables in self.puts[o]:
            for slot, variable in variables.items():
                by_slot[slot].append(variable)
        return by_slot

    def present(self, o: int, slot: int, variables: list[IntVar]) -> IntVar:
        """Returns a variable that is at least the number of tables with a piece in the slot."""
        pieces = len(self.instance.options[o].piece_loads)
        if pieces == 1:
            return variables[0]
        if (o, slot) not in self._present:
            self._present[o, slot] = tables = self.model.new_int_var(0, self.count(o), "")
            self.model.add(LinearExpr.sum(variables) <= pieces * tables)
        return self._present[o, slot]

    def presence(self, table: int) -> dict[int, list[IntVar]]:
        """Returns, for each rank, variables whose sum is 1 if the table is known to be there.

        This is for tables that a rule links, since those are never merged into a larger group.
        """
        found = defaultdict(list)
        for o in self.instance.options_of(self.instance.group_of[table]):
            option = self.instance.options[o]
            if o in self.takes and option.ranks is not None:
                for rank in dict.fromkeys(option.ranks):
                    found[rank].append(self.takes[o])
            elif o in self.puts:
                for slot, variables in self.slots_of(o).items():
                    for rank in range(slot * option.span, (slot + 1) * option.span):
                        found[rank].append(self.present(o, slot, variables))
        return found

    def read(self, values: list[int]) -> PartialPlan:
        """Reads a solution from the values of all variables."""
        solution: PartialPlan = [(-1, None)] * len(self.instance.group_of)
        waiting = {number: iter(tables) for number, tables in self.tables.items()}
        for o, takes in self.takes.items():
            option = self.instance.options[o]
            if count := values[takes.index]:
                dealt = self._deal(o, count, values) if o in self.puts else [None] * count
                for slots in dealt:
                    solution[next(waiting[option.group])] = (
                        o,
                        () if option.ranks is not None else slots,
                    )
        return solution

    def _deal(self, o: int, count: int, values: list[int]) -> list[tuple[int, ...] | None]:
        """Hands the pieces to the tables in turn, which keeps a table's own pieces apart."""
        option, host = self.instance.options[o], self.instance.host
        by_table: list[list[int]] = [[] for _ in range(count)]
        for piece, variables in zip(option.pieces, self.puts[o], strict=True):
            piles: dict[int, list[int]] = defaultdict(list)
            for slot, variable in variables.items():
                piles[slot // host if option.one_host else 0] += [slot] * values[variable.index]
            turns = iter(by_table)
            for pile in piles.values():
                sharers = len(pile) // piece.count
                for sharer in range(sharers):
                    next(turns).extend(pile[sharer::sharers])
        return [tuple(slots) for slots in by_table]
