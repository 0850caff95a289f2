"""The first step of the pipeline, which reads a model's tables and what is offered for each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from torchrec.distributed.planner.types import ShardingOption, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read import ascend, validation
from ilp_planner.adapter.read.demand import Traffic, demand_of, measured_pooling
from ilp_planner.adapter.read.inputs import ModelInputs, after_reservation
from ilp_planner.adapter.read.kernels import CacheSettings, cache_settings
from ilp_planner.adapter.read.offers import list_offers
from ilp_planner.adapter.read.optimizers import OptimizerState, optimizer_state
from ilp_planner.adapter.read.side_buffers import SideBuffers, side_buffers
from ilp_planner.adapter.read.tables import (
    TableFacts,
    TableKey,
    collections_in,
    dense_size,
    find_tables,
    tables_of_options,
)
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.problem.diff import KernelSettings
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import Demand
from ilp_planner.problem.wording import format_list

_TYPE_ORDER = {kind: position for position, kind in enumerate(LAYOUT_OF_TYPE)}
NO_DEMAND = Demand(batch_size=0, ids=0, bags=0)


@dataclass(frozen=True)
class ModelTable:
    """A table, its optimizer, its cache, and the enumerator's offers that this cluster can hold.

    Attributes:
        notes: Why some offers were left out.
        in_pods: The cluster's hosts are pods of several machines.
    """

    facts: TableFacts
    optimizer: OptimizerState
    cache: CacheSettings
    offers: tuple[ShardingOption, ...]
    notes: tuple[str, ...] = ()
    in_pods: bool = False
    demand: Demand = NO_DEMAND

    @cached_property
    def side(self) -> SideBuffers:
        return side_buffers(self.facts)

    @property
    def could_dedup(self) -> bool:
        """Whether `use_index_dedup` is off, and it is known what turning it on would save."""
        is_known = self.demand.traffic.distinct_share is not None
        return is_known and not self.facts.pooled and not self.demand.index_dedup

    def under(self, settings: KernelSettings | None) -> "ModelTable":
        """Returns the table as it is with a plan's own settings in place of its constraint's."""
        if settings is None:
            return self
        constraint = replace(self.facts.constraint, enforce_hbm=settings.enforce_hbm)
        facts = replace(self.facts, constraint=constraint)
        cache = cache_settings(facts, settings)
        return replace(self, facts=facts, optimizer=optimizer_state(facts), cache=cache)

    def offer(self, sharding_type: str, kernel: str) -> ShardingOption | None:
        wanted = sharding_type, kernel
        return next((o for o in self.offers if (o.sharding_type, o.compute_kernel) == wanted), None)


@dataclass(frozen=True)
class Model:
    """All that pricing needs to know.

    Attributes:
        facts: Every table that a sharder shards. `tables` has those that the enumerator lists.
        available: The topology, less what the storage reservation sets aside.
        enumerator: What made the offers. A partitioner is not told, and has None.
        device: The kind of device whose runtime must take the plan.
        reserved_share: The share of each device that the reservation sets aside.
    """

    facts: Mapping[TableKey, TableFacts]
    tables: tuple[ModelTable, ...]
    topology: Topology
    available: Topology
    enumerator: Any
    device: str
    reserved_share: float = 0.0
    dense_parameters: int = 0
    dense_bytes: int = 0
    exact_state: bool = False
    reserved_for_ids: int = 0

    @property
    def offers_are_priced(self) -> bool:
        """Whether the offers come with shards and prices. Our own listing leaves those out."""
        return not isinstance(self.enumerator, compat.ListingEnumerator)


def _go_on() -> None:
    """Stands for a check of the time, where there is no limit."""


def read_model(inputs: ModelInputs, check_time: Callable[[int], None] | None = None) -> Model:
    """`check_time` is told the number of tables, and may raise. A user's enumerator is not cut."""
    topology = inputs.topology
    validation.check_topology(topology)
    facts = find_tables(inputs.module, inputs.sharders, inputs.constraints)
    check = partial(check_time, len(facts)) if check_time and not inputs.enumerator else _go_on
    validation.check_tables(facts, topology.compute_device)
    listed = collections_in(inputs.module) if inputs.traffic else ()
    others = [(path, config.name) for path, configs, _ in listed for config in configs]
    validation.check_traffic(inputs.traffic, facts, others)
    measured = measured_pooling(facts.values(), inputs.traffic, inputs.batch_size)
    if measured and inputs.enumerator is None:
        inputs = replace(inputs, constraints={**inputs.constraints, **measured})
        facts = find_tables(inputs.module, inputs.sharders, inputs.constraints)
    available = after_reservation(inputs)
    enumerator = inputs.enumerator or compat.ListingEnumerator(
        topology, inputs.batch_size, inputs.constraints
    )
    repeated = {path for table in facts.values() for path in table.other_paths}
    offers = list_offers(enumerator, inputs, facts.values(), check)
    offers = [offer for offer in offers if offer.path not in repeated]
    if inputs.ascend_range:
        offers = ascend.in_range(offers, facts.values())
    tables, share = (
        _with_offers(facts, offers, topology, inputs.traffic, inputs.index_dedup, check),
        compat.reserved_share(inputs.reservation),
    )
    dense, device = dense_size(inputs.module, facts), inputs.device or topology.compute_device
    model = Model(facts, tables, topology, available, enumerator, device, share, *dense)
    for_ids = compat.reserved_for_ids(inputs.reservation)
    return replace(model, exact_state=inputs.exact_state, reserved_for_ids=for_ids)


def read_offers(
    offers: Sequence[ShardingOption], enumerator: Any, available: Topology, traffic: Traffic
) -> Model:
    """Reads the model as a proposer or a partitioner sees it, which is only through its offers."""
    facts = tables_of_options(offers, enumerator)
    validation.check_topology(available, reserved=True)
    validation.check_tables(facts, available.compute_device)
    validation.check_traffic(traffic, facts)
    tables = _with_offers(facts, offers, available, traffic)
    return Model(facts, tables, available, available, enumerator, available.compute_device)


def _with_offers(
    facts: Mapping[TableKey, TableFacts],
    offers: Iterable[ShardingOption],
    topology: Topology,
    traffic: Traffic,
    index_dedup: bool = False,
    check_time: Callable[[], None] = _go_on,
) -> tuple[ModelTable, ...]:
    by_table = defaultdict(list)
    # TorchRec 1.8 orders a table's offers by their hashes, which differ between processes.
    for offer in sorted(offers, key=_offer_order):
        by_table[offer.path, offer.name].append(offer)
    if stray := [f"{path}.{name}" for path, name in by_table if (path, name) not in facts]:
        raise InvalidInputError(
            f"The enumerator offers {format_list(stray)}, which no given sharder shards."
        )
    tables, in_pods = [], compat.host_size(topology) > topology.local_world_size
    for key, table in facts.items():
        check_time()
        if offered := by_table.get(key):
            reasons = [_why_unusable(offer, topology) for offer in offered]
            usable = tuple(o for o, reason in zip(offered, reasons, strict=True) if not reason)
            notes = tuple(dict.fromkeys(filter(None, reasons)))
            cached = next((o for o in offered if "caching" in o.compute_kernel), offered[0])
            cache = cache_settings(table, cached.cache_params)
            optimizer = optimizer_state(table)
            demand = demand_of(table, offered[0], optimizer, traffic, index_dedup)
            tables.append(ModelTable(table, optimizer, cache, usable, notes, in_pods, demand))
    return tuple(tables)


def _why_unusable(offer: ShardingOption, topology: Topology) -> str | None:
    """Names the offers that cannot even be priced on this cluster."""
    world, host = topology.world_size, compat.host_size(topology)
    if world % host and "host" in LAYOUT_OF_TYPE[offer.sharding_type]:
        return f"host-wide sharding types need whole hosts, and {world} ranks are not {host}s"
    if topology.compute_device == "cpu" and "uvm" in offer.compute_kernel:
        return "a cpu topology has no offloading kernels"
    return None


def _offer_order(offer: ShardingOption) -> tuple[int, str, int]:
    return _TYPE_ORDER[offer.sharding_type], offer.compute_kernel, len(offer.shards)
