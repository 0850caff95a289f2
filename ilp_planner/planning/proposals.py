"""Gets plans from TorchRec's proposers and partitioner: a user's own, or stock's defaults."""

import copy
import math
from dataclasses import dataclass
from typing import Any

from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.proposers import (
    GreedyProposer,
    GridSearchProposer,
    UniformProposer,
)
from torchrec.distributed.planner.types import PlannerError, ShardingOption, Topology
from torchrec.distributed.planner.utils import reset_shard_rank
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.write.options import search_space
from ilp_planner.adapter.write.topology import room_for_shards
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.request import Hooks
from ilp_planner.problem.data import Problem
from ilp_planner.solver.stopping import StoppingRule


def propose_plans(
    hooks: Hooks, catalog: Catalog, problem: Problem, stop: StoppingRule
) -> list[ShardingPlan]:
    """Returns the best plan that each proposer reaches within its share of the work."""
    if not hooks.proposers or not all(table.options for table in problem.tables):
        return []
    options, stop = search_space(catalog, problem), stop.share(TUNING.proposals_share)
    stop.count(_listing_work(problem))
    plans, available = [], room_for_shards(catalog.model.available, problem)
    for number, proposer in enumerate(hooks.proposers):
        share = stop.at_most(stop.work_left / (len(hooks.proposers) - number))
        trials = _Trials(catalog.model, available, hooks.partitioner, share)
        proposer.load(search_space=options, enumerator=catalog.model.enumerator)
        while proposal := proposer.propose():
            trials.partition(proposer, proposal)
            if share.is_met():
                break
        plans += trials.plans()
    return plans


def as_stock(
    catalog: Catalog, problem: Problem, stop: StoppingRule, below_ms: float
) -> list[ShardingPlan]:
    """Returns the plan of stock's default parts, if they reach one with a `max_rank` below this.

    A proposal that cannot fit or win is not partitioned, so this is far quicker than stock. It
    returns what is reached within a share of all the work.
    """
    stop = stop.step(stop.work * TUNING.stock_share)
    if _listing_work(problem) > stop.work / 2 or stop.is_met():
        return []
    stop.count(_listing_work(problem))
    options, world = search_space(catalog, problem), len(problem.ranks)
    times = {id(one): [shard.perf.total for shard in one.shards] for one in options}
    sums = {
        id(one): (sum(times[id(one)]) / world, sum(shard.storage.hbm for shard in one.shards))
        for one in options
    }
    longest = {key: max(some) for key, some in times.items()}
    room = sum(rank.storage[0] for rank in problem.ranks)
    available = room_for_shards(catalog.model.available, problem)
    trials = _Trials(catalog.model, available, GreedyPerfPartitioner(), stop, below_ms)
    # A greedy proposer only ever moves on to options that are slower by its own measure.
    proposers = (
        (UniformProposer(), None),
        (GreedyProposer(use_depth=False), "mean"),
        (GreedyProposer(), "longest"),
        (GridSearchProposer(), None),
    )
    for number, (proposer, rising) in enumerate(proposers):
        trials.stop = stop.share(1 / max(1, len(proposers) - 1 - number))
        proposer.load(search_space=options, enumerator=catalog.model.enumerator)
        while (proposal := proposer.propose()) and not trials.stop.is_met():
            mean, hbm = map(sum, zip(*(sums[id(one)] for one in proposal), strict=True))
            least = {"mean": mean, "longest": max(longest[id(one)] for one in proposal)}
            if rising and least[rising] >= trials.least_ms:
                break
            if hbm <= room and max(least.values()) < trials.least_ms:
                trials.partition(proposer, proposal)
            else:
                shards = sum(len(one.shards) + TUNING.shards_per_rank for one in proposal)
                trials.stop.count(TUNING.work_per_shard_proposed * shards)
                proposer.feedback(partitionable=False, plan=proposal)
    return trials.plans()


def _listing_work(problem: Problem) -> float:
    shards = sum(option.shard_count for table in problem.tables for option in table.options)
    return TUNING.work_per_shard_listed * shards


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
        size = shards + TUNING.shards_per_rank * available.world_size
        stop.count(TUNING.work_per_shard_partitioned * size + stop.rates.least_step)
        try:
            plan = self.partitioner.partition(proposal=proposal, storage_constraint=available)
        except PlannerError:
            proposer.feedback(partitionable=False, plan=proposal, storage_constraint=available)
        else:
            rating = NoopPerfModel(available).rate(plan)
            if rating < self.least_ms:
                self.best, self.least_ms = copy.deepcopy(plan), rating
                stop.count(TUNING.copy_factor * TUNING.work_per_shard_partitioned * shards)
            proposer.feedback(
                partitionable=True, plan=plan, perf_rating=rating, storage_constraint=available
            )
        reset_shard_rank(proposal)

    def plans(self) -> list[ShardingPlan]:
        return [to_sharding_plan(self.best, self.model.topology)] if self.best else []
