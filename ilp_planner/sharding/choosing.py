"""Makes a new plan: it calibrates, plans, and races the best against its rivals."""

import time
from dataclasses import dataclass, replace

from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.profiles import load_profile
from ilp_planner.integration.planner import ILPShardingPlanner, deliver
from ilp_planner.measure.calibration import calibrate_job
from ilp_planner.planning.pipeline import PlannedModel, finish, plan_model
from ilp_planner.planning.request import search_for
from ilp_planner.planning.solving import Solved
from ilp_planner.problem.job_record import JobRecord
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.sharding.inputs import JobInputs
from ilp_planner.sharding.lineup import Outcome, line_up, outcome_of
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.sharding.progress import say
from ilp_planner.sharding.race import Course, race
from ilp_planner.sharding.start import Start
from ilp_planner.sharding.wrapping import Additions
from ilp_planner.solver.search import Solution
from ilp_planner.solver.starting import Search


def new_plan(inputs: JobInputs, start: Start, additions: Additions, seconds: float) -> PlannedModel:
    """Every rank calls this, and only rank 0 has `start` and gets the plan.

    The search for our best plan is not counted in the seconds, and that for its rivals is.
    """
    job, began, calibrated = inputs.job, time.monotonic(), None
    if seconds and job.from_first(lambda: start.profile is None):
        share = seconds * TUNING.calibration_share
        calibrated = calibrate_job(job, share, lambda words: say(f"Calibrating, {words}"), 0)
    left = seconds - job.most(time.monotonic() - began)
    best = job.on_first(lambda: _best_plan(inputs, start, calibrated))
    began = time.monotonic()
    lineup = job.on_first(lambda: line_up(job, best.planned, best.search, seconds, left))
    entrants = job.from_first(lambda: lineup.entrants(best.planned))
    left -= job.most(time.monotonic() - began)
    course = Course(inputs.tables, inputs.sharders, inputs.features, additions)
    timings = race(job, course, entrants, left) if entrants else []
    return job.on_first(lambda: _taken(inputs, start, best, outcome_of(lineup, timings)))


@dataclass(frozen=True)
class _Best:
    """The solver's own plan. `costs` says where its prices come from."""

    planner: ILPShardingPlanner
    planned: PlannedModel
    search: Search
    costs: str


def _best_plan(inputs: JobInputs, start: Start, calibrated: MachineProfile | None) -> _Best:
    preset, profile = inputs.preset and inputs.preset.profile, calibrated or start.profile
    costs = f"the profile {profile.name}" if profile else "TorchRec's estimates"
    if calibrated:
        costs += ", calibrated on this cluster"
    elif preset and not profile:
        profile, costs = load_profile(str(preset)), f"the preset {preset}, from published timings"
    start.folder.keep_profile(profile)
    say("Planning")
    planner, request = start.planner(inputs, profile=profile)
    search = search_for(request)
    return _Best(planner, plan_model(request, search), search, costs)


def _taken(inputs: JobInputs, start: Start, best: _Best, outcome: Outcome) -> PlannedModel:
    """A rival that won is a plan of the same problem, so the same bound holds for it."""
    planned, result = best.planned, best.planned.result
    if outcome.result.placements != result.placements:
        solution = Solution(result.problem, outcome.result.placements, cost_and_bound(result)[1])
        planned = finish(Solved(planned.request, planned.catalog, solution), best.search)
    record = JobRecord(
        start.inherited,
        inputs.dense_source,
        best.costs,
        outcome.race,
        outcome.words,
        outcome.measured_ms,
    )
    planned = replace(planned, result=replace(planned.result, job=record))
    return replace(planned, result=deliver(best.planner, planned))
