"""Estimates how often a cache of a table's most frequent rows would miss, by its size."""

from collections.abc import Sequence

import numpy as np
import torch
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats

from ilp_planner.measure.id_counts import hashed, least_hashes
from ilp_planner.measure.parameters import TUNING
from ilp_planner.problem.arrays import Ints

_BINS = 1000
"""The miss rate is given at so many sizes of cache."""


class _Sample:
    """The rows with the least hashes.

    Attributes:
        counts: [span, row] In how many batches of each of three spans of time the row was.
    """

    def __init__(self) -> None:
        self.hashes, self.counts = np.zeros(0, np.uint64), np.zeros((3, 0), np.int32)

    @property
    def rate(self) -> float:
        """The share of the rows seen that it holds."""
        return float(self.hashes[-1]) / 2.0**64 if len(self.hashes) == TUNING.kept_hashes else 1.0

    def add(self, rows: Ints, span: int) -> None:
        new = hashed(rows)
        hashes = least_hashes(self.hashes, new)
        counts, kept = np.zeros((3, len(hashes)), np.int32), np.isin(self.hashes, hashes)
        counts[:, np.searchsorted(hashes, self.hashes[kept])] = self.counts[:, kept]
        counts[span] += np.isin(hashes, new)
        self.hashes, self.counts = hashes, counts


class Reuse:
    """Ranks the rows on about the first half of the batches, and counts their hits on the rest.

    Ranking and counting on the same ids would make any short sample look fully cacheable. A lone
    batch is cut in two for that. Since the number of batches is not known until the end, the
    spans begin at the last two powers of two, and one of those then serves as the middle.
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
            for span, half in enumerate(np.array_split(ids, 2)):
                self._by_half.add(np.unique(half), span)
        distinct = np.unique(ids)
        if self._batches.bit_count() == 1:
            first, second, third = self._by_batch.counts
            self._by_batch.counts = np.array([first + second, third, 0 * third])
        self._by_batch.add(distinct, 2)
        self._batches, self._distinct = self._batches + 1, self._distinct + len(distinct)

    def statistics(self, ranks: int) -> EmbeddingOffloadStats:
        """A row that was not ranked is taken to be equally likely to be any of the others."""
        sample = self._by_batch if self._batches > 1 else self._by_half
        last_power = 1 << max(0, self._batches - 1).bit_length() >> 1
        spans = 2 if self._batches > 1 and self._batches >= 1.5 * last_power else 1
        ranked, counted = sample.counts[:spans].sum(axis=0), sample.counts[spans:].sum(axis=0)
        rows, bins = self._table_rows, min(_BINS, self._table_rows)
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
