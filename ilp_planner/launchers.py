"""Reads a task's place in its job from the variables of Slurm and of the MPI launchers."""

from collections.abc import Mapping, Sequence
from itertools import groupby

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

BACKENDS = {"cuda": "nccl", "npu": "hccl", "cpu": "gloo"}
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID", "SLURM_LOCALID"),
    ("SLURM_NTASKS", "SLURM_PROCID", "SLURM_LOCALID"),
)
"""The variables for the number of tasks, a task's rank, and its rank in its host.

Slurm comes last, since mpirun's tasks inherit an allocation's. A batch script that has started no
task has `SLURM_NTASKS` too, and not `SLURM_STEP_NUM_TASKS`.
"""
_OTHER_LOCAL_RANKS = "PMI_LOCAL_RANK", "PALS_LOCAL_RANKID", "SLURM_LOCALID"


def launched_ranks(environment: Mapping[str, str]) -> int:
    """Returns how many processes a launcher started with this one. A batch script counts as one."""
    names = "WORLD_SIZE", *(size for size, _, _ in _LAUNCHERS if size != "SLURM_NTASKS")
    sizes = (environment.get(name, "") for name in names)
    return next((int(size) for size in sizes if size.isdecimal()), 1)


def torchrun_variables(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns those that this task lacks to join the others. It refuses to be part of a job."""
    found = (
        names for names in _LAUNCHERS if all(environment.get(n, "").isdecimal() for n in names[:2])
    )
    size, rank, local = next(found, ("", "", ""))
    if (tasks := int(environment.get(size, 1))) == 1:
        return {}
    local = next((name for name in (local, *_OTHER_LOCAL_RANKS) if name in environment), "")
    own = {"LOCAL_RANK": environment[local]} if local else {}
    if "RANK" in environment:
        joined = int(environment.get("GROUP_WORLD_SIZE") or environment.get("WORLD_SIZE") or tasks)
        nodes = int(environment.get("SLURM_STEP_NUM_NODES", environment.get("SLURM_NNODES", tasks)))
        is_whole = joined >= nodes and int(environment.get("WORLD_SIZE", 1)) >= tasks
        if joined < tasks and not is_whole and size != "SLURM_NTASKS":
            raise InvalidInputError(
                f"{tasks} tasks were started ({size}), and this one joins only {joined} of them, "
                f"so it would time a part of the job. Give torchrun --nnodes {tasks}, and one "
                "rendezvous for all."
            )
        return {} if "LOCAL_RANK" in environment else own
    if missing := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not environment.get(name)]:
        raise InvalidInputError(
            f"This is one of {tasks} tasks ({size}), which cannot meet without "
            f"{' and '.join(missing)}. Set those to the first task's host and a free port, or "
            "start the tasks with torchrun. In a batch script, put srun before the command."
        )
    return {"RANK": environment[rank], "WORLD_SIZE": str(tasks), **own}


def ranks_per_host(places: Sequence[tuple[str, str | None]]) -> int:
    """`places` has each rank's machine and local rank. TorchRec needs equal runs of ranks."""
    hosts = [(name, rank - int(local) if local else 0) for rank, (name, local) in enumerate(places)]
    runs = [len(list(same)) for _, same in groupby(hosts)]
    firsts = [local for _, local in places[:: runs[0]]]
    is_in_order = len(runs) == len(set(hosts)) and all(one in (None, "0") for one in firsts)
    if len(set(runs)) > 1 or not is_in_order:
        raise InvalidInputError(
            f"The ranks are on {format_list((name for name, _ in places), 16)}, and TorchRec takes "
            "each host to have the same number of consecutive ranks. Start them so, as with "
            "srun --ntasks-per-node N --distribution block, or mpirun --map-by ppr:N:node."
        )
    return runs[0]
