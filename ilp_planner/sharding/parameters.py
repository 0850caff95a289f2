"""The tuning constants of `shard_model`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class ShardingParameters:
    sample_batches: int = 16  # Each rank reads at most so many.

    # These are shares of `seconds`. The race gets what they leave.
    calibration_share: float = 0.6
    stock_share: float = 0.1
    rivals_share: float = 0.1

    stock_seconds_per_table_and_rank: float = 2e-3  # Its enumeration, which no timeout covers.
    stock_proposers: int = 4  # Its timeout holds for each of them.
    stock_seconds_for_checkpoints: float = 20.0
    most_readings_of_a_checkpoint: int = 1000  # With more, its order is taken not to be shown.
    most_slowdown: float = 1.5  # No prediction is so far off that a slower rival of ours could win.

    passes: int = 2  # Each plan is timed so often, in turn, since a machine's speed drifts.
    timed_steps: tuple[int, int] = (3, 30)
    least_noise: float = 0.03
    least_wait_seconds: float = 10.0  # Gloo's ranks wait at least so long for one that has failed.
    watch_seconds: float = 0.5


TUNING = ShardingParameters()
