"""The last step of the pipeline, which builds TorchRec's objects for the chosen options."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Any

from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import Shard, ShardingOption
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog, Entry
from ilp_planner.adapter.price.variants import with_cache_factor
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.problem.caches import stated_cache_factors
from ilp_planner.problem.data import Option, Plan, Problem
from ilp_planner.problem.layouts import shard_boxes


def to_sharding_option(
    entry: Entry,
    option: Option,
    ranks_per_host: int,
    ranks: Sequence[int | None] | None = None,
    cache_factor: float | None = None,
) -> ShardingOption:
    """Builds a `ShardingOption` that shares nothing changeable with the enumerator's own.

    It is marked, so that `ILPPartitioner` does not count its buffers again.
    """
    offer = entry.offer_as(option)
    result = with_cache_factor(offer, cache_factor)
    for name in ("cache_params", "key_value_params"):
        if (value := getattr(result, name, None)) is not None:
            setattr(result, name, dataclasses.replace(value))
    result.input_lengths = copy.copy(offer.input_lengths)
    result.shards = to_shards(option, ranks_per_host, ranks)
    result.priced_by_ilp = True
    return result


def to_shards(
    option: Option, ranks_per_host: int, ranks: Sequence[int | None] | None
) -> list[Shard]:
    boxes = shard_boxes(option, ranks_per_host)
    placed = zip(boxes, option.shards(), ranks or [None] * len(boxes), strict=True)
    return [
        Shard(size, offset, compat.to_storage(run), compat.to_perf(run), rank)
        for (size, offset), run, rank in placed
    ]


def decode(catalog: Catalog, problem: Problem, plan: Plan) -> list[ShardingOption]:
    """Returns each table's chosen option, with the rank of each shard set."""
    factors = stated_cache_factors(problem, plan)
    options = [
        to_sharding_option(
            entry, table.options[at.option], problem.ranks_per_host, at.ranks, factor
        )
        for entry, table, at, factor in zip(
            catalog.entries, problem.tables, plan, factors, strict=True
        )
    ]
    return keep_caches_apart(options, problem)


def sharding_plan(options: list[ShardingOption], topology: Any, problem: Problem) -> ShardingPlan:
    """Returns TorchRec's plan. It lists a module under each of its paths, as stock's does."""
    plan = to_sharding_plan(options, topology)
    for table in problem.tables:
        for path in table.other_paths if table.module in plan.plan else ():
            plan.plan[path] = plan.plan[table.module]
    return plan


def search_space(catalog: Catalog, problem: Problem) -> list[ShardingOption]:
    """Returns every option without ranks, as the stock enumerator would give them."""
    return [
        to_sharding_option(
            entry,
            option,
            problem.ranks_per_host,
            cache_factor=option.cache_factor if option.states_cache_factor else None,
        )
        for entry, table in zip(catalog.entries, problem.tables, strict=True)
        for option in table.options
    ]
