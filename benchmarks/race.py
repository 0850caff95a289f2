"""Races the stock planner against ours, on real steps of CPU ranks that have shaped links.

    python -m benchmarks race

Each race calibrates its cluster, makes a few plans, and times each plan twice. The plans are for
`cuda`, so that every sharding type is offered. Stock is told the links' true rates.
"""

import json
import logging
import sys
import tempfile
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from torchrec.distributed.planner import EmbeddingShardingPlanner

from benchmarks.cluster import Cluster, run_on
from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import Case, generate, load_cases
from ilp_planner import MachineProfile, calibrate, measure_plan
from ilp_planner.adapter import compat
from ilp_planner.commands.launch import torchrun_job
from ilp_planner.measure.job import Job as Ranks
from ilp_planner.measure.stand_ins import stand_in_batch
from ilp_planner.problem.settings import DEFAULT_CALIBRATION_SECONDS

OURS, ESTIMATED, STOCK = "ours", "ours, no profile", "stock"
CLEARLY_SLOWER = 1.15
"""Two timings of one plan can differ by a tenth, so closer pairs of plans are not counted."""
LONG_STEP_MS = 2000
"""A longer step waits for the shaped link alone, and hardly varies, so one is timed."""


@dataclass(frozen=True)
class Race:
    """`tables` is the number of generated tables, or 0 for DLRM-v2. Tables keep `row_share`."""

    cluster: Cluster
    tables: int
    row_share: float
    batch_size: int
    calibration_seconds: float = DEFAULT_CALIBRATION_SECONDS
    steps: int = 5

    def case(self) -> Case:
        cluster = self.cluster
        source = generate(1, self.tables, 1, 1, 2) if self.tables else load_cases()["dlrm_8x80"]
        # A CPU has no offloading kernels to time, and would run those plans in its own memory.
        tables = (
            replace(t, rows=max(16, int(t.rows * self.row_share)), kernels=("fused", "dense"))
            for t in source.tables
        )
        rates = {"intra_host_bw": cluster.near_mbit * 125, "inter_host_bw": cluster.far_mbit * 125}
        # A core looks up about 4 GB a second, and all ranks share two cores.
        rates["hbm_mem_bw"] = 4e6 * min(1, 2 / cluster.ranks)
        layout = {"local_world_size": cluster.ranks_per_host}
        return Case("", tuple(tables), cluster.ranks, 1, self.batch_size, topology=rates | layout)


RACES = {
    "DLRM-v2, 2 x 4 ranks, 20 Mbit/s": Race(Cluster(2, 4, 2000, 20), 0, 1e-3, 128),
    "DLRM-v2, 2 x 2 ranks, 200 Mbit/s": Race(Cluster(2, 2, 2000, 200), 0, 1e-3, 512),
    "20 generated, 3 x 2 ranks, 100 Mbit/s": Race(Cluster(3, 2, 2000, 100), 20, 3e-3, 256),
    "16 generated, 1 x 2 ranks": Race(Cluster(1, 2, 2000, 2000), 16, 1e-2, 1024),
}
QUICK = {"6 generated, 2 x 1 ranks": Race(Cluster(2, 1, 2000, 200), 6, 1e-3, 64, 5, 1)}


def _plans(case: Case, profile: MachineProfile) -> dict[str, tuple[Any, Row]]:
    """Returns each plan with its estimates. Plans of one sharding type test the predictions."""
    ours, module, sharders = case.planner(profile=profile, objective=None)
    given = compat.planner_state(ours)
    stock = EmbeddingShardingPlanner(given.topology, case.batch_size, constraints=given.constraints)
    plans = {
        STOCK: stock.plan(module, sharders),
        ESTIMATED: case.planner(objective=None)[0].plan(module, sharders),
    }
    for kind in ("table_wise", "table_row_wise", "row_wise"):
        tables = tuple(replace(table, sharding_types=(kind,)) for table in case.tables)
        plans[f"all {kind}"] = replace(case, tables=tables).planner()[0].plan(module, sharders)
    plans[OURS] = ours.plan(module, sharders)
    found = {}
    for name, plan in plans.items():
        rating = ours.evaluate(plan, module, sharders)
        types = Counter(entry.sharding_type for entry in plan.plan["ebc"].values())
        found[name] = (
            plan,
            {"step_ms": rating.step_ms, "max_rank_ms": rating.max_rank_ms, "types": types},
        )
    return found


def _on_each_rank(job: Ranks, name: str, output: Path) -> None:
    race = (RACES | QUICK)[name]
    case, start = race.case(), time.monotonic()
    profile = calibrate(seconds=race.calibration_seconds, on_progress=lambda _: None)
    row = {"calibration_seconds": time.monotonic() - start, "errors": profile.held_out_errors}
    plans = job.from_first(lambda: _plans(case, profile))
    planner, module, sharders = case.planner()
    batch = stand_in_batch(planner.build_problem(module, sharders), np.random.default_rng(job.rank))
    features = list(module["ebc"].embedding_bag_configs())
    keys = [feature for config in features for feature in config.feature_names]
    ids = type(batch["ebc"])(keys, batch["ebc"].values(), lengths=batch["ebc"].lengths())
    for plan, figures in [*plans.values()] * 2:
        steps = race.steps if figures["step_ms"] < LONG_STEP_MS else 1
        measured = measure_plan(plan, module, sharders, [ids], steps=steps).measured_ms
        figures.setdefault("measured_ms", []).append(measured)
    if job.rank == 0:
        output.write_text(json.dumps({**row, "plans": {n: row for n, (_, row) in plans.items()}}))


def _run(name: str, race: Race) -> Row:
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder, "row.json")
        run_on(race.cluster, [sys.executable, "-m", "benchmarks.race", name, str(output)])
        return json.loads(output.read_text())


def jobs(quick: bool) -> Iterator[Job]:
    for name, race in (QUICK if quick else RACES).items():
        yield Job({"race": name}, partial(_run, name, race), hard_limit=3600)


def _accuracy(plans: dict[str, Row], field: str) -> str:
    pairs = [(plan[field], min(plan["measured_ms"])) for plan in plans.values()]
    clear = [a < b for (a, x), (b, y) in permutations(pairs, 2) if y > CLEARLY_SLOWER * x]
    return f"{fmean(abs(a / x - 1) for a, x in pairs):.0%}, {sum(clear)} of {len(clear)}"


def summary(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        plans = row["plans"]
        ms = {name: min(plan["measured_ms"]) for name, plan in plans.items()}
        lines.append(
            (
                row["race"],
                *(f"{ms[name]:.0f}" for name in (STOCK, ESTIMATED, OURS)),
                f"{plans[OURS]['step_ms']:.0f}",
                f"{ms[STOCK] / ms[OURS]:.2f}",
                *(_accuracy(plans, field) for field in ("step_ms", "max_rank_ms")),
            )
        )
    errors = (f"{field}: mean error, pairs in order" for field in ("step_ms", "max_rank_ms"))
    return markdown(("race", STOCK, ESTIMATED, OURS, "predicted", "stock / ours", *errors), lines)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    with torchrun_job("cpu") as ranks:
        _on_each_rank(ranks, sys.argv[1], Path(sys.argv[2]))
