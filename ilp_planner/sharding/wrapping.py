"""Shards the model under a plan, so that it learns what the unsharded one would."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.types import ShardingEnv, ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.frozen import hold_still, is_frozen, spared_backward
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.replica_optimizer import (
    ReplicaOptimizer,
    replica_optimizer,
)
from ilp_planner.adapter.read.tables import TableKey
from ilp_planner.adapter.write.attached import attach_inherited, attach_profile, attached_profile
from ilp_planner.measure.job import Job
from ilp_planner.measure.steps import on_devices_of
from ilp_planner.problem.job_record import Inherited
from ilp_planner.problem.step import Frozen
from ilp_planner.sharding.columns import keep_order
from ilp_planner.sharding.freezing import freeze
from ilp_planner.sharding.joining import Tables
from ilp_planner.sharding.marks import mark_checkpoints
from ilp_planner.sharding.replicas import train_replicas


@contextmanager
def declaring_optimizers(tables: Tables) -> Iterator[None]:
    """Gives frozen tables a rate of 0. Afterwards, every weight's declaration is as it was."""
    before = [(table.weight, dict(vars(table.weight))) for table in tables.values()]
    for table in tables.values():
        classes, arguments = compat.declared_optimizers(table.weight)
        if is_frozen(table):
            hold_still(table.weight, table.may_be_key_value)
        elif len(classes) == 1:  # Sharding changes the arguments in place, so it gets a copy.
            compat.declare_optimizer(table.weight, classes[0], arguments)
    try:
        yield
    finally:
        for weight, attributes in before:
            vars(weight).clear()
            vars(weight).update(attributes)


@dataclass(frozen=True)
class Additions:
    """What `shard_model` adds to TorchRec's sharded modules, in a race and in the job alike."""

    inherited: Inherited
    optimizers: Mapping[TableKey, ReplicaOptimizer]
    frozen: frozenset[TableKey]
    spared: Mapping[TableKey, Frozen]

    def add_to(self, path: str, sharded: nn.Module) -> None:
        optimizers = {name: one for (at, name), one in self.optimizers.items() if at == path}
        spared = {name: one for (at, name), one in self.spared.items() if at == path}
        for collection in compat.collections_of(sharded):
            freeze(collection, {name for at, name in self.frozen if at == path}, spared)
            train_replicas(collection, optimizers)
            keep_order(collection, [name for at, name in self.inherited.output_order if at == path])
            mark_checkpoints(collection, self.inherited)


def additions_for(tables: Tables, inherited: Inherited) -> Additions:
    kept = set(inherited.dense_trained)
    found = {key: replica_optimizer(one, optimizer_state(one)) for key, one in tables.items()}
    optimizers = {key: one for key, one in found.items() if one and key not in kept}
    frozen = frozenset(key for key, table in tables.items() if is_frozen(table))
    return Additions(inherited, optimizers, frozen, spared_backward(tables.values()))


def wrap(
    job: Job,
    model: nn.Module,
    sharders: Sequence[Any],
    tables: Tables,
    plan: ShardingPlan,
    additions: Additions,
) -> DistributedModelParallel:
    placed = ShardingPlan({path: on_devices_of(job, part) for path, part in plan.plan.items()})
    attach_profile(placed, attached_profile(plan))
    attach_inherited(placed, additions.inherited)
    _keep_processors(job, model)
    env = ShardingEnv.from_process_group(job.pg)
    wrapped = DistributedModelParallel(
        model, env, job.device, placed, list(sharders), init_data_parallel=False
    )
    for path in dict.fromkeys(table.path for table in tables.values()):
        sharded = wrapped.module.get_submodule(path)
        additions.add_to(path, sharded)
        for collection in compat.collections_of(sharded):
            _keep_weights(
                job, collection, {n: t.weight for (at, n), t in tables.items() if at == path}
            )
    wrapped.init_data_parallel()
    return wrapped


def _keep_processors(job: Job, model: nn.Module) -> None:
    """TorchRec resets the weights of a feature processor that it has to move to the device."""
    for processors in compat.feature_processors(model):
        if not any(weight.is_meta for weight in processors.parameters()):
            processors.to(job.device)


def _keep_weights(job: Job, collection: Any, weights: Mapping[str, torch.Tensor]) -> None:
    """TorchRec draws new weights for a pooled table that is on the CPU, even a pretrained one."""
    prefix, holders = compat.table_holders(collection)
    given = {f"{prefix}.{n}.weight": weights[n].detach() for n in holders if not weights[n].is_meta}
    if given:
        collection.load_state_dict(given, strict=False)
    for _, flat, _ in compat.dense_kernels(collection):  # Ranks may have drawn different ones.
        dist.broadcast(flat.data, 0, group=job.pg)
