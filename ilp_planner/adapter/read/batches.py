"""Reaches the tensors of a batch or a model's output, in whatever containers hold them.

PyTorch's pytree does the walking. It does not open dataclasses, which TorchRec's own `Batch` is,
other objects, or subclasses of the built-in containers, so those are handed to it as plain ones.
"""

import copy
import dataclasses
import enum
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import torch
from torch.utils import _pytree as pytree
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.types import Awaitable

Tensors = torch.Tensor | KeyedJaggedTensor | JaggedTensor | KeyedTensor
_Sequence = list | tuple | deque
_NOT_CONTAINERS = Tensors | Awaitable | enum.Enum
_CODE = type | types.ModuleType | types.FunctionType | types.MethodType | torch.nn.Module


def _is_not_plain(value: Any) -> bool:
    return type(value) not in (dict, list, tuple)


def _contents(value: Any) -> dict[Any, Any] | list[Any]:
    """Returns what a container holds, as a plain one. It is empty for anything else."""
    if isinstance(value, _NOT_CONTAINERS | _CODE):
        return []
    if isinstance(value, Mapping | _Sequence):
        return dict(value) if isinstance(value, Mapping) else list(value)
    slots = (
        name
        for kind in type(value).__mro__
        for name, member in vars(kind).items()
        if isinstance(member, types.MemberDescriptorType) and "__slots__" in vars(kind)
    )
    held = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    held |= getattr(value, "__dict__", {})
    # The first tensor may give the batch size, so what a dataclass is built from comes first.
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    return {**{f.name: held[f.name] for f in fields if f.init and f.name in held}, **held}


def named_leaves(
    batch: Any, name: str = "", opened: set[int] | None = None
) -> Iterator[tuple[str, Any]]:
    """Yields all that is not a container, with a name such as `args.0.labels`.

    An object is opened once, since objects may refer to each other.
    """
    opened = set() if opened is None else opened
    for path, leaf in pytree.tree_leaves_with_path(batch, _is_not_plain):
        keys = (key.idx if isinstance(key, pytree.SequenceKey) else key.key for key in path)  # type: ignore[attr-defined]
        inner = ".".join(map(str, (name, *keys)))
        if not (contents := _contents(leaf)):
            yield inner, leaf
        elif id(leaf) not in opened:
            opened.add(id(leaf))
            yield from named_leaves(contents, inner, opened)


def map_leaves(change: Callable[[Any], Any], batch: Any) -> Any:
    """Returns the batch with `change` applied to all that is not a container.

    A container in which something changes is copied, and keeps its class.
    """
    made: dict[int, Any] = {}

    def changed(leaf: Any) -> Any:
        if not (contents := _contents(leaf)):
            return change(leaf)
        if id(leaf) not in made:
            made[id(leaf)] = leaf
            new = pytree.tree_map(changed, contents, is_leaf=_is_not_plain)
            pairs = zip(
                *(pytree.tree_leaves(x, _is_not_plain) for x in (contents, new)), strict=True
            )
            if any(before is not after for before, after in pairs):
                made[id(leaf)] = _rebuilt(leaf, new)
        return made[id(leaf)]

    return pytree.tree_map(changed, batch, is_leaf=_is_not_plain)


def _rebuilt(container: Any, contents: Any) -> Any:
    kind: Any = type(container)
    if isinstance(container, _Sequence):
        return kind(*contents) if hasattr(container, "_fields") else kind(contents)
    if isinstance(container, dict):
        copied = copy.copy(container)
        for key, value in contents.items():
            copied[key] = value
        return copied
    if isinstance(container, Mapping):
        with suppress(TypeError):
            return kind(contents)
        return contents
    if dataclasses.is_dataclass(container) and hasattr(container, "__post_init__"):
        given = {f.name: contents[f.name] for f in dataclasses.fields(container) if f.init}
        return dataclasses.replace(container, **given)  # type: ignore[type-var]
    made = copy.copy(container)
    for name, value in contents.items():
        object.__setattr__(made, name, value)
    return made


def each_batch(batches: Any) -> Iterable[Any]:
    """Takes one batch for a list of one."""
    is_single = isinstance(batches, KeyedJaggedTensor | Mapping) or not (
        isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
    )
    return [batches] if is_single else batches


def has_variable_sizes(features: KeyedJaggedTensor) -> bool:
    """Whether its features come with batch sizes of their own."""
    return bool(features.variable_stride_per_key() or features.inverse_indices_or_none())


def has_int64_lengths(features: KeyedJaggedTensor) -> bool:
    return features.lengths().dtype == torch.int64
