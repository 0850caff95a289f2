"""Gets plans from TorchRec's proposers and partitioner, if the user gives any."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import PlannerError, ShardingOption, Topology
from torchrec.distributed.planner.utils import reset_shard_rank
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.write.options import search_space
from ilp_planner.adapter.write.topology import room_for_shards
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Problem
from ilp_planner.solver.stopping import StoppingRule


def propose_plans(
    request: Request, catalog: Catalog, problem: Problem, stop: StoppingRule
) -> list[ShardingPlan]:
    """Returns the best plan that each proposer reaches within its share of the work."""
    if not request.proposers or not all(table.options for table in problem.tables):
        return []
    options, stop = search_space(catalog, problem), stop.share(TUNING.preliminary_share)
    plans, available = [], room_for_shards(catalog.model.available, problem)
    for number, proposer in enumerate(request.proposers):
        share = stop.at_most(stop.work_left / (len(request.proposers) - number))
        trials = _Trials(catalog.model, available, request.partitioner, share)
        proposer.load(search_space=options, enumerator=catalog.model.enumerator)
        while proposal := proposer.propose():
            trials.partition(proposer, proposal)
            if share.is_met():
                break
        plans += trials.plans()
    return plans


@dataclass
class _Trials:
    """Partitions proposals as the stock planner does, and keeps the best."""

    model: Model
    available: Topology
    partitioner: Any
    stop: StoppingRule
    least_ms: float = math.inf
    best: list[ShardingOption] | None = None

    def partition(self, proposer: Any, proposal: list[ShardingOption]) -> None:
        available, stop = self.available, self.stop
        shards = sum(len(option.shards) for option in proposal)
        size = shards + available.world_size
        stop.count(TUNING.work_per_shard_partitioned * size + stop.rates.least_step)
        try:
            plan = self.partitioner.partition(proposal=proposal, storage_constraint=available)
        except PlannerError:
            proposer.feedback(partitionable=False, plan=proposal, storage_constraint=available)
        else:
            rating = NoopPerfModel(available).rate(plan)
            if rating < self.least_ms:
                self.best, self.least_ms = copy.deepcopy(plan), rating
                stop.count(TUNING.work_per_shard_partitioned * shards)
            proposer.feedback(
                partitionable=True, plan=plan, perf_rating=rating, storage_constraint=available
            )
        reset_shard_rank(proposal)

    def plans(self) -> list[ShardingPlan]:
        return [to_sharding_plan(self.best, self.model.topology)] if self.best else []
