"""The tuning constants of the analyses. Work is in the solver's units."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AnalysisParameters:
    trial_gap: float = 0.005  # A trial only has to tell a notable gain from none.
    notable_gain: float = 0.01
    least_trial_work: float = 0.1  # It is enough for a first plan, even when the budget is spent.
    diagnosis_work: float = 4.0  # An error should come within seconds.
    most_trials: int = 12  # Of one kind, such as rules to lift. More would not be read.
    most_advice: int = 4  # Beside our own plan.

    # A sizing tries sizes that lie this far apart, with little work each, and then more.
    searches_per_sizing: int = 8
    first_look_work: float = 0.4
    look_growth: float = 3.0
    look_spacing: float = 1.3


TUNING = AnalysisParameters()
