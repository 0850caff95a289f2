"""Measures pooling factors and cache statistics from sample batches."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter.read.batches import (
    each_batch,
    has_int64_lengths,
    has_variable_sizes,
    named_leaves,
)
from ilp_planner.adapter.read.demand import MeasuredConstraints
from ilp_planner.adapter.read.tables import Constraints, collections_in, names_of
from ilp_planner.adapter.read.validation import check_constraint_names
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.wording import suggest

_BINS = 1000


def constraints_from_batches(
    module: nn.Module,
    batches: Iterable[Any],
    constraints: Constraints | None = None,
    *,
    world_size: int | None = None,
) -> dict[str, ParameterConstraints]:
    """Returns a constraint for each table, with its measured pooling factors and cache statistics.

    Args:
        batches: One rank's batches: each a `KeyedJaggedTensor`, or a container of them.
        constraints: Those to start from. They are not changed.
        world_size: How many such batches make one step. The default is the process group's size.
    """
    world = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
    ids: dict[str, dict[int, torch.Tensor]] = defaultdict(dict)
    samples: dict[str, int] = defaultdict(int)
    variable, weighted, narrow = set(), set(), set()
    for number, batch in enumerate(each_batch(batches)):
        leaves = (leaf for _, leaf in named_leaves(batch))
        for features in (leaf for leaf in leaves if isinstance(leaf, KeyedJaggedTensor)):
            for feature, values in features.to_dict().items():
                ids[feature][number] = values.values().cpu()
                samples[feature] += values.lengths().numel()
                variable |= {feature} if has_variable_sizes(features) else set()
                weighted |= {feature} if values.weights_or_none() is not None else set()
                narrow |= set() if has_int64_lengths(features) else {feature}
    if not ids:
        raise InvalidInputError("batches holds no KeyedJaggedTensor. Give at least one.")
    measured: dict[str, ParameterConstraints] = {}
    given, listed = constraints or {}, list(collections_in(module))
    check_constraint_names(
        given, [names_of(c.name, *_paths_up_from(path)) for path, some, _ in listed for c in some]
    )
    for path, configs, pooled in listed:
        for config in configs:
            names = config.feature_names or [config.name]
            if missing := [name for name in names if not samples.get(name)]:
                raise InvalidInputError(
                    f"No batch has the feature {missing[0]!r} of table {config.name}. "
                    f"{suggest(missing[0], ids)}"
                )
            keys = names_of(config.name, *_paths_up_from(path))
            key = next((key for key in keys if key in given), config.name)
            old = given.get(key) or ParameterConstraints()
            sizes = [round(samples[name] / len(ids[name])) for name in names]
            statistics = _cache_statistics(
                [ids[name] for name in names], config.num_embeddings, world
            )
            new = dataclasses.replace(
                old,
                pooling_factors=[sum(map(len, ids[n].values())) / samples[n] for n in names],
                batch_sizes=sizes if variable.intersection(names) else old.batch_sizes,
                is_weighted=old.is_weighted or bool(weighted.intersection(names)),
                cache_params=dataclasses.replace(
                    old.cache_params or CacheParams(), stats=statistics
                ),
            )
            if not pooled and narrow.isdisjoint(names):
                new = MeasuredConstraints(**{**vars(new), "int64_lengths": True})
            # Tables of one name share a constraint, so the busier one stands for both.
            other = measured.get(key, new)
            busier = max(new, other, key=lambda c: sum(c.pooling_factors))
            if (new.batch_sizes or other.batch_sizes) and not busier.batch_sizes:
                size = max(new.batch_sizes or other.batch_sizes)
                sizes = [max(size, *sizes)] * len(busier.pooling_factors)
                busier = dataclasses.replace(busier, batch_sizes=sizes)
            measured[key] = busier
    return {**given, **measured}


def _paths_up_from(path: str) -> list[str]:
    """A collection's tables are named by its path, or by that of a sharded module around it."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]


def _cache_statistics(
    features: list[dict[int, torch.Tensor]], rows: int, world: int
) -> EmbeddingOffloadStats:
    """Estimates the miss rate of a cache of the most frequent rows, by its size.

    Rows are ranked on the first half of the batches, and hits are counted on the second half.
    Ranking and counting on the same ids would make any short sample look fully cacheable. An id
    that the first half lacks is taken to be equally likely in any of the other rows.
    """
    numbers = sorted({number for feature in features for number in feature})
    steps = [torch.cat([f[n] for f in features if n in f]).long() % rows for n in numbers]
    parts = [part.unique() for part in (steps if len(steps) > 1 else steps[0].tensor_split(2))]
    earlier, later = torch.cat(parts[: len(parts) // 2]), torch.cat(parts[len(parts) // 2 :])
    seen, counts = earlier.unique(return_counts=True)
    place = counts.argsort(descending=True, stable=True).argsort()
    known = torch.isin(later, seen)
    bins = min(_BINS, rows)
    positions = place[torch.searchsorted(seen, later[known])]
    hits = torch.bincount(positions * bins // rows, minlength=bins).double()
    unseen_rows = torch.linspace(0, rows, bins + 1, dtype=torch.double).clamp(min=len(seen)).diff()
    hits += (~known).sum() * unseen_rows / max(1, rows - len(seen))
    misses = 1 - hits.cumsum(0) / hits.sum() if hits.sum() else hits
    distinct = sum(len(step.unique()) for step in steps) / len(steps)
    lookups = round(min(rows, distinct * world))
    return EmbeddingOffloadStats(float(misses.mean()), lookups, hits.float(), rows)
