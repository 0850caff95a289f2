"""Prices under traffic, against TorchRec's own for the same number of ids."""

import re
import warnings
from dataclasses import replace

import numpy as np
import pytest
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    Goals,
    ILPPartitioner,
    ILPProposer,
    Objective,
    PlanningWarning,
    Setup,
    TableTraffic,
    explain_plan,
    load_plan,
    plan_tables,
    save_plan,
    solve,
)
from ilp_planner.commands.demo import DLRM_V4_CLUSTERS, compare_on_dlrm_v4
from ilp_planner.problem.shard_ids import split_runs
from tests.support.models import (
    GIB,
    Model,
    bag,
    cluster,
    only,
    planner,
    remapped,
    sequence,
    sharders,
)
from tests.support.samples import SAMPLES

pytestmark = pytest.mark.filterwarnings("ignore:Batches repeat ids")
ROWS, BATCH = 10**6, 1024
FREE_DLRM_V4 = replace(DLRM_V4_CLUSTERS["dlrm_v4_32x288"], keep_training=False)
DEDUP = [EmbeddingCollectionSharder(use_index_dedup=True)]
FREE_DEDUP = str(SAMPLES / "profile-v1-h100.json")
"""This profile charges nothing for dedup itself."""


def options(kind, pooling, traffic=None, given=None, **arguments):
    made = planner(
        cluster(8, 80 * GIB, 4),
        {"a": only(pooling_factors=[pooling])},
        batch_size=BATCH,
        traffic=traffic and {"a": traffic},
        **arguments,
    )
    (table,) = made.build_problem(Model(c=[kind("a", ROWS, 256)]), given or sharders()).tables
    return {(o.sharding_type, o.kernel, o.runs[0].columns): o for o in table.options}


def prices(run):
    """A step's buffers also depend on the rank's own batch, so tests/peak has those."""
    return pytest.approx((run.hbm_bytes - run.buffer_bytes, run.ddr_bytes, *run.times), rel=1e-6)


def test_under_dedup_a_shard_is_priced_as_if_it_had_only_the_distinct_ids():
    fewer = options(sequence, 10.0)
    for key, option in options(sequence, 100.0, TableTraffic(0.1), DEDUP).items():
        assert prices(option.runs[0]).expected == prices(fewer[key].runs[0])
        assert option.runs[0].buffer_bytes <= fewer[key].runs[0].buffer_bytes


def test_without_dedup_or_without_traffic_nothing_changes():
    plain = options(sequence, 100.0)
    assert options(sequence, 100.0, TableTraffic(0.1)) == plain
    assert options(sequence, 100.0, TableTraffic(row_skew=1, peak_ratio=1)) == plain
    with_profile = options(sequence, 100.0, profile=FREE_DEDUP)
    for key, option in options(sequence, 100.0, None, DEDUP, profile=FREE_DEDUP).items():
        run, other = option.runs[0], with_profile[key].runs[0]
        assert (prices(run).expected, run.step) == (prices(other), other.step)
    assert options(bag, 100.0, TableTraffic(0.1), [*DEDUP, *sharders()]) == options(bag, 100.0)


@pytest.mark.parametrize("kind", [sequence, bag])
def test_a_row_shard_is_priced_for_its_own_ids_and_other_shards_are_not_touched(kind):
    plain, busy = options(kind, 70.0), options(kind, 70.0 * 2.8)
    for key, option in options(kind, 70.0, TableTraffic(row_skew=2.8)).items():
        if "row_wise" not in key[0]:
            assert option == plain.get(key, option)
            continue
        first, rest = option.runs
        idle = options(kind, 70.0 * (option.shard_count - 2.8) / rest.count)
        assert prices(first).expected == prices(busy[key].runs[0])
        assert prices(rest).expected == prices(idle[key].runs[0])
        assert first.buffer_bytes > plain[key].runs[0].buffer_bytes > rest.buffer_bytes


def test_a_rare_feature_keeps_its_pooled_outputs_whatever_ids_a_shard_gets():
    key = "row_wise", "fused", 256
    skewed = options(bag, 0.1, TableTraffic(row_skew=8))[key].runs
    assert [run.fwd_comms_ms for run in skewed] == [options(bag, 0.1)[key].runs[0].fwd_comms_ms] * 2
    assert skewed[0].hbm_bytes - skewed[1].hbm_bytes == pytest.approx(0.1 * BATCH * 8 * 56, abs=9)


@pytest.mark.parametrize(("measured_on", "ratio"), [(None, 1.5), (BATCH // 4, 1.5), (4 * BATCH, 2)])
def test_buffers_are_for_the_largest_batch_and_times_for_the_mean(measured_on, ratio):
    plain, largest = options(sequence, 100.0), options(sequence, 100.0 * ratio)
    traffic = TableTraffic(peak_ratio=1.5, batch_size=measured_on)
    for key, option in options(sequence, 100.0, traffic).items():
        assert option.runs[0].storage == largest[key].runs[0].storage
        assert option.runs[0].times == plain[key].runs[0].times


def test_a_profile_prices_links_and_lookups_by_a_shards_own_ids():
    key = "row_wise", "fused_uvm", 256

    def steps(traffic, given=None):
        return [
            run.step for run in options(sequence, 100.0, traffic, given, profile="h100")[key].runs
        ]

    (even,), (hot, _) = steps(TableTraffic(0.1)), steps(TableTraffic(0.1, 2.8))
    (distinct,) = steps(TableTraffic(0.1), DEDUP)
    for name in ("fwd_across_ms", "fwd_lookup_ms"):
        found = [getattr(one, name) / getattr(even, name) for one in (hot, distinct)]
        assert found == pytest.approx([2.8, 0.1], rel=0.02)
    assert 0.5 * even.bwd_lookup_ms < distinct.bwd_lookup_ms < even.bwd_lookup_ms


def test_many_ranks_have_few_runs_and_none_is_priced_too_low():
    option = options(bag, 1.0)["row_wise", "fused", 256]
    option = replace(option, runs=(replace(option.runs[0], count=4096),))
    shares = 1 / np.arange(1.0, 4097)
    pieces = split_runs(option, shares)
    priced = np.repeat([share for *_, share in pieces], [run.count for _, run, _ in pieces])
    assert len(pieces) <= 65 and (shares <= priced).all() and priced.sum() < 1.1 * shares.sum()


def history(traffic, given=None, hbm=80 * GIB, types=(), **arguments):
    constraints = {"a": only(*types, kernels=["fused"], pooling_factors=[1000.0])}
    made = planner(
        cluster(8, hbm), constraints, batch_size=BATCH, traffic={"a": traffic}, **arguments
    )
    made.plan(Model(c=[sequence("a", ROWS, 256)]), given or sharders())
    return made.result


def test_a_table_with_fewer_rows_than_ranks_loads_only_the_ranks_that_hold_one():
    constraints = {"a": only("row_wise", kernels=["fused"], pooling_factors=[100.0])}
    loads = []
    for traffic in ({}, {"a": TableTraffic(row_skew=1)}):
        made = planner(cluster(8), constraints, batch_size=BATCH, traffic=traffic)
        made.plan(Model(c=[sequence("a", 2)]), sharders())
        loads.append(np.array([load.total_ms for load in made.result.rank_loads]))
    assert loads[1] / loads[0] == pytest.approx([4, 4, 0, 0, 0, 0, 0, 0], abs=1e-9)


def test_a_skewed_sequence_is_split_by_columns_over_all_ranks():
    even, skewed = history(TableTraffic()), history(TableTraffic(row_skew=2.8))
    ((_, option, ranks),) = skewed.choices()
    assert (option.sharding_type, sorted(ranks)) == ("column_wise", list(range(8)))
    assert skewed.max_rank_ms < 1.5 * even.max_rank_ms


def test_the_gain_from_dedup_is_what_turning_it_on_gives():
    with pytest.warns(PlanningWarning, match="use_index_dedup=True") as seen:
        off = history(TableTraffic(0.02), types=["row_wise"])
    with warnings.catch_warnings():
        warnings.simplefilter("error", PlanningWarning)
        on = history(TableTraffic(0.02), DEDUP, types=["row_wise"])
    said = re.search(r"from (\S+) ms to (\S+) ms", str(seen.pop(PlanningWarning).message)).groups()
    assert said == (f"{off.max_rank_ms:.3f}", f"{on.max_rank_ms:.3f}")


def test_dedup_on_a_cpu_gets_a_warning_that_it_cannot_run():
    with pytest.warns(PlanningWarning, match="c.a: use_index_dedup has no CPU kernel"):
        planner(cluster(device="cpu")).plan(Model(c=[sequence("a")]), DEDUP)


def test_dedup_is_offered_as_a_fix_where_only_buffers_do_not_fit():
    with pytest.raises(PlannerError, match="use_index_dedup=True"):
        history(TableTraffic(0.02), hbm=4 * GIB, types=["row_wise"])


def test_traffic_is_saved_explained_and_priced_again_without_the_model(tmp_path):
    traffic = TableTraffic(0.1, None, 1.2, 64, [3], {8: 0.3}, [9, 1, 1, 1], [3, 1, 1, 1])
    result = history(traffic, DEDUP, types=["row_wise"])
    save_plan(result, tmp_path / "plan.json")
    loaded = load_plan(tmp_path / "plan.json")
    assert loaded == result and loaded.problem.tables[0].demand.traffic == traffic
    direct = history(traffic, DEDUP, types=["row_wise"], profile="h100")
    assert solve(loaded.problem, profile="h100").step_ms == pytest.approx(direct.step_ms)
    assert "rank 0 gets 2.0 times the mean of c.a's ids" in explain_plan(loaded).findings[-1]


def test_a_users_enumerator_and_the_plug_ins_get_the_same_prices():
    topology, traffic = cluster(8, 80 * GIB), TableTraffic(0.1, 2.8)
    constraints = {"a": only("row_wise", kernels=["fused"], pooling_factors=[1000.0])}
    expected = history(traffic, DEDUP, types=["row_wise"]).max_rank_ms
    enumerator = EmbeddingEnumerator(topology, BATCH, constraints)
    found = history(traffic, DEDUP, types=["row_wise"], enumerator=enumerator)
    plugins = [
        kind(objective=Objective(), traffic={"a": traffic})
        for kind in (ILPProposer, ILPPartitioner)
    ]
    stock = EmbeddingShardingPlanner(topology, BATCH, None, None, *plugins, constraints=constraints)
    stock.plan(Model(c=[sequence("a", ROWS, 256)]), DEDUP)
    times = [one.max_rank_ms for one in (found, *(plugin.result for plugin in plugins))]
    assert times == pytest.approx([expected] * 3)


def test_a_table_list_has_sequences_of_several_dims_beside_pooled_tables(tmp_path):
    (path := tmp_path / "tables.csv").write_text(
        "name,rows,dim,mode,pooling,distinct_share,row_skew\n"
        "a,1M,64,sequence,100,2%,2.8\nb,1M,32,sequence,5,,\nc,1M,64,sum,3,,\nd,1k,64,sequence,1,,\n"
    )
    setup = Setup(ranks=2, hbm="8GiB", index_dedup=True, distinct_share=["50%", "d=10%"])
    tables = plan_tables(path, setup).result.problem.tables
    assert {t.full_name: (t.demand.traffic, t.demand.index_dedup) for t in tables} == {
        "ec.a": (TableTraffic(0.02, 2.8), True),
        "ec_32.b": (TableTraffic(0.5), True),
        "ebc.c": (TableTraffic(0.5), False),
        "ec.d": (TableTraffic(0.1), True),
    }


def test_dlrm_v4s_overloaded_rank_is_seen_and_avoided():
    setup = replace(FREE_DLRM_V4, hbm="128GiB", index_dedup=False)
    _, by_rows, by_hand, ours = compare_on_dlrm_v4(setup, Goals(timeout=5)).contenders
    assert by_rows.overloads[0] == "rank 0 gets 2.8 times the mean of ec.album_id's ids"
    assert by_hand.valid and not by_hand.overloads and not ours.overloads
    assert ours.cost <= by_hand.cost < 0.7 * by_rows.cost
    assert ours.valid and "rank 0 needs" in by_rows.faults[0]


def test_a_steps_search_does_not_end_on_an_uneven_plan_with_an_even_one_in_hand():
    setup = replace(FREE_DLRM_V4, profile=FREE_DEDUP)
    *_, by_hand, ours = compare_on_dlrm_v4(setup, Goals()).contenders
    assert ours.cost <= by_hand.cost * (1 + 1e-9) and not ours.overloads


@pytest.mark.parametrize("pooled", [True, False])
def test_managed_collisions_buffers_are_counted_with_their_shards(pooled):
    def hbm(tables):
        made = planner(
            cluster(4, 80 * GIB), {"a": only("row_wise", kernels=["fused"])}, batch_size=1000
        )
        (table,) = made.build_problem(nn.ModuleDict({"c": tables})).tables
        return [run.hbm_bytes for run in table.options[0].shards()]

    plain = hbm(Model(c=[(bag if pooled else sequence)("a", 50_000_000)]).c)
    tables = remapped("a", 50_000_000, pooled, interval=100, buckets=4)
    held = sum(one.nbytes for one in tables.buffers() if len(one) > 2000)
    assert round(held / GIB, 1) == 1.1
    assert hbm(tables) == [size + held / 4 + 1000 * 100 * 1.25 * 8 for size in plain]
