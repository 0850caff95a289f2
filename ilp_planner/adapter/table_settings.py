"""The settings that go from a table's constraint into its plan, as plain data and back."""

import dataclasses
import enum
from collections.abc import Mapping
from typing import Any

from torchrec.distributed import types
from torchrec.types import DataType

FIELDS = (
    "cache_params",
    "enforce_hbm",
    "stochastic_rounding",
    "bounds_check_mode",
    "output_dtype",
    "key_value_params",
)
CACHE_SETS, CACHE_RESERVED_MEMORY, EVICTION = "cache_sets", "cache_reserved_memory", "eviction"
"""These are facts about the model, which a table's settings hold too where they apply."""
_CLASSES = {
    "cache_params": "CacheParams",
    "key_value_params": "KeyValueParams",
    "multipass_prefetch_config": "MultiPassPrefetchConfig",
    "kvzch_tbe_config": "KVZCHTBEConfig",
    "bounds_check_mode": "BoundsCheckMode",
    "algorithm": "CacheAlgorithm",
}
LIVE_OBJECT = "<object>"
"""Stands for what data cannot hold, such as cache statistics. It is taken from the constraints."""


def settings_of(holder: Any) -> dict[str, Any]:
    """Reads the settings of an option, a constraint or a plan's entry, as plain data."""
    found = {name: getattr(holder, name, None) for name in FIELDS}
    return {name: _plain(name, value) for name, value in found.items() if value is not None}


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if name in _CLASSES:
        fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
        return {key: _plain(key, item) for key, item in fields.items() if item is not None}
    if isinstance(value, tuple | list) and not hasattr(value, "_fields"):
        return [_plain("", item) for item in value]
    return LIVE_OBJECT


def restore_settings(settings: Mapping[str, Any], constraint: Any = None) -> dict[str, Any]:
    """Returns keyword arguments for a `ShardingOption`. Only the classes named here are built."""
    return {
        name: _restore(name, settings[name], getattr(constraint, name, None))
        for name in FIELDS
        if name in settings
    }


def _restore(name: str, value: Any, live: Any) -> Any:
    kind = DataType if name in ("output_dtype", "precision") else None
    kind = kind or getattr(types, _CLASSES.get(name, ""), None)
    if value == LIVE_OBJECT:
        return live
    if isinstance(value, list):
        return tuple(_restore("", item, None) for item in value)
    if kind is None:
        return value
    if dataclasses.is_dataclass(kind) or issubclass(kind, tuple):
        fields = {key: _restore(key, item, getattr(live, key, None)) for key, item in value.items()}
        return kind(**fields)
    return kind[value]
