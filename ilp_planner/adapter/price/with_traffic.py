"""The cost model that prices each shard for the ids that it really gets.

TorchRec's times, and what it counts for ids, grow in a straight line with the ids. So the
estimators are asked again with more ids, and that line gives the price at any number.
"""

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.cost_model import CostModel
from ilp_planner.adapter.price.variants import Variant, with_cache_factor
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.problem import shard_ids
from ilp_planner.problem.data import Option, Run

_TIMES = "fwd_compute_ms", "bwd_compute_ms", "fwd_comms_ms", "bwd_comms_ms"


@dataclass(frozen=True)
class TrafficCosts:
    """A table without traffic keeps the prices of the `estimators`."""

    estimators: CostModel
    ranks: int
    ranks_per_host: int

    def price_key(self, table: ModelTable) -> Hashable:
        return self.estimators.price_key(table), self._changes_prices(table) and table.demand

    def shards_to_price(self, variant: Variant) -> int:
        return self.estimators.shards_to_price(variant)

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        plain = self.estimators.price(table, variants)
        lengths = [length for length in variants[0].offer.input_lengths if length]
        if not (lengths and self._changes_prices(table)):
            return plain
        # Under one id a sample, TorchRec also counts fewer pooled outputs, which bends the line.
        scale = max(1, 1 / min(lengths))
        low = plain if scale == 1 else self._scaled(table, variants, scale)
        high = self._scaled(table, variants, 2 * scale)
        return [self._option(table, *three, scale) for three in zip(plain, low, high, strict=True)]

    def _scaled(self, table: ModelTable, variants: Sequence[Variant], scale: float) -> list[Option]:
        def scaled(variant: Variant) -> Variant:
            offer = with_cache_factor(variant.offer, None)
            offer.input_lengths = [length * scale for length in offer.input_lengths]
            return replace(variant, offer=offer, is_priced=False)

        return self.estimators.price(table, list(map(scaled, variants)))

    def _option(
        self, table: ModelTable, option: Option, low: Option, high: Option, scale: float
    ) -> Option:
        """`low` and `high` are the option at `scale` times its ids, and at twice that."""
        if runtime.is_placeholder(table, runtime.split_in(option)):
            return option
        demand, rows = table.demand, table.facts.weight.shape[0]
        block = shard_ids.row_shard_count(option, self.ranks, self.ranks_per_host)
        sent, peak = shard_ids.sent_ids(demand, rows) / demand.ids, shard_ids.peak_ratio(demand)
        pieces = [(number, run, 1 / block) for number, run in enumerate(option.runs)]
        if shard_ids.is_skewed(demand, rows, block):
            shares = shard_ids.shard_shares(demand, option, block, demand.sends_distinct)
            pieces = shard_ids.split_runs(option, shares)
        # A user's estimators may price equal shards differently at each number of ids.
        firsts = [0]
        for run in option.runs:
            firsts.append(firsts[-1] + run.count)
        ends = list(zip(low.shards(), high.shards(), strict=True))
        runs = (
            _repriced(run, *ends[firsts[number]], scale, share * block, sent, peak)
            for number, run, share in pieces
        )
        return replace(option, runs=tuple(runs))

    def _changes_prices(self, table: ModelTable) -> bool:
        demand, rows = table.demand, table.facts.weight.shape[0]
        blocks = self.ranks, self.ranks_per_host
        is_skewed = any(shard_ids.is_skewed(demand, rows, block) for block in blocks)
        has_peaks = shard_ids.peak_ratio(demand) > 1
        return bool(demand.ids) and (is_skewed or has_peaks or demand.sends_distinct)


def _repriced(
    run: Run, low: Run, high: Run, scale: float, skew: float, sent: float, peak: float
) -> Run:
    """Prices a shard that gets `skew` times an even share of the `sent` part of the ids.

    Its buffers are for `peak` times as many. A cache's statistics count distinct ids already.
    """

    def at(name: str, factor: float) -> float:
        slope = max(0, getattr(high, name) - getattr(low, name)) / scale
        return max(0, getattr(run, name) + slope * (factor - 1))

    return replace(
        run,
        hbm_bytes=math.ceil(at("hbm_bytes", skew * sent * peak)),
        ddr_bytes=math.ceil(at("ddr_bytes", skew * sent * peak)),
        buffer_bytes=math.ceil(at("buffer_bytes", skew * sent * peak)),
        prefetch_ms=run.prefetch_ms * skew,
        input_dist_ms=run.input_dist_ms * skew * sent,
        **{name: float(at(name, skew * sent)) for name in _TIMES},  # type: ignore[arg-type]
    )


def with_traffic(estimators: CostModel, model: Model) -> CostModel:
    """A partitioner has no estimators to ask, so its options keep their own prices."""
    if model.enumerator is None:
        return estimators
    return TrafficCosts(estimators, model.topology.world_size, compat.host_size(model.topology))
