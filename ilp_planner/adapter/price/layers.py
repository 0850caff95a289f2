"""Builds the whole cost model, as layers on some estimators."""

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.buffers import with_buffers
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.price.misses import with_misses
from ilp_planner.adapter.price.with_traffic import with_traffic
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.step_prices import StepPricer
from ilp_planner.problem.data import Option
from ilp_planner.problem.step import StepModel


def layered(
    estimators: CostModel, model: Model, profile: MachineProfile | None
) -> tuple[CostModel, StepModel | None]:
    """Adds the model's traffic, its caches' misses, a step's buffers, and any profile's prices."""
    estimators = with_buffers(with_misses(with_traffic(estimators, model), model), model)
    if profile is None:
        return estimators, None
    pricer = StepPricer(profile, model.topology.world_size, compat.host_size(model.topology))

    def with_steps(table: ModelTable, options: list[Option]) -> list[Option]:
        return pricer.priced(table.demand, table.facts.weight.shape[0], options)

    return Adjusted(estimators, with_steps, lambda table: table.demand), pricer.model
