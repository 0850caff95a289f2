"""What every JSON file that we save has in common: a kind, a format version and strict fields."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from ilp_planner.files.text import PathLike, read_text, write_atomically
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import suggest

T = TypeVar("T")


def to_json(data: Any) -> bytes:
    """Encodes plain data and dataclasses. NumPy's numbers are written as plain ones."""
    return msgspec.json.encode(data, enc_hook=lambda value: value.tolist())


def write_document(path: PathLike, kind: str, version: int, fields: Mapping[str, Any]) -> None:
    data = to_json({"format": kind, "format_version": version, **fields})
    write_atomically(
        path, (msgspec.json.format(data, indent=1) if len(data) < 2**20 else data) + b"\n"
    )


def read_document(
    path: PathLike, kinds: Sequence[str], newest: int, most_bytes: int, advice: str
) -> tuple[int, dict[str, Any]]:
    """Returns the version and the fields of a file of these kinds. `advice` says how to get one."""
    try:
        data = msgspec.json.decode(read_text(path, most_bytes))
    except RecursionError:
        raise InvalidInputError(f"{path} is nested deeper than any {kinds[0]} file.") from None
    except msgspec.DecodeError as error:
        raise InvalidInputError(
            f"{path} is not complete JSON ({error}). Check that it was copied whole."
        ) from None
    kind = data.pop("format", None) if isinstance(data, dict) else None
    if kind not in kinds:
        raise InvalidInputError(
            f"{path} is not an {kinds[0]} file: its format is {kind!r}. {advice}"
        )
    version = data.pop("format_version", None)
    if version not in range(1, newest + 1) or isinstance(version, bool):
        newer = isinstance(version, int) and version > newest
        raise InvalidInputError(
            f"{path} has format version {version!r}, and this release reads up to {newest}."
            + (" It was saved by a newer release: upgrade ilp-planner." if newer else "")
        )
    return version, data


def read_as(kind: type[T], fields: Any, path: PathLike) -> T:
    """Builds a dataclass from JSON data. A wrong type or an unknown field is refused by name."""
    # It is slow to import, and not every command opens a file.
    from pydantic import TypeAdapter, ValidationError

    adapter = TypeAdapter(kind)
    try:
        return adapter.validate_json(to_json(fields), strict=True, extra="forbid")
    except ValidationError as error:
        faults = error.errors()
    # A misspelt field is both unknown and missing, and the first says more.
    unknown = [fault for fault in faults if fault["type"] == "unexpected_keyword_argument"]
    fault = (unknown or faults)[0]
    place = "".join(f"[{key}]" if isinstance(key, int) else f".{key}" for key in fault["loc"])
    reason = fault["msg"].removeprefix("Value error, ").rstrip(".") + "."
    if unknown:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about defaults, and only names are read.
            schema = adapter.json_schema()
        objects = [schema, *schema["$defs"].values()]
        names = dict.fromkeys(name for one in objects for name in one.get("properties", ()))
        reason = f"There is no such field. {suggest(str(fault['loc'][-1]), names)}"
    raise InvalidInputError(f"{path}{', at ' if place else ''}{place.lstrip('.')}: {reason}")
