"""A storage reservation from a trace of the dense model, for our planner and the stock one."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import Storage, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.recomputed import recomputed_by
from ilp_planner.adapter.read.reserved import TracedStep
from ilp_planner.memory.estimator import MemoryEstimate, estimate_of, trace_batch
from ilp_planner.memory.tracing import StepOptions
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number

DEFAULT_MARGIN = 0.05
ExtraBytes = int | Sequence[int] | Mapping[int, int]
"""One size for every rank, a list with one for each, or sizes under some ranks."""


def dense_bytes(estimate: MemoryEstimate, world_size: int) -> dict[str, int]:
    """Splits the peak by purpose. On several ranks, DDP's buckets hold the gradients again."""
    fixed = estimate.parameter_bytes + estimate.optimizer_bytes
    gradients = min(estimate.gradient_bytes, estimate.peak_bytes - fixed)
    return {
        "dense_parameters": estimate.parameter_bytes,
        "dense_gradients": gradients + (estimate.gradient_bytes if world_size > 1 else 0),
        "dense_optimizer": estimate.optimizer_bytes,
        "activations": estimate.peak_bytes - fixed - gradients,
    }


class FixedReservation(compat.Reservation):
    """Reserves a share of each device, so many bytes more, and a traced step of the dense model."""

    def __init__(
        self, margin: float, extra_bytes: ExtraBytes, step: TracedStep | None = None
    ) -> None:
        require_number("margin", margin, below=1)
        sizes = list(extra_bytes.values()) if isinstance(extra_bytes, Mapping) else extra_bytes
        for size in sizes if isinstance(sizes, Sequence) else [sizes]:
            require_number("extra_bytes", size)
        super().__init__(margin)
        self._margin, self._extra_bytes = margin, extra_bytes
        self.traced_step = step or TracedStep()

    def beside(self, step: TracedStep) -> "FixedReservation":
        return FixedReservation(self._margin, self._extra_bytes, step)

    def extra_by_rank(self, world_size: int) -> list[int]:
        extra = self._extra_bytes
        if isinstance(extra, Mapping):
            return [int(extra.get(rank, 0)) for rank in range(world_size)]
        sizes = list(extra) if isinstance(extra, Sequence) else [extra] * world_size
        if len(sizes) != world_size:
            raise InvalidInputError(f"extra_bytes has {len(sizes)} sizes for {world_size} ranks.")
        return [int(size) for size in sizes]

    def reserve(self, topology: Topology, *_: Any, **__: Any) -> Topology:
        tier = device_tier(topology.compute_device)
        reserved, extras = copy.deepcopy(topology), self.extra_by_rank(topology.world_size)
        for device, extra in zip(reserved.devices, extras, strict=True):
            usable = int((1 - self._margin) * getattr(device.storage, tier))
            setattr(device.storage, tier, usable - self.traced_step.size - extra)
        dense = Storage(**{"hbm": 0, "ddr": 0, tier: self.traced_step.size + max(extras)})
        compat.record_reservation(self, reserved, dense)
        return reserved


class TracedStorageReservation(FixedReservation):
    """Reserves the dense model's traced peak at the planner's batch size, and a margin.

    It works in the stock planner too. On several ranks it counts the dense gradients once more,
    for DDP's buckets.

    Args:
        args: The tuple of example inputs, at any batch size.
        extra_bytes: For what lives outside the model, on every rank, or in a list or dict by rank.
        margin: The share of each device kept for the allocator and the communication library.
            The default is a guess, and not a measurement.
        options: `MemoryEstimator`'s, such as `optimizer`, `autocast` and `checkpoint_points`.

    Attributes:
        estimate: The `MemoryEstimate` of the last reservation.
    """

    def __init__(
        self,
        args: Sequence[Any],
        *,
        extra_bytes: ExtraBytes = 0,
        margin: float = DEFAULT_MARGIN,
        **options: Any,
    ) -> None:
        super().__init__(margin, extra_bytes)
        self._points = tuple(options.pop("checkpoint_points", ()))
        self._args, self._options = args, options
        self.estimate: MemoryEstimate | None = None

    def reserve(
        self,
        topology: Topology,
        batch_size: int,
        module: nn.Module,
        sharders: Any = None,
        constraints: Any = None,
    ) -> Topology:
        step = StepOptions(**self._options)
        trace = trace_batch(module, self._args, step, batch_size, self._points)
        self.estimate = estimate_of(trace)
        size = sum(dense_bytes(self.estimate, topology.world_size).values())
        recomputed = *recomputed_by(module), *self._points
        self.traced_step = TracedStep(size, trace.batch_bytes, step.optimizer, recomputed)
        return super().reserve(topology)
