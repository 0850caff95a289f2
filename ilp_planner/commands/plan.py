"""`plan` and `solve`, and the files that they write."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ilp_planner.analysis.solving import for_steps, solve
from ilp_planner.analysis.what_if import Notify
from ilp_planner.commands.outputs import check_outputs
from ilp_planner.commands.parsing import parse_flags, read_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.files.saved import load_plan, load_problem, save_plan, save_problem
from ilp_planner.files.text import PathLike, keep_copy
from ilp_planner.problem.data import MAX_RANKS, Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError, warn
from ilp_planner.problem.rating import GroupRating
from ilp_planner.problem.replicas import Grouping
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.validation import require_whole
from ilp_planner.solver.progress import ProgressCallback


@dataclass(frozen=True)
class Planned:
    """What `plan` or `solve` found.

    Attributes:
        assumed: The defaults that were used, written as flags.
        execution: The `ModelExecutionPlan`, for a model that came with example inputs.
        groups: The best plan found for each size of sharding group, if groups were asked for.
    """

    result: PlanResult
    assumed: tuple[str, ...]
    execution: Any = None
    groups: tuple[GroupRating, ...] = ()


def plan_tables(
    source: Source,
    setup: Setup,
    goals: Goals = DEFAULT_GOALS,
    *,
    export_problem: PathLike | None = None,
    on_progress: ProgressCallback | None = None,
    group_size: int | str | None = None,
    sync_every: int | None = None,
    group_layout: str | None = None,
) -> Planned:
    """Plans a table list or a model. Each keyword but `on_progress` is a flag of `plan`.

    Without sharding groups, `export_problem` is written even if there is no plan.
    """
    check_outputs(source, {"--export-problem": export_problem}, setup.previous, setup.profile)
    spec = read_flags(setup, goals)
    if old := spec.earlier and spec.earlier.replicas:
        divides = (spec.ranks or 0) % old.group_size == 0
        group_size = group_size or (old.group_size if divides else "auto")
        sync_every = old.sync_every if sync_every is None else sync_every
        group_layout = group_layout or old.layout
    grouping = _grouping(group_size, sync_every, group_layout)
    workload = load_workload(source, spec, on_progress)
    from ilp_planner.planning.offline import plan_workload
    from ilp_planner.planning.pricing import build_problem

    def on_device(problem: Problem) -> Problem:  # An NPU is priced as a `cuda` device.
        return replace(problem, device=spec.preset.kind)

    try:
        with reporting_any_failure():
            planned, execution, assumed = plan_workload(workload, grouping)
    except NoPlanError as error:
        if export_problem and error.diagnosis and not grouping:
            save_problem(on_device(build_problem(workload.request)), export_problem)
        raise
    warn(*planned.findings)
    result = replace(planned.result, problem=on_device(planned.result.problem))
    if export_problem:
        save_problem(result.problem, export_problem)
    return Planned(result, assumed, execution, planned.groups)


def _grouping(
    size: int | str | None, sync_every: int | None, layout: str | None
) -> Grouping | None:
    if size is None:
        if sync_every is not None or layout is not None:
            raise InvalidInputError("--sync-every and --group-layout need --group-size.")
        return None
    words = str(size).strip().lower()
    if words != "auto" and not (words.isdecimal() and 1 <= int(words) <= MAX_RANKS):
        raise InvalidInputError(f"--group-size {size!r} is not a number of ranks, or auto.")
    if layout not in (None, "strided", "contiguous"):
        raise InvalidInputError(f"--group-layout {layout!r} is not strided or contiguous.")
    require_whole("--sync-every", 1 if sync_every is None else sync_every, 1, 2**31)
    return Grouping(
        None if words == "auto" else int(words), sync_every or 1, layout == "contiguous"
    )


def solve_file(
    path: PathLike,
    goals: Goals,
    on_progress: ProgressCallback | None = None,
    profile: str | None = None,
) -> Planned:
    """Solves a saved problem. The goals that are given take the place of its own."""
    spec, problem = parse_flags(Setup(), goals), load_problem(path)
    own = for_steps(problem.objective) if profile else problem.objective
    if "minimize" in spec.goal_changes:  # Prefetching is counted only along with the default goal.
        later = own.then and [goal for goal in own.then if goal != spec.goal_changes["minimize"]]
        own = replace(own, then=later, prefetch=False)
    result = solve(
        problem,
        objective=replace(own, **spec.goal_changes),
        timeout_seconds=spec.timeout_seconds,
        solver=spec.solver,
        on_progress=on_progress,
        profile=profile,
    )
    return Planned(result, ())


def _is_for_another_job(path: PathLike, problem: Problem) -> bool:
    """Whether the file holds something that a plan of this problem is no new version of."""
    if not (os.path.isfile(path) and os.path.getsize(path)):
        return False
    try:
        old = load_plan(path).problem
    except InvalidInputError:
        return True
    names = {table.name for table in problem.tables}
    return len(old.ranks) != len(problem.ranks) or any(t.name not in names for t in old.tables)


def save_outputs(planned: Planned, plan: str | None, report: str | None, notify: Notify) -> None:
    if plan:
        if _is_for_another_job(plan, planned.result.problem):
            warn(f"{plan} was for other ranks or tables, so it is kept as {keep_copy(plan)}.")
        save_plan(planned.result, plan)
    if report:
        from ilp_planner.report.html import render_report, write_page  # Matplotlib is slow.

        notify("writing the report")
        write_page(report, render_report(planned.result, planned.execution, planned.groups))
