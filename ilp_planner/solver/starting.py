"""Starts a search, with the work that the user asks for or that suits the problem's size."""

import math
from dataclasses import dataclass, field

from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver import stopping
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.progress import ProgressCallback, ProgressLog
from ilp_planner.solver.stopping import StoppingRule


@dataclass(frozen=True)
class Search:
    """How to search, and when to stop. Several problems may be solved within one search."""

    stop: StoppingRule
    options: SolverOptions = field(default_factory=SolverOptions)
    log: ProgressLog = field(default_factory=ProgressLog)


def default_work(tables: int, ranks: int) -> float:
    by_tables = TUNING.work_per_root_table * math.sqrt(tables)
    return TUNING.base_work + by_tables + TUNING.work_per_rank * ranks


def start_search(
    tables: int,
    ranks: int,
    options: SolverOptions,
    timeout_seconds: float | None = None,
    on_progress: ProgressCallback | None = None,
) -> Search:
    """A timeout adds a deadline, whose clock starts now. It does not change the work."""
    work = options.work or default_work(tables, ranks)
    stop = StoppingRule(work, stopping.deadline_in(timeout_seconds))
    return Search(stop, options, ProgressLog(on_progress))
