"""Measures pooling factors and cache statistics from sample batches."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter.read.demand import MeasuredConstraints
from ilp_planner.adapter.read.tables import Constraints, collections_in, names_of
from ilp_planner.adapter.read.validation import check_constraint_names
from ilp_planner.measure.scan import TableCounts, scan_batches


def constraints_from_batches(
    module: nn.Module,
    batches: Iterable[Any],
    constraints: Constraints | None = None,
    *,
    world_size: int | None = None,
) -> dict[str, ParameterConstraints]:
    """Returns a constraint for each table, with its measured pooling factors and cache statistics.

    The miss rates are for a cache of the most frequent rows, which are ranked on about the first
    half of the batches and tested on the rest. Variable batch sizes count as declared.

    Args:
        batches: One rank's batches: each a `KeyedJaggedTensor`, or a container of them.
        constraints: Those to start from. They are not changed.
        world_size: How many such batches make one step. The default is the process group's size.
    """
    world = world_size or (dist.get_world_size() if dist.is_initialized() else 1)
    given, listed = constraints or {}, list(collections_in(module))
    check_constraint_names(
        given, [names_of(c.name, *_paths_up_from(path)) for path, some, _ in listed for c in some]
    )
    if not listed:
        return dict(given)
    scan = scan_batches(module, batches)
    measured: dict[str, ParameterConstraints] = {}
    for path, configs, pooled in listed:
        for config in configs:
            keys = names_of(config.name, *_paths_up_from(path))
            key = next((key for key in keys if key in given), config.name)
            counted = scan.tables[path, config.name]
            new = measured_constraint(given.get(key) or ParameterConstraints(), counted, world)
            if not pooled and all(feature.has_int64_lengths for feature in counted.features):
                new = MeasuredConstraints(**{**vars(new), "int64_lengths": True})
            # Tables of one name share a constraint, so the busier one stands for both.
            other = measured.get(key, new)
            busier = max(new, other, key=lambda c: sum(c.pooling_factors))
            if (new.batch_sizes or other.batch_sizes) and not busier.batch_sizes:
                size = max(*(new.batch_sizes or other.batch_sizes), *bags_of(counted))
                sizes = [size] * len(busier.pooling_factors)
                busier = dataclasses.replace(busier, batch_sizes=sizes)
            measured[key] = busier
    return {**given, **measured}


def bags_of(counted: TableCounts) -> list[int]:
    return [round(feature.bags / feature.batches) for feature in counted.features]


def measured_constraint(
    old: ParameterConstraints, counted: TableCounts, world: int
) -> ParameterConstraints:
    features, statistics = counted.features, counted.reuse.statistics(world)
    return dataclasses.replace(
        old,
        pooling_factors=[feature.ids / feature.bags for feature in features],
        batch_sizes=bags_of(counted) if any(f.is_variable for f in features) else old.batch_sizes,
        is_weighted=old.is_weighted or any(feature.is_weighted for feature in features),
        cache_params=dataclasses.replace(old.cache_params or CacheParams(), stats=statistics),
    )


def _paths_up_from(path: str) -> list[str]:
    """A collection's tables are named by its path, or by that of a sharded module around it."""
    parts = path.split(".")
    return [".".join(parts[:end]) for end in range(len(parts), 0, -1)]
