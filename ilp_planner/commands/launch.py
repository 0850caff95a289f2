"""Joins the job that torchrun, srun or mpirun has started this process in."""

import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module, util
from typing import TYPE_CHECKING, Any

from ilp_planner.launchers import BACKENDS, ranks_per_host, torchrun_variables
from ilp_planner.problem.errors import InvalidInputError, PlanningError
from ilp_planner.wording import format_list

if TYPE_CHECKING:
    from ilp_planner.measure.job import Job

_GLOO_SETTLING_SECONDS = 0.5
"""Gloo's threads free a collective's tensors after it returns, and abort the process if Python is
shutting down by then. See PyTorch's pull request 179291."""


def _device_kind(asked: str | None) -> str:
    import torch

    if asked in (None, "npu") and util.find_spec("torch_npu"):
        import_module("torch_npu")
    present = [
        kind for kind in BACKENDS if hasattr(torch, kind) and getattr(torch, kind).is_available()
    ]
    if asked and asked not in present:
        raise InvalidInputError(
            f"--device {asked!r} is not among this machine's: {format_list(present)}."
        )
    return asked or present[0]


@contextmanager
def torchrun_job(device: str | None) -> Iterator["Job"]:
    """Uses an accelerator if there is one. Without a launcher, the job is this one process."""
    from ilp_planner.measure.job import join  # If TorchRec is missing, this says so first.

    import torch  # isort: skip
    import torch.distributed as dist

    kind = _device_kind(device)
    os.environ.update(torchrun_variables(os.environ))
    if kind != "cpu":
        devices = torch.get_device_module(kind)  # A launcher may show each task only its own.
        devices.set_device(
            0 if devices.device_count() == 1 else int(os.environ.get("LOCAL_RANK", 0))
        )
    try:
        if "RANK" in os.environ:
            dist.init_process_group(BACKENDS[kind])
        else:
            dist.init_process_group(BACKENDS[kind], store=dist.HashStore(), rank=0, world_size=1)
    except (ValueError, RuntimeError) as error:
        raise PlanningError(
            f"The ranks could not meet: {error} Start them with torchrun."
        ) from error
    are_others_waiting = dist.get_world_size() > 1
    try:
        if "RANK" in os.environ and "LOCAL_WORLD_SIZE" not in os.environ:
            places: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(places, (socket.gethostname(), os.environ.get("LOCAL_RANK")))
            os.environ["LOCAL_WORLD_SIZE"] = str(ranks_per_host(places))  # TorchRec would take 8.
        yield join(None, "This command")
        are_others_waiting = False
    except RuntimeError as error:  # A kernel failed or ran out of memory, or another rank did.
        raise PlanningError(f"A step failed with {type(error).__name__}: {error}") from error
    finally:
        if not are_others_waiting:  # NCCL would wait for them, and the error would not be shown.
            dist.destroy_process_group()
        time.sleep(_GLOO_SETTLING_SECONDS)
