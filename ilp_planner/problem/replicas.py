"""2D parallelism, in which the job is several sharding groups that each hold all tables."""

import math
from dataclasses import dataclass

import numpy as np

from ilp_planner.problem.arrays import Ints
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number, require_whole
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class Replicas:
    """The sharding groups of a job, as `DMPCollection` forms them. A problem is for one of them.

    Attributes:
        job_ranks, job_ranks_per_host: The size of the whole job, and of its hosts.
        contiguous: A group is a run of neighbouring ranks. Otherwise it has every `count`-th rank.
        sync_every: The steps from one synchronisation of the groups to the next.
        ms_per_byte: The time to average one byte of a rank over all groups.
        offloaded_ms_per_byte: The least that this takes for a byte in host memory.
    """

    job_ranks: int
    job_ranks_per_host: int
    group_size: int
    contiguous: bool = False
    sync_every: int = 1
    ms_per_byte: float = 0.0
    offloaded_ms_per_byte: float = 0.0

    def __post_init__(self) -> None:
        for name in ("job_ranks", "job_ranks_per_host", "group_size", "sync_every"):
            require_whole(name, getattr(self, name), low=1, below=2**31)
        for name in ("ms_per_byte", "offloaded_ms_per_byte"):
            require_number(name, getattr(self, name))
        if self.job_ranks % self.group_size:
            raise InvalidInputError(
                f"A group size of {self.group_size} does not divide the {self.job_ranks} ranks. "
                f"Give one of {format_list(group_sizes(self.job_ranks), 20)}."
            )

    @property
    def count(self) -> int:
        return self.job_ranks // self.group_size

    @property
    def layout(self) -> str:
        return "contiguous" if self.contiguous else "strided"

    @property
    def members(self) -> Ints:
        """The job's ranks as [group, rank in the group]."""
        ranks = np.arange(self.job_ranks)
        return ranks.reshape(self.count, -1) if self.contiguous else ranks.reshape(-1, self.count).T

    def group_neighbours(self, host: int) -> int:
        """Returns how many ranks of a group, in a row, always share a host of so many ranks."""
        return _neighbours(self.members // host)

    def copy_neighbours(self, host: int) -> int:
        """Returns the same for the ranks that hold copies of one shard."""
        return _neighbours(self.members.T // host)


def _neighbours(hosts: Ints) -> int:
    """Returns the longest blocks that divide each row evenly, and never span two hosts."""
    changes = np.flatnonzero(np.diff(hosts, axis=1).any(axis=0)) + 1
    return math.gcd(hosts.shape[1], *changes.tolist())


def group_sizes(ranks: int) -> list[int]:
    return [size for size in range(1, ranks + 1) if ranks % size == 0]


@dataclass(frozen=True)
class Grouping:
    """What is asked of the sharding groups. Without a `size`, the best one is chosen."""

    size: int | None = None
    sync_every: int = 1
    contiguous: bool = False
