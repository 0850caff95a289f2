"""Runs the stock planner beside ours, on the same inputs, and rates both in the same way."""

import logging
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read import ascend
from ilp_planner.adapter.read.demand import measured_pooling
from ilp_planner.adapter.read.tables import constraints_by_name, find_tables
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.planning.checking import check_plan, rate_as_given, with_changes_of_training
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.pricing import problem_of
from ilp_planner.planning.request import Request, search_for
from ilp_planner.problem.rating import Comparison, Rating, rate_result, with_request
from ilp_planner.problem.result import PlanResult, cost_and_bound


@dataclass(frozen=True)
class StockRun:
    """What the stock planner did.

    Attributes:
        plan: It is None if the planner failed, and `error` then says how.
        stopped: Its time limit ended its search.
    """

    plan: ShardingPlan | None
    seconds: float
    stopped: bool
    error: str = ""


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """Stock warns of each replicated table, which rightly has no sharding spec."""
    return not record.getMessage().startswith("Sharding spec not found")


def run_stock(request: Request, timeout_seconds: float | None, **arguments: Any) -> StockRun:
    """TorchRec's time limit covers its search, and not its enumeration."""
    start, constraints = time.perf_counter(), dict(request.constraints)
    tables = find_tables(request.module, request.sharders, constraints).values()
    # Stock can use no more of the traffic than the pooling factors.
    if measured := measured_pooling(tables, request.traffic, request.batch_size):
        tables = find_tables(request.module, request.sharders, {**constraints, **measured}).values()
    constraints = (ascend.constrained if request.ascend_range else constraints_by_name)(tables)
    enumerator = arguments.pop("enumerator", None)
    stock = EmbeddingShardingPlanner(
        request.topology,
        request.batch_size,
        enumerator or EmbeddingEnumerator(request.topology, request.batch_size, constraints),
        request.reservation,
        stats=[],
        constraints=constraints,
        timeout_seconds=timeout_seconds,
        **arguments,
    )
    first, search_start = compat.planner_state(stock).proposers[0], start
    load = first.load

    def timed_load(*args: Any, **kwargs: Any) -> None:
        nonlocal search_start
        search_start = time.perf_counter()
        load(*args, **kwargs)

    first.load = timed_load
    logging.root.addFilter(_is_worth_logging)
    try:
        plan, error = stock.plan(request.module, list(request.sharders)), ""
    except (PlannerError, RuntimeError, ValueError) as failure:
        plan, error = None, str(failure).strip().splitlines()[0]
    finally:
        logging.root.removeFilter(_is_worth_logging)
    end = time.perf_counter()
    return StockRun(plan, end - start, end - search_start >= (timeout_seconds or math.inf), error)


def rate_stock(
    run: StockRun, request: Request, catalog: Catalog, ours: PlanResult | None = None
) -> Rating:
    """Prices stock's plan as ours are priced. If our bound covers it, it is held against that."""
    rating = Rating(outcome="unrated", faults=(run.error,))
    if run.plan is not None:
        problem = ours.problem if ours else problem_of(request, catalog)
        checked = check_plan(catalog, problem, run.plan, request.budgets)
        is_covered = not checked.faults and checked.problem == problem
        bound = cost_and_bound(ours)[1] if ours and is_covered else None
        rating = with_request(rate_as_given(catalog, checked, run.plan, bound), request)
    return replace(rating, name="stock", seconds=run.seconds, stopped=run.stopped)


def compare_with_stock(
    request: Request, rivals: Mapping[str, Request] | None = None
) -> tuple[Comparison, tuple[str, ...]]:
    """Returns the comparison, and our plan's findings. Each planner gets the request's timeout.

    Stock also plans the `rivals`' constraints.
    """
    search = search_for(request)
    ours = plan_model(request, search)
    result, seconds, others = ours.result, request.timeout_seconds, []
    for name, asked in {"stock": request, **(rivals or {})}.items():
        rating = rate_stock(run_stock(asked, seconds), request, ours.catalog, result)
        others.append(replace(rating, name=name))
    own = rate_result("ilp-planner", result)
    own = with_changes_of_training(own, ours.catalog.model, result.problem, result.placements)
    contenders = *others, own
    conditions = assumption_rows(result.problem)
    bound = cost_and_bound(result)[1]
    return Comparison(result.goal, bound, contenders, conditions=conditions), ours.findings
