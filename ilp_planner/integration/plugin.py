"""What the proposer and the partitioner have in common."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner.types import ShardingOption, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog, price_offers
from ilp_planner.adapter.price.like_tables import torchrec_estimators
from ilp_planner.adapter.read.demand import Traffic
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.hardware import room_within_devices
from ilp_planner.adapter.read.model import Model, read_offers
from ilp_planner.adapter.write.topology import is_for_shards_alone
from ilp_planner.analysis.repricing import warn_of_doubts
from ilp_planner.files.profiles import ProfileLike, as_profile
from ilp_planner.integration.arguments import checked_traffic
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import (
    Objective,
    SearchSpace,
    SolverOptions,
    objective_for,
)
from ilp_planner.problem.validation import require_timeout
from ilp_planner.solver.search import check, insist_on_plan
from ilp_planner.solver.starting import Search, start_search


class Plugin:
    """Takes the settings that `ILPShardingPlanner` has under the same names."""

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
        require_timeout(timeout_seconds)
        self._timeout, self._profile = timeout_seconds, as_profile(profile)
        self._traffic, self._keep_training = checked_traffic(traffic), keep_training
        self._dense_optimizer = dense_optimizer
        self._objective = objective and objective_for(objective, self._profile)
        self._rules, self._solver = rules or PlacementRules(), solver or SolverOptions()
        self.result: PlanResult | None = None

    def _start_search(self, offers: Sequence[ShardingOption], available: Topology) -> Search:
        tables = len({offer.fqn for offer in offers})
        return start_search(tables, available.world_size, self._solver, self._timeout)

    def _read(
        self, offers: Sequence[ShardingOption], enumerator: Any, available: Topology
    ) -> Model:
        is_net = is_for_shards_alone(available)
        if not is_net and (planner := compat.calling_planner()):
            stock = compat.planner_state(planner)
            share = compat.reserved_share(stock.storage_reservation)
            available = room_within_devices(available, stock.topology, share)
        training = self._keep_training, self._dense_optimizer
        model = read_offers(offers, enumerator, available, self._traffic, *training)
        return replace(model, holds_own_batch=False) if is_net else model

    def _price(self, model: Model) -> Catalog:
        estimators = torchrec_estimators(model, SearchSpace())
        return price_offers(model, estimators, self._profile)

    def _solve(self, problem: Problem, search: Search, starts: Sequence[Plan] = ()) -> PlanResult:
        self.result = check(insist_on_plan(problem, search, starts), search)
        warn_of_doubts(self._profile, problem, (o.kernel for _, o, _ in self.result.choices()))
        return self.result
