"""`plan_2d`, which chooses the sharding groups of `DMPCollection` and plans one."""

import copy
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import nn

from ilp_planner.adapter.write.attached import attach_profile
from ilp_planner.integration.collective import on_first_rank
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.planner import ILPShardingPlanner, hooks_of, read_devices, request_of
from ilp_planner.planning.groups import Grouping, Plan2D, plan_groups
from ilp_planner.planning.request import search_for
from ilp_planner.problem.errors import InvalidInputError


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

    Args:
        group_size: Plan only this one.
        sync_every: The steps from one `DMPCollection.sync()` to the next.
        use_inter_host_allreduce: As in `DMPCollection`: groups are contiguous, and not strided.
        pg: Plan on this group's first rank, and give every rank the plan or the error.
    """

    def work() -> Plan2D:
        request = request_of(planner, module, sharders)
        grouping = Grouping(group_size, sync_every, use_inter_host_allreduce)
        found = plan_groups(request, grouping, search_for(request), hooks_of(planner))
        attach_profile(found.plan, request.profile)
        return found

    with as_planner_errors():
        if not isinstance(planner, ILPShardingPlanner):
            raise InvalidInputError("plan_2d needs an ILPShardingPlanner, for the whole job.")
        planner = copy.copy(planner)
        if pg is None:
            return work()
        read_devices(planner, pg)
        return on_first_rank(work, pg)
