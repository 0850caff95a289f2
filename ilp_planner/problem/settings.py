"""What the user asks for: the goals, the search space and the solver's settings."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import CRITICAL_PATH, MAX_RANK, STEP_TIME, Goal, goal_named
from ilp_planner.problem.validation import require_number, require_whole

DEFAULT_CALIBRATION_SECONDS = 120.0
METHODS = "search", "cp_sat"
DEFAULT_MEASURED_STEPS = 10
DEFAULT_RESTART_TOLERANCE = 0.05


class _Unstated(str):
    """Marks the default goal, which `objective_for` and `objective_for_model` replace."""


@dataclass(frozen=True)
class Objective:
    """What to minimise.

    The optional costs count in `objective_ms` and in limits. `max_rank_ms` and `critical_path_ms`
    stay TorchRec's own figures.

    Attributes:
        minimize: `max_rank`, `critical_path`, `step_time`, `peak_hbm` or `moved_bytes`. This is
            the goal that the bound is proved for. By default it is `step_time` with a profile.
            Without one it is `critical_path` for a model, and otherwise `max_rank`.
        then: Later goals, in order, or [] for none. By default, ties on `max_rank` are broken by
            `critical_path`, and ties on any other goal by `max_rank`.
        tolerance: The share of each earlier goal that a later one may give up.
        limits: The most that any goal may be, in milliseconds or bytes.
        input_dist: Also count the time to distribute ids, which TorchRec's total leaves out.
        shard_overhead_ms: A fixed time for each shard, which TorchRec leaves out too.
        prefetch: Also count the time to fetch a prefetched cache's misses, where TorchRec's
            estimates leave it out. A model's default goal always does, so that no cache is free.
    """

    minimize: str = _Unstated(MAX_RANK.name)
    then: Sequence[str] | None = None
    tolerance: float = 0.0
    limits: Mapping[str, float] = field(default_factory=dict)
    input_dist: bool = False
    shard_overhead_ms: float = 0.0
    prefetch: bool = False

    def __post_init__(self) -> None:
        if self.then is not None:
            later = (self.then,) if isinstance(self.then, str) else tuple(self.then)
            object.__setattr__(self, "then", later)
        object.__setattr__(self, "limits", dict(self.limits or {}))
        for goal in (*self.goals, *self.limits):
            goal_named(goal)
        stated = self.goals if self.states_goal else self.goals[1:]
        if len(set(stated)) < len(stated):
            raise InvalidInputError(f"The goals {list(self.goals)} repeat. Name each one once.")
        require_number("Objective.tolerance", self.tolerance)
        require_number("Objective.shard_overhead_ms", self.shard_overhead_ms)
        for goal, limit in self.limits.items():
            require_number(f"The limit on {goal}", limit)

    @property
    def states_goal(self) -> bool:
        return not isinstance(self.minimize, _Unstated)

    @property
    def goals(self) -> tuple[str, ...]:
        """The names of all goals, the most important first."""
        later = (goal_named(self.minimize).tie_break,) if self.then is None else self.then
        return (self.minimize, *later)


def objective_for(objective: Objective, profile: object) -> Objective:
    """Returns the objective with its first goal stated, for a problem with this profile or None."""
    if profile is None and STEP_TIME.name in (*objective.goals, *objective.limits):
        raise InvalidInputError(
            "The goal step_time needs a machine profile. Give profile= or --profile: a preset "
            "such as h100, or a file from `ilp-planner calibrate`."
        )
    takes_step = profile is not None and STEP_TIME.name not in (objective.then or ())
    if not objective.states_goal:
        return replace(objective, minimize=(STEP_TIME if takes_step else MAX_RANK).name)
    return objective


def objective_for_model(objective: Objective, profile: object) -> Objective:
    """Does the same for a model, whose ranks wait for each other at every collective."""
    if profile is None and not objective.states_goal:
        goal = MAX_RANK if CRITICAL_PATH.name in (objective.then or ()) else CRITICAL_PATH
        objective = replace(objective, minimize=goal.name, prefetch=True)
    return objective_for(objective, profile)


def goals_of(objective: Objective) -> list[Goal]:
    return [goal_named(name) for name in objective.goals]


def limits_of(objective: Objective) -> dict[Goal, float]:
    return {goal_named(name): limit for name, limit in objective.limits.items()}


@dataclass(frozen=True)
class SearchSpace:
    """Choices beyond those that TorchRec's enumerator offers.

    The default options are searched first, and finer cache sizes lie around one plan, so a wider
    search can end a little above a narrower one.

    Attributes:
        cache_sizes: Choose each offloaded table's cache load factor, from 0.01 to 0.9. A factor or
            `cache_sets` that you set is kept. With a profile, factors that thrash are not added,
            unless the table may not take `fused_uvm`. Without one they may be chosen, and a
            prefetched cache goes below 0.2 only with `CacheStatistics`, the default goal or
            `max_rank`, and no tolerance.
        column_widths: Offer every width that divides the dim and is a multiple of 4, from
            `min_partition` or 32 up. TorchRec underprices narrow shards, so give the `Objective`
            `input_dist` and `shard_overhead_ms` too.
    """

    cache_sizes: bool = False
    column_widths: bool = False


@dataclass(frozen=True)
class SolverOptions:
    """How to search.

    Attributes:
        gap: Stop once the plan is proved to be within this share of the best.
        seed: The same seed, input and versions give the same plan.
        reproducible: False frees CP-SAT to use every core.
        work: How long to search, in counted units of about a second of one core. By default it
            suits the problem's size. A search that has no plan by then goes on far longer.
        method: `search` is our own. `cp_sat` solves the textbook program with CP-SAT alone.
    """

    gap: float = 0.001
    seed: int = 0
    reproducible: bool = True
    work: float | None = None
    method: str = "search"

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise InvalidInputError(
                f"There is no method {self.method!r}. Give {' or '.join(METHODS)}."
            )
        require_number("SolverOptions.gap", self.gap, below=1)
        require_whole("SolverOptions.seed", self.seed, below=2**31)
        if self.work is not None:
            require_number("SolverOptions.work", self.work, low=1e-3, below=10**9)
