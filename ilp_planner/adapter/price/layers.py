"""Builds the whole cost model, as layers on some estimators."""

from dataclasses import replace

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.buffers import with_buffers
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.price.misses import with_misses
from ilp_planner.adapter.price.serving import with_serving
from ilp_planner.adapter.price.virtual import with_stores
from ilp_planner.adapter.price.with_traffic import with_traffic
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.step_prices import StepPricer
from ilp_planner.problem.data import Option
from ilp_planner.problem.step import StepModel


def _less_backward(table: ModelTable, options: list[Option]) -> list[Option]:
    def priced(option: Option) -> Option:
        computes, sends = demand.runs_backward(option.kernel), demand.gets_gradient(option.kernel)
        runs = (
            replace(
                run,
                bwd_compute_ms=run.bwd_compute_ms * computes,
                bwd_comms_ms=run.bwd_comms_ms * sends,
            )
            for run in option.runs
        )
        return replace(option, runs=tuple(runs))

    demand = table.demand
    return list(map(priced, options)) if demand.frozen else options


def layered(
    estimators: CostModel, model: Model, profile: MachineProfile | None
) -> tuple[CostModel, StepModel | None]:
    """Adds all that TorchRec's estimators do not know, and then any profile's prices."""
    for layer in (with_traffic, with_misses, with_stores, with_buffers, with_serving):
        estimators = layer(estimators, model)
    estimators = Adjusted(estimators, _less_backward, lambda table: table.demand.frozen)
    if profile is None:
        return estimators, None
    pricer = StepPricer(profile, model.topology.world_size, compat.host_size(model.topology))

    def with_steps(table: ModelTable, options: list[Option]) -> list[Option]:
        return pricer.priced(table.demand, table.facts.weight.shape[0], options)

    return Adjusted(estimators, with_steps, lambda table: table.demand), pricer.model
