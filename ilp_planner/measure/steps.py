"""Runs real steps of sharded collections, whole and phase by phase."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn
from torchrec import JaggedTensor, KeyedJaggedTensor, KeyedTensor
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import Awaitable, ShardingEnv, ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.batches import map_leaves, named_leaves
from ilp_planner.measure.job import Job
from ilp_planner.problem.errors import InvalidInputError

Inputs = list[tuple[Any, Any]]
"""For each sharded module, its context and its ids, which have been sent to their shards."""


class ShardedStep:
    """Shards of the tables, which are its own. Steps update those, and not the model's weights.

    A step is the lookups, their collectives, the backward pass and the fused update.
    """

    def __init__(
        self,
        job: Job,
        modules: Mapping[str, nn.Module],
        plan: ShardingPlan,
        sharders: Sequence[Any],
    ) -> None:
        """`modules` has each module under its path in the plan."""
        self._job, self._paths = job, list(modules)
        if job.device.type == "cpu" and any(map(compat.dedups_ids, sharders)):
            raise InvalidInputError(
                "use_index_dedup has no CPU kernel. Measure on GPUs, or plan without it."
            )
        parts = {str(n): on_devices_of(job, plan.plan[path]) for n, path in enumerate(modules)}
        holder = nn.ModuleDict(dict(zip(parts, modules.values(), strict=True)))
        env = ShardingEnv.from_process_group(job.pg)
        with torch.random.fork_rng(job.accelerators, device_type=job.device.type):
            sharded = DistributedModelParallel(
                holder,
                env,
                job.device,
                ShardingPlan(parts),
                list(sharders),
                init_data_parallel=False,
            )
        self._modules: list[Any] = list(sharded.module.values())

    @property
    def modules(self) -> dict[str, nn.Module]:
        """The sharded modules, under their paths in the plan."""
        return dict(zip(self._paths, self._modules, strict=True))

    def distribute(self, features: Mapping[str, KeyedJaggedTensor]) -> Inputs:
        """Sends the ids to their shards. TorchRec's pipelines hide this behind the step before."""
        inputs = []
        for path, module in zip(self._paths, self._modules, strict=True):
            context = module.create_context()
            sent = module.input_dist(context, features[path].to(self._job.device))
            inputs.append((context, sent.wait().wait()))
        return inputs

    def run(self, inputs: Inputs) -> None:
        pairs = zip(self._modules, inputs, strict=True)
        _backward(_tensors([module.compute_and_output_dist(*given) for module, given in pairs]))

    def time_phases(self, inputs: Inputs) -> list[float]:
        """Runs the `PHASES` one after the other, and returns this rank's time for each."""
        timed, pairs = self._job.time_together, list(zip(self._modules, inputs, strict=True))
        local, lookups_ms = timed(lambda: [module.compute(*given) for module, given in pairs])
        cut = map_leaves(lambda one: one.detach().requires_grad_(one.requires_grad), local)
        # A feature processor changes its output in place, which a leaf does not allow.
        sent = zip(pairs, map_leaves(torch.clone, cut), strict=True)
        outputs, collectives_ms = timed(
            lambda: _tensors([module.output_dist(given[0], y) for (module, given), y in sent])
        )
        times = [lookups_ms, collectives_ms, timed(lambda: _backward(outputs))[1]]
        groups = [
            (is_replica, output, copied.grad)
            for module, some, copies in zip(self._modules, local, cut, strict=True)
            for is_replica, output, copied in zip(
                compat.replicated_lookups(module), _tensors(some), _tensors(copies), strict=False
            )
            if copied.grad is not None
        ]
        for wanted in (False, True):
            some = [pair for is_replica, *pair in groups if is_replica == wanted]
            ends = [output for output, _ in some], [gradient for _, gradient in some]
            times.append(timed(partial(torch.autograd.backward, *ends))[1])
        return times


def copies_of(modules: dict[str, nn.Module]) -> dict[str, nn.Module]:
    """Sharding copies the tables' weights, but takes over the rest, such as feature processors."""
    children = (child for module in modules.values() for child in module.modules())
    weights = (one.weight for one in children if isinstance(one, nn.Embedding | nn.EmbeddingBag))
    return copy.deepcopy(modules, {id(weight): weight for weight in weights})


def on_devices_of(job: Job, part: Any) -> Any:
    """A plan keeps its ranks, and runs on the devices that those have in this job."""
    moved = copy.copy(part)
    for name, entry in part.items():
        if entry.sharding_spec:
            moved[name] = copy.deepcopy(entry)
            for shard in moved[name].sharding_spec.shards:
                rank = shard.placement.rank()
                shard.placement = compat.placement(f"rank:{rank}/{job.devices[rank]}")
    return moved


def _tensors(output: Any) -> list[torch.Tensor]:
    """Waits for an output, and returns the embeddings in it."""
    return list(_embeddings(output))


def _embeddings(output: Any) -> Iterator[torch.Tensor]:
    for _, leaf in named_leaves(output):
        if isinstance(leaf, Awaitable):
            yield from _embeddings(leaf.wait())
        elif isinstance(leaf, KeyedTensor | JaggedTensor):
            yield leaf.values()
        elif isinstance(leaf, torch.Tensor):
            yield leaf


def _backward(outputs: list[torch.Tensor]) -> None:
    if losses := [output.sum() for output in outputs if output.requires_grad]:
        torch.autograd.backward(losses)
