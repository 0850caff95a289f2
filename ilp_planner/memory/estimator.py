"""Estimates the dense model's memory from a trace, allocating nothing."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from ilp_planner.memory.inputs import batch_size_of
from ilp_planner.memory.tracing import StepOptions, Trace, trace_step
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_whole


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes that one step takes. Sharded modules count only by their outputs.

    Attributes:
        input_memory, intermediate_memory, output_memory: The bytes of each tensor, by its name.
            A view has no entry.
        total_bytes: Everything that the step ever holds, as if it were all live at once.
        peak_bytes: The most that is live at once.
    """

    input_memory: dict[str, int]
    intermediate_memory: dict[str, int] = field(repr=False)
    output_memory: dict[str, int]
    parameter_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    total_bytes: int
    peak_bytes: int


def estimate_of(trace: Trace) -> MemoryEstimate:
    def by_tensor(kind: str) -> dict[str, int]:
        return {
            found.name: found.size
            for found in trace.allocations
            if found.kind == kind and found.size
        }

    return MemoryEstimate(
        input_memory=by_tensor("input"),
        intermediate_memory=by_tensor("intermediate"),
        output_memory=by_tensor("output"),
        parameter_bytes=trace.total("parameter"),
        gradient_bytes=trace.total("gradient"),
        optimizer_bytes=trace.total("optimizer"),
        total_bytes=sum(found.size for found in trace.allocations),
        peak_bytes=trace.peak_bytes,
    )


def trace_batch(
    module: nn.Module, args: Sequence[Any], step: StepOptions, size: int, points: Sequence[str]
) -> Trace:
    require_whole("batch_size", size, low=1)
    if not batch_size_of(args):
        raise InvalidInputError("No example input has a batch dimension to resize.")
    return trace_step(module, args, step, size, points)


class MemoryEstimator:
    """Traces a forward and a backward pass on fake tensors. The model may be real or on `meta`.

    Embedding collections are stood in for by outputs of the right shape. Values that follow from
    the example inputs and the model's buffers are computed, from tensors of up to 256 MiB, so
    `.item()`, masks and jagged operators work. `loss.item()` gives NaN.

    `args` is the tuple of example inputs. Give real ids and lengths, with your longest histories.
    To resize it, keyed and jagged tensors go by their samples, lengths or offsets along with the
    tensor that they divide, and any other tensor or array if its dimension 0 is the batch. The
    first keyed input gives the example's batch size, or else the first input does. Containers are
    copied, and Python numbers stay as they are.

    Every method also takes these keywords.

    Keyword Args:
        optimizer: A name such as "adam", or what builds an optimizer from a list of parameters.
        inference: True for a forward pass alone, in eval mode and without gradients. Otherwise
            training is traced, whichever mode the model is in.
        autocast: A dtype to autocast the forward pass to. True means bfloat16.
        checkpoint_points: The submodules to recompute.
    """

    def __init__(self, dtype: torch.dtype | None = None) -> None:
        """With `dtype`, floating-point parameters and inputs are counted as of that type."""
        self.dtype = dtype

    def _estimate(
        self,
        module: nn.Module,
        args: Sequence[Any],
        *,
        checkpoint_points: Sequence[str] = (),
        **options: Any,
    ) -> MemoryEstimate:
        step = StepOptions(self.dtype, **options)
        return estimate_of(trace_step(module, args, step, None, checkpoint_points))

    def estimate(self, module: nn.Module, args: Sequence[Any], **options: Any) -> MemoryEstimate:
        """Counts every tensor as live, so `peak_bytes` is `total_bytes`: an upper limit."""
        found = self._estimate(module, args, **options)
        return dataclasses.replace(found, peak_bytes=found.total_bytes)

    def estimate_with_lifetime(
        self, module: nn.Module, args: Sequence[Any], **options: Any
    ) -> MemoryEstimate:
        """Finds the true peak, with each tensor freed when the step would free it."""
        return self._estimate(module, args, **options)

    def estimate_batch(
        self, module: nn.Module, args: Sequence[Any], batch_size: int, **options: Any
    ) -> MemoryEstimate:
        """Finds the true peak with the example's samples repeated up to this batch size."""
        points = options.pop("checkpoint_points", ())
        step = StepOptions(self.dtype, **options)
        return estimate_of(trace_batch(module, args, step, batch_size, points))
