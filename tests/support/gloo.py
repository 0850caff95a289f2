"""Runs plans for real on CPU ranks, beside the unsharded model."""

import copy
import gc
import multiprocessing
import os
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor import ShardedTensor
from torch.distributed.tensor import DTensor
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from tests.support.models import Model, sharders

CPU = torch.device("cpu")
BATCH = 4
RATE = 0.1
HANG_SECONDS = 300
"""This only ends a test whose ranks wait for each other forever. A step takes about a second."""


def join_group(folder, world, rank, host, pod=1):
    torch.set_num_threads(1)
    os.environ.update(
        LOCAL_WORLD_SIZE=str(host), LOCAL_RANK=str(rank % host), GLOO_SOCKET_IFNAME="lo"
    )
    if pod > 1:
        os.environ.update(TORCHREC_RESOLVED_POD_SIZE=str(pod), TOPOLOGY_DOMAIN_MULTIPLE=str(pod))
    timeout = timedelta(seconds=HANG_SECONDS)
    dist.init_process_group("gloo", f"file://{folder}/store", timeout, world, rank)


def on_ranks(world, task, host=None):
    """What `task(rank)` returns on each of `world` forked gloo ranks."""
    context = multiprocessing.get_context("fork")
    pipes = [context.Pipe(duplex=False) for _ in range(world)]
    with tempfile.TemporaryDirectory() as folder:

        def run(rank):
            gc.freeze()  # A collection would copy every page of the parent's objects.
            try:
                join_group(folder, world, rank, host or world)
                outcome = True, task(rank)
                dist.barrier()
            except BaseException:
                outcome = False, traceback.format_exc()
            pipes[rank][1].send(outcome)
            os._exit(0)

        processes = [context.Process(target=run, args=(rank,)) for rank in range(world)]
        for process in processes:
            process.start()
        try:
            outcomes = [
                out.recv() if out.poll(2 * HANG_SECONDS) else (False, "no answer")
                for out, _ in pipes
            ]
        finally:
            for process in processes:
                process.kill()
                process.join()
    failures = [value for succeeded, value in outcomes if not succeeded]
    assert not failures, "\n".join(failures)
    return [value for _, value in outcomes]


def on_cpu(plan, device="cpu"):
    """The plan with every placement on the CPU, so that a `cuda` plan runs on gloo."""
    plan = copy.deepcopy(plan)
    for part in plan.plan.values():
        for entry in part.values():
            for shard in entry.sharding_spec.shards if entry.sharding_spec else ():
                shard.placement = dist._remote_device(f"rank:{shard.placement.rank()}/{device}")
    return plan


def features_for(configs, seed, weighted=False):
    generator = torch.Generator().manual_seed(seed)
    rows = {}
    for config in configs:
        for feature in config.feature_names:
            rows[feature] = min(rows.get(feature, config.num_embeddings), config.num_embeddings)
    lengths = torch.randint(1, 4, (len(rows), BATCH), generator=generator)
    values = torch.cat(
        [
            torch.randint(most, (int(count),), generator=generator)
            for most, count in zip(rows.values(), lengths.sum(1), strict=True)
        ]
    )
    weights = torch.rand(len(values), generator=generator) if weighted else None
    return KeyedJaggedTensor(list(rows), values, weights, lengths.flatten())


def batch_for(tables, seed):
    return {name: features_for(some, seed, name == "weighted") for name, some in tables.items()}


def local_parts(value):
    """Each (part, index into the whole tensor) of a state dict's value on this rank."""
    if isinstance(value, DTensor):
        held = value.to_local()
        pairs = zip(held.local_shards(), held.local_offsets(), strict=False)  # Empty: 0 and 1.
        return [
            (t, tuple(slice(o, o + n) for o, n in zip(at, t.shape, strict=True)))
            for t, at in pairs
            if t.numel()
        ]
    if not isinstance(value, ShardedTensor):
        return [(value, ...)]
    return [
        (
            s.tensor,
            tuple(
                slice(o, o + n)
                for o, n in zip(s.metadata.shard_offsets, s.tensor.shape, strict=True)
            ),
        )
        for s in value.local_shards()
    ]


def copy_weights(reference, sharded):
    whole = reference.state_dict()
    with torch.no_grad():
        for name, value in sharded.state_dict().items():
            for part, index in local_parts(value):
                part.copy_(whole[name][index])


def allocated_bytes(model):
    """The weights and optimizer state that this rank's kernels hold."""
    total = 0
    for child in model.module.children():
        for lookup in child._lookups:
            for kernel in getattr(lookup, "module", lookup)._emb_modules:
                inner = kernel.emb_module
                names = [
                    f"{p}_{w}"
                    for p in ("weights", "momentum1", "momentum2")
                    for w in ("host", "dev", "uvm")
                ]
                held = [getattr(inner, name, None) for name in ("weights", *names)]
                total += sum(t.numel() * t.element_size() for t in held if t is not None)
    return total


def loss_of(outputs):
    return sum(value.sin().sum() for value in outputs.values())


def train(tables, plan, world, host=None, compare_weights=True, **fused_params):
    """One step. Each rank's largest error in an output or a weight, and its allocated bytes."""

    def step(rank):
        torch.manual_seed(0)
        reference = Model(CPU, **tables)
        for weight in reference.parameters():
            torch.nn.init.normal_(weight)
        model = DistributedModelParallel(
            Model(**tables),
            device=CPU,
            plan=on_cpu(plan),
            sharders=sharders(learning_rate=RATE, **fused_params),
        )
        copy_weights(reference, model)
        expected = [reference(batch_for(tables, seed)) for seed in range(world)]
        actual = model(batch_for(tables, rank))
        errors = [(actual[key] - value).abs().max() for key, value in expected[rank].items()]
        loss_of(actual).backward()
        (sum(map(loss_of, expected)) / world).backward()
        for weight in (*reference.parameters(), *model.parameters()):
            if weight.grad is not None:
                weight.data -= RATE * weight.grad
        whole = reference.state_dict()
        for name, value in model.state_dict().items() if compare_weights else ():
            errors += [
                (p - whole[name][at]).abs().max() for p, at in local_parts(value) if p.numel()
            ]
        return float(max(errors).detach()), allocated_bytes(model)

    return on_ranks(world, step, host)


def assert_trains(tables, made, **fused_params):
    """Plans with this planner, and checks the step and the memory against the unsharded model."""
    plan = made.plan(Model(**tables), sharders(**fused_params))
    problem = made.result.problem
    world, host = len(problem.ranks), problem.ranks_per_host
    outcomes = train(tables, plan, world, host, not fused_params, **fused_params)
    for (error, allocated), load in zip(outcomes, made.result.rank_loads, strict=True):
        assert error < 1e-4
        assert load.weight_bytes <= allocated <= load.hbm_bytes + load.ddr_bytes
    return {name: entry for part in plan.plan.values() for name, entry in part.items()}


def is_wrong(tables, plan, world, host=None):
    """Whether a plan fails or computes other numbers than the unsharded model."""
    try:
        return max(error for error, _ in train(tables, plan, world, host)) > 1e-2
    except AssertionError:
        return True
