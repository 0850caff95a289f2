"""The cost model that asks the default estimators once for all tables that differ only in rows.

A fused shard's times and buffers do not depend on its rows, and we count what it holds ourselves.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.cost_model import CostModel, Quote
from ilp_planner.adapter.price.estimators import DefaultEstimators, EnumeratorEstimators
from ilp_planner.adapter.price.storage import CACHED, held_bytes, line_bytes
from ilp_planner.adapter.price.variants import Split, Variant
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.side_buffers import NO_SIDE_BUFFERS
from ilp_planner.problem.data import Option, Run
from ilp_planner.problem.settings import SearchSpace

_KERNELS = ("fused", "fused_uvm", CACHED)


def torchrec_estimators(model: Model, space: SearchSpace) -> CostModel:
    """Returns the estimators of the model's enumerator, as a cost model."""
    if model.offers_are_priced:
        return EnumeratorEstimators(model, states_factors=space.cache_sizes)
    estimators = DefaultEstimators(model, states_factors=space.cache_sizes)
    return LikeTables(estimators) if compat.is_tested() else estimators


@dataclass(frozen=True)
class _Pattern:
    """A priced option, and the HBM, the DDR and the times of a step on each of its shards."""

    option: Option
    buffers: tuple[int, int]
    times: tuple[float, float, float, float, float, float]


@dataclass(frozen=True)
class LikeTables:
    """`patterns` has, for each kind of table, the first of each of its variants that was priced."""

    estimators: DefaultEstimators
    patterns: dict[Hashable, dict[Hashable, _Pattern]] = field(default_factory=dict)

    def price_key(self, table: ModelTable) -> Hashable:
        return self.estimators.price_key(table)

    def shards_to_price(self, variant: Variant) -> int:
        return self.estimators.shards_to_price(variant)

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> Quote:
        if not _follows_patterns(table):
            return self.estimators.price(table, variants)
        patterns = self.patterns.setdefault(self.estimators.key_without_rows(table), {})
        keys = list(map(_key, variants))
        new = {n: variants[n] for n, key in enumerate(keys) if key not in patterns}
        quote = self.estimators.price(table, list(new.values()))
        priced, shards = dict(zip(new, quote.options, strict=True)), quote.shards_priced
        for n, key in enumerate(keys):
            if n not in priced:
                priced[n] = self._like(patterns[key], table, variants[n].split)
            elif key is not None:
                patterns[key] = self._pattern(table, priced[n])
        return Quote([priced[n] for n in range(len(variants))], shards)

    def _held(self, table: ModelTable, option: Option, rows: int, columns: int) -> tuple[int, int]:
        how = option.cache_factor, self.estimators.model
        return held_bytes(table, option.kernel, (rows, columns), *how)

    def _pattern(self, table: ModelTable, option: Option) -> _Pattern:
        run = option.runs[0]
        hbm, ddr = self._held(table, option, run.rows, run.columns)
        return _Pattern(option, (run.hbm_bytes - hbm, run.ddr_bytes - ddr), run.times)

    def _like(self, pattern: _Pattern, table: ModelTable, split: Split) -> Option:
        option, runs = pattern.option, []
        for count, rows, columns in split:
            hbm, ddr = self._held(table, option, rows, columns)
            storage = hbm + pattern.buffers[0], ddr + pattern.buffers[1], 0
            whole_cache = rows * line_bytes(table.cache, columns) if option.cache_factor else 0
            runs.append(Run(count, rows, columns, *storage, *pattern.times, whole_cache))
        factor = option.cache_factor, option.states_cache_factor
        return Option(option.sharding_type, option.kernel, option.layout, tuple(runs), *factor)


def _follows_patterns(table: ModelTable) -> bool:
    """In the other cases, rows may count in ways that we do not mirror."""
    facts = table.facts
    params = facts.constraint.cache_params
    return (
        not (params and params.stats)
        and not getattr(facts.constraint, "use_virtual_table", False)
        and table.side == NO_SIDE_BUFFERS
        and facts.sharder.storage_usage.__module__.startswith("torchrec.")
    )


def _key(variant: Variant) -> Hashable:
    """Returns None if the variant must be priced afresh. An empty shard has no buffers."""
    offer, split = variant.offer, variant.split
    width = split[0][2]
    if offer.compute_kernel not in _KERNELS or not all(r and c == width for _, r, c in split):
        return None
    kind = offer.sharding_type, offer.compute_kernel, width
    return *kind, variant.cache_factor, *offer.input_lengths
