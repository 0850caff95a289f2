"""The ranks that take timings together, and the one way in which anything is timed on them."""

import gc
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import torch.distributed as dist
from torchrec.distributed.planner.types import PlannerError

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.hardware import device_kind
from ilp_planner.adapter.read.host_memory import host_bytes
from ilp_planner.integration.collective import on_first_rank
from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.errors import InvalidInputError, PlanningError

T = TypeVar("T")


@dataclass(frozen=True)
class Job:
    """A process group and this rank's device. Every rank must call the same methods in turn.

    Attributes:
        ranks_per_host: The ranks that TorchRec's runtime takes for a host, which may be a pod.
        ranks_per_machine: The most ranks that have one host name.
        free_bytes: The least memory that any rank has for itself.
        devices: The name of each rank's device.
    """

    pg: Any
    device: torch.device
    rank: int
    ranks: int
    ranks_per_host: int
    ranks_per_machine: int
    free_bytes: int
    devices: tuple[str, ...] = ()

    @property
    def hosts(self) -> int:
        return self.ranks // self.ranks_per_host

    @property
    def accelerators(self) -> list[torch.device]:
        return [] if self.device.type == "cpu" else [self.device]

    def from_first(self, work: Callable[[], T]) -> T:
        """Does the work on the first rank, and returns its value, or raises its error, on all."""
        try:
            return on_first_rank(work, self.pg)
        except PlannerError as error:
            if isinstance(error.__cause__, PlanningError):
                raise error.__cause__ from None
            raise

    def on_first(self, work: Callable[[], T]) -> T:
        """Does the same, but only the first rank gets the value. No other may use what it gets."""
        box: list[Any] = [None]
        self.from_first(lambda: box.append(work()))
        return box[-1]

    def on_all(self, work: Callable[[], T]) -> T:
        """Does the work on every rank. If it fails on any, they all raise the first one's error."""
        failure: PlanningError | None = None
        cause = None
        try:
            value = work()
        except InvalidInputError as error:
            failure = InvalidInputError(f"On rank {self.rank}: {error}")
        except Exception as error:
            words = f"On rank {self.rank}: {type(error).__name__}: {error}"
            failure, cause = PlanningError(words), error
        if first := next(filter(None, self.gather(failure)), None):
            raise first from cause
        return value

    def gather(self, value: T) -> list[T]:
        """Returns each rank's value, on every rank."""
        return _gather(value, self.pg)

    def free_memory(self) -> None:
        """Frees discarded sharded modules, which have cycles of references."""
        gc.collect()
        gc.collect()  # Replicas become garbage only once the first pass has freed DDP's reducer.
        if self.accelerators:
            torch.get_device_module(self.device).empty_cache()

    def time_alone(self, work: Callable[[], T]) -> tuple[T, float]:
        """Returns the work's value and its milliseconds, from an idle device to an idle device."""
        runtime = torch.get_device_module(self.device)
        runtime.synchronize()
        start = time.perf_counter()
        value = work()
        runtime.synchronize()
        return value, (time.perf_counter() - start) * 1000

    def time_together(self, work: Callable[[], T]) -> tuple[T, float]:
        """Does the same, with all ranks starting at once."""
        dist.all_reduce(torch.zeros(1, device=self.device), group=self.pg)
        return self.time_alone(work)

    def most(self, value: float) -> float:
        """Returns the largest of the ranks' values, so that they all decide alike."""
        largest = torch.tensor([value], dtype=torch.float32, device=self.device)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.pg)
        return float(largest)

    def reduce(self, arrays: Sequence[Floats], operation: Any) -> None:
        """Replaces each array, in place, with its sum or its maximum over the ranks."""
        joined = torch.from_numpy(np.concatenate([one.ravel() for one in arrays])).to(self.device)
        dist.all_reduce(joined, operation, self.pg)
        for one, part in zip(arrays, joined.cpu().split([one.size for one in arrays]), strict=True):
            one[...] = part.numpy().reshape(one.shape)

    def slowest_ms(self, work: Callable[[], object], repeats: int) -> float:
        return typical([self.most(self.time_together(work)[1]) for _ in range(repeats)])


def typical(times: Any) -> Any:
    """Returns the lower quartile along the first axis, since disturbances only ever add time."""
    return np.quantile(times, 0.25, axis=0, method="lower").tolist()


def _gather(value: T, pg: Any) -> list[T]:
    found: list[Any] = [None] * dist.get_world_size(pg)
    dist.all_gather_object(found, value, group=pg)
    return found


def join(pg: Any, caller: str, kind: str | None = None) -> Job:
    """Every rank calls this. An accelerator is the one that the rank has set as its current.

    The `kind` of device is by default that of the group's backend.
    """
    if not dist.is_initialized():
        raise InvalidInputError(
            f"{caller} needs a process group. Call torch.distributed.init_process_group first, "
            "on every rank of the job."
        )
    pg, world = pg or dist.group.WORLD, dist.get_world_size()
    if (ranks := dist.get_world_size(pg)) != world:
        raise InvalidInputError(
            f"{caller} was given a group of {ranks} of the job's {world} ranks, and TorchRec forms "
            "its hosts from all of them. Give it the whole job, or start a job of that size."
        )
    kind, names = kind or device_kind(str(dist.get_backend(pg))), _gather(socket.gethostname(), pg)
    sharing = max(map(names.count, set(names)))
    device, free_bytes = torch.device("cpu"), host_bytes() // sharing
    if kind != "cpu":
        runtime = torch.get_device_module(kind)
        device = torch.device(kind, runtime.current_device())
        free_bytes = min(free_bytes, runtime.mem_get_info()[0])
    layout = compat.runtime_hosts(ranks)
    host = min(ranks, layout["local_world_size"] * layout.get("pod_size", 1))
    free, devices = zip(*_gather((free_bytes, str(device)), pg), strict=True)
    return Job(pg, device, dist.get_rank(pg), ranks, host, sharing, min(free), devices)
