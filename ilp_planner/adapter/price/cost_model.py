"""What the pipeline asks of whatever prices options."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Protocol

from ilp_planner.adapter.price.variants import Variant
from ilp_planner.adapter.read.model import ModelTable
from ilp_planner.problem.data import Option


class CostModel(Protocol):
    """Gives each shard its time and its memory. `estimators.py` has TorchRec's own."""

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        """Prices the variants of one table, in their order."""

    def price_key(self, table: ModelTable) -> Hashable:
        """Returns a key that is equal for two tables only if all of their prices are."""

    def shards_to_price(self, variant: Variant) -> int:
        """Returns how many shards it estimates one by one for the variant, at most."""


@dataclass(frozen=True)
class Adjusted:
    """The cost model that passes each table's options from the `base` through `adjust`.

    Attributes:
        key: Returns all that `adjust` reads of a table, beyond the base's own key.
    """

    base: CostModel
    adjust: Callable[[ModelTable, list[Option]], list[Option]]
    key: Callable[[ModelTable], Hashable]

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> list[Option]:
        return self.adjust(table, self.base.price(table, variants))

    def price_key(self, table: ModelTable) -> Hashable:
        return self.base.price_key(table), self.key(table)

    def shards_to_price(self, variant: Variant) -> int:
        return self.base.shards_to_price(variant)
