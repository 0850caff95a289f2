"""Builds TorchRec's objects from plain descriptions, for planning without a model or a cluster."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    PoolingType,
    optim,
)
from torchrec.distributed.planner import constants
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import CustomTopologyData, ParameterConstraints, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.hardware import bandwidth_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.costs.devices import Device
from ilp_planner.files.tablelist import TableSpec
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.errors import InvalidInputError

DEFAULT_BATCH_SIZE = constants.BATCH_SIZE
OPTIMIZER_CLASSES = {
    "sgd": torch.optim.SGD,
    "adagrad": torch.optim.Adagrad,
    "rowwise_adagrad": optim.RowWiseAdagrad,
    "adam": torch.optim.Adam,
    "partial_rowwise_adam": optim.PartialRowWiseAdam,
    "lamb": optim.LAMB,
    "partial_rowwise_lamb": optim.PartialRowWiseLAMB,
    "lars_sgd": optim.LarsSGD,
}


def default_sharders() -> list[Any]:
    return get_default_sharders()


def declare_optimizer(weight: Any, name: str) -> None:
    compat.declare_optimizer_class(weight, OPTIMIZER_CLASSES[name])


def declare_missing_optimizers(
    tables: Iterable[TableFacts], name_for: Callable[[TableKey], str | None]
) -> int:
    """Gives the tables without an optimizer one that is named, and returns how many still lack."""
    lacking = 0
    for table in (table for table in tables if not optimizer_state(table).is_named):
        if name := name_for(table.key):
            declare_optimizer(table.weight, name)
        lacking += not name
    return lacking


def build_model(tables: Iterable[TableSpec]) -> tuple[nn.Module, dict[str, ParameterConstraints]]:
    """Builds the collections on the meta device, with the pooled tables under the path `ebc`.

    An EmbeddingCollection has one dim. The first is under `ec`, and others under such as `ec_64`.
    """
    tables, taken = list(tables), nn.ModuleDict()
    for table in tables:
        if hasattr(taken, table.name):
            raise InvalidInputError(
                f"{table.place.capitalize()}, column 'name': PyTorch keeps {table.name!r} for "
                "itself, so TorchRec cannot have a table of that name. Rename it."
            )
    first_dim = next((table.dim for table in tables if table.mode == "sequence"), 0)
    configs = defaultdict(list)
    for table in tables:
        path = "ec" if table.dim == first_dim else f"ec_{table.dim}"
        configs[path if table.mode == "sequence" else "ebc"].append(_config(table))
    model, weights, constraints = nn.ModuleDict(), dict[str, nn.Parameter](), {}
    for path, some in configs.items():
        kind = EmbeddingBagCollection if path == "ebc" else EmbeddingCollection
        model[path] = kind(some, device=torch.device("meta"))
        weights |= dict(zip((one.name for one in some), model[path].parameters(), strict=True))
    for table in tables:
        if table.optimizer:
            declare_optimizer(weights[table.name], table.optimizer)
        factor = table.cache_load_factor
        constraints[table.name] = ParameterConstraints(
            sharding_types=list(table.sharding_types) or None,
            compute_kernels=list(table.kernels) or None,
            min_partition=table.min_partition,
            pooling_factors=list(table.pooling),
            cache_params=factor and CacheParams(load_factor=factor),
        )
    return model, constraints


def _config(table: TableSpec) -> Any:
    features = list(table.features) or [f"{table.name}_{n}" for n in range(len(table.pooling))]
    given = table.rows, table.dim, table.name, DataType[table.dtype.upper()], features
    if table.mode == "sequence":
        return EmbeddingConfig(*given)
    return EmbeddingBagConfig(*given, pooling=PoolingType[table.mode.upper()])


def build_topology(
    device: Device, ranks: int, ranks_per_host: int, hbm: Sequence[int], **others: float | None
) -> Topology:
    """`hbm` has one size for all ranks, or one for each.

    NPUs are priced as `cuda`, whose formulas Huawei's builds use.
    """
    arguments: dict[str, Any] = {name: value for name, value in others.items() if value is not None}
    if not compat.HAS_SSD:
        arguments.pop("ssd_cap", None)
    if len(hbm) > 1:
        arguments["custom_topology_data"] = CustomTopologyData({"hbm_cap": list(hbm)}, ranks)
    return Topology(
        world_size=ranks,
        compute_device="cuda" if device.kind == "npu" else device.kind,
        hbm_cap=max(hbm, default=None),
        local_world_size=ranks_per_host,
        **bandwidth_arguments(device),
        **arguments,
    )


class _WithRankReserves(HeuristicalStorageReservation):
    """TorchRec's default reservation, and so many bytes more on some ranks."""

    def __init__(self, share: float, by_rank: Mapping[int, int]) -> None:
        super().__init__(share)
        self._by_rank = by_rank

    def reserve(self, *args: Any, **kwargs: Any) -> Topology:
        reserved = super().reserve(*args, **kwargs)
        tier = device_tier(reserved.compute_device)
        for device in reserved.devices:
            left = getattr(device.storage, tier) - self._by_rank.get(device.rank, 0)
            setattr(device.storage, tier, left)
        return reserved


def build_reservation(
    share: float, by_rank: Mapping[int, int] | None = None
) -> HeuristicalStorageReservation:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It is still TorchRec's own default.
        return (
            _WithRankReserves(share, by_rank) if by_rank else HeuristicalStorageReservation(share)
        )
