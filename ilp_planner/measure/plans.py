"""Runs real steps of a plan, and holds them against the prediction."""

import math
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import count, cycle, islice
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardedModule, ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.hardware import detect_topology
from ilp_planner.adapter.read.tables import find_tables
from ilp_planner.adapter.write.attached import attached_profile
from ilp_planner.adapter.write.saved import saved_sharding_plan
from ilp_planner.analysis.repricing import doubts_of, repriced_result
from ilp_planner.costs.measurement import Measurement, measurement_of
from ilp_planner.files.profiles import ProfileLike, as_profile
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.measure.features import Features, demand_in, features_by_module
from ilp_planner.measure.job import Job, join, typical
from ilp_planner.measure.parameters import TUNING
from ilp_planner.measure.stand_ins import stand_in_batch, stand_in_step
from ilp_planner.measure.steps import ShardedStep, copies_of
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Placement, Plan, Problem, choices_of, chosen_kernels
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import DEFAULT_MEASURED_STEPS
from ilp_planner.problem.validation import require_whole
from ilp_planner.wording import format_list, plural


def measure_plan(
    plan: ShardingPlan | PlanResult | PathLike,
    model: nn.Module | None = None,
    sharders: Sequence[Any] | None = None,
    batches: Iterable[Any] | None = None,
    *,
    profile: ProfileLike | None = None,
    steps: int = DEFAULT_MEASURED_STEPS,
    pg: dist.ProcessGroup | None = None,
) -> Measurement:
    """Times real steps of a plan, whole and by phase and rank. Call it on every rank of the job.

    It shards copies of the tables, so the model is left as it was, and the devices need room.

    The `corrected_profile` scales lookups and collectives by their phases, and then both so that
    this plan's step is predicted. One plan cannot correct the ratio between two collectives, and a
    few steps do not warm a UVM cache as training does.

    Args:
        plan: From any planner. A `PlanResult` or a plan file needs no model and no batches: tables
            of the same shapes and random ids then stand in for them.
        model: The unsharded model. Only its tables run.
        batches: This rank's batches: each a `KeyedJaggedTensor`, or a container of them.
        profile: What to predict by. The default is what a `ShardingPlan` was made with. A
            `PlanResult` or a plan file has only its own `step_ms`.
    """
    job = join(pg, "measure_plan")
    with torch.enable_grad():
        if model is None and batches is None and not isinstance(plan, ShardingPlan):
            return _measure_stand_ins(job, plan, profile, steps)
        return _measure_model(job, plan, model, sharders, batches, profile, steps)


def _result(job: Job, plan: PlanResult | PathLike) -> PlanResult:
    if not isinstance(plan, PlanResult | str | os.PathLike):
        raise InvalidInputError(
            f"plan must be a ShardingPlan, a PlanResult or a path, not {plan!r}."
        )
    result = plan if isinstance(plan, PlanResult) else job.from_first(lambda: load_plan(plan))
    wanted = len(result.problem.ranks), result.problem.ranks_per_host
    if wanted != (job.ranks, job.ranks_per_host):
        raise InvalidInputError(
            f"The plan is for {plural(wanted[0], 'rank')}, {wanted[1]} to a host, and this job has "
            f"{job.ranks}, {job.ranks_per_host} to a host. Start a job of the plan's size, "
            "with torchrun or another launcher."
        )
    return result


def _measure_stand_ins(
    job: Job, plan: PlanResult | PathLike, given: ProfileLike | None, steps: int
) -> Measurement:
    require_whole("steps", steps, low=1)
    profile = job.from_first(lambda: as_profile(given))
    result, rng = repriced_result(_result(job, plan), profile), np.random.default_rng(job.rank)
    warn(*_cold_caches((result.problem, result.placements)))
    if not profile and (priced_by := result.problem.step_model):
        warn(*_other_devices(job, result.problem.device, priced_by.profile))
    batches = (stand_in_batch(result.problem, rng) for _ in count())
    times = _time(job, stand_in_step(job, result), batches, steps)
    priced = (result.problem, result.placements) if result.problem.step_model else None
    return measurement_of(times[0], steps, times[1], priced, profile)


def _measure_model(
    job: Job,
    plan: ShardingPlan | PlanResult | PathLike,
    model: nn.Module | None,
    sharders: Sequence[Any] | None,
    batches: Iterable[Any] | None,
    given: ProfileLike | None,
    steps: int,
) -> Measurement:
    """Every rank checks its own inputs before any starts a step, so that none is left waiting."""
    require_whole("steps", steps, low=1)
    if model is None or batches is None:
        raise InvalidInputError(
            "Give measure_plan both the model and its batches. Only a PlanResult or a plan file "
            "can be measured with neither."
        )
    if any(isinstance(child, ShardedModule) for child in model.modules()):
        raise InvalidInputError(
            "The model is sharded already, and steps would change its weights. Call measure_plan "
            "before DistributedModelParallel, or with a copy of the model on the meta device."
        )
    sharders = list(get_default_sharders() if sharders is None else sharders)
    profile = job.from_first(lambda: as_profile(given) or attached_profile(plan))
    result = None if isinstance(plan, ShardingPlan) else _result(job, plan)
    sharding = saved_sharding_plan(result, {}) if result else plan
    tables = list(find_tables(model, sharders, {}).values())
    wanted = 2 * steps + TUNING.warm_steps
    features = job.on_all(lambda: features_by_module(tables, batches, wanted))
    request = Request(
        module=model,
        sharders=sharders,
        topology=_topology(job, sharding),
        reservation=FixedPercentageStorageReservation(0),
        profile=profile,
        **demand_in(tables, features),
    )
    priced = job.from_first(lambda: _priced(job, request, sharding))
    warn(*_cold_caches(priced))
    if not profile and result and result.problem.step_model:
        warn(*_other_ids(result.problem, priced[0]))
        priced = result.problem, result.placements
    step = ShardedStep(job, copies_of({t.path: t.module for t in tables}), sharding, sharders)
    times = _time(job, step, cycle(features), steps)
    return measurement_of(
        times[0], steps, times[1], priced if priced[0].step_model else None, profile
    )


def _cold_caches(priced: tuple[Problem, Plan]) -> Iterator[str]:
    if cached := [t.full_name for t, o, _ in choices_of(*priced) if o.cache_factor is not None]:
        yield (
            f"The caches of {format_list(cached)} miss more than in training while they are cold, "
            "and less if batches repeat. So their lookups, and a profile that is corrected by "
            "them, may be well off. Give many different batches, and more steps."
        )


def _other_devices(job: Job, planned: str, profile: str) -> Iterator[str]:
    if planned != job.device.type:
        yield (
            f"The plan is for {planned} devices, and this job has {job.device.type} ones. The "
            f"prediction is the plan's own, by the profile {profile}. Give this cluster's instead."
        )


def _other_ids(planned: Problem, run: Problem) -> Iterator[str]:
    ids = {table.full_name: table.demand.ids for table in run.tables if table.demand}
    if unlike := [
        table.full_name
        for table in planned.tables
        if table.demand
        and not math.isclose(table.demand.ids, ids[table.full_name], rel_tol=TUNING.like_planned)
    ]:
        yield (
            f"The prediction is the plan's own, and these batches have another number of ids for "
            f"{format_list(unlike)}. Give the profile, to predict for these batches."
        )


def _topology(job: Job, plan: ShardingPlan) -> Topology:
    """A plan for `cuda` that runs on CPUs is still priced from what TorchRec offers on `cuda`."""
    found = detect_topology(job.pg)
    specs = (entry.sharding_spec for part in plan.plan.values() for entry in part.values())
    kinds = {shard.placement.device().type for spec in specs if spec for shard in spec.shards}
    if job.device.type != "cpu" or "cuda" not in kinds:
        return found
    return Topology(job.ranks, "cuda", **compat.runtime_hosts(job.ranks))


def _priced(job: Job, request: Request, plan: ShardingPlan) -> tuple[Problem, Plan]:
    """Prices the plan for the batches that are run, which may differ from what was planned for."""
    catalog = catalog_of(request)
    checked = check_plan(catalog, problem_of(request, catalog), plan, ())
    if checked.plan is None:
        raise InvalidInputError(
            f"The plan is not for this model and this job: {format_list(checked.faults, 4)}."
        )
    chosen = tuple(
        replace(t, options=(o,)) for t, o, _ in choices_of(checked.problem, checked.plan)
    )
    problem = replace(checked.problem, tables=chosen, device=job.device.type)
    warn(*doubts_of(request.profile, problem, chosen_kernels(checked.problem, checked.plan)))
    return problem, tuple(Placement(0, at.ranks) for at in checked.plan)


def _time(
    job: Job, step: ShardedStep, batches: Iterator[Features], steps: int
) -> tuple[float, list[list[float]]]:
    """Returns the time of a whole step, and each rank's time for each phase."""
    inputs = map(step.distribute, batches)
    whole = [
        job.slowest_ms(partial(step.run, one), 1)
        for one in islice(inputs, TUNING.warm_steps + steps)
    ]
    phases = [step.time_phases(one) for one in islice(inputs, steps)]
    return typical(whole[TUNING.warm_steps :]), job.gather(typical(phases))
