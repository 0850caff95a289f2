"""Tries stock's other proposers and partitioners. Every plan is priced and checked as ours are."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torchrec.distributed.planner import partitioners, proposers
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.types import CacheParams

from benchmarks.runner import Job, Row, markdown
from benchmarks.workloads import Case
from ilp_planner import SearchSpace
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.pricing import catalog_of
from ilp_planner.planning.request import Request, search_for
from ilp_planner.planning.stock import rate_stock, run_stock

DEFAULT, OURS, WIDE = "stock's default", "ours", "ours, wider search"


def _by_cost() -> Any:
    return partitioners.GreedyPerfPartitioner(partitioners.SortBy.PERF)


def _greedy() -> list[Any]:
    return [proposers.GreedyProposer(), proposers.GreedyProposer(use_depth=False)]


STOCK: dict[str, Callable[[], dict[str, Any]]] = {
    DEFAULT: dict,
    "greedy": lambda: {"proposer": _greedy()},
    "greedy, sorted by cost": lambda: {"proposer": _greedy(), "partitioner": _by_cost()},
    "greedy, memory balanced": lambda: {
        "proposer": _greedy(),
        "partitioner": partitioners.MemoryBalancedPartitioner(),
    },
    "uniform": lambda: {"proposer": proposers.UniformProposer(), "partitioner": _by_cost()},
    "grid search": lambda: {
        "proposer": proposers.GridSearchProposer(10**6),
        "partitioner": _by_cost(),
    },
    "dynamic programming": lambda: {
        "proposer": proposers.DynamicProgrammingProposer(),
        "partitioner": _by_cost(),
    },
    "offload scale-up": lambda: {
        "proposer": proposers.EmbeddingOffloadScaleupProposer(),
        "partitioner": _by_cost(),
    },
}


def _with_cache_statistics(case: Case) -> Request:
    """The scale-up proposer needs a factor and statistics. The workloads have none, so every row
    is taken to be equally popular."""
    request = case.request()
    for table in case.tables:
        lookups = int(min(table.rows, sum(table.pooling) * case.batch_size * case.ranks))
        statistics = EmbeddingOffloadStats(0.5, lookups, torch.ones(100), table.rows)
        params = CacheParams(load_factor=0.2, stats=statistics)
        request.constraints[table.name].cache_params = params
    return request


def _stock(case: Case, name: str, seconds: float) -> Row:
    judge = case.request()
    given = _with_cache_statistics(case) if name == "offload scale-up" else judge
    rating = rate_stock(run_stock(given, seconds, **STOCK[name]()), judge, catalog_of(judge))
    return {"cost": rating.max_rank_ms, "faults": rating.faults, "stopped": rating.stopped}


def _ours(case: Case, is_wide: bool) -> Row:
    request = case.request(search=SearchSpace(is_wide, is_wide))
    return {"cost": plan_model(request, search_for(request)).result.max_rank_ms, "faults": []}


def jobs(cases: Sequence[Case], seconds: float) -> Iterator[Job]:
    for case in cases:
        for name in (OURS, WIDE):
            yield Job({"case": case.name, "planner": name}, partial(_ours, case, name == WIDE))
        for name in STOCK:
            work = partial(_stock, case, name, seconds)
            yield Job({"case": case.name, "planner": name}, work, 2 * seconds + 10)


def tables(rows: Sequence[Row]) -> dict[str, str]:
    def cell(row: Row) -> str:
        return f"{row['cost']:.2f}{'†' if row['faults'] else ''}" if row.get("cost") else "no plan"

    lines = []
    for case in dict.fromkeys(row["case"] for row in rows):
        own = {row["planner"]: row for row in rows if row["case"] == case}
        best = min((own[name] for name in STOCK), key=lambda row: row.get("cost") or float("inf"))
        tuned = f"{cell(best)} ({best['planner']})"
        lines.append((case, cell(own[DEFAULT]), tuned, cell(own[OURS]), cell(own[WIDE])))
    return {"peers": markdown(("case", DEFAULT, "stock's best setting", OURS, WIDE), lines)}
