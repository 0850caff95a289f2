"""Finds values that a delimiter has split in two, such as 2,500 between commas and unquoted.

The later cells then move one column to the right. Small tables such as `country,200,128` look the
same, so a row counts as split only if something else in it is out of place.
"""

import re
from collections.abc import Iterator, Sequence
from itertools import takewhile

from ilp_planner.files.columns import NUMERIC, Header, Record
from ilp_planner.files.text import PathLike
from ilp_planner.problem.errors import InvalidInputError

_THOUSANDS = re.compile(r"[1-9]\d{0,2},(\d{3}(\.\d+)?|\d+ ?[kmb])", re.IGNORECASE)
_FRACTION_OR_LIST = re.compile(r"\d{1,7}[,;|]\d{1,3}(\.\d+)? ?[%x]?")
_NUMBER = re.compile(r"\d[\d.|]* ?[%xkmb]?", re.IGNORECASE)
_LABEL_OF_TEXT = re.compile(r"(comment|note|remark|description|owner)(?!\W?_?id)", re.IGNORECASE)


def check_split_cells(records: Sequence[Record], delimiter: str, path: PathLike) -> Iterator[str]:
    """Refuses a row that is split, and yields a warning for each row that may be."""
    header = records[0].header
    pairs = [_joinable_pair(record, delimiter) for record in records]
    whole = [record for record, pair in zip(records, pairs, strict=True) if pair is None]
    widest = max(len(cells) for cells in (header.labels, *(record.cells for record in whole)))
    # A row with no joinable pair shows what a column holds.
    numbered = {at for r in whole for at, cell in enumerate(r.cells) if _NUMBER.fullmatch(cell)}
    textual = _text_columns(records) - numbered
    usual_dims = {record.cell("dim") for record in whole}
    all_wide = len(records) > 1 and len({len(record.cells) for record in records}) == 1
    for record, pair in zip(records, pairs, strict=True):
        cells, where = record.cells, f"{path}, {record.place}"
        is_too_wide = pair is not None and len(cells) > widest and not all_wide
        if is_too_wide or any(cells[len(header.labels) :]):
            raise InvalidInputError(
                f"{where}: {len(cells)} cells under {len(header.labels)} columns, in "
                f"{delimiter.join(cells)[:100]!r}. Put quotation marks around a value with "
                f"{delimiter!r} in it."
            )
        if pair is None:
            continue
        strays = [
            at
            for at in range(pair + 1, len(cells))
            if _NUMBER.fullmatch(cells[at]) and at not in numbered and not _is_numeric(header, at)
        ]
        is_odd = _is_odd_size(record, pair, usual_dims)
        is_padded = any(
            _is_numeric(header, at) and re.fullmatch(r"0\d+", cells[at])
            for at in range(pair + 1, len(cells))
        )
        doubt = (
            f"{delimiter.join(cells[pair : pair + 2])!r} may be one value of "
            f"{header.labels[pair]!r} that {delimiter!r} has split, which moves the later cells "
            f"to the right. If so, put quotation marks around it. If not, write {cells[pair]} as "
            f"{float(cells[pair])}"
        )
        if is_padded or textual.intersection(strays) or (strays and whole and is_odd):
            raise InvalidInputError(f"{where}: in {delimiter.join(cells)[:100]!r}, {doubt}.")
        if is_odd or (strays and whole):
            yield f"On {record.place}, {doubt}."


def _joinable_pair(record: Record, delimiter: str) -> int | None:
    """Returns the position of the first number that makes one value with the cell after it."""
    header = record.header
    for column, at in header.positions.items():
        if column not in NUMERIC or at + 1 >= len(record.cells):
            continue
        joined = delimiter.join(record.cells[at : at + 2])
        is_count = column in ("rows", "dim", "min_partition") and header.unit(column) == 1
        if column != "pooling" and delimiter != ",":
            continue
        if (_THOUSANDS if is_count else _FRACTION_OR_LIST).fullmatch(joined):
            return at
    return None


def _is_numeric(header: Header, position: int) -> bool:
    return any(header.positions.get(column) == position for column in (*NUMERIC, "features"))


def _text_columns(records: Sequence[Record]) -> set[int]:
    """Returns the positions of the columns that hold words, by their labels or their cells."""
    labels = enumerate(records[0].header.labels)
    cells = (item for record in records for item in enumerate(record.cells))
    named = {at for at, label in labels if _LABEL_OF_TEXT.search(label)}
    return named | {at for at, cell in cells if cell[:1].isalpha() and cell.lower() != "n/a"}


def _is_odd_size(record: Record, pair: int, usual_dims: set[str]) -> bool:
    """Whether the pair is the table's rows, and the row looks more usual with them joined.

    Dims of three digits are mostly multiples of 64, and FBGEMM wants any dim a multiple of 4.
    """
    if pair != record.header.positions["rows"]:
        return False
    groups = list(takewhile(re.compile(r"\d{3}").fullmatch, record.cells[pair + 1 :]))
    if not groups or groups[0] in usual_dims or int(groups[0]) % 64 == 0:
        return False
    joined = [*record.cells[: pair + 1], *record.cells[pair + 2 :]]
    dim = Record(record.place, record.header, joined).cell("dim")
    is_usual = dim in usual_dims or (re.fullmatch(r"\d{1,5}", dim) and int(dim) % 4 == 0)
    return len(groups) > 1 or bool(is_usual)
