"""Times real steps of a few plans on the job's own batches, and picks the fastest."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import cycle
from statistics import median
from typing import Any

from torchrec.distributed.types import ShardingPlan

from ilp_planner.measure.features import Features
from ilp_planner.measure.job import Job, typical
from ilp_planner.measure.parameters import TUNING as MEASURING
from ilp_planner.measure.steps import ShardedStep, copies_of
from ilp_planner.problem.data import LAYOUT_OF_TYPE
from ilp_planner.sharding.failing import disposable_groups
from ilp_planner.sharding.joining import Tables
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.sharding.progress import say
from ilp_planner.sharding.wrapping import Additions


@dataclass(frozen=True)
class Entrant:
    name: str
    plan: ShardingPlan
    predicted_ms: float


@dataclass
class Timing:
    """The steps that a plan took, or why it was dropped."""

    steps_ms: list[float] = field(default_factory=list)
    failure: str = ""

    @property
    def ms(self) -> float | None:
        return typical(self.steps_ms) if self.steps_ms and not self.failure else None


@dataclass(frozen=True)
class Course:
    """All that a plan's steps need. They run on copies of the tables, one plan at a time."""

    tables: Tables
    sharders: Sequence[Any]
    features: Sequence[Features]
    additions: Additions

    def time_steps(self, job: Job, plan: ShardingPlan, seconds: float) -> list[float]:
        start, (least, most) = time.monotonic(), TUNING.timed_steps
        modules = copies_of({table.path: table.module for table in self.tables.values()})
        step = ShardedStep(job, modules, plan, self.sharders)
        for path, sharded in step.modules.items():
            self.additions.add_to(path, sharded)
        times = []
        for timed, batch in enumerate(cycle(self.features), 1 - MEASURING.warm_steps):
            times.append(job.slowest_ms(partial(step.run, step.distribute(batch)), 1))
            if timed >= most or (timed >= least and job.most(time.monotonic() - start) > seconds):
                break
        return times[MEASURING.warm_steps :]


def race(job: Job, course: Course, entrants: Sequence[Entrant], seconds: float) -> list[Timing]:
    """Every rank calls this, and gets the same timings. Time may be too short for some."""
    start, timings = time.monotonic(), [Timing() for _ in entrants]
    laps = list(zip(entrants, timings, strict=True)) * (TUNING.passes if entrants[1:] else 1)
    least_steps = MEASURING.warm_steps + TUNING.timed_steps[0]
    kinds = {
        one.sharding_type for e in entrants for p in e.plan.plan.values() for one in p.values()
    }
    by_hosts = any(LAYOUT_OF_TYPE[kind] == "whole_hosts" for kind in kinds)
    shortest_lap = 0.0  # The time of building a plan and taking the fewest steps, once it is known.
    while laps:
        with disposable_groups(job, by_hosts, seconds / len(entrants)) as groups:
            while laps:
                (entrant, timing), spent = laps.pop(0), job.most(time.monotonic() - start)
                needed = max(shortest_lap, least_steps * entrant.predicted_ms / 1000)
                if timing.failure or spent + needed >= seconds:
                    continue
                if job.rank == 0:
                    say(f"Timing {entrant.name}")
                allowed = (seconds - spent) / (len(laps) + 1)
                found = groups.attempt(
                    partial(course.time_steps, plan=entrant.plan, seconds=allowed)
                )
                if isinstance(found, str):
                    timing.failure = found
                    break
                timing.steps_ms += found
                if len(found) == TUNING.timed_steps[0]:
                    shortest_lap = max(shortest_lap, job.most(time.monotonic() - start) - spent)
    return timings


def winner(timings: Sequence[Timing]) -> int:
    """Returns the fastest plan's index. Within the noise it is the first, the predicted best."""
    standing = [index for index, one in enumerate(timings) if not one.failure] or [0]
    measured = {index: ms for index in standing if (ms := timings[index].ms)}
    if (first := standing[0]) not in measured:
        return first
    fastest = min(measured, key=measured.__getitem__)
    spreads = (median(timings[i].steps_ms) / measured[i] - 1 for i in (first, fastest))
    noise = max(TUNING.least_noise, *spreads)
    return fastest if measured[first] > measured[fastest] * (1 + noise) else first
