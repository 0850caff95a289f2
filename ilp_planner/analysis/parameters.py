"""The tuning constants of the analyses. A share is of the time and the work that are left."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AnalysisParameters:
    trial_gap: float = 0.005
    least_trial_work: float = 0.1
    trial_work_per_table: float = 1e-4  # A trial counts this, even if it ends before any search.
    repricing_work_per_table: float = 2e-3
    probe_share: float = 0.5  # Asking whether one problem has a plan may take this share.
    guess_growth: int = 4  # Until an amount is found to fit, the step up grows by this factor.

    diagnosis_work: float = 4.0
    conflict_share: float = 0.4
    rule_fixes_share: float = 0.25
    memory_fix_share: float = 0.4
    option_fixes_share: float = 0.5
    most_option_fixes: int = 3
    single_table_fixes: int = 2  # So many of the largest tables are each tried alone.
    most_rank_growth: int = 64

    most_rules_lifted: int = 12
    notable_gain: float = 0.01
    even_above: float = 0.95  # Work is spread evenly if ranks average this share of the slowest.
    dominant_above: float = 0.5  # One table sets a rank's time if it takes this share of it.

    searches_per_sizing: int = 8  # All of a sizing gets the work of so many plans.
    resident_share: float = 0.5  # Sizing without offloading gets this, and with it, the rest.
    rank_search_share: float = 0.6
    pricing_work_per_rank: float = 2e-4
    first_look_work: float = 0.4  # Each size gets this at first, and so many times more each round.
    look_growth: float = 3.0
    look_spacing: float = 1.3
    look_ahead: float = 8.0  # No size is tried that is so many times one that was left undecided.
    least_hbm_share: float = 0.4
    hbm_factors: tuple[float, ...] = (1, 1.25, 1.5, 2)  # Costs are shown at these multiples.


TUNING = AnalysisParameters()
