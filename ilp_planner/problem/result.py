"""A checked plan, what it costs, and what is proved about it."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Option, Plan, Problem, Table, choices_of
from ilp_planner.problem.errors import InvalidInputError, PlanningError
from ilp_planner.problem.goals import Goal, format_goal, goal_named
from ilp_planner.problem.job_record import JobRecord
from ilp_planner.problem.loads import PlanLoads, RankLoad
from ilp_planner.problem.shard_ids import ids_by_rank
from ilp_planner.wording import format_list

OPTIMAL_GAP = 1e-6
"""The model rounds loads to integers, so even a finished proof leaves a gap, of less than this."""
_SUM_ERROR = 1e-9

Status = Literal["optimal", "within_gap", "within_tolerance", "budget"]


def relative_gap(cost: float, bound: float) -> float:
    return max(0.0, 1 - bound / cost) if cost > 0 else 0.0


def exceeds(bound: float, cost: float) -> bool:
    """Whether a bound is above a cost by more than the order of a sum can explain."""
    return not bound <= cost * (1 + _SUM_ERROR)


def check_bound(goal: Goal, cost: float, bound: float) -> None:
    """Raises if a valid plan of this cost shows the bound to be wrong."""
    if exceeds(bound, cost):
        raise PlanningError(
            f"The lower bound on {goal.name}, {bound:.9g}, is above a valid plan's {cost:.9g}, so "
            "it is wrong. This is a fault in ilp-planner: please report it, with the problem saved."
        )


@dataclass(frozen=True, slots=True)
class Progress:
    """The state of a search. `best` and `bound` are in the unit of `goal`."""

    phase: str
    seconds: float
    goal: str
    best: float | None = None
    bound: float = 0.0

    @property
    def gap(self) -> float | None:
        return None if self.best is None else relative_gap(self.best, self.bound)

    def __str__(self) -> str:
        if self.best is None:
            return f"{self.seconds:.1f} s, {self.phase}"
        return (
            f"{self.seconds:.1f} s, {self.phase}: best {self.goal} "
            f"{format_goal(self.goal, self.best)}, bound {format_goal(self.goal, self.bound)}, "
            f"gap {self.gap:.2%}"
        )


@dataclass(frozen=True, slots=True)
class TensorParallelStats:
    """One rank's share of the model.

    Attributes:
        total_parameters: All parameters of the unsharded model, dense ones included.
        sharded_parameters: Those in tables that are not data-parallel.
        memory_reduction_ratio: 1 - parameter bytes on this rank / those of the unsharded model.
        communication_overhead_ms: This rank's estimated forward plus backward communication.
    """

    tp_rank: int
    tp_world_size: int
    total_parameters: int
    sharded_parameters: int
    memory_reduction_ratio: float
    communication_overhead_ms: float


@dataclass(frozen=True, repr=False)
class PlanResult:
    """A plan with its proved bound. Times are estimates, not measured steps.

    Attributes:
        status: `optimal`, `within_gap`, `within_tolerance` or `budget`.
        goal: The first goal, which the bound is for.
        objective_ms: The plan's value for that goal, or None where the goal is a size.
        lower_bound_ms: No valid plan in the `search_space` has a lower value.
        objective_bytes: The value of a goal that is a size, with `lower_bound_bytes`.
        gap: 1 - bound / cost.
        peak_hbm_bytes: The fullest rank's shards with their buffers, without its own batch.
        reproducible: False if the clock steered the search.
        search_space: In words, the options that the bound covers.
        rank_loads: For each rank, its shards, its times, and its bytes by tier.
        phase_seconds: Where the planner's time went.
        history: The `Progress` of the search.
        step_ms: The step that a profile predicts, whatever the goal, or None without one.
        job: What `shard_model` measured and chose. It is None for other plans.
    """

    status: Status
    goal: str
    objective_ms: float | None
    lower_bound_ms: float | None
    objective_bytes: int | None
    lower_bound_bytes: int | None
    gap: float
    max_rank_ms: float
    critical_path_ms: float
    peak_hbm_bytes: int
    moved_bytes: int
    reproducible: bool
    search_space: str
    rank_loads: tuple[RankLoad, ...]
    tensor_parallel_stats: tuple[TensorParallelStats, ...]
    problem: Problem
    placements: Plan
    phase_seconds: Mapping[str, float] = field(default_factory=dict, compare=False)
    history: tuple[Progress, ...] = field(default=(), compare=False)
    step_ms: float | None = None
    job: JobRecord | None = None

    def choices(self) -> Iterator[tuple[Table, Option, tuple[int, ...]]]:
        """Yields each table, its option, and the rank of each of its shards."""
        return choices_of(self.problem, self.placements)

    def ids_by_rank(self, table: str | None = None) -> tuple[float, ...]:
        """Returns the ids that each rank is predicted to look up in a step, of one table or all."""
        choices = list(self.choices())
        total = np.zeros(len(self.problem.ranks))
        for choice in choices if table is None else [choices[self.problem.index_of(table)]]:
            if choice[0].demand is None:
                raise InvalidInputError(
                    f"The plan does not say what a batch asks of table {choice[0].full_name}, as "
                    "in files of format 1. Plan the model again."
                )
            total += ids_by_rank(self.problem, *choice)
        return tuple(total.tolist())

    def __repr__(self) -> str:
        from ilp_planner.describe.summary import format_result

        return format_result(self)

    def _repr_html_(self) -> str:
        from ilp_planner.report.html import render_summary

        return render_summary(self)


def cost_and_bound(result: PlanResult) -> tuple[float, float]:
    """Returns the first goal and its bound, in whichever unit they have."""
    if goal_named(result.goal).is_time:
        return result.objective_ms or 0.0, result.lower_bound_ms or 0.0
    return result.objective_bytes or 0, result.lower_bound_bytes or 0


def make_result(
    problem: Problem, plan: Plan, bound: float, asked_gap: float, reproducible: bool
) -> PlanResult:
    """Checks the plan, and computes every figure afresh from the problem's prices."""
    if faults := find_faults(problem, plan):
        raise PlanningError(f"The plan is not valid: {format_list(faults, 5)}.")
    return replace(figures_of(problem, plan, bound, asked_gap), reproducible=reproducible)


def figures_of(problem: Problem, plan: Plan, bound: float = 0, asked_gap: float = 0) -> PlanResult:
    """Computes the figures of a plan that is well formed, whether or not it is valid."""
    costs, goal = PlanLoads(problem, plan), goal_named(problem.objective.minimize)
    cost, loads = costs.value(goal), costs.rank_loads()
    check_bound(goal, cost, bound)
    bound = min(cost, float(bound) if goal.is_time else math.ceil(bound))
    gap = relative_gap(cost, bound)
    return PlanResult(
        status=_status(gap, asked_gap, problem.objective.tolerance),
        goal=goal.name,
        objective_ms=cost if goal.is_time else None,
        lower_bound_ms=bound if goal.is_time else None,
        objective_bytes=None if goal.is_time else int(cost),
        lower_bound_bytes=None if goal.is_time else int(bound),
        gap=gap,
        max_rank_ms=costs.max_rank_ms(),
        critical_path_ms=costs.critical_path_ms(),
        peak_hbm_bytes=costs.peak_hbm_bytes(),
        moved_bytes=costs.moved_bytes(),
        reproducible=True,
        search_space=problem.search_space,
        rank_loads=loads,
        tensor_parallel_stats=_parallel_stats(problem, plan, loads),
        problem=problem,
        placements=plan,
        step_ms=costs.step_ms(),
    )


def _status(gap: float, asked_gap: float, tolerance: float) -> Status:
    if gap <= OPTIMAL_GAP:
        return "optimal"
    if gap <= asked_gap:
        return "within_gap"
    given_up = 1 - (1 - max(asked_gap, OPTIMAL_GAP)) / (1 + tolerance)
    return "within_tolerance" if gap <= given_up else "budget"


def _parallel_stats(
    problem: Problem, plan: Plan, loads: tuple[RankLoad, ...]
) -> tuple[TensorParallelStats, ...]:
    total = problem.dense_parameters + sum(table.rows * table.dim for table in problem.tables)
    total_bytes = problem.dense_bytes + sum(table.weight_bytes for table in problem.tables)
    sharded = sum(
        table.rows * table.dim
        for table, placement in zip(problem.tables, plan, strict=True)
        if table.options[placement.option].sharding_type != "data_parallel"
    )
    return tuple(
        TensorParallelStats(
            tp_rank=load.rank,
            tp_world_size=len(loads),
            total_parameters=total,
            sharded_parameters=sharded,
            memory_reduction_ratio=(
                1 - (problem.dense_bytes + load.weight_bytes) / total_bytes if total_bytes else 0.0
            ),
            communication_overhead_ms=load.comms_ms,
        )
        for load in loads
    )
