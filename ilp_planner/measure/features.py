"""Finds each sharded module's ids in a user's batches, and what those ask of its tables."""

from collections.abc import Iterable, Sequence
from itertools import islice
from statistics import fmean
from typing import Any

from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner.types import ParameterConstraints

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.batches import each_batch, named_leaves
from ilp_planner.adapter.read.side_buffers import id_ranges
from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.measure.id_counts import IdCounts, arrays_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

Features = dict[str, KeyedJaggedTensor]
"""One batch's ids, under the path of each module that reads them."""


def _names(table: TableFacts) -> list[str]:
    if table.config is None:
        raise InvalidInputError(
            f"Table {table.full_name} is not in a collection, so no batch names its ids."
        )
    return list(table.config.feature_names or [table.name])


def features_by_module(
    tables: Sequence[TableFacts], batches: Iterable[Any], most: int
) -> list[Features]:
    """Reads at most so many batches."""
    wanted: dict[str, tuple[set[str], bool]] = {}
    for table in tables:
        is_weighted = getattr(table.module, "is_weighted", bool)()
        wanted.setdefault(table.path, (set(), is_weighted))[0].update(_names(table))
    if not wanted:
        raise InvalidInputError("The model has no table that one of the sharders shards.")
    found = [
        {path: _holding(batch, path, *needs) for path, needs in wanted.items()}
        for batch in islice(each_batch(batches), most)
    ]
    if not found:
        raise InvalidInputError("batches is empty. Give at least one batch.")
    return found


def _holding(batch: Any, path: str, names: set[str], is_weighted: bool) -> KeyedJaggedTensor:
    given = [leaf for _, leaf in named_leaves(batch) if isinstance(leaf, KeyedJaggedTensor)]
    if fitting := [features for features in given if names <= set(features.keys())]:
        return max(fitting, key=lambda one: (one.weights_or_none() is not None) == is_weighted)
    missing = min((names - set(one.keys()) for one in given), key=len, default=names)
    raise InvalidInputError(
        f"No KeyedJaggedTensor of a batch has all features of {path or 'the model'}. The nearest "
        f"lacks {format_list(sorted(missing))}."
    )


def demand_in(tables: Sequence[TableFacts], batches: Sequence[Features]) -> dict[str, Any]:
    """Returns the planner's `batch_size`, `constraints` and `traffic` for just these batches."""
    by_key = [{path: one.to_dict() for path, one in batch.items()} for batch in batches]
    constraints, traffic = {}, {}
    size = max(1, *(one.stride() for one in batches[0].values()))
    for table in tables:
        steps = [[batch[table.path][name] for name in _names(table)] for batch in by_key]
        columns = list(zip(*steps, strict=True))
        sizes = [max(1, round(fmean(one.lengths().numel() for one in some))) for some in columns]
        ids = [fmean(one.values().numel() for one in some) for some in columns]
        factors = [count / size for count, size in zip(ids, sizes, strict=True)]
        constraints[table.name] = ParameterConstraints(pooling_factors=factors, batch_sizes=sizes)
        id_range = id_ranges(table.module).get(table.name, table.weight.shape[0])
        counts = IdCounts(len(columns), id_range)
        remapper = compat.collision_modules(table.module).get(table.name)
        for step in steps:
            counts.add([[arrays_of(one, remapper)] for one in step], size)
        traffic[table.full_name] = counts.traffic(ranks=1)
    return {"batch_size": size, "constraints": constraints, "traffic": traffic}
