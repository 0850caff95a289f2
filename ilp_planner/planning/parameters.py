"""The pipeline's tuning constants. A share is of the work that is left."""

from dataclasses import dataclass


@dataclass(frozen=True)
class PlanningParameters:
    work_per_shard_priced: float = 1.7e-4
    work_per_table: float = 5e-4
    decoding_seconds_per_shard: float = 2e-5
    stats_seconds_per_shard: float = 4e-5

    notable_dedup_gain: float = 0.05
    wide_gap: float = 0.25  # A timeout that leaves it is warned of, and a restart searches again.
    stale_margin: float = 0.02  # A reused plan is stale if it is this much over its tolerance.

    group_trials_share: float = 0.6  # The best group size then gets the rest.
    first_look_share: float = 0.25  # The sizes that may still be the best then get the rest.
    least_look_work: float = 0.1  # With less than this and the next, no plan is found at all.
    least_look_work_per_table: float = 4e-3
    group_trial_gap: float = 0.005

    second_goal_share: float = 0.4  # This and the next two are the least shares of all the work.
    catching_up_share: float = 0.25
    stock_share: float = 0.15
    notable_catching_up: float = 0.01  # The user is told if keeping up with stock costs this much.
    # A critical path `moot_wait` above `max_rank` settles the goal, once this share of the work is
    # done, or sooner with more tables than this and a gap as narrow as this.
    moot_share: float = 0.15
    moot_tables: int = 64
    moot_gap: float = 0.03
    moot_wait: float = 0.25
    late_moot_share: float = 0.3  # After this share, a shorter wait settles it too.
    late_moot_wait: float = 0.15

    proposals_share: float = 1 / 3
    work_per_shard_listed: float = 5e-6
    work_per_shard_partitioned: float = 3e-5
    work_per_shard_proposed: float = 5e-7
    shards_per_rank: int = 4  # The partitioner takes as long over a rank as over so many shards.
    copy_factor: int = 4  # Copying a plan takes this many times as long as partitioning it.

    # Each search before the widest one is rough, and only supplies a starting plan.
    rough_gap: float = 0.005
    default_options_share: float = 0.7
    coarse_grid_share: float = 0.5
    untimed_rough_share: float = 0.2  # Without a timeout, this takes the place of both.
    # The finest of these grids of cache factors that there is time to price is the one used.
    cache_grids: tuple[tuple[float, ...], ...] = (
        (0.01, 0.02, 0.05, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9),
        (0.02, 0.1, 0.2, 0.35, 0.5, 0.75),
        (0.05, 0.2, 0.6),
    )
    grid_subdivisions: int = 4
    sampled_tables: int = 50  # The work of pricing more options is estimated from so many tables.
    wider_pricing_share: float = 0.5
    untimed_wider_pricing_work: float = 6.0  # Or as much as the whole search gets.
    untimed_fine_grid_work: float = 3.0  # Many tables gain little from any but the coarsest grid.
    untimed_free_pricing_work: float = 2.0  # Wider options beyond this shorten the search.
    least_wider_pricing_share: float = 0.125  # This one is a share of all the work.


TUNING = PlanningParameters()
