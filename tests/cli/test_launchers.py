"""The tasks of srun and mpirun join one job, or get an error."""

import os
import socket
import subprocess
import sys

import pytest

from ilp_planner import InvalidInputError
from ilp_planner.launchers import ranks_per_host, torchrun_variables

MEETING = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}
SRUN = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "4", "SLURM_PROCID": "3", "SLURM_LOCALID": "1"}
OPEN_MPI = {
    f"OMPI_COMM_WORLD_{k}": v for k, v in (("SIZE", "4"), ("RANK", "3"), ("LOCAL_RANK", "1"))
}
MPICH = {"PMI_SIZE": "4", "PMI_RANK": "3", "MPI_LOCALRANKID": "1"}


@pytest.mark.parametrize(
    "variables", [SRUN, OPEN_MPI, MPICH, {**SRUN, "SLURM_PROCID": "0", **MPICH}]
)
def test_a_task_gets_its_place_or_is_told_what_it_lacks(variables):
    expected = {"RANK": "3", "WORLD_SIZE": "4", "LOCAL_RANK": "1"}
    assert torchrun_variables({**variables, **MEETING}) == expected
    with pytest.raises(InvalidInputError, match=r"one of 4 tasks .* MASTER_ADDR and MASTER_PORT"):
        torchrun_variables(variables)


def test_torchrun_under_srun_must_join_all_the_tasks():
    torchrun = {**SRUN, "RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "8"}
    assert torchrun_variables({**torchrun, "GROUP_WORLD_SIZE": "4"}) == {}
    assert torchrun_variables({**torchrun, "GROUP_WORLD_SIZE": "1", "SLURM_NNODES": "1"}) == {}
    with pytest.raises(InvalidInputError, match="joins only 1 of them"):
        torchrun_variables({**torchrun, "GROUP_WORLD_SIZE": "1"})


def test_hosts_are_equal_runs_of_ranks():
    assert ranks_per_host(list(zip("aabb", "0101", strict=True))) == 2
    for hosts, places in (("abab", "0011"), ("aaab", "0120")):
        with pytest.raises(InvalidInputError, match="the same number of consecutive ranks"):
            ranks_per_host(list(zip(hosts, places, strict=True)))


JOIN = """
from ilp_planner.commands.launch import torchrun_job
with torchrun_job(None) as job:
    print(job.rank, job.hosts, job.ranks_per_host)
"""


@pytest.mark.slow
def test_two_tasks_of_srun_that_are_each_first_on_their_host_join_as_two_hosts():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    shared = {**os.environ, **MEETING, "MASTER_PORT": port, "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"SLURM_STEP_NUM_TASKS": "2", "SLURM_LOCALID": "0", "OMP_NUM_THREADS": "1"}
    command = [sys.executable, "-c", JOIN]
    tasks = [
        subprocess.Popen(command, env={**shared, "SLURM_PROCID": rank}, stdout=subprocess.PIPE)
        for rank in "01"
    ]
    assert [task.communicate(timeout=300)[0].splitlines()[-1] for task in tasks] == [
        b"0 2 1",
        b"1 2 1",
    ]
