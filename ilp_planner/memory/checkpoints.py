"""Applies activation checkpointing."""

from collections.abc import Iterable
from typing import Any

from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointWrapper,
    checkpoint_wrapper,
)

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import suggest


def apply_checkpoints(
    module: nn.Module, checkpoint_points: Iterable[str], **options: Any
) -> nn.Module:
    """Wraps these submodules in PyTorch's checkpoint wrapper, in place, and returns the module.

    Call it before sharding. The keys of the state dict do not change. A list stands for its items.
    """
    points, known = list(checkpoint_points), dict(module.named_modules(remove_duplicate=False))
    for path in points:
        if not path or path not in known:
            raise InvalidInputError(
                f"The model has no submodule {path!r}. {suggest(path, filter(None, known))}"
            )
    for path in points:
        if isinstance(known[path], nn.ModuleList | nn.ModuleDict):  # It is never called itself.
            apply_checkpoints(known[path], dict(known[path].named_children()), **options)
            continue
        parent, _, name = path.rpartition(".")
        if not isinstance(known[path], CheckpointWrapper):
            setattr(known[parent], name, checkpoint_wrapper(known[path], **options))
    return module
