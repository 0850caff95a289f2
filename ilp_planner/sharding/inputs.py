"""Finds out all that the planner is otherwise told: the cluster, the workload, the dense model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ilp_planner.adapter.read.hardware import detect_topology
from ilp_planner.adapter.read.tables import Constraints
from ilp_planner.costs.devices import Device, device_called
from ilp_planner.integration.planner import ILPShardingPlanner, request_of
from ilp_planner.measure.calibration import cluster_of
from ilp_planner.measure.features import Features
from ilp_planner.measure.job import Job
from ilp_planner.planning.request import Request
from ilp_planner.problem.diff import Shardings
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.job_record import Inherited
from ilp_planner.sharding.dense import DenseMemory, dense_memory
from ilp_planner.sharding.joining import Tables, agreed_tables
from ilp_planner.sharding.workload import planner_arguments, sample_workload


@dataclass(frozen=True)
class JobInputs:
    """A job as it was found. `features` are this rank's, and only rank 0 has the `arguments`.

    Attributes:
        arguments: Those of `ILPShardingPlanner`.
        own_constraints: The user's, without what was measured, or None if none were passed.
        preset: The kind of accelerator, if it is a known one.
        dense_source: Where the dense model's memory comes from, in words.
    """

    job: Job
    model: nn.Module
    sharders: Sequence[Any]
    tables: Tables
    features: Sequence[Features]
    arguments: Mapping[str, Any]
    own_constraints: Constraints | None
    preset: Device | None
    dense_source: str

    def planner(
        self, inherited: Inherited, previous: Shardings | None, **changes: Any
    ) -> tuple[ILPShardingPlanner, Request]:
        """Returns the planner with these changes to its arguments, and its request."""
        planner = ILPShardingPlanner(**{**self.arguments, **changes}, previous=previous)
        return planner, replace(
            request_of(planner, self.model, self.sharders),
            device=self.job.device.type,
            device_name=self.preset.name if self.preset else "",
            by_shard_model=True,
            dense_trained=frozenset(inherited.dense_trained),
        )


def find_inputs(
    job: Job,
    model: nn.Module,
    batches: Iterable[Any],
    sharders: Sequence[Any],
    options: dict[str, Any],
) -> JobInputs:
    """Every rank calls this. The user's `options` come before what is found."""
    constraints = options.get("constraints")
    tables = agreed_tables(job, model, sharders, constraints or {})
    workload = sample_workload(job, model, tables, batches)
    preset = device_called(cluster_of(job)["device"]) if job.accelerators else None
    detected = detect_topology(
        compute_device=job.device.type, preset=preset.name if preset else None
    )
    dense = DenseMemory(options.get("storage_reservation"), "reserved as storage_reservation says")
    if job.from_first(lambda: dense.reservation is None):
        size = job.from_first(lambda: options.get("batch_size") or workload.batch_size)
        optimizer = job.from_first(lambda: options.get("dense_optimizer"))
        dense = dense_memory(job, model, workload, optimizer, size)

    def arguments() -> dict[str, Any]:
        topology = options.get("topology") or detected
        if topology.world_size != job.ranks:
            raise InvalidInputError(
                f"The topology has {topology.world_size} ranks, and the job has {job.ranks}. Leave "
                "it out, to have it detected."
            )
        found = planner_arguments(job, tables, workload, options)
        return {**options, **found, "topology": topology, "storage_reservation": dense.reservation}

    found = job.on_first(arguments), constraints, preset, dense.source
    return JobInputs(job, model, sharders, tables, workload.features, *found)
