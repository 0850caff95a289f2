"""Searches other column widths and cache factors too, in steps from the default options."""

import math
from collections.abc import Sequence
from dataclasses import replace

from ilp_planner.adapter.price.catalog import Catalog, extend
from ilp_planner.adapter.price.widening import (
    Factors,
    everywhere,
    refined,
)
from ilp_planner.analysis.what_if import roughly, what_if
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pricing import (
    problem_of,
    time_check,
    wider_variants,
    wider_words,
)
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.errors import OutOfTimeError
from ilp_planner.solver.starting import Search


def widen(
    request: Request, catalog: Catalog, problem: Problem, search: Search, starts: Sequence[Plan]
) -> tuple[Catalog, list[Plan]]:
    """Returns the catalog with the wider options, and the best plan found on the way there.

    `problem` is that of the catalog as given. It is searched first, to give the others a start.
    """
    plans = _search_roughly(problem, search, starts)
    grid = _finest_grid(request, catalog) if request.space.cache_sizes else ()
    factors = everywhere(catalog.model, grid)
    wider = _extended(request, catalog, search, factors, wider_words(request, grid))
    if not grid or not factors or wider.untried:
        return wider, plans
    problem = problem_of(request, wider)
    plans = _search_roughly(problem, search, plans)
    if plans and (finer := refined(problem, plans[0], grid, TUNING.grid_subdivisions)):
        wider = _extended(request, wider, search, finer, ["finer factors around those chosen"])
    return wider, plans


def _search_roughly(problem: Problem, search: Search, starts: Sequence[Plan]) -> list[Plan]:
    stop = search.stop.step(search.stop.work * TUNING.preliminary_share)
    with search.log.phase("search"):
        result = what_if(problem, stop, starts=starts, options=roughly(search.options)).result
    return [result.placements] if result else list(starts)


def _finest_grid(request: Request, catalog: Catalog) -> Sequence[float]:
    """The work of pricing a grid is estimated from a sample of the tables."""
    distinct = list({id(entry.options): entry for entry in catalog.entries}.values())
    sample = distinct[:: 1 + math.isqrt(len(distinct))]
    for grid in TUNING.cache_grids:
        variants = wider_variants(request, catalog, everywhere(catalog.model, grid))
        shards = sum(catalog.cost_model.shards_to_price(v) for e in sample for v in variants(e))
        work = TUNING.work_per_shard_priced * shards * len(distinct) / max(1, len(sample))
        if work <= TUNING.most_pricing_work:
            break
    return grid


def _extended(
    request: Request, catalog: Catalog, search: Search, factors: Factors, words: Sequence[str]
) -> Catalog:
    """Prices these factors, and the widths if asked. Past the deadline, they stay untried."""
    variants = wider_variants(request, catalog, factors)
    with search.log.phase("pricing"):
        try:
            wider = extend(catalog, variants, time_check(catalog.model, search.stop))
        except OutOfTimeError:
            return replace(catalog, untried=tuple(words))
    return replace(wider, covers=(*catalog.covers, *words))
