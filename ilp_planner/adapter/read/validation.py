"""Refuses inputs that TorchRec would misprice in silence, and warns of likely slips."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any

from torchrec.distributed.planner.constants import POOLING_FACTOR
from torchrec.distributed.planner.types import Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.demand import Traffic, traffic_of
from ilp_planner.adapter.read.tables import Constraints, TableFacts, TableKey
from ilp_planner.adapter.read.virtual import check_buckets
from ilp_planner.problem.data import check_size
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import Demand
from ilp_planner.problem.validation import require_number, require_whole
from ilp_planner.wording import format_list, suggest

_BANDWIDTHS = (
    "hbm_mem_bw",
    "ddr_mem_bw",
    "ssd_mem_bw",
    "hbm_to_ddr_mem_bw",
    "intra_host_bw",
    "inter_host_bw",
)
_UNLIKE = 1.5
_MULTIPLIERS = ("bwd_compute_multiplier", "weighted_feature_bwd_compute_multiplier")


def check_topology(topology: Topology, reserved: bool = False) -> None:
    """If the topology is `reserved` already, its ranks may have less than no room left."""
    check_size(0, topology.world_size)
    require_whole("Topology.local_world_size", topology.local_world_size, low=1)
    for name in _BANDWIDTHS:
        value = getattr(topology, name, 1.0)
        if not 0 < value < math.inf:
            raise InvalidInputError(
                f"Topology.{name} is {value}. Give a positive, finite number of bytes per "
                "millisecond, or leave it out for TorchRec's default."
            )
    for name in _MULTIPLIERS:
        require_number(f"Topology.{name}", getattr(topology, name))
    for device in () if reserved else topology.devices:
        for tier, size in vars(device.storage).items():
            require_number(f"Topology.{tier}_cap of rank {device.rank}", size)


def check_tables(tables: Mapping[TableKey, TableFacts], topology: Topology) -> None:
    check_size(len(tables), 1)
    for table in tables.values():
        _check_supported(table, topology.compute_device)
        check_buckets(table, topology.world_size)
        _check_constraint(table)


def _check_supported(table: TableFacts, device: str) -> None:
    if table.is_virtual and table.is_quantized:
        raise InvalidInputError(
            f"Table {table.full_name} is both virtual and quantized. Its store is filled only "
            "after sharding, and its memory is not known. Plan it with EmbeddingShardingPlanner."
        )
    if table.is_virtual and device != "cuda":
        raise InvalidInputError(
            f"Table {table.full_name} is a virtual table, whose kernels need CUDA, and the "
            f"topology is {device!r}. Plan for GPUs, or turn use_virtual_table off."
        )
    if table.constraint.device_group not in (None, device):
        raise InvalidInputError(
            f"Table {table.full_name} has device_group {table.constraint.device_group!r}, and the "
            f"topology is {device!r}. For mixed device groups use HeteroEmbeddingShardingPlanner."
        )
    if 0 in table.weight.shape:
        raise InvalidInputError(
            f"Table {table.full_name} has shape {tuple(table.weight.shape)}. Give it at least one "
            "row and one column."
        )


def _check_constraint(table: TableFacts) -> None:
    constraint, about = table.constraint, f"of table {table.full_name}"
    features = len(constraint.pooling_factors or ())
    if not features:
        raise InvalidInputError(f"pooling_factors {about} is empty. Give one for each feature.")
    for name in ("pooling_factors", "num_poolings", "batch_sizes"):
        values = getattr(constraint, name) or ()
        for value in values:
            require_number(f"Each of {name} {about}", value)
        if values and len(values) != features:
            raise InvalidInputError(
                f"{name} {about} has {len(values)} values, and pooling_factors has {features}. "
                "Give both one value for each feature."
            )
    if constraint.min_partition is not None:
        require_whole(f"min_partition {about}", constraint.min_partition)
    factor = constraint.cache_params and constraint.cache_params.load_factor
    if factor is not None:
        require_number(f"cache_params.load_factor {about}", factor)


def check_traffic(
    traffic: Traffic,
    tables: Mapping[TableKey, TableFacts],
    others: Iterable[TableKey] = (),
) -> None:
    """The model's `others` may have traffic too, though no sharder shards them."""
    keys = *tables, *((table.collection, table.name) for table in tables.values()), *others
    names = dict.fromkeys(n for path, name in keys for n in (name, f"{path}.{name}".lstrip(".")))
    for name in traffic:
        if name not in names:
            raise InvalidInputError(
                f"The traffic under {name!r} matches no table. {suggest(str(name), names)}"
            )
    for table in tables.values():
        live, rows = traffic_of(table, traffic).live_rows, table.weight.shape[0]
        if live and not (table.is_virtual and live <= rows):
            fault = f"has only {rows:,} ids" if table.is_virtual else "is not a virtual table"
            raise InvalidInputError(
                f"Table {table.full_name} is given {live:,} live rows, and {fault}. Correct "
                "live_rows, or leave it out."
            )


def _unused(constraints: Constraints, tables: Iterable[Sequence[str]]) -> list[str]:
    names = {name for some in tables for name in some}
    return [name for name in constraints if name not in names]


def check_constraint_names(constraints: Constraints, tables: Collection[Sequence[str]]) -> None:
    """Refuses a name that, but for its case or outer spaces, is an unconstrained table's.

    `tables` has the names of each one.
    """
    bare = (names for names in tables if not any(map(constraints.get, names)))
    meant = {name.strip().casefold(): name for names in bare for name in names}
    for name in _unused(constraints, tables):
        if right := meant.get(str(name).strip().casefold()):
            raise InvalidInputError(
                f"The constraint under {name!r} matches no table, and {right!r} has none. Write "
                f"{right!r}, with the same case and spaces."
            )


def check_enumerator_constraints(enumerator: Any, tables: Iterable[TableFacts]) -> None:
    """Refuses a constraint that a user's own enumerator has dropped, for its full name."""
    given = compat.enumerator_state(enumerator).constraints
    for table in tables:
        if table.name not in given and (name := next((n for n in table.names if n in given), "")):
            raise InvalidInputError(
                f"TorchRec's enumerator ignores the constraint under {name!r}, since it goes by "
                f"table names alone. Write {table.name!r}."
            )


def stray_constraints(
    constraints: Constraints, tables: Mapping[TableKey, TableFacts]
) -> Iterator[str]:
    """Finds constraints that match no table."""
    names = dict.fromkeys(name for _, name in tables)
    unused = _unused(constraints, (table.names for table in tables.values()))
    for name in unused[:10]:
        yield f"The constraint under {name!r} matches no table. {suggest(str(name), names)}"
    if unused[10:]:
        yield f"More constraints match no table: {format_list(unused[10:])}."


def default_pooling(tables: Mapping[TableKey, TableFacts]) -> Iterator[str]:
    if tables and all(t.constraint.pooling_factors == [POOLING_FACTOR] for t in tables.values()):
        yield (
            "Every table has the default pooling factor, so the plan is for one id per sample. Set "
            "pooling_factors in the constraints, or measure them with constraints_from_batches, or "
            "with traffic_from_batches. A table list has the column `pooling`."
        )


def other_pooling(demands: Mapping[str, Demand]) -> Iterator[str]:
    """Finds tables whose constraints give far other ids than their traffic does."""
    unlike = [
        f"{name} ({planned:.3g} against {measured:.3g})"
        for name, demand in demands.items()
        if (measured := sum(demand.traffic.pooling_factors))
        and not 1 / _UNLIKE < (planned := demand.ids / demand.batch_size) / measured < _UNLIKE
    ]
    if unlike:
        yield (
            f"The plan follows the constraints' ids a sample, which are far from the traffic's for "
            f"{format_list(unlike)}. Correct the constraints' pooling_factors."
        )
