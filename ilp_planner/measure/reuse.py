"""Estimates how often a cache of a table's most frequent rows would miss, by its size."""

from collections.abc import Sequence

import numpy as np
import torch
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats

from ilp_planner.measure.id_counts import hashed
from ilp_planner.measure.parameters import TUNING
from ilp_planner.problem.arrays import Ints

_BINS = 1000
"""The miss rate is given at so many sizes of cache."""


class _Sample:
    """The rows with the least hashes, which are a fair sample of all that were seen.

    Attributes:
        counts: [side, row] In how many batches of each of two sides the row was.
    """

    def __init__(self) -> None:
        self.hashes, self.counts = np.zeros(0, np.uint64), np.zeros((2, 0))

    @property
    def rate(self) -> float:
        """The share of the rows seen that it holds."""
        return float(self.hashes[-1]) / 2.0**64 if len(self.hashes) == TUNING.kept_hashes else 1.0

    def add(self, rows: Ints, side: int) -> None:
        new = hashed(rows)
        hashes = np.union1d(self.hashes, new)[: TUNING.kept_hashes].copy()
        counts, kept = np.zeros((2, len(hashes))), np.isin(self.hashes, hashes)
        counts[:, np.searchsorted(hashes, self.hashes[kept])] = self.counts[:, kept]
        counts[side] += np.isin(hashes, new)
        self.hashes, self.counts = hashes, counts


class Reuse:
    """Ranks the rows on every other batch, and counts their hits on the rest.

    Ranking and counting on the same ids would make any short sample look fully cacheable. A lone
    batch is cut in two for that.
    """

    def __init__(self, rows: int) -> None:
        self._table_rows, self._batches, self._distinct = rows, 0, 0
        self._by_batch, self._by_half = _Sample(), _Sample()

    def add(self, features: Sequence[Ints]) -> None:
        """Counts the ids that one batch has for the table."""
        if not features:
            return
        ids = np.concatenate(features) % self._table_rows
        if not self._batches:
            for side, half in enumerate(np.array_split(ids, 2)):
                self._by_half.add(np.unique(half), side)
        distinct = np.unique(ids)
        self._by_batch.add(distinct, self._batches % 2)
        self._batches, self._distinct = self._batches + 1, self._distinct + len(distinct)

    def statistics(self, ranks: int) -> EmbeddingOffloadStats:
        """A row that was not ranked is taken to be equally likely to be any of the others."""
        sample = self._by_batch if self._batches > 1 else self._by_half
        rows, bins, (ranked, counted) = (
            self._table_rows,
            min(_BINS, self._table_rows),
            sample.counts,
        )
        order = np.argsort(-ranked, kind="stable")[: np.count_nonzero(ranked)]
        # Each sampled row stands for so many, which share its place in the ranking.
        places = np.minimum(np.arange(len(order) + 1) / sample.rate, rows)
        reached = np.concatenate([[0], counted[order].cumsum()])
        edges = np.linspace(0, rows, bins + 1)
        hits = np.diff(np.interp(edges, np.append(places, rows), np.append(reached, counted.sum())))
        misses = 1 - hits.cumsum() / hits.sum() if hits.sum() else hits
        lookups = round(min(rows, self._distinct / self._batches * ranks))
        return EmbeddingOffloadStats(
            float(misses.mean()), lookups, torch.tensor(hits).float(), rows
        )
