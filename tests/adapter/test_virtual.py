"""Virtual tables are planned as TorchRec and FBGEMM build them. None of their kernels runs here."""

import warnings
from dataclasses import replace
from types import SimpleNamespace

import pytest
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import DataType
from torchrec.distributed import types
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingSharding
from torchrec.distributed.types import CacheParams, KeyValueParams
from torchrec.modules import embedding_configs

from ilp_planner import (
    ILPPartitioner,
    ILPPlanLoader,
    ILPShardingPlanner,
    InvalidInputError,
    PlanningWarning,
    TableTraffic,
    load_plan,
    load_sharding_plan,
    save_plan,
    shard_model,
)
from ilp_planner.adapter import compat
from ilp_planner.problem.live_rows import room_for_rows
from ilp_planner.sharding.inputs import find_inputs
from ilp_planner.sharding.joining import join_job
from tests.cli.test_commands import data_of, run
from tests.support.gloo import features_for, on_ranks
from tests.support.logs import stock_log
from tests.support.models import GIB, Model, bag, cluster, only, planner, sharders
from tests.support.virtual import kernel_of, virtual

pytestmark = pytest.mark.skipif(not compat.HAS_VIRTUAL_TABLES, reason="TorchRec has none yet")
DRAM, SSD = "dram_virtual_table", "ssd_virtual_table"


def stored(kernel=DRAM, **sizes):
    params = KeyValueParams(**sizes)
    return only("row_wise", kernels=[kernel], key_value_params=params, use_virtual_table=True)


def planned(model, constraints=None, ranks=4, given=(), **arguments):
    made = planner(cluster(ranks, 16 * GIB), constraints, **arguments)
    return made.plan(model, given or sharders()), made.result


def runs_of(result):
    return {table.name: list(option.shards()) for table, option, _ in result.choices()}


def kernels_by_rank(collection, plan, ranks, fused_params):
    """Returns TorchRec's own grouping of each rank's row shards into kernels."""
    if hasattr(collection, "embedding_bags"):
        infos = ShardedEmbeddingBagCollection.create_grouped_sharding_infos(
            collection, plan, "embedding_bags.", fused_params
        )
    else:
        infos = ShardedEmbeddingCollection.create_grouped_sharding_infos(
            collection, plan, fused_params
        )
    env = SimpleNamespace(process_group=None, world_size=ranks, rank=0, output_dtensor=False)
    return RwPooledEmbeddingSharding(infos["row_wise"], env)._grouped_embedding_configs_per_rank


@pytest.mark.parametrize("optimizer", ["EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM", "ADAM"])
def test_the_caches_are_what_fbgemm_allocates_and_the_shards_are_its_buckets(optimizer):
    half = replace(virtual("small", 64), data_type=DataType.FP16)
    bags = [virtual("a"), virtual("b"), virtual("wider", 24), half, virtual("few", 8, 4, 4096)]
    model = Model(ebc=bags, ec=[virtual("s", 32, 16, pooled=False)])
    constraints = {name: stored(max_l1_cache_size=64) for name in ("a", "b", "wider", "small")}
    constraints["few"] = only(cache_params=CacheParams(load_factor=0.9))  # No such kernel gets it.
    constraints["s"], params = stored(SSD), {"optimizer": EmbOptimType[optimizer]}
    plan, result = planned(model, constraints, 3, sharders(**params))
    runs, names = runs_of(result), []
    for path in ("ebc", "ec"):
        by_rank = kernels_by_rank(getattr(model, path), plan.plan[path], 3, params)
        for rank, kernels in enumerate(by_rank):
            for config in kernels:
                hbm, ddr, buckets = kernel_of(config, rank, 3)
                shards = [runs[name][rank] for name in config.table_names()]
                counted = sum(run.hbm_bytes - run.buffer_bytes for run in shards)
                if rank == 0 or "few" not in config.table_names():
                    assert counted == pytest.approx(hbm, abs=512)
                assert counted >= hbm - 512 and sum(run.ddr_bytes for run in shards) >= ddr
                spans = zip(buckets.bucket_offsets, buckets.bucket_sizes, strict=True)
                assert [(end - start) * size for (start, end), size in spans] == [
                    run.rows for run in shards
                ]
        names += [config.table_names() for config in by_rank[0]]
    assert names == [["a", "b"], ["wider"], ["small"], ["few"], ["s"]]


def test_live_rows_fill_their_store_and_the_other_tables_go_around_them():
    model = Model(ebc=[virtual("v", 128), virtual("w", 128), bag("plain", 10**6, 128)])
    constraints = {"v": stored(l2_cache_size=1), "w": stored(SSD, l2_cache_size=3)}

    def shards(live):
        traffic = dict.fromkeys("vw", TableTraffic(live_rows=live))
        result = planned(model, constraints, traffic=traffic)[1]
        assert result.gap < 0.01
        return {name: runs[0] for name, runs in runs_of(result).items()}

    fewer, more = shards(10**8), shards(2 * 10**8)
    row = 128 * 4 + 16 + 48  # Its weights, row-wise Adagrad's padded state, and the store's own.
    assert more["v"].ddr_bytes - fewer["v"].ddr_bytes == pytest.approx(10**8 / 4 * row)
    assert more["w"].ddr_bytes == fewer["w"].ddr_bytes > (3 + 2) * GIB
    assert more["w"].ssd_bytes == (2 * 10**8 / 4 * row if compat.HAS_SSD else 0)
    assert more["v"].hbm_bytes == fewer["v"].hbm_bytes < 1.2 * GIB
    with pytest.raises(PlannerError, match=r"(?s)ebc.v cannot be placed.*of DDR"):
        shards(10**10)


def test_without_live_rows_it_says_how_many_fit():
    model = Model(ebc=[virtual("v", 128), bag("plain")])
    with pytest.warns(PlanningWarning, match=r"There is room for [\d,]+ in ebc.v"):
        plan, result = planned(model)
    entry, rows = plan.plan["ebc"]["v"], room_for_rows(result)["ebc.v"]
    assert (entry.compute_kernel, entry.key_value_params.max_l1_cache_size) == (DRAM, 1024)
    planned(model, traffic={"v": TableTraffic(live_rows=rows - 4)})
    with pytest.raises(PlannerError, match="DDR"):
        planned(model, traffic={"v": TableTraffic(live_rows=rows + 4)})


def test_stocks_plan_is_ours_and_without_a_limit_on_its_cache_it_does_not_fit():
    model = Model(ebc=[virtual("v", buckets=8)])
    for limit in (64, None):
        constraints = {"v": stored(max_l1_cache_size=limit)}
        theirs = EmbeddingShardingPlanner(cluster(3), constraints=constraints).plan(
            model, sharders()
        )
        made = planner(cluster(3, 16 * GIB), constraints)
        ours = made.plan(model, sharders())
        assert ours.plan["ebc"]["v"].sharding_spec == theirs.plan["ebc"]["v"].sharding_spec
        assert made.evaluate(ours, model, sharders()).valid
        assert made.evaluate(theirs, model, sharders()).valid == bool(limit)


@pytest.mark.parametrize(
    ("config", "constraint", "words"),
    [
        ({"buckets": 96}, None, "96 buckets, which do not divide .* one of 64, 128, 256"),
        ({"buckets": 2}, None, "too few for 4 ranks.* one of 4, 8, 16"),
        ({"buckets": 6, "rows": 7919 * 7907}, None, "Give it 8, and 62,615,536 rows"),
        ({}, only("table_wise", kernels=[DRAM]), "a virtual table is row_wise"),
        ({}, only("row_wise", kernels=["fused"]), "with dram_virtual_table or ssd_virtual_table"),
    ],
)
def test_what_the_runtime_does_not_take_is_refused_with_a_way_out(config, constraint, words):
    with pytest.raises(PlannerError, match=words):
        planned(Model(ebc=[virtual("v", **config)]), constraint and {"v": constraint})


def test_what_would_fail_in_the_kernel_is_named():
    bare = replace(virtual("v"), virtual_table_eviction_policy=None)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        planned(Model(ebc=[bare]), given=sharders(optimizer=EmbOptimType.EXACT_SGD))
    words = " ".join(str(one.message) for one in said)
    assert "do not have the optimizer EXACT_SGD" in words
    assert "is given virtual_table_eviction_policy" in words
    with pytest.raises(PlannerError, match="needs use_virtual_table=True"):
        planned(Model(ebc=[bag("v")]), {"v": stored()})
    with pytest.raises(PlannerError, match="10 live rows, and is not a virtual table"):
        planned(Model(ebc=[bag("v")]), traffic={"v": TableTraffic(live_rows=10)})


def test_a_saved_plan_restarts_the_job(tmp_path):
    model, traffic = Model(ebc=[virtual("v"), bag("p")]), {"v": TableTraffic(live_rows=10**6)}
    loader = ILPPlanLoader(tmp_path / "plan.json", save=True)
    first, again = (planned(model, None, 3, traffic=traffic, plan_loader=loader) for _ in "12")
    assert str(first[0]) == str(again[0])
    loaded = load_plan(tmp_path / "plan.json")
    assert loaded.problem.tables[0].demand.traffic.live_rows == 10**6
    assert loaded.problem == first[1].problem


def test_the_commands_carry_a_table_lists_virtual_tables(tmp_path):
    tables, plan = tmp_path / "tables.csv", tmp_path / "plan.json"
    tables.write_text("name,rows,dim,live_rows,buckets\nv,2^40,128,400M,64\nplain,1M,64,,\n")
    run("plan", tables, "--ranks", 3, "--device", "h100", "--output", plan)
    used = load_plan(plan).rank_loads[0].ddr_bytes
    assert used > 400e6 * 22 / 64 * 576
    assert data_of("size", tables, "--device", "h100")["recommended"][0]["ranks"] == 2
    growth = data_of("verify", plan, "--tables", tables)["growth"]["by_table"]["ebc.v"]
    assert growth == pytest.approx((128 * GIB - used) / (400e6 * 22 / 64 * 576), rel=1e-3)
    tables.write_text(tables.read_text().replace("400M", ""))
    run("plan", tables, "--previous", plan, "--output", tmp_path / "again.json")
    assert load_plan(tmp_path / "again.json").rank_loads[0].ddr_bytes == used


def test_a_log_gives_the_l1_cache_and_a_flag_the_live_rows(tmp_path):
    model = Model(ebc=[virtual("v", 128, rows=2**33), bag("p", 10**6, 64)])
    constraints = {"v": stored(max_l1_cache_size=300)}
    (log := tmp_path / "job.log").write_text(stock_log(model, cluster(4, 16 * GIB), constraints)[0])
    now = data_of("verify", log)
    assert not now["faults"] and "--live-rows" in str(now["assumed"])
    run("plan", log, "--live-rows", "v=100M", "--output", tmp_path / "plan.json")
    (table,) = (t for t in load_plan(tmp_path / "plan.json").problem.tables if t.name == "v")
    assert table.settings["key_value_params"]["max_l1_cache_size"] == 300
    assert table.weight_bytes == 10**8 * 128 * 4


def test_shard_model_measures_a_virtual_tables_batches_and_keeps_its_live_rows():
    """Only up to the plan, which is for GPUs."""
    configs = [virtual("v"), bag("p")]

    def job(rank):
        model, batches = Model(ebc=configs), [features_for(configs, rank)]
        with pytest.raises(InvalidInputError, match="whose kernels need CUDA"):
            shard_model(model, batches, seconds=0)
        given = {"traffic": {"v": TableTraffic(live_rows=10**7)}, "topology": cluster(2, 16 * GIB)}
        inputs = find_inputs(join_job(None), model, batches, sharders(), given)
        if rank == 0:
            made = ILPShardingPlanner(**inputs.arguments)
            made.plan(model, sharders())
            table, option, _ = next(made.result.choices())
            return option.kernel, table.demand.traffic.live_rows, table.demand.ids > 4

    assert on_ranks(2, job)[0] == (DRAM, 10**7, True)


@pytest.mark.skipif(not hasattr(types, "KVZCHTBEConfig"), reason="TorchRec has none yet")
def test_tables_that_evict_keep_a_kernel_of_their_own_and_their_settings_in_a_file(tmp_path):
    policy, evicting = embedding_configs.TimestampBasedEvictionPolicy(), types.KVZCHTBEConfig(3)
    model = Model(ebc=[virtual("a"), replace(virtual("b"), virtual_table_eviction_policy=policy)])
    constraints = dict.fromkeys("ab", stored(l2_cache_size=1, kvzch_tbe_config=evicting))
    save_plan(planned(model, constraints)[1], tmp_path / "plan.json")
    plan = load_sharding_plan(tmp_path / "plan.json").plan["ebc"]
    assert plan["b"].key_value_params.kvzch_tbe_config.kvzch_eviction_trigger_mode == 3
    assert [one.table_names() for one in kernels_by_rank(model.ebc, plan, 4, {})[0]] == [
        ["a"],
        ["b"],
    ]


def test_under_the_stock_planner_the_l1_cache_is_limited_too(tmp_path):
    model, topology = Model(ebc=[virtual("v")]), cluster(2, 16 * GIB)

    def stock(constraint, **parts):
        made = EmbeddingShardingPlanner(topology, constraints={"v": constraint}, **parts)
        return made.plan(model, sharders())

    plan = stock(stored(), proposer=GreedyProposer(), partitioner=ILPPartitioner())
    assert plan.plan["ebc"]["v"].key_value_params.max_l1_cache_size == 1024
    huge = stock(stored(max_l1_cache_size=8, l2_cache_size=900))
    assert "900.0 GiB of DDR" in planner(topology).evaluate(huge, model, sharders()).faults[0]
    save_plan(planned(model, ranks=2)[1], tmp_path / "plan.json")
    loader = ILPPlanLoader(tmp_path / "plan.json", topology)
    assert str(stock(stored(max_l1_cache_size=1024), plan_loader=loader)) == str(plan)
    with pytest.raises(InvalidInputError, match="only if its constraints have them"):
        stock(stored(), plan_loader=loader)
