"""The cost model that adds a profile's prices to another one's."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.buffers import with_buffers
from ilp_planner.adapter.price.cost_model import CostModel, Quote
from ilp_planner.adapter.price.variants import Variant
from ilp_planner.adapter.price.with_traffic import with_traffic
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.step_prices import StepPricer


@dataclass(frozen=True)
class ProfiledCosts:
    """Memory, `max_rank` and the critical path stay those of the `estimators`."""

    estimators: CostModel
    pricer: StepPricer

    def price(self, table: ModelTable, variants: Sequence[Variant]) -> Quote:
        quote = self.estimators.price(table, variants)
        options = self.pricer.priced(table.demand, table.facts.weight.shape[0], quote.options)
        return Quote(options, quote.shards_priced)

    def price_key(self, table: ModelTable) -> Hashable:
        return self.estimators.price_key(table), table.demand

    def shards_to_price(self, variant: Variant) -> int:
        return self.estimators.shards_to_price(variant)


def profiled(estimators: CostModel, model: Model, profile: MachineProfile | None) -> CostModel:
    """Returns the estimators under the model's traffic, with a step's buffers, and any profile."""
    estimators = with_buffers(with_traffic(estimators, model), model)
    if profile is None:
        return estimators
    pricer = StepPricer(profile, model.topology.world_size, compat.host_size(model.topology))
    return ProfiledCosts(estimators, pricer)
