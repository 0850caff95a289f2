"""The pipeline's tuning constants. Work is in the solver's units, of about a second of one core."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanningParameters:
    work_per_table_priced: float = 2e-3
    work_per_shard_priced: float = 1.7e-4
    work_per_shard_partitioned: float = 3e-5
    most_pricing_work: float = 3.0  # Beyond it, a finer grid of cache factors gains too little.

    notable_dedup_gain: float = 0.05
    wide_gap: float = 0.25  # A timeout that leaves it is warned of, and a restart searches again.
    stale_margin: float = 0.02  # Two searches may differ by this, so a smaller loss is no news.

    preliminary_share: float = 0.25  # Of the work, for a search that only gives a start or advice.
    batch_doublings: int = 5  # Advice goes no further from the batch that the model is tuned for,
    doubling_gain: float = 0.05  # and each doubling must gain this, since it changes training.

    # The finest of these grids of cache factors that is quick to price is the one used.
    cache_grids: tuple[tuple[float, ...], ...] = (
        (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
        (0.02, 0.1, 0.2, 0.35, 0.5, 0.75),
        (0.05, 0.2, 0.6),
    )
    grid_subdivisions: int = 4


TUNING = PlanningParameters()
