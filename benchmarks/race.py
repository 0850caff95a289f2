"""Times real steps under stock's plan and under ours, on CPU ranks that have shaped links.

    python -m benchmarks race

Stock and the swapped-in planner are told the links' true rates and the pooling. `shard_model` is
told nothing.
"""

import json
import logging
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from matplotlib.figure import Figure
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology

from benchmarks.cluster import Cluster, run_on
from benchmarks.presets import marks
from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import generate, load_cases
from ilp_planner import ILPShardingPlanner, load_plan, shard_model
from ilp_planner.adapter.read.building import build_model
from ilp_planner.commands.launch import torchrun_job
from ilp_planner.files.tablelist import TableSpec
from ilp_planner.measure.job import Job as Ranks
from ilp_planner.report.plots import COLOURS

STOCK, TRAINING = "stock", "stock, keeping training"
SWAP, OURS = "ILPShardingPlanner", "shard_model"
PLANNERS = {
    SWAP: ILPShardingPlanner,
    STOCK: EmbeddingShardingPlanner,
    TRAINING: EmbeddingShardingPlanner,
}
STEP, WITH_IDS = "step_ms", "with_ids_ms"
CPU = torch.device("cpu")


@dataclass(frozen=True)
class Race:
    """`tables` is the number of generated tables, or 0 for DLRM-v2. Tables keep `row_share`."""

    cluster: Cluster
    tables: int
    row_share: float
    batch_size: int
    seconds: float = 180
    rounds: int = 7

    def specs(self) -> list[TableSpec]:
        source = generate(1, self.tables, 1, 1, 2) if self.tables else load_cases()["dlrm_8x80"]
        return [
            replace(table, rows=max(16, int(table.rows * self.row_share)), optimizer="sgd")
            for table in source.tables
        ]

    def topology(self) -> Topology:
        cluster = self.cluster
        return Topology(
            cluster.ranks,
            "cpu",
            local_world_size=cluster.ranks_per_host,
            intra_host_bw=cluster.near_mbit * 125,
            inter_host_bw=cluster.far_mbit * 125,
            # A core looks up about 4 GB a second, and all ranks share two cores.
            ddr_mem_bw=4e6 * min(1, 2 / cluster.ranks),
        )


RACES = {
    "DLRM-v2, 2 x 4 ranks, 20 Mbit/s": Race(Cluster(2, 4, 2000, 20), 0, 1e-3, 128),
    "DLRM-v2, 2 x 2 ranks, 200 Mbit/s": Race(Cluster(2, 2, 2000, 200), 0, 1e-3, 512),
    "20 generated, 3 x 2 ranks, 100 Mbit/s": Race(Cluster(3, 2, 2000, 100), 20, 3e-3, 256),
    "16 generated, 1 x 2 ranks": Race(Cluster(1, 2, 2000, 2000), 16, 1e-2, 1024),
}
QUICK = {"6 generated, 2 x 1 ranks": Race(Cluster(2, 1, 2000, 200), 6, 1e-3, 64, 5, 1)}


class _Bags(torch.nn.Module):
    def __init__(self, race: Race) -> None:
        super().__init__()
        tables, self.constraints = build_model(race.specs())
        self.ebc = tables.ebc

    def forward(self, ids: KeyedJaggedTensor) -> torch.Tensor:
        return self.ebc(ids).values()


def _batch(race: Race, rng: np.random.Generator) -> KeyedJaggedTensor:
    specs = race.specs()
    ends = (np.arange(race.batch_size + 1) * table.pooling[0] for table in specs)
    lengths = [np.diff(one.round()).astype(np.int32) for one in ends]
    ids = [rng.integers(t.rows, size=one.sum()) for t, one in zip(specs, lengths, strict=True)]
    tensors = (torch.from_numpy(np.concatenate(parts)) for parts in (ids, lengths))
    return KeyedJaggedTensor.from_lengths_sync([f"{table.name}_0" for table in specs], *tensors)


def _timed_ms(model: Any, batches: Sequence[KeyedJaggedTensor]) -> tuple[float, float]:
    """Returns the mean time to distribute a batch's ids, and that of the step after it."""
    bags, moments = model.module.ebc, []

    def now() -> float:
        dist.barrier()
        return time.perf_counter() * 1000

    for batch in batches:
        context, start = bags.create_context(), now()
        ids, sent = bags.input_dist(context, batch).wait().wait(), now()
        bags.compute_and_output_dist(context, ids).wait().values().sum().backward()
        moments.append((start, sent, now()))
    return tuple(np.diff(moments).mean(axis=0).tolist())


def _on_each_rank(job: Ranks, race: Race, folder: Path) -> None:
    rng, sharders = np.random.default_rng(job.rank), [EmbeddingBagCollectionSharder()]
    batches, start = [_batch(race, rng) for _ in range(3)], time.monotonic()
    models = {
        OURS: shard_model(_Bags(race), batches, sharders, folder=folder, seconds=race.seconds)
    }
    row: Row = {"seconds": time.monotonic() - start, "ratings": {}}
    for name, kind in PLANNERS.items():
        model, given = _Bags(race), (race.topology(), race.batch_size)
        constraints = model.constraints
        if name == TRAINING:
            types = [one for one in sharders[0].sharding_types("cpu") if one != "data_parallel"]
            constraints = {n: replace(c, sharding_types=types) for n, c in constraints.items()}
        plan = kind(*given, constraints=constraints).collective_plan(model, sharders)
        if job.rank == 0:
            judge = ILPShardingPlanner(*given, constraints=model.constraints)
            rating = judge.evaluate(plan, model, sharders)
            row["ratings"][name] = {f: getattr(rating, f) for f in ("faults", "changes_training")}
        models[name] = DistributedModelParallel(model, device=CPU, plan=plan, sharders=sharders)
    times: dict[str, list[tuple[float, float]]] = {name: [] for name in models}
    for name, model in [*models.items()] * (1 + race.rounds):  # The first round warms up.
        times[name].append(_timed_ms(model, batches))
    if job.rank == 0:
        result = load_plan(folder / "plan.json")
        row |= {"predicted_ms": result.step_ms, "outcome": result.job and result.job.outcome}
        row[STEP] = {name: [step for _, step in some[1:]] for name, some in times.items()}
        row[WITH_IDS] = {name: [sum(both) for both in some[1:]] for name, some in times.items()}
        (folder / "row.json").write_text(json.dumps(row))


def _run(name: str, race: Race) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        run_on(race.cluster, [sys.executable, "-m", "benchmarks.race", name, folder])
        return json.loads(Path(folder, "row.json").read_text())


def jobs(quick: bool) -> Iterator[Job]:
    for name, race in (QUICK if quick else RACES).items():
        yield Job({"race": name}, partial(_run, name, race))


def _gain(times: Row, name: str, over: str = STOCK) -> float:
    return median(times[over]) / median(times[name])


def _is_tie(times: Row, name: str, over: str = STOCK) -> bool:
    """The two plans' ranges overlap."""
    return min(times[over]) <= max(times[name]) and min(times[name]) <= max(times[over])


def _speed_up(times: Row, name: str, over: str) -> str:
    tie = ", a tie" if _is_tie(times, name, over) else ""
    return f"{_gain(times, name, over):.2f}{tie}" if name in (OURS, SWAP) else ""


def tables(rows: Sequence[Row]) -> dict[str, str]:
    def cell(times: Sequence[float]) -> str:
        return f"{median(times):.0f} ({min(times):.0f} to {max(times):.0f})"

    def span(name: str, over: str) -> str:
        gains = [_gain(row[STEP], name, over) for row in rows]
        ties = sum(_is_tie(row[STEP], name, over) for row in rows)
        return f"{min(gains):.2f} to {max(gains):.2f} times, with {ties} within the noise"

    lines = [
        (
            row["race"] if name == STOCK else "",
            name + (marks(row["ratings"][name]) if name in PLANNERS else ""),
            cell(row[STEP][name]),
            *(_speed_up(row[STEP], name, over) for over in (STOCK, TRAINING)),
            cell(row[WITH_IDS][name]),
            _speed_up(row[WITH_IDS], name, STOCK),
        )
        for row in rows
        for name in (STOCK, TRAINING, OURS, SWAP)
    ]
    headers = "race", "plan", "step", "speed-up over stock", f"over {TRAINING}"
    speeds = markdown(
        ("Speed", "Over stock", f"Over {TRAINING}"),
        ((f"`{name}`", span(name, STOCK), span(name, TRAINING)) for name in (OURS, SWAP)),
    )
    changing = sum(bool(row["ratings"][STOCK]["changes_training"]) for row in rows)
    return {
        "race": markdown((*headers, "with the ids", "over stock"), lines),
        "race_headline": (
            f"**Measured** in {len(rows)} races of CPU ranks on slow links. In {changing} of them "
            "stock replicated tables, which their optimizer then does not train, so it also ran "
            f"without replicas.\n\n{speeds}"
        ),
    }


def draw(rows: Sequence[Row], path: Path) -> None:
    figure = Figure(figsize=(7.5, 0.9 + 0.65 * len(rows)), layout="constrained")
    axes, colours = figure.subplots(), {TRAINING: "#c9cdd2", STOCK: "#80868b", OURS: COLOURS[0]}
    for place, (name, colour) in enumerate(colours.items()):
        times = np.array([row[STEP][name] for row in rows])
        middle = np.median(times, axis=1)
        ranges = middle - times.min(axis=1), times.max(axis=1) - middle
        places = np.arange(len(rows)) + 0.27 * (place - 1)
        bars = axes.barh(places, middle, 0.25, xerr=ranges, color=colour, label=name)
        axes.bar_label(bars, fmt="%.0f", fontsize=8, padding=3)
    axes.set_yticks(range(len(rows)), [row["race"] for row in rows])
    axes.invert_yaxis()
    axes.set_xlabel("measured ms a step, on CPU ranks: median and range")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(path, dpi=110)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torchrun_job("cpu") as ranks:
        _on_each_rank(ranks, (RACES | QUICK)[sys.argv[1]], Path(sys.argv[2]))
