"""Holds a saved plan's layout against a model as it is now, on the saved plan's own devices."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from ilp_planner.adapter.price.buffers import own_batch_bytes, step_of
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.read.reserved import reserved_in
from ilp_planner.adapter.risks import other_training
from ilp_planner.analysis.growth import growth_left
from ilp_planner.analysis.repricing import repriced
from ilp_planner.analysis.verification import Verdict, verdict_of
from ilp_planner.files.profiles import PRESETS, ProfileLike
from ilp_planner.planning.changes import with_twice_the_rows
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.growth import stretched
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import (
    Capacity,
    Placement,
    Plan,
    Problem,
    choices_of,
    chosen_kernels,
    device_tier,
)
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.matching import Key, match_tables
from ilp_planner.problem.own_batch import with_own_batch
from ilp_planner.problem.priced_for import recomputed_in
from ilp_planner.problem.rating import rating_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.variations import fixed_reserve_bytes, with_objective
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class CheckedLayout:
    """A saved plan, priced again. `find_faults` says whether it fits.

    Attributes:
        problem: Each table has one option: the saved one, at the table's size now.
        plan: It is None if the tables do not match.
        table_faults: Those that hold on any devices.
    """

    problem: Problem
    plan: Plan | None
    table_faults: list[str]
    findings: list[str]


def check_layout(saved: PlanResult, base: Problem, request: Request) -> CheckedLayout:
    """`base` is the saved problem on the devices to check. The request's devices do not count."""
    catalog = catalog_of(request)
    fresh = problem_of(request, catalog)
    own_keys = dict.fromkeys((table.module, table.name) for table in base.tables)
    keys = match_tables(own_keys, {(t.module, t.name): t.dim for t in fresh.tables})
    shardings = {keys.get(key, key): one for key, one in shardings_of(saved).items()}
    checked = check_plan(catalog, fresh, stretched(shardings, fresh))
    known = {(path, t.name) for t in fresh.tables for path in (t.module, *t.other_paths)}
    if checked.plan is None or not known.issuperset(shardings):
        return CheckedLayout(base, None, checked.table_faults, list(_other_paths(keys)))

    chosen = {(t.module, t.name): (t, o) for t, o, _ in choices_of(checked.problem, checked.plan)}
    tables = []
    for key, (old, old_option, _) in zip(shardings, saved.choices(), strict=True):
        table, option = chosen.get(key, (old, old_option))  # It may be a module's second path.
        tables.append(replace(table, module=old.module, options=(option,), settings=old.settings))
    problem = replace(
        base,
        tables=tuple(tables),
        ranks=_room_for(catalog.model, base),
        objective=fresh.objective,
        budgets=(),
        step_model=None,
        conditions=fresh.conditions and replace(fresh.conditions, recomputed=recomputed_in(base)),
    )
    plan = tuple(Placement(0, at.ranks) for at in saved.placements)
    findings = [*_other_paths(keys), *other_training(catalog.model, shardings, saved)]
    return CheckedLayout(problem, plan, checked.table_faults, findings)


def verify_layout(
    saved: PlanResult, base: Problem, request: Request, profile: ProfileLike | None
) -> tuple[Verdict, list[str]]:
    """Also rates the layout under the saved goals, and says how much its tables may still grow."""
    now = check_layout(saved, base, request)
    if now.plan is None:
        return rating_of(base, None, now.table_faults).extended(Verdict), now.findings
    twice = with_twice_the_rows(request)
    doubled, findings = check_layout(saved, base, twice), list(now.findings)
    problem = repriced(
        now.problem, profile or _preset_of(base), chosen_kernels(now.problem, now.plan)
    )
    if problem.step_model or not base.step_model:
        problem = replace(problem, objective=base.objective)
    else:
        limits = {goal: n for goal, n in base.objective.limits.items() if goal != STEP_TIME.name}
        problem = with_objective(problem, limits=limits)
        name = base.step_model.profile
        findings.append(f"The step is not predicted. For that, give --profile: {name}.")
    faults = now.table_faults + find_faults(problem, now.plan)
    verdict = verdict_of(rating_of(problem, now.plan, faults), problem, now.plan)
    if now.plan and doubled.plan:
        growth = growth_left(problem, now.plan, doubled.problem, doubled.plan)
        verdict = replace(verdict, growth=growth)
    return verdict, findings


def _preset_of(problem: Problem) -> str | None:
    name = problem.step_model.profile if problem.step_model else None
    return name if name in PRESETS else None


def _other_paths(keys: Mapping[Key, Key]) -> Iterator[str]:
    if moved := sorted({old[0] for old, new in keys.items() if old != new}):
        yield (
            f"The plan's tables are in {format_list(moved)}, so it was made from another model. "
            "They are matched by name, and priced without that model's sharders and constraints. "
            "To have those, give its factory as --tables."
        )


def _room_for(model: Model, base: Problem) -> tuple[Capacity, ...]:
    """Returns the saved ranks, with what this model's batch takes of each."""
    reserved = reserved_in(base)
    if for_ids := model.reserved.for_ids:
        reserved = replace(reserved, for_ids=reserved.for_ids and for_ids)
        base = replace(base, ranks=_with_room_for_ids(base, for_ids))
    steps = [step_of(table, model) for table in model.tables]
    return with_own_batch(base, own_batch_bytes(steps, reserved))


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
