"""The tuning constants of calibration, of timing steps and of counting ids."""

import math
import random
from dataclasses import dataclass


@dataclass(frozen=True)
class MeasureParameters:
    """What is timed is sized by how long it takes, so one set serves a laptop and a GPU cluster."""

    # Each stage may use this share of calibration's time, and whole steps get what is left.
    collectives_share: float = 0.2
    lookups_share: float = 0.12
    repeats: int = 3
    # A rank's tables take at most this share of its free memory, and at most so many bytes.
    memory_share: float = 0.125
    most_device_bytes: int = 2**31
    most_machine_bytes: int = 2**29  # This is for all CPU ranks of a machine together.

    least_buffer_bytes: int = 2**12
    buffer_growth: int = 4
    least_buffers: int = 4
    buffer_share: float = 0.125  # The largest buffer takes this share of the tables' memory.
    burst_ms: float = 2.0  # Shorter calls are timed in a row, for about this long.
    most_burst_calls: int = 20

    widths: tuple[int, ...] = (8, 16, 32, 64, 128, 128, 256, 512)
    poolings: tuple[int, ...] = (0, 1, 2, 5, 10, 30, 80)  # 0 stands for a sequence table.
    least_row_bytes: tuple[int, ...] = (0, 64, 128, 256)  # The one that fits best is kept.
    half_chance: float = 0.25
    lookup_ms: float = 8.0
    least_lookup_elements: int = 2**16
    least_lookups: int = 16  # Each kernel is timed at least so often, by all ranks together.
    most_lookups: int = 240
    least_device_lookups: int = 12  # An accelerator times at least so many by itself.
    # The elements that are looked up, for each byte that the tables may take.
    first_elements_per_byte: float = 1 / 64
    most_elements_per_byte: float = 1 / 16

    loose_fit: float = 0.2
    least_models: int = 3
    most_models: int = 20
    timed_steps: tuple[int, int] = (3, 7)  # A plan gets as many as take about `trial_ms`.
    trial_ms: float = 700.0
    # A model is sized for these times, with its tables whole and balanced.
    links_ms: tuple[float, float] = (60.0, 500.0)
    # A shaped link lets a first burst through at once. Its time is then so many such head starts.
    head_starts: tuple[float, float] = (12.0, 35.0)
    lookups_ms: tuple[float, float] = (5.0, 120.0)
    lookups_lead: float = 3.0  # They shrink only once the links' time has shrunk by this factor.
    small_chance: float = 0.35  # A table is small enough to be replicated.
    most_halvings: int = 8  # A plan that is too slow or large gets half as many split tables.
    most_slowdown: float = 2.5  # No plan of a model is to be this much slower than that one.
    tables: tuple[int, int] = (10, 128)
    most_batch_size: int = 32768
    most_pooling: int = 200
    most_input_ms: float = 400.0  # Distributing a trial's ids is not timed, but takes time.

    # Ids are counted in so many parts of the rows. Most numbers of ranks divide it.
    row_parts: int = 3840
    parts_tested_together: tuple[int, ...] = (4, 32, 3840)
    uneven_chance: float = 1e-4  # Rows are uneven if even ones would so rarely give such counts.
    batch_fractions: tuple[int, ...] = (1, 4, 16)  # Distinct ids are counted in 1 / each of these.
    kept_hashes: int = 8192  # The distinct ids of several batches are then about 1% off.
    most_joined: int = 1024

    warm_steps: int = 2
    like_planned: float = 0.2  # Saved prices hold for batches whose ids are within this share.


TUNING = MeasureParameters()


def log_uniform(rng: random.Random, low: float, high: float) -> float:
    """Draws from one of the ranges above, with each order of magnitude as likely as any other."""
    return math.exp(rng.uniform(math.log(low), math.log(high)))
