"""Reads the arguments that FBGEMM's kernel gets for a table, such as its cache's settings."""

from dataclasses import dataclass
from typing import Any

from torchrec.distributed.planner.constants import UVM_CACHING_RATIO
from torchrec.modules.fused_embedding_modules import convert_optimizer_type_and_kwargs

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.tables import TableFacts

_CACHE_ARGUMENTS = {
    "algorithm": "cache_algorithm",
    "precision": "cache_precision",
    "prefetch_pipeline": "prefetch_pipeline",
}
"""For each field of `CacheParams` that sets the size of a cache's parts, FBGEMM's name for it."""


def kernel_arguments(table: TableFacts) -> dict[str, Any]:
    """Returns what the model itself gives the kernel. A plan's settings come on top of these.

    The weight's own arguments win over the sharder's, and a fused module has only its own.
    """
    if hasattr(table.module, "optimizer_type"):
        fused: Any = table.module
        kind, extra = convert_optimizer_type_and_kwargs(
            fused.optimizer_type(), fused.optimizer_kwargs()
        )
        return {"optimizer": kind, **extra}
    return {**table.fused_params, **compat.declared_optimizers(table.weight)[1]}


@dataclass(frozen=True)
class CacheSettings:
    """What decides the size of a table's cache, besides its shards and the plan's load factor.

    Attributes:
        default_factor: The load factor that the kernel takes if the plan states none.
        is_factor_given: The model gives that factor, so it is not ours to choose.
        sets: If it is not 0, the cache has so many sets of rows, whatever the load factor.
        reserved_memory: What the model gives as `cache_reserved_memory`.
    """

    default_factor: float
    is_factor_given: bool
    precision: str | None
    element_bytes: int
    is_lfu: bool
    is_prefetched: bool
    sets: int
    reserved_memory: float


def cache_settings(table: TableFacts, cache_params: Any) -> CacheSettings:
    given = kernel_arguments(table)
    for field, argument in _CACHE_ARGUMENTS.items():
        if (value := getattr(cache_params, field, None)) is not None:
            given[argument] = value
    precision, factor = given.get("cache_precision"), given.get("cache_load_factor")
    is_fp32 = precision.name == "FP32" if precision else table.element_bytes == 4
    return CacheSettings(
        default_factor=float(factor or UVM_CACHING_RATIO),
        is_factor_given=factor is not None,
        precision=precision and precision.name,
        element_bytes=4 if is_fp32 else 2,
        is_lfu=getattr(given.get("cache_algorithm"), "name", "") == "LFU",
        is_prefetched=bool(given.get("prefetch_pipeline")),
        sets=max(0, int(given.get("cache_sets") or 0)),
        reserved_memory=float(given.get("cache_reserved_memory") or 0),
    )


def kernel_group(table: TableFacts) -> str:
    """Describes the settings by which the runtime groups a rank's tables into kernels."""
    constraint, (classes, own) = table.constraint, compat.declared_optimizers(table.weight)
    parts = [
        *(getattr(table.config, name, None) for name in ("data_type", "pooling", "need_pos")),
        *(kind.__name__ for kind in classes if kind),
        *(f"{name}={value}" for name, value in sorted(own.items())),
        *(constraint.bounds_check_mode, constraint.output_dtype),
        *(
            f"{name}={getattr(constraint, name)}"
            for name in ("enforce_hbm", "stochastic_rounding")
            if getattr(constraint, name) is not None
        ),
    ]
    return ", ".join(str(part) for part in parts if part)
