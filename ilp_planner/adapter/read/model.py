"""The first step of the pipeline, which reads a model's tables and what is offered for each."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum
from functools import cached_property, partial
from typing import Any

from torchrec.distributed.planner.types import ShardingOption, Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read import ascend, validation
from ilp_planner.adapter.read.demand import (
    Traffic,
    demand_of,
    measured_pooling,
    with_variable_batches,
)
from ilp_planner.adapter.read.dense_optimizer import ADAM_STATES, state_count
from ilp_planner.adapter.read.exchange import Exchange, choices_among, exchanges_of
from ilp_planner.adapter.read.frozen import is_held_still, spared_backward
from ilp_planner.adapter.read.inputs import ModelInputs, ModelSettings, after_reservation
from ilp_planner.adapter.read.kernels import CacheSettings, cache_settings, kernel_arguments
from ilp_planner.adapter.read.offers import list_offers
from ilp_planner.adapter.read.optimizers import OptimizerState, optimizer_state
from ilp_planner.adapter.read.replica_optimizer import (
    ReplicaOptimizer,
    replica_optimizer,
    replica_states,
)
from ilp_planner.adapter.read.reserved import Reserved, reserved_by
from ilp_planner.adapter.read.side_buffers import SideBuffers, side_buffers
from ilp_planner.adapter.read.tables import (
    TableFacts,
    TableKey,
    collections_in,
    constraints_by_name,
    dense_size,
    find_tables,
    is_served,
    tables_of_options,
)
from ilp_planner.adapter.read.virtual import (
    VirtualStore,
    limited_l1,
    stores_of,
    with_virtual_kernel,
)
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.problem.diff import KernelSettings
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import Demand
from ilp_planner.wording import format_list

_TYPE_ORDER = {kind: position for position, kind in enumerate(LAYOUT_OF_TYPE)}
NO_DEMAND = Demand(batch_size=0, ids=0, bags=0)


class Memory(Enum):
    """What becomes of the figures for memory that the offers are given by TorchRec's estimators."""

    REPLACED = "They are the default ones, and a step's peak takes their place."
    WITH_SURPLUS = (
        "What a user's estimator counts beyond weights and state is the least of buffers."
    )
    AS_FLOOR = "A stock partitioner goes by them, so no shard counts as less."
    KEPT = "They are a user's own from scratch, or a step's peak already."


@dataclass(frozen=True)
class ModelTable:
    """A table, its optimizer, its cache, and the enumerator's offers that this cluster can hold.

    Attributes:
        notes: Why some offers were left out.
        in_pods: The cluster's hosts are pods of several machines.
        ranks: The number of ranks that it is sharded over.
        is_copied: Several sharding groups each hold it.
        dense_states: The tensors of its size that the dense optimizer keeps, if it is replicated.
        replica_optimizer: What trains it in place of the dense optimizer, if it is replicated.
        store: Its kernel, if it is a virtual table.
    """

    facts: TableFacts
    optimizer: OptimizerState
    cache: CacheSettings
    offers: tuple[ShardingOption, ...]
    notes: tuple[str, ...] = ()
    in_pods: bool = False
    demand: Demand = NO_DEMAND
    exchange: Exchange = field(default_factory=Exchange)
    ranks: int = 1
    is_copied: bool = False
    dense_states: int = ADAM_STATES
    replica_optimizer: ReplicaOptimizer | None = None
    store: VirtualStore | None = None

    @cached_property
    def side(self) -> SideBuffers:
        return side_buffers(self.facts)

    @property
    def trains_alike_as_replica(self) -> bool:
        """Whether a replica has the fused kernel's update, and can load that kernel's state."""
        return bool(self.replica_optimizer and self.replica_optimizer.matches_kernel)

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
        store = self.store and self.store.with_caches(kernel_arguments(facts) | settings.key_value)
        state = optimizer_state(facts)
        return replace(self, facts=facts, optimizer=state, cache=cache, store=store)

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
        holds_own_batch: Each rank's own batch is yet to come off `available`.
    """

    facts: Mapping[TableKey, TableFacts]
    tables: tuple[ModelTable, ...]
    topology: Topology
    available: Topology
    enumerator: Any
    device: str
    batch_size: int
    memory: Memory
    keep_training: bool
    holds_own_batch: bool = True
    reserved: Reserved = field(default_factory=Reserved)
    dense_parameters: int = 0
    dense_bytes: int = 0

    @property
    def is_served(self) -> bool:
        return is_served(self.facts.values())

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
    validation.check_tables(facts, topology)
    validation.check_constraint_names(inputs.constraints, [t.names for t in facts.values()])
    validation.check_enumerator_constraints(inputs.enumerator, facts.values())
    listed = collections_in(inputs.module) if inputs.traffic else ()
    others = [(path, config.name) for path, configs, _ in listed for config in configs]
    validation.check_traffic(inputs.traffic, facts, others)
    measured = measured_pooling(facts.values(), inputs.traffic, inputs.batch_size)
    if measured and inputs.enumerator is None:
        facts = find_tables(inputs.module, inputs.sharders, {**inputs.constraints, **measured})
    if inputs.enumerator is None:
        facts = {
            key: replace(one, constraint=with_virtual_kernel(one.constraint))
            if one.is_virtual
            else one
            for key, one in facts.items()
        }
    by_name = constraints_by_name(facts.values())
    available = after_reservation(replace(inputs, constraints=by_name))
    enumerator = inputs.enumerator or compat.ListingEnumerator(topology, inputs.batch_size, by_name)
    repeated = {path for table in facts.values() for path in table.other_paths}
    offers = list_offers(enumerator, inputs, facts.values(), check)
    offers = [offer for offer in offers if offer.path not in repeated]
    if inputs.ascend_range:
        offers = ascend.in_range(offers, facts.values())
    reserved = reserved_by(inputs.reservation)
    tables = _with_offers(
        facts,
        offers,
        topology,
        inputs.traffic,
        inputs.index_dedup,
        check,
        is_copied=bool(inputs.replicas and inputs.replicas.count > 1),
        dense_states=state_count(inputs.dense_optimizer or reserved.traced.optimizer),
    )
    if inputs.by_shard_model:
        tables = tuple(_under_shard_model(table, inputs.dense_trained) for table in tables)
    tables = _with_frozen(tables, inputs.by_shard_model)
    memory = _memory_under(inputs.enumerator, facts)
    return Model(
        facts,
        tables,
        topology,
        available,
        enumerator,
        inputs.device or topology.compute_device,
        int(inputs.batch_size),
        memory,
        inputs.keep_training,
        memory != Memory.KEPT,
        reserved,
        *dense_size(inputs.module, facts),
    )


def _under_shard_model(table: ModelTable, dense_trained: Collection[TableKey]) -> ModelTable:
    facts, state = table.facts, table.optimizer
    table = replace(table, exchange=replace(table.exchange, is_reordered=True))
    if facts.key in dense_trained or (own := replica_optimizer(facts, state)) is None:
        return table
    return replace(table, replica_optimizer=own, dense_states=replica_states(facts, state, own))


def _with_frozen(tables: Sequence[ModelTable], by_shard_model: bool) -> tuple[ModelTable, ...]:
    """Only `shard_model` spares a table its backward pass. A table list's `frozen` assumes it."""
    spared = spared_backward(table.facts for table in tables)

    def marked(table: ModelTable) -> ModelTable:
        facts = table.facts
        if is_held_still(facts):
            table = replace(table, replica_optimizer=replica_optimizer(facts, table.optimizer))
        elif not (by_shard_model and spared[facts.key]):
            return table
        return replace(table, demand=replace(table.demand, frozen=spared[facts.key]))

    return tuple(map(marked, tables))


def _memory_under(enumerator: Any, facts: Mapping[TableKey, TableFacts]) -> Memory:
    if not (compat.estimates_training(enumerator) or is_served(facts.values())):
        return Memory.KEPT
    is_default = enumerator is None or compat.has_default_estimators(enumerator)
    return Memory.REPLACED if is_default else Memory.WITH_SURPLUS


def read_offers(
    offers: Sequence[ShardingOption], enumerator: Any, available: Topology, settings: ModelSettings
) -> Model:
    """Reads the model as a proposer or a partitioner sees it, which is only through its offers."""
    facts, traffic = tables_of_options(offers, enumerator), settings.traffic
    validation.check_topology(available, reserved=True)
    validation.check_tables(facts, available)
    validation.check_traffic(traffic, facts)
    constraints = compat.enumerator_state(enumerator).constraints
    validation.check_constraint_names(constraints, [t.names for t in facts.values()])
    validation.check_enumerator_constraints(enumerator, facts.values())
    memory, states = _memory_under(enumerator, facts), state_count(settings.dense_optimizer)
    return Model(
        facts,
        _with_offers(facts, offers, available, traffic, dense_states=states),
        available,
        available,
        enumerator,
        available.compute_device,
        _batch_size(offers),
        memory,
        settings.keep_training,
        memory != Memory.KEPT,
    )


def _batch_size(offers: Sequence[ShardingOption]) -> int:
    return max(1, int(offers[0].batch_size)) if offers else 1


def _with_offers(
    facts: Mapping[TableKey, TableFacts],
    offers: Sequence[ShardingOption],
    topology: Topology,
    traffic: Traffic,
    index_dedup: bool = False,
    check_time: Callable[[], None] = _go_on,
    **others: Any,
) -> tuple[ModelTable, ...]:
    """`others` are fields that all of the tables get."""
    by_table = defaultdict(list)
    # TorchRec 1.8 orders a table's offers by their hashes, which differ between processes.
    for offer in sorted(offers, key=_offer_order):
        by_table[offer.path, offer.name].append(offer)
    if stray := [f"{path}.{name}" for path, name in by_table if (path, name) not in facts]:
        raise InvalidInputError(
            f"The enumerator offers {format_list(stray)}, which no given sharder shards."
        )
    listed = with_variable_batches([facts[key] for key in facts if key in by_table], traffic)
    for table in (table for table in listed if table.is_virtual):
        for offer in by_table[table.key]:  # In place, since a stock planner writes its own offers.
            offer.key_value_params = limited_l1(table, offer.key_value_params)
    stores = stores_of(listed, by_table, topology.world_size)
    choices = [(table, choices_among(table, by_table[table.key])) for table in listed]
    exchanges = exchanges_of(choices, _batch_size(offers))
    tables, in_pods = [], compat.host_size(topology) > topology.local_world_size
    for table in listed:
        check_time()
        offered = by_table[table.key]
        reasons = [_why_unusable(offer, topology) for offer in offered]
        cached = next((o for o in offered if "caching" in o.compute_kernel), offered[0])
        optimizer = optimizer_state(table)
        demand = demand_of(table, offered[0], optimizer, traffic, index_dedup)
        if store := stores.get(table.key):
            demand = replace(demand, live_row_bytes=store.live_row_bytes)
        tables.append(
            ModelTable(
                table,
                optimizer,
                cache_settings(table, cached.cache_params),
                tuple(o for o, reason in zip(offered, reasons, strict=True) if not reason),
                tuple(dict.fromkeys(filter(None, reasons))),
                in_pods,
                demand,
                exchanges[table.key],
                topology.world_size,
                store=store,
                **others,
            )
        )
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
