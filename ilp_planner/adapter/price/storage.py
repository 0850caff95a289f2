"""Puts what FBGEMM allocates for a shard in place of TorchRec's estimate of that."""

import math

from fbgemm_gpu.split_table_batched_embeddings_ops_training import DEFAULT_ASSOC
from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import get_tensor_size_bytes

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import CacheSettings
from ilp_planner.adapter.read.model import Memory, Model, ModelTable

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


def replica_bytes(table: ModelTable, size: tuple[int, int]) -> int:
    """Returns the most that a shard of the dense kernel takes, in the backward pass or after it.

    The weights, DDP's bucket and the dense optimizer's state stay. The backward pass adds a fresh
    gradient in fp32, and a cast of it. An optimizer with state then makes up to two temporaries.
    """
    each = table.facts.element_bytes
    if not table.demand.runs_backward("dense"):
        return math.prod(size) * each
    gradient, temporaries = 4 + (each if each != 4 else 0), 2 * each if table.dense_states else 0
    return math.prod(size) * (each * (2 + table.dense_states) + max(gradient, temporaries))


def held_bytes(
    table: ModelTable, kernel: str, size: tuple[int, int], factor: float | None, device: str
) -> tuple[int, int]:
    """Returns the HBM and the DDR of a shard in training, without a step's buffers."""
    if kernel == "dense":
        hbm, ddr = replica_bytes(table, size), 0
    else:
        hbm, ddr = allocated_bytes(table, kernel, size, factor)
    return (0, hbm + ddr) if device == "cpu" else (hbm, ddr)


def corrected_storage(
    priced: tuple[int, int, int],
    table: ModelTable,
    offer: ShardingOption,
    size: tuple[int, int],
    factor: float | None,
    model: Model,
) -> tuple[tuple[int, int, int], int]:
    """Returns a shard's HBM, DDR and SSD, and the part on its device that stands for buffers.

    That part is what the model's `memory` keeps of the estimators' own figure.
    """
    kernel, device = offer.compute_kernel, model.topology.compute_device
    held = held_bytes(table, kernel, size, factor, device)
    if kernel == "key_value":  # Its HBM is the cache that the user has sized.
        counted_ssd = _counted_by_torchrec(table, offer, size, "cuda")[0]
        return (*priced[:2], max(0, priced[2] - counted_ssd) + sum(held) if priced[2] else 0), 0
    if model.memory == Memory.REPLACED:
        return (*held, 0), 0
    counted = _counted_by_torchrec(table, offer, size, device)
    if model.memory == Memory.AS_FLOOR:
        counted = min(counted[0], held[0]), min(counted[1], held[1])
    hbm, ddr = (max(0, given - part) for given, part in zip(priced, counted, strict=False))
    return (held[0] + hbm, held[1] + ddr, priced[2]), ddr if device == "cpu" else hbm


def _counted_by_torchrec(
    table: ModelTable, offer: ShardingOption, size: tuple[int, int], device: str
) -> tuple[int, int]:
    """Returns the HBM and the DDR that TorchRec counts for a shard's weights, state and cache."""
    weight, kernel = table.facts.weight, offer.compute_kernel
    table_bytes = get_tensor_size_bytes(weight)
    whole = compat.counted_bytes(table_bytes, weight, size, None)
    if kernel != CACHED:
        return (0, whole) if device == "cpu" or kernel in _OFFLOADED else (whole, 0)
    sharders_own = getattr(table.facts.sharder, "fused_params", None) or {}
    share = offer.cache_load_factor or sharders_own.get("cache_load_factor") or UVM_CACHING_RATIO
    return compat.counted_bytes(round(table_bytes * share), weight, size, share), whole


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
