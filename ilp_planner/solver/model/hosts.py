"""Gives pieces a host and no rank, and counts them there as cuts.py does in the whole cluster.

Tables that are split over a host's ranks raise the floor that its other pieces stand on. The
cluster's totals miss that, and placing every piece makes a model that is too hard to solve.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from ortools.sat.python.cp_model import IntVar, LinearExpr

from ilp_planner.problem.arrays import Ints, Mask
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.model.cuts import spread_sizes
from ilp_planner.solver.model.variables import Sum, Variables
from ilp_planner.solver.parameters import ModelParameters


@dataclass(frozen=True)
class _Pile:
    """So many equal pieces of an option on one host, at most `most`, each with these loads [d]."""

    option: int
    steps: Ints
    count: IntVar
    most: int


def suits_hosts(instance: Instance, usable: Mask, parameters: ModelParameters) -> bool:
    """Whether a model `by_hosts` says more than the cluster's totals, and is small enough."""
    variables = usable.sum() * instance.world / instance.host
    return bool((usable & instance.in_blocks).any() and variables <= parameters.most_host_counts)


def fit_hosts(v: Variables) -> None:
    """For each host and load: its floor and the pieces that it is given fit in its ranks."""
    instance = v.instance
    if not v.scope.by_hosts:
        return
    hosts = np.bincount(instance.hosts).tolist()
    piles = list(zip(*_piles(v, len(hosts)), strict=True))
    for host, (ranks, here) in enumerate(zip(hosts, piles, strict=False)):
        is_used: dict[int, IntVar] = {}
        for d in range(len(instance.loads)):
            if d in (instance.host_load, instance.table_load):
                continue
            loaded = {n: pile for n, pile in enumerate(here) if pile.steps[d]}
            if loaded:
                free = _free_above_floor(v, host, d)
                _count_pieces(v, list(loaded.values()), d, ranks, free)
                _fit_largest(v, loaded, d, free, is_used)


def _piles(v: Variables, hosts: int) -> Iterator[list[_Pile]]:
    """Yields, for each kind of piece that takes one rank, its pile on each host."""
    instance = v.instance
    for o, takes in v.takes.items():
        option = instance.options[o]
        if option.span > 1:
            continue
        for number, (piece, steps) in enumerate(zip(option.pieces, v.piece_steps(o), strict=True)):
            most = v.count(o) * piece.count
            counts = [v.model.new_int_var(0, most, "") for _ in range(hosts)]
            v.model.add(LinearExpr.sum(counts) == piece.count * takes)
            by_host = defaultdict(list)
            for slot, variable in v.puts[o][number].items() if o in v.puts else ():
                by_host[slot // instance.host].append(variable)
            for host, variables in by_host.items():
                v.model.add(LinearExpr.sum(variables) == counts[host])
            yield [_Pile(o, steps[0], count, most) for count in counts]


def _free_above_floor(v: Variables, host: int, d: int) -> LinearExpr:
    """Returns the most that pieces can add on one of the host's ranks."""
    instance, floor = v.instance, Sum()
    for o, by_piece in v.puts.items():
        if instance.options[o].span > 1:
            for steps, variables in zip(v.piece_steps(o), by_piece, strict=True):
                if host in variables:
                    floor.add(variables[host], int(steps[:, d].min()))
    is_term = any(terms[d] for terms in instance.terms.values())
    top = v.peaks[d] if is_term else int(v.room[d, instance.hosts == host].max())
    free = v.model.new_int_var(0, int(v.most[d]), "")
    v.model.add(v.bases[d] + floor.expr + free == top)
    return free


def _count_pieces(v: Variables, piles: list[_Pile], d: int, ranks: int, free: LinearExpr) -> None:
    counts, sizes = [pile.count for pile in piles], np.array([pile.steps[d] for pile in piles])
    v.model.add(LinearExpr.weighted_sum(counts, sizes.tolist()) <= ranks * free)
    for size in spread_sizes(sizes, int(v.most[d]), v.parameters, v.parameters.host_cut_sizes):
        most = v.model.new_int_var(0, int(v.most[d]) // size, "")
        v.model.add(LinearExpr.weighted_sum(counts, (sizes // size).tolist()) <= ranks * most)
        v.model.add(size * most <= free)


def _fit_largest(
    v: Variables, piles: dict[int, _Pile], d: int, free: LinearExpr, is_used: dict[int, IntVar]
) -> None:
    """`is_used` has the variables, shared by all loads, that say which piles are not empty."""
    by_table: dict[object, Sum] = defaultdict(Sum)
    for number, pile in piles.items():
        if pile.steps[d] * v.parameters.large_pieces_per_host_room <= v.most[d]:
            continue
        if number not in is_used:
            is_used[number] = pile.count if pile.most == 1 else v.model.new_bool_var("")
            v.model.add(pile.count <= pile.most * is_used[number])
        option = v.instance.options[pile.option]
        is_alone = v.count(pile.option) == 1 and len(option.pieces) == 1
        by_table[option.group if is_alone else (number,)].add(is_used[number], int(pile.steps[d]))
    for piece in by_table.values():  # A table takes one option, so it has one of these at most.
        v.model.add(piece.expr <= free)
