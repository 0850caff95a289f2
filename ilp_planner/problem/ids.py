"""How many distinct rows a batch touches, and how many of them a cache misses.

Ids are taken to follow a power law over the rows. Its exponent is the one that gives a table's
distinct share, and 0, which is an even spread, if no share is known. Where the share is known at
several batch sizes, those figures hold, and the law only continues them.
"""

import math
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import count

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints
from ilp_planner.problem.step import Demand

_BINS = 128
_MOST_EXPONENT = 30.0
_MOST_PACE = 20.0


@dataclass(frozen=True)
class IdSpread:
    """Row i, counted from the most frequent, is drawn in proportion to i ^ -exponent.

    Attributes:
        known: Pairs of a number of ids and the distinct rows among them, in rising order.
    """

    rows: int
    exponent: float = 0.0
    known: tuple[tuple[float, float], ...] = ()

    def distinct(self, ids: float, cached_share: float = 0.0) -> float:
        """Returns the distinct rows among so many ids, but for the most frequent `cached_share`."""
        by_law = self._by_law(ids, cached_share)
        return by_law * self._from_known(ids) / self._by_law(ids) if self.known and ids else by_law

    def ids_per_row(self, ids: float, cached_share: float) -> float:
        """Returns the mean ids of a distinct row outside the most frequent `cached_share`."""
        uncached_share = 1 - cached_share
        if self.exponent:
            edges, chances = _bins(self.rows, self.exponent)
            uncached = np.diff(np.maximum(edges, 1 + cached_share * self.rows))
            uncached_share = float((uncached * chances).sum())
        distinct = self._by_law(ids, cached_share)
        return ids * uncached_share / distinct if distinct else 1.0

    def _from_known(self, ids: float) -> float:
        """Past the last pair, it grows as much faster or slower than the law as it last did."""
        counts, distinct = zip(*self.known, strict=True)
        if len(counts) > 1 and counts[0] <= ids <= counts[-1]:
            return math.exp(np.interp(math.log(ids), np.log(counts), np.log(distinct)))
        end, pace = 0 if ids < counts[0] else -1, 1.0
        if len(counts) > 1:
            pair = slice(2) if end == 0 else slice(-2, None)
            growth = np.diff(np.log([distinct[pair], list(map(self._by_law, counts[pair]))]))[:, 0]
            pace = float(np.clip(growth[0] / max(growth[1], 1e-9), 0, _MOST_PACE))
        grown = distinct[end] * (self._by_law(ids) / self._by_law(counts[end])) ** pace
        in_proportion = distinct[end] * ids / counts[end]
        grown = max(grown, in_proportion) if end == 0 else min(grown, in_proportion)
        return min(grown, ids, max(distinct[end], IdSpread(self.rows).distinct(ids)))

    def _by_law(self, ids: float, cached_share: float = 0.0) -> float:
        if not self.exponent:
            return -self.rows * math.expm1(-ids / self.rows) * max(0.0, 1 - cached_share)
        edges, chances = _bins(self.rows, self.exponent)
        uncached = np.diff(np.maximum(edges, 1 + cached_share * self.rows))
        return float(-(uncached * np.expm1(-ids * chances)).sum())

    def draw(self, ids: int, rng: np.random.Generator) -> Ints:
        """Returns so many ids. The frequent ones lie all over the rows, as hashed ids do."""
        if not self.exponent:
            return rng.integers(self.rows, size=ids)
        edges, chances = _bins(self.rows, self.exponent)
        bins = rng.choice(len(chances), ids, p=chances * np.diff(edges))
        places = rng.integers(edges[bins].astype(np.int64), edges[bins + 1].astype(np.int64))
        stride = next(
            n
            for n in count(min(int(self.rows * 0.618), 2**62 // self.rows) or 1)
            if math.gcd(n, self.rows) == 1
        )
        return places * stride % self.rows


@lru_cache(maxsize=64)
def _bins(rows: int, exponent: float) -> tuple[Floats, Floats]:
    """Returns the edges of bins of about equally frequent rows, and one row's chance in each."""
    edges = np.unique(np.geomspace(1, rows + 1, _BINS).round())
    power = 1 - exponent or 1e-12
    masses = edges[:-1] ** power * np.expm1(power * np.diff(np.log(edges)))
    return edges, masses / masses.sum() / np.diff(edges)


@lru_cache(maxsize=1024)
def spread_of(rows: int, demand: Demand) -> IdSpread:
    traffic, rows = demand.traffic, max(rows, 1)
    if traffic.distinct_share is None or not demand.ids:
        return IdSpread(rows)
    own = max(1, demand.batch_size)
    shares = {**dict(traffic.distinct_shares), traffic.batch_size or own: traffic.distinct_share}
    counts = ((demand.ids * size / own, share) for size, share in sorted(shares.items()))
    # Raw ids may outnumber the rows that they are remapped to.
    known = tuple((ids, min(max(ids * share, min(ids, 1)), rows)) for ids, share in counts)
    return replace(_law_through(rows, *known[-1]), known=known)


def _law_through(rows: int, ids: float, distinct: float) -> IdSpread:
    if distinct >= IdSpread(rows).distinct(ids):
        return IdSpread(rows)
    from scipy.optimize import brentq  # It is slow to import, and most problems do not need it.

    def excess(exponent: float) -> float:
        return IdSpread(rows, exponent).distinct(ids) - distinct

    is_reached = excess(_MOST_EXPONENT) < 0
    exponent = brentq(excess, 0, _MOST_EXPONENT, xtol=1e-6) if is_reached else _MOST_EXPONENT
    return IdSpread(rows, float(exponent))
