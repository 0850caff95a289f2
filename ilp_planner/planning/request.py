"""Everything that one planning call depends on, as frozen data."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.cost_model import CostModel
from ilp_planner.adapter.price.like_tables import torchrec_estimators
from ilp_planner.adapter.price.own_times import ShardTime
from ilp_planner.adapter.read.inputs import ModelInputs, ModelSettings
from ilp_planner.adapter.read.model import Model
from ilp_planner.adapter.read.tables import find_tables
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.running import read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.planning.parameters import TUNING
from ilp_planner.problem.budgets import Budget
from ilp_planner.problem.diff import Shardings, TableSharding, shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import (
    DEFAULT_RESTART_TOLERANCE,
    Objective,
    SearchSpace,
    SolverOptions,
)
from ilp_planner.solver.progress import ProgressCallback
from ilp_planner.solver.starting import Search, start_search


@dataclass(frozen=True)
class Saved:
    """A plan that a job ran before its restart.

    Attributes:
        source: Where it comes from, in words.
        tolerance: The share of the goal that a new plan may give up, to move fewer bytes.
        is_replaced: A new plan is written in its place.
    """

    plan: PlanResult | ShardingPlan
    source: str
    tolerance: float = DEFAULT_RESTART_TOLERANCE
    is_replaced: bool = False

    def is_stale(self, own_cost: float, best_cost: float) -> bool:
        return own_cost > best_cost * (1 + self.tolerance) * (1 + TUNING.stale_margin)


@dataclass(frozen=True, kw_only=True)
class Settings(ModelSettings):
    """What is asked of any plan. `ILPShardingPlanner` explains most of the fields.

    Attributes:
        space: The options to search beyond the enumerator's.
        previous: How the previous plan shards each table, if there is such a plan.
        keeps_saved_goal: No objective and no profile were given, so a saved plan's goal holds.
        profile: If there is one, it prices each option's part in a step as well.
    """

    objective: Objective = field(default_factory=Objective)
    space: SearchSpace = field(default_factory=SearchSpace)
    rules: PlacementRules = field(default_factory=PlacementRules)
    budgets: Sequence[Budget] = ()
    previous: Shardings | None = None
    keep_checkpoints: bool = True
    keeps_saved_goal: bool = False
    timeout_seconds: float | None = None
    solver: SolverOptions = field(default_factory=SolverOptions)
    on_progress: ProgressCallback | None = None
    profile: MachineProfile | None = None
    cost_model: ShardTime | None = None


@dataclass(frozen=True, kw_only=True)
class Request(ModelInputs, Settings):
    """A model with its settings, which is all that its plan depends on.

    Attributes:
        saved: A plan to reuse if it still fits, and else to plan again from.
        proposers, partitioner: The user's own, which supply plans to start from.
        callbacks: Each may change the chosen options, as in the stock planner.
        estimators: Builds what prices the options.
        device_name, dtype: As in `Conditions`. They change no price.
    """

    saved: Saved | None = None
    proposers: Sequence[Any] = ()
    partitioner: Any = None
    callbacks: Sequence[Callable[[list[ShardingOption]], list[ShardingOption]]] = ()
    estimators: Callable[[Model, SearchSpace], CostModel] = torchrec_estimators
    device_name: str = ""
    dtype: str = ""

    @property
    def is_widened(self) -> bool:
        return self.space.cache_sizes or self.space.column_widths


def search_for(request: Request) -> Search:
    """Starts the clock on the request's timeout, if it has one."""
    tables = len(find_tables(request.module, request.sharders, request.constraints))
    size = tables, request.topology.world_size
    return start_search(*size, request.solver, request.timeout_seconds, request.on_progress)


def read_previous(previous: Any, objective: Objective) -> Shardings | None:
    """Reads a `PlanResult`, a `ShardingPlan`, `Shardings`, a plan file, a log or a checkpoint."""
    if isinstance(previous, Mapping) and TableSharding in map(type, previous.values()):
        return previous
    if previous is not None:
        if not isinstance(previous, str | os.PathLike):
            return shardings_of(previous)
        if (running := read_running_job(previous)) is None:
            return shardings_of(load_plan(previous))
        return running.plan_that_ran()
    if goal_named(objective.minimize).counts_moves:
        raise InvalidInputError(
            f"Minimising {objective.minimize} needs previous=, the plan to move from."
        )
    return None
