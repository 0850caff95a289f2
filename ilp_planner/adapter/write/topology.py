"""Takes each rank's own batch off a topology, since partitioners know only shards."""

import copy

from torchrec.distributed.planner.types import Topology

from ilp_planner.problem.data import Problem


def take_own_batch(available: Topology, problem: Problem) -> None:
    """Does it in place, and marks the topology so that it is not done twice."""
    for device, rank in zip(available.devices, problem.ranks, strict=True):
        device.storage.hbm, device.storage.ddr, _ = rank.storage
    available.is_for_shards_alone = True


def is_for_shards_alone(available: Topology) -> bool:
    return getattr(available, "is_for_shards_alone", False)


def room_for_shards(available: Topology, problem: Problem) -> Topology:
    take_own_batch(copied := copy.deepcopy(available), problem)
    return copied
