"""`plan_execution`, which plans the tables together with the dense model."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn

from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.planner import ILPShardingPlanner, deliver, request_to_plan
from ilp_planner.memory.recomputing import DEFAULT_TFLOPS, DenseModel
from ilp_planner.memory.reservation import DEFAULT_MARGIN, ExtraBytes, FixedReservation
from ilp_planner.memory.tracing import StepOptions
from ilp_planner.planning.execution.plan import ModelExecutionPlan
from ilp_planner.planning.execution.whole_device import plan_whole_device
from ilp_planner.problem.errors import InvalidInputError


def plan_execution(
    planner: ILPShardingPlanner,
    module: nn.Module,
    args: Sequence[Any],
    sharders: Sequence[Any] | None = None,
    *,
    extra_bytes: ExtraBytes = 0,
    margin: float = DEFAULT_MARGIN,
    dense_tflops: float = DEFAULT_TFLOPS,
    batch_sizes: Collection[int] | None = None,
    recommend: bool = True,
    **options: Any,
) -> ModelExecutionPlan:
    """Plans with a trace of the dense model in place of the planner's storage reservation.

    It trades the time to recompute activations against the HBM that this frees for tables. Two
    checkpoints do not save the sum of what each saves alone, so whole sets of submodules are
    traced, and CP-SAT picks one. Blocks that hold tables or running statistics are left out.

    The dense time is a rough estimate: the traced arithmetic, memory traffic and the gradients'
    all-reduce, with no overlap. The planner's `timeout_seconds` covers all of it, but cannot cut a
    trace short. The planner is left as it was.

    Args:
        args: The tuple of example inputs, at any batch size.
        extra_bytes: As for `TracedStorageReservation`.
        margin: As for `TracedStorageReservation`.
        dense_tflops: The rate of dense arithmetic, which sets the price of recomputing. The
            default is an A100's in fp32.
        batch_sizes: Those to try for the recommendation. By default, doublings and halvings.
        recommend: False skips the search for changes to the model and the cluster.
        options: `MemoryEstimator`'s: `dtype`, `optimizer` (the dense one), `autocast`, `inference`.
    """
    with as_planner_errors():
        if not isinstance(planner, ILPShardingPlanner):
            raise InvalidInputError(
                "plan_execution needs an ILPShardingPlanner. With the stock planner, use "
                "TracedStorageReservation."
            )
        planner = copy.copy(planner)
        request = request_to_plan(planner, module, sharders)
        dense = DenseModel(module, args, StepOptions(**options), dense_tflops)
        reserving = replace(request, reservation=FixedReservation(margin, extra_bytes))
        planned, execution = plan_whole_device(reserving, dense, batch_sizes, recommend)
        return replace(execution, result=deliver(planner, planned))
