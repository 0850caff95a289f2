"""Trains replicated tables in the backward pass, as a fused kernel trains its own.

TorchRec keeps a kernel's replicas in one flat parameter, inside a `DistributedDataParallel` of its
own, and leaves them to the dense optimizer.
"""

import weakref
from collections.abc import Iterator, Mapping
from itertools import groupby
from typing import Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import comm_ops
from torchrec.optim.fused import FusedOptimizer

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.replica_optimizer import ReplicaOptimizer


def train_replicas(collection: Any, optimizers: Mapping[str, ReplicaOptimizer]) -> None:
    """Gives the named tables their optimizers, if they are replicated in the sharded collection."""
    prefix, holders = compat.table_holders(collection)

    def likeness(name: str) -> tuple[ReplicaOptimizer | None, int]:
        return optimizers.get(name), holders[name].weight.shape[1]

    for wrapper, flat, names in compat.dense_kernels(collection):
        start = 0
        for (declared, _), neighbours in groupby(names, likeness):
            weights = {name: holders[name].weight for name in neighbours}
            span = slice(start, start := start + sum(one.numel() for one in weights.values()))
            if declared is None:
                continue
            # Like a fused table's, these have no gradient, so no dense optimizer can step them.
            weights = {name: nn.Parameter(one.data, False) for name, one in weights.items()}
            block = ReplicaBlock(wrapper, flat, span, prefix, weights, declared)
            for name, weight in weights.items():
                compat.mark_as_trained_in_backward(weight, block)
                holders[name].weight = weight
            if declared.kind:
                collection.fused_optimizer.optimizers.append(("", block))


class ReplicaBlock(FusedOptimizer):
    """Neighbours in a flat parameter that have one dim and one optimizer, updated as one table.

    Where that optimizer matches the fused kernel's, so do the names and shapes of its state. A
    checkpoint then loads whether or not the table was replicated when it was saved.
    """

    def __init__(
        self,
        wrapper: DistributedDataParallel,
        flat: nn.Parameter,
        span: slice,
        prefix: str,
        weights: Mapping[str, nn.Parameter],
        declared: ReplicaOptimizer,
    ) -> None:
        # The hook makes `flat` own this block, and DDP's C++ reducer owns `flat`. Python cannot
        # collect a cycle through that, so strong references would keep a raced plan's replicas.
        self._wrapper, self._span = weakref.proxy(wrapper), span
        self._weights = flat.data[span].view(-1, next(iter(weights.values())).shape[1])
        self._inner = declared.kind and _with_state(declared, self._weights)
        state: dict[Any, Any] = {}
        row = 0
        for name, weight in weights.items():
            rows = slice(row, row := row + len(weight))
            state[weight] = {f"{name}.{key}": one for key, one in self._state_of(rows, declared)}
        params = {f"{prefix}.{name}.weight": weight for name, weight in weights.items()}
        group = {"params": list(weights.values()), "lr": declared.arguments.get("lr", 0.0)}
        super().__init__(params, state, [group])
        if flat.requires_grad:
            flat.register_post_accumulate_grad_hook(self._update_after_averaging)

    def _state_of(self, rows: slice, declared: ReplicaOptimizer) -> Iterator[tuple[str, Any]]:
        for state in self._inner.state.values() if self._inner else ():
            if declared.matches_kernel:
                state = {"momentum1": state["sum"].squeeze(1)} if "sum" in state else {}
            yield from ((key, one[rows] if one.dim() else one) for key, one in state.items())

    def _update_after_averaging(self, flat: torch.Tensor) -> None:
        """DDP averages in a callback, and one that is queued from a callback runs after it."""
        if self._wrapper.require_backward_grad_sync:
            compat.after_backward(lambda: compat.after_backward(lambda: self._update(flat)))

    @torch.no_grad()
    def _update(self, flat: torch.Tensor) -> None:
        assert flat.grad is not None
        gradient = flat.grad[self._span].view_as(self._weights)
        if self._inner:
            if not comm_ops.get_gradient_division():  # Fused kernels then get the ranks' sum.
                gradient *= self._wrapper.process_group.size()
            (weights,) = self._inner.param_groups[0]["params"]
            weights.data, weights.grad = self._weights.float(), gradient.float()
            self._inner.step()
            self._weights.copy_(weights)
            weights.grad = None
        gradient.zero_()

    def step(self, closure: Any = None) -> None:
        """Like a fused kernel's optimizer, it only takes over a scheduler's learning rate."""
        if self._inner:
            self._inner.param_groups[0]["lr"] = self.param_groups[0]["lr"]

    def zero_grad(self, set_to_none: bool = False) -> None:
        self.step()


def _with_state(declared: ReplicaOptimizer, weights: torch.Tensor) -> torch.optim.Optimizer:
    """Builds the optimizer with all of its state, so that a checkpoint can be loaded into that."""
    parameter = nn.Parameter(torch.zeros_like(weights, dtype=torch.float32))
    optimizer = declared.kind([parameter], **declared.arguments)
    if not optimizer.state:  # It makes its state in its first step.
        parameter.grad = torch.zeros_like(parameter)
        optimizer.step()
        for state in optimizer.state[parameter].values():
            state.zero_()
    parameter.data, parameter.grad = weights.float(), None
    return optimizer
