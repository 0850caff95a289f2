"""Plans a workload: in sharding groups, with its dense model, or its tables alone."""

from dataclasses import replace

from ilp_planner.planning.dense import Traced
from ilp_planner.planning.execution.plan import ModelExecutionPlan
from ilp_planner.planning.execution.whole_device import plan_whole_device
from ilp_planner.planning.groups import plan_groups
from ilp_planner.planning.pipeline import PlannedModel, plan_model
from ilp_planner.planning.request import search_for
from ilp_planner.planning.workload import Workload
from ilp_planner.problem.replicas import Grouping


def plan_workload(
    workload: Workload, grouping: Grouping | None
) -> tuple[PlannedModel, ModelExecutionPlan | None, tuple[str, ...]]:
    """Returns the plan, any execution plan, and the defaults that were used."""
    request, traced, execution = workload.request, Traced(workload), None
    if grouping:
        search = search_for(request)
        planned = plan_groups(traced.plain(request).request, grouping, search)
    elif traced.model:
        bare = replace(request, reservation=traced.bare)
        planned, execution = plan_whole_device(bare, traced.model)
    else:
        planned = plan_model(request, search_for(request))
    return planned, execution, (*workload.assumed, *traced.assumed)
