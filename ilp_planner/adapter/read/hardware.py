"""Reads the topology of a running job from its process group and its devices."""

import copy
import math
import socket
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torchrec.distributed.planner.types import CustomTopologyData, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.host_memory import host_bytes
from ilp_planner.costs.devices import Device, device_named
from ilp_planner.problem.conditions import BANDWIDTHS
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.validation import require_number
from ilp_planner.wording import format_apart

_BANDWIDTHS = {
    "hbm_mem_bw": "hbm_bandwidth",
    "intra_host_bw": "intra_host_bandwidth",
    "inter_host_bw": "inter_host_bandwidth",
    "hbm_to_ddr_mem_bw": "hbm_to_ddr_bandwidth",
}


def bandwidth_arguments(device: Device) -> dict[str, float]:
    """Returns the device's bandwidths as `Topology` takes them, in bytes a millisecond."""
    rates = {argument: getattr(device, name) for argument, name in _BANDWIDTHS.items()}
    return {argument: rate / 1000 for argument, rate in rates.items() if rate is not None}


def bandwidths_of(topology: Topology) -> dict[str, float]:
    """Returns the topology's bandwidths as `Conditions` has them, in bytes a second."""
    attributes = {n: f"{n}_bw" if "host" in n else f"{n}_mem_bw" for n in BANDWIDTHS}
    return {n: 1000.0 * float(getattr(topology, attribute)) for n, attribute in attributes.items()}


def detect_topology(
    pg: dist.ProcessGroup | None = None,
    *,
    compute_device: str | None = None,
    preset: str | None = None,
    ddr_reserve: float = 0.2,
    **overrides: Any,
) -> Topology:
    """Returns the group's ranks and hosts, with each device's real memory. Call it on every rank.

    The hosts and pods are those that TorchRec's runtime forms, from the variables of `torchrun` or
    MPI. It warns if such a host spans machines. DDR is the machine's memory or the tightest cgroup
    limit above the process, less the reserve, divided among the machine's ranks.

    Args:
        compute_device: `cuda`, `npu` or `cpu`. The default follows the group's backend.
        preset: A device name such as `h100`, for bandwidths, which are not measured.
        ddr_reserve: The share of each machine's memory that is kept from the tables.
        overrides: Any other argument of `Topology`.
    """
    if not dist.is_initialized():
        raise InvalidInputError("detect_topology needs torch.distributed.init_process_group first.")
    require_number("ddr_reserve", ddr_reserve, below=1)
    kind = compute_device or device_kind(str(dist.get_backend(pg)))
    mine = socket.gethostname(), _device_bytes(kind), int(host_bytes() * (1 - ddr_reserve))
    gathered: list[Any] = [None] * dist.get_world_size(pg)
    dist.all_gather_object(gathered, mine, group=pg)
    hosts, hbm, ddr = zip(*gathered, strict=True)
    sharing, world = Counter(hosts), dist.get_world_size()
    if len(hosts) < world:  # The job's other ranks use these machines' memory too.
        sharing |= Counter(dict.fromkeys(hosts, _runtime_hosts(world)["local_world_size"]))
    layout = _runtime_hosts(len(hosts))
    if "local_world_size" not in overrides:
        _warn_if_hosts_span_machines(hosts, layout["local_world_size"])
    sizes = {
        "hbm_cap": list(hbm),
        "ddr_cap": [size // sharing[h] for h, size in zip(hosts, ddr, strict=True)],
    }
    uneven = {
        name: some for name, some in sizes.items() if len(set(some)) > 1 and name not in overrides
    }
    arguments = {
        **layout,
        **{name: min(some) for name, some in sizes.items()},
        "custom_topology_data": CustomTopologyData(uneven, len(hosts)) if uneven else None,
        **(bandwidth_arguments(device_named(preset).among(world)) if preset else {}),
    }
    return Topology(len(hosts), kind, **{**arguments, **overrides})


def device_bytes_in_job(topology: Topology) -> int | None:
    """Returns the memory of this rank's accelerator, if it has one of the topology's kind."""
    kind = topology.compute_device
    runtime = getattr(torch, kind, None) if kind in ("cuda", "npu") else None
    return _device_bytes(kind) if runtime and runtime.is_available() else None


def within_devices(topology: Topology, by_rank: Sequence[int | None] = ()) -> Topology:
    """Returns the topology with no more HBM than the job's devices have, and warns of a change.

    Without each rank's size, this rank's stands for all, if the topology is even and for this job.
    """
    claimed = [device.storage.hbm for device in topology.devices]
    if not by_rank and dist.is_initialized() and len(set(claimed)) == 1:
        is_this_job = dist.get_world_size() % topology.world_size == 0
        by_rank = [device_bytes_in_job(topology)] if is_this_job else ()
    if len(by_rank) != len(claimed):
        by_rank = [min(filter(None, by_rank), default=None)] * len(claimed)
    real = [min(size, own or size) for size, own in zip(claimed, by_rank, strict=True)]
    if real == claimed:
        return topology
    rank = next(rank for rank, size in enumerate(real) if size < claimed[rank])
    warn(
        "The topology gives rank {} {} of HBM, and its device has {}, so the plan is for the "
        "devices' own memory. detect_topology() reads that.".format(
            rank, *format_apart(claimed[rank], real[rank])
        )
    )
    topology = copy.deepcopy(topology)
    for device, size in zip(topology.devices, real, strict=True):
        device.storage.hbm = size
    return topology


def room_within_devices(available: Topology, whole: Topology, reserved_share: float) -> Topology:
    """Does the same for what a reservation has left of the `whole` topology."""
    if (real := within_devices(whole)) is whole:
        return available
    available = copy.deepcopy(available)
    for left, claimed, own in zip(available.devices, whole.devices, real.devices, strict=True):
        left.storage.hbm -= math.ceil(
            (claimed.storage.hbm - own.storage.hbm) * (1 - reserved_share)
        )
    return available


def device_bytes_by_rank(topology: Topology, pg: dist.ProcessGroup) -> list[int | None]:
    """Every rank of the group calls this."""
    sizes = [device_bytes_in_job(topology)] * pg.size()
    if pg.size() > 1:
        dist.all_gather_object(sizes, sizes[0], group=pg)
    return sizes


def device_kind(backend: str) -> str:
    """A backend that serves any device, or none that was named, goes with the accelerator."""
    if "hccl" in backend:
        return "npu"
    if "gloo" in backend and "nccl" not in backend:
        return "cpu"
    return accelerator_kind()


def accelerator_kind() -> str:
    """Returns `cpu` if the machine has none."""
    if torch.cuda.is_available():
        return "cuda"
    return "npu" if hasattr(torch, "npu") and torch.npu.is_available() else "cpu"


def _runtime_hosts(ranks: int) -> dict[str, int]:
    try:
        return compat.runtime_hosts(ranks)
    except ValueError as error:
        if ranks < dist.get_world_size():  # A group that is no whole number of pods has none.
            return compat.runtime_hosts(ranks, pods=False)
        raise InvalidInputError(f"{error}. Check TORCHREC_RESOLVED_POD_SIZE.") from None


def _warn_if_hosts_span_machines(names: Sequence[str], local: int) -> None:
    for first in range(0, len(names), local):
        if (count := len(set(names[first : first + local]))) > 1:
            warn(
                f"TorchRec takes ranks {first} to {first + local - 1} of this group for one host, "
                f"and they are on {count} machines, so their traffic is priced too low. Check "
                "LOCAL_WORLD_SIZE, or give intra_host_bw."
            )
            return


def _device_bytes(kind: str) -> int:
    if kind == "cpu":
        return 0
    if kind == "npu" and not hasattr(torch, kind):
        try:
            import torch_npu  # noqa: F401
        except ImportError as error:
            raise InvalidInputError(
                f"Reading an NPU's memory needs torch-npu and Huawei's CANN ({error}). Install the "
                "npu extra, or build the Topology with hbm_cap yourself."
            ) from error
    runtime = getattr(torch, kind)
    return int(runtime.get_device_properties(runtime.current_device()).total_memory)
