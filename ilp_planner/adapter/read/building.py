"""Builds TorchRec's objects from plain descriptions, for planning without a model or a cluster."""

import math
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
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
from ilp_planner.adapter.read.reserved import TracedStep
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
