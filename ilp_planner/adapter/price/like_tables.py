"""The cost model that asks the default estimators once for all tables that differ only in rows.

A fused shard's times do not depend on its rows, and we count its memory ourselves.
"""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.cost_model import CostModel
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
class LikeTables:
    """`patterns` has, for each kind of table, the first of each of its variants that was priced."""

    estimators: DefaultEstimators
    patterns: dict[Hashable, dict[Hashable, Option]] = field(default_factory=dict)

    def price_key(self, table: ModelTable) -> Hashable:
        return self.estimators.price_key(table)

    def shards_to_price(self, variant: Variant) -> int:
        return self.estimators.shards_to_price(variant)

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        if not _follows_patterns(table):
            return self.estimators.price(table, variants)
        patterns = self.patterns.setdefault(self.estimators.key_without_rows(table), {})
        keys = list(map(_key, variants))
        new = {n: variants[n] for n, key in enumerate(keys) if key not in patterns}
        priced = dict(zip(new, self.estimators.price(table, list(new.values())), strict=True))
        for n, key in enumerate(keys):
            if n not in priced:
                priced[n] = self._like(patterns[key], table, variants[n].split)
            elif key is not None:
                patterns[key] = priced[n]
        return [priced[n] for n in range(len(variants))]

    def _like(self, option: Option, table: ModelTable, split: Split) -> Option:
        device, runs = self.estimators.model.topology.compute_device, []
        for count, rows, columns in split:
            held = held_bytes(table, option.kernel, (rows, columns), option.cache_factor, device)
            whole_cache = rows * line_bytes(table.cache, columns) if option.cache_factor else 0
            runs.append(Run(count, rows, columns, *held, 0, *option.runs[0].times, whole_cache))
        factor = option.cache_factor, option.states_cache_factor
        return Option(option.sharding_type, option.kernel, option.layout, tuple(runs), *factor)


def _follows_patterns(table: ModelTable) -> bool:
    """In the other cases, rows may count in ways that we do not mirror."""
    facts = table.facts
    params = facts.constraint.cache_params
    return (
        not (params and params.stats)
        and not facts.is_virtual
        and table.side == NO_SIDE_BUFFERS
        and facts.sharder.storage_usage.__module__.startswith("torchrec.")
    )


def _key(variant: Variant) -> Hashable:
    """Returns None if the variant must be priced afresh. An empty shard has other times."""
    offer, split = variant.offer, variant.split
    width = split[0][2]
    if offer.compute_kernel not in _KERNELS or not all(r and c == width for _, r, c in split):
        return None
    kind = offer.sharding_type, offer.compute_kernel, width
    return *kind, variant.cache_factor, *offer.input_lengths
