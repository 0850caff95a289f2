"""Reads what a command plans: a table list, a running job, or a model from its factory."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from ilp_planner.commands.factories import call_factory, is_factory
from ilp_planner.files.running import read_running_job
from ilp_planner.files.tablelist import TableSpec, read_tables
from ilp_planner.files.text import PathLike
from ilp_planner.problem.errors import InvalidInputError, NoPlanError, PlanningError, warn
from ilp_planner.solver.progress import ProgressCallback
from ilp_planner.spec.earlier import objective_of
from ilp_planner.spec.job import JobSpec, check_cluster, profile_of

if TYPE_CHECKING:
    from ilp_planner.planning.workload import Workload

Source = PathLike | Sequence[TableSpec]
"""The path of a table list, a log or a checkpoint, or the tables, or `package.module:factory`."""


def load_workload(
    source: Source, spec: JobSpec, on_progress: ProgressCallback | None = None
) -> "Workload":
    """The spec and the table list are checked first, since importing TorchRec takes seconds."""
    tables = spec.running.tables if spec.running else read_source(source)
    check_cluster(spec)
    profile = profile_of(spec)
    objective = objective_of(spec, profile)
    if not profile and spec.earlier and (lost := spec.earlier.step_model):
        warn(
            f"The previous plan was priced by the profile {lost.profile}, which its file does not "
            "hold, so this one is for TorchRec's estimates. Give --profile again."
        )
    from ilp_planner.planning.workload import build_workload, parts_of

    if tables is None and (spec.poolings or spec.mean_pooling):
        raise InvalidInputError(
            "--pooling and --mean-pooling are not for a factory, whose model says that."
        )
    parts = call_factory(str(source)) if tables is None else parts_of(tables, spec)
    return build_workload(
        parts, spec, objective=objective, profile=profile, on_progress=on_progress
    )


def read_source(source: Source) -> Sequence[TableSpec] | None:
    """Returns the tables of a list, or None if the source names a factory."""
    if not isinstance(source, str | os.PathLike):
        return source
    if is_factory(source):
        return None
    return running.tables if (running := read_running_job(source)) else read_tables(str(source))


@contextmanager
def reporting_any_failure() -> Iterator[None]:
    """Reports a failure inside TorchRec, or a user's model, as a `PlanningError`."""
    from torchrec.distributed.planner.types import PlannerError

    try:
        yield
    except (PlanningError, Warning):
        raise
    except PlannerError as error:
        is_full = error.error_type.name == "INSUFFICIENT_STORAGE"  # The reservation takes it all.
        raise (NoPlanError if is_full else PlanningError)(" ".join(str(error).split())) from error
    except Exception as error:
        raise PlanningError(f"Planning failed with {type(error).__name__}: {error}") from error
