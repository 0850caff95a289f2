"""Splits a table list of any format into records of text, each with its place in the file."""

import re
from dataclasses import dataclass, field

from ilp_planner.files.columns import Record
from ilp_planner.files.csv_rows import check_quotes, csv_rows, delimiter_of
from ilp_planner.files.grid import Row, filled_rows, grid_records
from ilp_planner.files.json_records import json_records
from ilp_planner.files.split_cells import check_split_cells
from ilp_planner.files.text import ZIP_MARK, PathLike, decode, read_bytes
from ilp_planner.files.xlsx_rows import xlsx_rows
from ilp_planner.problem.data import MAX_TABLES
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

MAX_FILE_BYTES = 64 * 2**20
_JSON_START = re.compile(r'\s*(\[\s*[\[\]{]|{\s*["}])')


@dataclass(frozen=True)
class Listing:
    """A table list as text. Only a CSV file has a `delimiter`."""

    records: list[Record]
    warnings: list[str]
    comments: list[Row] = field(default_factory=list)
    delimiter: str | None = None


def read_listing(path: PathLike) -> Listing:
    data = read_bytes(path, MAX_FILE_BYTES)
    if data.startswith(ZIP_MARK):
        listing = _from_workbook(data, path)
    else:
        text = decode(data, path)
        is_json = str(path).lower().endswith((".json", ".jsonl")) or _JSON_START.match(text)
        listing = Listing(*json_records(text, path)) if is_json else _from_csv(text, path)
    if len(listing.records) > MAX_TABLES:
        raise InvalidInputError(f"{path} has more tables than the limit of {MAX_TABLES:,}.")
    return listing


def _from_workbook(data: bytes, path: PathLike) -> Listing:
    sheets = xlsx_rows(data, MAX_FILE_BYTES, path)
    first, *others = sheets
    records, comments = grid_records(sheets[first], f"{path}, sheet {first!r}")
    warning = f"Only the sheet {first!r} is read, and not {format_list(map(repr, others))}."
    return Listing(records, [warning] if others else [], comments)


def _from_csv(text: str, path: PathLike) -> Listing:
    text = text.replace("\0", "\1")  # The libraries fail on a NUL, even in a comment.
    delimiter = delimiter_of(text)
    rows = filled_rows(csv_rows(text, delimiter, path), path)
    records, comments = grid_records(rows, path)
    if not records:
        return Listing([], [])
    check_quotes(text, records[0].header, delimiter, path)
    return Listing(records, list(check_split_cells(records, delimiter, path)), comments, delimiter)
