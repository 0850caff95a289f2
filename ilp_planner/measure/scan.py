"""Counts every table's ids in sample batches, which it reads once, in a fixed amount of memory."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import nn
from torch.distributed import ReduceOp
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
from ilp_planner.measure.job import Job
from ilp_planner.measure.reuse import Reuse
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import suggest


@dataclass
class FeatureCounts:
    """One feature's totals over the batches that have it, and how its tensors are made."""

    batches: int = 0
    bags: int = 0
    ids: int = 0
    is_variable: bool = False
    is_weighted: bool = False
    has_int64_lengths: bool = True


@dataclass(frozen=True, eq=False)
class TableCounts:
    """What the batches ask of a table. Tables that read the same ids share one of these."""

    name: str
    features: tuple[FeatureCounts, ...]
    ids: IdCounts
    reuse: Reuse


@dataclass(frozen=True)
class Scan:
    """All that the batches showed.

    Attributes:
        tables: Under each collection's path and table's name.
        unlike_sizes: The samples of the tensors in the first batch where those differ.
    """

    tables: Mapping[tuple[str, str], TableCounts]
    unlike_sizes: list[int]


@dataclass(frozen=True)
class _Reader:
    """All that a table's counts depend on, besides the batches."""

    name: str
    features: tuple[str, ...]
    rows: int
    id_range: int
    remapper: nn.Module | None


def scan_batches(model: nn.Module, batches: Iterable[Any]) -> Scan:
    readers, features = _readers(model), defaultdict[str, FeatureCounts](FeatureCounts)
    counts = {
        one: TableCounts(
            one.name,
            tuple(features[name] for name in one.features),
            IdCounts(len(one.features), one.id_range),
            Reuse(one.rows),
        )
        for one in readers.values()
    }
    batch, seen, unlike = None, dict[str, None](), list[int]()
    for batch in each_batch(batches):
        tensors = [leaf for _, leaf in named_leaves(batch) if isinstance(leaf, KeyedJaggedTensor)]
        seen |= {name: None for tensor in tensors for name in tensor.keys()}  # noqa: SIM118
        found, sizes = _count_features(tensors, features)
        for reader, counted in counts.items():
            given = (found.get(name, ()) for name in reader.features)
            arrays = [[arrays_of(one, reader.remapper) for one in some] for some in given]
            counted.ids.add(arrays, min(sizes, default=0))
            counted.reuse.add([ids for some in arrays for ids, _ in some])
        unlike = unlike or (sorted(sizes) if len(sizes) > 1 else [])
    if not seen:
        last = "It is empty" if batch is None else f"Its last batch is a {type(batch).__name__}"
        raise InvalidInputError(
            f"batches holds no KeyedJaggedTensor. {last}. Give at least one, as an item or an "
            "attribute of each batch."
        )
    for reader in counts:
        for name in (name for name in reader.features if not features[name].bags):
            raise InvalidInputError(
                f"No batch has the feature {name!r} of table {reader.name}. {suggest(name, seen)}"
            )
    return Scan({key: counts[reader] for key, reader in readers.items()}, unlike)


def pool_over_ranks(scan: Scan, job: Job) -> None:
    """Makes each rank's counts those of all ranks' batches. Reuse stays the rank's own."""
    tables = list(dict.fromkeys(scan.tables.values()))
    features = list({id(one): one for table in tables for one in table.features}.values())
    totals = np.array([(one.batches, one.bags, one.ids) for one in features], float)
    flags = np.array(
        [(f.is_variable, f.is_weighted, not f.has_int64_lengths) for f in features], float
    )
    job.reduce([totals, *(some for table in tables for some in table.ids.sums)], ReduceOp.SUM)
    job.reduce([flags, *(table.ids.peaks for table in tables)], ReduceOp.MAX)
    for one, counts, found in zip(features, totals, flags, strict=True):
        one.batches, one.bags, one.ids = map(int, counts)
        one.is_variable, one.is_weighted, has_int32_lengths = map(bool, found)
        one.has_int64_lengths = not has_int32_lengths


def _count_features(
    tensors: Iterable[KeyedJaggedTensor], features: Mapping[str, FeatureCounts]
) -> tuple[dict[str, list[JaggedTensor]], set[int]]:
    """Adds a batch to the features' counts. Returns their ids, and the samples of their tensors.

    A feature counts once for each tensor that has it, such as the positives' and the negatives',
    unless those have the same ids.
    """
    found: dict[str, list[JaggedTensor]] = defaultdict(list)
    sizes = set()
    for tensor in tensors:
        if tensor.values().is_meta:
            raise InvalidInputError(
                "A batch is on the meta device, and has no ids. Give real ones."
            )
        inverse = tensor.inverse_indices_or_none()
        for name, ids in tensor.to_dict().items():
            if (counted := features.get(name)) is None:
                continue
            counted.is_variable |= has_variable_sizes(tensor)
            counted.is_weighted |= ids.weights_or_none() is not None
            counted.has_int64_lengths &= has_int64_lengths(tensor)
            if not any(other.values().equal(ids.values()) for other in found[name]):
                found[name].append(ids)
                sizes.add(inverse[1].shape[1] if inverse else tensor.stride())
    for name, some in found.items():
        features[name].batches += 1
        features[name].bags += max(ids.lengths().numel() for ids in some)
        features[name].ids += sum(ids.values().numel() for ids in some)
    return found, sizes - {0}


def _readers(model: nn.Module) -> dict[tuple[str, str], _Reader]:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model must be an nn.Module, not a {type(model).__name__}.")
    ranges: dict[str, dict[str, int]] = {}
    remappers: dict[str, dict[str, nn.Module]] = {}
    for path, module in model.named_modules():
        parent = path.rpartition(".")[0]
        ranges[path] = {**ranges.get(parent, {}), **id_ranges(module)}
        remappers[path] = {**remappers.get(parent, {}), **compat.collision_modules(module)}
    found = {
        (path, one.name): _Reader(
            one.name,
            tuple(one.feature_names or [one.name]),
            one.num_embeddings,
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
    return found
