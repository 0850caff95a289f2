"""Options beyond the enumerator's: other column widths, and other cache load factors."""

from collections.abc import Collection, Iterable, Mapping, Sequence

from torchrec.distributed.planner.types import ShardingOption

from ilp_planner.adapter import runtime
from ilp_planner.adapter.price.catalog import Entry
from ilp_planner.adapter.price.storage import CACHED
from ilp_planner.adapter.price.variants import (
    Variant,
    split_of_option,
    torchrec_split,
)
from ilp_planner.adapter.read.exchange import LEAST_BALANCING_WIDTH, LEAST_WIDTH
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.costs.caches import thrashes
from ilp_planner.problem.data import Plan, Problem, choices_of
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, STEP_TIME
from ilp_planner.problem.ids import spread_of
from ilp_planner.problem.settings import Objective

Factors = Mapping[TableKey, Collection[float]]
"""The cache load factors to offer each table."""


def has_free_factor(table: ModelTable, offer: ShardingOption) -> bool:
    """Whether this is a cached option whose size the user has left open."""
    is_fixed = (
        offer.cache_load_factor is not None or table.cache.is_factor_given or table.cache.sets
    )
    return offer.compute_kernel == CACHED and not is_fixed


def _may_shrink(entry: Entry, offer: ShardingOption, objective: Objective) -> bool:
    """Whether the objective would notice the cost of a cache that is smaller than the default.

    Under the prefetch pipeline, only prefetch time tells a small cache from a large one.
    That time is zero without statistics, and TorchRec's critical path leaves it out. A profile
    always prices a cache's misses.
    """
    params = offer.cache_params
    if not entry.table.cache.is_prefetched or objective.minimize == STEP_TIME.name:
        return True
    is_counted = objective.minimize == MAX_RANK.name or (
        objective.prefetch and objective.minimize == CRITICAL_PATH.name
    )
    return bool(params and params.stats) and is_counted and objective.tolerance == 0


def _is_ruled_out(model: Model, entry: Entry, offer: ShardingOption, factor: float) -> bool:
    """Whether a cache of this size thrashes, in a table that could stay uncached in host memory.

    Only a profile prices that kernel truly. By TorchRec's estimates any cache is far faster.
    """
    uncached = offer.sharding_type, "fused_uvm"
    if not any((o.sharding_type, o.kernel) == uncached and o.runs[0].step for o in entry.options):
        return False
    demand, stats = entry.table.demand, offer.cache_params and offer.cache_params.stats
    fetches = float(stats.expected_miss_rate(factor) * stats.expected_lookups) if stats else None
    spread = spread_of(entry.table.facts.weight.shape[0], demand)
    return thrashes(spread, demand.ids * model.topology.world_size, factor, fetches)


def legal_widths(table: TableFacts) -> list[int]:
    dim = table.weight.shape[1]
    least = table.constraint.min_partition or LEAST_WIDTH
    return [width for width in range(4, dim + 1, 4) if dim % width == 0 and width >= least]


def balancing_widths(model: Model, table: ModelTable) -> list[int]:
    """Returns the column widths that let a sequence table with uneven rows spread over all ranks.

    Column shards get equal loads whatever the ids are, but the enumerator offers few of them.
    """
    facts, dim = table.facts, table.facts.weight.shape[1]
    is_open = not (model.offers_are_priced or facts.constraint.min_partition)
    if facts.pooled or not (is_open and table.demand.traffic.is_uneven):
        return []
    least = max(LEAST_BALANCING_WIDTH, dim // model.topology.world_size)
    return [width for width in range(4, dim // 2 + 1, 4) if dim % width == 0 and width >= least]


def new_variants(
    model: Model, entry: Entry, widths: Iterable[int], factors: Factors, objective: Objective
) -> list[Variant]:
    """Lists the table's variants at these widths and factors, but for those that it has."""
    known = {
        (o.sharding_type, o.kernel, o.runs[0].columns, o.cache_factor): None for o in entry.options
    }
    usable = {key[:2] for key in known}
    variants = []
    for offer in entry.table.offers:
        kind, kernel = offer.sharding_type, offer.compute_kernel
        if (kind, kernel) not in usable or not runtime.is_fused(kernel):
            continue
        own = next(o for o in entry.options if (o.sharding_type, o.kernel) == (kind, kernel))
        splits = [split_of_option(own)]
        splits += [
            torchrec_split(model, offer, width) for width in widths if kind in runtime.COLUMN_TYPES
        ]
        sizes = [own.cache_factor if own.states_cache_factor else None]
        if has_free_factor(entry.table, offer):
            least = 0 if _may_shrink(entry, offer, objective) else entry.table.cache.default_factor
            offered = (f for f in factors.get(entry.table.facts.key, ()) if f >= least)
            sizes += [f for f in offered if not _is_ruled_out(model, entry, offer, f)]
        for split in splits:
            for factor in sizes:
                key = kind, kernel, split[0][2], factor or own.cache_factor
                if key not in known:
                    known[key] = None
                    variants.append(Variant(offer, split, factor))
    return variants


def everywhere(model: Model, grid: Sequence[float]) -> Factors:
    """Offers the grid to each table whose factor is ours to choose."""
    free = (t for t in model.tables if any(has_free_factor(t, offer) for offer in t.offers))
    return {table.facts.key: grid for table in free}


def refined(problem: Problem, plan: Plan, grid: Sequence[float], steps: int) -> Factors:
    """Divides the grid into finer steps on each side of each factor that the plan chose from it."""
    found = {}
    for table, option, _ in choices_of(problem, plan):
        if (factor := option.cache_factor) is not None and factor in grid:
            below = max((f for f in grid if f < factor), default=factor)
            above = min((f for f in grid if f > factor), default=1.0)
            found[table.module, table.name] = sorted(
                {
                    round(factor + (end - factor) * n / steps, 5)
                    for end in (below, above)
                    for n in range(1, steps)
                }
            )
    return found
