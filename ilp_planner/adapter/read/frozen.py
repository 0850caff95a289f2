"""Tells which tables are frozen, and how much of the backward pass `shard_model` spares them."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from torchrec.optim import RowWiseAdagrad

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import cache_settings, kernel_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.problem.step import Frozen

_STANDING_STILL = {"lr": 0.0, "eta": 0.0}
"""A fused kernel ignores `requires_grad`. No optimizer here reads `eta`, but with it frozen tables
share no kernel with a table whose rate only starts at 0."""


def takes_declared_optimizer(table: TableFacts) -> bool:
    """A fused module has an optimizer of its own, and a quantized one has no parameters."""
    is_plain = table.config is not None and not hasattr(table.module, "optimizer_type")
    return is_plain and isinstance(table.weight, torch.nn.Parameter)


def is_frozen(table: TableFacts) -> bool:
    """A rate of 0 is not enough, since a scheduler may raise it."""
    return takes_declared_optimizer(table) and (
        not table.weight.requires_grad
        or is_held_still(table)
        or optimizer_state(table).name == "NONE"
    )


def hold_still(weight: Any, is_key_value: bool = False) -> None:
    """Declares the cheapest optimizer that the table's kernel has, at a rate of 0."""
    kind = RowWiseAdagrad if is_key_value else torch.optim.SGD
    compat.declare_optimizer(weight, kind, _STANDING_STILL)


def is_held_still(table: TableFacts) -> bool:
    return compat.declared_optimizers(table.weight)[1] == _STANDING_STILL


def spared_backward(tables: Iterable[TableFacts]) -> dict[TableKey, Frozen]:
    """Returns what each table is spared under `shard_model`. Give it whole collections."""
    by_collection = defaultdict(list)
    for table in tables:
        by_collection[table.collection].append(table)
    found: dict[TableKey, Frozen] = {}
    for path, some in by_collection.items():
        own = {table.key: _spared(table) for table in some}
        is_outermost = path in (some[0].path, "the model")  # A wrapper may wait for a gradient.
        is_all = is_outermost and set(own.values()) == {"table"}
        found |= dict.fromkeys(own, "collection") if is_all else own
    return found


def _spared(table: TableFacts) -> Frozen:
    given = kernel_arguments(table)
    stands_by_rate = given.get("lr", given.get("learning_rate")) == 0
    if not (is_frozen(table) or stands_by_rate) or _needs_backward(table):
        return ""
    if is_frozen(table):
        return "table"
    return "by_rate" if optimizer_state(table).name == "EXACT_SGD" else ""


def _needs_backward(table: TableFacts) -> bool:
    """That pass also gives the ids' weights a gradient, and unlocks a prefetched cache's rows."""
    return (
        table.config is None
        or table.config.need_pos
        or any(getattr(part, "is_weighted", bool)() for part in table.module.modules())
        or compat.has_feature_processors(table.module)
        or table.variable_batches
        or table.may_be_key_value
        or cache_settings(table, table.constraint.cache_params).is_prefetched
    )
