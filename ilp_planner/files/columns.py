"""Says which column of a table list a label means, and in what unit its numbers are."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from difflib import get_close_matches
from functools import lru_cache

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

REQUIRED = ("name", "rows", "dim")
SHARES = ("cache_load_factor", "distinct_share")
RATIOS = ("row_skew", "peak_ratio")
VIRTUAL = ("live_rows", "buckets", "max_l1_cache_size", "l2_cache_size")
NUMERIC = ("rows", "dim", "pooling", "min_partition", *SHARES, *RATIOS, *VIRTUAL)
_ALIASES = {
    "name": ("table", "table_name"),
    "rows": ("num_embeddings", "num_rows"),
    "dim": ("embedding_dim",),
    "pooling": ("pooling_factor", "pooling_factors"),
    "mode": ("pooling_mode",),
    "dtype": ("data_type",),
    "optimizer": ("optimiser",),
    "features": ("feature_names",),
    "sharding_types": ("types", "allowed_types", "allowed_sharding_types", "sharding_type"),
    "kernels": ("compute_kernels", "allowed_kernels", "compute_kernel", "kernel"),
    "distinct_share": ("unique_share",),
    "buckets": ("total_num_buckets", "num_buckets"),
    **dict.fromkeys(("live_rows", "max_l1_cache_size", "l2_cache_size"), ()),
    **dict.fromkeys(("min_partition", "cache_load_factor", *RATIOS), ()),
}
_COLUMNS = {
    alias.replace("_", ""): name for name, some in _ALIASES.items() for alias in (name, *some)
}
_POWERS = {
    -3: r"‰|permille",
    -2: r"%|percent(age)?|pct|prozent|0-100%?",
    3: r"k|thousands?|tsd|tausend|1?'?000'?s?|1e\+?0?3|10\^3",
    6: r"mm?|ml?n|mio|mill?|million(s|en)?|1?000000s?|1e\+?0?6|10\^6",
    9: r"b|bl?n|billions?|mrd|milliarden|1?000000000s?|1e\+?0?9|10\^9",
}
"""For each power of ten, the ways in which a label names it."""
_BRACKETS = re.compile(r"[(\[{](.*)[)\]}]", re.DOTALL)
_FILLERS = re.compile(
    r"\b(in|of|x|no|count|number|int|integer|float|approx|est|estimated|avg|average|mean|rows?"
    r"|ids?|embeddings?|dims?|per sample|sample|optional|required)\b|\bx(?=\d)"
    r"|[\s.,:/#*~\u00d7()\[\]]|(?<!\d)-"
)
_OTHER_UNITS = re.compile(
    r"\b([kmgt]i?b|bytes?|log\d*|per batch|hundreds?|thousands?|[mb]ill?i\w+|per ?cent\w*|pct"
    r"|ppm|bps?|basis points|millones|lakhs?|crores?)\b|10\^|[%‰‱千万萬亿億]"
)
_OTHER_UNITS_OF_ROWS = re.compile(r"\b(bits?|\d*[kmb]|x?10+)\b")


@dataclass(frozen=True)
class Label:
    """What a label means.

    Attributes:
        column: Our name for the column, or None if it is not one of ours.
        remark: What the label says besides, such as `millions` or `%`.
        unit: What the numbers are multiplied by, or None if the remark is not known.
    """

    column: str | None
    remark: str = ""
    unit: Decimal | None = Decimal(1)


@dataclass(frozen=True)
class Header:
    """The labels of a table list, and the position of each column that we know."""

    labels: tuple[str, ...]
    positions: dict[str, int]

    def label(self, column: str) -> str:
        return self.labels[self.positions[column]] if column in self.positions else column

    def unit(self, column: str) -> Decimal:
        return (read_label(self.label(column)).unit if column in NUMERIC else None) or Decimal(1)


@dataclass(frozen=True)
class Record:
    """One table as text: its place, such as `line 3`, and a cell under each label."""

    place: str
    header: Header
    cells: Sequence[str]

    def cell(self, column: str) -> str:
        position = self.header.positions.get(column, len(self.cells))
        return self.cells[position] if position < len(self.cells) else ""


def unit_named(remark: str, column: str | None) -> Decimal | None:
    """Returns the factor that a remark stands for, or None if the remark is not known."""
    if not (words := _FILLERS.sub("", remark)):
        return Decimal(1)
    if words in ("k", "m", "b") and column not in ("rows", "live_rows"):
        return None  # In `pooling (K)`, the letter is more likely a symbol than a unit.
    powers = (power for power, names in _POWERS.items() if re.fullmatch(names, words))
    return next((Decimal(10) ** power for power in powers), None)


@lru_cache(maxsize=1024)
def read_label(label: str) -> Label:
    """Reads a column's name, in any case and punctuation, and the remark that goes with it.

    A remark is whatever stands in brackets, a sign such as %, or a unit after the name.
    """
    text = re.sub(r"(?<=10)(\*\*|(?=[⁰¹²³⁴-⁹]))", "^", label[:200])
    text = unicodedata.normalize("NFKC", text).lower().replace("_", " ").replace("\u2019", "'")
    text = re.sub(r"^\s*\[([^]]*)\]\s*$", r"\1", text)
    bracketed, outside = " ".join(_BRACKETS.findall(text)), _BRACKETS.sub(" ", text)
    name_ends = [word.end() for word in re.finditer(r"\w+", outside)]
    for end in reversed(name_ends):
        name, rest = outside[:end], outside[end:]
        column = _COLUMNS.get(re.sub(r"\W", "", name))
        if column and end == name_ends[-1]:
            remark = " ".join([bracketed, *re.findall("[%‰‱]", outside)]).strip()
            return Label(column, remark, unit_named(remark, column))
        if column in NUMERIC and unit_named(rest, column) not in (None, 1):
            remark = f"{rest} {bracketed}"
            return Label(column, remark, unit_named(remark, column))
    return Label(None)


def read_header(labels: Sequence[str], where: str) -> Header:
    """Finds the columns. Beside a plain `rows`, a label such as `rows %` is another column."""
    meanings = [read_label(label) for label in labels]
    plain = {meaning.column for meaning in meanings if not meaning.remark}
    positions: dict[str, int] = {}
    for position, (label, meaning) in enumerate(zip(labels, meanings, strict=True)):
        column = meaning.column
        if column is None or (column in plain and meaning.remark and "(" not in label):
            continue
        if column in positions:
            first = labels[positions[column]]
            raise InvalidInputError(
                f"{where}: {first!r} and {label!r} are both {column}. Keep one."
            )
        if column in NUMERIC and meaning.unit is None and _names_a_unit(meaning):
            raise InvalidInputError(
                f"{where}: the unit of {label!r} is not known. Give plain numbers under "
                f"{column!r}, or numbers in (%), (thousands), (millions) or (billions)."
            )
        positions[column] = position
    return Header(tuple(labels), positions)


def _names_a_unit(label: Label) -> bool:
    is_of_rows = label.column in ("rows", "live_rows") and _OTHER_UNITS_OF_ROWS.search(label.remark)
    return bool(is_of_rows or _OTHER_UNITS.search(label.remark))


def label_warnings(records: Sequence[Record]) -> Iterator[str]:
    """Says which columns, and which remarks in their labels, are left out."""
    headers = {record.header.labels: record.header for record in records}.values()
    used = {header.label(column): column for header in headers for column in header.positions}
    labels = [label for header in headers for label in header.labels if label and label not in used]
    labels += [
        f"column {number}"
        for record in records
        for number, (label, cell) in enumerate(
            zip(record.header.labels, record.cells, strict=False), 1
        )
        if cell and not label
    ]
    for label, column in used.items():
        if column in NUMERIC and read_label(label).unit is None:
            yield f"The remark in {label!r} is not a known unit, so it is ignored."
    absent, unknown = set(_ALIASES) - set(used.values()), []
    for label in dict.fromkeys(label[:80] for label in labels):
        if close := get_close_matches(label.lower(), absent, 1, 0.8):
            yield f"The column {label!r} is ignored. Did you mean {close[0]!r}?"
        else:
            unknown.append(repr(label))
    if unknown:
        yield f"These columns are left out: {format_list(unknown, 20)}."
