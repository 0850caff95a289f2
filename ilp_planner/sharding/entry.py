"""The one call that takes the place of `DistributedModelParallel`. Every rank runs through it."""

import inspect
import random
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from ilp_planner.files.text import PathLike
from ilp_planner.integration.planner import ILPShardingPlanner
from ilp_planner.measure.job import Job
from ilp_planner.planning.pipeline import PlannedModel
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.validation import require_number
from ilp_planner.sharding.choosing import new_plan
from ilp_planner.sharding.inputs import find_inputs
from ilp_planner.sharding.joining import join_job
from ilp_planner.sharding.progress import quieting_torchrec, say
from ilp_planner.sharding.start import Start, read_start, reused_plan
from ilp_planner.sharding.wrapping import additions_for, declaring_optimizers, wrap
from ilp_planner.wording import suggest


def shard_model(
    model: nn.Module,
    batches: Iterable[Any],
    sharders: Sequence[Any] | None = None,
    *,
    folder: PathLike | None = None,
    previous: PlanResult | ShardingPlan | PathLike | None = None,
    seconds: float = 180,
    device: torch.device | str | None = None,
    **options: Any,
) -> DistributedModelParallel:
    """Measures the job, races a few plans, and returns the model sharded under the fastest.

    Call it on every rank, in place of `DistributedModelParallel`. Whatever the plan, each table is
    trained by its declared optimizer, and each collection's output is in its own order. Bad input
    raises the same `PlanningError` on every rank.

    Args:
        batches: This rank's sample batches, as a list or a data loader. It reads up to 16, which a
            one-pass iterator then lacks. Each is a `KeyedJaggedTensor`, or holds one with all
            features of each collection.
        sharders: The default is TorchRec's.
        folder: Rank 0 keeps `plan.json`, `profile.json` and `report.html` there, and a restart
            goes on from them.
        previous: A plan, a plan file, or another job's folder, log or checkpoint, whose state must
            still load.
        seconds: About how long to calibrate the cluster and race plans. Planning comes on top.
            With 0, nothing is timed.
        device: The default is this rank's accelerator, or the CPU under gloo.
        options: Any keyword of `ILPShardingPlanner`, which comes before what is found out here.
            Those of rank 0 count.
    """
    job = join_job(device)
    job.on_all(lambda: _check_arguments(sharders, seconds, options))
    sharders = list(get_default_sharders() if sharders is None else sharders)
    seconds = job.from_first(lambda: seconds)
    with _keeping_generators(job), quieting_torchrec(), torch.enable_grad():
        inputs = find_inputs(job, model, batches, sharders, options)
        start = job.on_first(lambda: read_start(inputs, folder, previous))
        additions = additions_for(inputs.tables, job.from_first(lambda: start.inherited))
        with declaring_optimizers(inputs.tables):
            planned: Any = job.on_first(lambda: reused_plan(inputs, start))
            if job.from_first(lambda: planned is None):
                planned = new_plan(inputs, start, additions, seconds)
    plan = job.from_first(lambda: planned.plan)
    with declaring_optimizers(inputs.tables):
        sharded = wrap(job, model, sharders, inputs.tables, plan, additions)
    job.on_first(lambda: _conclude(start, planned))
    return sharded


def _conclude(start: Start, planned: PlannedModel) -> None:
    """A plan is saved only once the model is sharded, so that no restart reuses one that fails."""
    if planned.result.job:
        start.folder.keep_plan(planned.result)
        say(planned.result.job.outcome)
    elif start.saved:
        say(f"Reused the plan in {start.saved.source}, and timed nothing.")


def _check_arguments(sharders: Any, seconds: float, options: dict[str, Any]) -> None:
    if not isinstance(sharders, Iterable | None):
        raise InvalidInputError(f"sharders must be a list, such as [{type(sharders).__name__}()].")
    require_number("seconds", seconds)
    known = [
        *(name for name in inspect.signature(shard_model).parameters if name != "options"),
        *inspect.signature(ILPShardingPlanner).parameters,
    ]
    for name in options.keys() - set(known):
        raise InvalidInputError(f"shard_model has no argument {name!r}. {suggest(name, known)}")


@contextmanager
def _keeping_generators(job: Job) -> Iterator[None]:
    """A data loader and a plan's steps draw random numbers, which training must not miss."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(job.accelerators, device_type=job.device.type):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
