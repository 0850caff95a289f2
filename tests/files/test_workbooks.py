import datetime
import zipfile

import openpyxl
import pytest

from ilp_planner import InvalidInputError, PlanningWarning
from ilp_planner.files.tablelist import read_tables

HEADER = ["name", "rows", "dim", "pooling"]


def workbook(*rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    return book


def read(book, tmp_path):
    book.save(tmp_path / "tables.xlsx")
    return read_tables(tmp_path / "tables.xlsx")


def test_a_sheet_reads_as_its_csv_would(tmp_path):
    rows = ["café", 4e7, 128, 1.234], ["item", "1.5k", 64, "1|30"], ["Total", "=SUM(B4:B5)"]
    with pytest.warns(PlanningWarning, match="row 1 .*row 6 "):
        tables = read(workbook(["Our tables"], [], HEADER, *rows), tmp_path)
    assert [(t.name, t.rows, t.dim, t.pooling) for t in tables] == [
        ("café", 40_000_000, 128, (1.234,)),
        ("item", 1500, 64, (1, 30)),
    ]


@pytest.mark.parametrize("label", ["distinct_share", "distinct_share %"])
@pytest.mark.parametrize(("value", "shown_as"), [(0.006, "0.0%"), (0.6, '0.0"%"'), (0.6, r"0.0\%")])
def test_a_percentage_is_what_the_cell_shows(label, value, shown_as, tmp_path):
    book = workbook([*HEADER, label], ["a", 9, 8, 1, value])
    book.active["E2"].number_format = shown_as
    assert read(book, tmp_path)[0].traffic.distinct_share == 0.006


def test_a_merged_cell_counts_for_every_row_that_it_spans(tmp_path):
    book = workbook([*HEADER, "dtype"], ["a", 9, 8, 1, "fp16"], ["b", 9, 8, 1], ["c", 9, 8, 1])
    book.active.merge_cells("E2:E3")
    assert [table.dtype for table in read(book, tmp_path)] == ["fp16", "fp16", "fp32"]


def test_the_first_visible_sheet_with_a_header_is_read_and_others_are_named(tmp_path):
    book = workbook(["About these tables"])
    for name in ("hidden", "now", "before"):
        sheet = book.create_sheet(name)
        sheet.append(HEADER)
        sheet.append([name, 9, 8, 1])
    book["hidden"].sheet_state = "hidden"
    with pytest.warns(PlanningWarning, match="Only the sheet 'now' is read, and not 'before'"):
        assert [table.name for table in read(book, tmp_path)] == ["now"]


@pytest.mark.parametrize(
    ("pooling", "words"),
    [
        (datetime.date(2024, 5, 1), "'2024-05-01 00:00:00' is not a number"),
        ("#REF!", "'#REF!' is not a number"),
        ("=B2/3", "'=B2/3' is a formula with no saved result"),
    ],
)
def test_a_cell_without_a_number_is_refused_with_its_row(pooling, words, tmp_path):
    with pytest.raises(InvalidInputError, match=f"row 2, column 'pooling': {words}"):
        read(workbook(HEADER, ["a", 9, 8, pooling]), tmp_path)


def test_a_workbook_that_unpacks_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "large.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sharedStrings.xml", b" " * (2**26 + 1))
    with pytest.raises(InvalidInputError, match=r"unpacks to .* over the limit of 64 MiB"):
        read_tables(tmp_path / "large.xlsx")


def test_a_sheet_of_too_many_cells_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("ilp_planner.files.grid.MAX_CELLS", 7)
    with pytest.raises(InvalidInputError, match="over the limit of 7 cells"):
        read(workbook(HEADER, ["a", 9, 8, 1]), tmp_path)


def test_a_typed_number_does_not_say_which_decimal_mark_the_text_has(tmp_path):
    with pytest.raises(InvalidInputError, match="could be 40 or 40000"):
        read(workbook(HEADER, ["a", 5000, 64, 2.5], ["b", "40.000", 64, 1]), tmp_path)


@pytest.mark.parametrize(
    ("value", "shown_as", "rows"),
    [(40, '0"M"', 4e7), (500, '#,##0"k"', 5e5), (4e7, '0,,"M"', 4e7), (40, '0" rows"_%', 40)],
)
def test_a_unit_in_a_cells_format_counts(value, shown_as, rows, tmp_path):
    book = workbook(HEADER, ["a", value, 8, 1])
    book.active["B2"].number_format = shown_as
    assert read(book, tmp_path)[0].rows == rows
