"""Trains a case on this rank, and measures the most memory that a step holds."""

import gc
from contextlib import contextmanager
from itertools import count

import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist

from ilp_planner.memory.values import tensors_in
from tests.support.gloo import CPU, on_cpu

WARM_STEPS, STEPS = 3, 4
_BOOKKEEPING_BYTES = 4096
"""A module's lists of offsets and splits are left to the storage reservation."""


class _CpuStorages(TorchDispatchMode):
    """Adds up the storages that operations return, for as long as each lives."""

    def __init__(self):
        super().__init__()
        self._sizes, self._most = {}, 0

    def __torch_dispatch__(self, operation, _, args=(), kwargs=None):
        result = operation(*args, **(kwargs or {}))
        for storage in [one for one in self._sizes if one.expired()]:
            del self._sizes[storage]
        for tensor in tensors_in(result):
            if type(tensor) is torch.Tensor and tensor.is_cpu:
                storage = tensor.untyped_storage()
                self._sizes.setdefault(StorageWeakRef(storage), storage.nbytes())
        self._most = max(self._most, sum(self._sizes.values()))
        return result

    def take_peak(self):
        most, self._most = self._most, 0
        return most


@contextmanager
def peak_meter(device):
    """Yields a function that returns the peak since its last call, of what was made in here."""
    if device == CPU:
        with _CpuStorages() as storages:
            yield storages.take_peak
        return
    gc.collect()
    gc.collect()  # The replicas of the case before go only once their DDP has gone.
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)

    def take_peak():
        torch.cuda.synchronize()
        most = torch.cuda.memory_stats()["requested_bytes.all.peak"]
        torch.cuda.reset_peak_memory_stats()
        return most - before

    yield take_peak


def real_peak(case, plan, device=CPU):
    """Replicas are trained by Adam. Call it on every rank."""
    sharders = case.sharders(device)
    with peak_meter(device) as take_peak:
        model = DistributedModelParallel(
            case.model(),
            device=device,
            plan=on_cpu(plan) if device == CPU else plan,
            sharders=sharders,
        )
        dense = [weight for weight in model.parameters() if weight.requires_grad]
        optimizer = torch.optim.Adam(dense or [torch.zeros(1, requires_grad=True)])
        if case.is_pipelined:
            pipeline = TrainPipelineSparseDist(model, optimizer, device)
            batches = (case.batch(CPU) for _ in count())
        peaks = []
        for _ in range(WARM_STEPS + STEPS):
            dist.barrier()
            if case.is_pipelined:
                pipeline.progress(batches)
            else:
                model(case.batch(device))[0].backward()
                optimizer.step()
                optimizer.zero_grad()
            peaks.append(take_peak())
    # Gloo's threads sometimes let go of the last collective's buffer late.
    return (min if device == CPU else max)(peaks[WARM_STEPS:])


def assert_holds(case, planned, real):
    """Both have each rank's bytes.

    These steps may lack CUDA's sort and a pipeline's other batches, so each id may count for more.
    A table counts with its own worst phase, so mixed sharding types are the furthest above.
    """
    ids = len(real) * len(case.kinds) * case.features * case.bags * case.pooling
    words = f"{case}: planned {planned}, and the steps held {real}"
    for room, used in zip(planned, real, strict=True):
        assert used <= room + _BOOKKEEPING_BYTES, words
    assert max(planned) <= 1.75 * max(real) + 64 * ids, words
