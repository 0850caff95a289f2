"""Lets a checkpoint show that `shard_model` sharded its job, and so that its plan is not its order.

A further key in the state dict would keep it from loading into the unsharded model, and stock's
checkpoints from loading into ours. So the mark is the `memory_format` in the metadata of each
sharded table, which `torch.distributed.checkpoint` saves and does not use.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch.distributed._shard.sharded_tensor import ShardedTensor

from ilp_planner.adapter import compat
from ilp_planner.files.checkpoints import SavedTensor
from ilp_planner.problem.job_record import Inherited

_PLAIN, _INHERITING = "preserve_format", "channels_last"


def mark_checkpoints(collection: Any, inherited: Inherited) -> None:
    mark = getattr(torch, _INHERITING if inherited else _PLAIN)
    for weight in compat.sharded_weights(collection):
        weight.metadata().tensor_properties.memory_format = mark


def is_marked(weight: SavedTensor) -> bool:
    """Whether `shard_model` ran the job, and this table was no replica."""
    return weight.memory_format in (_PLAIN, _INHERITING)


def has_inherited(weight: SavedTensor) -> bool:
    """Whether that job went on from another one, in a way that only its plan file shows."""
    return weight.memory_format == _INHERITING


def has_own_order(weights: Iterable[Any]) -> bool | None:
    """Whether a model's weights are of a job that inherited nothing. None if they have no mark."""
    sharded = (one.metadata() for one in weights if isinstance(one, ShardedTensor))
    marks = {str(one.tensor_properties.memory_format).removeprefix("torch.") for one in sharded}
    return _PLAIN in marks if marks & {_PLAIN, _INHERITING} else None
