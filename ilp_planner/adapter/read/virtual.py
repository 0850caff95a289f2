"""Reads what FBGEMM's key-value kernel allocates for a virtual table.

The kernel has an L1 cache in HBM, and a store of the live rows in host memory or on an SSD. A row
holds its optimizer state in both. Tables with equal settings share one kernel, and so its caches.
"""

from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from fbgemm_gpu.split_table_batched_embeddings_ops_training import DEFAULT_ASSOC
from torchrec.distributed.planner.types import ParameterConstraints, ShardingOption
from torchrec.distributed.types import KeyValueParams

from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.output_order import kernel_key
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.layouts import rows_in_buckets
from ilp_planner.wording import GIB, format_list, plural

DEFAULT_L1_MIB = 1024
"""Without a limit, TorchRec would size the L1 cache for a fifth of the id space."""
_L1_SHARE = 0.2
_ROCKSDB_WRITE_BUFFER_BYTES = 2 * GIB
_STORE_BYTES_PER_ROW = 16 + 32
"""A row's header, and its entry of 16 bytes in a hash map that may be half empty."""


@dataclass(frozen=True)
class VirtualStore:
    """A virtual table's kernel on one rank, which `sharers` tables have in common.

    Attributes:
        row_bytes: The weights and the optimizer state of one row.
        kernel_rows: The most rows of id space that those tables have on a rank.
        l1_mib, sets: Its `max_l1_cache_size` and its `cache_sets`, if they are given.
        write_buffer_bytes: What RocksDB holds in host memory.
    """

    weight_bytes: int
    row_bytes: int
    kernel_rows: int
    sharers: int
    sets: int
    write_buffer_bytes: int
    l1_mib: int | None = None
    l2_bytes: int = 0

    def with_caches(self, given: Mapping[str, Any]) -> "VirtualStore":
        """Returns the store with the sizes that these arguments of its kernel give."""
        l2_bytes = int(given.get("l2_cache_size", 0) * GIB)
        return replace(self, l1_mib=given.get("max_l1_cache_size"), l2_bytes=l2_bytes)

    @property
    def live_row_bytes(self) -> int:
        return self.row_bytes + _STORE_BYTES_PER_ROW

    @property
    def l1_rows(self) -> int:
        """The limit counts only the weights of the rows."""
        sets = self.sets or max(1, int(_L1_SHARE * self.kernel_rows / DEFAULT_ASSOC))
        if self.l1_mib is not None:
            sets = min(sets, self.l1_mib * 2**20 // (DEFAULT_ASSOC * self.weight_bytes))
        return sets * DEFAULT_ASSOC


def with_virtual_kernel(given: ParameterConstraints) -> ParameterConstraints:
    """TorchRec offers a virtual kernel only to a table whose constraint names one."""
    return replace(
        given,
        sharding_types=given.sharding_types or ["row_wise"],
        compute_kernels=given.compute_kernels or ["dram_virtual_table"],
    )


def limited_l1(table: TableFacts, params: Any) -> Any:
    """Returns the `KeyValueParams` that the plan gives a virtual table."""
    given = _arguments(table, params)
    if "max_l1_cache_size" in given or given.get("cache_sets"):
        return params
    return replace(params or KeyValueParams(), max_l1_cache_size=DEFAULT_L1_MIB)


def _arguments(table: TableFacts, params: Any) -> dict[str, Any]:
    own = {name: one for name, one in vars(params).items() if one is not None} if params else {}
    return kernel_arguments(table) | own


def missing_settings(table: TableFacts, params: Any) -> list[str]:
    """Names what TorchRec asks of a virtual table when it builds the kernel, and this one lacks."""
    config, given = table.config, _arguments(table, params)
    needs = {
        "total_num_buckets": config.total_num_buckets,
        "virtual_table_eviction_policy": table.eviction,
    }
    if table.eviction not in ("", "NoEvictionPolicy"):
        needs |= {f"{name} in its KeyValueParams": name in given for name in _FOR_EVICTION}
    return [name for name, value in needs.items() if not value]


_FOR_EVICTION = "l2_cache_size", "kvzch_tbe_config"


def check_buckets(table: TableFacts, ranks: int) -> None:
    """Buckets are equal parts of the id space, and each rank holds one or more whole ones."""
    rows, buckets = table.weight.shape[0], table.buckets
    if not buckets or (rows % buckets == 0 and buckets >= ranks):
        return
    fault = (
        f"do not divide its {rows:,} rows" if rows % buckets else f"are too few for {ranks} ranks"
    )
    near = range(max(ranks, buckets // 2), min(rows, 16 * max(ranks, buckets)) + 1)
    counts = [count for count in near[: 2**20] if rows % count == 0]
    even = [count for count in counts if count % ranks == 0]
    best = sorted(sorted(even or counts, key=lambda count: abs(count - buckets))[:3])
    count = -(-buckets // ranks) * ranks
    way_out = (
        f"Give it one of {format_list(best)}"
        if best
        else f"Give it {count:,}, and {-(-rows // count) * count:,} rows"
    )
    raise InvalidInputError(
        f"Virtual table {table.full_name} has {plural(buckets, 'bucket')}, which {fault}. Each "
        f"rank holds whole buckets of one size. {way_out} as total_num_buckets, or buckets in a "
        "table list."
    )


def stores_of(
    tables: Sequence[TableFacts], offers: Mapping[TableKey, Sequence[ShardingOption]], ranks: int
) -> dict[TableKey, VirtualStore]:
    """A table with a choice of kernels is counted as if it shared none."""
    kernels: dict[Hashable, list[TableFacts]] = defaultdict(list)
    for table in (table for table in tables if table.is_virtual):
        first, *others = offers[table.key]
        key = kernel_key(table, first.compute_kernel, table.weight.shape[1], first)
        has_choice = any(one.compute_kernel != first.compute_kernel for one in others)
        kernels[table.collection, key, table.eviction, has_choice and table.name].append(table)
    return {
        table.key: _store(table, offers[table.key][0].key_value_params, sharers, ranks)
        for sharers in kernels.values()
        for table in sharers
    }


def _store(table: TableFacts, params: Any, sharers: list[TableFacts], ranks: int) -> VirtualStore:
    given, state = _arguments(table, params), optimizer_state(table)
    dim, each = table.weight.shape[1], table.element_bytes
    state_bytes = dim * state.bytes_per_element + state.bytes_per_row
    padded = -(-state_bytes // (4 * each)) * 4 * each
    first_shards = (rows_in_buckets(t.weight.shape[0], t.buckets, ranks)[0][1] for t in sharers)
    return VirtualStore(
        weight_bytes=dim * each,
        row_bytes=dim * each + padded,
        kernel_rows=sum(first_shards),
        sharers=len(sharers),
        sets=int(given.get("cache_sets") or 0),
        write_buffer_bytes=given.get("ssd_rocksdb_write_buffer_size", _ROCKSDB_WRITE_BUFFER_BYTES)
        + max(0, given.get("ssd_block_cache_size_per_tbe", 0)),
    ).with_caches(given)
