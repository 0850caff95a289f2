"""Step prices, worked out by hand from a profile with round numbers."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torchrec import DataType
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams

from ilp_planner import PlacementRules, PlanningWarning, TableTraffic, load_profile
from ilp_planner.costs.collectives import rate_on
from ilp_planner.costs.timeline import part_times
from ilp_planner.problem.ids import IdSpread, spread_of
from ilp_planner.problem.step import Demand
from tests.support.models import GIB, Model, bag, cluster, only, plan_of, planner, sequence
from tests.support.profiles import round_profile

BATCH, DIM, ROWS = 1000, 100, 10**9
OUTPUT_MB = BATCH * DIM * 4 / 1e6
"""One rank's output of one table. At 1 GB/s, a megabyte takes a millisecond."""


def parts_of(tables, constraints, ranks=4, profile=None, fused_params=None, **arguments):
    topology = cluster(ranks, 2**15 * GIB, min(ranks, 2), ddr_cap=2**15 * GIB)
    arguments |= {"profile": profile or round_profile(), "batch_size": BATCH}
    _, result = plan_of(Model(ebc=tables), topology, constraints, fused_params, **arguments)
    parts = part_times(result.problem, result.placements)
    assert sum(parts.values()) == pytest.approx(result.step_ms)
    return parts


@pytest.mark.parametrize(
    ("kind", "batches", "within", "across"),
    [
        ("table_wise", 4, 0, 4 * (1 + 1)),
        ("row_wise", 1, 0, 4 * (1 / 2 + 1 / 4)),
        ("table_row_wise", 2, 4 * (1 / 20 + 1 / 40), 2 * (1 + 1)),
        ("data_parallel", 1, 0, ROWS / BATCH / 5),
    ],
)
def test_each_sharding_type_pays_for_its_own_collectives(kind, batches, within, across):
    parts = parts_of([bag("a", ROWS, DIM)], {"a": only(kind, pooling_factors=[3.0])})
    assert parts["forward lookups"] == pytest.approx(3 * batches * OUTPUT_MB)
    assert parts["backward lookups"] == pytest.approx(3 * batches * BATCH * 2e-6, rel=1e-4)
    assert parts["links within hosts"] == pytest.approx(within * OUTPUT_MB)
    assert parts["links across hosts"] == pytest.approx(across * OUTPUT_MB)


@pytest.mark.parametrize(("kind", "batches"), [("table_wise", 4), ("row_wise", 1)])
def test_a_sequence_table_sends_a_vector_for_each_id_by_all_to_all(kind, batches):
    parts = parts_of([sequence("a", ROWS, DIM)], {"a": only(kind, pooling_factors=[3.0])})
    assert parts["links across hosts"] == pytest.approx(3 * batches * 2 * OUTPUT_MB)


def test_one_rank_has_no_collectives():
    profile = round_profile(latency_us=1000)
    parts = parts_of([bag("a", ROWS, DIM)], {"a": only("table_wise")}, 1, profile)
    assert [name for name, ms in parts.items() if ms] == ["forward lookups", "backward lookups"]


def test_a_step_follows_the_busiest_link_and_pays_each_latency_once():
    tables, profile = [bag(name, ROWS, DIM) for name in "abcd"], round_profile(latency_us=1000)
    constraints = dict.fromkeys("abcd", only("table_wise"))
    spread = parts_of(tables, constraints, profile=profile)
    piled = parts_of(
        tables, constraints, profile=profile, rules=PlacementRules(together=[list("abcd")])
    )
    assert spread["links across hosts"] == pytest.approx(8 * OUTPUT_MB)
    assert piled["links across hosts"] == pytest.approx(32 * OUTPUT_MB)
    assert spread["fixed charges"] == piled["fixed charges"] == 2


@pytest.mark.parametrize(
    ("step", "tables_ms"),
    [
        ({}, 2),
        ({"collectives_overlap": True}, 1),
        ({"link_sharing": 1.0}, 2 / 4),
        ({"parallel_share": 0.5}, 1.5),
        ({"parallel_share": 0.5, "link_sharing": 1.0}, 1.5 / 4),
    ],
)
def test_two_collectives_on_other_ranks_overlap_as_the_profile_says(step, tables_ms):
    constraints = {"a": only("table_wise"), "b": only("column_wise")}
    rules, tables = PlacementRules(apart=[["a", "b"]]), [bag(name, ROWS, DIM) for name in "ab"]
    parts = parts_of(tables, constraints, profile=round_profile(**step), rules=rules)
    assert parts["links across hosts"] == pytest.approx(tables_ms * 8 * OUTPUT_MB)


def test_a_third_all_to_all_of_whole_tables_hides_nothing_more():
    constraints = {
        "a": only("table_wise"),
        "b": only("column_wise"),
        "c": only("table_column_wise"),
    }
    profile = round_profile(parallel_share=1.0, link_sharing=1.0)
    parts = parts_of([bag(name, ROWS, DIM) for name in "abc"], constraints, profile=profile)
    assert parts["links across hosts"] == pytest.approx(2 / 4 * 8 * OUTPUT_MB)


def test_a_ring_has_its_own_scale_and_does_not_hide_behind_an_all_to_all():
    def across(names, **step):
        constraints = {"a": only("table_wise"), "b": only("row_wise")}
        tables, profile = [bag(name, ROWS, DIM) for name in names], round_profile(**step)
        return parts_of(tables, {n: constraints[n] for n in names}, profile=profile)[
            "links across hosts"
        ]

    both = across("ab", parallel_share=1.0, ring_scale=3.0)
    assert both == pytest.approx(across("a") + 3 * across("b"))


def test_an_fp16_table_sends_fp32_unless_it_is_told_otherwise():
    tables, constraints = [bag("a", ROWS, DIM, data_type=DataType.FP16)], {"a": only("table_wise")}
    plain = parts_of(tables, constraints)
    halved = parts_of(tables, constraints, fused_params={"output_dtype": SparseType.FP16})
    assert plain["forward lookups"] == pytest.approx(2 * OUTPUT_MB)
    assert [p["links across hosts"] / OUTPUT_MB for p in (plain, halved)] == pytest.approx([8, 4])


def test_quantized_collectives_and_every_feature_of_a_table_count():
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP32))
    sharder = EmbeddingBagCollectionSharder({"optimizer": EmbOptimType.ADAM}, codecs)
    problem = planner().build_problem(Model(ebc=[bag("a", features=list("xyz"))]), [sharder])
    assert problem.tables[0].demand == Demand(
        4, 12, 12, 4, 4, 2, 4, "ADAM", 8, scatter_wire_bytes=2, features=3
    )


@pytest.mark.parametrize("exponent", [0, 0.8, 1, 1.3])
def test_the_distinct_rows_of_a_power_law_are_those_of_a_sample(exponent):
    rows, ids, rng = 200_000, 100_000, np.random.default_rng(0)
    chances = np.diff(np.arange(1.0, rows + 2) ** (1 - exponent or 1e-6))
    sample = np.unique(rng.choice(rows, ids, p=chances / chances.sum()))
    spread = IdSpread(rows, exponent)
    assert spread.distinct(ids) == pytest.approx(len(sample), rel=0.04)
    assert spread.distinct(ids, 0.1) == pytest.approx((sample >= rows / 10).sum(), rel=0.1)
    assert len(np.unique(spread.draw(ids, rng))) == pytest.approx(len(sample), rel=0.05)


def test_a_distinct_share_holds_for_one_batch_and_falls_for_all_ranks_together():
    spread = spread_of(10**7, Demand(1, 10**5, 0, traffic=TableTraffic(0.3)))
    assert spread.distinct(10**5) == pytest.approx(30_000, rel=1e-4)
    assert 30_000 < spread.distinct(8 * 10**5) < 7 * 30_000


def test_traffic_and_cache_statistics_lower_the_price_of_host_memory():
    def step_ms(kernel, share=None, stats=None):
        given = only(
            "table_wise",
            kernels=[kernel],
            pooling_factors=[50.0],
            cache_params=CacheParams(stats=stats),
        )
        traffic = {"a": TableTraffic(share)}
        return sum(
            parts_of([bag("a", 10**7, 128)], {"a": given}, 1, "h100", traffic=traffic).values()
        )

    assert step_ms("fused") < step_ms("fused_uvm", 0.1) < 0.7 * step_ms("fused_uvm")
    assert step_ms("fused_uvm_caching", 0.1) < 0.6 * step_ms("fused_uvm_caching")
    never_missed = EmbeddingOffloadStats(0.0, 50_000, torch.tensor([1.0] + [0] * 99), 10**7)
    fetched_ms = (
        0.8
        * 50_000
        * 512
        * load_profile("h100").lookup("fused_uvm_caching").forward_ns["fetched_byte"]
        / 1e6
    )
    gain = step_ms("fused_uvm_caching") - step_ms("fused_uvm_caching", stats=never_missed)
    assert gain == pytest.approx(fetched_ms, rel=0.01)


def test_collectives_extend_to_other_sizes_by_the_bytes_on_the_slowest_link():
    rates = round_profile(latency_us=30).collectives
    found = [rate_on(rates, name, (4, 2)) for name in ("all_to_all", "all_gather", "all_reduce")]
    assert [rate.gb_per_s for rate in found] == pytest.approx([1 * 2 / 3, 4 * 6 / 7, 5 * 6 / 7])
    assert [rate.latency_us for rate in found] == pytest.approx([70, 70, 45])
    assert rate_on(rates, "all_to_all", (1, 4)).gb_per_s == pytest.approx(10 * 2 / 3)


def test_a_pod_keeps_its_collectives_on_the_fast_links():
    tables, constraints = [bag("a", ROWS, DIM)], {"a": only("table_wise")}
    with pytest.warns(PlanningWarning, match="far from 1 host of 72 ranks"):
        assert parts_of(tables, constraints, 72, "gb200")["links across hosts"] == 0
    assert parts_of(tables, constraints, 8, "h100")["links across hosts"] > 0
