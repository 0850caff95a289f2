"""Tries other batch sizes, and changes to the model or the cluster, by solving again."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass

import torch
from torch import nn

from ilp_planner.adapter import compat
from ilp_planner.adapter.read import ascend
from ilp_planner.adapter.read.building import declare_optimizer
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.tables import find_tables
from ilp_planner.analysis.parameters import TUNING as ANALYSIS
from ilp_planner.analysis.what_if import roughly
from ilp_planner.memory.recomputing import DenseModel
from ilp_planner.planning.changes import meta_copy, with_batch_size, with_ranks, with_weights
from ilp_planner.planning.execution.joint import Step, best_step
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import shard_ms
from ilp_planner.problem.errors import PlanningError
from ilp_planner.problem.result import PlanResult
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import plural


@dataclass(frozen=True)
class BatchTrial:
    """What a step costs at one batch size. The figures are None if no plan was found."""

    batch_size: int
    step_ms: float | None
    samples_per_second: float | None


@dataclass(frozen=True)
class Recommendation:
    """A change worth making. `gain` is the share by which estimated samples a second rise."""

    change: str
    step_ms: float
    samples_per_second: float
    gain: float

    def __str__(self) -> str:
        return f"{self.change}: {self.gain:+.1%} samples a second, at {self.step_ms:.3f} ms a step"


class Trials:
    """Solves changed requests, and begins none that is unlikely to end before the deadline.

    Attributes:
        untried: What there was no time for, in words.
    """

    def __init__(self, dense: DenseModel, budget: StoppingRule, longest: float) -> None:
        """`longest` is the seconds that a trial may be expected to take, until one takes more."""
        self._dense, self._deadline, self._longest = dense, budget.deadline, longest
        self._work = budget.work * TUNING.preliminary_share
        self.untried: list[str] = []

    def has_time_for(self, words: str, kept_seconds: float = 0.0) -> bool:
        if self._deadline.seconds_left - kept_seconds > self._longest:
            return True
        self.untried.append(words)
        return False

    def solve(self, request: Request) -> Step | None:
        before, stop = self._deadline.seconds_left, StoppingRule(self._work, self._deadline)
        try:
            choices = self._dense.options(request.batch_size, request.topology, self._deadline)
            return best_step(request, choices, stop, roughly(request.solver))
        except PlanningError:  # The model cannot be traced at this batch size.
            return None
        finally:
            if math.isfinite(before):
                self._longest = max(self._longest, before - self._deadline.seconds_left)

    def seconds_for_changes(self) -> float:
        left = self._deadline.seconds_left
        return left / 2 if math.isfinite(left) else 0.0


def try_batch_sizes(
    request: Request, trials: Trials, now: Step, sizes: Collection[int] | None, kept_seconds: float
) -> list[BatchTrial]:
    """Without `sizes`, it doubles the batch while that fits, and halves it while that gains."""
    steps: dict[int, Step | None] = {request.batch_size: now}

    def rate_at(size: int) -> float:
        if size not in steps and trials.has_time_for(f"Batch size {size}", kept_seconds):
            steps[size] = trials.solve(with_batch_size(request, size))
            if steps[size] is None and not trials.has_time_for(f"Batch size {size}"):
                del steps[size]  # It may have a plan that there was no time to find.
        step = steps.get(size)
        return step.samples_per_second if step else 0.0

    for size in sizes or ():
        rate_at(size)
    if sizes is None:
        for doubling in range(1, TUNING.batch_doublings + 1):
            size = request.batch_size << doubling
            if (request.ascend_range and size > ascend.MAX_BATCH_SIZE) or not rate_at(size):
                break
        size = request.batch_size
        while size > max(1, request.batch_size >> TUNING.batch_doublings) and rate_at(
            size // 2
        ) > rate_at(size):
            size //= 2
    return [
        BatchTrial(size, step.step_ms if step else None, step.samples_per_second if step else None)
        for size, step in sorted(steps.items())
    ]


def best_batch_size(trials: list[BatchTrial], batch_size: int) -> int:
    """A larger batch takes memory and changes how the model learns, so it must clearly gain."""

    def worth(trial: BatchTrial) -> float:
        doublings = math.log2(trial.batch_size)
        return (trial.samples_per_second or 0) / (1 + TUNING.doubling_gain) ** max(doublings, now)

    now = math.log2(batch_size)
    return max(trials, key=lambda one: (worth(one), one.batch_size == batch_size)).batch_size


def recommend(
    request: Request, trials: Trials, now: Step, result: PlanResult
) -> list[Recommendation]:
    """Returns only changes that beat the present bound, so that no gain is just a lucky search."""
    found = []
    for change, changed in _changes(request, result):
        step = trials.solve(changed) if trials.has_time_for(change) else None
        if step and now.samples_per_second:
            gain = step.samples_per_second / now.samples_per_second - 1
            if gain > ANALYSIS.notable_gain and (1 + gain) * now.bound_ms > now.step_ms:
                found.append(Recommendation(change, step.step_ms, step.samples_per_second, gain))
    return sorted(found, key=lambda recommendation: -recommendation.gain)


def _changes(request: Request, result: PlanResult) -> Iterator[tuple[str, Request]]:
    tables = find_tables(request.module, request.sharders, request.constraints)
    choices = [(tables[t.module, t.name], o) for t, o, _ in result.choices() if o.kernel != "quant"]
    wide = [choice for choice in choices if choice[0].weight.dtype == torch.float32]
    largest = sorted(wide, key=lambda choice: -choice[0].weight.numel())
    slowest = sorted(wide, key=lambda choice: -shard_ms(choice[1].runs[0]))
    for table in {table.key: table for table, _ in (*largest[:2], *slowest[:1])}.values():
        yield (
            f"Store {table.full_name} in fp16",
            with_weights(request, [table], lambda w: meta_copy(w, torch.float16)),
        )
    if heavy := [table for table, _ in choices if optimizer_state(table).bytes_per_element]:
        words = f"Train {plural(len(heavy), 'table')} with row-wise Adagrad"
        yield words, with_weights(request, heavy, _with_rowwise_state)
    host, world = compat.host_size(request.topology), request.topology.world_size
    if not (request.ascend_range and world + host > ascend.MAX_RANKS):
        yield f"Add one host, for {world + host} ranks", with_ranks(request, world + host, host)


def _with_rowwise_state(weight: torch.Tensor) -> nn.Parameter:
    made = meta_copy(weight)
    declare_optimizer(made, "rowwise_adagrad")
    return made
