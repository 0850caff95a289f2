"""How much of the gain survives when the bandwidths and pooling factors were misjudged?"""

import dataclasses
import random
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from torchrec.distributed.planner import constants

from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import Case
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.stock import run_stock
from ilp_planner.problem.loads import PlanLoads

ERROR = 0.3
_BANDWIDTHS = {
    "hbm_mem_bw": constants.HBM_MEM_BW,
    "hbm_to_ddr_mem_bw": constants.HBM_TO_DDR_MEM_BW,
    "intra_host_bw": constants.INTRA_NODE_BANDWIDTH,
    "inter_host_bw": constants.CROSS_NODE_BANDWIDTH,
}


def _perturbed(case: Case, rng: random.Random) -> Case:
    def off(value: float) -> float:
        return value * rng.uniform(1 - ERROR, 1 + ERROR)

    tables = tuple(dataclasses.replace(t, pooling=tuple(map(off, t.pooling))) for t in case.tables)
    return dataclasses.replace(
        case, tables=tables, topology={n: off(v) for n, v in _BANDWIDTHS.items()}
    )


def _trial(case: Case, draws: int) -> Row:
    planner, module, sharders = case.planner(timeout_seconds=10)
    plans = run_stock(case.request(), 30).plan, planner.plan(module, sharders)
    rng, gains, overflows = random.Random(0), [], np.zeros(2, dtype=int)
    for varied in (case, *(_perturbed(case, rng) for _ in range(draws))):
        request = varied.request()
        catalog = catalog_of(request)
        problem = problem_of(request, catalog)
        priced = [check_plan(catalog, problem, plan, ()) for plan in plans]
        stock, ours = (PlanLoads(one.problem, one.plan or ()) for one in priced)
        gains.append(
            [
                stock.max_rank_ms() / ours.max_rank_ms(),
                stock.critical_path_ms() / ours.critical_path_ms(),
            ]
        )
        overflows += [bool(one.faults) for one in priced]
    return {"nominal": gains[0], "perturbed": gains[1:], "overflows": overflows.tolist()}


def jobs(cases: Sequence[Case], draws: int) -> Iterator[Job]:
    return (
        Job({"case": case.name, "draws": draws}, partial(_trial, case, draws)) for case in cases
    )


def summary(rows: list[Row]) -> str:
    lines = []
    for row in rows:
        gains = np.array(row["perturbed"]).T
        cells = [
            f"{n:.2f}, {np.median(g):.2f}, {g.min():.2f}"
            for n, g in zip(row["nominal"], gains, strict=True)
        ]
        lines.append((row["case"], *cells, "{} / {} of {}".format(*row["overflows"], row["draws"])))
    return markdown(
        (
            "case",
            "max_rank gain: as planned, median, worst",
            "the same for critical path",
            "over capacity: stock / ours",
        ),
        lines,
    )
