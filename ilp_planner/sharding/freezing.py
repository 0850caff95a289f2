"""Spares the frozen tables of a sharded collection as much of the backward pass as can go."""

from collections.abc import Collection, Mapping
from typing import Any

import torch

from ilp_planner.adapter import compat
from ilp_planner.problem.step import Frozen


def freeze(collection: Any, frozen: Collection[str], spared: Mapping[str, Frozen]) -> None:
    """`frozen` names the tables that never train, and `spared` says what each table can skip."""
    keys = {f"{compat.table_holders(collection)[0]}.{name}.weight" for name in frozen}
    # A scheduler, such as TorchRec's `WarmupOptimizer`, sets the rate of all that it is shown.
    optimizers = collection.fused_optimizer.optimizers
    optimizers[:] = [pair for pair in optimizers if keys.isdisjoint(pair[1].params)]
    for lookup, flat, names in list(compat.dense_kernels(collection)):
        if all(name in frozen for name in names):
            flat.requires_grad_(False)
            compat.average_trained_replicas_only(collection, lookup)
    for kernel, names in compat.fused_kernels(collection):
        if all(spared.get(name) for name in names):
            kernel.forward = _WithoutBackward(kernel)
    if all(spared.get(name) == "collection" for name in compat.table_holders(collection)[1]):
        for lookup in compat.lookups_of(collection):
            lookup.register_forward_hook(_detached)


def _detached(lookup: Any, inputs: Any, output: torch.Tensor) -> torch.Tensor:
    """Even a rank with no table puts out a tensor that asks for a gradient."""
    return output.detach()


class _WithoutBackward:
    """A kernel's forward pass, which leaves out the backward one while its learning rate is 0."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __call__(self, features: Any, *others: Any, **named: Any) -> torch.Tensor:
        kernel = self._kernel
        rates = kernel.fused_optimizer.param_groups[0]["lr"], compat.learning_rate(kernel)
        if any(rates) or features.variable_stride_per_key():
            return type(kernel).forward(kernel, features, *others, **named)
        with torch.no_grad():
            output = type(kernel).forward(kernel, features, *others, **named)
        return _DropGradient.apply(output, torch.empty(0, requires_grad=True))


class _DropGradient(torch.autograd.Function):
    """Asks for a gradient, since every rank must join the collective that sends those."""

    @staticmethod
    def forward(context: Any, output: torch.Tensor, anchor: torch.Tensor) -> torch.Tensor:
        context.mark_dirty(output)
        return output

    @staticmethod
    def backward(context: Any, *gradients: torch.Tensor) -> tuple[None, None]:
        return None, None
