"""Finds the header and the tables among the rows of a CSV file or a worksheet."""

import re
from collections.abc import Iterable, Sequence
from itertools import islice

from ilp_planner.files.columns import (
    REQUIRED,
    SHARES,
    Header,
    Record,
    read_header,
    read_label,
    unit_named,
)
from ilp_planner.files.text import PathLike
from ilp_planner.problem.data import MAX_TABLES
from ilp_planner.problem.errors import InvalidInputError

HEADER_ROWS = 100
"""The header must be among so many rows at the top."""
MAX_CELLS = 5_000_000
_COUNTS_IN_TITLE = re.compile(
    r"(\bin |[(\[]|\bunits?: ?)(thousands|millions|billions|mio|'000s?|000s)\b"
    r"|(\brows ?[(\[]|\bunits?: ?)(k|m|bn)\b|\brows ?[(\[]?x ?1[,.]?000"
)
_SHARES_IN_TITLE = re.compile(r"(\bin |[(\[])(%|per ?cent)")

Row = tuple[str, list[str]]
"""The place of a row, such as `line 3`, and its cells."""


def missing_columns(row: Row) -> list[str]:
    """Returns the required columns that the row does not name. A header has none."""
    named = {read_label(cell).column for cell in row[1]}
    return [column for column in REQUIRED if column not in named]


def check_cells(cells: int, where: PathLike) -> None:
    if cells > MAX_CELLS:
        raise InvalidInputError(
            f"{where} is over the limit of {MAX_CELLS:,} cells. Copy the tables to a new file."
        )


def filled_rows(rows: Iterable[Row], path: PathLike) -> list[Row]:
    """Trims the cells, and drops rows that are empty, a ruled line or Excel's `sep=`."""
    trimmed = ((at, [cell.strip().strip("\u200b\ufeff") for cell in cells]) for at, cells in rows)
    filled = (row for row in trimmed if "".join(row[1]).strip("-:") not in ("", "sep="))
    most = 2 * MAX_TABLES  # This leaves room for comments.
    if len(found := list(islice(filled, most + 1))) > most:
        raise InvalidInputError(f"{path} has more tables than the limit of {MAX_TABLES:,}.")
    return found


def grid_records(rows: Sequence[Row], path: PathLike) -> tuple[list[Record], list[Row]]:
    """Returns the rows that are tables or totals, and those that are titles or comments."""
    nearest = min(rows[:HEADER_ROWS], key=lambda row: len(missing_columns(row)), default=("", []))
    place, labels = nearest
    if missing := missing_columns(nearest):
        fault = f"{path}, {place}: the header {str(labels)[:300]} lacks"
        raise InvalidInputError(
            f"{fault if len(missing) < len(REQUIRED) else f'{path} has no header with'} "
            f"{', '.join(missing)}. A table list needs the columns name, rows (or num_embeddings) "
            "and dim (or embedding_dim)."
        )
    header, start = read_header(labels, f"{path}, {place}"), rows.index(nearest)
    records: list[Record] = []
    comments = []
    for position, (place, cells) in enumerate(rows):
        record = Record(place, header, cells)
        if position < start or (cells != labels and _is_comment(record)):
            comments.append((place, cells))
            _check_title([" ".join(cells)] if records else cells, header, f"{path}, {place}")
        elif cells != labels:
            records.append(record)
    return records, comments


def _is_comment(record: Record) -> bool:
    first, name = next(filter(None, record.cells)), record.cell("name")
    is_numbered = name not in ("", first) and re.fullmatch(r"#\d+", first)
    return (first.startswith("#") and not is_numbered) or name.startswith("# ")


def _check_title(cells: Sequence[str], header: Header, where: str) -> None:
    """Refuses a unit that stands in a title, or in the cell above a label that has none."""
    title = " ".join(cells).strip()
    for column, words in {
        "rows": _COUNTS_IN_TITLE,
        **dict.fromkeys(SHARES, _SHARES_IN_TITLE),
    }.items():
        if column not in header.positions or header.unit(column) != 1:
            continue
        above = Record(where, header, cells).cell(column).lower()
        is_unit = not above.isdigit() and unit_named(above, column) not in (None, 1)
        if is_unit or words.search(title.lower()):
            example = "rows (millions)" if column == "rows" else f"{column} (%)"
            raise InvalidInputError(
                f"{where}: the title {title[:60]!r} gives a unit. Put it in its column's label, "
                f"as in {example!r}, or remove it."
            )
