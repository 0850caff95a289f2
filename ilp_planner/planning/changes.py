"""Copies of a request with one thing changed, which must then be priced again."""

import copy
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec import DataType
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs
from torchrec.distributed.types import CommOp

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.building import TORCH_DTYPES
from ilp_planner.adapter.read.demand import traffic_of
from ilp_planner.adapter.read.tables import TableFacts, find_tables, is_served
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import USUAL_RANKS_PER_HOST, is_virtual


def with_ranks(request: Request, ranks: int, ranks_per_host: int | None = None) -> Request:
    """Asks for another number of ranks, each like the smallest one now.

    A cluster of one host is taken to be part of a host of the usual size.
    """
    topology = request.topology
    host, node = compat.host_size(topology), topology.local_world_size
    if ranks_per_host or host == topology.world_size:
        host = node = ranks_per_host or max(host, USUAL_RANKS_PER_HOST)
    topology = compat.resized(topology, ranks, node, host)
    return replace(request, topology=topology, replicas=None, job=None)


def with_batch_size(request: Request, batch_size: int) -> Request:
    def scaled(sizes: list[int] | None) -> list[int] | None:
        return sizes and [max(1, size * batch_size // request.batch_size) for size in sizes]

    constraints = {
        n: replace(c, batch_sizes=scaled(c.batch_sizes)) for n, c in request.constraints.items()
    }
    traffic = {
        name: replace(one, batch_size=one.batch_size or request.batch_size)
        for name, one in request.traffic.items()
    }
    return replace(request, batch_size=batch_size, constraints=constraints, traffic=traffic)


def meta_copy(
    weight: torch.Tensor, dtype: torch.dtype | None = None, times_rows: int = 1
) -> nn.Parameter:
    """Returns weights that hold no memory, and keep the optimizer that was declared for these."""
    shape = weight.shape[0] * times_rows, *weight.shape[1:]
    empty = torch.empty(shape, dtype=dtype or weight.dtype, device="meta")
    made = nn.Parameter(empty, weight.requires_grad)
    vars(made).update(vars(weight))
    return made


def with_weights(
    request: Request, tables: Iterable[TableFacts], change: Callable[[torch.Tensor], nn.Parameter]
) -> Request:
    """Copies the model, sharing every tensor with it but for these tables' changed weights."""
    changed = {id(table.weight): change(table.weight) for table in tables}
    return replace(request, module=_copy_with(request.module, changed))


def _copy_with(module: nn.Module, changed: dict[int, Any]) -> nn.Module:
    kept: dict[int, Any] = {id(one): one for one in (*module.parameters(), *module.buffers())}
    return copy.deepcopy(module, kept | changed)


def with_all_weights(request: Request, change: Callable[[torch.Tensor], nn.Parameter]) -> Request:
    tables = find_tables(request.module, request.sharders, request.constraints)
    return with_weights(request, tables.values(), change)


def with_twice_the_rows(request: Request) -> Request:
    """A virtual table gets twice the live rows too."""
    tables = find_tables(request.module, request.sharders, request.constraints).values()
    known = {table.full_name: traffic_of(table, request.traffic) for table in tables}
    live = {n: replace(t, live_rows=2 * t.live_rows) for n, t in known.items() if t.live_rows}
    request = replace(request, traffic={**request.traffic, **live})
    if not is_served(tables):
        return with_weights(request, tables, lambda weight: meta_copy(weight, times_rows=2))
    memo: dict[int, Any] = {}
    for table in tables:  # Its sharder hands out copies of these buffers.
        for name, buffer in table.module.named_buffers():
            if name.endswith(f".{table.name}.weight"):
                memo[id(buffer)] = meta_copy(table.weight, times_rows=2).data
    return replace(request, module=_copy_with(request.module, memo))


def with_dtype(request: Request, dtype: str) -> Request:
    changed = with_all_weights(request, lambda weight: meta_copy(weight, TORCH_DTYPES[dtype]))
    return replace(changed, dtype=dtype)


def with_outputs(request: Request, dtype: str) -> Request:
    """Has every lookup put out this dtype."""
    tables = find_tables(request.module, request.sharders, request.constraints).values()
    changed = {
        t.full_name: replace(t.constraint, output_dtype=DataType[dtype.upper()]) for t in tables
    }
    return replace(request, constraints={**request.constraints, **changed})


def with_collectives(request: Request, dtype: str) -> Request:
    """Has every sharder send its embeddings and their gradients in this dtype."""
    precision = CommType[dtype.upper()]
    codecs = get_qcomm_codecs(QCommsConfig(precision, precision))
    registry = {operation.name: codecs for operation in CommOp}
    return replace(
        request, sharders=[compat.with_codecs(one, registry) for one in request.sharders]
    )


def unconstrained(request: Request) -> Request:
    """Lets each table but a virtual one have any type and kernel that its sharder offers."""
    constraints = {
        name: one
        if any(map(is_virtual, one.compute_kernels or ()))
        else replace(one, sharding_types=None, compute_kernels=None)
        for name, one in request.constraints.items()
    }
    return replace(request, constraints=constraints)
