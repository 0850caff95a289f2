"""Builds TorchRec's objects from plain descriptions, for planning without a model or a cluster."""

import copy
import math
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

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
from torchrec.distributed.planner.types import (
    CustomTopologyData,
    ParameterConstraints,
    Storage,
    Topology,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.hardware import bandwidth_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.reserved import TracedStep
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.costs.devices import Device
from ilp_planner.files.running import Reserve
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
    compat.declare_optimizer(weight, OPTIMIZER_CLASSES[name], {})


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
    """Builds the collections on the meta device, each at its tables' `module` or a usual path.

    Pooled tables are under `ebc`. An EmbeddingCollection has one dim: the first is under `ec`, and
    others under such as `ec_64`.
    """
    tables, taken = list(tables), nn.ModuleDict()
    for table in tables:
        if hasattr(taken, table.name):
            raise InvalidInputError(
                f"{table.place.capitalize()}, column 'name': PyTorch keeps {table.name!r} for "
                "itself, so TorchRec cannot have a table of that name. Rename it."
            )
    model, constraints = nn.ModuleDict(), {}
    names = Counter(table.name for table in tables)
    for path, some in _by_collection(tables).items():
        configs, meta = list(map(_config, some)), torch.device("meta")
        if some[0].mode == "sequence":
            collection = EmbeddingCollection(configs, device=meta)
        else:
            collection = EmbeddingBagCollection(configs, any(t.is_weighted for t in some), meta)
        place_module(model, path, collection)
        for table, weight in zip(some, collection.parameters(), strict=True):
            if table.optimizer:
                declare_optimizer(weight, table.optimizer)
            key = table.name if names[table.name] == 1 else f"{path}.{table.name}"
            constraints[key] = _constraint(table)
    return model, constraints


def _by_collection(tables: Iterable[TableSpec]) -> dict[str, list[TableSpec]]:
    first_dims: dict[str, int] = {}
    found = defaultdict(list)
    for table in tables:
        dim = table.dim if table.mode == "sequence" else 0
        path = table.module or ("ec" if dim else "ebc")
        found[path if first_dims.setdefault(path, dim) == dim else f"{path}_{dim}"].append(table)
    return found


def place_module(root: nn.Module, path: str, module: nn.Module) -> None:
    """Adds it at the path, below empty modules where the root has none there."""
    *parents, name = path.split(".")
    for parent in parents:
        root = cast(nn.Module, root._modules.setdefault(parent, nn.Module()))
    root._modules[name] = module


def _constraint(table: TableSpec) -> ParameterConstraints:
    factor, features = table.cache_load_factor, len(table.pooling)
    return ParameterConstraints(
        sharding_types=list(table.sharding_types) or None,
        compute_kernels=list(table.kernels) or None,
        min_partition=table.min_partition,
        pooling_factors=list(table.pooling),
        num_poolings=None if table.bags == 1 else [table.bags] * features,
        batch_sizes=[table.batch_size] * features if table.batch_size else None,
        is_weighted=table.is_weighted,
        cache_params=factor and CacheParams(load_factor=factor),
    )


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


class _DefaultWithMore(HeuristicalStorageReservation):
    """TorchRec's default reservation, more on some ranks, and an earlier plan's dense model.

    That model's reserve was for a batch of `earlier_batch`. If it was traced, it grows in
    proportion to a larger batch, which is more than the model's activations do.
    """

    def __init__(
        self, share: float, by_rank: Mapping[int, int], earlier: TracedStep, earlier_batch: int
    ) -> None:
        super().__init__(share)
        self._by_rank, self._earlier, self._earlier_batch = by_rank, earlier, earlier_batch

    def reserve(self, topology: Topology, batch_size: int, *args: Any, **kwargs: Any) -> Topology:
        reserved = super().reserve(topology, batch_size, *args, **kwargs)
        step, own = self._earlier, compat.reserved_for_dense(self)
        growth = max(1, batch_size / self._earlier_batch) if step.batch_bytes else 1
        size = max(own, math.ceil(step.size * growth))
        self.traced_step = replace(step, size=size, batch_bytes=int(step.batch_bytes * growth))
        tier = device_tier(reserved.compute_device)
        for device in reserved.devices:
            more = size - own + self._by_rank.get(device.rank, 0)
            setattr(device.storage, tier, getattr(device.storage, tier) - more)
        return reserved


class AsLogged(compat.Reservation):
    """Reserves a share, more on some ranks, and a log's bytes for the dense model and the ids."""

    def __init__(self, share: float, logged: Reserve | None, by_rank: Mapping[int, int]) -> None:
        super().__init__(share)
        self._share, self._logged, self._by_rank = share, logged or Reserve(share, 0, 0, 1), by_rank

    def reserve(self, topology: Topology, batch_size: int, *_: Any, **__: Any) -> Topology:
        tier, logged, reserved = (
            device_tier(topology.compute_device),
            self._logged,
            copy.deepcopy(topology),
        )
        sizes = logged.dense_bytes, logged.id_bytes * batch_size // logged.batch_size
        for device in reserved.devices:
            usable = int((1 - self._share * (tier == "hbm")) * getattr(device.storage, tier))
            setattr(device.storage, tier, usable - sum(sizes) - self._by_rank.get(device.rank, 0))
        parts = (Storage(**{"hbm": 0, "ddr": 0, tier: size}) for size in sizes)
        compat.record_reservation(self, reserved, *parts)
        return reserved


def build_reservation(
    share: float,
    by_rank: Mapping[int, int] | None = None,
    earlier: TracedStep | None = None,
    earlier_batch: int = 1,
) -> HeuristicalStorageReservation:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # It is still TorchRec's own default.
        if not by_rank and not (earlier and earlier.size):
            return HeuristicalStorageReservation(share)
        return _DefaultWithMore(share, by_rank or {}, earlier or TracedStep(), earlier_batch)
