"""Plans the whole device: tables, the dense model's activations, and what to recompute."""

from collections.abc import Collection
from dataclasses import replace

from ilp_planner.adapter.read.inputs import after_reservation
from ilp_planner.memory.recomputing import DenseModel, DenseOption
from ilp_planner.planning.execution import advice
from ilp_planner.planning.execution.joint import Step, best_step, time_goal
from ilp_planner.planning.execution.plan import ModelExecutionPlan, partitions_of, table_savings
from ilp_planner.planning.pipeline import PlannedModel, plan_model
from ilp_planner.planning.request import Request, search_for
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.errors import (
    NoPlanError,
)
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import exceeds
from ilp_planner.problem.validation import require_whole
from ilp_planner.solver import stopping
from ilp_planner.solver.parameters import TUNING
from ilp_planner.wording import format_apart

_STAGE_SHARE = 1 / 3
"""Tracing and the final plan may each take this share of a timeout, and advice gets the rest."""


def plan_whole_device(
    request: Request,
    dense: DenseModel,
    batch_sizes: Collection[int] | None = None,
    recommend: bool = True,
) -> tuple[PlannedModel, ModelExecutionPlan]:
    """Does the work of `plan_execution`. The request has a `FixedReservation`, with no model."""
    for size in batch_sizes or ():
        require_whole("Each of batch_sizes", size, low=1)
    timeout, budget, bare = request.timeout_seconds, search_for(request).stop, request.reservation
    deadline = budget.deadline
    deadline.keep_back(TUNING.kept_share, 0)
    choices, step = _best_option(request, dense, budget, _STAGE_SHARE)
    if step is None and dense.is_cut_short:
        choices, step = _best_option(request, dense, budget, 1)
        if step is None and dense.is_cut_short:
            raise deadline.error("tracing the sets of submodules to recompute")
    _check_dense_fits(request, choices[-1])
    untried = ["some sets of submodules to recompute"] if dense.is_cut_short else []
    spent = deadline.seconds_spent if timeout else 0.0
    dense.settle_on(choices)
    chosen = step.dense if step else choices[-1]

    # Without a plan in hand, finding one comes before any advice.
    seconds = timeout and _seconds(deadline, timeout * _STAGE_SHARE if step else timeout)
    final = replace(request, reservation=bare.beside(chosen.step), timeout_seconds=seconds)
    planned = plan_model(final, search_for(final), [step.plan] if step else [])
    if timeout and spent > timeout:
        slow = (
            f"Tracing took {spent:.0f} s, which is over timeout_seconds={timeout:g}. A trace is "
            "slow if it has steps for each sample, as in pad_sequence but not to_padded_dense."
        )
        planned = replace(planned, findings=(slow, *planned.findings))
    result = planned.result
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
    return planned, ModelExecutionPlan(
        plan=planned.plan,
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
        dense_assumptions=dense.assumptions,
    )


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
