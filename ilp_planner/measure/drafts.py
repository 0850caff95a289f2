"""Draws the small models, and the plans for them, whose steps a calibration times."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from ilp_planner.costs.collectives import rate_on
from ilp_planner.costs.profile import Collective, MachineProfile
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import part_times
from ilp_planner.measure.job import Job
from ilp_planner.measure.parameters import TUNING, log_uniform
from ilp_planner.problem.data import (
    LAYOUT_OF_TYPE,
    Capacity,
    Option,
    Placement,
    Plan,
    Problem,
    Run,
    Table,
    choices_of,
)
from ilp_planner.problem.step import Demand

Draft = tuple[Problem, Plan]
"""A problem whose tables each have one option, and where their shards go."""

_ID_BYTES, _WEIGHT_BYTES, _FIRST_BATCH_SIZE, _FIRST_POOLING = 8, 4, 256, 10
_COLUMN_TYPES = ("table_wise", "column_wise")


@dataclass(frozen=True)
class _Table:
    """`length` is its pooling over the model's."""

    rows: int
    dim: int
    length: float
    is_small: bool


@dataclass(frozen=True)
class _Model:
    """Its widest tables come first."""

    tables: tuple[_Table, ...]
    batch_size: int = _FIRST_BATCH_SIZE
    pooling: float = 1.0


class Drafter:
    """Sizes its models by a profile of the parts, so that their steps are of a useful length."""

    def __init__(
        self, job: Job, profile: MachineProfile, most_bytes: float, head_start_ms: float
    ) -> None:
        """A rank's tables take about `most_bytes`, and steps outlast a link's head start."""
        self._links_ms = np.maximum(TUNING.links_ms, np.multiply(TUNING.head_starts, head_start_ms))
        self._job, self._profile, self._most_bytes = job, profile, most_bytes
        self._rng = random.Random(0)
        # Rec SDK Torch documents no other sharded type.
        self._plain = "row_wise" if job.device.type == "npu" else "table_wise"

    def next_plans(self) -> Iterator[Draft]:
        """Yields plans of a new model, which differ in one respect after another.

        The first has whole tables, balanced. The second deals them over two collectives. The
        others also replicate tables, split them by rows, or place them at random.
        """
        rng, model = self._rng, self._sized_model()
        plain, count = self._plain, len(model.tables)
        yield (first := self._draft(model, [plain] * count))
        most_ms = TUNING.most_slowdown * sum(self._times(first).values())
        lanes = [plain] if plain == "row_wise" else _COLUMN_TYPES
        yield self._draft(model, _dealt(model.tables, lanes), by_type=True)
        for split in rng.sample(("table_row_wise", "row_wise", "data_parallel"), 2):
            share, is_even = rng.uniform(0.3, 1), rng.random() < 0.6
            usual, replicates = (
                rng.choice(([plain], lanes)),
                split == "data_parallel" or rng.random() < 0.5,
            )
            split = split if plain == "table_wise" and split != "data_parallel" else plain
            for _ in range(TUNING.most_halvings):
                kinds = [
                    "data_parallel"
                    if table.is_small and replicates
                    else split
                    if rng.random() < share
                    else rng.choice(usual)
                    for table in model.tables
                ]
                draft, share = self._draft(model, kinds, is_even), share / 2
                fits = largest_output_bytes(draft) <= 2 * self._most_bytes
                if fits and sum(self._times(draft).values()) <= most_ms:
                    yield draft
                    break

    def _times(self, draft: Draft) -> dict[str, float]:
        return part_times(with_profile(draft[0], self._profile), draft[1])

    def _part_ms(self, model: _Model, word: str) -> float:
        times = self._times(self._draft(model, [self._plain] * len(model.tables)))
        return max(1e-9, sum(ms for name, ms in times.items() if word in name))

    def _bytes_in(self, name: Collective, ms: float) -> float:
        """Returns the buffer that the collective takes so long for."""
        job = self._job
        if job.ranks == 1 or not (
            rate := rate_on(self._profile.collectives, name, (job.hosts, job.ranks_per_host))
        ):
            return math.inf
        return ms * rate.gb_per_s * 1e6

    def _sized_model(self) -> _Model:
        """Sizes the batch for the links' time, and then the pooling for the lookups' time.

        A batch's output stays within the buffers that were timed. Where that limits the batch, as
        on fast links, the longest time gets all of it, so that the models still differ in size.
        """
        job, rng = self._job, self._rng
        links_ms = log_uniform(rng, *self._links_ms)
        lookups_ms = log_uniform(rng, *TUNING.lookups_ms)
        count = min(max(TUNING.tables[0], 3 * job.ranks), TUNING.tables[1])
        large = self._most_bytes * min(1, job.ranks / count)
        small = min(
            large / job.ranks, self._bytes_in("all_reduce", links_ms) / count * rng.uniform(0.5, 4)
        )
        tables = []
        for _ in range(count):
            dim, is_small = rng.choice(TUNING.widths[1:]), rng.random() < TUNING.small_chance
            rows = (small if is_small else large) * log_uniform(rng, 0.05, 1) / dim / _WEIGHT_BYTES
            tables.append(_Table(max(8, int(rows)), dim, log_uniform(rng, 0.1, 3), is_small))
        model = _Model(tuple(sorted(tables, key=lambda table: -table.dim)))
        output_bytes = _WEIGHT_BYTES * sum(table.dim for table in tables)
        most_size = min(
            self._most_bytes * TUNING.buffer_share / output_bytes,
            self._most_bytes / (_WEIGHT_BYTES * model.tables[0].dim * job.ranks),
            TUNING.most_batch_size,
        )
        per_ms = _FIRST_BATCH_SIZE / self._part_ms(model, "links")
        size = links_ms * min(per_ms, most_size / self._links_ms[1])
        model = replace(model, batch_size=max(8, int(size)), pooling=_FIRST_POOLING)
        if job.ranks > 1:  # Where no batch keeps fast links so busy, lookups must not drown them.
            lookups_ms *= min(1, TUNING.lookups_lead * self._part_ms(model, "links") / links_ms)
        id_bytes = min(self._bytes_in("all_to_all", TUNING.most_input_ms), self._most_bytes / 4)
        most_pooling = id_bytes / _ID_BYTES / model.batch_size / count
        pooling = _FIRST_POOLING * lookups_ms / self._part_ms(model, "lookups")
        return replace(model, pooling=min(pooling, most_pooling))

    def _draft(
        self, model: _Model, kinds: Sequence[str], is_even: bool = True, by_type: bool = False
    ) -> Draft:
        """An even plan puts each table where the least width is so far, `by_type` or in all."""
        job, widths = self._job, np.zeros(self._job.ranks)
        of_type = {kind: np.zeros(job.ranks) for kind in kinds}
        spans = {"every_rank": job.ranks, "whole_hosts": job.ranks_per_host}
        tables, plan = [], []
        for number, (table, kind) in enumerate(zip(model.tables, kinds, strict=True)):
            span = spans.get(LAYOUT_OF_TYPE[kind], 1)
            loads = np.reshape([widths, of_type[kind] * by_type], (2, -1, span)).sum(axis=2)
            slot = int(np.lexsort(loads)[0]) if is_even else self._rng.randrange(loads.shape[1])
            first = span * slot
            for counted in (widths, of_type[kind]):
                counted[first : first + span] += table.dim / span * (kind != "data_parallel")
            tables.append(_sharded(f"t{number}", table, model, kind, span))
            plan.append(Placement(0, tuple(range(first, first + span))))
        problem = Problem(
            tuple(tables),
            (Capacity(),) * job.ranks,
            job.ranks_per_host,
            device=job.device.type,
            devices_per_node=job.ranks_per_machine,
        )
        return problem, tuple(plan)


def _dealt(tables: Sequence[_Table], kinds: Sequence[str]) -> list[str]:
    """Gives each sharding type about the same width, so that they can overlap the most."""
    widths, dealt = dict.fromkeys(kinds, 0), []
    for table in tables:
        dealt.append(min(kinds, key=widths.__getitem__))
        widths[dealt[-1]] += table.dim
    return dealt


def largest_output_bytes(draft: Draft) -> float:
    """Returns the most that any rank's lookups put out. A row shard's is for all ranks' batches."""
    world = len(draft[0].ranks)
    sizes = np.zeros(world)
    for table, option, ranks in choices_of(*draft):
        assert table.demand
        batches = 1 if option.sharding_type == "data_parallel" else world
        sizes[list(ranks)] += _WEIGHT_BYTES * table.demand.bags * batches * table.dim
    return float(sizes.max())


def _sharded(name: str, table: _Table, model: _Model, kind: str, shards: int) -> Table:
    """Returns the table with its one option, which is of this sharding type."""
    is_replica, size = kind == "data_parallel", model.batch_size
    run = Run(shards, table.rows if is_replica else -(-table.rows // shards), table.dim)
    option = Option(kind, "dense" if is_replica else "fused", LAYOUT_OF_TYPE[kind], (run,))
    ids = size * round(min(max(1, model.pooling * table.length), TUNING.most_pooling))
    rows = run.rows * (1 if is_replica else shards)
    return Table(name, (option,), "ebc", rows, table.dim, demand=Demand(size, ids, size))
