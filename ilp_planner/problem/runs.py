"""The prices of many options at once, as arrays, from which goals build their terms."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from functools import cached_property
from operator import attrgetter

import numpy as np

from ilp_planner.problem.arrays import Floats, Ints, Mask
from ilp_planner.problem.data import TIERS, Option, Problem, Table, is_offloaded


def lane_of(sharding_type: str) -> str:
    """Returns the type's lane. All-to-alls in different lanes overlap, and those in one add up.

    Whole tables have three types and two lanes, since a third gains nothing in steps on gloo.
    """
    return "column_wise" if sharding_type == "table_column_wise" else sharding_type


class RunColumns:
    """The runs of some options, laid end to end. Each array has one entry for each run.

    A run is a row of equal shards, and a price is that of one shard.

    Attributes:
        lengths: The number of runs in each option.
        firsts: The position of each option's first run.
        counts: The number of shards in each run.
    """

    def __init__(
        self, problem: Problem, options: Sequence[tuple[Table, Option]], optional_costs: bool = True
    ) -> None:
        """Without `optional_costs`, the costs that an `Objective` or replicas add are left out."""
        self.problem, self._options = problem, options
        self._runs = [run for _, option in options for run in option.runs]
        self._columns: dict[str, Floats] = {}
        self.overhead_ms = problem.objective.shard_overhead_ms if optional_costs else 0.0
        self._counts_input_dist = problem.objective.input_dist and optional_costs
        self._counts_prefetch = problem.objective.prefetch and optional_costs
        self.counts_sync = optional_costs and bool(problem.replicas and problem.replicas.count > 1)
        self.lengths = np.array([len(option.runs) for _, option in options], dtype=int)
        self.firsts = np.cumsum(self.lengths) - self.lengths
        self.counts = self["count"].astype(int)

    @property
    def adds_costs(self) -> bool:
        """Whether any optional cost counts."""
        added = self.overhead_ms, self._counts_input_dist, self._counts_prefetch, self.counts_sync
        return any(added)

    def __getitem__(self, field: str) -> Floats:
        """Returns one field of `Run`, such as `hbm_bytes` or `step.output_ms`."""
        if field not in self._columns:
            self._columns[field] = np.fromiter(map(attrgetter(field), self._runs), float)
        return self._columns[field]

    def per_run(self, per_option: Iterable[float]) -> np.ndarray:
        """Repeats each option's value for each of its runs."""
        return np.array(list(per_option)).repeat(self.lengths)

    @property
    def storage(self) -> list[Floats]:
        """The bytes in each memory tier."""
        return [self[f"{tier}_bytes"] for tier in TIERS]

    @property
    def budget_loads(self) -> list[Floats]:
        """The load on each of the problem's budgets."""
        loads = np.array([run.budget_loads for run in self._runs], dtype=float)
        return list(loads.T) if self._runs else [loads for _ in self.problem.budgets]

    @property
    def forward_ms(self) -> Floats:
        """The forward lookup, with the objective's fixed time for each shard."""
        return self["fwd_compute_ms"] + self.overhead_ms

    @property
    def fetching_ms(self) -> Floats:
        """The time to fetch a prefetched cache's misses, or zero if the objective leaves it out."""
        return (self["prefetch_ms"] + self["miss_ms"]) * self._counts_prefetch

    @property
    def input_dist_ms(self) -> Floats:
        """The time to send a shard its ids, or zero if the objective leaves that out.

        TorchRec prices a row shard for all of the table's ids, but it receives only its part.
        """
        if not self._counts_input_dist:
            return np.zeros(len(self.counts))
        problem = self.problem
        parts = {"every_rank": len(problem.ranks), "whole_hosts": problem.ranks_per_host}
        divisors = self.per_run(parts.get(option.layout, 1) for _, option in self._options)
        return self["input_dist_ms"] / divisors

    @cached_property
    def sync_ms(self) -> Floats:
        """A step's share of the time to average a shard and its optimizer state over the groups.

        A replicated table is averaged in every step instead, of which each rank has one part.
        """
        replicas = self.problem.replicas
        assert replicas

        def rates(table: Table, option: Option) -> tuple[float, float]:
            """Returns the milliseconds for each element and for each row."""
            each, demand = table.weight_bytes / max(1, table.rows * table.dim), table.demand
            if option.sharding_type == "data_parallel":
                return each * replicas.ms_per_byte / replicas.group_size, 0.0
            least = replicas.offloaded_ms_per_byte * is_offloaded(option)
            ms = max(replicas.ms_per_byte, least) / replicas.sync_every
            state, row_state = (demand.state_bytes, demand.row_state_bytes) if demand else (0, 0)
            return (each + state) * ms, row_state * ms

        by_option = np.array([rates(*pair) for pair in self._options]).reshape(-1, 2)
        element_ms, row_ms = np.repeat(by_option, self.lengths, axis=0).T
        return self["rows"] * (self["columns"] * element_ms + row_ms)

    @property
    def total_ms(self) -> Floats:
        """All of a shard's time in one step."""
        lookups_ms = self.forward_ms + self["bwd_compute_ms"]
        comms_too_ms = lookups_ms + self["fwd_comms_ms"] + self["bwd_comms_ms"]
        misses_ms = self["miss_ms"] * self._counts_prefetch
        return comms_too_ms + self["prefetch_ms"] + misses_ms + self.input_dist_ms

    @cached_property
    def collectives(self) -> Ints:
        """A number for each collective. Each module has one for each sharding type."""
        return self.numbered(lambda table, option: (table.module, option.sharding_type))

    @cached_property
    def lanes(self) -> Ints:
        """A number for each set of collectives that can hide behind another."""
        return self.numbered(lambda table, option: (table.module, lane_of(option.sharding_type)))

    @cached_property
    def in_all_to_all(self) -> Mask:
        """Marks the runs whose outputs cross the slowest link in an all-to-all, not in a ring."""
        rings = {"every_rank"}
        if self.problem.ranks_per_host == len(self.problem.ranks):
            rings.add("whole_hosts")
        return self.per_run(
            option.sharding_type != "data_parallel"
            and (option.layout not in rings or bool(table.demand and not table.demand.bags))
            for table, option in self._options
        ).astype(bool)

    def numbered(self, key: Callable[[Table, Option], Hashable]) -> Ints:
        """Gives each run a number, which is the same where the keys of their options are."""
        numbers: dict[Hashable, int] = {}
        keys = (key(table, option) for table, option in self._options)
        return self.per_run(numbers.setdefault(one, len(numbers)) for one in keys).astype(int)
