"""`plan_2d`, which chooses the sharding groups of `DMPCollection` and plans one."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardingPlan

from ilp_planner.integration.collective import on_first_rank
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.planner import (
    ILPShardingPlanner,
    deliver,
    read_devices,
    request_to_plan,
)
from ilp_planner.planning.groups import plan_groups
from ilp_planner.planning.request import search_for
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.rating import GroupRating
from ilp_planner.problem.replicas import Grouping
from ilp_planner.problem.result import PlanResult
from ilp_planner.report import grids, text


@dataclass(frozen=True, repr=False)
class Plan2D:
    """The plan of one sharding group, which every group follows.

    Attributes:
        node_group_size: The ranks of a group that share a host.
        sync_ms: A step's share of the time to synchronise the groups.
        trials: The best plan found for each group size, the smallest first.
    """

    group_size: int
    node_group_size: int
    sync_ms: float
    plan: ShardingPlan
    result: PlanResult
    trials: tuple[GroupRating, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        """`DMPCollection`'s keywords. The plan is a copy, since that changes it in place."""
        replicas = self.result.problem.replicas
        assert replicas
        # Two paths to one module must not share entries, or their ranks would be mapped twice.
        entries = {path: copy.deepcopy(module) for path, module in self.plan.plan.items()}
        plan = copy.copy(self.plan)
        plan.plan = entries
        return {
            "plan": plan,
            "world_size": replicas.job_ranks,
            "sharding_group_size": self.group_size,
            "node_group_size": self.node_group_size,
            "use_inter_host_allreduce": replicas.contiguous,
        }

    def __repr__(self) -> str:
        table = text.as_string(grids.groups(self.trials))
        return f"{table}{text.chosen_group(self.result, self.trials)}\n{self.result!r}"


def plan_2d(
    planner: ILPShardingPlanner,
    module: nn.Module,
    sharders: Sequence[Any] | None = None,
    *,
    group_size: int | None = None,
    sync_every: int = 1,
    use_inter_host_allreduce: bool = False,
    pg: dist.ProcessGroup | None = None,
) -> Plan2D:
    """Plans each group size that divides the ranks, and returns the best, with a table of all.

    The planner's topology is the whole job, and its timeout covers all sizes. It is left as it was.
    Placement rules name the ranks of a group, and the result's bound is for its own size alone.

    Synchronising is priced as an all-reduce of the fullest rank's weights and optimizer state,
    divided by `sync_every`. Replicated tables are averaged in every step. That time counts in
    `objective_ms` and in limits, and not in `step_ms`, `max_rank_ms` or `critical_path_ms`.

    Args:
        group_size: Plan only this one. A `plan_loader`'s saved size is kept while it has a plan.
        sync_every: The steps from one `DMPCollection.sync()` to the next. Longer intervals change
            how the model learns, which is not priced.
        use_inter_host_allreduce: As in `DMPCollection`: a group is a run of neighbours. Otherwise
            groups are strided: of 32 ranks in groups of 8, one has ranks 0, 4, ... 28.
        pg: Plan on this group's first rank, and give every rank the plan or the error.
    """

    def work() -> Plan2D:
        request = request_to_plan(planner, module, sharders)
        grouping = Grouping(group_size, sync_every, use_inter_host_allreduce)
        planned = plan_groups(request, grouping, search_for(request))
        result, size = deliver(planner, planned), planned.request.topology.world_size
        own = next(trial for trial in planned.groups if trial.group_size == size)
        sync_ms = own.sync_ms or 0.0
        return Plan2D(size, own.node_group_size, sync_ms, planned.plan, result, planned.groups)

    with as_planner_errors():
        if not isinstance(planner, ILPShardingPlanner):
            raise InvalidInputError("plan_2d needs an ILPShardingPlanner, for the whole job.")
        planner = copy.copy(planner)
        if pg is None:
            return work()
        read_devices(planner, pg)
        return on_first_rank(work, pg)
