"""The tuning constants of tracing, and of the execution plan."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ExecutionParameters:
    most_value_bytes: int = 2**28  # A trace computes the values of no larger tensor,
    most_kept_bytes: int = 2**20  # and remembers those of tensors up to this size.

    # Each stage may take this share of the timeout, and the advice gets what is left.
    tracing_share: float = 0.3
    final_share: float = 0.35
    spare_share: float = 0.05  # This much is kept back, since the last trace cannot be cut short.

    depths: int = 4  # Submodules to recompute are looked for down to this depth of the model.
    sets_per_depth: int = 6
    least_saving: float = 0.01  # A set must save this share of the last one's memory to be kept.
    forward_share: float = 1 / 3  # The forward pass is taken to be this share of the dense time.

    advice_gap: float = 0.002
    batch_doublings: int = 5
    largest_tables: int = 2  # Half precision is tried for so many of the largest tables.
    notable_gain: float = 0.01
    doubling_gain: float = 0.05  # A larger batch is recommended only if each doubling gains this.
    batch_trials_share: float = 0.6  # This much of the advice's time may go to batch sizes.
    advice_share: float = 0.25  # Each solve for the advice gets this share of a plan's work.


TUNING = ExecutionParameters()
