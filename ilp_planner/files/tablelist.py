"""Turns the records of a table list into checked tables."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any, NoReturn

from ilp_planner.files.columns import NUMERIC, RATIOS, SHARES, VIRTUAL, Record, label_warnings
from ilp_planner.files.numbers import decimal_marks, parse_number
from ilp_planner.files.records import Listing, read_listing
from ilp_planner.files.text import PathLike
from ilp_planner.files.totals import Size, find_totals, is_named_as_total
from ilp_planner.problem.data import LAYOUT_OF_TYPE, is_virtual
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.traffic import TableTraffic
from ilp_planner.wording import format_list

MAX_ROWS, MAX_DIM, MAX_POOLING, MAX_FEATURES = 10**12, 2**16, 10**6, 1000
MAX_RATIO, MAX_ID_SPACE, MAX_VIRTUAL_ELEMENTS = 10**6, 2**52, 2**59


def _spellings(names: Iterable[str], **others: str) -> dict[str, str]:
    return {**{name.replace("_", ""): name for name in names}, **others}


OPTIMIZERS = _spellings(
    (
        "sgd",
        "adagrad",
        "rowwise_adagrad",
        "adam",
        "partial_rowwise_adam",
        "lamb",
        "partial_rowwise_lamb",
        "lars_sgd",
        "frozen",
    ),
    exactsgd="sgd",
    exactadagrad="adagrad",
    exactrowwiseadagrad="rowwise_adagrad",
)
_MODES = _spellings(
    ("sum", "mean", "sequence"),
    avg="mean",
    average="mean",
    seq="sequence",
    unpooled="sequence",
    none="sequence",
)
DTYPES = _spellings(
    ("fp32", "fp16", "bf16"),
    float32="fp32",
    float="fp32",
    float16="fp16",
    half="fp16",
    bfloat16="bf16",
)
WEIGHT_DTYPES = DTYPES | _spellings(("int8", "int4"), qint8="int8", quint4x2="int4")
SHARDING_TYPES = _spellings(
    LAYOUT_OF_TYPE,
    tw="table_wise",
    cw="column_wise",
    rw="row_wise",
    dp="data_parallel",
    twrw="table_row_wise",
    twcw="table_column_wise",
    grid="grid_shard",
)
KERNELS = _spellings(
    (
        *("dense", "fused", "fused_uvm", "fused_uvm_caching", "key_value"),
        *("dram_virtual_table", "ssd_virtual_table", "quant", "quant_uvm", "quant_uvm_caching"),
    )
)
_BLANKS = ("", "-", "n/a", "na", "null")


@dataclass(frozen=True)
class VirtualSpec:
    """A virtual table's settings. Its L1 cache is in MiB, and its L2 cache in GiB."""

    buckets: int | None = None
    max_l1_cache_size: int | None = None
    l2_cache_size: int | None = None


@dataclass(frozen=True)
class TableSpec:
    """One row of a table list.

    Attributes:
        pooling: For each feature, the mean number of ids in a sample.
        place: Where the row stands in its file, for error messages.
        module: The path of its collection, where that is known.
        bags: The pooled vectors that a sample gets for each feature.
        batch_size: Its features' own, with variable batch sizes.
    """

    name: str
    rows: int
    dim: int
    pooling: tuple[float, ...] = (1.0,)
    features: tuple[str, ...] = ()
    mode: str = "sum"
    dtype: str = "fp32"
    optimizer: str | None = None
    sharding_types: tuple[str, ...] = ()
    kernels: tuple[str, ...] = ()
    min_partition: int | None = None
    cache_load_factor: float | None = None
    place: str = "the table list"
    traffic: TableTraffic | None = None
    module: str = ""
    is_weighted: bool = False
    bags: float = 1.0
    batch_size: int | None = None
    virtual: VirtualSpec | None = None


def canonical(word: str, spellings: Mapping[str, str]) -> str:
    """Returns our name for a word, however it is spelt. A ValueError lists the choices."""
    found = spellings.get(re.sub(r"[\W_]", "", word.lower().removeprefix("torch.")))
    if found is None:
        raise ValueError(f"is not one of {format_list(dict.fromkeys(spellings.values()), 20)}")
    return found


def read_tables(path: PathLike) -> list[TableSpec]:
    """Reads a CSV, JSON or .xlsx table list. An error gives the place, column and value."""
    listing = read_listing(path)
    cells = (record.cell(column) for record in listing.records for column in NUMERIC)
    marks = frozenset(decimal_marks(part for cell in set(cells) for part in _numbers(_bare(cell))))
    if listing.delimiter is None:  # A typed number has a point, whatever its author's text has.
        marks -= {"."}
    rows = [_Cells(path, record, marks, listing.delimiter) for record in listing.records]
    totals = find_totals([row.record.cell("name") for row in rows], [row.size() for row in rows])
    kept = [row for position, row in enumerate(rows) if position not in totals]
    tables: dict[str, TableSpec] = {}
    for row in kept:
        table = row.table()
        if table.name in tables:
            row.refuse("name", f"is also on {tables[table.name].place}. Rename one of them")
        tables[table.name] = table
    if not tables:
        raise InvalidInputError(f"{path} lists no tables.")
    for message in _warnings(listing, kept):
        warn(f"{path}: {message}")
    return list(tables.values())


def _warnings(listing: Listing, kept: Sequence["_Cells"]) -> Iterator[str]:
    """Says what was left out, and what was assumed."""
    yield from listing.warnings
    yield from label_warnings(listing.records)
    places = {row.record.place for row in kept}
    left = [(place, next(filter(None, cells))) for place, cells in listing.comments]
    left += [(r.place, r.cell("name")) for r in listing.records if r.place not in places]
    if names := [f"{place} ({name[:30]!r})" for place, name in left]:
        yield f"These rows are left out, as totals or comments: {format_list(names, 20)}."
    for record in (row.record for row in kept):
        if is_named_as_total(name := record.cell("name")):
            yield f"{name!r} on {record.place} is read as a table, since it is not the others' sum."
    commas = [row.record.place for row in kept if row.delimiter == "," and row.has_decimal_comma()]
    if commas:
        yield f"The pooling on {format_list(commas)} is one decimal number. For two, write 1|5."
    unpooled = [row.record.cell("name") for row in kept if not row.text("pooling")]
    if 0 < len(unpooled) < len(kept):
        yield f"There is no pooling for {format_list(unpooled)}, so 1 is assumed."


def _bare(text: str) -> str:
    """Returns a share or a ratio without the sign after it, as in 2.4% and 2.8x."""
    return re.sub(r"(?<=\d)\s*[%x\u00d7]$", "", text)


def _parts(text: str, separators: str = "|;") -> list[str]:
    return [
        part.strip(" '\"")
        for part in re.split(f"[{separators}]", text.strip("[](){}"))
        if part.strip()
    ]


def _numbers(text: str) -> list[str]:
    """Splits a list of numbers. Commas separate only within brackets or before a space."""
    is_list = text.startswith(("[", "(", "{")) or ", " in text
    return _parts(text, "," if is_list and not re.search("[|;]", text) else "|;")


@dataclass(frozen=True)
class _Cells:
    """Reads the cells of one record. `marks` are the decimal marks that the file shows."""

    path: PathLike
    record: Record
    marks: frozenset[str]
    delimiter: str | None

    @property
    def mark(self) -> str | None:
        return min(self.marks) if len(self.marks) == 1 else None

    def refuse(self, column: str, reason: str) -> NoReturn:
        label, value = self.record.header.label(column), self.record.cell(column)
        raise InvalidInputError(
            f"{self.path}, {self.record.place}, column {label!r}: {value[:80]!r} {reason}."
        )

    def text(self, column: str) -> str:
        text = self.record.cell(column)
        return "" if text.lower() in _BLANKS else text

    def parse(self, column: str, text: str, whole: bool) -> Decimal:
        """Reads a number in its column's unit. A share may have its own %, and a ratio an x."""
        unit = self.record.header.unit(column)
        if column in SHARES and text.endswith("%"):
            text, unit = text.removesuffix("%"), Decimal("0.01")
        elif column in RATIOS:
            text = _bare(text)
        likely = "," if self.delimiter == ";" else "."
        # Between commas, a cell such as "1,2" may be a list, so it does not make "100,000" 100.
        is_grouped = whole and "," in text and self.delimiter == self.mark == ","
        mark = None if is_grouped else self.mark
        return parse_number(text, whole, mark, likely, unit)

    def size(self) -> Size:
        def read(column: str) -> float | None:
            text = self.text(column).lstrip("~\u2248")
            try:
                return float(self.parse(column, text, whole=True)) if text else None
            except ValueError:
                return None

        return read("rows"), read("dim")

    def number(
        self, column: str, most: float, whole: bool = False, text: str | None = None
    ) -> float:
        if not self.text(column):
            self.refuse(column, "is empty, and every table needs it")
        try:
            value = self.parse(column, text or self.text(column), whole)
        except ValueError as error:
            self.refuse(column, str(error))
        if value > most or (whole and value < 1):
            self.refuse(column, f"must be from {int(whole)} to {most:,}")
        return int(value) if whole else float(value)

    def words(self, column: str, spellings: Mapping[str, str], most: int = 99) -> tuple[str, ...]:
        found: list[str] = []
        for part in _parts(self.text(column), "|;,/+"):
            whole = re.sub(r"[\W_]", "", part.lower()) in spellings
            try:
                found += [
                    canonical(word, spellings) for word in ([part] if whole else part.split())
                ]
            except ValueError as error:
                self.refuse(column, str(error))
        if len(found) > most:
            self.refuse(column, "must be just one")
        return tuple(dict.fromkeys(found))

    def table(self) -> TableSpec:
        name = self.record.cell("name")
        if not name:
            self.refuse("name", "is empty, and every table needs it")
        if "." in name or len(name) > 500 or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", name):
            self.refuse("name", "must be 1 to 500 printable characters, and TorchRec allows no '.'")
        for column in self.record.header.positions:
            if self.text(column).startswith("="):
                self.refuse(column, "is a formula with no saved result. Save it in a spreadsheet")
        virtual, dim = self.virtual(), self.number("dim", MAX_DIM, True)
        most = min(MAX_ID_SPACE, MAX_VIRTUAL_ELEMENTS // dim) if virtual else MAX_ROWS
        rows = self.number("rows", MAX_ID_SPACE, True)
        if rows > most:
            hint = "" if virtual else ", or the table virtual, by its kernels or its live_rows"
            self.refuse("rows", f"must be from 1 to {most:,}{hint}")
        features, pooling = self.features(name)
        factor = self.number("cache_load_factor", 1) if self.text("cache_load_factor") else None
        if factor in (0, 1):
            self.refuse("cache_load_factor", "must be above 0 and below 1")
        return TableSpec(
            name=name,
            rows=int(rows),
            dim=int(dim),
            pooling=pooling,
            features=features,
            mode=(*self.words("mode", _MODES, 1), "sum")[0],
            dtype=(*self.words("dtype", WEIGHT_DTYPES, 1), "fp32")[0],
            optimizer=(*self.words("optimizer", OPTIMIZERS, 1), None)[0],
            sharding_types=self.words("sharding_types", SHARDING_TYPES),
            kernels=self.words("kernels", KERNELS),
            min_partition=int(self.number("min_partition", MAX_DIM, True))
            if self.text("min_partition")
            else None,
            cache_load_factor=factor,
            place=self.record.place,
            traffic=self.traffic(),
            virtual=virtual,
        )

    def virtual(self) -> VirtualSpec | None:
        """A table is virtual if it names such a kernel, or fills in a column for those."""
        for name, unit in zip(VIRTUAL[2:], ("MiB", "GiB"), strict=True):
            if re.search("[a-zA-Z]$", self.text(name)):
                self.refuse(name, f"must be a plain number of {unit}")
        given = {
            name: int(self.number(name, MAX_ID_SPACE, True)) for name in VIRTUAL if self.text(name)
        }
        if not (given or any(map(is_virtual, self.words("kernels", KERNELS)))):
            return None
        return VirtualSpec(*map(given.get, VIRTUAL[1:]))

    def traffic(self) -> TableTraffic | None:
        given: dict[str, Any] = {}
        if self.text("distinct_share"):
            given["distinct_share"] = self.number("distinct_share", math.inf)
            if not 1e-12 <= given["distinct_share"] <= 1:
                self.refuse("distinct_share", "must be above 0 and at most 1: write 0.024 or 2.4%")
        if self.text("live_rows"):
            given["live_rows"] = self.number("live_rows", MAX_ROWS, True)
        for column in RATIOS:
            if text := self.text(column):
                given[column] = self.number(column, MAX_RATIO)
                if given[column] < 1 or text.endswith("%"):
                    self.refuse(
                        column, "must be the largest over the mean: a plain number from 1 up"
                    )
        return TableTraffic(**given) if given else None

    def has_decimal_comma(self) -> bool:
        """Whether the pooling can be one number only with a decimal comma, and could be two."""
        text = self.text("pooling")
        return bool(re.fullmatch(r"[1-9]\d*,[1-9]\d*", text)) and decimal_marks([text]) == {","}

    def pooling(self) -> list[float]:
        listed = self.text("pooling")
        if listed.lower() in _MODES:
            self.refuse(
                "pooling", "is a mode. Put it under `mode`, and the mean ids per sample here"
            )
        parts = _numbers(listed)
        if listed.startswith(("[", "(", "{")) != listed.endswith(("]", ")", "}")):
            self.refuse("pooling", "is part of a list. Put quotation marks around all of it")
        is_mixed = len(self.marks) > 1 and self.has_decimal_comma()
        is_unclear = any(re.fullmatch(r"\d+(,\d+){2,}|\d+( \d+)+", part) for part in parts)
        if is_mixed or is_unclear or any(re.match(r"0\d", part) for part in parts[1:]):
            self.refuse("pooling", "could be one number or several: separate several with |")
        # Few people write 100 as 100,000, so only a file of decimal commas is taken at its word.
        has_decimal_commas = self.mark == "," and self.delimiter != ","
        for part in () if has_decimal_commas or self.mark == "." else parts:
            found = re.fullmatch(r"([1-9]\d{0,2}),000", part)
            if found and (len(found[1]) > 1 or self.delimiter == ","):
                self.refuse(
                    "pooling", f"could be {found[1]} or {found[1]}000: write it as one of those"
                )
        return [self.number("pooling", MAX_POOLING, text=part) for part in parts] or [1.0]

    def features(self, table: str) -> tuple[tuple[str, ...], tuple[float, ...]]:
        """Returns the names of the table's features, and the pooling factor of each.

        The column `features` holds a count or a list of names. A single factor applies to all.
        """
        pooling = self.pooling()
        names, count = _parts(self.text("features"), r"|;,\s"), len(pooling)
        if re.fullmatch(r"[-+\d.,]+", self.text("features")):
            names, count = [], int(self.number("features", MAX_FEATURES, True))
        names = names or [table if count == 1 else f"{table}_{n}" for n in range(count)]
        if len(set(names)) < len(names):
            self.refuse("features", "names a feature twice")
        if (
            len(names) == 2
            and self.delimiter == ","
            and re.fullmatch(r"\d+,\d+", self.text("pooling"))
        ):
            self.refuse("pooling", "could be one factor or two: write it as 1.5, or as 1|5")
        if len(pooling) not in (1, len(names)):
            self.refuse("pooling", f"has {len(pooling)} values for {len(names)} features")
        return tuple(names), tuple(pooling * (len(names) // len(pooling)))
