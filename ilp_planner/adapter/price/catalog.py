"""The second step of the pipeline, which prices every option and keeps those that can run."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import get_tensor_size_bytes

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.avoided import Avoided, avoided_among
from ilp_planner.adapter.price.buffers import own_batch_bytes, step_of
from ilp_planner.adapter.price.cost_model import CostModel
from ilp_planner.adapter.price.layers import layered
from ilp_planner.adapter.price.own_times import ShardTime, with_own_times
from ilp_planner.adapter.price.variants import Variant, offered_variants, with_cache_factor
from ilp_planner.adapter.read.hardware import bandwidths_of
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.adapter.table_settings import (
    CACHE_RESERVED_MEMORY,
    CACHE_SETS,
    EVICTION,
    settings_of,
)
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.problem.conditions import Conditions
from ilp_planner.problem.data import BUCKETS, OTHER_PATHS, Capacity, Option, Problem, Table
from ilp_planner.problem.diff import Shardings, TableSharding
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.step import StepModel
from ilp_planner.problem.traffic import TableTraffic

CheckTime = Callable[[], None]
"""Is called before each table is priced, and raises if there is no time left."""


@dataclass(frozen=True)
class Entry:
    """One table's priced options.

    Attributes:
        offers: For each option, the offer that it was made from.
        notes: Why other options were left out.
        avoided: Says which of the options a problem leaves out too.
    """

    table: ModelTable
    options: tuple[Option, ...] = ()
    offers: tuple[ShardingOption, ...] = ()
    notes: tuple[str, ...] = ()
    avoided: Avoided | None = None

    def offer_for(self, option: Option) -> ShardingOption:
        """Returns the offer that this option was made from, or else the nearest one to it."""
        for known, offer in zip(self.options, self.offers, strict=True):
            if known.runs is option.runs and known.sharding_type == option.sharding_type:
                return offer
        return self.table.offer(option.sharding_type, option.kernel) or self.table.offers[0]

    def offer_as(self, option: Option) -> ShardingOption:
        """Returns a shallow copy of that offer, with the option's own sharding type and kernel."""
        offer = with_cache_factor(self.offer_for(option), None)
        offer.sharding_type, offer.compute_kernel = option.sharding_type, option.kernel
        return offer


@dataclass(frozen=True)
class Catalog:
    """A model with priced options.

    Attributes:
        step_model: The profile's part of a step that no option carries, if there is a profile.
        covers, untried: The options that it has, and those there was no time to price, in words.
    """

    model: Model
    cost_model: CostModel
    entries: tuple[Entry, ...]
    step_model: StepModel | None = None
    covers: tuple[str, ...] = ("the enumerator's options that the runtime can train",)
    untried: tuple[str, ...] = ()


def price_offers(
    model: Model,
    estimators: CostModel,
    profile: MachineProfile | None = None,
    check_time: CheckTime | None = None,
    own_times: ShardTime | None = None,
) -> Catalog:
    """Prices every offer. The time is not checked if a user's enumerator has done that work."""
    cost_model, step_model = layered(estimators, model, profile)
    cost_model = cost_model if own_times is None else with_own_times(cost_model, model, own_times)
    entries = tuple(Entry(table, notes=table.notes) for table in model.tables)
    empty = Catalog(model, cost_model, entries, step_model)
    if model.is_served:
        empty = replace(empty, covers=("the enumerator's options that the runtime can serve",))
    check_time = None if model.offers_are_priced else check_time
    return extend(empty, lambda entry: offered_variants(model, entry.table), check_time)


def extend(
    catalog: Catalog,
    variants_of: Callable[[Entry], Sequence[Variant]],
    check_time: CheckTime | None = None,
) -> Catalog:
    """Returns the catalog with more options. The others keep their index, so old plans stay valid.

    Equal tables are priced once, and share one tuple of options if the runtime treats them alike.
    """
    device = catalog.model.device
    priced: dict[Hashable, list[Option]] = {}
    shared: dict[int, tuple[Option, ...]] = {}
    entries = []
    for entry in catalog.entries:
        if check_time:
            check_time()
        table, variants = entry.table, variants_of(entry)
        if not variants:
            entries.append(entry)
            continue
        asked = [
            (v.offer.sharding_type, v.offer.compute_kernel, v.split, v.cache_factor)
            for v in variants
        ]
        key = catalog.cost_model.price_key(table), tuple(asked)
        if (prices := priced.get(key)) is None:
            prices = priced[key] = catalog.cost_model.price(table, variants)
        pairs = [
            (v, _vet(table, option, device)) for v, option in zip(variants, prices, strict=True)
        ]
        kept = [(variant.offer, option) for variant, option in pairs if isinstance(option, Option)]
        options = entry.options + tuple(option for _, option in kept)
        if options == shared.get(id(prices)):
            options = shared[id(prices)]
        shared[id(prices)] = options
        reasons = (reason for _, reason in pairs if isinstance(reason, str))
        entries.append(
            Entry(
                table,
                options=options,
                offers=entry.offers + tuple(offer for offer, _ in kept),
                notes=tuple(dict.fromkeys((*entry.notes, *reasons))),
                avoided=entry.avoided or avoided_among(catalog.model, table, options),
            )
        )
    return replace(catalog, entries=tuple(entries))


def _vet(table: ModelTable, option: Option, device: str) -> Option | str:
    """Returns the option with its ties to other tables, or else why the runtime cannot take it."""
    refusal = next(runtime.refusals(table, option, device), None)
    return refusal or runtime.with_ties(table, option, device)


def to_problem(
    catalog: Catalog,
    objective: Objective,
    rules: PlacementRules,
    previous: Shardings | None = None,
    **others: Any,
) -> Problem:
    """A table may go on being trained as it was under `previous`.

    `others` are fields of the problem that a catalog does not know.
    """
    model = catalog.model
    host = compat.host_size(model.topology)
    towers, order = runtime.tower_rules(model.tables)
    hosts = model.topology.world_size // host
    shared: dict[Hashable, tuple[Option, ...]] = {}
    tables, covers = [], ", and ".join(catalog.covers)
    for entry in catalog.entries:
        reasons = reasons_to_avoid(model, entry, (previous or {}).get(entry.table.facts.key))
        kept = tuple(o for o, reason in zip(entry.options, reasons, strict=True) if not reason)
        kept = shared.setdefault(tuple(map(id, kept)), kept)
        tables.append(_table(entry, kept, tuple(dict.fromkeys(filter(None, reasons)))))
    if model.keep_training and any(table.optimizer.declared for table in model.tables):
        covers += ", where declared optimizers train as unsharded"
    fields = {"conditions": conditions_of(model), **others}
    return Problem(
        tables=tuple(tables),
        ranks=_capacities(model),
        ranks_per_host=host,
        objective=objective,
        rules=replace(rules, same_host=(*rules.same_host, *towers)),
        host_order=tuple(order),
        rising_hosts=tuple(runtime.towers_to_keep_apart(model.tables, order, hosts)),
        device=model.topology.compute_device,
        devices_per_node=model.topology.local_world_size,
        reserved_share=model.reserved.share,
        dense_parameters=model.dense_parameters,
        dense_bytes=model.dense_bytes,
        search_space=covers,
        step_model=catalog.step_model,
        is_serving=model.is_served,
        **fields,
    )


def freed_of_training(catalog: Catalog) -> Catalog:
    """Returns the catalog as it is under `keep_training=False`, which changes no price."""
    return replace(catalog, model=replace(catalog.model, keep_training=False))


def reasons_to_avoid(
    model: Model, entry: Entry, old: TableSharding | None = None
) -> list[str | None]:
    """Returns why a problem leaves out each of the table's options, or None where it does not."""
    if (avoided := entry.avoided) is None:
        return []
    return [
        avoided.kernels.get(option.kernel)
        or (avoided.change(option, old) if model.keep_training else None)
        for option in entry.options
    ]


def conditions_of(model: Model) -> Conditions:
    with_sgd = (one.optimizer for one in model.tables if one.optimizer.name == "EXACT_SGD")
    return Conditions(
        model.batch_size,
        bandwidths=bandwidths_of(model.topology),
        reserved_for_ids=model.reserved.for_ids,
        counts_peak=True,
        reserved_for_dense=model.reserved.for_dense,
        traced_batch_bytes=model.reserved.traced.batch_bytes,
        recomputed=model.reserved.traced.recomputed,
        declares_sgd=any(optimizer.declared for optimizer in with_sgd),
        keep_training=model.keep_training,
    )


def _capacities(model: Model) -> tuple[Capacity, ...]:
    """A reservation can leave a rank with less than nothing, which counts as no room."""
    steps = [step_of(table, model) for table in model.tables if model.holds_own_batch]
    own = own_batch_bytes(steps, model.reserved)
    batch = (0, own) if model.topology.compute_device == "cpu" else (own, 0)
    ranks = []
    for whole, left in zip(model.topology.devices, model.available.devices, strict=True):
        hbm, ddr, ssd = (max(0, size) for size in compat.storage_bytes(left.storage))
        total_hbm, total_ddr, _ = compat.storage_bytes(whole.storage)
        reserved = max(0, total_hbm - hbm), max(0, total_ddr - ddr)
        ranks.append(Capacity(hbm, ddr, ssd, *reserved, *batch))
    return tuple(ranks)


def _table(entry: Entry, options: tuple[Option, ...], notes: tuple[str, ...]) -> Table:
    facts, offers = entry.table.facts, entry.table.offers
    rows, dim = facts.weight.shape
    return Table(
        name=facts.name,
        options=options,
        module=facts.path,
        rows=rows,
        dim=dim,
        weight_bytes=weight_bytes_of(facts, entry.table.demand.traffic),
        notes=entry.notes + notes,
        settings=_settings(entry.table) if offers else {},
        demand=entry.table.demand,
    )


def weight_bytes_of(table: TableFacts, traffic: TableTraffic) -> int:
    """A virtual table has only its live rows."""
    if table.is_virtual:
        return (traffic.live_rows or 0) * table.weight.shape[1] * table.element_bytes
    return get_tensor_size_bytes(table.weight)


def _settings(table: ModelTable) -> dict[str, Any]:
    """Returns the plan's settings for the table, and what else it takes to write that plan."""
    others = {
        OTHER_PATHS: list(table.facts.other_paths),
        BUCKETS: table.facts.buckets,
        EVICTION: table.facts.eviction,
        CACHE_SETS: table.cache.sets,
        CACHE_RESERVED_MEMORY: table.cache.reserved_memory,
    }
    return settings_of(table.offers[0]) | {name: value for name, value in others.items() if value}
