"""Makes a sharded collection put out its tables in one order, whatever the plan."""

from collections.abc import Callable, Sequence
from typing import Any

from fbgemm_gpu.permute_pooled_embedding_modules import PermutePooledEmbeddings
from torchrec import KeyedTensor
from torchrec.modules.embedding_modules import get_embedding_names_by_table

from ilp_planner.adapter import compat


def keep_order(collection: Any, first_tables: Sequence[str]) -> None:
    """The named tables come first, in that order. The others follow in the collection's own."""
    configs = compat.table_configs(collection)
    keys = dict(
        zip((one.name for one in configs), get_embedding_names_by_table(configs), strict=True)
    )
    tables = dict.fromkeys((*(name for name in first_tables if name in keys), *keys))
    reorder = _Reorder([key for name in tables for key in keys[name]])
    # A forward pass and TorchRec's pipelines call the first, and a wrapping module the second.
    for method in ("compute_and_output_dist", "output_dist"):
        setattr(collection, method, _ThenReorder(getattr(collection, method), reorder))


class _Reorder:
    """Permutes a pooled output's columns in one kernel, or sorts the dict of a sequence output."""

    def __init__(self, keys: list[str]) -> None:
        self._keys = keys
        self._permute: PermutePooledEmbeddings | None = None
        self._lengths: list[int] = []

    def __call__(self, output: Any) -> Any:
        if not isinstance(output, KeyedTensor):
            return {key: output[key] for key in self._keys}
        if output.keys() == self._keys:
            return output
        if self._permute is None:
            places = {key: place for place, key in enumerate(output.keys())}
            order, lengths = [places[key] for key in self._keys], output.length_per_key()
            self._permute = PermutePooledEmbeddings(lengths, order, output.values().device)
            self._lengths = [lengths[place] for place in order]
        return KeyedTensor(self._keys, self._lengths, self._permute(output.values()))


class _ThenReorder:
    """A method that returns an awaitable, whose output is then put in order.

    It is a class and no closure, so that a deep copy of the collection calls the copy's method.
    """

    def __init__(self, method: Callable[..., Any], reorder: _Reorder) -> None:
        self._method, self._reorder = method, reorder

    def __call__(self, *arguments: Any, **named: Any) -> Any:
        awaitable = self._method(*arguments, **named)
        awaitable.callbacks.append(self._reorder)
        return awaitable
