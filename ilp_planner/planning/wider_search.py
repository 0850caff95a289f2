"""Searches other column widths and cache factors too, in steps from the default options."""

import warnings
from collections.abc import Sequence
from dataclasses import replace

from ilp_planner.adapter.price.catalog import Catalog, extend
from ilp_planner.adapter.price.widening import (
    Factors,
    everywhere,
    refined,
)
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pricing import (
    pricing_work,
    problem_of,
    time_check,
    wider_variants,
    wider_words,
)
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError, PlanningWarning
from ilp_planner.problem.variations import first_goal_only
from ilp_planner.solver.search import find_plan
from ilp_planner.solver.starting import Search


def widen(
    request: Request, catalog: Catalog, problem: Problem, search: Search, starts: Sequence[Plan]
) -> tuple[Catalog, list[Plan]]:
    """Returns the catalog with the wider options, and the best plan found on the way there.

    `problem` is that of the catalog as given. It is searched first, to give the others a start.
    """
    plans = _search_roughly(problem, search, starts, TUNING.default_options_share)
    for grid in TUNING.cache_grids if request.space.cache_sizes else [()]:
        words, factors = wider_words(request, grid), everywhere(catalog.model, grid)
        most_work = _most_work(search, has_coarser=grid in TUNING.cache_grids[:-1])
        if wider := _extended(request, catalog, search, factors, words, most_work):
            break
    else:
        warnings.warn(
            f"{'The default work' if search.is_untimed else 'timeout_seconds'} is too short to "
            "price the wider search, so only the default options were searched. Give a longer "
            "timeout_seconds.",
            PlanningWarning,
            stacklevel=2,
        )
        return catalog, plans
    if not grid or not everywhere(wider.model, grid):
        return wider, plans
    problem = problem_of(request, wider)
    plans = _search_roughly(problem, search, plans, TUNING.coarse_grid_share)
    if plans and (finer := refined(problem, plans[0], grid, TUNING.grid_subdivisions)):
        words = ["finer factors around those chosen"]
        return _extended(request, wider, search, finer, words, _most_work(search)) or wider, plans
    return wider, plans


def _search_roughly(
    problem: Problem, search: Search, starts: Sequence[Plan], share: float
) -> list[Plan]:
    share = TUNING.untimed_rough_share if search.is_untimed else share
    try:
        return [find_plan(first_goal_only(problem), search, starts, share, TUNING.rough_gap).plan]
    except (NoPlanError, OutOfTimeError):
        return list(starts)


def _most_work(search: Search, has_coarser: bool = False) -> float:
    """Returns the work that pricing more options may take."""
    stop = search.stop
    if not search.is_untimed:
        spare = stop.work_left * TUNING.wider_pricing_share
    elif has_coarser:
        spare = TUNING.untimed_fine_grid_work
    else:
        spare = max(stop.work, TUNING.untimed_wider_pricing_work)
    return max(spare, stop.work * TUNING.least_wider_pricing_share)


def _extended(
    request: Request,
    catalog: Catalog,
    search: Search,
    factors: Factors,
    words: Sequence[str],
    most_work: float,
) -> Catalog | None:
    """Prices these factors, and the widths if asked. It returns None if that takes too long."""
    model, stop, variants = catalog.model, search.stop, wider_variants(request, catalog, factors)
    with search.log.phase("pricing"):
        distinct = list({id(entry.options): entry for entry in catalog.entries}.values())
        sample = distinct[:: 1 + len(distinct) // TUNING.sampled_tables]
        shards = sum(catalog.cost_model.shards_to_price(v) for e in sample for v in variants(e))
        work = TUNING.work_per_shard_priced * shards * len(distinct) / max(1, len(sample))
        if work > most_work:
            return None
        try:
            wider = extend(catalog, variants, time_check(model, stop))
        except OutOfTimeError:
            return None
    counted = pricing_work(catalog)
    allowance = max(0.0, TUNING.untimed_free_pricing_work - counted)
    search.count_pricing(pricing_work(wider) - counted, allowance)
    return replace(wider, covers=(*catalog.covers, *words))
