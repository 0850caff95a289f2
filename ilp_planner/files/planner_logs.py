"""Finds the last "Planner Statistics" in a job's log, and reads them as TorchRec wrote them.

Each of their lines stands between two `#`, after whatever the job's logger puts first.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import takewhile
from typing import NoReturn

from ilp_planner.files.text import PathLike, text_lines
from ilp_planner.problem.data import LAYOUT_OF_TYPE, MAX_RANKS, MAX_TABLES
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import GIB, plural

MAX_LOG_BYTES = 2**30
HOW_TO_LOG = (
    "A job logs them on rank 0 after logging.basicConfig() and "
    "logging.getLogger('torchrec.distributed.planner.stats').setLevel(logging.INFO)."
)
_LONGEST_LINE = 2**20
_MOST_LINES = MAX_TABLES + MAX_RANKS + 100
_TITLE, _RULE = "--- Planner Statistics ---", "#" * 80
_TYPES = {
    "DP": "data_parallel",
    "TW": "table_wise",
    "CW": "column_wise",
    "RW": "row_wise",
    "TWRW": "table_row_wise",
    "TWCW": "table_column_wise",
    "GS": "grid_shard",
}
_NUMBER = r"\d{1,18}(?:\.\d+)?(?:e[+-]?\d\d?)?"
_TABLE = re.compile(
    rf"(?P<name>.+?) (?P<type>{'|'.join(_TYPES)}) (?P<kernel>\w+) \S+ \([^ ]*\) "
    rf"\((?P<hbm>{_NUMBER}) GB, (?P<ddr>{_NUMBER}) GB(?:, \S+ GB)?\) (?P<cache>None|{_NUMBER}) "
    rf"{_NUMBER} (?P<bags>{_NUMBER}) (?P<ids>{_NUMBER}) (?P<output>pooled|sequence) "
    r"(?P<weighted>\w+) (?P<sharder>\w+) (?P<features>[1-9]\d{0,5}) (?P<dim>[1-9]\d{0,8})"
    r"(?: \((?P<width>[1-9]\d{0,8})\))? (?P<rows>[1-9]\d{0,17}) "
    r"(?P<ranks>None|[\d,]+|\d{1,5}-\d{1,5})"
    r"(?: (?P<batches>n/a|\d[\d *,]*))?"
)
_RANK = re.compile(rf"(\d+) ({_NUMBER}) \(\S+%\) {_NUMBER} \(\S+%\) \S+ \(\S*\) \S+ \S+(.*)")
_MEMORY = re.compile(rf"HBM: ({_NUMBER}) GB(?:, DDR: ({_NUMBER}) GB)?")
_SIZE = re.compile(r"(Batch|World) Size: ([1-9]\d{0,8})")
_KERNEL_COUNT = re.compile(r"[a-z_]+: (\d+)")
_KERNEL_BYTES = re.compile(rf"([a-z_]+): ({_NUMBER}) GB")
_LABEL = re.compile(r"(Parameter Info|Compute Kernels .*|\w+ Memory|\w+ Storage \(per rank\)):")
_KEPT = _RANK, _MEMORY, _SIZE, _KERNEL_COUNT, _KERNEL_BYTES, _LABEL, _TABLE


@dataclass(frozen=True)
class LoggedTable:
    """A row of "Parameter Info".

    Attributes:
        hbm_bytes, ddr_bytes: Of all its shards, by TorchRec's count, to the nearest 0.001 GiB.
        ids, bags: Those of one sample, over all of its features.
        width: The columns of a shard.
        ranks: In rising order, with one for each shard. A planner that failed has none.
        batch_size: The mean of its features' own, if it has any.
    """

    full_name: str
    sharding_type: str
    kernel: str
    hbm_bytes: float
    ddr_bytes: float
    cache_factor: float | None
    ids: float
    bags: float
    is_pooled: bool
    is_weighted: bool
    sharder: str
    features: int
    rows: int
    dim: int
    width: int
    ranks: tuple[int, ...]
    batch_size: float | None


@dataclass(frozen=True)
class PlannerLog:
    """The sizes are those of rank 0.

    Attributes:
        reserved_bytes: The share of the HBM that the storage reservation set aside.
        dense_bytes, id_bytes: What it set aside beyond that, for the dense model and the batches.
        weight_bytes: Of all tables, where the release logs that.
    """

    tables: tuple[LoggedTable, ...]
    ranks: int
    batch_size: int
    hbm_bytes: int
    ddr_bytes: int
    reserved_bytes: int
    dense_bytes: int
    id_bytes: int
    weight_bytes: float | None

    @property
    def has_plan(self) -> bool:
        return all(table.ranks for table in self.tables)

    @cached_property
    def ranks_per_host(self) -> int | None:
        """Only a table that spans whole hosts shows it."""
        spanning = (t for t in self.tables if LAYOUT_OF_TYPE[t.sharding_type] == "whole_hosts")
        return next((len(t.ranks) * t.width // t.dim for t in spanning), None) or None


def read_log(path: PathLike) -> PlannerLog | None:
    """Returns None if the file has no line of such statistics."""
    lines: dict[str, None] = {}
    has_title = False
    for line in text_lines(path, MAX_LOG_BYTES, _LONGEST_LINE):
        if "#" not in line:
            continue
        if _TITLE in line:
            lines, has_title = {}, True
        elif text := _statistics_in(line):
            # Several ranks may log the same plan at once. The last copies are in the right order.
            lines.pop(text, None)
            lines[text] = None
            if len(lines) > _MOST_LINES:
                _refuse(path, f"list more than {MAX_TABLES:,} tables or {MAX_RANKS:,} ranks")
    if has_title:
        return _Statistics(path, list(lines)).log()
    if any(map(_TABLE.fullmatch, lines)):
        _refuse(path, "are cut short: their beginning is missing")
    return None


def _statistics_in(line: str) -> str | None:
    if _RULE in line:
        return _RULE
    end = line.rfind(" #")
    start = line.rfind("# ", 0, max(end, 0))
    text = " ".join(line[start + 1 : end].split()) if start >= 0 else ""
    return text if any(pattern.fullmatch(text) for pattern in _KEPT) else None


def _refuse(path: PathLike, fault: str) -> NoReturn:
    raise InvalidInputError(
        f"The last Planner Statistics in {path} {fault}. Give the whole log, with long lines "
        "neither cut nor wrapped."
    )


@dataclass(frozen=True)
class _Statistics:
    """The lines after the last title, with single spaces and without their frame."""

    path: PathLike
    lines: Sequence[str]

    def _matches(self, pattern: re.Pattern[str]) -> list[re.Match[str]]:
        return list(filter(None, map(pattern.fullmatch, self.lines)))

    def _after(self, label: str) -> Sequence[str]:
        return self.lines[self.lines.index(label) + 1 :] if label in self.lines else ()

    def _memory(self, label: str) -> tuple[int, int]:
        """Returns the HBM and the DDR under a label, which some reservations do not log."""
        found = next(filter(None, map(_MEMORY.fullmatch, self._after(label))), None)
        hbm, ddr = (round(float(size) * GIB) for size in found.groups("0")) if found else (0, 0)
        return hbm, ddr

    def log(self) -> PlannerLog:
        tables = tuple(map(_table_of, self._matches(_TABLE)))
        sizes = {found[1]: int(found[2]) for found in self._matches(_SIZE)}
        rank_rows = self._matches(_RANK)
        self._check_tables(tables, sizes)
        ranks = sizes.get("World") or self._checked_ranks(tables, rank_rows)
        (reserved, _), (free, ddr) = map(self._memory, ("Reserved Memory:", "Planning Memory:"))
        dense, ids = (max(self._memory(f"{what} Storage (per rank):")) for what in ("Dense", "KJT"))
        if not dense and any(float(row[2]) * GIB > free > 0 for row in rank_rows):
            ids = 0  # A fixed reservation logs this figure, and does not set it aside.
        # A kernel's weights come before its state. Where both are as large, one line is left.
        under_weights = map(
            _KERNEL_BYTES.fullmatch, self._after("Compute Kernels Embedding Weights:")
        )
        weights = {
            found[1]: float(found[2]) for found in reversed(list(filter(None, under_weights)))
        }
        total = sum(weights.values()) * GIB or None
        return PlannerLog(
            tables, ranks, sizes["Batch"], reserved + free, ddr, reserved, dense, ids, total
        )

    def _check_tables(self, tables: Sequence[LoggedTable], sizes: dict[str, int]) -> None:
        if "Batch" in sizes and "Parameter Info:" not in self.lines and not tables:
            raise InvalidInputError(
                f"The Planner Statistics in {self.path} list no tables. Run the planner with "
                "debug=True, which is its default."
            )
        if "Batch" not in sizes or _RULE not in self._after("Planning Memory:"):
            _refuse(
                self.path, f"are cut short: they break off after {plural(len(tables), 'table')}"
            )
        under_counts = self._after("Compute Kernels Count:")
        counts = takewhile(bool, map(_KERNEL_COUNT.fullmatch, under_counts))
        stated = sum(int(found[1]) for found in counts if found)
        if not tables or stated != len(tables):
            _refuse(self.path, f"count {plural(stated, 'table')}, and {len(tables):,} can be read")

    def _checked_ranks(self, tables: Sequence[LoggedTable], rows: Sequence[re.Match[str]]) -> int:
        """A missing row of a rank shows in the numbering, or else in the tables' ranks."""
        used = max((rank for table in tables for rank in table.ranks), default=0)
        if sorted(int(row[1]) for row in rows) != list(range(max(len(rows), used + 1))):
            _refuse(self.path, f"lack the rows of some ranks: {len(rows):,} can be read")
        return len(rows)


def _table_of(row: re.Match[str]) -> LoggedTable:
    return LoggedTable(
        full_name=row["name"],
        sharding_type=_TYPES[row["type"]],
        kernel=row["kernel"],
        hbm_bytes=float(row["hbm"]) * GIB,
        ddr_bytes=float(row["ddr"]) * GIB,
        cache_factor=None if row["cache"] == "None" else float(row["cache"]),
        ids=float(row["ids"]),
        bags=float(row["bags"]),
        is_pooled=row["output"] == "pooled",
        is_weighted=row["weighted"] == "weighted",
        sharder=row["sharder"],
        features=int(row["features"]),
        rows=int(row["rows"]),
        dim=int(row["dim"]),
        width=int(row["width"] or row["dim"]),
        ranks=_ranks_of(row["ranks"]),
        batch_size=_mean_batch_size(row["batches"] or ""),
    )


def _ranks_of(text: str) -> tuple[int, ...]:
    ranks = tuple(map(int, re.findall(r"\d+", text)))
    return tuple(range(ranks[0], ranks[1] + 1)) if "-" in text else ranks


def _mean_batch_size(text: str) -> float | None:
    """Reads a list such as `512 * 3, 64`."""
    runs = [
        (int(size), int(count or 1)) for size, count in re.findall(r"(\d+)(?: ?\* ?(\d+))?", text)
    ]
    return sum(size * count for size, count in runs) / max(1, sum(n for _, n in runs)) or None
