"""Puts what FBGEMM allocates for a shard in place of TorchRec's estimate of that."""

import math

from fbgemm_gpu.split_table_batched_embeddings_ops_training import DEFAULT_ASSOC
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import get_tensor_size_bytes

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import CacheSettings
from ilp_planner.adapter.read.model import Model, ModelTable

CACHED = "fused_uvm_caching"
_OFFLOADED = ("fused_uvm", CACHED)


def line_bytes(cache: CacheSettings, columns: int) -> int:
    """Returns the size of one row in the cache: its weights, its id, its age and its lock."""
    return columns * cache.element_bytes + 8 + 8 * (not cache.is_lfu) + 4 * cache.is_prefetched


def cache_bytes(cache: CacheSettings, rows: int, columns: int, factor: float) -> int:
    """Returns the HBM of a cache for so many rows, of which it holds a whole number of sets.

    Every row, cached or not, has the number of its table, and under LFU its count of uses.
    """
    sets = cache.sets or math.ceil(rows * factor / DEFAULT_ASSOC)
    every_row = rows * 4 + (rows + 1) * 8 * cache.is_lfu
    return sets * DEFAULT_ASSOC * line_bytes(cache, columns) + every_row if rows else 0


def allocated_bytes(
    table: ModelTable, kernel: str, size: tuple[int, int], factor: float | None
) -> tuple[int, int]:
    """Returns the HBM and the DDR of a fused shard's weights, optimizer state and cache.

    State that is kept by row is always in HBM, and state that is kept by element is never cached.
    """
    (rows, columns), state = size, table.optimizer
    element_bytes = table.facts.element_bytes
    is_offloaded = kernel in _OFFLOADED
    in_ddr = element_bytes * (is_offloaded and not state.enforce_hbm)
    if is_offloaded or state.always_offloaded:
        in_ddr += state.bytes_per_element - state.first_bytes_per_element * state.enforce_hbm
    in_hbm = element_bytes + state.bytes_per_element - in_ddr
    cache = cache_bytes(table.cache, rows, columns, factor) if factor else 0
    return rows * (columns * in_hbm + state.bytes_per_row) + cache, rows * columns * in_ddr


def keeps_torchrecs_count(model: Model, table: ModelTable) -> bool:
    """Whether the table's offloaded shards are priced with `_state_that_torchrec_expects`."""
    if model.exact_state or table.optimizer.enforce_hbm or not table.optimizer.budgeted:
        return False
    return any(offer.compute_kernel in _OFFLOADED for offer in table.offers)


def _state_that_torchrec_expects(
    table: ModelTable, size: tuple[int, int], factor: float | None
) -> tuple[int, int]:
    """Returns the HBM and the DDR that an offloaded shard keeps free beyond what it allocates.

    TorchRec counts an optimizer that is declared on the weights wherever those are, the cache
    included. That much is kept, so that a plan fits by its partitioner and its statistics too.
    """
    (rows, columns), state = size, table.optimizer
    expected = rows * columns * table.facts.weight.element_size() * state.budgeted
    in_hbm, in_ddr = rows * state.bytes_per_row, rows * columns * state.bytes_per_element
    cached = math.ceil(expected * (factor or 0))
    return max(0, cached - in_hbm), max(0, math.ceil(expected) - in_ddr)


def held_bytes(
    table: ModelTable, kernel: str, size: tuple[int, int], factor: float | None, model: Model
) -> tuple[int, int]:
    """Returns the HBM and the DDR that are planned for a fused shard, without a step's buffers."""
    hbm, ddr = allocated_bytes(table, kernel, size, factor)
    if model.topology.compute_device == "cpu":
        return 0, hbm + ddr
    if kernel in _OFFLOADED and keeps_torchrecs_count(model, table):
        spare_hbm, spare_ddr = _state_that_torchrec_expects(table, size, factor)
        return hbm + spare_hbm, ddr + spare_ddr
    return hbm, ddr


def corrected_storage(
    priced: tuple[int, int, int],
    table: ModelTable,
    offer: ShardingOption,
    size: tuple[int, int],
    factor: float | None,
    model: Model,
) -> tuple[int, int, int]:
    """Returns a fused shard's HBM, DDR and SSD. A step's buffers stay as they were priced."""
    (hbm, ddr, ssd), kernel, weight = priced, offer.compute_kernel, table.facts.weight
    table_bytes = get_tensor_size_bytes(weight)
    counted = compat.counted_bytes(table_bytes, weight, size, None)
    real_hbm, real_ddr = held_bytes(table, kernel, size, factor, model)
    if kernel == "key_value":
        return hbm, ddr, max(0, ssd - counted) + real_hbm + real_ddr if ssd else 0
    if model.topology.compute_device == "cpu":
        return hbm, max(0, ddr - counted) + real_ddr, ssd
    if kernel not in _OFFLOADED:
        return max(0, hbm - counted) + real_hbm, ddr + real_ddr, ssd
    counted_hbm = 0
    if kernel == CACHED:
        sharders_own = (getattr(table.facts.sharder, "fused_params", None) or {}).get(
            "cache_load_factor"
        )
        share = offer.cache_load_factor or sharders_own or UVM_CACHING_RATIO
        counted_hbm = compat.counted_bytes(round(table_bytes * share), weight, size, share)
    return max(0, hbm - counted_hbm) + real_hbm, max(0, ddr - counted) + real_ddr, ssd


def with_side_buffers(
    priced: tuple[int, int, int],
    table: ModelTable,
    offer: ShardingOption,
    rows: int,
    model: Model,
) -> tuple[int, int, int]:
    """Adds the buffers of a shard of so many rows. They are on its device, whatever its kernel."""
    # The offer's own lengths count, since traffic is priced by asking again with other lengths.
    own = sum(table.offers[0].input_lengths)
    ids = table.demand.ids * (sum(offer.input_lengths) / own if own else 1)
    share = model.topology.world_size * rows / table.facts.weight.shape[0]
    side = table.side
    extra, (hbm, ddr, ssd) = math.ceil(rows * side.row_bytes + ids * share * side.id_bytes), priced
    return (hbm, ddr + extra, ssd) if model.device == "cpu" else (hbm + extra, ddr, ssd)
