"""Reads what one rank's batch asks of a table, which is what a profile prices."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from typing import Any

import torch
from torchrec.distributed.planner.constants import POOLING_FACTOR
from torchrec.distributed.planner.types import ParameterConstraints, ShardingOption
from torchrec.distributed.types import CommOp
from torchrec.modules.embedding_configs import DATA_TYPE_NUM_BITS

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.optimizers import OptimizerState
from ilp_planner.adapter.read.tables import Constraints, TableFacts
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import Demand
from ilp_planner.problem.traffic import NO_TRAFFIC, TableTraffic
from ilp_planner.problem.validation import typed

Traffic = Mapping[str, TableTraffic]
"""Each table's traffic, under its name or its full name."""


@dataclass(eq=False)
class MeasuredConstraints(ParameterConstraints):
    """A constraint from sample batches, which also says whether their lengths are in int64."""

    int64_lengths: bool = False


def demand_of(
    table: TableFacts,
    offer: ShardingOption,
    optimizer: OptimizerState,
    traffic: Traffic,
    index_dedup: bool,
) -> Demand:
    """Every feature of the table gets ids and an output, even where TorchRec counts only one."""
    factors = list(offer.input_lengths)
    features = max(len(factors), len(getattr(table.config, "feature_names", ())))
    factors = list(islice(cycle(factors), features))
    poolings = cycle(table.constraint.num_poolings or [1.0])
    sizes = cycle(table.constraint.batch_sizes or [offer.batch_size])
    bags = [next(poolings) * next(sizes) for _ in factors]
    output_bytes = _output_bytes(table, offer)
    exchange = CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
    if offer.is_pooled:
        exchange = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
    wire_bytes = [
        _wire_bytes(table, operation, direction) or output_bytes
        for operation in (exchange, CommOp.POOLED_EMBEDDINGS_REDUCE_SCATTER)
        for direction in ("forward", "backward")
    ]
    demand = Demand(
        batch_size=int(offer.batch_size),
        ids=float(sum(factor * count for factor, count in zip(factors, bags, strict=True))),
        bags=float(sum(bags)) if offer.is_pooled else 0.0,
        element_bytes=table.element_bytes,
        output_bytes=output_bytes,
        forward_wire_bytes=wire_bytes[0],
        backward_wire_bytes=wire_bytes[1],
        scatter_wire_bytes=wire_bytes[2],
        gather_wire_bytes=wire_bytes[3],
        optimizer=optimizer.name,
        state_bytes=optimizer.bytes_per_element,
        row_state_bytes=optimizer.bytes_per_row,
        traffic=traffic_of(table, traffic),
        index_dedup=not offer.is_pooled and (index_dedup or compat.dedups_ids(table.sharder)),
        features=features,
    )
    if not table.is_quantized:
        return demand
    element_bytes = DATA_TYPE_NUM_BITS[table.config.data_type] / 8
    return replace(
        demand,
        element_bytes=element_bytes,
        optimizer="NONE",
        frozen="collection",
        index_dedup=False,
    )


def traffic_of(table: TableFacts, traffic: Traffic) -> TableTraffic:
    return next((traffic[name] for name in table.names if name in traffic), NO_TRAFFIC)


def with_variable_batches(tables: Sequence[TableFacts], traffic: Traffic) -> list[TableFacts]:
    """Variable batch sizes that a table's traffic shows count as declared, for its whole module."""
    paths = {table.path for table in tables if traffic_of(table, traffic).variable_batches}
    return [replace(t, variable_batches=True) if t.path in paths else t for t in tables]


def measured_pooling(
    tables: Iterable[TableFacts], traffic: Traffic, batch_size: int
) -> Constraints:
    """Returns new constraints for the tables that have pooling factors only in their traffic."""
    found = {}
    for table in tables:
        given, factors = table.constraint, list(traffic_of(table, traffic).pooling_factors)
        if factors and given.pooling_factors == [POOLING_FACTOR]:
            if given.batch_sizes or given.num_poolings:  # Like its factors, these have one value.
                bags = (given.batch_sizes or [batch_size])[0] * (given.num_poolings or [1])[0]
                factors = [factor * batch_size / bags if bags else 0.0 for factor in factors]
                sizes, poolings = (
                    some and some[:1] * len(factors)
                    for some in (given.batch_sizes, given.num_poolings)
                )
                given = replace(given, batch_sizes=sizes, num_poolings=poolings)
            found[table.full_name] = replace(given, pooling_factors=factors)
    return found


def _output_bytes(table: TableFacts, offer: ShardingOption) -> int:
    """A kernel puts out fp32, whatever its weights are, unless it is told otherwise."""
    if table.is_quantized:
        return getattr(table.module, "output_dtype", lambda: torch.float32)().itemsize
    given: Any = offer.output_dtype or kernel_arguments(table).get("output_dtype")
    return 2 if getattr(given, "name", "") in ("FP16", "BF16") else 4


def _wire_bytes(table: TableFacts, operation: CommOp, direction: str) -> int | None:
    """Returns the size of an element under the sharder's quantized collectives, if it has any."""
    codecs = compat.codecs(table.sharder).get(operation.name)
    dtype = getattr(getattr(codecs, direction, None), "quantized_dtype", None)
    size = getattr(dtype, "itemsize", 4)
    return size if size < 4 else None


def checked_traffic(traffic: Traffic | None) -> Traffic:
    if not isinstance(traffic, Mapping | None):
        raise InvalidInputError(f"traffic must map table names to TableTraffic, not {traffic!r}.")
    given = (traffic or {}).items()
    return {
        name: typed(f"The traffic of {name!r}", one, TableTraffic) or TableTraffic()
        for name, one in given
    }
