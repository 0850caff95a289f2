"""What the proposer and the partitioner have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner.types import ShardingOption, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog, price_offers, to_problem
from ilp_planner.adapter.price.like_tables import torchrec_estimators
from ilp_planner.adapter.read.demand import Traffic
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.hardware import room_within_devices
from ilp_planner.adapter.read.model import Model, read_offers
from ilp_planner.adapter.write.topology import is_for_shards_alone
from ilp_planner.analysis.repricing import doubts_of
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.integration.arguments import checked_settings
from ilp_planner.problem.data import Plan, Problem, chosen_kernels
from ilp_planner.problem.errors import warn
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import (
    Objective,
    SearchSpace,
    SolverOptions,
    objective_for,
)
from ilp_planner.solver.search import check, insist_on_plan
from ilp_planner.solver.starting import Search, start_search


class Plugin:
    """Takes the settings that `ILPShardingPlanner` has under the same names."""

    default_objective = Objective()
    """Without a profile this is `max_rank`, by which the stock planner picks among proposals."""

    def __init__(
        self,
        timeout_seconds: float | None = None,
        *,
        objective: Objective | None = None,
        rules: PlacementRules | None = None,
        solver: SolverOptions | None = None,
        profile: ProfileLike | None = None,
        traffic: Traffic | None = None,
        keep_training: bool = True,
        dense_optimizer: DenseOptimizer | None = None,
    ) -> None:
        settings = checked_settings(
            *(timeout_seconds, objective, rules, solver, profile, traffic),
            keep_training=keep_training,
            dense_optimizer=dense_optimizer,
        )
        self._has_objective = objective is not None
        stated = objective_for(objective or self.default_objective, settings.profile)
        self._settings = replace(settings, objective=stated)
        self.result: PlanResult | None = None

    def _start_search(self, offers: Sequence[ShardingOption], available: Topology) -> Search:
        size = len({offer.fqn for offer in offers}), available.world_size
        return start_search(*size, self._settings.solver, self._settings.timeout_seconds)

    def _read(
        self, offers: Sequence[ShardingOption], enumerator: Any, available: Topology
    ) -> Model:
        is_net = is_for_shards_alone(available)
        if not is_net and (planner := compat.calling_planner()):
            stock = compat.planner_state(planner)
            share = compat.reserved_share(stock.storage_reservation)
            available = room_within_devices(available, stock.topology, share)
        model = read_offers(offers, enumerator, available, self._settings)
        return replace(model, holds_own_batch=False) if is_net else model

    def _price(self, model: Model) -> Catalog:
        estimators = torchrec_estimators(model, SearchSpace())
        return price_offers(model, estimators, self._settings.profile)

    def _problem(self, catalog: Catalog) -> Problem:
        return to_problem(catalog, self._settings.objective, self._settings.rules)

    def _solve(self, problem: Problem, search: Search, starts: Sequence[Plan] = ()) -> PlanResult:
        self.result = check(insist_on_plan(problem, search, starts), search)
        kernels = chosen_kernels(problem, self.result.placements)
        warn(*doubts_of(self._settings.profile, problem, kernels))
        return self.result
