"""Fits the presets' lookups and step rates, for `fit_presets.py`."""

import json
import subprocess
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import published_timings as published

from ilp_planner import MachineProfile
from ilp_planner.costs import fitting
from ilp_planner.costs.caches import NO_MISSES
from ilp_planner.costs.collectives import rate_on
from ilp_planner.costs.fitting import LookupTiming, rounded
from ilp_planner.costs.lookups import Work, lookup_work, work_ms
from ilp_planner.costs.profile import LookupRate, StepRates
from ilp_planner.problem.ids import IdSpread
from ilp_planner.problem.step import Demand

FITTED_README, FITTED_RESULTS, HELD_OUT_RESULTS = "6f7281aa980e", "342da5627985", "ccbdb100bde5"
FITTED_TRACES = published.A100_LARGE, published.A100_SMALL
LEAST_ROW_BYTES = 128
"""In the width sweep of TorchRec's pull request 2365, fp32 rows under 32 wide gain little."""
CACHED = "fused_uvm_caching"


@dataclass(frozen=True)
class DataSheet:
    """Nominal GB/s one way, as docs/reference/devices.md lists them. The network is assumed."""

    system: str
    device: str
    hbm: float
    host_link: float
    network: float
    pod_ranks: int = 0


SHEETS = {
    "a100": DataSheet("a100_sxm", "A100 SXM 80GB", 2039, 32, 25),
    "h100": DataSheet("h100_sxm", "H100 SXM 80GB", 3350, 64, 50),
    "h200": DataSheet("h200_sxm", "H200 SXM", 4800, 64, 50),
    "b200": DataSheet("b200_sxm", "B200 SXM", 8000, 64, 50),
    "gb200": DataSheet("gb200", "GB200 NVL72", 8000, 225, 50, pod_ranks=72),
}
H100 = SHEETS["h100"]


def benchmark_timing(
    kernel: str,
    optimizer: str,
    tables: int,
    rows: int,
    dim: int,
    ids: float,
    distinct: float,
    *ms: float,
) -> LookupTiming:
    """The lookups are unpooled and in fp32. Caches were warmed on the same ids, and miss none."""
    demand = Demand(1, ids, 0, state_bytes=8 * (optimizer == "adam"))
    work = lookup_work(demand, (rows * tables, dim), ids, 0, distinct, NO_MISSES, LEAST_ROW_BYTES)
    return LookupTiming(kernel, work, *ms)


def _published(clone: Path, commit: str, name: str) -> str:
    path = f"{commit}:corelib/dynamicemb/benchmark/{name}"
    return subprocess.check_output(["git", "-C", clone, "show", path], text=True)


def read_results(clone: Path, commit: str) -> Iterator[LookupTiming]:
    """Leaves out the runs whose cache is too small for their ids, and those that repeat others."""
    for run in json.loads(_published(clone, commit, "benchmark_results.json")):
        if run["cache_footprint_ratio"] in (None, 1.0) and "_no_hbm_" not in run["label"]:
            kernel = (
                CACHED if run["caching"] else "fused" if "_gpu_" in run["label"] else "fused_uvm"
            )
            shape = run["num_tables"], run["num_embeddings_per_feature"][0], run["embedding_dim"]
            counts = run["avg_n_total"], run["avg_n_unique"]
            times = run["trc_forward_ms"], run["trc_backward_ms"]
            yield benchmark_timing(kernel, run["optimizer_type"], *shape, *counts, *times)


def read_readme(clone: Path) -> Iterator[LookupTiming]:
    """These runs give no distinct ids, so those are worked out from their power law."""
    lines = [
        line
        for line in _published(clone, FITTED_README, "README.md").splitlines()
        if line.count("|") > 15
    ]
    header, _, *rows = ([cell.strip() for cell in line.split("|")] for line in lines)
    for run in (dict(zip(header, row, strict=True)) for row in rows):
        if run["table_version"] == "2":
            ids, size = int(run["batch_size"]), int(run["num_embeddings_per_feature"])
            distinct = IdSpread(
                size, float(run["feature_distribution-alpha"].split("-")[-1])
            ).distinct(ids)
            kernel = CACHED if run["caching"] == "True" else "fused_uvm"
            times = (float(run[f"{name}(torchrec)"]) for name in ("forward", "backward"))
            yield benchmark_timing(
                kernel,
                run["optimizer_type"],
                1,
                size,
                int(run["embedding_dim"]),
                ids,
                distinct,
                *times,
            )


def even_work(demand: Demand, rows: int, columns: int, least_row_bytes: float) -> Work:
    counts = demand.ids, demand.bags, IdSpread(rows).distinct(demand.ids)
    return lookup_work(demand, (rows, columns), *counts, NO_MISSES, least_row_bytes)


def traced_timing(trace: published.TracedKernel, hbm_gb_per_s: float) -> LookupTiming:
    """Returns the timing with the work that takes as long at this bandwidth as the trace's did.

    A trace gives only the tables' sums, so all are taken to have the mean width and even ids.
    """
    demand = Demand(1, trace.ids, trace.bags * trace.tables, row_state_bytes=4)
    work = even_work(demand, trace.rows, round(trace.columns / trace.tables), LEAST_ROW_BYTES)
    work = {unit: amount * hbm_gb_per_s / trace.hbm_gb_per_s for unit, amount in work.items()}
    return LookupTiming("fused", work, trace.forward_ms, trace.backward_ms)


def _fit(
    timings: Sequence[LookupTiming],
    field: str,
    known: dict,
    columns: Sequence[dict],
    has_launch: bool = True,
) -> tuple[float, dict]:
    """Fits what the `known` rates leave of a pass. Each column is units that share one rate."""
    whole = [getattr(timing, field) for timing in timings]
    left = [ms - work_ms(timing.work, known) for timing, ms in zip(timings, whole, strict=True)]
    amounts = [[has_launch, *(work_ms(one.work, units) for units in columns)] for one in timings]
    launch_ms, *rates = fitting.fit_rates(amounts, left, whole)
    pairs = zip(columns, rates, strict=True)
    return launch_ms * 1000, {unit: n * rate for units, rate in pairs for unit, n in units.items()}


def fit_backward(
    timings: Sequence[LookupTiming], traces: Sequence[published.TracedKernel]
) -> tuple[float, dict]:
    """Fits the H100's backward pass in HBM: the sort, and then one rate for a byte.

    It reads each id's gradient, and reads and writes each distinct row and its state.
    """
    large, sort = published.A100_LARGE, {"id": 0.0}
    if large in traces:
        sort["id"] = published.A100_SORT_MS * 1e6 / large.ids * large.hbm_gb_per_s / H100.hbm
    timings = [*timings, *(traced_timing(trace, H100.hbm) for trace in traces)]
    moved = {"id_warp_element": 4, "distinct_byte": 2, "state_byte": 2}
    launch_us, rates = _fit(timings, "backward_ms", sort, [moved])
    return launch_us, sort | rates


def fit_lookups(
    timings: Sequence[LookupTiming],
    sheet: DataSheet,
    traces: Sequence[published.TracedKernel] = FITTED_TRACES,
) -> list[LookupRate]:
    """Fits the H100, and scales each rate by the bandwidth that it depends on.

    The benchmark has one width, so it cannot tell reading from writing. A byte of HBM is taken
    to cost the same either way.
    """
    hbm, uvm, cached = (
        [t for t in timings if t.kernel == k] for k in ("fused", "fused_uvm", CACHED)
    )
    _, forward = _fit(hbm, "forward_ms", {}, [{"id_byte": 1, "output_byte": 1}], has_launch=False)
    launch, backward = fit_backward(hbm, traces)
    output = {"output_byte": forward["output_byte"]}
    gradients = {unit: backward[unit] for unit in ("id", "id_warp_element")}
    uvm_forward = _fit(uvm, "forward_ms", output, [{"id_byte": 1}])
    uvm_backward = _fit(uvm, "backward_ms", gradients, [{"distinct_byte": 1, "state_byte": 1}])
    in_cache = {unit: rate for unit, rate in backward.items() if unit != "state_byte"}
    cache_forward = _fit(cached, "forward_ms", forward, [{"id": 1}, {"distinct_row": 1}])
    cache_backward = _fit(cached, "backward_ms", in_cache, [{"state_byte": 1}])
    # A fetch writes back the row that it evicts, so it moves what an update in host memory does.
    read, update = uvm_forward[1]["id_byte"], uvm_backward[1]["distinct_byte"]
    fetches = {"fetched_byte": update, "overflow_id_byte": read}
    # A replica's backward pass clears a gradient of the whole table, and updates nothing.
    dense = in_cache | {"weight_byte": forward["output_byte"]}

    def rates(on_device: dict, on_host: dict) -> dict:
        scaled = {unit: ns * H100.hbm / sheet.hbm for unit, ns in on_device.items()}
        scaled |= {unit: ns * H100.host_link / sheet.host_link for unit, ns in on_host.items()}
        return {unit: rounded(ns) for unit, ns in scaled.items() if ns}

    basis = "measured" if sheet is H100 else "scaled"
    kernels = [
        ("fused", basis, launch, rates(forward, {}), rates(backward, {})),
        (
            "fused_uvm",
            basis,
            uvm_forward[0] + uvm_backward[0],
            rates(output, uvm_forward[1]),
            rates(gradients, uvm_backward[1]),
        ),
        (
            CACHED,
            basis,
            cache_forward[0] + cache_backward[0],
            rates(forward | cache_forward[1], fetches),
            rates(in_cache, cache_backward[1] | {"overflow_byte": update}),
        ),
        ("dense", "assumed", launch, rates(forward, {}), rates(dense, {})),
    ]
    return [
        LookupRate(k, b, rounded(us), *passes, LEAST_ROW_BYTES) for k, b, us, *passes in kernels
    ]


def plain_step(lookups: Sequence[LookupRate], sheet: DataSheet) -> StepRates:
    """Returns the step rates that need no whole step: a reorder is taken to be a plain copy.

    The output is copied twice on its way in, and its gradient twice on its way out.
    """
    copy_ns = 2 * lookups[0].forward_ns["output_byte"]
    return StepRates(
        output_ns_per_byte=rounded(4 * copy_ns),
        reorder_ns_per_byte=rounded(copy_ns),
        dedup_ns_per_id=rounded(published.H100_DEDUP_NS * H100.hbm / sheet.hbm),
    )


def outside_ms(h100: MachineProfile, dedup: bool) -> dict[str, float]:
    """Estimates the parts of the published sequence step that `step_ms` leaves out."""
    each, count = published.SEQUENCE_IDS, len(published.CRITEO_ROWS)
    sent = sum(IdSpread(rows).distinct(each) if dedup else each for rows in published.CRITEO_ROWS)
    id_ns = published.A100_BUCKETIZE_NS * published.A100_SMALL.hbm_gb_per_s / H100.hbm
    id_ns += 2 * published.A100_ID_PERMUTE_NS * published.A100_LARGE.hbm_gb_per_s / H100.hbm
    link = rate_on(h100.collectives, "all_to_all", (1, 8))
    lengths = 8192 * count * 8
    output_bytes = each * count * published.SEQUENCE_DIM * 4
    return {
        "input distribution": sent * id_ns / 1e6 + link.ms(8 * lengths) + link.ms(8 * sent),
        "joining and summing": 3 * output_bytes * h100.lookups[0].forward_ns["output_byte"] / 1e6,
    }


def whole_step_ms(h100: MachineProfile, dedup: bool) -> float:
    own_ms = published.step_ms(published.sequence_plan(dedup), h100)
    return own_ms + sum(outside_ms(h100, dedup).values())


def with_reorder(profile: MachineProfile, ns_per_byte: float) -> MachineProfile:
    return replace(profile, step=replace(profile.step, reorder_ns_per_byte=rounded(ns_per_byte)))


def fit_reorder(h100: MachineProfile) -> float:
    """Fits the nanoseconds to reorder a byte to the published steps, without and with dedup."""
    runs, whole = zip(*published.SEQUENCE_STEP_MS.items(), strict=True)
    rest = [whole_step_ms(with_reorder(h100, 0), dedup) for dedup in runs]
    at_one = [whole_step_ms(with_reorder(h100, 1), dedup) for dedup in runs]
    amounts = [[ms - base] for ms, base in zip(at_one, rest, strict=True)]
    left = [ms - base for ms, base in zip(whole, rest, strict=True)]
    return float(fitting.fit_rates(amounts, left, whole)[0])
