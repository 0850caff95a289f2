"""Fake example inputs at another batch size. The example's samples repeat, lengths and all."""

import copy
import gc
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor

from ilp_planner.adapter.read.batches import Tensors, named_leaves
from ilp_planner.memory.standins import fake_like, has_values
from ilp_planner.memory.values import Values
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.wording import format_list

Make = Callable[[], torch.Tensor]


def _repeated(tensor: torch.Tensor, rows: int) -> torch.Tensor:
    return tensor.detach().cpu()[torch.arange(rows) % max(1, len(tensor))]


def _total(lengths: torch.Tensor, samples: int) -> int:
    """Returns the sum of so many lengths, as they repeat."""
    rounds, rest = divmod(samples, max(1, len(lengths)))
    return rounds * int(lengths.sum()) + int(lengths[:rest].sum())


def _offsets(lengths: torch.Tensor) -> torch.Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0).to(lengths.dtype)])


def _plain_lengths(leaves: list[Any]) -> dict[int, torch.Tensor]:
    """Finds the tensors that are the lengths or the offsets of another one's rows.

    It returns the lengths under the `id` of each.
    """
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.dim()]
    sizes, found = set(map(len, tensors)), dict[int, torch.Tensor]()
    for one in tensors:
        if one.dtype in (torch.int32, torch.int64) and one.dim() == 1 and has_values(one):
            is_offsets = len(one) > 1 and one[0] == 0 and bool((one.diff() >= 0).all())
            for lengths in (one.diff(), one) if is_offsets else (one,):
                total = int(lengths.sum())
                if total in sizes and total != len(one) and bool((lengths >= 0).all()):
                    found.setdefault(id(one), lengths.cpu())
    return found


def _samples(leaf: Any) -> int:
    if isinstance(leaf, KeyedJaggedTensor):
        inverse = leaf.inverse_indices_or_none()
        return int(inverse[1].shape[1] if inverse else leaf.stride())
    if isinstance(leaf, JaggedTensor):
        lengths = leaf.lengths_or_none()
        return len(leaf.offsets()) - 1 if lengths is None else len(lengths)
    return int(leaf.values().shape[1 - leaf.key_dim()])


def batch_size_of(args: Any) -> int | None:
    """Goes by a keyed tensor, or else by the first input. If that is jagged, its lengths count."""
    leaves = [leaf for _, leaf in named_leaves(args)]
    for kind in (KeyedJaggedTensor, KeyedTensor):
        for leaf in (leaf for leaf in leaves if isinstance(leaf, kind)):
            return _samples(leaf)
    lengths = _plain_lengths(leaves)
    by_total = {int(one.sum()): len(one) for one in reversed(lengths.values())}
    for leaf in leaves:
        if isinstance(leaf, JaggedTensor):
            return _samples(leaf)
        if isinstance(leaf, torch.Tensor) and leaf.dim():
            own = lengths.get(id(leaf))
            return (
                len(own) if own is not None and len(own) > 1 else by_total.get(len(leaf), len(leaf))
            )
    return next((len(one) for one in leaves if isinstance(one, np.ndarray) and one.ndim), None)


def fake_leaves(
    args: Any, mode: Any, values: Values, dtype: Any, batch_size: int | None
) -> Callable[[Any], Any]:
    """Returns what maps each input to a fake one at this batch size, with its values in `values`.

    A tensor whose dimension 0 follows neither the batch nor its lengths, such as an attention
    mask, keeps its size.
    """
    old, named = batch_size_of(args) or 1, list(named_leaves(args, "args"))
    new, kept = batch_size or old, []
    resizer = _Resizer(mode, values, dtype, old, new, [leaf for _, leaf in named])
    for name, leaf in named:
        fake = resizer.resized(leaf)
        if isinstance(leaf, torch.Tensor) and leaf.dim() and 1 < len(leaf) == len(fake):
            kept.append(f"{name} {list(leaf.shape)}")
        if (
            new != old
            and not (isinstance(leaf, Tensors) or callable(leaf))
            and _hides_tensors(leaf)
        ):
            raise InvalidInputError(
                f"The example input {name} is a {type(leaf).__name__}, whose tensors cannot be "
                f"resized from batch {old} to {new}. Put them in a list, a dict or a "
                "dataclass, or give an example of the full size."
            )
    if kept and new != old:
        warn(
            f"The example's batch is taken to be {old}, so these inputs keep their size: "
            f"{format_list(kept)}. If they grow with the batch, give an example of the full size."
        )
    return resizer.resized


def _hides_tensors(leaf: Any) -> bool:
    held = [one for one in gc.get_referents(leaf) if not isinstance(one, type)]
    return any(isinstance(one, Tensors) for one in (*held, *gc.get_referents(*held)))


class _Resizer:
    def __init__(
        self, mode: Any, values: Values, dtype: Any, old: int, new: int, leaves: list[Any]
    ) -> None:
        self._mode, self._values, self._cast, self._old, self._new = mode, values, dtype, old, new
        self._made: dict[int, Any] = {}
        # One tensor may hold the lengths of several features.
        found = _plain_lengths(leaves).items()
        self._plain_lengths = {n: one for n, one in found if len(one) and len(one) % old == 0}
        self._totals = {
            int(one.sum()): _total(one, self._scaled(len(one)))
            for one in self._plain_lengths.values()
        }
        self._id_totals: dict[int, int] = {}
        for leaf in leaves:
            if isinstance(leaf, KeyedJaggedTensor | JaggedTensor):
                self.resized(leaf)

    def resized(self, leaf: Any) -> Any:
        kinds: dict[type, Callable[[Any], Any]] = {
            torch.Tensor: self._plain,
            KeyedJaggedTensor: self._keyed_jagged,
            JaggedTensor: self._jagged,
            KeyedTensor: self._keyed,
            np.ndarray: self._array,
        }
        for kind, resize in kinds.items():
            if isinstance(leaf, kind) and id(leaf) not in self._made:
                self._made[id(leaf)] = resize(leaf)
        return self._made.get(id(leaf), leaf)

    def _scaled(self, count: float) -> int:
        return math.ceil(count * self._new / self._old)

    def _fake(self, like: torch.Tensor, shape: Any, make: Make | None) -> torch.Tensor:
        with self._mode:
            fake = fake_like(like, self._cast, shape)
        if make and has_values(like):
            self._values.give(fake, make)
        return fake

    def _with_rows(self, like: torch.Tensor, rows: int, make: Make | None = None) -> torch.Tensor:
        return self._fake(like, (rows, *like.shape[1:]), make or (lambda: _repeated(like, rows)))

    def _plain(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.dim():
            return self._fake(tensor, (), lambda: tensor.detach().cpu())
        lengths, rows = self._plain_lengths.get(id(tensor)), len(tensor)
        if lengths is not None:
            size = self._scaled(len(lengths))
            if rows == len(lengths):
                return self._with_rows(tensor, size)
            return self._with_rows(tensor, size + 1, lambda: _offsets(_repeated(lengths, size)))
        is_square = tensor.shape[1:2] == (rows,)
        totals = {**({} if is_square else self._id_totals), **self._totals, self._old: self._new}
        return self._with_rows(tensor, totals.get(rows, rows))

    def _array(self, array: np.ndarray) -> np.ndarray:
        is_batch = array.ndim and len(array) == self._old
        return array[np.arange(self._new) % self._old] if is_batch else array

    def _keyed(self, given: KeyedTensor) -> KeyedTensor:
        shape, batch_dim = list(given.values().shape), 1 - given.key_dim()
        shape[batch_dim] = self._scaled(shape[batch_dim])

        def make() -> torch.Tensor:
            by_sample = given.values().movedim(batch_dim, 0)
            return _repeated(by_sample, shape[batch_dim]).movedim(0, batch_dim)

        fake = self._fake(given.values(), shape, make)
        return KeyedTensor(given.keys(), given.length_per_key(), fake, given.key_dim())

    def _ragged(self, given: Any, strides: list[int]) -> tuple[dict[str, Any], list[int]]:
        """Returns the parts of a jagged tensor with one run of samples for each key, and the ids.

        Without data, ids are taken to be spread evenly, and the lengths have no values.
        """
        given, sizes = copy.copy(given), list(map(self._scaled, strides))
        stored = given.offsets() if given.lengths_or_none() is None else given.lengths()
        is_known = has_values(stored)
        if is_known:
            by_key = given.lengths().cpu().view(-1).split(strides)
            counts = [int(lengths.sum()) for lengths in by_key]
            totals = list(map(_total, by_key, sizes))
            self._id_totals |= {sum(counts): sum(totals), **dict(zip(counts, totals, strict=True))}
        else:
            known = isinstance(given, KeyedJaggedTensor) and given.length_per_key_or_none()
            counts = known or [len(given.values()) / len(strides)] * len(strides)
            totals = list(map(self._scaled, counts))

        def by_id(tensor: torch.Tensor | None) -> torch.Tensor | None:
            def make() -> torch.Tensor:
                parts = tensor[: sum(counts)].split(counts)  # type: ignore[index]
                return torch.cat(list(map(_repeated, parts, totals)))

            if tensor is None:
                return None
            return self._fake(tensor, (sum(totals), *tensor.shape[1:]), make if is_known else None)

        parts = {
            "values": by_id(given.values()),
            "weights": by_id(given.weights_or_none()),
            "lengths": self._fake(
                stored, (sum(sizes),), lambda: torch.cat(list(map(_repeated, by_key, sizes)))
            ),
        }
        return parts, totals

    def _jagged(self, given: JaggedTensor) -> JaggedTensor:
        parts, _ = self._ragged(given, [_samples(given)])
        return JaggedTensor(**parts)

    def _keyed_jagged(self, given: KeyedJaggedTensor) -> KeyedJaggedTensor:
        strides = copy.copy(given).stride_per_key()
        parts, totals = self._ragged(given, strides)
        if not given.variable_stride_per_key():
            parts["stride"] = self._scaled(given.stride())
        else:
            parts["stride_per_key_per_rank"] = [[self._scaled(stride)] for stride in strides]
        if inverse := given.inverse_indices_or_none():
            shape = len(inverse[1]), self._scaled(inverse[1].shape[1])
            indices = self._fake(inverse[1], shape, lambda: _repeated(inverse[1].T, shape[1]).T)
            parts["inverse_indices"] = inverse[0], indices
        return KeyedJaggedTensor(given.keys(), length_per_key=totals, **parts)
