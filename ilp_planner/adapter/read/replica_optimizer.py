"""Finds the PyTorch optimizer with which `shard_model` trains a replicated table.

TorchRec gives a declared optimizer only to fused kernels, and a replica has the dense kernel.
"""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torchrec.optim import RowWiseAdagrad

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.frozen import is_frozen, takes_declared_optimizer
from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.optimizers import OptimizerState
from ilp_planner.adapter.read.tables import TableFacts

_CLASSES: dict[str, Any] = {
    "EXACT_SGD": torch.optim.SGD,
    "EXACT_ADAGRAD": torch.optim.Adagrad,
    "EXACT_ROWWISE_ADAGRAD": RowWiseAdagrad,
    "ADAM": torch.optim.Adam,
}
_KERNEL_DEFAULTS = {"learning_rate": 0.01, "eps": 1e-8, "beta1": 0.9, "beta2": 0.999}
_REGULARIZERS = (
    "weight_decay",
    "gradient_clipping",
    "max_norm",
    "counter_based_regularization",
    "cowclip_regularization",
    "global_weight_decay",
    "extra_optimizer_config",
)
"""These arguments of FBGEMM's change the update, each in a way of its own."""


@dataclass(frozen=True)
class ReplicaOptimizer:
    """An optimizer's class and its arguments. A frozen table has no class.

    Attributes:
        matches_kernel: The update and the state are the fused kernel's, so the table learns the
            same under every plan. Otherwise they are those of the unsharded model: a kernel moves
            only the rows that a batch reads, and rounds 16-bit weights at random.
    """

    kind: Any
    arguments: Mapping[str, Any]
    matches_kernel: bool


def replica_optimizer(table: TableFacts, state: OptimizerState) -> ReplicaOptimizer | None:
    """Returns None if no optimizer is declared, or if only FBGEMM's kernels have that one."""
    if is_frozen(table):
        return ReplicaOptimizer(None, {}, matches_kernel=True)
    given = _KERNEL_DEFAULTS | kernel_arguments(table)
    kind = _CLASSES.get(state.name)
    if not (kind and state.declared and takes_declared_optimizer(table)):
        return None
    arguments = {"lr": given.get("lr", given["learning_rate"])}
    if kind is not torch.optim.SGD:
        arguments["eps"] = given["eps"]
    if kind is torch.optim.Adam:
        arguments["betas"] = given["beta1"], given["beta2"]
    further = _further_arguments(table, kind)
    if any(given.get(name) for name in _REGULARIZERS if name not in further):
        return None
    matches = kind is not torch.optim.Adam and not further and table.data_type == "FP32"
    return ReplicaOptimizer(kind, arguments | further, matches)


def _further_arguments(table: TableFacts, kind: type) -> dict[str, Any]:
    """Returns what was declared along with this very class, such as SGD's momentum."""
    classes, own = compat.declared_optimizers(table.weight)
    known = inspect.signature(kind).parameters if kind in classes else {}
    return {
        name: value
        for name, value in own.items()
        if name in known and name not in ("lr", "eps") and value != known[name].default
    }


def replica_states(table: TableFacts, state: OptimizerState, replica: ReplicaOptimizer) -> int:
    """Returns how many tensors of the table's size the optimizer keeps, at most."""
    if replica.matches_kernel:
        return state.bytes_per_element // table.element_bytes
    # It has up to three moments, and updates 16-bit weights from fp32 copies of them and the
    # gradient.
    return (3 if table.element_bytes == 4 else 5) * 4 // table.element_bytes
