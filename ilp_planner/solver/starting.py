"""Starts a search, with the work that a timeout allows or that the problem's size calls for."""

import math
from dataclasses import dataclass, field

from ilp_planner.problem.settings import SolverOptions
from ilp_planner.problem.validation import require_timeout
from ilp_planner.solver.parameters import DEFAULT_PARAMETERS, SolverParameters
from ilp_planner.solver.progress import ProgressCallback, ProgressLog
from ilp_planner.solver.stopping import StoppingRule, stop_after


@dataclass(frozen=True)
class Search:
    """How to search, and when to stop. Several problems may be solved within one search.

    Attributes:
        seconds_per_shard: The time that the caller needs afterwards, for each shard of the plan.
        is_untimed: The user gave no timeout, so the work follows from the problem's size.
    """

    stop: StoppingRule
    options: SolverOptions = field(default_factory=SolverOptions)
    log: ProgressLog = field(default_factory=ProgressLog)
    parameters: SolverParameters = DEFAULT_PARAMETERS
    seconds_per_shard: float = 1e-6
    is_untimed: bool = False

    def count_pricing(self, work: float, allowance: float = math.inf) -> None:
        """A timeout covers all pricing. Without one, only what exceeds the allowance counts."""
        self.stop.count(max(0.0, work - allowance) if self.is_untimed else work)


def start_search(
    timeout_seconds: float, options: SolverOptions, on_progress: ProgressCallback | None = None
) -> Search:
    """Starts the clock on a user's timeout, and allows the work that should fit well within it."""
    require_timeout(timeout_seconds)
    stop = stop_after(timeout_seconds, work_per_second(options))
    return Search(stop, options, ProgressLog(on_progress))


def start_untimed_search(
    tables: int, ranks: int, options: SolverOptions, on_progress: ProgressCallback | None = None
) -> Search:
    """Allows the work that suits a problem of this size. No clock is read."""
    tuning = DEFAULT_PARAMETERS.search

    def work_for(tables: int, ranks: int) -> float:
        work = tuning.untimed_work + tuning.untimed_work_per_rank * ranks
        work += tuning.untimed_work_per_early_table * min(tables, tuning.early_tables)
        return work + tuning.untimed_work_per_table * tables

    usual = work_for(min(tables, tuning.usual_tables), min(ranks, tuning.usual_ranks))
    work = work_for(tables, ranks) - max(0.0, usual - tuning.most_usual_work)
    stop = StoppingRule(work * work_per_second(options) / tuning.work_per_second)
    return Search(stop, options, ProgressLog(on_progress), is_untimed=True)


def work_per_second(options: SolverOptions) -> float:
    tuning = DEFAULT_PARAMETERS.search
    return tuning.work_per_second if options.reproducible else tuning.free_work_per_second
