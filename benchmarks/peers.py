"""Runs other planners. Every plan is priced and checked by the same code as ours."""

import time
from collections.abc import Callable
from typing import Any

import torch
from torchrec.distributed.planner import partitioners, proposers
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from benchmarks.runner import Row
from benchmarks.workloads import Case
from ilp_planner import Objective, PlanResult, SearchSpace
from ilp_planner.planning.pricing import build_problem, catalog_of
from ilp_planner.planning.request import Request
from ilp_planner.planning.stock import rate_stock, run_stock
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.settings import SolverOptions


def _by_cost() -> Any:
    return partitioners.GreedyPerfPartitioner(partitioners.SortBy.PERF)


def _greedy() -> list[Any]:
    return [proposers.GreedyProposer(), proposers.GreedyProposer(use_depth=False)]


STOCK: dict[str, Callable[[], dict[str, Any]]] = {
    "stock default": dict,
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
BASELINES: dict[str, Callable[[Any], float]] = {
    "size greedy": lambda table: table.rows * table.dim,
    "dim greedy": lambda table: table.dim,
    "lookup greedy": lambda table: table.dim * sum(table.pooling),
}
OURS = {"ours, max_rank": "max_rank", "ours, critical_path": "critical_path"}
WIDE = "ours, wider search"


def figures(result: PlanResult) -> Row:
    names = (
        "max_rank_ms",
        "critical_path_ms",
        "peak_hbm_bytes",
        "lower_bound_ms",
        "gap",
        "reproducible",
    )
    return {name: getattr(result, name) for name in names}


def run_ours(case: Case, goal: str, seconds: float, wide: bool = False) -> Row:
    planner, module, sharders = case.planner(
        objective=Objective(goal),
        timeout_seconds=seconds,
        solver=SolverOptions(work=0.4 * seconds),
        search=SearchSpace(wide, wide),
    )
    start = time.perf_counter()
    try:
        planner.plan(module, sharders)
    except PlannerError as error:
        return {"faults": [str(error).splitlines()[0]], "seconds": time.perf_counter() - start}
    assert planner.result
    stopped = planner.result.status == "budget"
    return {**figures(planner.result), "seconds": time.perf_counter() - start, "stopped": stopped}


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


def run_peer(case: Case, name: str, seconds: float) -> Row:
    judge = case.request()
    given = _with_cache_statistics(case) if name == "offload scale-up" else judge
    rating = rate_stock(run_stock(given, seconds, **STOCK[name]()), judge, catalog_of(judge))
    names = "max_rank_ms", "critical_path_ms", "peak_hbm_bytes", "seconds", "stopped", "faults"
    return {name: getattr(rating, name) for name in names}


def run_baseline(case: Case, name: str) -> Row:
    """Puts whole tables in HBM, the costliest first, each on the least loaded rank with room."""
    problem, cost = build_problem(case.request()), BASELINES[name]
    start, loads, plan = time.perf_counter(), [0.0] * case.ranks, {}
    room = [rank.storage[0] for rank in problem.ranks]
    for spec in sorted(case.tables, key=cost, reverse=True):
        index = problem.index_of(spec.name)
        options = problem.tables[index].options
        whole = [
            i
            for i, o in enumerate(options)
            if (o.sharding_type, o.kernel) == ("table_wise", "fused")
        ]
        size = options[whole[0]].runs[0].hbm_bytes if whole else float("inf")
        rank = min(
            (r for r in range(case.ranks) if room[r] >= size), key=loads.__getitem__, default=None
        )
        if rank is None:
            return {
                "faults": [f"{spec.name} fits on no rank"],
                "seconds": time.perf_counter() - start,
            }
        loads[rank], room[rank] = loads[rank] + cost(spec), room[rank] - int(size)
        plan[index] = Placement(whole[0], (rank,))
    placements, seconds = tuple(plan[index] for index in sorted(plan)), time.perf_counter() - start
    costs = PlanLoads(problem, placements)
    return {
        "max_rank_ms": costs.max_rank_ms(),
        "critical_path_ms": costs.critical_path_ms(),
        "peak_hbm_bytes": costs.peak_hbm_bytes(),
        "faults": find_faults(problem, placements),
        "seconds": seconds,
    }
