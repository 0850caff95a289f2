"""Plans the whole device: tables, the dense model's activations, and what to recompute."""

import warnings
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.read.inputs import after_reservation
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.planner import ILPShardingPlanner, copy_with, request_of
from ilp_planner.memory import advice
from ilp_planner.memory.joint import Step, best_step, time_goal
from ilp_planner.memory.parameters import TUNING
from ilp_planner.memory.plan import ModelExecutionPlan, partitions_of, table_savings
from ilp_planner.memory.recomputing import DenseModel, DenseOption
from ilp_planner.memory.reservation import DEFAULT_MARGIN, ExtraBytes, FixedReservation
from ilp_planner.memory.tracing import StepOptions
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.request import Hooks, Request, search_for
from ilp_planner.problem.data import Plan, device_tier
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    OutOfTimeError,
    PlanningWarning,
)
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import PlanResult, exceeds
from ilp_planner.problem.validation import require_number, require_whole
from ilp_planner.problem.wording import format_apart
from ilp_planner.solver import stopping

DEFAULT_TFLOPS = 19.5
"""This is an A100's nominal rate in fp32."""


PlanTables = Callable[[Request, Sequence[Plan]], tuple[ShardingPlan, PlanResult]]
"""Makes the final plan for the tables, from a request and some plans to start from."""


def _through_pipeline(request: Request, starts: Sequence[Plan]) -> tuple[ShardingPlan, PlanResult]:
    planned = plan_model(request, search_for(request), Hooks(starts=starts))
    return planned.plan, planned.result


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

    The planner's `timeout_seconds` covers all of it. Without one, only the advice reads the
    clock, and ends 30 seconds after the start. The planner is left as it was.

    Args:
        args: The tuple of example inputs, at any batch size.
        extra_bytes, margin: As for `TracedStorageReservation`.
        dense_tflops: The rate of dense arithmetic, which sets the price of recomputing.
        batch_sizes: Those to try for the recommendation. By default, doublings and halvings.
        recommend: False skips the search for changes to the model and the cluster.
        options: `MemoryEstimator`'s: `dtype`, `optimizer` (the dense one), `autocast`, `inference`.
    """

    def plan_tables(request: Request, starts: Sequence[Plan]) -> tuple[ShardingPlan, PlanResult]:
        final = copy_with(planner, request.reservation, starts, request.timeout_seconds)
        plan = final.plan(module, sharders)  # A subclass may override this.
        assert final.result
        return plan, final.result

    with as_planner_errors():
        if not isinstance(planner, ILPShardingPlanner):
            raise InvalidInputError(
                "plan_execution needs an ILPShardingPlanner. With the stock planner, use "
                "TracedStorageReservation."
            )
        return plan_whole_device(
            request_of(planner, module, sharders),
            args,
            plan_tables,
            extra_bytes=extra_bytes,
            margin=margin,
            dense_tflops=dense_tflops,
            batch_sizes=batch_sizes,
            recommend=recommend,
            **options,
        )


def plan_whole_device(
    request: Request,
    args: Sequence[Any],
    plan_tables: PlanTables = _through_pipeline,
    *,
    extra_bytes: ExtraBytes = 0,
    margin: float = DEFAULT_MARGIN,
    dense_tflops: float = DEFAULT_TFLOPS,
    batch_sizes: Collection[int] | None = None,
    recommend: bool = True,
    **options: Any,
) -> ModelExecutionPlan:
    """Does the work of `plan_execution`, and raises the project's own errors."""
    require_number("dense_tflops", dense_tflops, low=1e-6)
    for size in batch_sizes or ():
        require_whole("Each of batch_sizes", size, low=1)
    timeout, budget = request.timeout_seconds, search_for(request).stop
    deadline = budget.deadline
    deadline.keep_back(TUNING.spare_share, 0)
    bare = FixedReservation(margin, extra_bytes)
    request = replace(request, reservation=bare)
    dense = DenseModel(request.module, args, StepOptions(**options), dense_tflops)
    choices, step = _best_option(request, dense, budget, TUNING.tracing_share)
    if step is None and dense.is_cut_short:
        choices, step = _best_option(request, dense, budget, 1)
        if step is None and dense.is_cut_short:
            raise deadline.error("tracing the sets of submodules to recompute")
    _check_dense_fits(request, choices[-1])
    untried = ["some sets of submodules to recompute"] * dense.is_cut_short
    spent = deadline.seconds_spent if timeout else 0.0
    dense.settle_on(choices)
    if timeout and spent > timeout:
        warnings.warn(
            f"Tracing took {spent:.0f} s, which is over timeout_seconds={timeout:g}. A trace is "
            "slow if it has steps for each sample, as in pad_sequence but not to_padded_dense.",
            PlanningWarning,
            stacklevel=3,
        )
    chosen = step.dense if step else choices[-1]

    final = replace(request, reservation=bare.beside(chosen.step))
    starts = [step.plan] if step else []
    try:
        seconds = timeout and _seconds(deadline, timeout * TUNING.final_share)
        plan, result = plan_tables(replace(final, timeout_seconds=seconds), starts)
    except (OutOfTimeError, PlannerError) as error:
        if not timeout or not isinstance(error.__cause__ or error, OutOfTimeError):
            raise
        seconds = _seconds(deadline, timeout)  # The plan comes before any advice.
        plan, result = plan_tables(replace(final, timeout_seconds=seconds), starts)
    step_ms = (
        PlanLoads(result.problem, result.placements).value(time_goal(request)) + chosen.total_ms
    )
    rate = request.batch_size * len(result.rank_loads) / step_ms * 1000 if step_ms else 0.0
    now = Step(chosen, result.placements, step_ms, step.bound_ms if step else 0.0, rate)
    # The final plan may take options that no trial has, such as finer cache factors. It can then
    # beat the joint bound, and the changes are held against the joint solve itself.
    base = step if step and exceeds(step.bound_ms, step_ms) else now
    # A user's enumerator is tied to its batch size and topology, so nothing else can be priced.
    varies = request.enumerator is None
    others = advice.Trials(dense, budget, spent / len(dense.traced))
    kept = others.seconds_for_changes() if recommend else 0.0
    trials = advice.try_batch_sizes(request, others, now, batch_sizes if varies else (), kept)
    changes = advice.recommend(request, others, base, result) if varies and recommend else []
    partitions = partitions_of(result, chosen, bare.extra_by_rank(len(result.rank_loads)))
    return ModelExecutionPlan(
        plan=plan,
        result=result,
        partitions=partitions,
        checkpoint_points=list(chosen.points),
        memory_savings={**table_savings(result), "checkpointing": choices[0].size - chosen.size},
        estimated_peak_memory_mb=max(
            sum(p.bytes_by_purpose.values()) - p.bytes_by_purpose["margin"] for p in partitions
        )
        / 2**20,
        batch_size=request.batch_size,
        step_ms=step_ms,
        recommended_batch_size=advice.best_batch_size(trials, request.batch_size),
        batch_trials=trials,
        optimization_recommendations=changes,
        untried=untried + list(dict.fromkeys(others.untried)),
        dense_assumptions=dense_words(StepOptions(**options), dense_tflops),
    )


def dense_words(step: StepOptions, tflops: float) -> str:
    optimizer = step.optimizer or "sgd"
    name = optimizer if isinstance(optimizer, str) else "of the user's own"
    words = ["inference" if step.inference else f"optimizer {name}"]
    words += ["autocast"] * bool(step.autocast) + [f"in {step.dtype}"] * bool(step.dtype)
    return f"traced, {', '.join(words)}, timed at {tflops:g} TFLOP/s"


def _best_option(
    request: Request, dense: DenseModel, budget: stopping.StoppingRule, tracing_share: float
) -> tuple[list[DenseOption], Step | None]:
    deadline = budget.deadline
    choices = dense.options(request.batch_size, request.topology, deadline.part(tracing_share))
    stop = stopping.StoppingRule(budget.work, deadline.part(0.5))
    return choices, best_step(request, choices, stop, request.solver)


def _seconds(deadline: stopping.Deadline, most: float) -> float:
    """A plan is still made if tracing alone, which cannot be cut short, has used up the time."""
    return max(min(most, deadline.seconds_left), min(most, 1.0))


def _check_dense_fits(request: Request, least: DenseOption) -> None:
    tier = device_tier(request.topology.compute_device)
    tightest = min(
        after_reservation(request).devices, key=lambda device: getattr(device.storage, tier)
    )
    if least.size > (room := getattr(tightest.storage, tier)):
        needs, has = format_apart(least.size, max(0, room))
        raise NoPlanError(
            f"The dense model does not fit: at batch size {request.batch_size} it needs {needs} of "
            f"{tier.upper()} with the best recomputation found, and rank {tightest.rank} "
            f"has {has}. Lower the batch size, or use autocast."
        )
