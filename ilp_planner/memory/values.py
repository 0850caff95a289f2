"""Knows the values of fake tensors that follow from the example batch alone, such as lengths.

Nothing is computed until a step asks for a value. Each storage has a recipe, which refers to other
recipes and never to a fake tensor, so that it keeps none alive.
"""

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._mode_utils import no_dispatch
from torch.utils._pytree import tree_leaves, tree_map_only

from ilp_planner.memory.parameters import TUNING
from ilp_planner.wording import format_bytes


class UnknownValueError(Exception):
    """A step needs a value that the trace does not have."""


_UNKNOWN = (
    "it needs a value that follows from weights or embeddings, or from an example input on the "
    "meta device"
)


class UnknownNumber(float):
    """Stands for a number such as `loss.item()`, which may be logged but can decide nothing."""

    def __new__(cls) -> "UnknownNumber":
        return super().__new__(cls, "nan")

    def _same(self, *_: Any) -> Any:
        return self

    def _refuse(self, *_: Any) -> Any:
        raise UnknownValueError(_UNKNOWN)

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = __abs__ = _same
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __pow__ = __round__ = _same
    __bool__ = __int__ = __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __hash__ = float.__hash__


@dataclass(eq=False)
class _Recipe:
    """Makes one state of a storage, as bytes, from the `parts` that it needs."""

    size: int
    parts: Sequence["_Recipe"]
    make: Callable[[dict["_Recipe", torch.Tensor]], torch.Tensor]
    kept: torch.Tensor | None = None


@dataclass(frozen=True)
class _View:
    """A tensor, as a view of one state of its storage."""

    recipe: _Recipe
    dtype: torch.dtype
    layout: tuple[Any, Any, Any]

    def of(self, storage: torch.Tensor) -> torch.Tensor:
        return torch.empty(0, dtype=self.dtype).set_(storage.untyped_storage(), *self.layout)


def _view(recipe: _Recipe, tensor: torch.Tensor) -> _View:
    return _View(recipe, tensor.dtype, (tensor.storage_offset(), tensor.shape, tensor.stride()))


def tensors_in(values: Any) -> list[torch.Tensor]:
    return [leaf for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)]


def _key(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def _written(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    schema = func._schema.arguments
    given = {**{one.name: value for one, value in zip(schema, args, strict=False)}, **kwargs}
    return tensors_in([given.get(a.name) for a in schema if a.alias_info and a.alias_info.is_write])


class Values:
    """The recipes of one trace's storages. A storage that has none is not known."""

    def __init__(self) -> None:
        self._recipes: dict[int, _Recipe] = {}
        self._seeds = 0

    def give(self, fake: torch.Tensor, make: Callable[[], torch.Tensor]) -> None:
        """Says how to get the value of a fake tensor that has its storage to itself."""
        self._define(fake, (), lambda _: make())

    def _define(self, fake: torch.Tensor, parts: Sequence[_Recipe], make: Any) -> None:
        def filled(made: dict[_Recipe, torch.Tensor]) -> torch.Tensor:
            storage = torch.zeros(size, dtype=torch.uint8)
            view.of(storage).copy_(make(made))
            return storage

        size = fake.untyped_storage().nbytes()
        view = _view(_Recipe(size, parts, filled), fake)
        self._set(fake, view.recipe)

    def _set(self, fake: torch.Tensor, recipe: _Recipe) -> None:
        if (key := _key(fake)) not in self._recipes:
            weakref.finalize(fake.untyped_storage(), self._recipes.pop, key, None)
        self._recipes[key] = recipe

    def knows(self, tensor: torch.Tensor) -> bool:
        if not isinstance(tensor, FakeTensor):
            return not (tensor.is_meta or tensor.requires_grad or tensor.is_sparse)
        return not tensor.is_sparse and _key(tensor) in self._recipes

    def _view_of(self, tensor: torch.Tensor) -> _View:
        if isinstance(tensor, FakeTensor):
            return _view(self._recipes[_key(tensor)], tensor)
        with no_dispatch():
            real = tensor.detach().cpu().clone(memory_format=torch.contiguous_format)
        return _view(_Recipe(real.nbytes, (), lambda _: real), real)

    def record(self, func: Any, args: Sequence[Any], kwargs: dict[str, Any], result: Any) -> None:
        """Notes how an operation that has just run on fake tensors would be run on real ones."""
        inputs, written = tensors_in((args, kwargs)), _written(func, args, kwargs)
        written = [one for one in written if isinstance(one, FakeTensor) and not one.is_sparse]
        if not all(map(self.knows, inputs)):
            for tensor in written:
                self._recipes.pop(_key(tensor), None)
            return
        old = set(map(_key, inputs))
        outputs = [
            (position, one)
            for position, one in enumerate(tensors_in(result))
            if isinstance(one, FakeTensor) and not one.is_sparse and _key(one) not in old
        ]
        if not (outputs or written):
            return
        call = tree_map_only(torch.Tensor, self._view_of, (args, kwargs))
        parts = [leaf.recipe for leaf in tree_leaves(call) if isinstance(leaf, _View)]
        changed = [self._recipes[_key(one)] for one in written]
        self._seeds += 1
        seed, is_empty = self._seeds, "empty" in func.__name__

        def run(made: dict[_Recipe, torch.Tensor]) -> tuple[Any, dict[_Recipe, torch.Tensor]]:
            made = {**made, **{recipe: made[recipe].clone() for recipe in changed}}
            real = tree_map_only(_View, lambda view: view.of(made[view.recipe]), call)
            with torch.random.fork_rng([]):
                torch.default_generator.manual_seed(seed)
                found = tensors_in(func(*real[0], **real[1]))
            return [one.zero_() for one in found] if is_empty else found, made

        for position, tensor in outputs:
            self._define(tensor, parts, lambda made, n=position: run(made)[0][n])
        for tensor, before in zip(written, changed, strict=True):
            after = _Recipe(before.size, parts, lambda made, r=before: run(made)[1][r])  # type: ignore[misc]
            self._set(tensor, after)

    def of(self, tensor: torch.Tensor) -> torch.Tensor:
        """Returns a real tensor, which must not be changed."""
        if not self.knows(tensor):
            raise UnknownValueError(_UNKNOWN)
        view = self._view_of(tensor)
        with no_dispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
            return view.of(_evaluate(view.recipe))

    def read(self, tensor: torch.Tensor) -> Any:
        """Returns the value as a NumPy array."""
        real = self.of(tensor)
        with no_dispatch():
            return real.numpy()


def _evaluate(wanted: _Recipe) -> torch.Tensor:
    """It has its own stack, since a loop in a model can make a very long chain of recipes."""
    made: dict[_Recipe, torch.Tensor] = {}
    stack = [wanted]
    while stack:
        recipe = stack[-1]
        if recipe.size > TUNING.most_value_bytes:
            raise UnknownValueError(
                f"it needs the values of a tensor of {format_bytes(recipe.size)}, and a trace "
                f"computes none of over {format_bytes(TUNING.most_value_bytes)}"
            )
        if recipe.kept is not None:
            made[recipe] = recipe.kept
        elif missing := [part for part in recipe.parts if part not in made]:
            stack += missing
            continue
        elif recipe not in made:
            made[recipe] = recipe.make({part: made[part] for part in recipe.parts})
            recipe.kept = made[recipe] if recipe.size <= TUNING.most_kept_bytes else None
        stack.pop()
    return made[wanted]
