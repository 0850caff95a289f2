"""Runs a training step on fake tensors, and records every allocation."""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.autograd.graph import get_gradient_edge
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from ilp_planner.adapter.read.batches import map_leaves
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer, builder_of
from ilp_planner.memory.as_on_cpu import as_on_cpu
from ilp_planner.memory.checkpoints import apply_checkpoints
from ilp_planner.memory.failures import forward_frames, frames_of, trace_failure
from ilp_planner.memory.inputs import fake_leaves
from ilp_planner.memory.shapes import run_operation
from ilp_planner.memory.standins import StandIn, fake_module, named_tensors
from ilp_planner.memory.values import Values, tensors_in
from ilp_planner.problem.errors import InvalidInputError, PlanningWarning

_ATEN = torch.ops.aten
_IN_PLACE = {
    _ATEN.index_add.default: _ATEN.index_add_.default,
    _ATEN.index_put.default: _ATEN.index_put_.default,
    _ATEN.scatter_add.default: _ATEN.scatter_add_.default,
    _ATEN.masked_scatter.default: _ATEN.masked_scatter_.default,
}
"""The gradient of an indexing step fills fresh zeros in place, but copies them under a trace."""


@dataclass(frozen=True)
class StepOptions:
    """How a step is run. `MemoryEstimator` explains each field."""

    dtype: torch.dtype | None = None
    optimizer: DenseOptimizer | None = None
    inference: bool = False
    autocast: torch.dtype | bool | None = None


@dataclass
class Allocation:
    """One storage. `made_in` is the module that was running, and `kind` what it is for."""

    name: str
    size: int
    kind: str
    made_in: str = ""
    saved: bool = False
    """It is still held when the forward pass ends."""


@dataclass
class Trace:
    allocations: list[Allocation] = field(default_factory=list)
    peak_bytes: int = 0
    flops: int = 0
    moved_bytes: int = 0
    batch_bytes: int = 0
    """The ids that the sharded modules are given, their outputs, and the gradients of those."""
    forward_flops: Counter[str] = field(default_factory=Counter)
    forward_bytes: Counter[str] = field(default_factory=Counter)
    """These two count the forward pass under the innermost module that was running."""

    def total(self, kind: str) -> int:
        return sum(found.size for found in self.allocations if found.kind == kind)


class _Recorder(TorchDispatchMode):
    """Follows storages, so a view or an in-place operation allocates nothing.

    PyTorch's own MemTracker gives totals by category. The estimate needs each tensor as well.
    """

    def __init__(self) -> None:
        super().__init__()
        self.trace, self.running, self.phase = Trace(), [""], "forward"
        self.live: dict[int, Allocation] = {}
        self._live_bytes, self.values = 0, Values()
        self._zeros: Callable[[], torch.Tensor | None] = lambda: None

    def note(self, tensor: torch.Tensor, name: str, kind: str) -> Allocation:
        parts = [tensor._indices(), tensor._values()] if tensor.is_sparse else [tensor]
        for storage in (part.untyped_storage() for part in parts):
            key = storage._cdata
            if key not in self.live:
                self.live[key] = Allocation(name, storage.nbytes(), kind, self.running[-1])
                self.trace.allocations.append(self.live[key])
                self._live_bytes += storage.nbytes()
                self.trace.peak_bytes = max(self.trace.peak_bytes, self._live_bytes)
                weakref.finalize(storage, self._free, key)
        return self.live[key]

    def _free(self, key: int) -> None:
        self._live_bytes -= self.live.pop(key).size

    def relabel(self, value: Any, name: str, kind: str) -> None:
        for label, tensor in named_tensors(value, name):
            found = self.note(tensor, label, kind)
            if found.kind == "intermediate":
                found.name, found.kind = label, kind

    def restart(self) -> None:
        self.trace = Trace(list(self.live.values()), self._live_bytes)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.phase == "backward" and func in _IN_PLACE and args[0] is self._zeros():
            func = _IN_PLACE[func]
        result = run_operation(self.values, func, args, kwargs or {})
        if func is _ATEN.new_zeros.default:
            self._zeros = weakref.ref(result)
        outputs = tensors_in(result)
        trace, packet = self.trace, func._overloadpacket
        where = self.running[-1] if self.phase == "forward" else self.phase
        for tensor in outputs:
            self.note(
                tensor,
                f"{where or 'model'}:{packet.__name__}#{len(trace.allocations)}",
                "intermediate",
            )
        if outputs and not func.is_view:
            inputs = tensors_in(args)
            moved = sum(tensor.numel() * tensor.element_size() for tensor in (*inputs, *outputs))
            flops = (
                flop_registry[packet](*args, **(kwargs or {}), out_val=result)
                if packet in flop_registry
                else 0
            )
            trace.flops, trace.moved_bytes = trace.flops + flops, trace.moved_bytes + moved
            if self.phase == "forward":
                trace.forward_flops[where] += flops
                trace.forward_bytes[where] += moved
        return result


def _follow_modules(model: nn.Module, recorder: _Recorder) -> None:
    def enter(name: str, *_: Any) -> None:
        if recorder.phase == "forward":
            recorder.running.append(name)

    def leave(*_: Any) -> None:
        if recorder.phase == "forward":
            recorder.running.pop()

    def count_batch(_: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        features = (*args, *kwargs.values())[0]
        outputs = [tensor for _, tensor in named_tensors(output, "") if tensor.requires_grad]
        for tensor in (features.values(), *outputs, *outputs):
            recorder.trace.batch_bytes += tensor.numel() * tensor.element_size()

    for name, child in model.named_modules():
        child.register_forward_pre_hook(partial(enter, name))
        child.register_forward_hook(leave)
        if isinstance(child, StandIn):
            child.register_forward_hook(count_batch, with_kwargs=True)


def trace_step(
    module: nn.Module,
    args: Sequence[Any],
    options: StepOptions,
    batch_size: int | None = None,
    checkpoints: Sequence[str] = (),
) -> Trace:
    """Traces one step. With an optimizer it is the second, since its state exists by then."""
    if not isinstance(args, tuple | list):
        raise InvalidInputError(
            f"args is the tuple of example inputs, as in (x,), not a {type(args).__name__}."
        )
    run = partial(_trace, module, tuple(args), options, batch_size, checkpoints)
    try:
        return run(recorder := _Recorder())
    except (InvalidInputError, PlanningWarning):
        raise
    except Exception as error:
        path, frames = recorder.running[-1], frames_of(error)
        if recorder.phase == "backward":
            frames = [*forward_frames(lambda: run(_Recorder())), *frames]
        kind = type(module.get_submodule(path)).__name__
        where = f"{f'the module {path}' if path else 'the model'} ({kind})"
        raise trace_failure(error, f"{where} in its {recorder.phase} pass", frames) from error


@torch.inference_mode(False)
def _trace(
    module: nn.Module,
    args: tuple[Any, ...],
    options: StepOptions,
    batch_size: int | None,
    checkpoints: Sequence[str],
    recorder: _Recorder,
) -> Trace:
    mode, values = FakeTensorMode(allow_non_fake_inputs=True), recorder.values
    model = fake_module(module, mode, values, options.dtype)
    resized = fake_leaves(args, mode, values, options.dtype, batch_size)
    _follow_modules(model, recorder)
    held = [
        tensor
        for child in model.modules()
        for tensor in (*child._parameters.values(), *child._buffers.values(), *vars(child).values())
        if isinstance(tensor, torch.Tensor)
    ]
    recorder.relabel(held, "parameter", "parameter")
    apply_checkpoints(model, checkpoints, preserve_rng_state=False)
    model.train(not options.inference)  # It is a copy, so the user's model keeps its mode.
    build = builder_of(options.optimizer) if options.optimizer else None
    trained = [] if options.inference else [p for p in model.parameters() if p.requires_grad]
    with mode, recorder, as_on_cpu(values), torch.set_grad_enabled(not options.inference):
        inputs = map_leaves(resized, args)  # A batch's class may compute more as it is built.
        recorder.relabel(inputs, "args", "input")
        optimizer = build(trained) if build and trained else None
        if optimizer:
            _step(model, inputs, options, optimizer, recorder)
            optimizer.zero_grad()
            recorder.relabel(list(optimizer.state.values()), "optimizer", "optimizer")
            recorder.restart()
        _step(model, inputs, options, optimizer, recorder)
    return recorder.trace


def _step(
    model: nn.Module, inputs: Any, options: StepOptions, optimizer: Any, recorder: _Recorder
) -> None:
    recorder.phase = "forward"
    lower = options.autocast if isinstance(options.autocast, torch.dtype) else torch.bfloat16
    with torch.autocast("cpu", lower, enabled=bool(options.autocast)):
        output = model(*inputs)
    recorder.relabel(output, "output", "output")
    for allocation in recorder.live.values():
        allocation.saved = True
    recorder.phase = "backward"
    losses = [tensor.sum() for _, tensor in named_tensors(output, "") if tensor.requires_grad]
    if losses:
        # Given tensors, this would run without `as_on_cpu`, which recomputed blocks still need.
        torch.autograd.backward(
            list(map(get_gradient_edge, losses)), list(map(torch.ones_like, losses))
        )
    recorder.relabel([weight.grad for weight in model.parameters()], "gradient", "gradient")
    del output, losses
    if optimizer:
        recorder.phase = "optimizer"
        optimizer.step()
