"""Builds a user's model from `package.module:factory`."""

import os
import pkgutil
import re
import sys
from collections.abc import Mapping
from typing import Any

from ilp_planner.problem.errors import InvalidInputError


def is_factory(source: object) -> bool:
    is_path = isinstance(source, str | os.PathLike) and os.path.exists(source)
    return not is_path and bool(isinstance(source, str) and re.fullmatch(r"[\w.]+:[\w.]+", source))


def call_factory(reference: str) -> dict[str, Any]:
    """Returns the `module`, and any `args`, `sharders`, `constraints` and `traffic` with it.

    The factory returns a module alone, a dict with those keys, or a tuple in any order
    that has no traffic.
    """
    from torch import nn

    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    try:
        made = pkgutil.resolve_name(reference)()
    except Exception as error:
        raise InvalidInputError(
            f"Cannot build the model {reference}: {type(error).__name__}: {error}. Give a table "
            "list, or package.module:factory, where the factory takes no arguments."
        ) from error
    parts = dict(made) if isinstance(made, Mapping) else {}
    for part in () if parts else made if isinstance(made, tuple) else (made,):
        kinds = {"module": nn.Module, "constraints": Mapping, "sharders": list, "args": tuple}
        name = next((name for name, kind in kinds.items() if isinstance(part, kind)), "")
        is_inputs = name == "sharders" and not all(hasattr(item, "shard") for item in part)
        parts["args" if is_inputs else name] = part
    if not isinstance(parts.get("module"), nn.Module) or set(parts) - {
        "module",
        "constraints",
        "sharders",
        "args",
        "traffic",
    }:
        raise InvalidInputError(
            f"{reference} returned {type(made).__name__}. Return a torch.nn.Module, or a dict with "
            "`module` and any of `args`, `sharders`, `constraints` and `traffic`."
        )
    return parts
