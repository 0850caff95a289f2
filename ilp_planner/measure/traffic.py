"""Measures each table's traffic from sample batches."""

import warnings
from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.batches import (
    each_batch,
    has_int64_lengths,
    has_variable_sizes,
    named_leaves,
)
from ilp_planner.adapter.read.side_buffers import id_ranges
from ilp_planner.adapter.read.tables import collections_in
from ilp_planner.measure.id_counts import IdCounts, arrays_of
from ilp_planner.problem.data import MAX_RANKS, USUAL_RANKS_PER_HOST
from ilp_planner.problem.errors import InvalidInputError, PlanningWarning
from ilp_planner.problem.traffic import TableTraffic
from ilp_planner.problem.validation import require_whole
from ilp_planner.problem.wording import format_list, suggest


@dataclass(frozen=True)
class _Reader:
    """All that a table's traffic depends on, besides the batches."""

    name: str
    features: tuple[str, ...]
    id_range: int
    remapper: nn.Module | None


def traffic_from_batches(
    model: nn.Module, batches: Iterable[Any], *, world_size: int | None = None
) -> dict[str, TableTraffic]:
    """Returns each table's traffic, for the planner's `traffic`. It reads each batch once.

    Args:
        model: The unsharded model. It may be on the meta device.
        batches: One rank's batches, as training would draw them and of any size. Each is a
            `KeyedJaggedTensor`, or an object that holds some.
        world_size: The ranks that `row_skew` is shown for. The default is the job's, or else 8.
            Prices go by `row_shares`, which hold for any number.
    """
    job_size = dist.get_world_size() if dist.is_initialized() else 1
    if world_size is None:
        world_size = job_size if job_size > 1 else USUAL_RANKS_PER_HOST
    require_whole("world_size", world_size, 1, MAX_RANKS + 1)
    readers, seen = _readers(model), dict[str, None]()
    counts = {one: IdCounts(len(one.features), one.id_range) for one in readers.values()}
    wanted, unlike = {name for reader in counts for name in reader.features}, list[int]()
    batch, variable, narrow = None, set[str](), set[str]()
    for batch in each_batch(batches):
        features, sizes = _features_in(batch, wanted, seen)
        for leaf in _keyed_tensors(batch):
            variable |= set(leaf.keys()) if has_variable_sizes(leaf) else set()
            narrow |= set() if has_int64_lengths(leaf) else set(leaf.keys())
        for reader, counted in counts.items():
            found = (features.get(name, ()) for name in reader.features)
            arrays = [[arrays_of(one, reader.remapper) for one in some] for some in found]
            counted.add(arrays, min(sizes, default=0))
        unlike = unlike or (sorted(sizes) if len(sizes) > 1 else [])
    if unlike:
        warnings.warn(
            f"A batch has KeyedJaggedTensors of {format_list(unlike)} samples, and its size is "
            f"taken to be {unlike[0]}. Give the planner its batch size in those terms. A pooled "
            "table with several bags for each sample also needs num_poolings in its constraint.",
            PlanningWarning,
            stacklevel=2,
        )
    if not seen:
        given = (
            f"Its last batch is a {type(batch).__name__}" if batch is not None else "It is empty"
        )
        raise InvalidInputError(
            f"batches holds no KeyedJaggedTensor. {given}. Give at least one, as an item or an "
            "attribute of each batch."
        )
    if strays := [reader.name for reader, counted in counts.items() if counted.has_strays]:
        warnings.warn(
            f"Some ids are outside the rows of {format_list(strays)}, and count as evenly spread. "
            "Give the ids as the tables get them, after any hashing.",
            PlanningWarning,
            stacklevel=2,
        )
    for reader, counted in counts.items():
        for position in counted.unseen_features():
            name = reader.features[position]
            raise InvalidInputError(
                f"No batch has the feature {name!r} of table {reader.name}. {suggest(name, seen)}"
            )
    traffic = {
        reader: replace(
            counted.traffic(world_size),
            variable_batches=not variable.isdisjoint(reader.features),
            int64_lengths=narrow.isdisjoint(reader.features),
        )
        for reader, counted in counts.items()
    }
    return {key: traffic[reader] for key, reader in readers.items()}


def _readers(model: nn.Module) -> dict[str, _Reader]:
    """Returns each table under its name, or under its full name if others differ under that."""
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model must be an nn.Module, not a {type(model).__name__}.")
    ranges: dict[str, dict[str, int]] = {}
    remappers: dict[str, dict[str, nn.Module]] = {}
    for path, module in model.named_modules():
        parent = path.rpartition(".")[0]
        ranges[path] = {**ranges.get(parent, {}), **id_ranges(module)}
        remappers[path] = {**remappers.get(parent, {}), **compat.collision_modules(module)}
    found = {
        f"{path}.{one.name}".removeprefix("."): _Reader(
            one.name,
            tuple(one.feature_names or [one.name]),
            ranges[path].get(one.name, one.num_embeddings),
            remappers[path].get(one.name),
        )
        for path, configs, _ in collections_in(model)
        for one in configs
    }
    if not found:
        raise InvalidInputError(
            "The model has no EmbeddingBagCollection or EmbeddingCollection. Give it unsharded."
        )
    users = Counter(reader.name for reader in set(found.values()))
    return {full if users[one.name] > 1 else one.name: one for full, one in found.items()}


def _keyed_tensors(batch: Any) -> list[KeyedJaggedTensor]:
    return [leaf for _, leaf in named_leaves(batch) if isinstance(leaf, KeyedJaggedTensor)]


def _features_in(
    batch: Any, wanted: set[str], seen: dict[str, None]
) -> tuple[dict[str, list[JaggedTensor]], set[int]]:
    """Returns the wanted features, and the samples of each tensor that has some. It adds to `seen`.

    A feature counts once for each tensor that has it, such as the positives' and the negatives',
    unless those have the same ids.
    """
    found: dict[str, list[JaggedTensor]] = defaultdict(list)
    sizes = set()
    for leaf in _keyed_tensors(batch):
        if leaf.values().is_meta:
            raise InvalidInputError(
                "A batch is on the meta device, and has no ids. Give real ones."
            )
        seen |= dict.fromkeys(leaf.keys())
        inverse = leaf.inverse_indices_or_none()
        for name, ids in leaf.to_dict().items():
            if name in wanted and not any(x.values().equal(ids.values()) for x in found[name]):
                found[name].append(ids)
                sizes.add(inverse[1].shape[1] if inverse else leaf.stride())
    return found, sizes - {0}
