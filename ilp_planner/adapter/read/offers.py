"""Asks the enumerator what it offers. An offer is one of TorchRec's `ShardingOption`s."""

from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

from torch import nn
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.planner.types import ShardingOption

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.inputs import ModelInputs
from ilp_planner.adapter.read.tables import Constraints, TableFacts, constraints_by_name
from ilp_planner.problem.errors import InvalidInputError, NoPlanError
from ilp_planner.wording import format_list, plural


def list_offers(
    enumerator: Any,
    inputs: ModelInputs,
    tables: Collection[TableFacts],
    check_time: Callable[[], None],
) -> list[ShardingOption]:
    """Runs the enumerator, and explains why if a constraint leaves a table with no offer."""
    try:
        if isinstance(enumerator, compat.ListingEnumerator):
            check = partial(_check_buckets, inputs.topology.world_size)
            offers = []
            for part, constraints in _parts(inputs.module, tables):
                enumerator.constrain(constraints)
                offers += enumerator.list_options(part, inputs.sharders, check, check_time)
            return offers
        return list(enumerator.enumerate(inputs.module, list(inputs.sharders)))
    except RuntimeError as error:
        device = compat.enumerator_state(enumerator).device
        for table in tables:
            if device and f"constraints for {table.name}. " in str(error):
                raise NoPlanError(_nothing_offered(table, device)) from None
        raise


def _parts(
    module: nn.Module, tables: Collection[TableFacts]
) -> Iterator[tuple[nn.Module, Constraints]]:
    """Yields the model or, if tables of one name have unlike constraints, each module alone."""
    shared = constraints_by_name(tables)
    if all(table.constraint == shared[table.name] for table in tables):
        yield module, shared
        return
    for path, part in {table.path: table.module for table in tables}.items():
        for name in reversed(path.split(".")):
            parent = nn.Module()
            parent._modules[name], part = part, parent
        yield part, constraints_by_name(table for table in tables if table.path == path)


def _check_buckets(world: int, table: str, buckets: int) -> None:
    if buckets % world:
        raise InvalidInputError(
            f"The managed collision module of table {table} has {plural(buckets, 'bucket')}, "
            f"which {world} ranks cannot share evenly. Give it a multiple of {world}."
        )


def _nothing_offered(table: TableFacts, device: str) -> str:
    types = table.sharder.sharding_types(device)
    if not types:
        elsewhere = format_list(table.sharder.sharding_types("cuda"))
        return (
            f"No plan exists: {type(table.sharder).__name__} offers table {table.full_name} no "
            f"sharding type on a {device} topology."
        ) + f" It needs {elsewhere}, which TorchRec offers only on cuda." * bool(elsewhere)
    wanted = table.constraint.sharding_types or types
    usable = [kind for kind in wanted if kind in types]
    start = f"No plan exists: the constraints of table {table.full_name} allow only"
    if not usable:
        return (
            f"{start} {format_list(wanted)}, and on a {device} topology its sharder offers "
            f"{format_list(types)}. Allow one of those."
        )
    kernels = dict.fromkeys(k for t in usable for k in table.sharder.compute_kernels(t, device))
    asked = table.constraint.compute_kernels or []
    ssd = EmbeddingComputeKernel.KEY_VALUE.value in set(asked) & set(kernels)
    return (
        f"{start} the kernels {format_list(asked)}, and for {format_list(usable)} on a {device} "
        f"topology its sharder offers {format_list(kernels)}. Allow one of those"
        + (", and give the topology an ssd_cap for key_value." if ssd else ".")
    )
