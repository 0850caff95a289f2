"""The presets against published timings. docs/reference/devices.md names the sources."""

import numpy as np
import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.types import CacheParams

from ilp_planner import SearchSpace, TableTraffic, load_profile
from ilp_planner.costs.caches import WAYS, cache_misses, rows_without_a_line, thrashes
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import part_times
from ilp_planner.problem.ids import IdSpread
from ilp_planner.problem.loads import PlanLoads
from tests.support.models import GIB, Model, bag, cluster, only, plan_of, planner, sequence
from tests.support.profiles import round_profile
from tests.support.samples import PROFILE

CACHED = "fused_uvm_caching"
CRITEO_ROWS = (
    *(45833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10),
    *(2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35),
)


def traced_kernel(dim):
    """The A100's 122 tables and 15.8 million ids. Their mean width is 72."""
    tables = [bag(f"t{n}", 745, dim) for n in range(122)]
    given = only("table_wise", kernels=["fused"], pooling_factors=[15.8e6 / 122 / 8192])
    _, result = plan_of(
        Model(ebc=tables),
        cluster(1, 80 * GIB),
        {table.name: given for table in tables},
        {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD},
        batch_size=8192,
        profile="a100",
    )
    return part_times(result.problem, result.placements)


def test_a100_predicts_both_passes_of_a_traced_kernel():
    parts = traced_kernel(72)
    assert parts["forward lookups"] == pytest.approx(2.54, rel=0.3)
    assert parts["backward lookups"] == pytest.approx(9.63, rel=0.3)


def test_narrow_rows_still_pay_for_sorting_their_ids():
    assert traced_kernel(4)["backward lookups"] > 2.4


def large_table(kernels, factor=None, hbm=80 * GIB, **arguments):
    """A rank's batch touches 0.89 million of its 5 million rows."""
    params = CacheParams(load_factor=factor, prefetch_pipeline=True)
    given = only("row_wise", kernels=kernels, pooling_factors=[30.0], cache_params=params)
    topology = cluster(2, hbm, ddr_cap=512 * GIB)
    arguments = {"batch_size": 32_768, "profile": "h100", **arguments}
    return plan_of(Model(ebc=[bag("a", 10**7, 512)]), topology, {"a": given}, **arguments)[1]


def hbm_for_cache(factor):
    ((_, option, _),) = large_table([CACHED], factor).choices()
    return option.runs[0].hbm_bytes + GIB // 20


def test_a_cache_of_one_batch_is_slower_than_none_and_one_of_two_batches_is_faster():
    small, large = (large_table([CACHED], factor).step_ms for factor in (0.2, 0.4))
    assert large < large_table(["fused_uvm"]).step_ms < small


@pytest.mark.parametrize(("factor", "kernel"), [(0.25, "fused_uvm"), (0.45, CACHED)])
def test_the_wider_search_takes_no_cache_where_only_a_thrashing_one_fits(factor, kernel):
    hbm = hbm_for_cache(factor)
    result = large_table(["fused_uvm", CACHED], hbm=hbm, search=SearchSpace(cache_sizes=True))
    ((table, option, _),) = result.choices()
    assert option.kernel == kernel and (option.cache_factor or 1) >= 0.4
    assert {o.cache_factor for o in table.options if (o.cache_factor or 1) < 0.33} <= {0.2}


def test_a_table_that_must_be_cached_gets_a_plan_even_if_its_cache_thrashes():
    hbm = hbm_for_cache(0.1)
    result = large_table([CACHED], hbm=hbm, search=SearchSpace(cache_sizes=True))
    ((_, option, _),) = result.choices()
    assert option.kernel == CACHED and option.cache_factor <= 0.11


@pytest.mark.parametrize("load", [0.8, 1.0, 2.0])
def test_the_rows_without_a_line_are_those_of_hashing_rows_to_sets(load):
    sets = 20_000
    rows = int(load * sets * WAYS)
    taken = np.bincount(np.random.default_rng(0).integers(sets, size=rows))
    expected = np.maximum(taken - WAYS, 0).sum()
    assert rows_without_a_line(rows, sets * WAYS) == pytest.approx(expected, rel=0.05)


def test_only_rows_that_miss_can_overflow_and_they_are_the_rare_ones():
    even, skewed = IdSpread(10**6), IdSpread(10**6, 1.1)
    misses = cache_misses(even, 10**8, 0.25)
    assert (misses.overflow_rows, misses.overflow_ids) == pytest.approx((750_000, 0.75e8))
    assert cache_misses(even, 10**8, 0.25, fetches=0).overflow_rows == 0
    misses = cache_misses(skewed, 10**5, 0.02)
    assert misses.overflow_rows < misses.overflow_ids < 1.2 * misses.overflow_rows
    assert thrashes(even, 10**5, 0.1) and not thrashes(skewed, 10**5, 0.1)


def sequence_step(rows, dedup, kind="row_wise", **arguments):
    tables = [sequence(f"t{n}", count, 128) for n, count in enumerate(rows)]
    given = only(kind, kernels=["fused", "dense"], pooling_factors=[10.0])
    arguments = {"batch_size": 8192, "profile": "h100", **arguments}
    made = planner(cluster(8, 1024 * GIB), {table.name: given for table in tables}, **arguments)
    sharder = EmbeddingCollectionSharder({"optimizer": EmbOptimType.ADAM}, use_index_dedup=dedup)
    made.plan(Model(ec=tables), [sharder])
    return made.result


@pytest.mark.parametrize(("dedup", "whole_ms"), [(False, 23.99), (True, 14.88)])
def test_h100_predicts_most_of_a_step_that_also_distributes_its_ids(dedup, whole_ms):
    assert 0.8 * whole_ms < sequence_step(CRITEO_ROWS, dedup).step_ms < whole_ms


def test_dedup_loses_time_where_no_id_repeats():
    traffic = {"t0": TableTraffic(distinct_share=1.0)}
    plain, deduped = (sequence_step([10**8], on, traffic=traffic).step_ms for on in (False, True))
    assert deduped > 1.1 * plain


@pytest.mark.parametrize(
    ("kind", "dedup", "permuted", "own"),
    [
        ("table_wise", False, 8, 0),
        ("row_wise", False, 1, 1),
        ("row_wise", True, 1, 2),
        ("data_parallel", True, 0, 1),
    ],
)
@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_a_sequence_pays_for_each_reorder_both_ways_and_for_dedups_sort(kind, dedup, permuted, own):
    ids, traffic = 81_920, {"t0": TableTraffic(distinct_share=1.0)}
    result = sequence_step([10**7 * 4], dedup, kind, traffic=traffic, profile=round_profile())
    profile = round_profile(reorder_ns_per_byte=1.0, dedup_ns_per_id=1000.0)
    before = part_times(result.problem, result.placements)
    after = part_times(with_profile(result.problem, profile), result.placements)
    both_ways_ms = 2 * ids * 512 / 1e6
    added = [after[part] - before[part] for part in ("links within hosts", "copying outputs")]
    expected = [permuted * both_ways_ms, own * both_ways_ms + dedup * ids / 1e3]
    assert added == pytest.approx(expected, rel=0.01)


@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_a_profile_of_version_1_prices_caches_and_sequences_as_its_release_did():
    profile = load_profile(PROFILE.with_name("profile-v1-h100.json"))
    results = large_table([CACHED], 0.2), sequence_step(CRITEO_ROWS[:4], True)
    found = [PlanLoads(with_profile(r.problem, profile), r.placements).step_ms() for r in results]
    assert found == pytest.approx([29.730465472331986, 1.9188039954200176], rel=1e-12)
