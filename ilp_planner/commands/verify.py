"""`verify --tables`, which checks a saved plan's layout against tables that have changed."""

from dataclasses import replace

from ilp_planner.analysis.verification import Sizes, Verdict, on_job_devices
from ilp_planner.commands.parsing import parse_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Setup
from ilp_planner.commands.workload import Source, load_workload, reporting_any_failure
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.saved import load_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.data import (
    Problem,
)
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.priced_for import batch_size_of
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.variations import AMPLE_BYTES, fixed_reserve_bytes
from ilp_planner.spec.earlier import with_saved_settings
from ilp_planner.spec.job import JobSpec
from ilp_planner.wording import format_bytes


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
