"""Corrects a profile by the measured steps of one plan."""

from collections.abc import Mapping
from dataclasses import replace

from ilp_planner.costs.fitting import rounded
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import PHASES, timeline
from ilp_planner.problem.data import Plan, Problem

_LOOKUP_PHASES = PHASES[0], PHASES[3]
_LEAST_SHARE = 0.02
"""A smaller part of the step is mostly noise, and says nothing of its own rates."""
_MARK = ", corrected"


def _scaled(profile: MachineProfile, lookups: float, others: float) -> MachineProfile:
    step = profile.step
    names = "within_scale", "across_scale", "latency_scale", "module_us", "group_us"
    copies = "output_ns_per_byte", "reorder_ns_per_byte", "dedup_ns_per_id"
    factors = dict.fromkeys((*names, *copies), others) | {"lookup_scale": lookups}
    changes = {name: rounded(getattr(step, name) * factor) for name, factor in factors.items()}
    return replace(profile, step=replace(step, basis="measured", **changes))  # type: ignore[arg-type]


def corrected(
    profile: MachineProfile,
    problem: Problem,
    plan: Plan,
    phases_ms: Mapping[str, float],
    step_ms: float,
) -> MachineProfile:
    """Scales the lookups and the collectives each by its own phases, and then both by the step.

    Phases are timed one at a time, so only the whole step shows how far they overlap.
    """

    def predicted(by: MachineProfile) -> dict[str, float]:
        spans = timeline(with_profile(problem, by), plan)
        return {phase: sum(span.ms for span in spans if span.phase == phase) for phase in PHASES}

    before, factors = predicted(profile), []
    whole = step_ms / (sum(before.values()) or step_ms)
    for phases in (_LOOKUP_PHASES, [phase for phase in PHASES if phase not in _LOOKUP_PHASES]):
        real, expected = (sum(times[phase] for phase in phases) for times in (phases_ms, before))
        is_clear = real > _LEAST_SHARE * step_ms and expected > 0
        factors.append(real / expected if is_clear else whole)
    balanced = _scaled(profile, *factors)
    overlap = step_ms / (sum(predicted(balanced).values()) or step_ms)
    note = (
        f"A plan's step took {step_ms:.3f} ms where {sum(before.values()):.3f} ms was predicted. "
        f"So lookups were scaled by {factors[0] * overlap:.2f}, "
        f"and the rest by {factors[1] * overlap:.2f}."
    )
    return replace(
        _scaled(balanced, overlap, overlap),
        name=profile.name.removesuffix(_MARK) + _MARK,
        held_out_errors={p: error for p, error in profile.held_out_errors.items() if p != "steps"},
        notes=(*profile.notes, note),
    )
