"""What a training step holds for a table at its peak: ids, outputs, copies and gradients.

A step has several phases, and each holds some copies of the rank's own embeddings and some of its
shards' outputs. A table counts with the largest of its phases, so the sum over tables is never
below the real peak. What a rank holds even with no shard of the table is its `OwnBatch`, and a
shard adds the rest. The counts of copies follow TorchRec's `comm_ops.py`, and tests hold them
against real steps. Those of a cache's prefetch have not been measured.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.read.model import Memory, Model, ModelTable
from ilp_planner.adapter.read.reserved import Reserved
from ilp_planner.problem import shard_ids
from ilp_planner.problem.data import LAYOUT_OF_TYPE, Option, Run

_SORT_BYTES = 40
"""Sorting takes so much for each id: its row and its bag, before and after, and scratch."""
_INDEX_BYTES = 8
"""An id's place in a permutation, or in a cache."""
_BAG_BYTES = 16
"""A bag's lengths in int32 and its offset, on the rank that sends it and on each that gets it."""
_BATCHES = 3
"""A pipeline trains on one batch, sends the ids of the next, and copies in a third."""


@dataclass(frozen=True)
class OwnBatch:
    """The bytes that every rank holds for its own batch, wherever the shards are.

    Attributes:
        ids: All copies of its ids and lengths.
        embeddings: All copies of what it gets back, and of the gradient.
        seen_by_model: The part of both that the dense model is given or makes.
    """

    ids: float = 0.0
    embeddings: float = 0.0
    seen_by_model: float = 0.0


@dataclass(frozen=True)
class TableStep:
    """One table's part in a step. Sizes are in bytes, for the largest batch."""

    table: ModelTable
    ranks_per_host: int
    device: str

    @cached_property
    def _own_ids(self) -> float:
        return self.table.demand.ids * shard_ids.peak_ratio(self.table.demand)

    @cached_property
    def _sent_ids(self) -> float:
        demand = self.table.demand
        sent = shard_ids.sent_ids(demand, self.table.facts.weight.shape[0])
        return sent * shard_ids.peak_ratio(demand)

    @cached_property
    def _sizes(self) -> tuple[float, float]:
        """The embeddings that the model gets, and those that travel, which may be fewer."""
        facts, exchange = self.table.facts, self.table.exchange
        vector = facts.weight.shape[1] * self.table.demand.output_bytes
        if facts.pooled:
            return vector * exchange.samples, vector * exchange.bags
        repeats = exchange.samples / exchange.bags if exchange.bags else 1
        return vector * self._own_ids * repeats, vector * self._sent_ids

    @cached_property
    def _encoded(self) -> float:
        """The copies of a message that quantizing adds."""
        demand, encodes = self.table.demand, self.table.exchange.encodes
        if not encodes or self.table.ranks == 1:
            return 0.0
        return encodes + min(1, 2 / demand.output_bytes)

    def _receiving(self, kind: str) -> float:
        """What the rank that asked holds, beside the embeddings and their gradient."""
        table, (whole, sent) = self.table, self._sizes
        facts, joins = table.facts, table.exchange.several_types
        if not facts.pooled:  # The features' gradients are joined. Ids may have been reordered.
            is_reordered = kind == "row_wise" or table.demand.index_dedup or facts.variable_batches
            return whole + sent * max(self._encoded, 2 * is_reordered)
        reorders = table.exchange.is_reordered and table.exchange.several_features
        if facts.variable_batches:  # Features are put in order, and repeated for their samples.
            return whole * (1 + reorders) + sent * (1 + max(1, self._encoded))
        by_columns = kind in runtime.COLUMN_TYPES and table.exchange.several_features
        is_exchanged = LAYOUT_OF_TYPE[kind] != "every_rank" and table.ranks > 1
        # The gradient is cut out of the joined one, or put in column order. Then each rank's part
        # is copied out of it, and the parts are put in a row.
        copies = max(joins, by_columns) + is_exchanged + max(is_exchanged, self._encoded)
        if kind == "data_parallel":  # Its own output stays, beside the joined one.
            copies = 2 * joins
        divides = facts.collection_has_mean and kind in runtime.ROW_TYPES
        return whole * (copies + reorders + 2 * divides)

    def _holding(self, kind: str, share: float) -> float:
        """The same for a rank that also holds all columns, and gets this share of the ids."""
        table, (_, sent) = self.table, self._sizes
        receiving = self._receiving(kind)
        if kind == "data_parallel" or table.ranks == 1:
            return max(receiving, sent * table.exchange.several_kernels)
        if not table.facts.pooled:  # Outputs are put in rank order, and gradients back again.
            return max(receiving, (2 + self._encoded) * sent * table.ranks * share)
        outputs, copies = sent * table.ranks, 2.0  # An all-to-all sends a copy.
        if LAYOUT_OF_TYPE[kind] == "whole_hosts":
            copies += 1 / self.ranks_per_host
        elif kind == "row_wise":  # Only joining kernels' outputs makes a copy, or gloo does.
            copies = 1 + (table.exchange.several_kernels or self.device == "cpu")
        forward = outputs * max(copies, 1 + self._encoded)
        return max(forward, receiving + outputs * max(1, self._encoded))

    @cached_property
    def _elsewhere(self) -> float:
        """The most that a rank with no shard holds, under any type that leaves ranks without."""
        kinds = (k for k in self.table.exchange.types if LAYOUT_OF_TYPE[k] != "every_rank")
        return max(map(self._receiving, kinds), default=0.0)

    @property
    def own_batch(self) -> OwnBatch:
        table, exchange = self.table, self.table.exchange
        if table.facts.is_quantized:  # Ids are put in order and split. Outputs are gathered too.
            ids = exchange.id_bytes * self._own_ids + exchange.samples * _BAG_BYTES
            return OwnBatch((2 + exchange.column_shards) * ids, 3 * self._sizes[0])
        # Ids are put in the shards' order, once for each column shard, or also in buckets of rows.
        copies = _BATCHES + table.cache.is_prefetched + max(2, exchange.column_shards)
        each = copies * exchange.id_bytes + 2 * _INDEX_BYTES * (not table.facts.pooled)
        each += _SORT_BYTES * table.demand.index_dedup
        # Bags that were repeated for their samples are sorted, to add up their gradients.
        repeats = table.facts.pooled and table.facts.variable_batches
        bags = exchange.samples * (_BAG_BYTES + _SORT_BYTES * repeats) * exchange.column_shards
        kept = 2 * self._sizes[0]
        seen = kept + exchange.id_bytes * self._own_ids
        kept += self._sizes[1] * compat.pipeline_keeps_outputs()
        return OwnBatch(each * self._own_ids + bags, kept + self._elsewhere, seen)

    def shard_bytes(self, option: Option, columns: int, share: float) -> int:
        """Returns what a shard adds, if it has so many columns and this share of the ids.

        The peak is convex in the share of the columns that a rank holds, so it lies below the line
        from none to all of them.
        """
        table, kind = self.table, option.sharding_type
        outputs = max(0.0, self._holding(kind, share) - self._elsewhere)
        outputs *= columns / table.facts.weight.shape[1]
        is_replica, prefetches = kind == "data_parallel", table.cache.is_prefetched
        sent_batches = _BATCHES - 1 + prefetches  # The newest has not left its rank yet.
        senders, copies = (1, 1) if is_replica else (table.ranks, sent_batches)
        each = copies * table.exchange.id_bytes
        each += _SORT_BYTES * table.demand.runs_backward(option.kernel)
        if (
            option.cache_factor is not None or table.store
        ):  # A prefetch sorts the next batch's ids meanwhile.
            each += _INDEX_BYTES + prefetches * (_INDEX_BYTES + _SORT_BYTES)
        ids = each * self._sent_ids * share + _BAG_BYTES * table.exchange.bags
        return math.ceil(outputs + senders * ids)

    def with_buffers(self, option: Option) -> Option:
        """Raises the buffers of the option's shards to a step's."""
        table, demand = self.table, self.table.demand
        if table.facts.is_quantized or runtime.is_placeholder(table, runtime.split_in(option)):
            return option
        block = shard_ids.row_shard_count(option, table.ranks, self.ranks_per_host)
        shares = shard_ids.run_shares(demand, option, block, demand.sends_distinct)
        runs = (
            self._raised(run, self.shard_bytes(option, run.columns, share))
            for run, share in zip(option.runs, shares, strict=True)
        )
        return replace(option, runs=tuple(runs))

    def _raised(self, run: Run, buffers: int) -> Run:
        more = max(0, buffers - run.buffer_bytes)
        hbm, ddr = (0, more) if self.device == "cpu" else (more, 0)
        return replace(
            run,
            hbm_bytes=run.hbm_bytes + hbm,
            ddr_bytes=run.ddr_bytes + ddr,
            buffer_bytes=run.buffer_bytes + more,
        )


def own_batch_bytes(steps: Sequence[TableStep], reserved: Reserved) -> int:
    """Returns what every rank holds for its own batch, less what the reservation holds of that."""
    parts = [step.own_batch for step in steps]
    ids, seen = sum(part.ids for part in parts), sum(part.seen_by_model for part in parts)
    counted = min(ids, reserved.for_ids) + min(seen, reserved.traced.batch_bytes)
    return math.ceil(ids + sum(part.embeddings for part in parts) - counted)


def step_of(table: ModelTable, model: Model) -> TableStep:
    return TableStep(table, compat.host_size(model.topology), model.topology.compute_device)


def with_buffers(estimators: CostModel, model: Model) -> CostModel:
    """Returns the cost model that adds a step's buffers to the memory of each shard."""

    def adjust(table: ModelTable, options: list[Option]) -> list[Option]:
        return list(map(step_of(table, model).with_buffers, options))

    def key(table: ModelTable) -> Hashable:
        facts = table.facts
        return table.demand, table.exchange, facts.variable_batches, facts.collection_has_mean

    return estimators if model.memory == Memory.KEPT else Adjusted(estimators, adjust, key)
