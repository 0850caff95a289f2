"""Counts what one table's ids are like, batch by batch, in a fixed amount of memory."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy.stats import chisquare
from torchrec import JaggedTensor

from ilp_planner.measure.parameters import TUNING
from ilp_planner.problem.arrays import Floats, Ints
from ilp_planner.problem.shard_ids import shares_by_shard
from ilp_planner.problem.traffic import TableTraffic

Feature = tuple[Ints, Ints]
"""One feature's ids in a batch, and the number of them in each sample."""


def arrays_of(feature: JaggedTensor, remapper: Any = None) -> Feature:
    """A table's managed collision module, its `remapper`, may hash the ids before they are sent."""
    feature = feature if remapper is None else remapper.preprocess({"": feature})[""]
    ids, lengths = (one.detach().cpu().long() for one in (feature.values(), feature.lengths()))
    return ids.numpy(), lengths.numpy()


def hashed(ids: Ints) -> np.ndarray:
    """Scatters ids evenly over 64 bits, with the constants of SplitMix64."""
    mixed = ids.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        mixed = (mixed ^ (mixed >> np.uint64(shift))) * np.uint64(factor)
    return mixed


def least_hashes(kept: np.ndarray, new: np.ndarray) -> np.ndarray:
    """Returns the least of both in order, which are a fair sample of all that were seen."""
    if len(kept) == TUNING.kept_hashes:
        new = new[new < kept[-1]]
    return np.union1d(kept, new)[: TUNING.kept_hashes].copy()


class _Union:
    """Follows the distinct ids of all batches so far, by the least of their hashes."""

    def __init__(self) -> None:
        self._least = np.zeros(0, dtype=np.uint64)
        self._seen: set[int] = set()
        self._samples = self._ids = 0
        self._shares: dict[int, float] = {}

    def add(self, ids: Ints, distinct: Ints, samples: int) -> None:
        """A batch that comes round again would make larger batches look no more varied."""
        if (mark := hash(ids.tobytes())) in self._seen or len(self._seen) >= TUNING.most_joined:
            return
        self._seen.add(mark)
        self._least = least_hashes(self._least, hashed(distinct))
        self._samples, self._ids = self._samples + samples, self._ids + len(ids)
        if len(self._seen) > 1 and len(self._seen).bit_count() == 1:
            self._shares[self._samples] = self._share()

    def _share(self) -> float:
        count = float(len(self._least))
        if count == TUNING.kept_hashes:
            count = (count - 1) * 2.0**64 / float(self._least[-1])
        return min(1.0, count / self._ids)

    def shares(self) -> dict[int, float]:
        """Returns the distinct share of the first 2, 4, 8, ... batches together, and of all."""
        if len(self._seen) < 2:
            return {}
        # The slope between two sizes that are close would be mostly noise.
        apart = {size: s for size, s in self._shares.items() if 1.4 * size <= self._samples}
        return {**apart, self._samples: self._share()}


class IdCounts:
    """`id_range` is what row shards divide among themselves, and 0 if that has no end."""

    def __init__(self, features: int, id_range: int) -> None:
        self._range, self._union = id_range, _Union()
        parts = min(id_range, TUNING.row_parts) or 1
        self._edges = np.array([-(-part * id_range // parts) for part in range(1, parts)], np.int64)
        self._by_part = np.zeros((2, parts))
        self.has_strays = False
        """Some ids were out of range."""
        self._by_feature = np.zeros((2, features))
        self._by_fraction = np.zeros((2, len(TUNING.batch_fractions)))
        self._samples = np.zeros(2)  # Their sum over the batches, and that of their squares.
        self._most = np.zeros(2)  # The most samples of a batch, and the most ids.

    @property
    def sums(self) -> list[Floats]:
        """The arrays that add up over ranks."""
        return [self._by_part, self._by_feature, self._by_fraction, self._samples]

    @property
    def peaks(self) -> Floats:
        """The array of which the largest over ranks counts."""
        return self._most

    def add(self, features: Sequence[Sequence[Feature]], samples: int) -> None:
        """Counts a batch of so many samples. It may have each feature any number of times."""
        given = [one for some in features for one in some]
        if not (given and samples):
            return
        self._by_feature += [
            [sum(len(ids) for ids, _ in some) for some in features],
            [samples if some else 0 for some in features],
        ]
        self._samples += samples, samples * samples
        np.maximum(self._most, (samples, sum(len(ids) for ids, _ in given)), out=self._most)
        for position, fraction in enumerate(TUNING.batch_fractions):
            firsts = (ids[: lengths[: len(lengths) // fraction].sum()] for ids, lengths in given)
            ids = np.concatenate(list(firsts))
            distinct = np.unique(ids)
            self._by_fraction[:, position] += len(distinct), len(ids)
            if fraction == 1 and len(ids):
                self._by_part += [self._histogram(ids), self._histogram(distinct)]
                self._union.add(ids, distinct, samples)

    def _histogram(self, ids: Ints) -> Floats:
        """TorchRec deals ids that are out of range over all shards, by their remainder."""
        parts, inside = self._by_part.shape[1], ids[(ids >= 0) & (ids < self._range)]
        self.has_strays |= bool(self._range) and len(inside) < len(ids)
        counts = np.bincount(np.searchsorted(self._edges, inside, side="right"), minlength=parts)
        return counts.astype(float) + (len(ids) - len(inside)) / parts

    def _row_shares(self, counts: Floats) -> tuple[float, ...]:
        """Returns nothing for ids that could well be spread evenly, since the rest is noise."""
        parts = len(counts)
        edges = np.ceil(np.arange(parts + 1.0) * float(self._range or 1) / parts)
        even = np.diff(edges) / edges[-1] * counts.sum()
        for size in TUNING.parts_tested_together:
            firsts = np.arange(0, parts, -(-parts // size))
            seen, expected = (np.add.reduceat(some, firsts) for some in (counts, even))
            if len(firsts) > 1 and chisquare(seen, expected).pvalue < TUNING.uneven_chance:
                return tuple(float(f"{share:.4g}") for share in counts / counts.sum())
        return ()

    def traffic(self, ranks: int) -> TableTraffic:
        """Its `row_skew` is for row shards on so many ranks."""
        size, factors = round(self._samples[1] / self._samples[0]), np.divide(*self._by_feature)
        most_samples, most_ids = self._most
        if not most_ids:
            return TableTraffic(batch_size=size, pooling_factors=tuple(factors))
        shares = {
            size // fraction: distinct / ids
            for fraction, distinct, ids in zip(
                TUNING.batch_fractions, *self._by_fraction, strict=True
            )
            if ids and size >= fraction
        }
        larger = {n: share for n, share in self._union.shares().items() if n >= 1.4 * size}
        row_shares, block = self._row_shares(self._by_part[0]), -(-self._range // ranks)
        rows = tuple(max(0, min(block, self._range - rank * block)) for rank in range(ranks))
        skew = shares_by_shard(row_shares, 1, rows).max() * ranks if self._range else 1
        distinct_row_shares = self._row_shares(self._by_part[1]) if row_shares else ()
        return TableTraffic(
            distinct_share=shares.pop(size),
            row_skew=max(1, round(skew, 3)),
            peak_ratio=max(1, round(most_ids / factors.sum() / most_samples, 3)),
            batch_size=size,
            pooling_factors=tuple(factors),
            distinct_shares=tuple({**shares, **larger}.items()),
            row_shares=row_shares,
            distinct_row_shares=distinct_row_shares or (1.0,) * bool(row_shares),
        )
