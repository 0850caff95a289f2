"""`measure`, which runs real steps of a saved plan in the job that it is started in."""

from typing import TYPE_CHECKING, Any

from ilp_planner.commands.factories import call_factory
from ilp_planner.commands.launch import torchrun_job
from ilp_planner.commands.outputs import check_outputs
from ilp_planner.files.profiles import save_profile
from ilp_planner.problem.errors import InvalidInputError

if TYPE_CHECKING:
    from ilp_planner.costs.measurement import Measurement


def measure_file(
    plan: str,
    model: str | None,
    profile: str | None,
    output: str | None,
    steps: int,
    device: str | None,
) -> "Measurement | None":
    """Returns the measurement on the first rank, and None on the others."""
    if output is not None and not profile:
        raise InvalidInputError(
            "--output saves a corrected profile. Give --profile, the one to correct."
        )
    with torchrun_job(device) as job:
        from ilp_planner.measure.plans import measure_plan

        job.from_first(lambda: check_outputs(plan, {"--output": output}, output_kind="profile"))
        parts: dict[str, Any] = job.on_all(lambda: call_factory(model)) if model else {}
        if model and "args" not in parts:
            raise InvalidInputError(
                f"{model} returns no example inputs to run. Return them as `args`."
            )
        batches = [parts["args"]] if model else None
        found = measure_plan(
            plan, parts.get("module"), parts.get("sharders"), batches, profile=profile, steps=steps
        )
        if output and (better := found.corrected_profile):
            job.from_first(lambda: save_profile(better, output))
        return None if job.rank else found
