"""From a request to its priced options, and from those to a `Problem`."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from torchrec.distributed.planner.types import PlannerError

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import (
    Catalog,
    CheckTime,
    Entry,
    conditions_of,
    extend,
    price_offers,
    to_problem,
)
from ilp_planner.adapter.price.variants import Variant
from ilp_planner.adapter.price.widening import (
    Factors,
    balancing_widths,
    everywhere,
    legal_widths,
    new_variants,
)
from ilp_planner.adapter.read.dense_optimizer import name_of
from ilp_planner.adapter.read.model import Model, read_model
from ilp_planner.costs.replicas import for_one_group
from ilp_planner.planning.garbage import collecting_rarely
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.replanning import (
    in_model,
    loading_checkpoints,
    previous_variants,
    with_moves,
)
from ilp_planner.planning.request import Request
from ilp_planner.problem.budgets import with_budgets
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError
from ilp_planner.problem.variations import with_options
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list, plural


def price_model(request: Request, model: Model, stop: StoppingRule | None = None) -> Catalog:
    """Prices the enumerator's options, and those that the previous plan used."""
    if request.objective.input_dist and not compat.HAS_INPUT_DIST:
        raise InvalidInputError("Objective(input_dist=True) needs TorchRec 1.5 or later.")
    check_time = time_check(model, stop) if stop else None
    profile = request.profile and for_one_group(request.profile, request.replicas)
    estimators = request.estimators(model, request.space)
    catalog = price_offers(model, estimators, profile, check_time, request.cost_model)
    if any(balancing_widths(model, table) for table in model.tables):
        catalog = _with_balancing_widths(request, catalog, check_time)
    return with_previous_options(request, catalog, check_time)


def with_previous_options(
    request: Request, catalog: Catalog, check_time: CheckTime | None = None
) -> Catalog:
    if request.previous is None:
        return catalog
    return extend(catalog, previous_variants(request, catalog), check_time)


def _with_balancing_widths(
    request: Request, catalog: Catalog, check_time: CheckTime | None
) -> Catalog:
    def variants(entry: Entry) -> list[Variant]:
        widths = balancing_widths(catalog.model, entry.table)
        return new_variants(catalog.model, entry, widths, {}, request.objective) if widths else []

    words = "more column widths for sequence tables with uneven rows"
    return replace(extend(catalog, variants, check_time), covers=(*catalog.covers, words))


def time_check(model: Model, stop: StoppingRule) -> CheckTime:
    return partial(check_pricing_time, stop, len(model.facts))


def check_pricing_time(stop: StoppingRule, tables: int) -> None:
    if stop.deadline.has_passed():
        raise stop.deadline.error(f"pricing {plural(tables, 'table')}")


def problem_of(request: Request, catalog: Catalog) -> Problem:
    model, own = catalog.model, request.cost_model
    dense_optimizer = request.dense_optimizer or model.reserved.traced.optimizer or ""
    conditions = replace(
        conditions_of(model),
        device_name=request.device_name,
        dtype=request.dtype,
        dense_optimizer=name_of(dense_optimizer),
        cost_model="" if own is None else getattr(own, "__name__", type(own).__name__),
        **vars(request.space),
    )
    previous = None if request.previous is None else in_model(request.previous, model)
    problem = to_problem(
        catalog,
        request.objective,
        request.rules,
        previous,
        replicas=request.replicas,
        conditions=conditions,
    )
    if request.ascend_range:
        words = f"{problem.search_space}, within Rec SDK Torch's range"
        problem = replace(problem, search_space=words)
    if previous is not None:
        problem = with_moves(problem, previous)
        if request.keep_checkpoints:
            problem = loading_checkpoints(problem, previous, model)
    if request.by_shard_model:
        problem = _sharding_some_table(problem)
    return with_budgets(problem, request.budgets)


def _sharding_some_table(problem: Problem) -> Problem:
    """Only a sharded table can show in a checkpoint that `shard_model` ran the job."""
    kinds = [{option.kernel == "dense" for option in table.options} for table in problem.tables]
    free = [table for table, some in zip(problem.tables, kinds, strict=True) if len(some) > 1]
    if {False} in kinds or not free:
        return problem
    largest = max(free, key=lambda table: table.weight_bytes)
    problem = with_options(problem, lambda t, option: t is not largest or option.kernel != "dense")
    return replace(problem, search_space=f"{problem.search_space}, with the largest table sharded")


@collecting_rarely()
def catalog_of(request: Request) -> Catalog:
    """Reads and prices the model, with no limit on time."""
    return price_model(request, read_model(request))


def wider_variants(
    request: Request, catalog: Catalog, factors: Factors
) -> Callable[[Entry], list[Variant]]:
    """Returns what lists a table's options at these factors, and at other widths if asked."""

    def variants(entry: Entry) -> list[Variant]:
        widths = legal_widths(entry.table.facts) if request.space.column_widths else ()
        return new_variants(catalog.model, entry, widths, factors, request.objective)

    return variants


def wider_words(request: Request, grid: Sequence[float]) -> list[str]:
    words = ["every legal column width"] if request.space.column_widths else []
    return words + ([f"cache factors {format_list(grid, 20)}"] if grid else [])


def full_catalog(request: Request) -> Catalog:
    """Returns the catalog with every option that the request asks for, and no limit on time.

    Cache factors are those of the finest grid. Only a search can add the steps between them.
    """
    catalog = catalog_of(request)
    if request.is_widened:
        grid = TUNING.cache_grids[0] if request.space.cache_sizes else ()
        wider = extend(catalog, wider_variants(request, catalog, everywhere(catalog.model, grid)))
        catalog = replace(wider, covers=(*catalog.covers, *wider_words(request, grid)))
    return catalog


def build_problem(request: Request) -> Problem:
    return problem_of(request, full_catalog(request))


def reprice(changed: Request, stop: StoppingRule | None = None) -> Problem:
    """Builds the problem of a changed request, for `what_if`. That counts as work in `stop`."""
    try:
        problem = build_problem(changed)
    except PlannerError as error:  # The reservation takes all of the memory.
        raise NoPlanError(str(error)) from error
    if stop:
        stop.count(TUNING.work_per_table_priced * len(problem.tables))
    return problem
