"""What a job starts from, and whether its saved plan can run again. This runs on rank 0."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from torchrec.distributed.planner.constants import BATCH_SIZE
from torchrec.distributed.planner.types import Topology
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.analysis.what_if import any_plan
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.profiles import as_profile
from ilp_planner.files.text import PathLike
from ilp_planner.integration.loader import offered_by
from ilp_planner.integration.planner import ILPShardingPlanner, deliver
from ilp_planner.measure.calibration import cluster_of
from ilp_planner.planning.checking import CheckedPlan, check_plan
from ilp_planner.planning.pipeline import PlannedModel, finish, plan_model
from ilp_planner.planning.pricing import catalog_of, problem_of
from ilp_planner.planning.replanning import loading_checkpoints
from ilp_planner.planning.request import Request, Saved, search_for
from ilp_planner.planning.restart import other_shape
from ilp_planner.planning.solving import Solved
from ilp_planner.problem.data import choices_of
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.job_record import Inherited
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import Objective
from ilp_planner.sharding.earlier import EarlierJob, earlier_of_plan, read_earlier
from ilp_planner.sharding.folder import PLAN_FILE, Folder, open_folder
from ilp_planner.sharding.inputs import JobInputs
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.sharding.progress import say
from ilp_planner.sharding.rivals import run_stock_within
from ilp_planner.solver.search import Solution
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class Start:
    """All that a job finds when it starts.

    Attributes:
        saved, saved_job: The plan in its folder, or else its loader's, and how that one ran.
        earlier: The job whose state must load, which is `previous` or else the saved one.
        profile: The user's, or else the folder's if that is of this cluster.
    """

    folder: Folder
    saved: Saved | None
    saved_job: EarlierJob | None
    earlier: EarlierJob | None
    profile: MachineProfile | None

    @property
    def inherited(self) -> Inherited:
        return self.earlier.inherited if self.earlier else Inherited()

    def planner(self, inputs: JobInputs, **changes: Any) -> tuple[ILPShardingPlanner, Request]:
        previous = self.earlier.shardings if self.earlier else None
        return inputs.planner(self.inherited, previous, **changes)


def read_start(inputs: JobInputs, path: PathLike | None, previous: Any) -> Start:
    folder, saved = open_folder(path), None
    if folder.path and folder.plan:
        saved = Saved(folder.plan, str(folder.path / PLAN_FILE))
    elif inputs.arguments.get("plan_loader"):
        saved = offered_by(*inputs.planner(Inherited(), None, objective=None))
    saved_job = earlier = (
        earlier_of_plan(saved.plan, inputs.tables, saved.source) if saved else None
    )
    if previous is not None:
        stock_plans, is_told = partial(_stock_plans, inputs), inputs.own_constraints is not None
        earlier = read_earlier(previous, inputs.tables, stock_plans, saved_job, is_told)
        if saved_job:  # Tables may have been added since `previous`.
            earlier = replace(earlier, shardings={**saved_job.shardings, **earlier.shardings})
    is_same_cluster = (
        folder.profile and cluster_of(inputs.job).items() <= folder.profile.measured_on.items()
    )
    profile = as_profile(inputs.arguments.get("profile")) or (
        folder.profile if is_same_cluster else None
    )
    return Start(folder, saved, saved_job, earlier, profile)


def _stock_plans(inputs: JobInputs, ranks: int) -> list[ShardingPlan]:
    """Plans with stock's planner as this job would, and as a job that names no planner does."""
    own = inputs.arguments["topology"]
    host = min(ranks, own.local_world_size)
    like_this_job = Request(
        module=inputs.model,
        sharders=inputs.sharders,
        topology=compat.resized(own, ranks, host, host),
        batch_size=inputs.arguments["batch_size"],
        constraints=inputs.own_constraints or {},
        reservation=None,
    )
    plain = Topology(ranks, own.compute_device, local_world_size=host)
    by_default = replace(like_this_job, topology=plain, batch_size=BATCH_SIZE, constraints={})
    size, seconds = len(inputs.tables), TUNING.stock_seconds_for_checkpoints
    runs = (run_stock_within(request, size, seconds) for request in (like_this_job, by_default))
    return [run.plan for run in runs if run.plan]


def reused_plan(inputs: JobInputs, start: Start) -> PlannedModel | None:
    """Returns the saved plan if it still fits. If it is clear that no plan does, it raises.

    Neither needs a profile, so a job that cannot run is told so before it calibrates.
    """
    objective = inputs.arguments.get("objective") or Objective()
    if start.profile is None:
        limits = {goal: most for goal, most in objective.limits.items() if goal != STEP_TIME.name}
        objective = Objective(limits=limits)
    planner, request = start.planner(inputs, profile=start.profile, objective=objective)
    catalog, search = catalog_of(request), search_for(request)
    problem = problem_of(request, catalog)
    if start.saved and start.saved_job:
        checked = check_plan(catalog, problem, start.saved_job.shardings, request.budgets)
        if not (changes := _changes_since(start, request, catalog, checked)):
            assert checked.plan is not None
            solution = Solution(checked.problem, checked.plan, 0.0)
            planned = finish(Solved(request, catalog, solution, is_reused=True), search)
            deliver(planner, planned)
            return planned
        say(f"The plan in {start.saved.source} is out of date: {format_list(changes, 3)}.")
    start.folder.check_writable()
    if not request.is_widened and any_plan(problem, search.stop).rating.outcome == "no_plan":
        plan_model(request, search_for(request))  # This raises, with the conflict and its fixes.
    return None


def _changes_since(
    start: Start, request: Request, catalog: Catalog, checked: CheckedPlan
) -> list[str]:
    """Lists why the saved plan cannot run as it is."""
    assert start.saved and start.saved_job and start.earlier
    problem, old, shardings = checked.problem, start.saved.plan, start.saved_job.shardings
    if isinstance(old, PlanResult) and (faults := other_shape(old.problem, problem)):
        return faults
    resized = [
        f"table {table.full_name} was {shardings[key].shape}, and is {tuple(table.weight.shape)}"
        for key, table in catalog.model.facts.items()
        if key in shardings and shardings[key].shape not in (None, table.weight.shape)
    ]
    if resized or checked.faults or checked.plan is None:
        return resized or checked.faults
    loading = loading_checkpoints(problem, start.earlier.shardings, catalog.model).tables
    chosen = zip(loading, choices_of(problem, checked.plan), strict=True)
    loads = not request.keep_checkpoints or all(one in t.options for t, (_, one, _) in chosen)
    is_alike = start.saved_job.inherited == start.inherited
    return [] if loads and is_alike else ["it does not go on from previous"]
