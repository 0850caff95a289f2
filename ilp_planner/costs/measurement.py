"""The measured steps of a plan, beside what a profile predicts."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ilp_planner.costs.correction import corrected
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.costs.timeline import PHASES, timeline
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.wording import join_lines, plural

_MOST_RANKS_SHOWN = 16


@dataclass(frozen=True)
class PhaseTimes:
    """One phase of a step, run by itself, with a time for each rank.

    In a collective the ranks wait for each other, so they are all predicted the slowest one's time.
    """

    name: str
    measured_ms: tuple[float, ...]
    predicted_ms: tuple[float, ...] | None


@dataclass(frozen=True, repr=False)
class Measurement:
    """What `measure_plan` saw. Without a profile, nothing is predicted, and nothing corrected.

    Attributes:
        measured_ms: The lower quartile of whole steps, each to the end of its slowest rank.
        phases: These do not overlap as they do in a whole step, so they may add up to more.
        corrected_profile: The profile, scaled so that it predicts this plan's step.
    """

    measured_ms: float
    predicted_ms: float | None
    steps: int
    phases: tuple[PhaseTimes, ...]
    corrected_profile: MachineProfile | None

    def __repr__(self) -> str:
        ranks = len(self.phases[0].measured_ms)
        sample = f"{plural(self.steps, 'step')} on {plural(ranks, 'rank')}"
        lines = [f"A step takes {self.measured_ms:.3f} ms, measured over {sample}."]
        if self.predicted_ms is None:
            lines.append("Give a profile to see the prediction beside it.")
        else:
            error = self.predicted_ms / self.measured_ms - 1
            lines.append(f"The prediction is {self.predicted_ms:.3f} ms ({error:+.0%}).")
        totals = np.sum([phase.measured_ms for phase in self.phases], axis=0)
        shown = sorted(np.argsort(-totals, kind="stable")[:_MOST_RANKS_SHOWN].tolist())
        rows = [
            ["rank", *(phase.name for phase in self.phases)],
            *([str(rank), *(_cell(phase, [rank]) for phase in self.phases)] for rank in shown),
            ["most", *(_cell(phase, range(ranks)) for phase in self.phases)],
        ]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines.append(
            "Each phase by itself, in ms"
            + ("" if self.predicted_ms is None else ", as measured / predicted")
            + ":"
        )
        lines += ["  ".join(map(str.rjust, row, widths)) for row in rows]
        lines += [f"Only the {len(shown)} slowest ranks are listed."] * (len(shown) < ranks)
        return join_lines(lines)


def _cell(phase: PhaseTimes, ranks: Sequence[int]) -> str:
    both = filter(None, (phase.measured_ms, phase.predicted_ms))
    return " / ".join(f"{max(times[rank] for rank in ranks):.2f}" for times in both)


def measurement_of(
    step_ms: float,
    steps: int,
    by_rank: Sequence[Sequence[float]],
    priced: tuple[Problem, Plan] | None,
    profile: MachineProfile | None,
) -> Measurement:
    """`by_rank` has each rank's time for each of `PHASES`, and `priced` has step prices."""
    spans, phases = timeline(*priced) if priced else [], []
    for name, measured in zip(PHASES, zip(*by_rank, strict=True), strict=True):
        own = (s.busy_ms if "lookups" in name else s.ms for s in spans if s.phase == name)
        predicted = np.zeros(len(by_rank)) + sum(own)
        phases.append(PhaseTimes(name, measured, tuple(predicted.tolist()) if priced else None))
    slowest = {phase.name: max(phase.measured_ms) for phase in phases}
    return Measurement(
        measured_ms=step_ms,
        predicted_ms=float(sum(span.ms for span in spans)) if priced else None,
        steps=steps,
        phases=tuple(phases),
        corrected_profile=corrected(profile, *priced, slowest, step_ms)
        if priced and profile
        else None,
    )
