"""A priced sharding problem, and a plan for it."""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

from ilp_planner.problem.conditions import Conditions
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.replicas import Replicas
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective, objective_for
from ilp_planner.problem.step import Demand, StepModel, StepPrice
from ilp_planner.problem.validation import require_number, require_whole
from ilp_planner.wording import format_list, suggest

OTHER_PATHS, BUCKETS = "other_paths", "buckets"
MAX_TABLES = 50_000
MAX_RANKS = 16_384
MAX_BYTES = 2**53
"""Up to here a float holds every whole number, so the solver's bounds stay true."""
USUAL_RANKS_PER_HOST = 8
TIERS = ("hbm", "ddr", "ssd")

Layout = Literal["any_ranks", "one_host", "whole_hosts", "every_rank"]
"""Where an option's shards may go.

any_ranks: each shard on any rank. one_host: the same, within one host.
whole_hosts: each block of `ranks_per_host` shards fills one host in rank order.
every_rank: shard i on rank i.
"""
LAYOUT_OF_TYPE: dict[str, Layout] = {
    "table_wise": "any_ranks",
    "column_wise": "any_ranks",
    "table_column_wise": "one_host",
    "table_row_wise": "whole_hosts",
    "grid_shard": "whole_hosts",
    "row_wise": "every_rank",
    "data_parallel": "every_rank",
}


@dataclass(frozen=True, slots=True)
class Run:
    """A row of `count` equal shards, and what each of them costs the rank that holds it."""

    count: int = 1
    rows: int = 0
    columns: int = 0
    hbm_bytes: int = 0
    ddr_bytes: int = 0
    ssd_bytes: int = 0
    fwd_compute_ms: float = 0.0
    bwd_compute_ms: float = 0.0
    fwd_comms_ms: float = 0.0
    bwd_comms_ms: float = 0.0
    prefetch_ms: float = 0.0
    input_dist_ms: float = 0.0
    cache_bytes: int = 0
    """How much `hbm_bytes` grows as the cache load factor goes from 0 to 1."""
    budget_loads: tuple[int, ...] = ()
    """What one shard adds to each of the problem's `budgets`."""
    step: StepPrice | None = None
    """Its price by the problem's profile, if there is one. The times above are TorchRec's."""
    buffer_bytes: int = 0
    """The part of its bytes on the device that is a step's ids, outputs and gradients."""
    miss_ms: float = 0.0
    """Our estimate of a prefetched cache's fetches, where TorchRec's `prefetch_ms` is 0."""

    @property
    def storage(self) -> tuple[int, int, int]:
        return self.hbm_bytes, self.ddr_bytes, self.ssd_bytes

    @property
    def times(self) -> tuple[float, float, float, float, float, float]:
        return (
            self.fwd_compute_ms,
            self.bwd_compute_ms,
            self.fwd_comms_ms,
            self.bwd_comms_ms,
            self.prefetch_ms,
            self.input_dist_ms,
        )


@dataclass(frozen=True, slots=True)
class Option:
    """One way to shard a table.

    Attributes:
        cache_factor: The share of the table that a caching kernel keeps in HBM.
        states_cache_factor: The plan gives that factor, instead of leaving it to the runtime.
        distinct_ranks: No two of its shards may share a rank.
        agrees: (topic, value) pairs. All chosen options that name a topic give it one value.
        needs: If set, some chosen option must have the same text as `provides`.
        cache_fetches: The rows that the table's caches fetch in a step, if its statistics say.
    """

    sharding_type: str
    kernel: str
    layout: Layout
    runs: tuple[Run, ...]
    cache_factor: float | None = None
    states_cache_factor: bool = False
    distinct_ranks: bool = False
    agrees: tuple[tuple[str, str], ...] = ()
    needs: str | None = None
    provides: str | None = None
    cache_fetches: float | None = None

    @property
    def shard_count(self) -> int:
        return sum(run.count for run in self.runs)

    def shards(self) -> Iterator[Run]:
        """Yields, for each shard in order, the run that it belongs to."""
        for run in self.runs:
            yield from [run] * run.count


@dataclass(frozen=True, slots=True)
class Placement:
    """The index of a table's option, and the rank of each of its shards."""

    option: int
    ranks: tuple[int, ...]


Plan = tuple[Placement, ...]


@dataclass(frozen=True, slots=True)
class Table:
    """An embedding table, which takes exactly one of its options.

    Attributes:
        stay: The table's placement in the previous plan, if it can have that one again.
        move_bytes: What counts as moved if the table takes any other placement. A cache of
            another size moves nothing.
        notes: Why options were left out, for error messages.
        settings: Runtime settings that go into the plan as they are.
        demand: What a batch asks of it, if that is known. Only its options' prices are compared.
    """

    name: str
    options: tuple[Option, ...]
    module: str = ""
    rows: int = 0
    dim: int = 0
    weight_bytes: int = 0
    move_bytes: int = 0
    stay: Placement | None = None
    notes: tuple[str, ...] = ()
    settings: Mapping[str, Any] = field(default_factory=dict)
    demand: Demand | None = field(default=None, compare=False)

    @property
    def full_name(self) -> str:
        return f"{self.module}.{self.name}" if self.module else self.name

    @property
    def other_paths(self) -> Sequence[str]:
        """The later paths in the model that lead to the same module."""
        return self.settings.get(OTHER_PATHS, ())

    def stays_at(self, placement: Placement) -> bool:
        """Whether the placement leaves every weight where the previous plan had it."""
        if self.stay is None or placement.ranks != self.stay.ranks:
            return False
        old, new = self.options[self.stay.option], self.options[placement.option]
        are_cached = None not in (old.cache_factor, new.cache_factor)
        return placement.option == self.stay.option or (are_cached and _form(old) == _form(new))

    def staying_options(self) -> list[int]:
        """Returns the options with which the table can stay where it is."""
        if self.stay is None:
            return []
        ranks = self.stay.ranks
        return [i for i in range(len(self.options)) if self.stays_at(Placement(i, ranks))]

    def keeping(self, wanted: Callable[["Table", Option], bool]) -> "Table":
        """Returns the table with only the options that `wanted` accepts."""
        kept = [index for index, option in enumerate(self.options) if wanted(self, option)]
        if len(kept) == len(self.options):
            return self
        stay = None
        if self.stay and (
            left := [i for i in (self.stay.option, *self.staying_options()) if i in kept]
        ):
            stay = Placement(kept.index(left[0]), self.stay.ranks)
        return replace(self, options=tuple(self.options[index] for index in kept), stay=stay)


def _form(option: Option) -> tuple[object, ...]:
    shards = [(run.rows, run.columns) for run in option.shards()]
    return option.sharding_type, option.kernel, option.layout, option.distinct_ranks, shards


@dataclass(frozen=True, slots=True)
class Capacity:
    """The bytes that a rank has for tables, and those already set aside for other things.

    Attributes:
        batch_hbm_bytes, batch_ddr_bytes: The part of its bytes for tables that holds the ids and
            the embeddings of its own batch, whichever shards it has.
    """

    hbm_bytes: int = 0
    ddr_bytes: int = 0
    ssd_bytes: int = 0
    reserved_hbm_bytes: int = 0
    reserved_ddr_bytes: int = 0
    batch_hbm_bytes: int = 0
    batch_ddr_bytes: int = 0

    def __post_init__(self) -> None:
        require_whole("A rank's batch_hbm_bytes", self.batch_hbm_bytes)
        require_whole("A rank's batch_ddr_bytes", self.batch_ddr_bytes)

    @property
    def storage(self) -> tuple[int, int, int]:
        """The room for shards in each tier."""
        hbm, ddr = self.hbm_bytes - self.batch_hbm_bytes, self.ddr_bytes - self.batch_ddr_bytes
        return max(0, hbm), max(0, ddr), self.ssd_bytes


@dataclass(frozen=True, slots=True)
class BudgetLimit:
    """The most that a user's own load may sum to, on each rank or over the whole plan."""

    name: str
    most: int
    per_rank: bool = True

    def __post_init__(self) -> None:
        require_whole(f"The most of budget {self.name!r}", self.most)
        if self.most > MAX_BYTES:
            raise InvalidInputError(
                f"The most of budget {self.name!r}, {self.most:,}, is over the limit of 2^53. "
                "Count it in a larger unit."
            )


@dataclass(frozen=True, repr=False)
class Problem:
    """Tables with priced options, ranks with capacities, rules and an objective.

    Attributes:
        ranks_per_host: 0 means that all ranks are one host.
        host_order: Lists of tables. Each table is on one host, and along a list, the numbers of
            those hosts never fall.
        devices_per_node: The devices in one machine, if a host is a pod of several machines.
        reserved_share: The share of each device's HBM that is reserved. The rest of
            `reserved_hbm_bytes` is a fixed amount.
        search_space: In words, the options that a bound on this problem covers.
        step_model: It is given if a profile has priced every run.
        replicas: It is given if `ranks` are one sharding group of a larger job. Each goal that is
            a time then counts the synchronisation of the groups.
        rising_hosts: Lists like those of `host_order`, along which the hosts' numbers rise.
        conditions: What it was priced for, if that is known. Only its prices are compared.
        is_serving: One process looks up one batch, and gathers all outputs on one device.
    """

    tables: tuple[Table, ...]
    ranks: tuple[Capacity, ...]
    ranks_per_host: int = 0
    objective: Objective = field(default_factory=Objective)
    rules: PlacementRules = field(default_factory=PlacementRules)
    host_order: tuple[tuple[str, ...], ...] = ()
    budgets: tuple[BudgetLimit, ...] = ()
    device: str = "cuda"
    devices_per_node: int = 0
    reserved_share: float = 0.0
    dense_parameters: int = 0
    dense_bytes: int = 0
    search_space: str = "the options given"
    step_model: StepModel | None = None
    replicas: Replicas | None = None
    conditions: Conditions | None = field(default=None, compare=False)
    rising_hosts: tuple[tuple[str, ...], ...] = ()
    is_serving: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "tables", tuple(self.tables))
        object.__setattr__(self, "ranks", tuple(self.ranks))
        check_size(len(self.tables), len(self.ranks))
        require_whole("ranks_per_host", self.ranks_per_host)
        require_whole("devices_per_node", self.devices_per_node)
        require_number("reserved_share", self.reserved_share, below=1.000001)
        host = min(self.ranks_per_host or len(self.ranks), len(self.ranks))
        object.__setattr__(self, "ranks_per_host", host)
        for rank, capacity in enumerate(self.ranks):
            sizes = capacity.hbm_bytes, capacity.ddr_bytes, capacity.ssd_bytes
            if not all(0 <= size <= MAX_BYTES for size in sizes):
                raise InvalidInputError(
                    f"Rank {rank} has capacities {sizes}. Give 0 to 2^53 bytes (8 PiB)."
                )
        if self.replicas:
            check_size(0, self.replicas.job_ranks)
            if self.replicas.group_size != len(self.ranks):
                raise InvalidInputError(
                    f"replicas has groups of {self.replicas.group_size} ranks, and the problem "
                    f"has {len(self.ranks)}."
                )
        object.__setattr__(self, "objective", objective_for(self.objective, self.step_model))
        repeated = [n for n, k in Counter(t.full_name for t in self.tables).items() if k > 1]
        if repeated:
            raise InvalidInputError(f"Table names repeat: {format_list(repeated)}. Rename them.")
        for table in {id(table.options): table for table in self.tables}.values():
            for option in table.options:
                self._check_option(table, option)
        for table in self.tables:
            if table.move_bytes > MAX_BYTES:
                raise InvalidInputError(
                    f"Table {table.full_name} has {table.move_bytes:,} bytes to move, which is "
                    "over the limit of 2^53 (8 PiB). Split it into several tables."
                )
            if table.stay and not (
                0 <= table.stay.option < len(table.options)
                and len(table.stay.ranks) == table.options[table.stay.option].shard_count
                and all(0 <= rank < len(self.ranks) for rank in table.stay.ranks)
            ):
                raise InvalidInputError(f"Table {table.full_name} cannot stay at {table.stay}.")

    def __repr__(self) -> str:
        return f"Problem({len(self.tables)} tables, {len(self.ranks)} ranks)"

    def _check_option(self, table: Table, option: Option) -> None:
        what = f"Table {table.full_name}, option {option.sharding_type}/{option.kernel}"
        for run in option.runs:
            sizes = (*run.storage, run.rows, run.columns, run.cache_bytes, *run.budget_loads)
            sizes += (run.buffer_bytes,)
            if min(*sizes, *run.times) < 0 or not math.isfinite(sum(run.times)):
                raise InvalidInputError(f"{what}: costs must be finite and not negative: {run}.")
            if self.step_model and not (run.step and run.step.is_valid):
                raise InvalidInputError(
                    f"{what}: each run needs a step price that is finite and not negative: {run}."
                )
            if len(run.budget_loads) != len(self.budgets):
                raise InvalidInputError(f"{what}: each run needs {len(self.budgets)} budget_loads.")
            if max(sizes) > MAX_BYTES or not 1 <= run.count <= MAX_RANKS:
                raise InvalidInputError(
                    f"{what}: a run has 1 to {MAX_RANKS:,} shards, and each size is at most "
                    f"2^53 bytes (8 PiB): {run}."
                )
        count, world, host = option.shard_count, len(self.ranks), self.ranks_per_host
        fits = {
            "any_ranks": True,
            "one_host": True,
            "whole_hosts": count % host == 0 and world % host == 0,
            "every_rank": count == world,
        }
        if not count or not fits.get(option.layout):
            raise InvalidInputError(
                f"{what}: {count} shards cannot take the layout {option.layout!r} on {world} "
                f"ranks, {host} to a host."
            )

    @cached_property
    def _indices(self) -> dict[str, list[int]]:
        found = defaultdict(list)
        for index, table in enumerate(self.tables):
            found[table.name].append(index)
            for path in table.other_paths:
                found[f"{path}.{table.name}"] = [index]
        return found | {table.full_name: [index] for index, table in enumerate(self.tables)}

    def index_of(self, name: str) -> int:
        """Returns the position of the table with this name or full name."""
        found = self._indices.get(name)
        if not found:
            known = dict.fromkeys(table.name for table in self.tables)
            if "." in str(name):
                known = dict.fromkeys(table.full_name for table in self.tables)
            raise InvalidInputError(f"There is no table {name!r}. {suggest(str(name), known)}")
        if len(found) > 1:
            names = format_list(self.tables[index].full_name for index in found)
            raise InvalidInputError(f"{name!r} names several tables. Write one of {names}.")
        return found[0]

    @classmethod
    def from_arrays(
        cls,
        cost_ms: Sequence[Sequence[float]],
        hbm_bytes: Sequence[Sequence[int]],
        capacity_bytes: Sequence[int],
        *,
        shards: Sequence[Sequence[int]] | None = None,
        names: Sequence[str] | None = None,
    ) -> "Problem":
        """Builds a problem from bare numbers.

        Option j of table i has `shards[i][j]` shards (1 by default) that may go on any rank. Each
        costs `cost_ms[i][j]` and takes `hbm_bytes[i][j]`. Rank r has `capacity_bytes[r]`.
        """
        counts = [[1] * len(row) for row in cost_ms] if shards is None else shards
        labels = [f"t{i}" for i in range(len(cost_ms))] if names is None else names
        try:
            tables = tuple(
                Table(str(name), tuple(_bare_option(*cell) for cell in zip(*rows, strict=True)))
                for name, *rows in zip(labels, cost_ms, hbm_bytes, counts, strict=True)
            )
            ranks = tuple(Capacity(int(size)) for size in capacity_bytes)
        except (TypeError, ValueError, OverflowError) as error:
            raise InvalidInputError(
                "cost_ms, hbm_bytes and shards need one row of numbers per table, all in the same "
                f"shape, and capacity_bytes one number per rank: {error}."
            ) from error
        return cls(tables, ranks)


def _bare_option(cost_ms: float, hbm_bytes: int, count: int) -> Option:
    run = Run(int(count), hbm_bytes=math.ceil(hbm_bytes), fwd_compute_ms=float(cost_ms))
    return Option("table_wise" if count == 1 else "column_wise", "fused", "any_ranks", (run,))


def check_size(tables: int, ranks: int) -> None:
    if tables > MAX_TABLES:
        raise InvalidInputError(f"{tables:,} tables is over the limit of {MAX_TABLES:,}.")
    if not 1 <= ranks <= MAX_RANKS:
        raise InvalidInputError(f"There must be 1 to {MAX_RANKS:,} ranks, not {ranks:,}.")


def choices_of(problem: Problem, plan: Plan) -> Iterator[tuple[Table, Option, tuple[int, ...]]]:
    """Yields each table, the option that the plan gives it, and the rank of each shard."""
    for table, placement in zip(problem.tables, plan, strict=True):
        yield table, table.options[placement.option], placement.ranks


def device_tier(device: str) -> str:
    """Returns the memory tier that is a device's own."""
    return "ddr" if device == "cpu" else "hbm"


def is_virtual(kernel: str) -> bool:
    """Whether the kernel keeps only a table's live rows, in a store off the device."""
    return kernel.endswith("virtual_table")


def is_key_value(kernel: str) -> bool:
    return kernel == "key_value" or is_virtual(kernel)


def is_offloaded(option: Option) -> bool:
    """Whether the weights are kept off the device, in host memory or on an SSD."""
    return "uvm" in option.kernel or is_key_value(option.kernel)


def offloads_by_choice(option: Option) -> bool:
    return is_offloaded(option) and not is_virtual(option.kernel)


def offloads(problem: Problem, plan: Plan) -> bool:
    return any(offloads_by_choice(option) for _, option, _ in choices_of(problem, plan))


def shard_ms(run: Run) -> float:
    """Returns one shard's time as TorchRec totals it, which leaves out distributing the ids."""
    return sum(run.times[:5])


def chosen_kernels(problem: Problem, plan: Plan) -> set[str]:
    return {option.kernel for _, option, _ in choices_of(problem, plan)}
