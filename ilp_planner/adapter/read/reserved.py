"""What a storage reservation has set aside, so that nothing is counted twice."""

from dataclasses import dataclass
from typing import Any

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.problem.data import Problem
from ilp_planner.problem.variations import dense_reserve_bytes, fixed_reserve_bytes


@dataclass(frozen=True)
class TracedStep:
    """The step of the dense model that one of our own reservations is for.

    Attributes:
        batch_bytes: What it holds of the rank's own batch: ids, embeddings and their gradient.
        recomputed: The submodules that it recomputes.
        chooses_recomputed: Those were chosen along with the plan, and the user is yet to wrap them.
    """

    size: int = 0
    batch_bytes: int = 0
    optimizer: DenseOptimizer | None = None
    recomputed: tuple[str, ...] = ()
    chooses_recomputed: bool = False


@dataclass(frozen=True)
class Reserved:
    """A share of each device, and the bytes for its batch's ids and for the dense model."""

    share: float = 0.0
    for_ids: int = 0
    for_dense: int = 0
    traced: TracedStep = TracedStep()


def reserved_by(reservation: Any) -> Reserved:
    """Reads what the last call of `reserve` set aside."""
    traced = getattr(reservation, "traced_step", None)
    return Reserved(
        compat.reserved_share(reservation),
        compat.reserved_for_ids(reservation),
        traced.size if traced else compat.reserved_for_dense(reservation),
        traced or TracedStep(),
    )


def reserved_in(problem: Problem) -> Reserved:
    """Reads what a saved problem's reservation set aside."""
    share, saved, size = problem.reserved_share, problem.conditions, dense_reserve_bytes(problem)
    if saved and (saved.counts_peak or saved.reserved_for_ids):
        fixed = min(fixed_reserve_bytes(problem, rank) for rank in problem.ranks)
        traced = TracedStep(size, saved.traced_batch_bytes, None, saved.recomputed)
        return Reserved(share, min(saved.reserved_for_ids, fixed), size, traced)
    return Reserved(share, 0, size, TracedStep(size, size))
