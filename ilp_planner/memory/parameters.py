"""The tuning constants of tracing, and of choosing what to recompute."""

from dataclasses import dataclass


@dataclass(frozen=True)
class TracingParameters:
    most_value_bytes: int = 2**28  # A trace computes the values of no larger tensor,
    most_kept_bytes: int = 2**20  # and remembers those of tensors up to this size.

    # Each set of submodules to recompute takes a whole trace, so only some are tried.
    depths: int = 4
    sets_per_depth: int = 6
    least_saving: float = 0.01  # A set that saves a smaller share of the last one's is no choice.


TUNING = TracingParameters()
