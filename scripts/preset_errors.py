"""Compares the presets with each source of published timings, for `fit_presets.py`."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from statistics import fmean, geometric_mean

import published_timings as published
from preset_rates import (
    CACHED,
    FITTED_TRACES,
    H100,
    LEAST_ROW_BYTES,
    benchmark_timing,
    even_work,
    fit_backward,
    fit_lookups,
    plain_step,
    traced_timing,
    whole_step_ms,
)

from ilp_planner import MachineProfile
from ilp_planner.costs.fitting import LookupTiming
from ilp_planner.costs.lookups import work_ms
from ilp_planner.costs.profile import LookupRate
from ilp_planner.problem.ids import IdSpread
from ilp_planner.problem.step import Demand

Comparison = tuple[str, float, float]
"""What was timed, its milliseconds, and the prediction."""


def _passes(name: str, timing: LookupTiming, rate: LookupRate) -> list[Comparison]:
    """The launch is fitted to backward passes, so it counts for those."""
    backward_ms = rate.launch_us / 1e3 + work_ms(timing.work, rate.backward_ns)
    return [
        (f"{name}, forward", timing.forward_ms, work_ms(timing.work, rate.forward_ns)),
        (f"{name}, backward", timing.backward_ms, backward_ms),
    ]


def _both_passes(name: str, timing: LookupTiming, rates: Sequence[LookupRate]) -> Comparison:
    rate = next(rate for rate in rates if rate.kernel == timing.kernel)
    ms = timing.forward_ms + timing.backward_ms
    return f"{name}, {timing.kernel}", ms, ms * (1 + timing.error(rate))


def h200_runs(h200: MachineProfile) -> Iterator[Comparison]:
    for (kernel, rows, ids), times in published.H200_MS.items():
        distinct = IdSpread(rows, 1.05).distinct(ids)
        for optimizer, ms in zip(("sgd", "adam"), times, strict=True):
            timing = benchmark_timing(kernel, optimizer, 1, rows, 128, ids, distinct, ms, 0.0)
            yield _both_passes(f"{ids} ids, {optimizer}", timing, h200.lookups)


def width_sweep(h100: MachineProfile, least_row_bytes: float) -> Iterator[Comparison]:
    """Its GPU is not named, so the predictions get one scale. It gave `LEAST_ROW_BYTES`."""
    demand, rates = Demand(1, 2**18 * 9.5, 2**18), h100.lookups[0].forward_ns
    times = published.WIDTH_SWEEP_MS
    plain = {dim: work_ms(even_work(demand, 400_000, dim, least_row_bytes), rates) for dim in times}
    scale = geometric_mean(times[dim] / plain[dim] for dim in times)
    return ((f"width {dim}", ms, plain[dim] * scale) for dim, ms in times.items())


def offload_runs(h100: MachineProfile) -> Iterator[Comparison]:
    in_hbm = published.step_ms(published.offload_plan("fused"), h100)
    for factor, ms in published.OFFLOAD_MS.items():
        result = published.offload_plan(CACHED if factor else "fused_uvm", factor)
        yield f"load factor {factor}", ms, published.step_ms(result, h100) - in_hbm


def left_out(
    presets: dict[str, MachineProfile],
    fitted: Sequence[LookupTiming],
    later: Sequence[LookupTiming],
) -> dict[str, list[Comparison]]:
    """Predicts each source by a fit that has none of its timings."""
    h100, steps = presets["h100"], published.SEQUENCE_STEP_MS
    no_traces = fit_lookups(fitted, H100, traces=())[0]
    launch_us, backward = fit_backward([], FITTED_TRACES)
    only_traces = replace(no_traces, launch_us=launch_us, backward_ns=backward)
    no_steps = replace(h100, step=plain_step(h100.lookups, H100))
    return {
        "later runs of the H100 benchmark": [_both_passes("H100", t, h100.lookups) for t in later],
        "the H100 benchmark's backward pass in HBM": [
            _passes("H100", t, only_traces)[1] for t in (*fitted, *later) if t.kernel == "fused"
        ],
        "the benchmark on an H200": list(h200_runs(presets["h200"])),
        "traces": [
            one
            for trace in (*FITTED_TRACES, published.V100)
            for one in _passes(trace.gpu, traced_timing(trace, H100.hbm), no_traces)
        ],
        "whole steps": [(f"dedup {d}", ms, whole_step_ms(no_steps, d)) for d, ms in steps.items()],
        "width sweep": list(width_sweep(h100, 0)),
        "offloading": list(offload_runs(h100)),
    }


def as_shipped(presets: dict[str, MachineProfile]) -> dict[str, list[Comparison]]:
    """Predicts the sources that the presets are fitted to, and the V100's trace."""
    h100, large, steps = presets["h100"], published.A100_LARGE, published.SEQUENCE_STEP_MS
    unscaled = traced_timing(large, large.hbm_gb_per_s)
    return {
        "the A100 40GB's trace by a100": _passes("A100", unscaled, presets["a100"].lookups[0]),
        "traces, at their own bandwidths": [
            one
            for trace in (*FITTED_TRACES, published.V100)
            for one in _passes(trace.gpu, traced_timing(trace, H100.hbm), h100.lookups[0])
        ],
        "whole steps": [(f"dedup {d}", ms, whole_step_ms(h100, d)) for d, ms in steps.items()],
        "width sweep": list(width_sweep(h100, LEAST_ROW_BYTES)),
    }


def relative_errors(comparisons: Sequence[Comparison]) -> list[float]:
    return [abs(predicted / measured - 1) for _, measured, predicted in comparisons]


def print_comparisons(title: str, sources: dict[str, list[Comparison]]) -> None:
    for source, comparisons in sources.items():
        print(f"{title}, {source}: {summary(relative_errors(comparisons))}")
        for name, measured, predicted in comparisons:
            print(f"    {name}: {measured:.3f} ms, predicted {predicted:.3f}")


def summary(errors: Sequence[float]) -> str:
    return f"mean {fmean(errors):.1%}, worst {max(errors):.1%}, of {len(errors)}"
