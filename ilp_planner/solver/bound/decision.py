"""Sets up branch and bound for a decision problem: does any plan cost at most the cutoff?

The search is given a relaxation, so a "no" holds for the real problem. The relaxation has no rules
and no limit on a sum, each shard is as small as its option's smallest, and loads are rounded down.
"""

from itertools import chain, product

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.compiled.library import Struct
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.options import PartialPlan

_STEPS = 2.0**44
"""Loads are whole multiples of one over this, so they add up exactly."""
_DUAL_FACTORS = (0.25, 0.5, 1, 2, 4)
"""Each surrogate constraint weighs the capacities by a multiple of their dual values. Those are
the root's, and deeper nodes have others, so the multiples lie on both sides of 1."""
_LEAST_DUAL = 0.1
"""The least weight of the first capacity, as a share of the cost. Its dual value is 0 wherever the
total has slack, and yet single ranks fill up."""


class DecisionProblem:
    """The decision problem for the cutoff `most`. `usable` must leave every table an option.

    Attributes:
        branches: The C `Branches` of its search. Costs there are shares of `most`.
    """

    def __init__(
        self, instance: Instance, usable: Mask, relaxation: Relaxation, most: float
    ) -> None:
        self._unit, world, tables = most, instance.world, len(instance.group_of)
        ranked = np.flatnonzero(usable)[np.argsort(relaxation.reduced_costs[usable], kind="stable")]
        choices = [ranked[instance.option_groups[ranked] == group] for group in instance.group_of]
        self._options = chosen = np.concatenate(choices)
        self._counts = np.array([len(instance.options[o].piece_loads) for o in chosen])
        spans = np.array([instance.options[o].span for o in chosen])
        charges = [instance.charges.of_option[o] for o in chosen]

        times, capacities, room = _columns(instance, usable, most)
        columns, terms = np.vstack([times, capacities]), len(times)
        load = _rounded(np.minimum.reduceat(instance.rows, instance.firsts)[chosen], columns)
        base = _rounded(instance.base[chosen], columns)
        total = load * (self._counts * spans)[:, None] + base * world
        # The dual value of the whole of each capacity, as a share of the cost.
        duals = (relaxation.weights * (capacities > 0)).sum(axis=1) / capacities.max(axis=1) / most
        measures = _measures(terms, duals)
        path = np.zeros(tables * (2 + self._counts.max()), dtype=int)
        arrays = {
            "group": np.array(instance.group_of),
            "first_choice": np.cumsum([0, *map(len, choices)]),
            "piece_count": self._counts,
            "span": spans,
            "first_charge": np.cumsum([0, *map(len, charges)]),
            "charges": np.array(list(chain(*charges)), dtype=int),
            "base": base,
            "load": load,
            "size": np.maximum(total[:, :terms].sum(axis=1), total[:, terms:].max(1, initial=0)),
            "amounts": _rounded(instance.charges.amounts, columns),
            "needs": (total[:, :, None] * measures).sum(axis=1) * (1 - ROUNDING),
            "weights": np.vstack([measures, measures[:terms].max(axis=0, initial=0)]),
            "height": np.hstack([np.zeros((world, terms)), -room]),
            "floor": np.zeros(len(columns)),
            "is_placed": np.zeros(tables, dtype=int),
            "payers": np.zeros(len(instance.charges), dtype=int),
            "least_choice": np.zeros(len(instance.groups), dtype=int),
            "dropped_at": np.full(len(chosen), tables),
            "path": path,
            "found": path.copy(),
            "room": np.zeros((world, len(columns))),
            "host_room": np.zeros((world, len(columns))),
            "least_needs": np.zeros((tables, measures.shape[1])),
            "spare": np.zeros(measures.shape[1]),
        }
        sizes = {"ranks": world, "loads": len(columns), "terms": terms, "tables": tables}
        host = instance.host if instance.in_blocks[chosen].any() else 1
        sizes |= {"host": host, "measures": measures.shape[1]}
        self._struct = Struct("Branches", arrays, **sizes, most=1 + ROUNDING, found_cost=np.inf)
        self.branches = self._struct.c

    @property
    def cost(self) -> float:
        """The current cutoff. Each new incumbent lowers it."""
        return self._unit * min(1, self.branches.most)

    def lower_to(self, cost: float) -> None:
        self.branches.most = min(self.branches.most, cost / self._unit * (1 + ROUNDING))

    def found(self) -> PartialPlan | None:
        """Returns the incumbent. It solves the relaxation, and may be infeasible in the problem."""
        if self.branches.found_cost == np.inf:
            return None
        plan: PartialPlan = [(0, None)] * self.branches.tables
        path = iter(self._struct.arrays["found"].tolist())
        for _ in range(len(plan)):
            table, choice = next(path), next(path)
            slots = tuple(next(path) for _ in range(self._counts[choice]))
            plan[table] = int(self._options[choice]), slots
        return plan


def _columns(instance: Instance, usable: Mask, most: float) -> tuple[Floats, Floats, Floats]:
    """Returns the weights [column, d] of the terms and of the capacities, and the room in those.

    A term that is the maximum of several loads is relaxed to their mean. A capacity is scaled by
    a power of two, so that bytes are not rounded.
    """
    loads, numbers = instance.term_numbers[instance.goal]
    is_used = (instance.total + instance.charges.by_option)[usable].any(axis=0)
    times = np.zeros((numbers.max(initial=-1) + 1, len(instance.loads)))
    times[numbers, loads] = instance.linear_terms(instance.goal)[loads] / most
    room = instance.limited_room(1 + ROUNDING)
    is_limited = np.isfinite(room).all(axis=1) & is_used
    is_limited[[d for d in (instance.host_load, instance.table_load) if d is not None]] = False
    units = np.ldexp(1.0, np.frexp(room[is_limited].max(axis=1))[1])
    capacities = np.eye(len(instance.loads))[is_limited] / units[:, None]
    scaled_room = np.ceil(room[is_limited].T / units * _STEPS) / _STEPS
    return times[(times * is_used).any(axis=1)], capacities, scaled_room


def _rounded(amounts: Floats, columns: Floats) -> Floats:
    """Converts loads [n, d] to the columns, and rounds them down."""
    return np.floor((amounts[:, None, :] * columns).sum(axis=2) * _STEPS) / _STEPS


def _measures(terms: int, duals: Floats) -> Floats:
    """Returns the surrogate constraints' weights [column, measure]. Any that are >= 0 are valid.

    Those of the capacities lie around the linear relaxation's `duals`. A term may be left out,
    since the room under one tall piece is often of no use.
    """
    each = np.eye(terms + len(duals))
    time = each[:terms].sum(axis=0)
    memory = np.concatenate([np.zeros(terms), duals])
    memory[terms : terms + 1] = np.maximum(duals[:1], _LEAST_DUAL)
    times = [time, *(time - one for one in each[:terms] if terms > 1)]
    mixed = [some + memory * factor for some, factor in product(times, _DUAL_FACTORS)]
    return np.array([*mixed, time, *each[terms:]]).T
