import tracemalloc
import weakref

import numpy as np
import pytest
import torch
from torchrec import KeyedJaggedTensor

from ilp_planner import constraints_from_batches, traffic_from_batches
from tests.support.models import Model, bag

ROWS, HOT = 10**6, 10**5
MODEL = Model(ebc=[bag("a", ROWS)])
(FEATURE,) = MODEL.ebc.embedding_bag_configs()[0].feature_names


def batch_of(ids, samples):
    lengths = torch.full((samples,), len(ids) // samples)
    return KeyedJaggedTensor.from_lengths_sync([FEATURE], torch.tensor(ids), lengths)


@pytest.mark.parametrize("measure", [constraints_from_batches, traffic_from_batches])
def test_batches_are_read_once_and_no_id_is_kept(measure):
    rng, alive, held = np.random.default_rng(0), [], []

    def batches():
        for _ in range(40):
            batch = batch_of(rng.integers(0, ROWS, 30_000), 10_000)
            alive.append(weakref.ref(batch.values()))
            yield batch
            held.append(
                (sum(ref() is not None for ref in alive), tracemalloc.get_traced_memory()[0])
            )

    tracemalloc.start()
    try:
        measured = measure(MODEL, batches())["a"]
    finally:
        tracemalloc.stop()
    assert list(measured.pooling_factors) == [3] and max(count for count, _ in held) <= 2
    assert held[-1][1] < held[9][1] + 30_000 * 8


def test_a_sample_of_the_rows_gives_the_miss_rate_of_all():
    """All ids fall evenly on a tenth of the rows, so a cache of a twentieth misses half."""
    rng = np.random.default_rng(0)
    batches = (batch_of(rng.integers(0, HOT, 60_000) * 7, 1000) for _ in range(24))
    stats = constraints_from_batches(MODEL, batches)["a"].cache_params.stats
    assert stats.expected_miss_rate(0.05) == pytest.approx(0.5, abs=0.03)
    assert stats.expected_miss_rate(0.11) < 0.01
    assert stats.expected_lookups == pytest.approx(HOT * (1 - np.exp(-0.6)), rel=0.01)


def test_a_feature_in_two_tensors_of_a_batch_counts_the_ids_of_both():
    batch = {"positive": batch_of(np.arange(8), 4), "negative": batch_of(np.arange(12) + 50, 4)}
    assert constraints_from_batches(MODEL, [batch])["a"].pooling_factors == [5]


@pytest.mark.parametrize("count", [2, 3, 5, 12, 16])
def test_rows_that_go_out_of_use_do_not_look_cacheable(count):
    """Each batch shares half of its rows with the last. Only the first later batch has hits."""
    batches = [batch_of(np.arange(2000) + 1000 * n, 100) for n in range(count)]
    stats = constraints_from_batches(MODEL, batches)["a"].cache_params.stats
    later = {2: 1, 3: 1, 5: 3, 12: 4, 16: 8}[count]
    assert stats.expected_miss_rate(0.02) == pytest.approx(1 - 0.5 / later, abs=0.03)
