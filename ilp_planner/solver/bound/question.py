"""Sets up the compiled search for the question whether any plan costs at most so much.

It is shown an easier problem, so a "no" holds for the real one. That has no rules and no limit on
a sum, each shard is as small as the smallest of its option, and all loads are rounded down.
"""

from itertools import chain, product

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.compiled.library import Branches
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.parameters import ExhaustiveParameters

_STEPS = 2.0**44
"""Loads are whole multiples of one over this, so they add up exactly."""


class Question:
    """`usable` must leave every table an option. Costs in `branches` are shares of `most`."""

    def __init__(
        self,
        instance: Instance,
        usable: Mask,
        relaxation: Relaxation,
        most: float,
        parameters: ExhaustiveParameters,
    ) -> None:
        self._unit, world, tables = most, instance.world, len(instance.group_of)
        ranked = np.flatnonzero(usable)[np.argsort(relaxation.regret[usable], kind="stable")]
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
        # The relaxation's price for the whole of each capacity, as a share of the cost.
        prices = (relaxation.weights * (capacities > 0)).sum(axis=1) / capacities.max(axis=1) / most
        measures = _measures(terms, prices, parameters)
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
        costs = {"most": 1 + ROUNDING, "found_cost": np.inf}
        self.branches = Branches(arrays, **sizes, host=host, measures=measures.shape[1], **costs)

    @property
    def cost(self) -> float:
        """The cost that it now asks about. Each plan that the search meets lowers it."""
        return self._unit * min(1, self.branches.most)

    def lower_to(self, cost: float) -> None:
        self.branches.most = min(self.branches.most, cost / self._unit * (1 + ROUNDING))

    def found(self) -> PartialPlan | None:
        """Returns the cheapest plan that the search has met. It may break what was left out."""
        if self.branches.found_cost == np.inf:
            return None
        plan: PartialPlan = [(0, None)] * self.branches.tables
        path = iter(self.branches.arrays["found"].tolist())
        for _ in range(len(plan)):
            table, choice = next(path), next(path)
            slots = tuple(next(path) for _ in range(self._counts[choice]))
            plan[table] = int(self._options[choice]), slots
        return plan


def _columns(instance: Instance, usable: Mask, most: float) -> tuple[Floats, Floats, Floats]:
    """Returns the weights [column, d] of the terms and of the capacities, and the room in those.

    Rivals give their mean, which is at most the largest of them. A capacity is scaled by a power
    of two, so that bytes are not rounded.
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


def _measures(terms: int, prices: Floats, parameters: ExhaustiveParameters) -> Floats:
    """Returns weights [column, measure]. Any that are not negative are sound.

    Those of the capacities lie around the relaxation's `prices`. A term may be left out, since
    the room under one tall piece is often of no use.
    """
    each = np.eye(terms + len(prices))
    time = each[:terms].sum(axis=0)
    memory = np.concatenate([np.zeros(terms), prices])
    # The first capacity, if there is any, is worth something even where the totals leave room.
    memory[terms : terms + 1] = np.maximum(prices[:1], parameters.least_price)
    times = [time, *(time - one for one in each[:terms] if terms > 1)]
    mixed = [some + memory * factor for some, factor in product(times, parameters.price_factors)]
    return np.array([*mixed, time, *each[terms:]]).T
