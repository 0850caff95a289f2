"""The cost model that asks TorchRec's estimators, and corrects their figures for memory."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from torchrec.distributed.planner.types import Shard, ShardingOption

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.storage import corrected_storage, line_bytes, with_side_buffers
from ilp_planner.adapter.price.variants import (
    CACHING_KERNELS,
    Split,
    Variant,
    with_cache_factor,
)
from ilp_planner.adapter.read.model import Memory, Model, ModelTable
from ilp_planner.adapter.read.side_buffers import NO_SIDE_BUFFERS
from ilp_planner.problem.data import LAYOUT_OF_TYPE, Option, Run
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.layouts import COLUMN_LAYOUTS, shard_boxes


@dataclass(frozen=True)
class EnumeratorEstimators:
    """A user's estimators. They may depend on anything, so they are shown every shard.

    Attributes:
        states_factors: Price each cache with its factor stated, since TorchRec prices prefetching
            only then, and caches of different sizes must be priced alike to be compared.
    """

    model: Model
    states_factors: bool

    def price_key(self, table: ModelTable) -> Hashable:
        return table.facts.key

    def shards_to_price(self, variant: Variant) -> int:
        return _shard_count(variant.split)

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        variants = [self._with_stated_factor(table, variant) for variant in variants]
        offers = [v.offer if v.is_priced else self._unpriced_offer(v) for v in variants]
        if unpriced := [o for o, v in zip(offers, variants, strict=True) if not v.is_priced]:
            self.model.enumerator.populate_estimates(unpriced)
        return [self._option(table, o, [(1, shard) for shard in o.shards]) for o in offers]

    def _with_stated_factor(self, table: ModelTable, variant: Variant) -> Variant:
        params = variant.offer.cache_params
        is_unstated = params and params.load_factor is None and not variant.cache_factor
        is_cached = variant.offer.compute_kernel in CACHING_KERNELS
        if self.states_factors and is_cached and is_unstated and params.stats:
            return Variant(variant.offer, variant.split, table.cache.default_factor)
        return variant

    def _unpriced_offer(self, variant: Variant) -> ShardingOption:
        offer = with_cache_factor(variant.offer, variant.cache_factor)
        runs = tuple(Run(*run) for run in variant.split)
        unpriced = Option(offer.sharding_type, "", LAYOUT_OF_TYPE[offer.sharding_type], runs)
        boxes = shard_boxes(unpriced, compat.host_size(self.model.topology))
        offer.shards = [Shard(size, offset) for size, offset in boxes]
        return offer

    def _option(
        self, table: ModelTable, offer: ShardingOption, shards: Sequence[tuple[int, Shard]]
    ) -> Option:
        """Reads the prices of an offer's shards, each of which stands for so many equal ones."""
        facts, kind, kernel = table.facts, offer.sharding_type, offer.compute_kernel
        factor = None
        if kernel in CACHING_KERNELS:
            factor = offer.cache_load_factor
            factor = table.cache.default_factor if factor is None else factor
        runs: list[Run] = []
        split = [(count, *shard.size) for count, shard in shards]
        corrects = self.model.memory != Memory.KEPT and not (facts.is_quantized or facts.is_virtual)
        corrects = corrects and not runtime.is_placeholder(table, split)
        for count, shard in shards:
            if shard.perf is None or shard.storage is None:
                raise InvalidInputError(
                    f"Table {facts.full_name} ({kind}, {kernel}) has no time or no storage "
                    "estimate. Give the enumerator an estimator for each."
                )
            rows, columns = shard.size
            storage, buffers = compat.storage_bytes(shard.storage), 0
            if corrects:
                size = rows, columns
                storage, buffers = corrected_storage(
                    storage, table, offer, size, factor, self.model
                )
            if corrects and rows and table.side != NO_SIDE_BUFFERS:
                storage = with_side_buffers(storage, table, offer, rows, self.model)
            whole_cache = rows * line_bytes(table.cache, columns) if factor else 0
            times = compat.perf_times(shard.perf)
            run = Run(count, rows, columns, *storage, *times, whole_cache, buffer_bytes=buffers)
            if runs and runs[-1].rows == rows and replace(runs[-1], count=count) == run:
                run = replace(run, count=runs.pop().count + count)
            runs.append(run)
        is_stated = factor is not None and offer.cache_load_factor is not None
        option = Option("", kernel, "any_ranks", tuple(runs), factor, is_stated)
        return _typed_as(
            kind,
            replace(option, cache_fetches=_cache_fetches(offer, factor))
            if factor is not None
            else option,
        )


class DefaultEstimators(EnumeratorEstimators):
    """TorchRec's default estimators. They price a shard by its size, so each size is asked once."""

    def price_key(self, table: ModelTable) -> Hashable:
        return self.key_without_rows(table), table.facts.weight.shape[0]

    def key_without_rows(self, table: ModelTable) -> Hashable:
        facts, params = table.facts, table.facts.constraint.cache_params
        return (
            facts.path,
            facts.collection,
            *(getattr(facts.config, name, None) for name in ("data_type", "pooling", "need_pos")),
            type(facts.weight),
            facts.weight.shape[1],
            facts.weight.dtype,
            table.optimizer,
            table.dense_states,
            table.demand.frozen,
            table.cache,
            table.side,
            getattr(table.offers[0], "has_feature_processor", False),
            getattr(table.offers[0], "stash_weights", False),
            repr(replace(facts.constraint, feature_names=None)),
            id(params.stats) if params else None,
        )

    def shards_to_price(self, variant: Variant) -> int:
        return len(variant.split)

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        variants = [self._with_stated_factor(table, variant) for variant in variants]
        keys = [
            (
                compat.priced_as(v.offer.sharding_type, _shard_count(v.split)),
                *(v.offer.compute_kernel, v.split, v.cache_factor),
            )
            for v in variants
        ]
        firsts = dict(zip(reversed(keys), reversed(variants), strict=True))
        offers = {key: self._unpriced_offer(variant) for key, variant in firsts.items()}
        if offers:
            self.model.enumerator.constrain({table.facts.name: table.facts.constraint})
            self.model.enumerator.estimate_sizes(list(offers.values()))
        priced = {}
        for key, offer in offers.items():
            by_size = {tuple(shard.size): shard for shard in offer.shards}
            shards = [(count, by_size[rows, columns]) for count, rows, columns in firsts[key].split]
            priced[key] = self._option(table, offer, shards)
        return [
            _typed_as(variant.offer.sharding_type, priced[key])
            for key, variant in zip(keys, variants, strict=True)
        ]

    def _unpriced_offer(self, variant: Variant) -> ShardingOption:
        offer = with_cache_factor(variant.offer, variant.cache_factor)
        sizes = dict.fromkeys(run[1:] for run in variant.split)
        offer.shards = [Shard(list(size), [0, 0]) for size in sizes]
        return offer


def _cache_fetches(offer: ShardingOption, factor: float) -> float | None:
    stats = offer.cache_params and offer.cache_params.stats
    return float(stats.expected_miss_rate(factor) * stats.expected_lookups) if stats else None


def _shard_count(split: Split) -> int:
    return sum(count for count, _, _ in split)


def _typed_as(sharding_type: str, option: Option) -> Option:
    if option.sharding_type == sharding_type:
        return option
    layout = LAYOUT_OF_TYPE[sharding_type]
    distinct = option.kernel == "key_value" and layout in COLUMN_LAYOUTS
    factor = option.cache_factor, option.states_cache_factor
    return Option(
        sharding_type,
        option.kernel,
        layout,
        option.runs,
        *factor,
        distinct,
        cache_fetches=option.cache_fetches,
    )
