"""Finds a few plans that are unlike our best, since a prediction errs most between unlike plans."""

from collections.abc import Collection, Iterator

from ilp_planner.analysis.what_if import what_if
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.pipeline import PlannedModel
from ilp_planner.planning.request import Request
from ilp_planner.planning.stock import StockRun, run_stock
from ilp_planner.problem.data import LAYOUT_OF_TYPE, Placement, Plan, Problem
from ilp_planner.problem.variations import with_options
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list

_ALL, _REPLICAS = frozenset(LAYOUT_OF_TYPE), {"data_parallel"}
_BY_ROWS = {"row_wise", "table_row_wise", "grid_shard"}
_VARIATIONS: dict[str, Collection[str]] = {
    "with one all-to-all": {"table_wise", *_REPLICAS},
    "without row shards": _ALL - _BY_ROWS,
    "without replicas": _ALL - _REPLICAS,
    "with more row shards or replicas": _BY_ROWS | _REPLICAS,
}
"""Each keeps to some sharding types, and so to their collectives."""


def our_rivals(best: PlannedModel, stop: StoppingRule) -> Iterator[tuple[str, Plan]]:
    """Yields the best plan under each variation that the best of all does not keep to."""
    problem, used = best.result.problem, [option for _, option, _ in best.result.choices()]
    for number, (name, kinds) in enumerate(_VARIATIONS.items()):
        narrow = _keeping_to(problem, kinds)
        if all(option in table.options for table, option in zip(narrow.tables, used, strict=True)):
            continue
        share = stop.share_with_time(1 / (len(_VARIATIONS) - number))
        found = what_if(narrow, share).result
        if found and (found.objective_ms or 0) <= TUNING.most_slowdown * (
            best.result.objective_ms or 0
        ):
            pairs = zip(problem.tables, found.choices(), strict=True)
            plan = (Placement(t.options.index(option), ranks) for t, (_, option, ranks) in pairs)
            yield f"our plan {name}", tuple(plan)


def _keeping_to(problem: Problem, kinds: Collection[str]) -> Problem:
    """A table that has none of these sharding types keeps all of its own."""
    free = {
        t.full_name for t in problem.tables if all(o.sharding_type not in kinds for o in t.options)
    }
    return with_options(
        problem, lambda t, option: option.sharding_type in kinds or t.full_name in free
    )


def run_stock_within(request: Request, tables: int, seconds: float) -> StockRun:
    """Stock's timeout does not cover its enumeration, so on a large model it is not started."""
    spare = seconds - tables * request.topology.world_size * TUNING.stock_seconds_per_table_and_rank
    if spare <= 0:
        return StockRun(None, 0.0, True, "its planner would take too long")
    return run_stock(request, spare / TUNING.stock_proposers)


def stock_rival(best: PlannedModel, seconds: float) -> tuple[Plan | None, str]:
    """Returns stock's plan if it may run in place of ours, and a remark that says why not."""
    request, problem = best.request, best.result.problem
    run = run_stock_within(request, len(problem.tables), seconds)
    if run.plan is None:
        return None, run.error.rstrip(".")
    checked = check_plan(best.catalog, problem, run.plan, request.budgets)
    if checked.faults:
        return None, format_list(checked.faults, 1)
    if checked.problem.tables != problem.tables:
        return None, "it changes training or checkpoints, or replicates the largest table"
    return checked.plan, "its search was cut short" if run.stopped else ""
