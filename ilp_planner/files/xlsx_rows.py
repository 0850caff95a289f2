"""Reads the rows of an Excel workbook, with each cell as text."""

import io
import re
import warnings
import zipfile
from collections import defaultdict
from collections.abc import Iterator
from itertools import islice
from typing import Any

from ilp_planner.files.columns import unit_named
from ilp_planner.files.grid import HEADER_ROWS, Row, check_cells, filled_rows, missing_columns
from ilp_planner.files.numbers import unambiguous
from ilp_planner.files.text import PathLike
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_bytes

_MERGED = re.compile(rb'mergeCell ref="([A-Z]{1,3})(\d+):[A-Z]{1,3}(\d+)"')
_LITERAL = re.compile(r'"(.*?)"|\\(.)|[_*].')
"""The parts of a number format that are text or padding."""


def xlsx_rows(data: bytes, most_bytes: int, path: PathLike) -> dict[str, list[Row]]:
    """Returns the rows of each visible sheet that has a header, or else of the first."""
    import openpyxl  # It is slow to import, and most commands read no workbook.

    try:
        parts = zipfile.ZipFile(io.BytesIO(data)).infolist()
        if (size := sum(part.file_size for part in parts)) > most_bytes:
            raise InvalidInputError(
                f"{path} unpacks to {format_bytes(size)}, which is over the limit of "
                f"{format_bytes(most_bytes, 0)}. Save the sheet with the tables alone."
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They are about styles and extensions.
            values, formulas = (
                openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=is_computed)
                for is_computed in (True, False)
            )
            sheets = [sheet for sheet in values.worksheets if sheet.sheet_state == "visible"]
            lists = [s for s in sheets if _has_header(_rows(s, formulas[s.title], path))]
            return {
                sheet.title: filled_rows(
                    _unmerged(_rows(sheet, formulas[sheet.title], path), sheet), path
                )
                for sheet in lists or [sheets[0]]
            }
    except InvalidInputError:
        raise
    except Exception as error:  # openpyxl passes on whatever its parsers raise.
        raise InvalidInputError(
            f"{path} is not a whole .xlsx workbook ({error}). Save it as CSV or .xlsx."
        ) from None


def _has_header(rows: Iterator[Row]) -> bool:
    return not all(map(missing_columns, islice(rows, HEADER_ROWS)))


def _rows(values: Any, formulas: Any, path: PathLike) -> Iterator[Row]:
    values.reset_dimensions()  # Some programs state a wrong size, which would cut the sheet short.
    formulas.reset_dimensions()
    cells_read = 0
    for number, (cells, sources) in enumerate(zip(values.rows, formulas.rows, strict=True), 1):
        cells_read += len(cells) or 1
        check_cells(cells_read, f"{path}, sheet {values.title!r},")
        yield f"row {number}", list(map(_text, cells, sources))


def _unmerged(rows: Iterator[Row], sheet: Any) -> Iterator[Row]:
    """Gives every row the value of a cell that is merged over it. Only the top one holds it."""
    from openpyxl.utils import column_index_from_string

    starting = defaultdict(list)
    with sheet._get_source() as source:  # A sheet that is streamed does not list its merged cells.
        for letters, top, bottom in _MERGED.findall(source.read()):
            starting[int(top)].append((column_index_from_string(letters.decode()) - 1, int(bottom)))
    spanning: list[tuple[int, int, str]] = []
    for number, (place, cells) in enumerate(rows, start=1):
        spanning = [(at, bottom, text) for at, bottom, text in spanning if bottom >= number]
        for at, _, text in spanning if any(cells) else ():
            cells += [""] * (at + 1 - len(cells))
            cells[at] = text
        spanning += [
            (at, end, cells[at]) for at, end in starting.get(number, ()) if at < len(cells)
        ]
        yield place, cells


def _text(cell: Any, source: Any) -> str:
    """Returns a cell's value, or its formula if no program has computed it."""
    if cell.value is None:
        return str(source.value) if source.data_type == "f" and cell.data_type == "n" else ""
    if cell.data_type != "n":
        return str(cell.value)
    # A cell that shows 0.6% holds 0.006. Text in its format, as in 0"%" or 0"M", scales nothing.
    codes = _LITERAL.sub("", cell.number_format)
    if "%" in codes:
        return unambiguous(f"{cell.value * 100:.15g}") + "%"
    shown = "".join(map("".join, _LITERAL.findall(cell.number_format.split(";")[0]))).strip(" .")
    is_unit = shown == "%" or unit_named(shown.lower(), "rows") not in (None, 1)
    is_divided = re.search(r"[0#],+\s*(;|$)", codes)  # Then it holds the whole number.
    return unambiguous(f"{cell.value:.15g}") + (shown if is_unit and not is_divided else "")
