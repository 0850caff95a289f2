"""`calibrate`, which times the cluster that it is started on, or reads logs of nccl-tests."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from ilp_planner.commands.launch import torchrun_job
from ilp_planner.commands.outputs import check_outputs
from ilp_planner.costs.collectives import Shape
from ilp_planner.costs.profile import COLLECTIVES, Collective, MachineProfile
from ilp_planner.files.nccl_logs import NcclRun, read_nccl_log
from ilp_planner.files.profiles import PRESETS, load_profile, save_profile
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.validation import require_number
from ilp_planner.wording import format_list


def calibrate_cluster(
    output: str, seconds: float, device: str | None, notify: Callable[[str], None]
) -> MachineProfile | None:
    """Returns the profile on the first rank, which saves it, and None on the others."""
    require_number("--seconds", seconds)
    with torchrun_job(device) as job:
        from ilp_planner.measure.calibration import calibrate

        job.from_first(lambda: check_outputs(None, {"--output": output}, output_kind="profile"))
        profile = calibrate(seconds=seconds, on_progress=notify)
        job.from_first(lambda: save_profile(profile, output))
        return None if job.rank else profile


def _preset_for(runs: Sequence[NcclRun]) -> str:
    devices = list(dict.fromkeys(run.device for run in runs))
    words = {word for device in devices for word in re.findall(r"[a-z0-9]+", device.lower())}
    if len(devices) > 1 or len(named := words.intersection(PRESETS)) != 1:
        raise InvalidInputError(
            f"The logs are from {format_list(filter(None, devices)) or 'GPUs with no name'}, which "
            f"no one preset is for. Give --profile: a file, or one of {format_list(PRESETS)}."
        )
    return named.pop()


def calibrate_from_logs(logs: Sequence[str], base: str | None, output: str) -> MachineProfile:
    """Makes the network's part from the logs, and takes the rest from the `base` profile."""
    from ilp_planner.costs.from_logs import with_collectives  # SciPy is slow to import.

    for source in (*logs, base):
        check_outputs(source, {"--output": output}, output_kind="profile")
    runs = [run for log in logs for run in read_nccl_log(log)]
    preset, unused = load_profile(base or _preset_for(runs)), []
    timings: dict[tuple[Collective, Shape], list[tuple[float, float]]] = defaultdict(list)
    for run in runs:
        if run.collective and run.shape != (1, 1):
            timings[run.collective, run.shape] += run.timings
        else:
            unused.append(f"{run.collective} on one rank" if run.collective else run.test)
    words = f"{format_list(dict.fromkeys(unused))}, which no sharding type runs"
    if not timings:
        advice = f"Give one of {format_list(COLLECTIVES)}."
        if any(run.collective for run in runs):
            advice = "Under mpirun, a build of nccl-tests without MPI=1 runs each rank alone."
        raise InvalidInputError(f"The logs have only {words}. {advice}")
    if unused:
        warn(f"The logs also have {words}. That is left out.")
    if all(name != "all_to_all" for name, _ in timings):
        warn(
            "No log has alltoall_perf, which most plans depend on, so its rate is only scaled from "
            "the others. Give its log too."
        )
    alone = {run.first_host for run in runs if run.shape[0] == 1}
    if len(alone) > 1 and all(hosts == 1 for _, (hosts, _) in timings):
        warn(
            f"The logs have runs of {len(alone)} hosts, each alone, as a build of nccl-tests "
            "without MPI gives. So they time only the links within a host, and those between "
            f"hosts stay {preset.name}'s. To time those, build it with MPI=1."
        )
    profile = with_collectives(preset, timings)
    save_profile(profile, output)
    return profile
