"""The TorchRec objects that say what there is to plan."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import PlannerError, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.demand import Traffic
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.tables import Constraints, TableKey
from ilp_planner.problem.replicas import Replicas


@dataclass(frozen=True, kw_only=True)
class ModelSettings:
    """What the user says of a model, beyond what the stock planner is told.

    Attributes:
        ascend_range: Keep to what Rec SDK Torch documents.
        keep_training: Offer no option that changes what a declared optimizer learns.
        dense_optimizer: What trains the replicated tables, if that is known.
        traffic: What the ids of some tables are like.
    """

    ascend_range: bool = False
    keep_training: bool = True
    dense_optimizer: DenseOptimizer | None = None
    traffic: Traffic = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class ModelInputs(ModelSettings):
    """A model, and the arguments that the stock planner has too.

    Attributes:
        enumerator: The user's own, or None for TorchRec's default.
        device: The kind of device that runs the plan, if it is priced as another kind.
        index_dedup: Price sequence tables as if their sharder had `use_index_dedup`.
        replicas, job: They are given if `topology` is one sharding group of that larger one.
        by_shard_model: `shard_model` runs the plan. It gives replicas their declared optimizers,
            and puts each collection's output in order.
        dense_trained: The replicas that it leaves to the dense optimizer all the same.
    """

    module: nn.Module
    sharders: Sequence[Any]
    topology: Topology
    batch_size: int
    constraints: Constraints
    reservation: Any
    enumerator: Any = None
    device: str | None = None
    index_dedup: bool = False
    replicas: Replicas | None = None
    job: Topology | None = None
    by_shard_model: bool = False
    dense_trained: Collection[TableKey] = ()


def one_group(job: Topology, replicas: Replicas) -> Topology:
    """Returns a sharding group. Each rank has the least memory of those that hold its shards."""
    node, host = map(replicas.group_neighbours, (job.local_world_size, compat.host_size(job)))
    group = compat.resized(job, replicas.group_size, node, host)
    for device, copies in zip(group.devices, replicas.members.T, strict=True):
        for tier in vars(device.storage):
            setattr(
                device.storage, tier, min(getattr(job.devices[r].storage, tier) for r in copies)
            )
    return group


def after_reservation(inputs: ModelInputs) -> Topology:
    """Returns the topology, less what the storage reservation sets aside."""
    if inputs.replicas and inputs.job:
        whole = replace(inputs, topology=inputs.job, replicas=None)
        return one_group(after_reservation(whole), inputs.replicas)

    def reserve(topology: Topology) -> Topology:
        return inputs.reservation.reserve(
            topology=topology,
            batch_size=inputs.batch_size,
            module=inputs.module,
            sharders=list(inputs.sharders),
            constraints=dict(inputs.constraints) or None,
        )

    sizes = [device.storage.hbm for device in inputs.topology.devices]
    try:
        return reserve(inputs.topology)
    except PlannerError:
        if sizes[0] == max(sizes):
            raise
    # The stock reservation gives up if rank 0 has no room, though it accepts that of any other.
    largest = sizes.index(max(sizes))
    return _swapped_with_first(reserve(_swapped_with_first(inputs.topology, largest)), largest)


def _swapped_with_first(topology: Topology, rank: int) -> Topology:
    topology = copy.deepcopy(topology)
    first, other = topology.devices[0], topology.devices[rank]
    first.storage, other.storage = other.storage, first.storage
    return topology
