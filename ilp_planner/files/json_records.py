"""Splits a JSON table list into records."""

import json
import re
from typing import Any

from ilp_planner.files.columns import Record, read_header, read_label
from ilp_planner.files.numbers import unambiguous
from ilp_planner.files.text import PathLike
from ilp_planner.problem.data import MAX_TABLES
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list


class _Object(list[tuple[str, Any]]):
    """The pairs of a JSON object. A dict would silently drop a name that is repeated."""


def _parse_json(text: str) -> list[Any]:
    """Returns every top-level value, so that JSON Lines works too. Numbers keep their text."""
    decoder = json.JSONDecoder(object_pairs_hook=_Object, parse_float=unambiguous, parse_int=str)
    values, end = [], 0
    while start := re.compile(r"\S").search(text, end):
        value, end = decoder.raw_decode(text, start.start())
        values.append(value)
    return values


def json_records(text: str, path: PathLike) -> tuple[list[Record], list[str]]:
    """Returns the records, and a warning if keys beside `tables` are left out."""
    if re.search(r'"format"\s*:\s*"ilp-planner-', text[:200]):
        raise InvalidInputError(
            f"{path} is a saved problem or plan. Use `solve` or `verify` on it."
        )
    if text.count("{") > 4 * MAX_TABLES:
        raise InvalidInputError(f"{path} has more tables than the limit of {MAX_TABLES:,}.")
    try:
        values = _parse_json(text)
        entries = enumerate(_entries(values), start=1)
        records = [_json_record(f"entry {n}", name, entry, path) for n, (name, entry) in entries]
    except json.JSONDecodeError as error:
        raise InvalidInputError(
            f"{path}, line {error.lineno}, column {error.colno}: {error.msg}. "
            "It is not complete JSON."
        ) from None
    except RecursionError:
        raise InvalidInputError(f"{path} is nested deeper than any table list.") from None
    keys = [key for key, _ in values[0]] if values and isinstance(values[0], _Object) else []
    others = [repr(key) for key in keys if not _is_tables(key)]
    warning = f"These keys beside 'tables' are left out: {format_list(others)}."
    return records, [warning] if 0 < len(others) < len(keys) else []


def _json_record(place: str, name: str | None, entry: Any, path: PathLike) -> Record:
    """`name` is the key that the entry stands under, if the tables are listed by name."""
    if not isinstance(entry, _Object):
        raise InvalidInputError(
            f"{path}: {place} is {str(entry)[:60]!r}. Write each table as "
            '{"name": "user", "rows": 1000, "dim": 64}.'
        )
    is_named = name is None or any(read_label(label).column == "name" for label, _ in entry)
    pairs = entry if is_named else [("name", name), *entry]
    header = read_header([label for label, _ in pairs], f"{path}, {place}")
    return Record(place, header, [_as_text(value) for _, value in pairs])


def _is_tables(key: str) -> bool:
    return key.strip().lower() == "tables"


def _entries(values: list[Any]) -> list[tuple[str | None, Any]]:
    """Finds the tables in a list, under the key `tables`, by their names, or standing alone."""
    top = values[0] if len(values) == 1 else values
    if isinstance(top, _Object):
        for key, value in top:
            if _is_tables(key):
                return _entries([value])
        return list(top) if all(isinstance(value, _Object) for _, value in top) else [(None, top)]
    return [(None, entry) for entry in (top if isinstance(top, list) else [top])]


def _as_text(value: Any) -> str:
    if isinstance(value, list) and not isinstance(value, _Object):
        return "|".join(map(_as_text, value))
    return "" if value is None else str(value).strip()
