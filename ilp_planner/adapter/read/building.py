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
from torchrec.distributed.planner.storage_reservations import (
    HeuristicalStorageReservation,
    InferenceStorageReservation,
)
from torchrec.distributed.planner.types import (
    CustomTopologyData,
    ParameterConstraints,
    Storage,
    Topology,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import CacheParams, KeyValueParams
from torchrec.quant import embedding_modules as quant

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.frozen import hold_still
from ilp_planner.adapter.read.hardware import bandwidth_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.reserved import TracedStep
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.adapter.read.virtual import DEFAULT_L1_MIB, with_virtual_kernel
from ilp_planner.costs.devices import Device
from ilp_planner.files.running import Reserve
from ilp_planner.files.tablelist import TableSpec
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.errors import InvalidInputError

DEFAULT_BATCH_SIZE = constants.BATCH_SIZE
TORCH_DTYPES = {"fp32": torch.float32, "fp16": torch.float16, "bf16": torch.bfloat16}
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


def declare_optimizer(weight: Any, name: str, is_key_value: bool = False) -> None:
    if name == "frozen":
        hold_still(weight, is_key_value)
    else:
        compat.declare_optimizer(weight, OPTIMIZER_CLASSES[name], {})


def declare_missing_optimizers(
    tables: Iterable[TableFacts], name_for: Callable[[TableKey], str | None]
) -> int:
    """Gives the tables without an optimizer one that is named, and returns how many still lack."""
    lacking = 0
    for table in (table for table in tables if not optimizer_state(table).is_named):
        if name := name_for(table.key):
            declare_optimizer(table.weight, name, table.may_be_key_value)
        lacking += not (name or table.is_virtual)
    return lacking


def build_model(
    tables: Iterable[TableSpec], served_as: str | None = None
) -> tuple[nn.Module, dict[str, ParameterConstraints]]:
    """Builds the collections on the meta device, each at its tables' `module` or a usual path.

    Pooled tables are under `ebc`. An EmbeddingCollection has one dim: the first is under `ec`, and
    others under such as `ec_64`. With `served_as`, the dtype of the outputs, they are quantized.
    """
    tables, taken = list(tables), nn.ModuleDict()
    for table in tables:
        if hasattr(taken, table.name):
            raise InvalidInputError(
                f"{table.place.capitalize()}, column 'name': PyTorch keeps {table.name!r} for "
                "itself, so TorchRec cannot have a table of that name. Rename it."
            )
        _check_use(table, bool(served_as))
    model, constraints = nn.ModuleDict(), {}
    names = Counter(table.name for table in tables)
    for path, some in _by_collection(tables).items():
        place_module(model, path, collection := _collection(some, served_as))
        for table, weight in zip(some, collection.parameters(), strict=False):
            if table.optimizer:
                declare_optimizer(
                    weight, table.optimizer, bool(table.virtual) or "key_value" in table.kernels
                )
        for table in some:
            key = table.name if names[table.name] == 1 else f"{path}.{table.name}"
            constraints[key] = _constraint(table)
    return model, constraints


def _check_use(table: TableSpec, is_served: bool) -> None:
    about = f"{table.place.capitalize()}: table {table.name}"
    if not is_served and (
        table.dtype.startswith("int") or any("quant" in k for k in table.kernels)
    ):
        raise InvalidInputError(f"{about} is quantized, so it cannot train. Add --inference.")
    if is_served and table.virtual:
        raise InvalidInputError(
            f"{about} is virtual, which --inference cannot plan. Make it plain."
        )
    if is_served and table.dtype == "bf16":
        raise InvalidInputError(f"{about} is bf16, which cannot be served. Give it fp16 or int8.")
    if missing := -table.dim % {"int8": 2, "int4": 4}.get(table.dtype, 1):
        raise InvalidInputError(
            f"{about} has a dim of {table.dim}, which FBGEMM cannot quantize to {table.dtype}. Pad "
            f"the dim to {table.dim + missing}."
        )
    if table.virtual and not compat.HAS_VIRTUAL_TABLES:
        raise InvalidInputError(f"{about} is virtual, which needs TorchRec 1.3 or later.")


def _collection(tables: Sequence[TableSpec], served_as: str | None) -> nn.Module:
    configs, meta = list(map(_config, tables)), torch.device("meta")
    is_pooled, is_weighted = tables[0].mode != "sequence", any(t.is_weighted for t in tables)
    if not served_as:
        if is_pooled:
            return EmbeddingBagCollection(configs, is_weighted, meta)
        return EmbeddingCollection(configs, device=meta)
    # Only with their scales apart can tables be split, and a float table has none.
    more = {
        "quant_state_dict_split_scale_bias": all(t.dtype.startswith("int") for t in tables),
        "output_dtype": TORCH_DTYPES[served_as],
    }
    if is_pooled:
        return quant.EmbeddingBagCollection(configs, is_weighted, meta, **more)
    return quant.EmbeddingCollection(configs, meta, **more)


def _by_collection(tables: Sequence[TableSpec]) -> dict[str, list[TableSpec]]:
    """Float tables are apart from integer ones, which could not be split beside them."""
    first_dims: dict[str, int] = {}
    found, has_integers = defaultdict(list), any(t.dtype.startswith("int") for t in tables)
    for table in tables:
        dim = table.dim if table.mode == "sequence" else 0
        suffix = "_float" if has_integers and not table.dtype.startswith("int") else ""
        path = table.module or ("ec" if dim else "ebc") + suffix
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
    constraint = ParameterConstraints(
        sharding_types=list(table.sharding_types) or None,
        compute_kernels=list(table.kernels) or None,
        min_partition=table.min_partition,
        pooling_factors=list(table.pooling),
        num_poolings=None if table.bags == 1 else [table.bags] * features,
        batch_sizes=[table.batch_size] * features if table.batch_size else None,
        is_weighted=table.is_weighted,
        cache_params=factor and CacheParams(load_factor=factor),
    )
    if (virtual := table.virtual) is None:
        return constraint
    caches = KeyValueParams(
        max_l1_cache_size=virtual.max_l1_cache_size or DEFAULT_L1_MIB,
        l2_cache_size=virtual.l2_cache_size,
    )
    return with_virtual_kernel(replace(constraint, key_value_params=caches, use_virtual_table=True))


def _config(table: TableSpec) -> Any:
    features = list(table.features) or [f"{table.name}_{n}" for n in range(len(table.pooling))]
    given = table.rows, table.dim, table.name, DataType[table.dtype.upper()], features
    more = {}
    if table.virtual:  # With a bucket for each row, any number of ranks will do.
        more = compat.virtual_table_fields(table.virtual.buckets or table.rows)
    if table.mode == "sequence":
        return EmbeddingConfig(*given, **more)
    return EmbeddingBagConfig(*given, pooling=PoolingType[table.mode.upper()], **more)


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
        return _less(reserved, self._by_rank, size - own)


class ForServing(InferenceStorageReservation):
    """TorchRec's reservation for inference, and more on some ranks."""

    def __init__(self, share: float, by_rank: Mapping[int, int]) -> None:
        super().__init__(share)
        self._by_rank = by_rank

    def reserve(self, *args: Any, **kwargs: Any) -> Topology:
        return _less(super().reserve(*args, **kwargs), self._by_rank)


def _less(topology: Topology, by_rank: Mapping[int, int], everywhere: int = 0) -> Topology:
    tier = device_tier(topology.compute_device)
    for device in topology.devices:
        more = everywhere + by_rank.get(device.rank, 0)
        setattr(device.storage, tier, getattr(device.storage, tier) - more)
    return topology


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
