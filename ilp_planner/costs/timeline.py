"""Takes a predicted step apart: by the goal's terms, and into phases in the order that they run."""

from dataclasses import dataclass, replace

import numpy as np

from ilp_planner.problem.arrays import Floats
from ilp_planner.problem.data import Plan, Problem, choices_of
from ilp_planner.problem.goals import STEP_TIME, Term
from ilp_planner.problem.loads import PlanLoads

PHASES = (
    "forward lookups",
    "forward collectives",
    "backward collectives",
    "backward lookups",
    "replicated tables",
)
"""The phases that can be timed. The last is the backward pass and the all-reduce of replicas."""


@dataclass(frozen=True)
class Span:
    """A stretch of a step, which ends when its slowest rank does.

    Attributes:
        phase: The one of `PHASES` that it is a part of.
        resource: `device`, `within` or `across` for a link, or `fixed` for latency and launches.
        busy_ms: For each rank, how much of the stretch its device or link is busy.
    """

    phase: str
    resource: str
    ms: float
    busy_ms: Floats


def part_times(problem: Problem, plan: Plan) -> dict[str, float]:
    """Returns the parts that `step_ms` is the sum of."""
    loads = PlanLoads(problem, plan, optional_costs=False)
    return {
        name: sum(map(loads.term, terms)) for name, terms in STEP_TIME.parts(loads.runs).items()
    }


def timeline(problem: Problem, plan: Plan) -> list[Span]:
    """Returns the spans of a step in their order. They add up to `step_ms`."""
    loads = PlanLoads(problem, plan, optional_costs=False)
    runs, model, world = loads.runs, problem.step_model, len(problem.ranks)
    assert model
    parts, times = STEP_TIME.parts(runs), part_times(problem, plan)
    replicas = runs.per_run(
        o.sharding_type == "data_parallel" for _, o, _ in choices_of(problem, plan)
    ).astype(bool)

    def busy(per_shard: Floats, sharing: float) -> Floats:
        own = loads.per_rank(per_shard)
        return own * (1 - sharing) + own.mean() * sharing

    def spans(part: str, resource: str, by_phase: dict[str, Floats]) -> list[Span]:
        """Divides a part among phases, in proportion to the busiest rank of each."""
        sharing = model.lookup_sharing if resource == "device" else model.link_sharing
        found = {phase: busy(load, sharing) for phase, load in by_phase.items()}
        scale = times[part] / (sum(one.max() for one in found.values()) or 1.0)
        return [
            Span(phase, resource, one.max() * scale, one * min(scale, 1))
            for phase, one in found.items()
        ]

    def backward(field: str, phase: str) -> dict[str, Floats]:
        return {phase: runs[field] * ~replicas, PHASES[4]: runs[field] * replicas}

    def charge(term: Term, among: Floats) -> float:
        return loads.term(replace(term, per_shard=term.per_shard * among))

    found = spans("forward lookups", "device", {PHASES[0]: runs["step.fwd_lookup_ms"]})
    found += spans("backward lookups", "device", backward("step.bwd_lookup_ms", PHASES[3]))
    for link in ("within", "across"):
        by_phase = {
            PHASES[1]: runs[f"step.fwd_{link}_ms"],
            **backward(f"step.bwd_{link}_ms", PHASES[2]),
        }
        found += spans(f"links {link} hosts", link, by_phase)
    modules, collectives, kernels = parts["fixed charges"]
    exchange_ms = (
        loads.term(modules) + times["copying outputs"] + charge(collectives, ~replicas)
    ) / 2
    fixed = (
        loads.term(kernels) / 2,
        exchange_ms,
        exchange_ms,
        charge(kernels, ~replicas) / 2,
        charge(kernels, replicas) / 2 + charge(collectives, replicas),
    )
    found += [
        Span(phase, "fixed", ms, np.full(world, ms))
        for phase, ms in zip(PHASES, fixed, strict=True)
    ]
    return sorted((span for span in found if span.ms), key=lambda span: PHASES.index(span.phase))
