"""What is known about one plan, whoever made it, and several such plans side by side."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field, fields, replace
from typing import TYPE_CHECKING, Any, Literal, TypeVar

from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.diff import PlanDiff
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.hot_spots import FullestRank, TableCost, costliest_tables, fullest_rank
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import (
    PlanResult,
    check_bound,
    cost_and_bound,
    figures_of,
    relative_gap,
)
from ilp_planner.problem.shard_ids import overloads
from ilp_planner.wording import format_list

Outcome = Literal["plan", "no_plan", "out_of_time", "unrated"]
"""`no_plan` is proved. `unrated` means that there is nothing to rate, and the faults say why."""
R = TypeVar("R", bound="Rating")


class Subject:
    """The plan that a rating is of, with which it can be explained and drawn.

    Attributes:
        problem: It has the plan's own options, even those that no search would be offered.
        request: What prices the same model again, if that is at hand. A pickle leaves it out.
    """

    def __init__(self, problem: Problem, plan: Plan, request: Any = None) -> None:
        self.problem, self.plan, self.request = problem, plan, request

    def __reduce__(self) -> Any:
        return Subject, (self.problem, self.plan)


@dataclass(frozen=True)
class Rating:
    """A plan's estimates and faults. `evaluate`, `verify`, `compare` and `explain` return these.

    A figure that is not known is None.

    Attributes:
        name: Whose plan it is, or what was changed to get it.
        outcome: `plan`; `no_plan`, which is proved; `out_of_time`; or `unrated`, for which `faults`
            gives the reason.
        cost, bound: The plan's value for `goal`, and the proved bound, in that goal's unit.
        gap: 1 - bound / cost.
        faults: The runtime rules, placement rules, capacities and limits that the plan breaks.
        valid: There is a plan, and it has no faults.
        seconds: How long its planner took.
        stopped: A limit on time or work ended its planner's search.
        step_ms: The step that a profile predicts, if there is a profile.
        overloads: A sentence for each table of which one row shard gets far more ids than the mean.
        changes_training: The tables that it does not train as their declared optimizer would. That
            is known only where the model is.
    """

    name: str = ""
    outcome: Outcome = "plan"
    goal: str = ""
    cost: float | None = None
    bound: float | None = None
    gap: float | None = None
    max_rank_ms: float | None = None
    critical_path_ms: float | None = None
    peak_hbm_bytes: float | None = None
    faults: tuple[str, ...] = ()
    seconds: float | None = None
    stopped: bool = False
    step_ms: float | None = None
    overloads: tuple[str, ...] = ()
    changes_training: tuple[str, ...] = ()
    valid: bool = field(init=False)
    if TYPE_CHECKING:
        _subject: Subject | None = field(default=None, kw_only=True)
    else:
        _subject: InitVar[Subject | None] = field(default=None, kw_only=True)

    def __post_init__(self, _subject: Subject | None = None) -> None:  # noqa: RUF033
        object.__setattr__(self, "_subject", _subject)
        object.__setattr__(self, "valid", self.outcome == "plan" and not self.faults)

    @property
    def subject(self) -> Subject | None:
        """The plan itself, if there is one. It is no field, so JSON and `==` leave it out."""
        return self._subject

    @property
    def costliest_tables(self) -> tuple[TableCost, ...]:
        """The few that take the most time, each with its sharding and its `share` of the time."""
        return costliest_tables(self.subject.problem, self.subject.plan) if self.subject else ()

    @property
    def fullest_rank(self) -> FullestRank | None:
        """How full that is, and with what."""
        return fullest_rank(self.subject.problem, self.subject.plan) if self.subject else None

    def extended(self, kind: type[R], **more: Any) -> R:
        """Returns the rating as one of a subclass, with that one's fields as well."""
        return kind(
            **{f.name: getattr(self, f.name) for f in fields(self) if f.init},
            _subject=self.subject,
            **more,
        )

    def __str__(self) -> str:
        from ilp_planner.describe.ratings import format_rating

        return format_rating(self)


@dataclass(frozen=True)
class GroupRating(Rating):
    """The best plan found for one size of sharding group.

    Attributes:
        node_group_size: The ranks of a group that share a host.
        sync_ms: A step's share of the time to synchronise the groups. `cost` has it, if that is a
            time, and the other times do not.
    """

    group_size: int = 0
    node_group_size: int = 0
    sync_ms: float | None = None


@dataclass(frozen=True)
class Comparison:
    """Plans side by side.

    Attributes:
        lower_bound: In the unit of `goal`. It is None for saved plans, which each have their own.
        diff: For two saved plans, what moves from the first to the second.
        conditions: All that the figures rest on, in words, under labels.
        assumed: What a log or a checkpoint lacks, written as flags.
    """

    goal: str
    lower_bound: float | None
    contenders: tuple[Rating, ...]
    diff: PlanDiff | None = None
    conditions: Mapping[str, str] = field(default_factory=dict)
    assumed: tuple[str, ...] = ()


def rating_of(
    problem: Problem,
    plan: Plan | None,
    faults: Sequence[str],
    bound: float | None = None,
    loads: PlanLoads | None = None,
) -> Rating:
    """Rates a plan at the problem's prices. Pass None for one that is too malformed to rate."""
    goal = problem.objective.minimize
    if plan is None:
        return Rating(outcome="unrated", goal=goal, bound=bound, faults=tuple(faults))
    loads = loads or PlanLoads(problem, plan)
    cost = loads.value(goal_named(goal))
    if bound is not None and not faults:
        check_bound(goal_named(goal), cost, bound)
    gap = None if bound is None else relative_gap(cost, bound)
    figures = loads.max_rank_ms(), loads.critical_path_ms(), loads.peak_hbm_bytes()
    return Rating(
        "",
        "plan",
        goal,
        cost,
        bound,
        gap,
        *figures,
        tuple(faults),
        step_ms=loads.step_ms(),
        overloads=overloads(problem, plan),
        _subject=Subject(problem, plan),
    )


def rate_result(name: str, result: PlanResult) -> Rating:
    return Rating(
        name,
        "plan",
        result.goal,
        *cost_and_bound(result),
        result.gap,
        result.max_rank_ms,
        result.critical_path_ms,
        result.peak_hbm_bytes,
        seconds=sum(result.phase_seconds.values()),
        stopped=result.status == "budget",
        step_ms=result.step_ms,
        overloads=overloads(result.problem, result.placements),
        _subject=Subject(result.problem, result.placements),
    )


def with_request(rating: Rating, request: Any) -> Rating:
    """Lets the rating's plan be priced again under changes, for advice."""
    if (subject := rating.subject) is None:
        return rating
    return replace(rating, _subject=Subject(subject.problem, subject.plan, request))


def result_of(rating: Rating) -> PlanResult:
    """Returns the figures of the rating's plan, whether or not it is valid."""
    if rating.subject is None:
        reason = format_list(rating.faults, 3) or rating.outcome.replace("_", " ")
        raise InvalidInputError(f"The rating has no plan to show: {reason}.")
    bound = rating.bound if rating.valid and rating.gap is not None else None
    return figures_of(rating.subject.problem, rating.subject.plan, bound or 0)
