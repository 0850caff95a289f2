"""The cost model that puts what a virtual table's kernel holds in place of its id space.

All of this follows FBGEMM's `SSDTableBatchedEmbeddingBags`, and none of it has been measured.
"""

import math
from collections.abc import Hashable
from dataclasses import replace

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.problem import shard_ids
from ilp_planner.problem.data import MAX_BYTES, Option, Run, is_virtual

_L1_BYTES_PER_ROW, _LOCK_BYTES = 8 + 8, 4
"""A cached row has an id and an age, and under the prefetch pipeline a lock."""
_EVICTION_BUFFERS, _EVICTION_BYTES_PER_ROW = 2, 8 + 4
"""Each of these buffers in host memory has a place for every cached row, its id and its slot."""
_SCRATCH_PADS = 2
"""A step's missed rows are staged in host memory, with a place for each id. So are the next's."""
_FAR_TOO_MUCH = MAX_BYTES // 2
"""A plan with no limit on the L1 cache can ask for more than a problem can count."""
_SSD_SLOWDOWN = 2.0
"""A row from an SSD is assumed to cross such a link twice: into host memory, and out of it."""


def with_stores(estimators: CostModel, model: Model) -> CostModel:
    """Times are TorchRec's, in which each id's row crosses the link to the host."""

    def priced(table: ModelTable, option: Option) -> Option:
        if not is_virtual(option.kernel):
            return option
        block = shard_ids.row_shard_count(option, table.ranks, table.ranks)
        of_ids, of_rows = (
            shard_ids.run_shares(table.demand, option, block, of_distinct)
            for of_distinct in (table.demand.sends_distinct, True)
        )
        slowdown = _SSD_SLOWDOWN if option.kernel == "ssd_virtual_table" else 1.0
        runs = (
            replace(
                _holding(table, option.kernel, run, *shares),
                fwd_compute_ms=run.fwd_compute_ms * slowdown,
                bwd_compute_ms=run.bwd_compute_ms * slowdown,
            )
            for run, *shares in zip(option.runs, of_ids, of_rows, strict=True)
        )
        return replace(option, runs=tuple(runs))

    def adjust(table: ModelTable, options: list[Option]) -> list[Option]:
        return [priced(table, option) for option in options] if table.store else options

    def key(table: ModelTable) -> Hashable:
        return table.store and (table.store, table.demand)

    return Adjusted(estimators, adjust, key)


def _holding(table: ModelTable, kernel: str, run: Run, of_ids: float, of_rows: float) -> Run:
    """Returns the shard with its memory, if it has these shares of the ids and the live rows."""
    store, demand = table.store, table.demand
    assert store
    l1_rows, l2 = store.l1_rows / store.sharers, store.l2_bytes / store.sharers
    live = (demand.traffic.live_rows or 0) * of_rows * store.live_row_bytes
    ids = shard_ids.sent_ids(demand, table.facts.weight.shape[0]) * shard_ids.peak_ratio(demand)
    ddr = _EVICTION_BUFFERS * l1_rows * (store.row_bytes + _EVICTION_BYTES_PER_ROW)
    ddr += _SCRATCH_PADS * ids * table.ranks * of_ids * store.row_bytes
    # A store in host memory has no L2 cache. It grows to that size before it evicts.
    ddr += l2 + store.write_buffer_bytes / store.sharers if "ssd" in kernel else max(l2, live)
    line = store.row_bytes + _L1_BYTES_PER_ROW + _LOCK_BYTES * table.cache.is_prefetched
    return replace(
        run,
        hbm_bytes=min(math.ceil(l1_rows * line), _FAR_TOO_MUCH),
        ddr_bytes=min(math.ceil(ddr), _FAR_TOO_MUCH),
        ssd_bytes=math.ceil(live) if "ssd" in kernel and compat.HAS_SSD else 0,
        buffer_bytes=0,
    )
