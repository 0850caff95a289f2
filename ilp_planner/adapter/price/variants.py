"""The options to price, before they have a price: an offer, a split and a cache factor."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby

import torch
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.sharding_plan import calculate_shard_sizes_and_offsets
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.problem.data import Option
from ilp_planner.problem.layouts import rows_in_buckets

CACHING_KERNELS = ("fused_uvm_caching", "quant_uvm_caching")

Split = tuple[tuple[int, int, int], ...]
"""For each run of equal shards: how many there are, and the rows and the columns of each."""


@dataclass(frozen=True)
class Variant:
    """An offer, with the shards and the cache load factor at which it is to be priced.

    Attributes:
        cache_factor: If given, it takes the place of the offer's own.
        is_priced: The offer has just these shards, with the enumerator's prices on them.
    """

    offer: ShardingOption
    split: Split
    cache_factor: float | None = None
    is_priced: bool = False


def split_of(sizes: Sequence[Sequence[int]]) -> Split:
    return tuple((len(list(same)), size[0], size[1]) for size, same in groupby(sizes))


def split_of_option(option: Option) -> Split:
    """Joins neighbouring runs of one size, which traffic may have priced apart."""
    alike = groupby(option.runs, lambda run: (run.rows, run.columns))
    return tuple((sum(run.count for run in same), *size) for size, same in alike)


def torchrec_split(model: Model, offer: ShardingOption, width: int | None) -> Split:
    """Returns TorchRec's split of the offer's table, but with rows divided evenly in training."""
    kind, topology = offer.sharding_type, model.topology
    memory = None
    if kind == "row_wise" and offer.compute_kernel.startswith("quant"):
        memory = tuple(compat.enumerator_state(model.enumerator).memory_sizes)
    hosts = topology.world_size, compat.host_size(topology)
    buckets = model.facts[offer.path, offer.name].buckets
    return split_by_torchrec(tuple(offer.tensor.shape), hosts, kind, width, memory, buckets)


@lru_cache(maxsize=256)  # A table's kernels share their splits, and equal tables do too.
def split_by_torchrec(
    shape: tuple[int, ...],
    hosts: tuple[int, int],
    kind: str,
    width: int | None,
    memory: tuple[int, ...] | None = None,
    buckets: int | None = None,
) -> Split:
    """`hosts` has the number of all ranks, and of one host's.

    TorchRec lists every shard, which is slow on many ranks, so those splits are worked out here.
    """
    (rows, columns), world = shape, hosts[0]
    if compat.is_tested() and kind == "data_parallel":
        return ((world, rows, columns),)
    if (compat.is_tested() or buckets) and kind == "row_wise" and rows and not memory:
        return tuple((*run, columns) for run in rows_in_buckets(rows, buckets, world))
    table, sizes = torch.empty(shape, device="meta"), list(memory) if memory else None
    return split_of(calculate_shard_sizes_and_offsets(table, *hosts, kind, width, sizes)[0])


def offered_variants(model: Model, table: ModelTable) -> list[Variant]:
    """Returns a variant for each offer. Uneven rows are evened out if that can be priced."""
    if not model.offers_are_priced:
        width = table.facts.constraint.min_partition
        return [Variant(offer, torchrec_split(model, offer, width)) for offer in table.offers]
    variants = []
    for offer in table.offers:
        split = split_of([shard.size for shard in offer.shards])
        uneven = runtime.has_uneven_rows(table, offer.sharding_type, offer.compute_kernel, split)
        if uneven and model.enumerator is not None and not runtime.is_placeholder(table, split):
            variants.append(Variant(offer, torchrec_split(model, offer, None)))
        else:
            variants.append(Variant(offer, split, is_priced=True))
    return variants


def with_cache_factor(offer: ShardingOption, factor: float | None) -> ShardingOption:
    """Returns a shallow copy of the offer, with this factor if one is given."""
    copied = object.__new__(type(offer))
    vars(copied).update(vars(offer))
    if factor is not None:
        copied.cache_params = replace(offer.cache_params or CacheParams(), load_factor=factor)
    return copied
