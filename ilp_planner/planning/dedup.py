"""Says what a plan would gain if its sequence tables sent only their distinct ids."""

from collections.abc import Iterator
from dataclasses import replace

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.price.variants import Variant, split_of_option
from ilp_planner.adapter.read.model import ModelTable
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.planning.parameters import TUNING
from ilp_planner.problem.data import Placement, Table, device_tier
from ilp_planner.problem.goals import MAX_RANK, STEP_TIME, goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import Objective
from ilp_planner.wording import format_bytes, format_list


def _with_dedup(table: ModelTable) -> ModelTable:
    return replace(table, demand=replace(table.demand, index_dedup=True))


def gain_of_dedup(
    catalog: Catalog, result: PlanResult, profile: MachineProfile | None
) -> Iterator[str]:
    """Prices the same placements again, so a new plan would gain at least as much."""
    tables: list[Table] = []
    names = [entry.table.facts.full_name for entry in catalog.entries if entry.table.could_dedup]
    if not names or catalog.model.device != "cuda":
        return
    for entry, (table, option, _) in zip(catalog.entries, result.choices(), strict=True):
        if entry.table.could_dedup:
            split = split_of_option(option)
            factor = option.cache_factor if option.states_cache_factor else None
            variant = Variant(entry.offer_as(option), split, factor)
            (option,) = catalog.cost_model.price(_with_dedup(entry.table), [variant])
        runs = tuple(replace(run, budget_loads=()) for run in option.runs)
        tables.append(replace(table, options=(replace(option, runs=runs),), stay=None))
    problem, plan = result.problem, tuple(Placement(0, at.ranks) for at in result.placements)
    changed = replace(problem, tables=tuple(tables), budgets=(), objective=Objective())
    goal = goal_named(result.goal)
    goal = goal if goal.is_time else STEP_TIME if problem.step_model else MAX_RANK
    both = PlanLoads(problem, result.placements), PlanLoads(changed, plan)
    times = [loads.value(goal, optional_costs=False) for loads in both]
    field = f"{device_tier(problem.device)}_bytes"
    sizes = [loads.per_rank(loads.runs[field]).max() for loads in both]
    is_priced = goal is STEP_TIME and profile and profile.step.dedup_ns_per_id
    caveat = "" if is_priced else " That leaves out the time to find the distinct ids."
    if any(after < before * (1 - TUNING.notable_dedup_gain) for before, after in (times, sizes)):
        yield (
            f"Batches repeat ids of {format_list(names)}. With use_index_dedup=True in the "
            f"EmbeddingCollectionSharder, or --index-dedup, this plan's {goal.name} would fall "
            f"from {goal.format(times[0])} to {goal.format(times[1])}, and its fullest rank's "
            f"shards from {format_bytes(sizes[0])} to {format_bytes(sizes[1])}.{caveat}"
        )
