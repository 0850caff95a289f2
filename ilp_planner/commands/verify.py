"""`verify` for a running job's plan, and for a plan's layout against tables that have changed."""

from dataclasses import replace
from typing import Any

import numpy as np

from ilp_planner.analysis.verification import (
    Sizes,
    Verdict,
    on_job_devices,
    verdict_of,
    verify_file,
)
from ilp_planner.commands.parsing import parse_flags
from ilp_planner.commands.running import rate_job, refuse_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.running import RunningJob, read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.data import (
    Problem,
)
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.priced_for import batch_size_of
from ilp_planner.problem.rating import result_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.variations import AMPLE_BYTES, fixed_reserve_bytes
from ilp_planner.spec.earlier import with_saved_settings
from ilp_planner.spec.job import JobSpec
from ilp_planner.wording import format_bytes


def verify_plan(
    path: PathLike,
    *,
    hbm_bytes: Sizes = None,
    ddr_bytes: Sizes = None,
    ssd_bytes: Sizes = None,
    profile: ProfileLike | None = None,
    setup: Setup | None = None,
) -> Verdict:
    """Returns the plan's faults, any false figure in its file, and its estimates computed afresh.

    A size is each device's whole memory, of which the plan's reservation is set aside again. It
    may be a list, with one for each rank. With `profile`, the step is priced by that one. For a
    job's log or checkpoint, `setup` supplies what that lacks.
    """
    sizes = {"hbm": hbm_bytes, "ddr": ddr_bytes, "ssd": ssd_bytes}
    if (job := read_running_job(path)) is None:
        refuse_flags(setup or Setup(), path, but=())
        return verify_file(path, sizes, profile)
    flags: dict[str, Any] = {
        tier: "+".join(f"{one}B" for one in np.atleast_1d(size))
        for tier, size in sizes.items()
        if size is not None
    }
    flags |= {"profile": profile} if profile else {}
    return verify_job(job, replace(setup or Setup(), **flags))


def verify_job(job: RunningJob, setup: Setup, tables: Source | None = None) -> Verdict:
    """Checks the plan that a log or a checkpoint shows, as it is or with other tables."""
    job.plan_that_ran()
    rated = rate_job(job, setup, DEFAULT_GOALS)
    if (subject := rated.rating.subject) is None:
        verdict = rated.rating.extended(Verdict)
    elif tables is None:
        verdict = verdict_of(rated.rating, subject.problem, subject.plan)
    else:
        verdict = verify_tables(
            result_of(rated.rating), tables, profile=rated.workload.request.profile
        )
    return replace(verdict, assumed=rated.workload.assumed)


def verify_tables(
    path: PathLike | PlanResult,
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
    if job := read_running_job(path):
        path = result_of(rate_job(job, Setup(), DEFAULT_GOALS).rating)
    saved = path if isinstance(path, PlanResult) else load_plan(path)
    base = on_job_devices(saved.problem, hbm=hbm_bytes, ddr=ddr_bytes, ssd=ssd_bytes)
    given = parse_flags(Setup(batch_size=batch_size, optimizer=optimizer), DEFAULT_GOALS)
    spec = _for_new_tables(given, base)
    with reporting_any_failure():
        request = load_workload(tables, spec).request
        from ilp_planner.planning.layout import verify_layout

        verdict, findings = verify_layout(saved, base, request, profile)
    if base.conditions is None:
        warn("This plan's file does not say its bandwidths, so times are for TorchRec's defaults.")
    warn(*findings)
    return verdict


def _for_new_tables(given: JobSpec, base: Problem) -> JobSpec:
    """Only the tables are priced again, so the plan's capacities, rules and goals are left out."""
    batch, saved = given.batch_size or batch_size_of(base), base.conditions
    if batch is None:
        raise InvalidInputError(
            "This plan's file does not say its batch size. Give --batch-size, and --optimizer for "
            "tables that name none."
        )
    if (
        saved
        and batch > saved.batch_size
        and (saved.traced_batch_bytes or not saved.reserved_for_ids)
    ):
        _refuse_fixed_reserve(base, saved.batch_size, batch)
    bare = replace(
        base, objective=Objective(), rules=PlacementRules(), step_model=None, replicas=None
    )
    hbm = () if base.device == "cpu" else (AMPLE_BYTES,)
    spec = replace(given, hbm_bytes=hbm, ranks_per_host=base.ranks_per_host, ascend_range=False)
    return with_saved_settings(spec, bare)


def _refuse_fixed_reserve(base: Problem, planned: int, batch: int) -> None:
    """Such a reserve may be for traced activations, which grow with the batch."""
    if size := min(fixed_reserve_bytes(base, rank) for rank in base.ranks):
        raise InvalidInputError(
            f"The plan reserves {format_bytes(size)} of each rank at a batch of {planned:,}, and "
            f"its file cannot say what {batch:,} needs. Run `plan` at that batch size with "
            "--previous and --objective moved_bytes. If nothing moves, the layout holds."
        )
