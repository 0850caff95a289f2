"""Finds a saved plan's tables in a model whose modules may lie at other paths."""

from collections import defaultdict
from collections.abc import Mapping

Key = tuple[str, str]
"""A module's path and a table's name."""


def full_name(key: Key) -> str:
    return ".".join(filter(None, key))


def unwrapped(path: str) -> str:
    """Returns the path as it was before `torch.compile`, checkpointing or FSDP wrapped any part."""
    parts = path.split(".")
    return ".".join(p for p in parts if p != "_orig_mod" and not p.endswith("_wrapped_module"))


def ends_alike(first: str, second: str) -> bool:
    """Whether one path is the other under some wrapper."""
    short, long = sorted(map(unwrapped, (first, second)), key=len)
    return not short or f".{long}".endswith(f".{short}")


def match_tables(saved: Mapping[Key, int | None], model: Mapping[Key, int]) -> dict[Key, Key]:
    """Returns the model's key for each saved table that it has. Both give each table's dim.

    A table is at the same path, or else is the only one of its name and dim, or else is the only
    such one whose path ends alike. A dim of None is not known.
    """
    found = {key: key for key in saved if key in model}
    for is_by_path in (False, True):
        taken, free = set(found.values()), defaultdict(list)
        for key in (key for key in model if key not in taken):
            free[key[1]].append(key)
        claims = defaultdict(list)
        for old, dim in saved.items():
            like = [
                new
                for new in (() if old in found else free[old[1]])
                if dim in (None, model[new]) and (not is_by_path or ends_alike(old[0], new[0]))
            ]
            for new in like:
                claims[new].append(old if len(like) == 1 else None)
        found |= {old: new for new, (old, *others) in claims.items() if old and not others}
    return found
