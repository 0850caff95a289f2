"""Runs work that may fail on any rank, in process groups that can then be thrown away.

The other ranks may be waiting for the failed one in a collective. NCCL's wait ends when its group
is aborted, which a thread does once the failure shows in the store. Gloo's ends by a timeout.
"""

import threading
import uuid
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ilp_planner.adapter import compat
from ilp_planner.launchers import BACKENDS
from ilp_planner.measure.job import Job
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.wording import one_line

T = TypeVar("T")


@dataclass(frozen=True)
class Disposable:
    """`job` has the same ranks as the `lasting` one, in groups of its own."""

    lasting: Job
    job: Job
    failures_key: str

    def attempt(self, work: Callable[[Job], T]) -> T | str:
        """Returns the work's value, or on every rank the first failure. That spoils the groups."""
        failure = None
        try:
            value = work(self.job)
        except Exception as error:
            order = compat.store_of(self.lasting.pg).add(self.failures_key, 1)
            reason = one_line((str(error).strip().splitlines() or [""])[0])
            failure = order, f"it failed on rank {self.job.rank}: {type(error).__name__}: {reason}"
        self.job.free_memory()
        failures = list(filter(None, self.lasting.gather(failure)))
        return min(failures)[1] if failures else value


@contextmanager
def disposable_groups(job: Job, by_hosts: bool, wait_seconds: float) -> Iterator[Disposable]:
    """Every rank calls this. Sharding types that span a host need groups `by_hosts` too."""
    key = job.from_first(lambda: f"ilp_planner/{uuid.uuid4().hex}")
    backend = dist.get_backend(job.pg).replace("undefined", BACKENDS[job.device.type])
    with ExitStack() as stack:
        groups: list[Any] = [dist.new_group(backend=backend)]
        if by_hosts:
            groups += stack.enter_context(compat.other_host_groups(job.device, backend))
        for group in groups:
            stack.callback(dist.destroy_process_group, group)
            if job.accelerators:  # A timeout would end the process, and only a used group aborts.
                dist.all_reduce(torch.zeros(1, device=job.device), group=group)
            else:
                compat.set_timeout(group, max(wait_seconds, TUNING.least_wait_seconds))
        if job.accelerators:
            stack.enter_context(_aborting_on_failure(compat.store_of(job.pg), key, groups))
        yield Disposable(job, replace(job, pg=groups[0]), key)


@contextmanager
def _aborting_on_failure(store: dist.Store, key: str, groups: Sequence[Any]) -> Iterator[None]:
    done = threading.Event()

    def watch() -> None:
        is_last_look = False
        while not is_last_look:
            is_last_look = done.wait(TUNING.watch_seconds)
            if store.add(key, 0):
                with ThreadPoolExecutor(len(groups)) as pool:  # One abort may wait for another.
                    list(pool.map(lambda group: group.abort(), groups))
                return

    thread = threading.Thread(target=watch, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
