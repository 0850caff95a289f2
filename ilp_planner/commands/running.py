"""Rates a running job's plan from its log or its checkpoint, as the commands all do."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

from ilp_planner.commands.parsing import flag_of, read_flags
from ilp_planner.commands.settings import Goals, Setup
from ilp_planner.commands.workload import load_workload, reporting_any_failure
from ilp_planner.describe.answer import RUNS_NOW
from ilp_planner.files.running import RunningJob
from ilp_planner.problem.data import Problem
from ilp_planner.problem.diff import Shardings
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.rating import Rating
from ilp_planner.spec.running import WHAT_NO_LOG_SHOWS
from ilp_planner.wording import format_list

if TYPE_CHECKING:
    from ilp_planner.planning.workload import Workload


@dataclass(frozen=True)
class RatedJob:
    """The job as it was priced, the rating of its plan, and those of the other plans asked for."""

    workload: "Workload"
    problem: Problem
    rating: Rating
    others: tuple[Rating, ...]


def check_ranks(job: RunningJob, ranks: int | None) -> None:
    if ranks not in (None, job.ranks):
        raise InvalidInputError(
            f"The job in {job.path} runs on {job.ranks:,} ranks, so it cannot be rated on, or "
            f"beside a plan for, {ranks:,}. Run `plan` or `size` to learn what that many would do."
        )


def rate_job(
    job: RunningJob, setup: Setup, goals: Goals, others: dict[str, Shardings] | None = None
) -> RatedJob:
    check_ranks(job, setup.ranks)
    spec = read_flags(setup, goals, job)
    job = spec.running or job
    workload = load_workload(job.path, spec)
    from ilp_planner.planning.pricing import full_catalog, problem_of
    from ilp_planner.planning.running import rate_running

    with reporting_any_failure():
        catalog = full_catalog(request := workload.request)
        problem = problem_of(request, catalog)
        plans = [(RUNS_NOW, job.shardings), *(others or {}).items()]
        own, *rest = (rate_running(*pair, request, catalog, problem) for pair in plans)
    warn_if_overfull(own)
    return RatedJob(workload, problem, own, tuple(rest))


def warn_if_overfull(rating: Rating) -> None:
    if (fullest := rating.fullest_rank) and fullest.share > 1:
        warn(f"By our count, {RUNS_NOW} does not fit. {WHAT_NO_LOG_SHOWS}")


def refuse_flags(setup: Setup, path: object, but: tuple[str, ...]) -> None:
    """A saved plan has all of its settings, so these flags would be ignored."""
    usual = vars(Setup())
    if given := [n for n, value in vars(setup).items() if n not in but and value != usual[n]]:
        flags = format_list(map(flag_of, given))
        raise InvalidInputError(
            f"{path} is a saved plan, which has its own settings. Here {flags} can go only with a "
            "log or a checkpoint. To change a saved plan's, run `plan` with --previous."
        )
