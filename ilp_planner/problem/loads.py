"""What a plan puts on each rank, and its value for each goal, straight from the prices."""

import math
from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import TIERS, Plan, Problem, choices_of, device_tier, is_offloaded
from ilp_planner.problem.goals import (
    CRITICAL_PATH,
    MAX_RANK,
    MOVED_BYTES,
    PEAK_HBM,
    STEP_TIME,
    Goal,
    Term,
)
from ilp_planner.problem.own_batch import own_batch_bytes
from ilp_planner.problem.runs import RunColumns


@dataclass(frozen=True, slots=True)
class RankLoad:
    """What a plan puts on one rank."""

    rank: int
    shards: int
    total_ms: float
    compute_ms: float
    comms_ms: float
    prefetch_ms: float
    hbm_bytes: int
    ddr_bytes: int
    ssd_bytes: int
    weight_bytes: int


class PlanLoads:
    """Adds up a plan's prices. The plan must be well formed, but need not be valid."""

    def __init__(self, problem: Problem, plan: Plan, optional_costs: bool = True) -> None:
        self._problem, self._plan, self._world = problem, plan, len(problem.ranks)
        self._options = [(table, option) for table, option, _ in choices_of(problem, plan)]
        self._ranks = np.array([rank for placement in plan for rank in placement.ranks], dtype=int)
        self.runs = RunColumns(problem, self._options, optional_costs)
        self._values: dict[tuple[str, bool], float] = {}

    def per_rank(self, per_shard: Floats) -> Floats:
        """Sums, on each rank, a load that is given for one shard of each run."""
        loads = per_shard.repeat(self.runs.counts)
        return np.bincount(self._ranks, loads, self._world).astype(float)

    def term(self, term: Term) -> float:
        if term.adds == "once":
            return math.fsum(amount for _, amount in set(term.charges()))
        if term.adds == "plan":
            return float((term.per_shard * self.runs.counts).sum())
        if term.collectives is None:
            return float(self.per_rank(term.per_shard).max())
        cells = term.collectives.repeat(self.runs.counts) * self._world + self._ranks
        size = (term.collectives.max(initial=0) + 1) * self._world
        sums = np.bincount(cells, term.per_shard.repeat(self.runs.counts), size)
        maxima = sums.reshape(-1, self._world).max(axis=1)
        if term.adds == "rank":
            return float(maxima.sum())
        shared = np.bincount(term.collectives, term.everywhere * self.runs.counts, len(maxima))
        return float((maxima + shared).max())

    def value(self, goal: Goal, optional_costs: bool = True) -> float:
        """Returns the goal's value, by default with the costs that the objective adds."""
        is_bare = not optional_costs and self.runs.adds_costs
        if (key := (goal.name, is_bare)) not in self._values:
            runs = RunColumns(self._problem, self._options, False) if is_bare else self.runs
            self._values[key] = self._total(goal, runs)
        return self._values[key]

    def _total(self, goal: Goal, runs: RunColumns) -> float:
        total: float = 0
        for term in goal.terms(runs):  # Python's own sum() rounds differently from 3.12 on.
            total += self.term(term)
        if goal.counts_moves:
            pairs = zip(self._problem.tables, self._plan, strict=True)
            total += sum(table.move_bytes for table, at in pairs if not table.stays_at(at))
        return total if goal.is_time else int(total)

    def max_rank_ms(self) -> float:
        return self.value(MAX_RANK, optional_costs=False)

    def critical_path_ms(self) -> float:
        return self.value(CRITICAL_PATH, optional_costs=False)

    def step_ms(self) -> float | None:
        return self.value(STEP_TIME, optional_costs=False) if self._problem.step_model else None

    def sync_ms(self) -> float:
        """Returns a step's share of the time to synchronise the sharding groups."""
        return self.term(Term(self.runs.sync_ms)) if self._problem.replicas else 0.0

    def peak_hbm_bytes(self) -> int:
        return int(self.value(PEAK_HBM))

    def moved_bytes(self) -> int:
        return int(self.value(MOVED_BYTES))

    def weight_bytes(self, on_device: bool = False) -> Floats:
        """Returns the weights that each rank holds, or only the part that is on its device."""
        sizes = []
        for table, option in self._options:
            share = (option.cache_factor or 0) if on_device and is_offloaded(option) else 1
            elements = max(1, table.rows * table.dim)
            sizes += [
                table.weight_bytes * (run.rows * run.columns / elements) * share
                for run in option.runs
            ]
        return self.per_rank(np.array(sizes, dtype=float))

    def rank_loads(self) -> tuple[RankLoad, ...]:
        def summed(field: str) -> Floats:
            return self.per_rank(self.runs[field])

        compute = summed("fwd_compute_ms") + summed("bwd_compute_ms")
        comms, prefetch = summed("fwd_comms_ms") + summed("bwd_comms_ms"), summed("prefetch_ms")
        sizes = [*(summed(f"{tier}_bytes") for tier in TIERS), self.weight_bytes()]
        columns = [
            np.bincount(self._ranks, minlength=self._world),
            *(compute + comms + prefetch, compute, comms, prefetch),
            *(size.round().astype(int) for size in sizes),
        ]
        rows = zip(*(column.tolist() for column in columns), strict=True)
        return tuple(RankLoad(rank, *row) for rank, row in enumerate(rows))


def bytes_by_purpose(problem: Problem, plan: Plan) -> dict[str, list[int]]:
    """Says what each rank's own memory holds. That is its HBM, or its DDR on a `cpu` topology.

    `table_state_and_buffers` lasts from step to step: optimizer state, a replica's gradient, and
    the bookkeeping of caches and managed collision. `step_buffers` are its shards' in a step.
    """
    loads, tier = PlanLoads(problem, plan), device_tier(problem.device)
    used = loads.per_rank(loads.runs[f"{tier}_bytes"]).astype(int)
    buffers = np.minimum(used, loads.per_rank(loads.runs["buffer_bytes"]).astype(int))
    weights = np.minimum(used - buffers, loads.weight_bytes(on_device=True).round().astype(int))
    return {
        "table_weights": weights.tolist(),
        "table_state_and_buffers": (used - buffers - weights).tolist(),
        "step_buffers": buffers.tolist(),
        "own_batch": own_batch_bytes(problem),
        "reserved": [getattr(rank, f"reserved_{tier}_bytes") for rank in problem.ranks],
    }
