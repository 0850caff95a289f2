"""Keeps only one of the solutions that differ just in the numbering of equal ranks or hosts."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import pairwise

from ortools.sat.python.cp_model import LinearExpr

from ilp_planner.problem.rules.base import Symmetry
from ilp_planner.solver.model.variables import Sum, Variables


def order_equal_ranks(v: Variables) -> None:
    """Equal hosts, and equal ranks of a host, come in falling order of the pieces on them."""
    instance, host, rules = v.instance, v.instance.host, v.instance.rules
    if not v.scope.even_rows or not v.puts or rules.symmetry == Symmetry.NONE:
        return
    fixed = {first for o in v.puts for first, _, _ in v.fixed_steps(o)}
    masks = set(rules.allowed.values())
    marks = [
        (rank if rank in fixed else None, *v.room[:, rank], *(rank in mask for mask in masks))
        for rank in range(instance.world)
    ]
    placed = [instance.options[o] for o, by_piece in v.puts.items() if by_piece]
    has_blocks = any(option.span > 1 for option in placed)
    on_rank, on_host = _weigh_pieces(v, has_blocks)
    by_host = (
        has_blocks
        or rules.symmetry < Symmetry.ALL_RANKS
        or any(option.one_host for option in placed)
    )
    if not by_host and instance.host_load is None:
        _descend(v, ((marks[rank], on_rank[rank]) for rank in range(instance.world)))
        return
    _descend(v, (((rank // host, marks[rank]), on_rank[rank]) for rank in range(instance.world)))
    if rules.symmetry >= Symmetry.HOSTS:
        firsts = range(0, instance.world, host)
        _descend(v, ((tuple(marks[f : f + host]), on_host[f // host]) for f in firsts))


def _weigh_pieces(v: Variables, has_blocks: bool) -> tuple[dict[int, Sum], dict[int, Sum]]:
    """Any weights are valid. Squared sizes order by the largest pieces, which branches best."""
    on_rank: dict[int, Sum] = defaultdict(Sum)
    on_host: dict[int, Sum] = defaultdict(Sum)
    terms = v.instance.terms[v.instance.goal]
    sizes = {o: [(steps[0] * terms).sum() for steps in v.piece_steps(o)] for o in v.puts}
    largest = max((size for listed in sizes.values() for size in listed), default=0) or 1
    for o, by_piece in v.puts.items():
        span = v.instance.options[o].span
        for size, variables in zip(sizes[o], by_piece, strict=True):
            weight = int(64 * (size / largest) * (size / largest))
            for slot, variable in variables.items():
                if span == 1:
                    on_rank[slot].add(variable, weight)
                if span > 1 or not has_blocks:
                    on_host[slot * span // v.instance.host].add(variable, weight)
    return on_rank, on_host


def _descend(v: Variables, marked: Iterable[tuple[Hashable, Sum]]) -> None:
    """Among the places with equal marks, the weights must not rise."""
    alike: dict[Hashable, list[LinearExpr]] = defaultdict(list)
    for mark, weight in marked:
        alike[mark].append(weight.expr)
    for weights in alike.values():
        for heavier, lighter in pairwise(weights):
            v.model.add(heavier >= lighter)
