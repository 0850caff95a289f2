"""`plan` and `solve`, and the files that they write."""

import os
from dataclasses import dataclass, replace
from typing import Any

from ilp_planner.analysis.solving import for_steps, solve
from ilp_planner.analysis.what_if import Notify
from ilp_planner.commands.outputs import check_outputs, save_page
from ilp_planner.commands.parsing import parse_flags, read_flags
from ilp_planner.commands.running import rate_job, warn_if_overfull
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.describe.answer import RUNS_NOW
from ilp_planner.files.running import read_running_job
from ilp_planner.files.saved import load_plan, load_problem, save_plan, save_problem
from ilp_planner.files.text import PathLike, keep_copy
from ilp_planner.problem.data import MAX_RANKS, Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError, warn
from ilp_planner.problem.rating import GroupRating, Rating
from ilp_planner.problem.replicas import Grouping
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.validation import require_whole
from ilp_planner.solver.progress import ProgressCallback
from ilp_planner.spec.running import WHAT_NO_LOG_SHOWS


@dataclass(frozen=True)
class Planned:
    """What `plan` or `solve` found.

    Attributes:
        assumed: The defaults that were used, written as flags.
        execution: The `ModelExecutionPlan`, for a model that came with example inputs.
        groups: The best plan found for each size of sharding group, if groups were asked for.
        running: The rating of the plan that runs now, if the input was a log or a checkpoint
            of as many ranks.
    """

    result: PlanResult
    assumed: tuple[str, ...]
    execution: Any = None
    groups: tuple[GroupRating, ...] = ()
    running: Rating | None = None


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
    """Plans a table list, a log, a checkpoint or a model. Its keywords are flags of `plan`.

    Without sharding groups, `export_problem` is written even if there is no plan.
    """
    check_outputs(source, {"--export-problem": export_problem}, setup.previous, setup.profile)
    spec = read_flags(setup, goals, read_running_job(source))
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
        if spec.running:
            raise NoPlanError(f"{error}\n{WHAT_NO_LOG_SHOWS}", error.diagnosis) from None
        raise
    warn(*planned.findings)
    result = replace(planned.result, problem=on_device(planned.result.problem))
    if export_problem:
        save_problem(result.problem, export_problem)
    running = None
    job = spec.running if spec.running and spec.running.ranks == spec.ranks else None
    if job and grouping:
        running = rate_job(job, setup, goals).rating
    elif job:
        from ilp_planner.planning.running import rate_running

        priced = planned.request, planned.catalog, planned.result.problem
        warn_if_overfull(running := rate_running(RUNS_NOW, job.shardings, *priced))
    return Planned(result, assumed, execution, planned.groups, running)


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
    save_page(planned, report, notify)
