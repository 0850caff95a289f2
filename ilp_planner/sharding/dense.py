"""Sets aside each device's memory for the dense model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import Topology

from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.reserved import TracedStep
from ilp_planner.measure.features import Features
from ilp_planner.measure.job import Job
from ilp_planner.memory.reservation import (
    DEFAULT_MARGIN,
    FixedReservation,
    TracedStorageReservation,
)
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.sharding.workload import Workload
from ilp_planner.wording import format_bytes


@dataclass(frozen=True)
class DenseMemory:
    """A storage reservation, or None for TorchRec's default, and where it comes from, in words."""

    reservation: Any
    source: str


def dense_memory(
    job: Job,
    model: nn.Module,
    workload: Workload,
    optimizer: DenseOptimizer | None,
    batch_size: int,
) -> DenseMemory:
    """Traces a step on the batch with the most ids, on its own rank. Every rank calls this."""
    counts: Sequence[int] = list(map(_id_count, workload.features))
    most = job.gather(max(counts))
    tracer, batch = most.index(max(most)), workload.batches[counts.index(max(counts))]

    def trace() -> tuple[int, int, tuple[str, ...]] | str | None:
        if job.rank != tracer:
            return None
        traced = TracedStorageReservation((batch,), optimizer=optimizer or "adam")
        try:
            traced.reserve(Topology(job.ranks, "cpu"), batch_size, model)
        except InvalidInputError as error:
            return str(error)
        step = traced.traced_step
        return step.size, step.batch_bytes, step.recomputed

    found = job.gather(job.on_all(trace))[tracer]
    if not isinstance(found, tuple):
        words = (
            "reserved by TorchRec's default rule, since the model could not be traced on a batch"
        )
        return DenseMemory(None, f"{words}. {found}")
    size, batch_bytes, recomputed = found
    step = TracedStep(size, batch_bytes, optimizer, recomputed)
    return DenseMemory(
        FixedReservation(DEFAULT_MARGIN, 0, step),
        f"traced on the batch with the most ids: {format_bytes(size)} at a step's peak",
    )


def _id_count(features: Features) -> int:
    return sum(one.values().numel() for one in features.values())
