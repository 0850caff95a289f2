"""A quantized model is planned for one process, and its plan serves the unsharded one's outputs."""

import inspect
from collections import Counter

import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_common import EmbeddingLocation
from torch import nn
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import global_settings
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.inference.modules import quantize_inference_model, shard_quant_model
from torchrec.quant.embedding_modules import (
    quant_prep_enable_quant_state_dict_split_scale_bias_for_types,
)

from ilp_planner import PlanningWarning, load_plan
from tests.cli.test_commands import data_of, run
from tests.support.gloo import CPU, features_for
from tests.support.models import GIB, META, bag, cluster, only, planner, sequence

BAGS = [bag("a", 301, 32), bag("b", 200, 64), bag("c", 77, 16), bag("d", 500, 48)]
SEQUENCES = [sequence("s", 150, 32), sequence("t", 90, 32)]
INT8, INT4, FP16 = torch.qint8, torch.quint4x2, torch.float16
LOCATIONS = {
    "quant": EmbeddingLocation.DEVICE,
    "quant_uvm": EmbeddingLocation.MANAGED,
    "quant_uvm_caching": EmbeddingLocation.MANAGED_CACHING,
}


class Served(nn.Module):
    def __init__(self, bags=BAGS, sequences=SEQUENCES, device=CPU):
        super().__init__()
        self.ebc = EmbeddingBagCollection(bags, device=device)
        self.ec = EmbeddingCollection(sequences, device=device) if sequences else None

    def forward(self, features):
        found = {key: one.values() for key, one in self.ec(features).items()}
        return self.ebc(features).to_dict() | found


takes_a_plan = pytest.mark.skipif(
    "sharding_plan" not in inspect.signature(shard_quant_model).parameters,
    reason="this TorchRec's shard_quant_model takes no plan",
)


def quantized(model, dtype=INT8, split=True):
    if split:
        kinds = [EmbeddingBagCollection, EmbeddingCollection]
        quant_prep_enable_quant_state_dict_split_scale_bias_for_types(model, kinds)
    return quantize_inference_model(model, quantization_dtype=dtype)


def kernels_by_rank(sharded):
    for collection in sharded.children():
        for lookup in collection._lookups:
            for one in lookup._embedding_lookups_per_rank:
                for kernel in one._emb_modules:
                    place = kernel.config.embedding_tables[0].local_metadata.placement
                    yield place.rank(), kernel.emb_module


def weights_by_rank(result):
    held = Counter()
    for _, option, ranks in result.choices():
        for shard, rank in zip(option.shards(), ranks, strict=True):
            held[rank] += shard.hbm_bytes + shard.ddr_bytes - shard.buffer_bytes
    return held


@pytest.mark.parametrize(
    ("dtype", "ranks", "kinds"),
    [
        (INT8, 1, {}),
        (INT8, 3, {"a": "row_wise", "b": "column_wise", "s": "row_wise"}),
        (INT4, 2, {"a": "column_wise", "d": "row_wise", "t": "row_wise"}),
        (INT4, 4, {}),
        (FP16, 2, {}),
    ],
)
@takes_a_plan
def test_a_plan_gives_the_unsharded_outputs_in_the_planned_bytes(dtype, ranks, kinds, monkeypatch):
    monkeypatch.setattr(global_settings, "PROPOGATE_DEVICE", True)  # Or else it shards onto CUDA.
    model, sharders = quantized(Served(), dtype, split=dtype != FP16), get_default_sharders()
    constraints = {name: only(kind, min_partition=16) for name, kind in kinds.items()}
    made = planner(cluster(ranks, device="cpu"), constraints)
    plan = made.plan(model, sharders)
    weights = {key: one for key, one in model.state_dict().items() if ".embedding" in key}
    expected = model(features := features_for(BAGS + SEQUENCES, 0))
    sharded, _ = shard_quant_model(model, ranks, "cpu", "cpu", sharders, sharding_plan=plan)
    sharded.load_state_dict(weights, strict=False)
    torch.testing.assert_close(dict(sharded(features)), expected)
    allocated = Counter()
    for rank, kernel in kernels_by_rank(sharded):
        allocated[rank] += kernel.weights_host.numel()
    assert +weights_by_rank(made.result) == allocated


@takes_a_plan
def test_cuda_pads_rows_and_each_cache_is_as_wide_as_its_own_tables(monkeypatch):
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 0)
    device = type("Properties", (), {"total_memory": 80 * GIB})
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: device)
    bags = [bag("a", 64_000, 32), bag("b", 32_000, 256), bag("c", 5000, 20), bag("d", 3000, 64)]
    kernels = {"a": "quant_uvm_caching", "b": "quant_uvm_caching", "c": "quant", "d": "quant_uvm"}
    made = planner(cluster(1), {n: only("table_wise", kernels=[k]) for n, k in kernels.items()})
    model = quantized(Served(bags, None, META))
    plan = made.plan(model, get_default_sharders())
    sharded, _ = shard_quant_model(model, 1, sharding_plan=plan)
    hbm = ddr = 0
    for _, built in kernels_by_rank(sharded):  # On the meta device, TorchRec offloads nothing.
        specs = [(*one[:4], LOCATIONS[kernels[one[0]]]) for one in built.embedding_specs]
        kernel = type(built)(specs, device=META, row_alignment=built.row_alignment)
        hbm += kernel.dev_size + sum(one.nbytes for one in kernel.buffers())
        ddr += kernel.uvm_size
    (load,) = made.result.rank_loads
    assert load.ddr_bytes == ddr == 64_000 * 48 + 32_000 * 272 + 3000 * 80
    assert weights_by_rank(made.result)[0] - ddr == pytest.approx(hbm, rel=1e-3)


def test_the_latency_is_the_slowest_lookups_and_all_that_is_gathered():
    tables = [bag(name, 10**6, 128) for name in "abcd"]
    constraints = {name: only("table_wise", pooling_factors=[10.0]) for name in "abcd"}
    made = planner(topology := cluster(4), constraints, batch_size=100, storage_reservation=None)
    made.plan(quantized(Served(tables, None, META)), None)
    moved = 1000 * 8 + 100 * 8 + 100 * 128 * 4  # One table's ids, its bags and its output.
    lookup_ms = (1000 * 144 + moved) / topology.hbm_mem_bw
    assert made.result.objective_ms == pytest.approx(lookup_ms + 3 * moved / topology.intra_host_bw)
    # Inference reserves one copy of the ids, where training reserves 20.
    assert made.result.problem.conditions.reserved_for_ids == 4 * 1000 * 8


@pytest.mark.parametrize(
    ("dtype", "split", "words"),
    [(INT8, False, "scale and bias are apart"), (FP16, False, "FP16 table only whole")],
)
def test_r10_only_tables_with_their_scales_apart_are_split(dtype, split, words):
    model = quantized(Served(BAGS[:1], None), dtype, split)
    with pytest.raises(PlannerError, match=words):
        planner(cluster(2, device="cpu"), {"a": only("row_wise")}).plan(model, None)


def test_float_rows_with_scales_apart_get_a_warning():
    with pytest.warns(PlanningWarning, match="no scale and bias to keep apart"):
        planner(cluster(2, device="cpu")).plan(quantized(Served(), FP16), None)


def test_a_table_list_is_served_offloaded_where_hbm_is_short_and_sized_in_copies(tmp_path):
    tables, plan = tmp_path / "tables.csv", tmp_path / "plan.json"
    tables.write_text("name,rows,dim,pooling\nuser,200M,128,1\nitem,40M,128,30\n")

    def kernels(dtype):
        flags = "--inference", "--dtype", dtype, "--ranks", 1, "--device", "l4"
        run("plan", tables, *flags, "--output", plan)
        return [option.kernel for _, option, _ in load_plan(plan).choices()]

    assert kernels("int4") == ["quant", "quant"]
    assert kernels("int8") == ["quant_uvm_caching", "quant"]
    assert data_of("verify", plan, "--tables", tables)["cost"] == load_plan(plan).objective_ms
    assert not data_of("explain", plan)["untried"]
    flags = "--inference", "--dtype", "int8", "--device", "l4", "--dense-ms", 5
    found = data_of("size", tables, *flags, "--samples-per-second", "1M", "--price", 0.5)
    assert [size["least"] for size in found["sizes"]] == [2, 1]
    best = found["recommended"][0]  # A copy serves a little under 512 / 5 ms = 102,400 a second.
    assert (best["ranks"], best["copies"], best["price_per_hour"]) == (1, 10, 5.0)
    run("plan", tables, *flags[:-2], "--ranks", 8, "--output", tmp_path / "wide.json")
    assert {o.kernel for _, o, _ in load_plan(tmp_path / "wide.json").choices()} == {"quant"}
    assert (
        "are for training"
        in run("plan", tables, *flags[:-2], "--ranks", 2, "--group-size", 1).stderr
    )
    assert "must be on one host" in run("plan", tables, *flags[:-2], "--ranks", 16).stderr
    assert "Add --inference" in run("plan", tables, *flags[1:-2], "--ranks", 1).stderr


def test_a_float_table_in_a_list_keeps_no_other_from_being_split(tmp_path):
    (tables := tmp_path / "t.csv").write_text("name,rows,dim,dtype\nu,300M,128,int8\nf,9,16,fp16\n")
    flags = "--inference", "--ranks", 4, "--device", "l4", "--output", tmp_path / "plan.json"
    assert "sharders=get_default_sharders()" in run("plan", tables, *flags).stderr
    found = [(t.full_name, o.sharding_type) for t, o, _ in load_plan(flags[-1]).choices()]
    assert found == [("ebc.u", "row_wise"), ("ebc_float.f", "table_wise")]
