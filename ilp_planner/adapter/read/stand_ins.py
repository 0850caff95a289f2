"""Builds collections and sharders from what a priced problem says of its tables."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.building import place_module
from ilp_planner.problem.data import BUCKETS, Problem, Table
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import Demand

_WIRE_TYPES = {4: CommType.FP32, 2: CommType.FP16, 1: CommType.FP8}


def saved_demand(table: Table) -> Demand:
    if table.demand is None:
        raise InvalidInputError(
            f"The plan does not say what a batch asks of table {table.full_name}, as in files of "
            "format 1. Plan again, or give the model and its batches."
        )
    return table.demand


def feature_names(table: Table, number: int) -> list[str]:
    """Each bag that a sample asks of a pooled table is a feature of its own."""
    demand = saved_demand(table)
    count = round(demand.bags / max(1, demand.batch_size)) if demand.bags else demand.features
    return [f"f{number}_{n}" for n in range(max(1, count))]


def tables_by_module(problem: Problem) -> dict[str, list[Table]]:
    found = defaultdict(list)
    for table in problem.tables:
        found[table.module].append(table)
    return found


def _if_virtual(table: Table) -> dict[str, Any]:
    is_virtual = saved_demand(table).live_row_bytes
    return compat.virtual_table_fields(table.settings.get(BUCKETS)) if is_virtual else {}


def stand_in_collection(tables: Sequence[Table]) -> nn.Module:
    is_pooled = bool(saved_demand(tables[0]).bags)
    kind = EmbeddingBagConfig if is_pooled else EmbeddingConfig
    dtypes = (
        DataType.FP32 if saved_demand(t).element_bytes == 4 else DataType.FP16 for t in tables
    )
    configs = [
        kind(one.rows, one.dim, one.name, dtype, feature_names(one, number), **_if_virtual(one))
        for number, (one, dtype) in enumerate(zip(tables, dtypes, strict=True))
    ]
    module = (EmbeddingBagCollection if is_pooled else EmbeddingCollection)(
        configs, device=torch.device("meta")
    )
    for demand, weight in zip(map(saved_demand, tables), module.parameters(), strict=True):
        arguments: dict[str, Any] = {"optimizer": EmbOptimType[demand.optimizer]}
        arguments |= {"output_dtype": SparseType.FP16} if demand.output_bytes == 2 else {}
        compat.declare_optimizer(weight, None, arguments)
    return module


def stand_in_sharders(problem: Problem, device: torch.device) -> list[Any]:
    """They have the tables' codecs and dedup, and the optimizer where all of a kind share one."""
    sharders = []
    for kind, is_pooled in (
        (EmbeddingBagCollectionSharder, True),
        (EmbeddingCollectionSharder, False),
    ):
        known = (table.demand for table in problem.tables if table.demand)
        demands, codecs = [d for d in known if bool(d.bags) == is_pooled], None
        if (one := next(iter(demands), None)) and min(
            one.forward_wire_bytes, one.backward_wire_bytes
        ) < one.output_bytes:
            types = (_WIRE_TYPES[int(n)] for n in (one.forward_wire_bytes, one.backward_wire_bytes))
            codecs = get_qcomm_codecs_registry(QCommsConfig(*types), device=device)
        dedup = {"use_index_dedup": True} if one and one.index_dedup else {}
        names = {d.optimizer for d in demands}
        is_shared = len(names) == 1 and names != {"EXACT_SGD"}
        params = {"optimizer": EmbOptimType[names.pop()]} if is_shared else None
        sharders.append(kind(params, qcomm_codecs_registry=codecs, **dedup))
    return sharders


def stand_in_model(problem: Problem) -> nn.Module:
    """Returns a model with nothing but a plain collection at each of the problem's paths."""

    def with_own_features(table: Table) -> Table:
        demand = saved_demand(table)
        bags = (demand.bags and demand.features * demand.batch_size) or demand.bags
        return replace(table, demand=replace(demand, bags=bags))

    root = nn.Module()
    for path, saved in tables_by_module(problem).items():
        tables = list(map(with_own_features, saved))
        if not path:
            return stand_in_collection(tables)
        place_module(root, path, stand_in_collection(tables))
    return root
