"""The commands that time a cluster: their arguments, and what they print."""

import sys
from typing import Annotated

import typer

from ilp_planner.cli.arguments import Json, PlanFile, Profile
from ilp_planner.cli.terminal import terminal
from ilp_planner.commands.calibrate import calibrate_cluster, calibrate_from_logs
from ilp_planner.commands.measure import measure_file
from ilp_planner.files.profiles import PRESETS
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.settings import DEFAULT_CALIBRATION_SECONDS, DEFAULT_MEASURED_STEPS

Device = Annotated[str | None, typer.Option(help="cuda, npu or cpu. Default: the first there is.")]


def calibrate(
    output: Annotated[str, typer.Option("--output", "-o", help="Save the profile here.")],
    logs: Annotated[
        list[str] | None, typer.Argument(metavar="[LOG]...", help="With --nccl-tests, its logs.")
    ] = None,
    nccl_tests: Annotated[
        bool, typer.Option("--nccl-tests", help="Read logs, and time nothing. This needs no torch.")
    ] = False,
    profile: Annotated[
        str | None,
        typer.Option(
            help=f"With --nccl-tests, what gives the rest: a file, or one of {', '.join(PRESETS)}. "
            "Default: the preset for the GPU that the logs name.",
        ),
    ] = None,
    seconds: Annotated[
        float, typer.Option(help="About how long to measure.")
    ] = DEFAULT_CALIBRATION_SECONDS,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time this cluster, and save its profile. Start it on every rank.

    Example: torchrun --nproc-per-node 8 -m ilp_planner calibrate --output cluster.json

    Example: ilp-planner calibrate --nccl-tests alltoall.log all_reduce.log --output cluster.json
    """
    with terminal(as_json) as out:
        if nccl_tests != bool(logs) or (profile and not logs):
            raise InvalidInputError(
                "Give --nccl-tests with its logs, and perhaps --profile. To time this cluster, "
                "give none of those."
            )
        found = (
            calibrate_from_logs(logs, profile, output)
            if logs
            else calibrate_cluster(
                output, seconds, device, lambda line: print(line, file=sys.stderr)
            )
        )
        out.is_silent = found is None
        if found:
            out.data, out.parts = found, [*repr(found).split("\n"), f"Saved {output}"]


def measure(
    plan: PlanFile,
    model: Annotated[
        str | None,
        typer.Option(help="package.module:factory, with example inputs. Default: stand-ins."),
    ] = None,
    profile: Profile = None,
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="Save the corrected --profile here.")
    ] = None,
    steps: Annotated[int, typer.Option(help="How many steps to time.")] = DEFAULT_MEASURED_STEPS,
    device: Device = None,
    as_json: Json = False,
) -> None:
    """Time real steps of a saved plan, beside the prediction. Start it on every rank.

    Example: torchrun --nproc-per-node 8 -m ilp_planner measure plan.json
    """
    with terminal(as_json) as out:
        found = measure_file(plan, model, profile, output, steps, device)
        out.is_silent = found is None
        if found:
            out.data = {
                name: value for name, value in vars(found).items() if name != "corrected_profile"
            }
            out.parts = [*repr(found).split("\n"), *([f"Saved {output}"] if output else [])]
