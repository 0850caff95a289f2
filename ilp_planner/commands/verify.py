"""`verify --tables`, which checks a saved plan's layout against tables that have changed."""

import warnings
from dataclasses import replace
from typing import TYPE_CHECKING

from ilp_planner.analysis.growth import growth_left
from ilp_planner.analysis.repricing import repriced
from ilp_planner.analysis.verification import Sizes, Verdict, on_job_devices, verdict_of
from ilp_planner.commands.earlier import with_saved_settings
from ilp_planner.commands.settings import DEFAULT_GOALS, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.files.profiles import PRESETS, ProfileLike
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.assumptions import batch_size_of, recomputed_in
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import (
    Capacity,
    Placement,
    Plan,
    Problem,
    choices_of,
    device_tier,
)
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import InvalidInputError, PlanningWarning
from ilp_planner.problem.matching import match_tables
from ilp_planner.problem.own_batch import with_own_batch
from ilp_planner.problem.rating import rate_plan
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.variations import fixed_reserve_bytes, with_objective
from ilp_planner.problem.wording import format_bytes, format_list

if TYPE_CHECKING:
    from ilp_planner.planning.request import Request


def verify_tables(
    path: PathLike,
    tables: Source,
    *,
    batch_size: int | None = None,
    optimizer: str | None = None,
    hbm_bytes: Sizes = None,
    ddr_bytes: Sizes = None,
    ssd_bytes: Sizes = None,
    profile: ProfileLike | None = None,
) -> Verdict:
    """Says whether the plan's layout holds these tables, and how much they may still grow.

    Each table keeps its sharding type, its kernel and its ranks. The batch size, the devices and
    what a table list leaves unsaid are the plan's. The other arguments are `verify_plan`'s.
    """
    saved = load_plan(path)
    base = on_job_devices(saved.problem, hbm=hbm_bytes, ddr=ddr_bytes, ssd=ssd_bytes)
    with reporting_any_failure():
        request = _request(base, tables, batch_size, optimizer)
        from ilp_planner.planning.what_if import meta_copy, with_all_weights

        problem, plan, faults = _price_layout(saved, base, request)
        if plan is None:
            return rate_plan(base, None, faults).extended(Verdict)
        twice = with_all_weights(request, lambda weight: meta_copy(weight, times_rows=2))
        doubled, doubled_plan, _ = _price_layout(saved, base, twice)
    kernels = [option.kernel for _, option, _ in choices_of(problem, plan)]
    problem = repriced(problem, profile or _preset_of(base), kernels)
    objective, steps = base.objective, problem.step_model
    if steps or not base.step_model:
        problem = replace(problem, objective=objective)
    else:
        problem = with_objective(
            problem,
            limits={goal: most for goal, most in objective.limits.items() if goal != "step_time"},
        )
        _warn(f"The step is not predicted. For that, give --profile: {base.step_model.profile}.")
    rating = rate_plan(problem, plan, faults + find_faults(problem, plan))
    growth = growth_left(problem, plan, doubled, doubled_plan) if plan and doubled_plan else None
    return replace(verdict_of(rating, problem, plan), growth=growth)


def _warn(words: str) -> None:
    warnings.warn(words, PlanningWarning, stacklevel=4)


def _preset_of(problem: Problem) -> str | None:
    name = problem.step_model.profile if problem.step_model else None
    return name if name in PRESETS else None


def _request(base: Problem, source: Source, batch: int | None, optimizer: str | None) -> "Request":
    """Returns a request for the new tables on the plan's cluster. Its capacities do not count."""
    batch, conditions = batch_size_of(base) if batch is None else batch, base.conditions
    if batch is None:
        raise InvalidInputError(
            "This plan's file does not say its batch size. Give --batch-size, and --optimizer for "
            "tables that name none."
        )
    if conditions is None:
        _warn("This plan's file does not say its bandwidths, so times are for TorchRec's defaults.")
    elif batch > conditions.batch_size and (
        conditions.traced_batch_bytes or not conditions.reserved_for_ids
    ):
        _refuse_fixed_reserve(base, conditions.batch_size, batch)
    # Only the tables are priced again, so the plan's rules, goals and groups are left out.
    bare = replace(
        base, objective=Objective(), rules=PlacementRules(), step_model=None, replicas=None
    )
    hbm = None if base.device == "cpu" else "1000TiB"
    given = Setup(
        hbm=hbm,
        batch_size=batch,
        optimizer=optimizer,
        ranks_per_host=base.ranks_per_host,
        ascend_range=False,
    )
    setup = with_saved_settings(given, bare)
    return load_workload(source, setup, DEFAULT_GOALS, earlier=bare).request


def _refuse_fixed_reserve(base: Problem, planned: int, batch: int) -> None:
    """Such a reserve may be for traced activations, which grow with the batch."""
    if size := min(fixed_reserve_bytes(base, rank) for rank in base.ranks):
        raise InvalidInputError(
            f"The plan reserves {format_bytes(size)} of each rank at a batch of {planned:,}, and "
            f"its file cannot say what {batch:,} needs. Run `plan` at that batch size with "
            "--previous and --objective moved_bytes. If nothing moves, the layout holds."
        )


def _price_layout(
    saved: PlanResult, base: Problem, request: "Request"
) -> tuple[Problem, Plan | None, list[str]]:
    """Returns `base` with the request's tables, each with one option: the saved one, stretched.

    The faults are those of single tables. The plan is None if the tables do not match.
    """
    from ilp_planner.adapter.price.buffers import own_batch_bytes, step_of
    from ilp_planner.adapter.read.reserved import reserved_in
    from ilp_planner.planning.growth import price_stretched
    from ilp_planner.planning.pricing import catalog_of, problem_of

    catalog = catalog_of(request)
    fresh, shardings = problem_of(request, catalog), shardings_of(saved)
    keys = _keys_in(fresh, base)
    priced = price_stretched(catalog, fresh, {keys[key]: one for key, one in shardings.items()})
    if priced.plan is None or len(fresh.tables) != len(base.tables):
        return base, None, [fault for fault in priced.faults if not fault.startswith("rank ")]
    chosen = {(t.module, t.name): (t, o) for t, o, _ in choices_of(priced.problem, priced.plan)}
    tables = []
    for old in base.tables:
        table, option = chosen[keys[old.module, old.name]]
        tables.append(replace(table, module=old.module, options=(option,), settings=old.settings))
    model, reserved = catalog.model, reserved_in(base)
    reserved = replace(reserved, for_ids=reserved.for_ids and model.reserved.for_ids)
    own = own_batch_bytes([step_of(table, model) for table in model.tables], reserved)
    roomed = replace(base, ranks=_with_room_for_ids(base, model.reserved.for_ids))
    problem = replace(
        base,
        tables=tuple(tables),
        ranks=with_own_batch(roomed, own),
        objective=fresh.objective,
        budgets=(),
        step_model=None,
        conditions=fresh.conditions and replace(fresh.conditions, recomputed=recomputed_in(base)),
    )
    plan = tuple(Placement(0, at.ranks) for at in saved.placements)
    return problem, plan, [fault for fault in priced.faults if fault.startswith("table ")]


def _keys_in(fresh: Problem, base: Problem) -> dict[tuple[str, str], tuple[str, str]]:
    """Finds each saved table among the fresh ones: at the same path, or else by its name alone."""
    saved = dict.fromkeys((table.module, table.name) for table in base.tables)
    matched = match_tables(saved, {(table.module, table.name): table.dim for table in fresh.tables})
    found = {key: matched.get(key, key) for key in saved}
    if moved := sorted({old[0] for old, new in found.items() if old != new}):
        _warn(
            f"The plan's tables are in {format_list(moved)}, so it was made from another model. "
            "They are matched by name, and priced without that model's sharders and constraints. "
            "To have those, give its factory as --tables."
        )
    return found


def _with_room_for_ids(base: Problem, size: int) -> tuple[Capacity, ...]:
    """TorchRec's default reservation grows with the ids of a batch, and others do not."""
    tier, ranks = device_tier(base.device), []
    for rank in base.ranks:
        free, reserved = getattr(rank, f"{tier}_bytes"), getattr(rank, f"reserved_{tier}_bytes")
        if base.conditions:
            more = base.conditions.reserved_for_ids and size - base.conditions.reserved_for_ids
        else:
            more = max(0, size - fixed_reserve_bytes(base, rank))
        more = min(more, free)
        changes = {f"{tier}_bytes": free - more, f"reserved_{tier}_bytes": reserved + more}
        ranks.append(replace(rank, **changes))
    return tuple(ranks)
