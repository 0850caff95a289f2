"""A branch and bound over the heights of the loads, in which no piece is placed.

The relaxation takes pieces to be divisible, but some rank holds its share of them, rounded up. If
that is k pieces of a size s, then either the height is at least k * s, or no rank holds k of them.
CP-SAT's model says so too, but CP-SAT branches on single tables, and takes far longer.
"""

import heapq
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count

import numpy as np

from ilp_planner.problem.arrays import Floats, Mask
from ilp_planner.solver.bound.aggregate_lp import AggregateLp, Subproblem, multiples
from ilp_planner.solver.bound.simplex import Point
from ilp_planner.solver.instance import ROUNDING, Instance
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_NOTHING = 1e-6
"""A variable that is this close to a whole number has that value."""
_MOST_CELLS = 5_000_000
"""The open nodes hold at most so many variables in all, which bounds the memory."""


@dataclass(frozen=True)
class Assignment:
    """An option assignment: the options of a plan that is not packed yet.

    Attributes:
        counts, reduced_costs: As in a `Relaxation`. Its node rules out those that are infinite.
        peaks: The largest value of each load on any rank, if it packs perfectly.
    """

    counts: Floats
    reduced_costs: Floats
    peaks: Floats
    cost: float


@dataclass(frozen=True)
class _Branch:
    """A way to split a subproblem so that neither half has its solution.

    Attributes:
        error: How much of a load the solution leaves out.
        variable, at: The variable is at least `at` in one half, and below it in the other.
        size: If the variable is a height, the size of the pieces of which `at` is a multiple.
        gain: What the first half adds to the cost, if nothing else changes.
    """

    score: float
    error: float
    variable: int
    at: float
    size: float = 0.0
    gain: float = 0.0


@dataclass(frozen=True)
class _Node:
    """A solved subproblem.

    Attributes:
        estimate: What its solution would cost with whole pieces and charges.
        error: The most that the solution leaves out of any one load.
    """

    bound: float
    estimate: float
    error: float
    subproblem: Subproblem
    point: Point | None
    split: _Branch | None


class BranchAndBound:
    """Always branches at the node of least bound. It covers plans that cost at most `ceiling`."""

    def __init__(
        self,
        instance: Instance,
        usable: Mask,
        ceiling: float,
        stop: StoppingRule,
        fill: float = 1.0,
    ) -> None:
        """With a `fill` below 1, it keeps room to spare for packing, and bounds nothing."""
        self._instance, self._ceiling = instance, ceiling
        self._lp = AggregateLp(instance, usable, ceiling, fill)
        self._nodes: list[tuple[float, int, _Node]] = []
        self._order = count()
        self._add(self._lp.whole, 0.0, stop)

    @property
    def bound(self) -> float:
        return self._ceiling * (self._nodes[0][0] if self._nodes else 1.0)

    def usable_up_to(self, cost: float) -> Mask:
        """Marks the options that some node allows in a plan of this cost, at most the ceiling."""
        lp, most = self._lp, cost / self._ceiling * (1 + ROUNDING)
        takes, found = lp.takes, np.zeros(len(lp.options), dtype=bool)
        for bound, _, node in self._nodes:
            if bound <= most:
                point, is_taken = node.point, node.subproblem.low[takes] > 0
                is_cheap = point.bound + point.reduced_costs[takes] <= most if point else True
                found |= (node.subproblem.high[takes] > 0) & (is_taken | is_cheap)
        usable = np.zeros(len(self._instance.options), dtype=bool)
        usable[lp.options[found]] = True
        return usable

    def grow(self, enough: float, tolerance: float, stop: StoppingRule) -> None:
        """Ends at a bound of `enough`, or when the best solution errs by at most `tolerance`."""
        most_nodes = _MOST_CELLS / len(self._lp.whole.low)
        while 0 < len(self._nodes) < most_nodes and self.bound < enough and not stop.is_met():
            node = self._nodes[0][2]
            if node.split is None or node.error <= tolerance:
                return
            heapq.heappop(self._nodes)
            for child in self._halves(node.subproblem, node.split):
                self._add(child, node.bound, stop)

    def _heights(self, subproblem: Subproblem, values: Floats) -> Floats:
        """A load that is no goal's term may be as high as its capacity allows."""
        instance, lp = self._instance, self._lp
        free = instance.room.max(axis=1) / lp.unit - self._bases(values)
        is_term = [load.goal is not None for load in instance.loads]
        return np.where(is_term, values[lp.heights], np.minimum(free, subproblem.high[lp.heights]))

    def best_assignment(self) -> Assignment | None:
        instance, lp = self._instance, self._lp
        solved = [node for *_, node in self._nodes if node.point]
        if not solved:
            return None
        node = min(solved, key=lambda one: one.estimate)
        assert node.point
        counts, reduced = np.zeros(len(instance.options)), np.full(len(instance.options), np.inf)
        counts[lp.options] = node.point.values[lp.takes]
        counts[counts < _NOTHING] = 0
        is_open = node.subproblem.high[lp.takes] > 0
        reduced[lp.options[is_open]] = node.point.reduced_costs[lp.takes][is_open]
        reduced_costs = (
            reduced - instance.least_by_group(reduced)[instance.option_groups]
        ) * self._ceiling
        values = node.point.values
        heights = np.maximum(
            node.subproblem.low[lp.heights],
            (lp.mean * values[lp.takes, None]).sum(axis=0),
        )
        peaks = (self._bases(values) + heights) * lp.unit
        return Assignment(counts, reduced_costs, peaks, node.estimate * self._ceiling)

    def _add(self, subproblem: Subproblem, bound: float, stop: StoppingRule) -> None:
        if self._lp.is_empty(subproblem):
            return
        point = self._lp.solve(subproblem, stop)
        bound = max(bound, point.bound if point else 0.0)
        if bound <= 1:
            splits = list(self._splits(subproblem, point.values)) if point else []
            best = max(splits, key=lambda split: split.score, default=None)
            error = max((split.error for split in splits), default=0.0)
            estimate = bound + sum(split.gain for split in splits)
            node = _Node(bound, estimate, error, subproblem, point, best)
            heapq.heappush(self._nodes, (bound, -next(self._order), node))

    def _bases(self, values: Floats) -> Floats:
        used = np.flatnonzero(values[: self._lp.pays.stop])
        return (self._lp.base[used] * values[used, None]).sum(axis=0)

    def _splits(self, subproblem: Subproblem, values: Floats) -> Iterator[_Branch]:
        yield from self._by_height(subproblem, values)
        yield from self._by_charge(subproblem, values)
        yield from self._by_option(values)

    def _by_height(self, subproblem: Subproblem, values: Floats) -> Iterator[_Branch]:
        """Yields, for each load, the pieces that are the furthest from fitting under its height."""
        instance, lp = self._instance, self._lp
        runs = np.flatnonzero(values[lp.run_owners] > _NOTHING)
        shares = values[lp.run_owners[runs]] * lp.run_counts[runs] / instance.world
        heights, is_minimised = self._heights(subproblem, values), instance.terms[instance.goal] > 0
        for d in lp.stacked:
            variable, pieces = lp.heights.start + d, lp.run_sizes[runs, d]
            height = heights[d]
            is_large = pieces * TUNING.counted_pieces > max(height, 0)
            if not is_large.any():
                continue
            pieces, sizes = pieces[is_large], np.unique(pieces[is_large])[::-1]
            if len(sizes) > TUNING.counted_pieces:
                sizes = sizes[np.geomspace(1, len(sizes), TUNING.counted_pieces).astype(int) - 1]
            mean = (multiples(pieces, sizes[:, None]) * shares[is_large]).sum(axis=1)
            held = np.ceil(mean - _NOTHING)
            over, moved = held * sizes - height, (mean - held + 1) * sizes
            scores = np.where(over > _NOTHING, over * np.sqrt(moved), 0)
            if scores[best := scores.argmax()] > 0:
                gain = over.max() * is_minimised[d]
                yield _Branch(
                    scores[best], over.max(), variable, held[best] * sizes[best], sizes[best], gain
                )

    def _by_charge(self, subproblem: Subproblem, values: Floats) -> Iterator[_Branch]:
        instance, lp = self._instance, self._lp
        if not len(instance.charges):
            return
        taken = np.zeros(len(instance.options), dtype=bool)
        taken[lp.options] = values[lp.takes] > _NOTHING
        unpaid = instance.charges.among(taken) & (subproblem.low[lp.pays] == 0)
        for c in np.flatnonzero(unpaid).tolist():
            amount = lp.base[lp.pays.start + c].max()
            yield _Branch(amount * np.sqrt(amount), amount, lp.pays.start + c, 1, gain=amount)

    def _by_option(self, values: Floats) -> Iterator[_Branch]:
        """Yields the option whose fraction of a table stands for the most load."""
        lp, takes = self._lp, values[self._lp.takes]
        fraction = np.abs(takes - np.rint(takes))
        split = np.flatnonzero(fraction > _NOTHING)
        loads = (lp.base[split] + lp.mean[split]).max(axis=1) * fraction[split]
        if len(split) and (load := loads.max()) > _NOTHING:
            variable = int(split[loads.argmax()])
            score = load * np.sqrt(load) / 3  # One table moves the bound less than a height.
            yield _Branch(score, load, variable, np.ceil(takes[variable]))

    def _halves(self, subproblem: Subproblem, split: _Branch) -> tuple[Subproblem, Subproblem]:
        lp, variable = self._lp, split.variable
        low, high, most = subproblem.low.copy(), subproblem.high.copy(), subproblem.most
        low[variable], high[variable] = split.at, split.at - 1
        if variable >= lp.heights.start:
            d, held = variable - lp.heights.start, round(split.at / split.size)
            low[variable] = split.at * (1 - ROUNDING)
            high[variable] = min(subproblem.high[variable], split.at)
            high[lp.takes][lp.largest[:, d] >= low[variable]] = 0
            most = {**most, (d, split.size): held - 1} if held > 1 else most
        elif variable >= lp.pays.start:
            having = self._instance.charges.options_with(variable - lp.pays.start)
            high[lp.takes][np.isin(lp.options, having)] = 0
        return replace(subproblem, low=low), Subproblem(subproblem.low, high, most)
