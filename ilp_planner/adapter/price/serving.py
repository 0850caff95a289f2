"""The cost model of quantized tables, which one process looks up for one batch.

That process copies each shard's ids to its device, and gathers the outputs on the first device.
TorchRec's estimators price a batch from every rank and an all-to-all, and pad no row.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

from fbgemm_gpu.split_table_batched_embeddings_ops_inference import (
    align_to_cacheline,
    rounded_row_size_in_bytes,
)
from fbgemm_gpu.split_table_batched_embeddings_ops_training import DEFAULT_ASSOC
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO, kernel_bw_lookup
from torchrec.modules.embedding_configs import data_type_to_sparse_type

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.read.model import Memory, Model, ModelTable
from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.problem import shard_ids
from ilp_planner.problem.data import Option, Run

SERVED_FROM_CACHE = "quant_uvm_caching"
_CUDA_ALIGNMENT = 16
_BAG_BYTES = 8
"""A bag's length and its offset, in int32."""
_CACHE_BYTES_PER_ID = 32
"""A cache finds the distinct ids of a batch, and the place of each."""


def with_serving(estimators: CostModel, model: Model) -> CostModel:
    """A user's own estimators keep their times, and their memory where that is more."""
    is_ours = not model.offers_are_priced or compat.has_default_estimators(model.enumerator)

    def priced(table: ModelTable, option: Option) -> Option:
        block = shard_ids.row_shard_count(option, table.ranks, table.ranks)
        shares = shard_ids.run_shares(table.demand, option, block, of_distinct=False)
        runs = []
        for run, share in zip(option.runs, shares, strict=True):
            own = _shard(model, table, option, run, share)
            hbm, ddr = (
                (own.hbm_bytes, own.ddr_bytes)
                if model.memory == Memory.REPLACED
                else (max(own.hbm_bytes, run.hbm_bytes), max(own.ddr_bytes, run.ddr_bytes))
            )
            timed = own if is_ours else run
            runs.append(replace(timed, hbm_bytes=hbm, ddr_bytes=ddr, buffer_bytes=own.buffer_bytes))
        factor = _cache_factor(table.facts) if option.kernel == SERVED_FROM_CACHE else None
        return replace(option, runs=tuple(runs), cache_factor=factor, states_cache_factor=False)

    def adjust(table: ModelTable, options: list[Option]) -> list[Option]:
        return [priced(table, one) for one in options] if table.facts.is_quantized else options

    def key(table: ModelTable) -> Hashable:
        facts = table.facts
        return facts.is_quantized and (table.demand, table.exchange, facts.config.embedding_dim)

    return estimators if model.memory == Memory.KEPT else Adjusted(estimators, adjust, key)


def _cache_factor(table: TableFacts) -> float:
    """Only the sharder's settings reach a quantized kernel, and a constraint's do not."""
    return float(table.fused_params.get("cache_load_factor") or UVM_CACHING_RATIO)


def _row_bytes(table: TableFacts, dim: int, alignment: int) -> int:
    kind = data_type_to_sparse_type(table.config.data_type)
    return rounded_row_size_in_bytes(dim, kind, alignment)


def _cache_bytes(table: TableFacts, rows: int, dim: int) -> int:
    """A cached row has an id and an age. Every row has its table's number, and any LFU count."""
    given = table.fused_params
    sets = given.get("cache_sets") or math.ceil(rows * _cache_factor(table) / DEFAULT_ASSOC)
    is_lfu = getattr(given.get("cache_algorithm"), "name", "") == "LFU"
    line = _row_bytes(table, dim, _CUDA_ALIGNMENT) + 8 + 8 * (not is_lfu)
    return sets * DEFAULT_ASSOC * line + rows * 4 + (rows + 1) * 8 * is_lfu


def _shard(model: Model, table: ModelTable, option: Option, run: Run, share: float) -> Run:
    """Prices a shard that gets this share of the batch's ids."""
    facts, demand, topology = table.facts, table.demand, model.topology
    device, is_cached = topology.compute_device, option.kernel == SERVED_FROM_CACHE
    # A row that holds its scale, or bytes of fp16, has more columns than its dim.
    dim = run.columns * facts.config.embedding_dim // facts.weight.shape[1]
    alignment = facts.fused_params.get("row_alignment", _CUDA_ALIGNMENT if device == "cuda" else 1)
    row_bytes = _row_bytes(facts, dim, alignment)
    weights, ids = align_to_cacheline(run.rows * row_bytes), demand.ids * share
    id_bytes = ids * table.exchange.id_bytes + table.exchange.bags * _BAG_BYTES
    output_bytes = (demand.bags or ids) * dim * demand.output_bytes

    def bandwidth(kernel: str) -> float:
        rates = topology.hbm_mem_bw, topology.ddr_mem_bw, topology.hbm_to_ddr_mem_bw
        return kernel_bw_lookup(device, kernel, *rates, _cache_factor(facts))

    lookup_ms = ids * row_bytes / bandwidth(option.kernel)
    lookup_ms += (id_bytes + output_bytes) / bandwidth("quant")
    elsewhere = (table.ranks - 1) / table.ranks  # The first device's own share crosses no link.
    gather_ms = (id_bytes + output_bytes) * elsewhere / topology.intra_host_bw
    if option.layout == "every_rank":  # That device also sorts the ids by shard.
        gather_ms += 2 * id_bytes / bandwidth("quant")
    # The first device gets every row shard's partial sums before it adds them up.
    outputs = table.ranks if demand.bags and option.layout == "every_rank" else 1
    buffers = id_bytes + (1 + outputs) * output_bytes + ids * _CACHE_BYTES_PER_ID * is_cached
    buffers = math.ceil(buffers * shard_ids.peak_ratio(demand))
    is_offloaded = "uvm" in option.kernel and not facts.fused_params.get("enforce_hbm")
    is_offloaded |= device == "mtia"  # TorchRec keeps its quantized tables in DDR.
    hbm, ddr = (buffers, weights) if is_offloaded else (buffers + weights, 0)
    hbm += _cache_bytes(facts, run.rows, dim) if is_cached else 0
    hbm, ddr = (0, hbm + ddr) if device == "cpu" else (hbm, ddr)
    sized = Run(run.count, run.rows, run.columns, hbm, ddr, buffer_bytes=buffers)
    return replace(sized, fwd_compute_ms=lookup_ms, fwd_comms_ms=gather_ms)
