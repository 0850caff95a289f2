"""Where each table lies in a plan of ours or a TorchRec `ShardingPlan`, and how two differ."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from itertools import accumulate
from typing import Any

from ilp_planner.problem.caches import stated_cache_factors
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.layouts import COLUMN_LAYOUTS, rows_in_buckets, shard_boxes
from ilp_planner.problem.matching import full_name
from ilp_planner.problem.result import PlanResult
from ilp_planner.wording import format_ranks

Pair = tuple[int, int]


@dataclass(frozen=True)
class KernelSettings:
    """What an entry of a `ShardingPlan` sets that bears on its memory, but for the load factor."""

    enforce_hbm: bool | None = None
    algorithm: Any = None
    precision: Any = None
    prefetch_pipeline: bool | None = None
    reserved_memory: float | None = None
    key_value: dict[str, int] = field(default_factory=dict, hash=False)


@dataclass(frozen=True)
class TableSharding:
    """How a plan shards one table.

    The shards are in order of their columns, and then of their rows. TorchRec lists no sizes for a
    data-parallel table. A plan of ours has no `settings`, since it takes the model's.
    """

    sharding_type: str
    kernel: str
    ranks: tuple[int, ...]
    sizes: tuple[Pair, ...]
    offsets: tuple[Pair, ...]
    cache_factor: float | None = None
    weight_bytes: int | None = None
    settings: KernelSettings | None = None

    @property
    def shape(self) -> Pair | None:
        if not self.sizes:
            return None
        ends = [(o[0] + s[0], o[1] + s[1]) for s, o in zip(self.sizes, self.offsets, strict=True)]
        return max(row for row, _ in ends), max(column for _, column in ends)

    def stays_as(self, other: "TableSharding") -> bool:
        """Whether every weight that both hold is on the same rank, in the same kind of memory."""
        if (self.sharding_type, self.kernel) != (other.sharding_type, other.kernel):
            return False
        if self.sharding_type == "data_parallel":
            return True
        whole_rows = LAYOUT_OF_TYPE.get(self.sharding_type) in COLUMN_LAYOUTS
        mine, theirs = ([s[1] if whole_rows else s for s in x.sizes] for x in (self, other))
        return self.ranks == other.ranks and mine == theirs

    def __str__(self) -> str:
        return f"{self.sharding_type}/{self.kernel} on ranks {format_ranks(self.ranks, 4)}"


Shardings = Mapping[tuple[str, str], TableSharding]
"""A plan's tables, each under its module's path and its name."""


def replicated(ranks: int) -> TableSharding:
    return TableSharding("data_parallel", "dense", tuple(range(ranks)), (), ())


def in_buckets(shape: Pair, buckets: int | None, ranks: int, kernel: str) -> TableSharding:
    """Returns the one sharding that a virtual table can have."""
    runs = rows_in_buckets(shape[0], buckets, ranks)
    rows = [size for count, size in runs for _ in range(count)]
    offsets = tuple((top, 0) for top in accumulate(rows[:-1], initial=0))
    sizes = tuple((size, shape[1]) for size in rows)
    return TableSharding("row_wise", kernel, tuple(range(ranks)), sizes, offsets)


def types_that_cut(offsets: Sequence[Sequence[int]], ranks: int) -> list[str]:
    """Lists the types that cut a table at these offsets, as the stock planner prefers them."""
    by_rows, by_columns = (len({one[axis] for one in offsets}) > 1 for axis in (0, 1))
    if not by_rows:
        return ["table_wise"] * (not by_columns) + ["column_wise", "table_column_wise"]
    if by_columns:
        return ["grid_shard"]
    return ["row_wise"] * (len(offsets) == ranks) + ["table_row_wise"]


def shardings_of(plan: Any) -> dict[tuple[str, str], TableSharding]:
    """Reads a `PlanResult` or a `ShardingPlan`. The keys are (module path, table name)."""
    if isinstance(plan, PlanResult):
        return _shardings_of_result(plan)
    if not isinstance(getattr(plan, "plan", None), dict):
        raise InvalidInputError(
            f"Expected a PlanResult or a ShardingPlan, and got {type(plan).__name__}. "
            "Open a saved plan with load_plan."
        )
    return {
        (path, name): _sharding_of_entry(entry)
        for path, entries in plan.plan.items()
        for name, entry in entries.items()
    }


def _shardings_of_result(result: PlanResult) -> dict[tuple[str, str], TableSharding]:
    found = {}
    factors = stated_cache_factors(result.problem, result.placements)
    for (table, option, ranks), factor in zip(result.choices(), factors, strict=True):
        boxes = shard_boxes(option, result.problem.ranks_per_host)
        sizes, offsets = (tuple((box[i][0], box[i][1]) for box in boxes) for i in (0, 1))
        found[table.module, table.name] = TableSharding(
            option.sharding_type, option.kernel, ranks, sizes, offsets, factor, table.weight_bytes
        )
    return found


def _sharding_of_entry(entry: Any) -> TableSharding:
    shards = list(entry.sharding_spec.shards) if entry.sharding_spec else []
    parts = [part.name for part in fields(KernelSettings)[1:-1]]
    cache: dict[str, Any] = {part: getattr(entry.cache_params, part, None) for part in parts}
    shards.sort(key=lambda shard: shard.shard_offsets[::-1])
    names = "max_l1_cache_size", "l2_cache_size"
    sizes = {name: getattr(entry.key_value_params, name, None) for name in names}
    return TableSharding(
        entry.sharding_type,
        entry.compute_kernel,
        tuple(shard.placement.rank() for shard in shards) or tuple(entry.ranks or ()),
        tuple((shard.shard_sizes[0], shard.shard_sizes[1]) for shard in shards),
        tuple((shard.shard_offsets[0], shard.shard_offsets[1]) for shard in shards),
        entry.cache_params.load_factor if entry.cache_params else None,
        settings=KernelSettings(
            entry.enforce_hbm,
            **cache,
            key_value={name: size for name, size in sizes.items() if size is not None},
        ),
    )


@dataclass(frozen=True)
class Move:
    table: str
    before: str
    after: str
    moved_bytes: int


@dataclass(frozen=True)
class PlanDiff:
    """The differences between two plans.

    A table that changes its sharding type, its kernel or its ranks counts as moved whole.
    """

    moves: tuple[Move, ...]
    added: tuple[str, ...]
    removed: tuple[str, ...]
    unchanged: int
    moved_bytes: int

    def __str__(self) -> str:
        from ilp_planner.describe.ratings import format_diff

        return format_diff(self)


def distinct_shardings(*plans: Any) -> list[dict[tuple[str, str], TableSharding]]:
    """Reads each plan, less the paths that some `PlanResult` among them shows to be repeats."""
    repeated = {
        (path, table.name)
        for plan in plans
        if isinstance(plan, PlanResult)
        for table in plan.problem.tables
        for path in table.other_paths
    }
    return [
        {key: one for key, one in shardings_of(plan).items() if key not in repeated}
        for plan in plans
    ]


def diff_plans(old: Any, new: Any) -> PlanDiff:
    """Says what moves between two plans, each a `PlanResult` or a `ShardingPlan`.

    A `ShardingPlan` holds no data types, so where both are such plans, weights count as fp32.
    """
    before, after = distinct_shardings(old, new)
    names = {key: full_name(key) for key in (*before, *after)}
    common = [key for key in after if key in before]
    moves = tuple(
        Move(names[key], str(before[key]), str(after[key]), common_bytes(before[key], after[key]))
        for key in common
        if not before[key].stays_as(after[key])
    )
    return PlanDiff(
        moves=moves,
        added=tuple(names[key] for key in after if key not in before),
        removed=tuple(names[key] for key in before if key not in after),
        unchanged=len(common) - len(moves),
        moved_bytes=sum(move.moved_bytes for move in moves),
    )


def common_bytes(*shardings: TableSharding) -> int:
    """Returns the smaller of the table's sizes, since rows that are new or gone do not move."""
    counts = [(shape[0] * shape[1], x.weight_bytes) for x in shardings if (shape := x.shape)]
    each = next((size / count for count, size in counts if size is not None and count), 4)
    return round(min((count for count, _ in counts), default=0) * each)
