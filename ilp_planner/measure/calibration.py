"""Measures a cluster, and fits a profile to it."""

import sys
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import date
from functools import partial

import fbgemm_gpu
import torch
import torch.distributed as dist

from ilp_planner.adapter import compat
from ilp_planner.costs import fitting
from ilp_planner.costs.profile import LookupRate, MachineProfile
from ilp_planner.costs.step_fitting import fit_step
from ilp_planner.measure.collectives import CollectiveTimings, time_collectives
from ilp_planner.measure.drafts import Drafter
from ilp_planner.measure.job import Job, join
from ilp_planner.measure.lookups import TimedLookup, time_lookups
from ilp_planner.measure.parameters import TUNING
from ilp_planner.measure.trials import time_trials
from ilp_planner.problem.errors import PlanningError
from ilp_planner.problem.settings import DEFAULT_CALIBRATION_SECONDS
from ilp_planner.problem.validation import require_number
from ilp_planner.wording import plural

_ASSUMED = (
    "All devices and all links of one kind are alike.",
    "Whole steps were of pooled fp32 tables with SGD, and are taken to hold for other tables too.",
)


def _print_progress(words: str) -> None:
    print(words, file=sys.stderr, flush=True)


def calibrate(
    pg: dist.ProcessGroup | None = None,
    *,
    seconds: float = DEFAULT_CALIBRATION_SECONDS,
    on_progress: Callable[[str], None] = _print_progress,
) -> MachineProfile:
    """Times this cluster's collectives, lookups and whole steps. It needs no model.

    Call it on every rank of an otherwise idle job. They all get the same profile. The group must be
    the whole job, since TorchRec forms its hosts from all ranks.

    It times each collective from 4 KiB up, on the whole job and within each host; FBGEMM's kernels
    at random shapes; and whole steps of 3 to 20 small random models. A rank's tables are drawn for
    2 GiB, or an eighth of its free memory.

    Args:
        seconds: About how long to measure. A few timings are taken however short this is.
        on_progress: Is told on the first rank what is being timed. By default that is printed.
    """
    require_number("seconds", seconds)
    return calibrate_job(join(pg, "calibrate"), seconds, on_progress, TUNING.least_models)


@contextmanager
def _without_others_warnings() -> Iterator[None]:
    """PyTorch's and FBGEMM's are about our random models here, and not about the user's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "fbgemm::.* an autograd kernel was not registered")
        yield


@_without_others_warnings()
def calibrate_job(
    job: Job, seconds: float, on_progress: Callable[[str], None], least_models: int
) -> MachineProfile:
    """Whole steps of so many models are timed, even if that takes longer than the seconds."""
    start = time.monotonic()

    def notify(words: str) -> None:
        if job.rank == 0:
            spent = time.monotonic() - start
            of_all = f" of {seconds:.0f}" * (spent <= seconds)
            on_progress(f"{spent:3.0f}{of_all} s: {words}")

    most_bytes = TUNING.most_device_bytes
    if job.device.type == "cpu":
        most_bytes = TUNING.most_machine_bytes // job.ranks_per_machine
    most_bytes = int(min(most_bytes, job.free_bytes * TUNING.memory_share))
    collectives = time_collectives(
        job, most_bytes * TUNING.buffer_share, seconds * TUNING.collectives_share, notify
    )
    with torch.random.fork_rng(job.accelerators, device_type=job.device.type), torch.enable_grad():
        lookups, failures = time_lookups(job, most_bytes, seconds * TUNING.lookups_share, notify)
        if "fused" in failures:
            raise PlanningError(f"FBGEMM's kernel fails on {job.device.type}: {failures['fused']}")
        # Only one rank fits, since the last digits of a fit can differ between machines.
        parts = job.from_first(lambda: _fit_parts(job, collectives, lookups, failures))
        drafter = Drafter(job, parts, most_bytes, _head_start_ms(parts, collectives))
        left = seconds - job.most(time.monotonic() - start)
        trials = time_trials(job, drafter, left, least_models, notify)
    notify("fitting")
    profile = job.from_first(lambda: fit_step(parts, trials)) if trials else parts
    if job.rank == 0 and profile.held_out_errors.get("steps", 0) > TUNING.loose_fit:
        on_progress("The fit is loose. Check that nothing else is running, and allow more seconds.")
    return profile


def cluster_of(job: Job) -> dict[str, str]:
    """Returns the entries of a profile's `measured_on` that tell one cluster from another."""
    runtime = torch.get_device_module(job.device)
    return {
        "cluster": f"{plural(job.hosts, 'host')} of {plural(job.ranks_per_host, 'rank')}",
        "device": runtime.get_device_name() if job.accelerators else "CPU",
        "backend": str(dist.get_backend(job.pg)),
    }


def _head_start_ms(parts: MachineProfile, timings: CollectiveTimings) -> float:
    found = (
        fitting.head_start_ms(rate, timings[rate.collective, (rate.hosts, rate.ranks_per_host)])
        for rate in parts.collectives
        if rate.collective == "all_to_all"
    )
    return max(found, default=0.0)


def _fit_parts(
    job: Job, collectives: CollectiveTimings, lookups: list[TimedLookup], failures: dict[str, str]
) -> MachineProfile:
    """Returns the profile of the collectives and the lookups, as if steps were their plain sum."""
    kernels = dict.fromkeys(one.lookup.kernel for one in lookups)
    fits = [_fit_kernel([one for one in lookups if one.lookup.kernel == k]) for k in kernels]
    errors = {
        "collectives": [
            e
            for key, some in collectives.items()
            for e in fitting.collective_errors(some, partial(fitting.fit_sustained, *key))
        ],
        "lookups": [error for _, some in fits for error in some],
    }
    cluster = cluster_of(job)
    return MachineProfile(
        name=f"{job.hosts}x{job.ranks_per_host} {cluster['device']}",
        device=job.device.type,
        collectives=tuple(fitting.fit_sustained(*key, some) for key, some in collectives.items()),
        lookups=tuple(rate for rate, _ in fits),
        measured_on={
            **cluster,
            "software": f"torch {torch.__version__}, FBGEMM {fbgemm_gpu.__version__}, "
            f"TorchRec {'.'.join(map(str, compat.release()))}",
            "date": date.today().isoformat(),
        },
        held_out_errors=fitting.mean_errors(errors.items()),
        notes=(*_ASSUMED, *(f"The {k} kernel was not timed: {why}" for k, why in failures.items())),
    )


def _fit_kernel(timed: Sequence[TimedLookup]) -> tuple[LookupRate, list[float]]:
    """Returns the rates, and their errors on timings left out, at the best `least_row_bytes`."""
    found = []
    for least in TUNING.least_row_bytes:
        timings = [one.timing(least) for one in timed]
        fit = partial(fitting.fit_lookup, least_row_bytes=least)
        found.append(
            (fit(timings), fitting.held_out_errors(timings, fit, lambda rate, one: one.error(rate)))
        )
    return min(found, key=lambda pair: sum(pair[1]))
