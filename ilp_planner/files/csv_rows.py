"""Splits CSV or TSV text into rows, and refuses a quotation mark that would swallow tables."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import chain
from typing import NoReturn

from ilp_planner.files.columns import Header
from ilp_planner.files.grid import Row, check_cells, missing_columns
from ilp_planner.files.text import PathLike
from ilp_planner.problem.errors import InvalidInputError

_DELIMITERS = ",;\t|"
_SAMPLE_CHARACTERS, _SAMPLE_LINES = 100_000, 50
_COUNT = re.compile(r"\d[\d.,_'\u2019\s]*(e\+?\d+|[kmb])?", re.IGNORECASE)
_END = "\ue000"
"""This is read after the file's last line, and lands in a cell only if a quote is still open."""


def delimiter_of(text: str) -> str:
    """Asks the library, which is shown no titles or comments, since their commas mislead it."""
    import clevercsv  # It is slow to import, and most commands read no CSV.

    lines = text[:_SAMPLE_CHARACTERS].splitlines()
    header = next(filter(_may_be_header, lines), "")
    tables = lines[lines.index(header) if header else 0 :]
    sample = [line for line in tables if line == header or not line.startswith("#")]
    choices = [mark for mark in _DELIMITERS if mark in header or not header]
    dialect = clevercsv.Detector().detect("\n".join(sample[:_SAMPLE_LINES]), choices)
    return (dialect and dialect.delimiter) or ","


def _may_be_header(line: str) -> bool:
    return not missing_columns(("", re.split(f"[{_DELIMITERS}(]", line)))


def csv_rows(text: str, delimiter: str, path: PathLike) -> Iterator[Row]:
    filled = text.rstrip(f"{delimiter}\r\n")  # A spreadsheet may add a million empty rows.
    check_cells(filled.count(delimiter) + max(map(filled.count, "\r\n")), path)
    last_cells = re.split("[\r\n]", text[len(filled) :], maxsplit=1)[0]
    lines = chain(io.StringIO(f"{filled}{last_cells}\n", newline=None), [_END])
    reader, place = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), "line 1"
    try:
        for cells in reader:
            if cells == [_END]:
                return
            if cells and cells[-1].endswith("\n" + _END):
                cells[-1] = cells[-1].removesuffix(_END).strip()
                if delimiter in cells[-1] or "\n" in cells[-1]:
                    _refuse_open_quote(path, place, cells[-1])
            if cells:
                yield place, cells
            place = f"line {reader.line_num + 1}"
    except csv.Error as error:
        raise InvalidInputError(f"{path}, {place}: {error}. Check its quotation marks.") from None


def check_quotes(text: str, header: Header, delimiter: str, path: PathLike) -> None:
    """Refuses a row of several lines, if a line besides its own has a table's rows and dim.

    That happens when a quotation mark is left open, and one in a later row closes it. A delimiter
    within the lost cells moves the numbers to the right.
    """
    first, last = sorted((header.positions["rows"], header.positions["dim"]))
    for place, cells in csv_rows(text, delimiter, path):
        lines = delimiter.join(cells).split("\n")
        del lines[sum(cell.count("\n") for cell in cells[:last])]
        for line in lines:
            parts = enumerate(line.split(delimiter))
            counts = {at for at, part in parts if _COUNT.fullmatch(part.strip(' "'))}
            if any(at + last - first in counts for at in counts if at >= first):
                _refuse_open_quote(path, place, next(cell for cell in cells if "\n" in cell))


def _refuse_open_quote(path: PathLike, place: str, cell: str) -> NoReturn:
    start = cell.partition("\n")[0][:40]
    raise InvalidInputError(
        f"{path}, {place}: the quotation mark before {start!r} is not closed, so what follows "
        "would be lost in that cell. Close it or remove it."
    )
