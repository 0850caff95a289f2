"""Fits the presets to published timings, and prints their errors on timings that were left out.

    python scripts/fit_presets.py --collectives A.csv B.csv --lookups path/to/recsys-examples

The few timings that no file holds are in `published_timings.py`. The others are not in this
repository, and `SOURCES` says where they are published. `--lookups` is a git clone.
`preset_rates.py` fits the lookups and the steps, and `preset_errors.py` tests them.

Each CSV of `--collectives` has a row for each timing, with `collective`, `bytes`
(nccl-tests' size) and `microseconds`, and either `system` and `gpus` for one host, or `hosts` and
`gpus_per_host` for H100s. In aiconfigurator's files, `bytes` is twice `message_size`.
"""

import argparse
import csv
import logging
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import published_timings as published
from preset_errors import as_shipped, left_out, print_comparisons, relative_errors, summary
from preset_rates import (
    FITTED_RESULTS,
    H100,
    HELD_OUT_RESULTS,
    SHEETS,
    DataSheet,
    fit_lookups,
    fit_reorder,
    outside_ms,
    plain_step,
    read_readme,
    read_results,
    with_reorder,
)

from ilp_planner import MachineProfile, save_profile
from ilp_planner.costs import fitting
from ilp_planner.costs.collectives import rate_on
from ilp_planner.costs.fitting import rounded
from ilp_planner.costs.profile import COLLECTIVES, CollectiveRate

SOURCES = {
    "within": "ai-dynamo/aiconfigurator at 095f58a51c4c (Apache-2.0)",
    "across": "xxrjun/nccl-tests-cluster at 455de4f8dee2 (Apache-2.0)",
    "lookups": "NVIDIA/recsys-examples, corelib/dynamicemb/benchmark",
    "traces": "facebookresearch/HolisticTraceAnalysis at f4d0062 (MIT)",
    "dedup": "pytorch/FBGEMM's commit 89b3a95c3",
}


def read_collectives(paths: Sequence[Path]) -> dict:
    """Returns the timings by system, and then by collective and shape."""
    found: dict = defaultdict(lambda: defaultdict(list))
    for row in (row for path in paths for row in csv.DictReader(path.read_text().splitlines())):
        name = row["collective"].replace("alltoall", "all_to_all")
        shape = int(row.get("hosts", 1)), int(row.get("gpus") or row["gpus_per_host"])
        if name in COLLECTIVES:
            timing = float(row["bytes"]), float(row["microseconds"]) / 1000
            found[row.get("system", H100.system)][name, shape].append(timing)
    return found


def fit_collectives(timings: dict) -> tuple[list[CollectiveRate], list[float]]:
    """Two hosts were timed only at 4 GiB and more, so their latency follows that of ten."""
    rates: list[CollectiveRate] = []
    errors = []
    for key in sorted(timings, key=lambda key: (-key[1][0], key[1][1], key[0])):
        usual = rate_on([rate for rate in rates if rate.hosts > 2], *key)
        usual = usual if key[1][0] == 2 else None
        fit = partial(fitting.fit_collective, *key, usual=usual)
        rates.append(fit(timings[key]))
        errors += fitting.collective_errors(timings[key], fit)
    return sorted(rates, key=lambda rate: (rate.hosts, rate.ranks_per_host)), errors


def shape_errors(timings: dict, rates: Sequence[CollectiveRate]) -> Iterator[float]:
    """Yields each timing's error where all of its number of hosts is left out, and extended to."""
    for (name, shape), some in timings.items():
        others = [rate for rate in rates if rate.hosts != shape[0]]
        if shape[0] > 1 and (rate := rate_on(others, name, shape)):
            yield from (abs(rate.ms(size) / ms - 1) for size, ms in some)


def notes_of(sheet: DataSheet) -> Iterator[str]:
    yield f"Collectives within a host are fitted to {SOURCES['within']}."
    if sheet is H100:
        yield f"Those across hosts, and more within one, are fitted to {SOURCES['across']}."
        yield "That cluster's speed suggests 400 Gb/s for each GPU."
        yield f"Lookups are fitted to unpooled fp32 rows of width 128, from {SOURCES['lookups']}."
        yield f"The backward pass is also fitted to A100s' pooled kernels, in {SOURCES['traces']}."
    else:
        yield f"Those across hosts are h100's, scaled to {sheet.network * 8:g} Gb/s for each GPU."
        yield (
            f"Lookups are h100's, scaled by the data sheet's {sheet.hbm:g} GB/s of HBM and "
            f"{sheet.host_link:g} GB/s to host memory."
        )
    if sheet.pod_ranks:
        yield f"A pod's {sheet.pod_ranks} GPUs are assumed to share the links that were timed on 4."
    yield "Wider rows, fp16, a cache's misses and the dense kernel are assumed from those."
    yield (
        f"Reordering sequences is fitted to two whole steps on 8 H100s, from {SOURCES['lookups']}, "
        f"and dedup's sort is from {SOURCES['dedup']}. Both are scaled by the bandwidth of HBM."
    )
    yield "A step is assumed to be the sum of its parts, with no overlap."


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--collectives", type=Path, nargs="+", required=True)
    parser.add_argument("--lookups", type=Path, required=True)
    parser.add_argument("--output", type=Path, default=Path("ilp_planner/costs/presets"))
    args = parser.parse_args()
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    timings = read_collectives(args.collectives)
    fitted = [*read_results(args.lookups, FITTED_RESULTS), *read_readme(args.lookups)]
    across = [rate for rate in fit_collectives(timings[H100.system])[0] if rate.hosts > 1]
    presets = {}
    for name, sheet in SHEETS.items():
        collectives, errors = fit_collectives(timings[sheet.system])
        lookups = fit_lookups(fitted, sheet)
        print(f"{name}, collectives: {summary(errors)}")
        if sheet is H100:
            extended = list(shape_errors(timings[sheet.system], collectives))
            print(f"{name}, all-to-all from another number of hosts: {summary(extended)}")
        else:
            ratio = sheet.network / H100.network
            collectives += [
                replace(r, gb_per_s=rounded(r.gb_per_s * ratio), basis="scaled") for r in across
            ]
        presets[name] = MachineProfile(
            name=name,
            device="cuda",
            collectives=tuple(collectives),
            lookups=tuple(lookups),
            step=plain_step(lookups, sheet),
            pod_ranks=sheet.pod_ranks,
            measured_on={
                "device": f"NVIDIA {sheet.device}",
                "backend": "nccl",
                "by": "others, as the notes say",
            },
            held_out_errors=fitting.mean_errors([("collectives", errors)]),
            notes=tuple(notes_of(sheet)),
        )
    reorder_ns = fit_reorder(presets["h100"])
    for name, sheet in SHEETS.items():
        presets[name] = with_reorder(presets[name], reorder_ns * H100.hbm / sheet.hbm)
    sources = left_out(presets, fitted, list(read_results(args.lookups, HELD_OUT_RESULTS)))
    # A preset states its error on other sources, since its own benchmark's says too little.
    tests = {"lookups": sources["traces"], "steps": sources["whole steps"]}
    stated = fitting.mean_errors((part, relative_errors(some)) for part, some in tests.items())
    for name, profile in presets.items():
        errors = (
            {**profile.held_out_errors, **stated} if name == "h100" else profile.held_out_errors
        )
        save_profile(replace(profile, held_out_errors=errors), args.output / f"{name}.json")
    print_comparisons("Left out", sources)
    print_comparisons("As shipped", as_shipped(presets))
    for dedup in (False, True):
        parts = {"step_ms": published.step_ms(published.sequence_plan(dedup), presets["h100"])}
        parts |= outside_ms(presets["h100"], dedup)
        print(f"Dedup {dedup}:", ", ".join(f"{part} {ms:.2f}" for part, ms in parts.items()))


if __name__ == "__main__":
    main()
