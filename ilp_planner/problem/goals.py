"""What can be minimised or limited.

A goal is a sum of terms, and most terms are the largest load on any rank. The checker, the solver,
the MPS export and the command line all work from a goal's terms, so a new goal needs only a class
here and an entry in `GOALS`.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from itertools import chain
from typing import TYPE_CHECKING, ClassVar, Literal

from ilp_planner.problem.arrays import Floats, Ints
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_bytes, format_ms, suggest

if TYPE_CHECKING:
    from ilp_planner.problem.runs import RunColumns

LIMIT_SLACK = 1e-9
"""A plan may pass a limit by this share, since the last digits of a sum depend on its order."""


@dataclass(frozen=True)
class Term:
    """The largest, over all ranks, of the load that a rank's shards add up to.

    Attributes:
        per_shard: For each run, the load of one of its shards.
        collectives: For each run, the collective that it takes part in. If this is given, the term
            is the sum of one such maximum for each collective.
        adds: With `largest`, the term is the largest of those maxima instead. With `plan`, it is
            the sum over all shards. With `once`, it is a fixed charge: each of `collectives` pays
            each amount once, however many shards have it.
        everywhere: With `largest`, what one shard also adds to its collective's load on every rank.
    """

    per_shard: Floats
    collectives: Ints | None = None
    adds: Literal["rank", "largest", "plan", "once"] = "rank"
    everywhere: Floats | float = 0.0

    def charges(self) -> list[tuple[int, float]]:
        """Returns, for each run, the charge that it takes part in, and the amount."""
        assert self.collectives is not None
        return list(zip(self.collectives.tolist(), self.per_shard.tolist(), strict=True))


class Goal(ABC):
    """A figure of a plan, of which less is better.

    Attributes:
        name: What users call it.
        is_time: It is in milliseconds. Otherwise it is in whole bytes.
        counts_moves: It has one more term: the bytes of the tables that leave their old place.
        tie_break: The goal that breaks its ties, unless the user names later goals.
    """

    name: ClassVar[str]
    is_time: ClassVar[bool]
    counts_moves: ClassVar[bool] = False
    tie_break: ClassVar[str] = "max_rank"

    @abstractmethod
    def terms(self, runs: "RunColumns") -> list[Term]:
        """Returns the terms whose sum is the goal."""

    def format(self, value: float) -> str:
        if not self.is_time:
            return format_bytes(value)
        return format_ms(value) if 0 < value < 0.1 else f"{value:.3f} ms"


def _synchronisation(runs: "RunColumns") -> list[Term]:
    """Sharding groups are averaged after a step, and all wait for the rank that holds the most."""
    return [Term(runs.sync_ms)] if runs.counts_sync else []


class MaxRank(Goal):
    """The busiest rank's total time, which is what TorchRec minimises."""

    name, is_time, tie_break = "max_rank", True, "critical_path"

    def terms(self, runs: "RunColumns") -> list[Term]:
        return [Term(runs.total_ms), *_synchronisation(runs)]


class CriticalPath(Goal):
    """The slowest forward and backward lookups, plus the slowest rank of each collective.

    In serving it is a batch's latency. All outputs then pass one device's link, so they add up.
    """

    name, is_time = "critical_path", True

    def terms(self, runs: "RunColumns") -> list[Term]:
        if runs.problem.is_serving:
            return [Term(runs.forward_ms), Term(runs["fwd_comms_ms"], adds="plan")]
        return [
            Term(runs.forward_ms),
            Term(runs["bwd_compute_ms"]),
            Term(runs["fwd_comms_ms"], runs.collectives),
            Term(runs["bwd_comms_ms"], runs.collectives),
            Term(runs.input_dist_ms, runs.collectives),
            Term(runs.fetching_ms),
            *_synchronisation(runs),
        ]


class StepTime(Goal):
    """The lookups, their collectives, the backward pass and the update, by a machine's profile."""

    name, is_time = "step_time", True

    def terms(self, runs: "RunColumns") -> list[Term]:
        return [*chain(*self.parts(runs).values()), *_synchronisation(runs)]

    def parts(self, runs: "RunColumns") -> dict[str, list[Term]]:
        """Returns the terms under the name of the part of a step that they stand for."""
        model, world = runs.problem.step_model, len(runs.problem.ranks)
        assert model
        waits = None if model.collectives_overlap else runs.collectives

        def phase(load: Floats, sharing: float, waits: Ints | None = None) -> list[Term]:
            return [Term(load * (1 - sharing), waits), Term(load * (sharing / world), adds="plan")]

        def link(name: str, is_slowest: bool) -> list[Term]:
            load = runs[f"step.fwd_{name}_ms"] + runs[f"step.bwd_{name}_ms"]
            load, sharing = load + runs.input_dist_ms * is_slowest, model.link_sharing
            if not (is_slowest and model.parallel_share):
                return phase(load, sharing, waits)
            hidden = load * runs.in_all_to_all * model.parallel_share
            own, shared = (term.per_shard for term in phase(hidden, sharing))
            largest = Term(own, runs.lanes, "largest", shared)
            return [*phase(load - hidden, sharing, waits), largest]

        modules = runs.numbered(lambda table, _: table.module)
        kernels = runs.numbered(lambda table, o: (table.module, o.sharding_type, o.kernel))
        forward = runs["step.fwd_lookup_ms"] + runs.overhead_ms
        is_one_host = runs.problem.ranks_per_host == world
        return {
            "forward lookups": phase(forward, model.lookup_sharing),
            "links within hosts": link("within", is_one_host),
            "links across hosts": link("across", not is_one_host),
            "backward lookups": phase(runs["step.bwd_lookup_ms"], model.lookup_sharing),
            "copying outputs": [Term(runs["step.output_ms"], adds="plan")],
            "fixed charges": [
                Term(runs["step.module_ms"], modules, "once"),
                Term(runs["step.collective_ms"], runs.collectives, "once"),
                Term(runs["step.kernel_ms"], kernels, "once"),
            ],
        }


class PeakHbm(Goal):
    """The bytes of tables on the fullest device."""

    name, is_time = "peak_hbm", False

    def terms(self, runs: "RunColumns") -> list[Term]:
        return [Term(runs["hbm_bytes"])]


class MovedBytes(Goal):
    """The weights of the tables whose option or ranks differ from the previous plan's."""

    name, is_time, counts_moves = "moved_bytes", False, True

    def terms(self, runs: "RunColumns") -> list[Term]:
        return []


STEP_TIME = StepTime()
MAX_RANK, CRITICAL_PATH, PEAK_HBM, MOVED_BYTES = MaxRank(), CriticalPath(), PeakHbm(), MovedBytes()
GOALS: dict[str, Goal] = {
    goal.name: goal
    for goal in (
        MAX_RANK,
        CRITICAL_PATH,
        STEP_TIME,
        PEAK_HBM,
        MOVED_BYTES,
    )
}


def goal_named(name: str) -> Goal:
    if not isinstance(name, str) or name not in GOALS:
        raise InvalidInputError(f"Unknown goal {name!r}. {suggest(str(name), GOALS)}")
    return GOALS[name]


def format_goal(name: str, value: float) -> str:
    """Writes a value of the named goal with its unit."""
    return goal_named(name).format(value)
