"""Times FBGEMM's kernels, forward and backward, on tables that are drawn at random."""

import math
import random
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType

from ilp_planner.adapter.read.optimizers import needs_fp32_weights, state_bytes_of
from ilp_planner.costs.caches import NO_MISSES, cache_misses
from ilp_planner.costs.fitting import LookupTiming
from ilp_planner.costs.lookups import lookup_work
from ilp_planner.measure.job import Job, typical
from ilp_planner.measure.parameters import TUNING, log_uniform
from ilp_planner.problem.ids import IdSpread
from ilp_planner.problem.step import Demand

_OPTIMIZERS = ("EXACT_SGD", "EXACT_ROWWISE_ADAGRAD", "EXACT_ADAGRAD", "ADAM")
_CACHED = "fused_uvm_caching"


@dataclass(frozen=True)
class Lookup:
    """One launch of a kernel. Each of its tables has this shape, and gets this demand."""

    kernel: str
    tables: int
    rows: int
    columns: int
    demand: Demand
    cache_factor: float


@dataclass(frozen=True)
class TimedLookup:
    """`distinct` and `fetched` are the rows of one table that a batch touches, and that miss."""

    lookup: Lookup
    distinct: float
    fetched: float
    forward_ms: float
    backward_ms: float

    def timing(self, least_row_bytes: float) -> LookupTiming:
        one, demand = self.lookup, self.lookup.demand
        misses = NO_MISSES
        if one.kernel == _CACHED:
            misses = cache_misses(IdSpread(one.rows), demand.ids, one.cache_factor, self.fetched)
        counts = demand.ids, demand.bags, self.distinct, misses
        work = lookup_work(demand, (one.rows, one.columns), *counts, least_row_bytes)
        total = {unit: amount * one.tables for unit, amount in work.items()}
        return LookupTiming(one.kernel, total, self.forward_ms, self.backward_ms)


def kernels_of(device: torch.device) -> list[str]:
    return ["fused", "dense", *(["fused_uvm", _CACHED] if device.type == "cuda" else [])]


def _draw(
    rng: random.Random, kernel: str, elements: float, most_bytes: float, device: str
) -> Lookup:
    """Draws tables whose ids, times their width, are up to so many elements."""
    tables, columns = rng.choice((1, 2, 4, 8)), rng.choice(TUNING.widths)
    pooling, element_bytes = rng.choice(TUNING.poolings), 4
    optimizer = rng.choice(_OPTIMIZERS[: 3 if device == "cpu" else 4])
    if kernel == "dense":
        optimizer, pooling = _OPTIMIZERS[0], pooling or (device == "cpu")  # See rule R7.
    elif rng.random() < TUNING.half_chance and not needs_fp32_weights(optimizer):
        element_bytes = 2
    ids = elements * log_uniform(rng, 0.05, 1) / tables / max(columns, 32)
    batch_size, state = max(1, round(ids / (pooling or 1))), state_bytes_of(optimizer)
    ids = batch_size * (pooling or 1)
    demand = Demand(
        batch_size, ids, batch_size * bool(pooling), element_bytes, 4, 4, 4, optimizer, *state
    )
    most_rows = most_bytes / tables / columns / (element_bytes + state[0] + 4 * (kernel == "dense"))
    rows = max(32, int(min(most_rows, ids * log_uniform(rng, 0.01, 20))))
    return Lookup(kernel, tables, rows, columns, demand, rng.choice((0.2, 0.5, 0.9)))


def _kernel(lookup: Lookup, device: torch.device) -> torch.nn.Module:
    """Builds the kernel that TorchRec builds for a group of such shards."""
    shape, demand, places = (lookup.rows, lookup.columns), lookup.demand, tbe.EmbeddingLocation
    mode = tbe.PoolingMode.SUM if demand.bags else tbe.PoolingMode.NONE
    if lookup.kernel == "dense":
        dense = tbe.DenseTableBatchedEmbeddingBagsCodegen
        return dense([shape] * lookup.tables, pooling_mode=mode, use_cpu=device.type == "cpu").to(
            device
        )
    place = {"fused_uvm": places.MANAGED, _CACHED: places.MANAGED_CACHING}.get(
        lookup.kernel, places.HOST if device.type == "cpu" else places.DEVICE
    )
    return tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(*shape, place, tbe.ComputeDevice[device.type.upper()])] * lookup.tables,
        pooling_mode=mode,
        optimizer=EmbOptimType[demand.optimizer],
        weights_precision=SparseType.FP32 if demand.element_bytes == 4 else SparseType.FP16,
        cache_load_factor=lookup.cache_factor,
        device=device,
    )


def _time(job: Job, lookup: Lookup) -> TimedLookup:
    """Each repeat has other ids, so that a cache is as warm as it is in training."""
    kernel, demand = _kernel(lookup, job.device), lookup.demand
    ids, is_cached = int(demand.ids) * lookup.tables, lookup.kernel == _CACHED
    offsets = torch.arange(0, ids + 1, int(demand.ids) // demand.batch_size, device=job.device)
    generator = torch.Generator(job.device).manual_seed(0)
    warm = 1 + is_cached * math.ceil(-math.log1p(-lookup.cache_factor) * lookup.rows / demand.ids)
    times, gradient = [], None
    for _ in range(warm + TUNING.repeats):
        values = torch.randint(lookup.rows, (ids,), device=job.device, generator=generator)
        output, forward_ms = job.time_alone(lambda: kernel(values, offsets))  # noqa: B023
        gradient = torch.ones_like(output) if gradient is None else gradient
        times.append((forward_ms, job.time_alone(lambda: output.backward(gradient))[1]))  # noqa: B023
    distinct = -lookup.rows * math.expm1(-demand.ids / lookup.rows)
    fetched = distinct * (1 - lookup.cache_factor) * is_cached
    return TimedLookup(lookup, distinct, fetched, *typical(times[warm:]))


def time_lookups(
    job: Job, most_bytes: float, seconds: float, notify: Callable[[str], None]
) -> tuple[list[TimedLookup], dict[str, str]]:
    """Each rank draws tables of its own. Returns all ranks' timings, and why any kernel failed."""
    rng, kernels = random.Random(job.rank), kernels_of(job.device)
    timed: list[TimedLookup] = []
    failures = {}
    for kernel in kernels:
        notify(f"lookups with the {kernel} kernel")
        try:
            timed += _time_kernel(job, rng, kernel, most_bytes, seconds / len(kernels))
        except (RuntimeError, AssertionError, KeyError) as error:  # The other ranks must go on.
            failures[kernel] = f"{type(error).__name__}: {error}".splitlines()[0]
    gathered = job.gather((timed, failures))
    failures = {kernel: why for _, some in gathered for kernel, why in some.items()}
    return [
        one for some, _ in gathered for one in some if one.lookup.kernel not in failures
    ], failures


def _time_kernel(
    job: Job, rng: random.Random, kernel: str, most_bytes: float, seconds: float
) -> list[TimedLookup]:
    """The tables grow or shrink until the largest take about `lookup_ms`."""
    end, elements = time.monotonic() + seconds, float(TUNING.least_lookup_elements)
    timed: list[TimedLookup] = []
    least, most = (-(-n // job.ranks) for n in (TUNING.least_lookups, TUNING.most_lookups))
    if job.accelerators:  # Small lookups show only the launch, however many ranks time them.
        least = max(least, TUNING.least_device_lookups)
        elements = max(elements, most_bytes * TUNING.first_elements_per_byte)
    while len(timed) < least or (len(timed) < most and time.monotonic() < end):
        one = _time(job, _draw(rng, kernel, elements, most_bytes, job.device.type))
        timed.append(one)
        share = one.lookup.demand.ids * one.lookup.tables * max(one.lookup.columns, 32) / elements
        change = TUNING.lookup_ms * share / (one.forward_ms + one.backward_ms)
        elements = min(
            max(elements * change**0.5, TUNING.least_lookup_elements),
            most_bytes * TUNING.most_elements_per_byte,
        )
    return timed
