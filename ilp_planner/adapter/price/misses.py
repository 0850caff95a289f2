"""Prices the misses of a prefetched cache, where TorchRec takes them to be free.

Under the prefetch pipeline it prices a cache's lookups as those in HBM. It adds the time to fetch
only if the table has cache statistics and a stated load factor.
"""

from dataclasses import replace

from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.price.storage import CACHED
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.problem.data import Option
from ilp_planner.problem.ids import spread_of


def with_misses(estimators: CostModel, model: Model) -> CostModel:
    """A shard's `miss_ms` is its share of the missed rows, sent over the link to the host."""
    ranks, bytes_per_ms = model.topology.world_size, model.topology.hbm_to_ddr_mem_bw

    def priced(table: ModelTable, option: Option) -> Option:
        if option.kernel != CACHED or any(run.prefetch_ms for run in option.runs):
            return option
        demand, rows, missed = table.demand, table.facts.weight.shape[0], option.cache_fetches
        if missed is None:
            missed = spread_of(rows, demand).distinct(demand.ids * ranks, option.cache_factor or 0)
        ms = missed / rows * demand.element_bytes / bytes_per_ms
        runs = (replace(run, miss_ms=ms * run.rows * run.columns) for run in option.runs)
        return replace(option, runs=tuple(runs))

    def adjust(table: ModelTable, options: list[Option]) -> list[Option]:
        return [priced(table, one) for one in options] if table.cache.is_prefetched else options

    return Adjusted(estimators, adjust, lambda table: table.cache.is_prefetched and table.demand)
