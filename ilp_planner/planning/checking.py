"""Checks any plan that we did not just make, by pricing it as ours are priced.

That is a saved plan, the stock planner's, a proposer's, a callback's, or one given to `evaluate`.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import runtime
from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.price.shared_caches import shared_cache_bytes
from ilp_planner.adapter.price.variants import CACHING_KERNELS, Variant, split_of, with_cache_factor
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.adapter.training import change_of_training
from ilp_planner.problem.budgets import Budget, with_budgets
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import LAYOUT_OF_TYPE, Option, Placement, Plan, Problem, choices_of
from ilp_planner.problem.diff import Shardings, TableSharding, shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.layouts import shard_boxes
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import Rating, rating_of
from ilp_planner.wording import format_apart


@dataclass(frozen=True)
class CheckedPlan:
    """A plan in our form, with its faults.

    Attributes:
        problem: It has the plan's options as well as its own.
        plan: It is None if the plan does not match the model or the ranks.
        table_faults: Those of the `faults` that hold on any devices, and under any rules.
    """

    problem: Problem
    plan: Plan | None
    faults: list[str]
    table_faults: list[str]

    @property
    def valid_plans(self) -> list[Plan]:
        """The plan if it is valid, for a search to start from."""
        return [self.plan] if self.plan is not None and not self.faults else []


def check_plan(
    catalog: Catalog,
    problem: Problem,
    given: ShardingPlan | Shardings,
    budgets: Sequence[Budget] = (),
) -> CheckedPlan:
    """The plan may use any options. `problem` is the catalog's, and has these `budgets`."""
    shardings = given if isinstance(given, Mapping) else shardings_of(given)
    problem = with_budgets(problem, ())
    keys = {
        (path, table.facts.name)
        for table in catalog.model.tables
        for path in (table.facts.path, *table.facts.other_paths)
    }
    faults = [f"the model has no table {'.'.join(key)}" for key in shardings if key not in keys]
    mismatches = [_mismatch(t, shardings.get(t.facts.key), problem) for t in catalog.model.tables]
    if any(mismatches):
        faults += filter(None, mismatches)
        return CheckedPlan(problem, None, faults, faults)
    tables, plan = [], []
    for entry, table in zip(catalog.entries, problem.tables, strict=True):
        sharding = shardings[entry.table.facts.key]
        option, reasons = _price(catalog, entry.table.under(sharding.settings), sharding, problem)
        if entry.avoided and (failure := entry.avoided.kernels.get(option.kernel)):
            reasons.append(failure)
        faults += [f"table {table.full_name}: {reason}" for reason in reasons]
        same = [i for i, known in enumerate(table.options) if _identity(known) == _identity(option)]
        ranks = sharding.ranks or tuple(range(len(problem.ranks)))
        plan.append(Placement(same[0] if same else len(table.options), ranks))
        tables.append(
            table if same else dataclasses.replace(table, options=(*table.options, option))
        )
    try:
        widened = with_budgets(dataclasses.replace(problem, tables=tuple(tables)), budgets)
    except InvalidInputError as error:
        return CheckedPlan(problem, None, [*faults, str(error).rstrip(".")], faults)
    return CheckedPlan(widened, tuple(plan), faults + find_faults(widened, tuple(plan)), faults)


def rate_as_given(
    catalog: Catalog, checked: CheckedPlan, given: ShardingPlan | Shardings, bound: float | None
) -> Rating:
    """Rates the plan as it would run. Only a plan that we write keeps unlike caches apart."""
    rating = rating_of(checked.problem, checked.plan, checked.faults, bound)
    if checked.plan is None:
        return rating
    rating = with_changes_of_training(rating, catalog.model, checked.problem, checked.plan)
    extras = shared_cache_bytes(
        catalog.model, given if isinstance(given, Mapping) else shardings_of(given)
    )
    loads = PlanLoads(checked.problem, checked.plan).rank_loads()
    used = [load.hbm_bytes + extra for load, extra in zip(loads, extras, strict=True)]
    faults = [
        "rank {} needs {} of HBM, and has {}, since its cached tables of different widths or load "
        "factors share one cache".format(load.rank, *format_apart(size, rank.storage[0]))
        for load, size, rank in zip(loads, used, checked.problem.ranks, strict=True)
        if load.hbm_bytes <= rank.storage[0] < size
    ]
    return dataclasses.replace(rating, peak_hbm_bytes=max(used), faults=(*rating.faults, *faults))


def with_changes_of_training(rating: Rating, model: Model, problem: Problem, plan: Plan) -> Rating:
    chosen = zip(model.tables, choices_of(problem, plan), strict=True)
    names = (t.facts.full_name for t, (_, option, _) in chosen if change_of_training(t, option))
    return dataclasses.replace(rating, changes_training=tuple(names))


def _identity(option: Option) -> tuple[object, ...]:
    return option.sharding_type, option.kernel, option.runs, option.cache_factor


def _mismatch(table: ModelTable, sharding: TableSharding | None, problem: Problem) -> str | None:
    name, shape, world = table.facts.full_name, tuple(table.facts.weight.shape), len(problem.ranks)
    if sharding is None:
        return f"table {name} is not in the plan"
    if sharding.sharding_type not in LAYOUT_OF_TYPE or not table.offers:
        return f"table {name} cannot be {sharding.sharding_type}"
    offer = table.offer(sharding.sharding_type, sharding.kernel)
    is_offered = offer and [tuple(shard.size) for shard in offer.shards] == list(sharding.sizes)
    is_placeholder = is_offered and runtime.is_placeholder(table, split_of(sharding.sizes))
    if sharding.sharding_type != "data_parallel" and sharding.shape != shape and not is_placeholder:
        return f"table {name} has shape {shape}, and the plan is for {sharding.shape}"
    if any(rank is None or not 0 <= rank < world for rank in sharding.ranks):
        return f"table {name} is {sharding}, and the ranks are 0 to {world - 1}"
    return None


def _price(
    catalog: Catalog, table: ModelTable, sharding: TableSharding, problem: Problem
) -> tuple[Option, list[str]]:
    """Returns the table's sharding as a priced option, and any reasons why it is not allowed."""
    kind, kernel = sharding.sharding_type, sharding.kernel
    reasons, offer = [], table.offer(kind, kernel)
    if offer is None:
        offer = with_cache_factor(table.offers[0], None)
        offer.sharding_type, offer.compute_kernel = kind, kernel
        offer.partition_by = get_partition_by_type(kind)
        reasons += _forbidden(table.facts, kind, kernel, problem.device)
    split = split_of(sharding.sizes)
    if kind == "data_parallel":
        rows, dim = table.facts.weight.shape
        split = ((len(sharding.ranks) or len(problem.ranks), rows, dim),)
    factor = sharding.cache_factor if kernel in CACHING_KERNELS else None
    (option,) = catalog.cost_model.price(table, [Variant(offer, split, factor)])
    offsets = tuple(tuple(offset) for _, offset in shard_boxes(option, problem.ranks_per_host))
    if kind != "data_parallel" and offsets != sharding.offsets:
        reasons.append(f"its shards do not tile it as {kind} does")
    reasons += runtime.refusals(table, option, catalog.model.device)
    return runtime.with_ties(table, option, catalog.model.device), reasons


def _forbidden(table: TableFacts, kind: str, kernel: str, device: str) -> list[str]:
    """The enumerator hides some options, such as grid_shard, that are not wrong to use."""
    sharder, constraint = table.sharder, table.constraint
    if kind not in sharder.sharding_types(device) or kernel not in sharder.compute_kernels(
        kind, device
    ):
        return [f"its sharder does not offer {kind} with the {kernel} kernel"]
    if kind not in (constraint.sharding_types or [kind]) or kernel not in (
        constraint.compute_kernels or [kernel]
    ):
        return [f"its constraints do not allow {kind} with the {kernel} kernel"]
    return []
