"""One step of a case on one rank, held against the unsharded model."""

from contextlib import ExitStack, contextmanager
from dataclasses import replace
from unittest.mock import Mock, patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torchrec import KeyedJaggedTensor
from torchrec.distributed import (
    DistributedModelParallel,
    embedding_tower_sharding,
    fused_embeddingbag,
    global_settings,
)
from torchrec.distributed.shard import _shard_modules
from torchrec.distributed.types import ShardingEnv
from torchrec.modules.itep_modules import GenericITEPModule

from tests.support.gloo import CPU, local_parts, on_cpu
from tests.support.models import META
from tests.sweep import models
from tests.sweep.cases import CLUSTERS


def _ready(value):
    return value.wait() if hasattr(value, "wait") else value


def _forward(case, module, features):
    """The outputs by name, and the ids that were looked up."""
    if case.module == "torch_bag":
        output = module(features["x"].values(), features["x"].offsets())
    else:
        output = _ready(module(features))
    if isinstance(output, tuple):  # Managed collision gives each id a row, and says which.
        output, features = map(_ready, output)
    output = _ready(output)
    if isinstance(output, torch.Tensor):
        return {"output": output}, features
    if isinstance(output, dict):
        return {key: value.values() for key, value in output.items()}, features
    return output.to_dict(), features


def _by_table(named):
    """Each table's weights, under its name in the plan."""
    paths = ((name.split("."), value) for name, value in named)
    return {path[-2] if path[2:] else "weight": v for path, v in paths if path[-1] == "weight"}


def _tables(model):
    return _by_table(model.state_dict(keep_vars=True).items())


def _loss(outputs):
    return sum(value.float().sin().sum() for value in outputs.values())


def _updated(case, weight, gradient):
    """A shard's weights after the first step of a fused optimizer."""
    scale = {
        "EXACT_SGD": lambda: 1,
        "EXACT_ADAGRAD": lambda: gradient.abs() + models.EPS,
        "ADAM": lambda: gradient.abs() + models.EPS,
        "EXACT_ROWWISE_ADAGRAD": lambda: gradient.square().mean(1, True).sqrt() + models.EPS,
    }[case.optimizer]()
    return weight - models.RATE * gradient / scale


def _compare(case, what, actual, expected):
    tolerance = 1e-4 if case.dtype == "FP32" else 2e-2
    torch.testing.assert_close(
        actual.float().cpu(), expected, atol=tolerance, rtol=0, msg=lambda text: f"{what}: {text}"
    )


def _reference(case):
    torch.manual_seed(0)
    reference = models.unsharded(case)
    for weight in _tables(reference).values():
        weight.data = torch.randn(weight.shape).bfloat16().float()  # Every dtype holds these.
    return reference


@contextmanager
def _as_on_its_device(case, device):
    """Stands in for what a `cuda` plan finds on a GPU and not here. A `cpu` plan gets no help.

    Some modules name their device to DistributedDataParallel, which refuses that on the CPU.
    Pruning has only CUDA operators, so it is left out, and the tables under it are run.
    """

    def wrap(**arguments):
        return DistributedDataParallel(**{**arguments, "device_ids": None})

    with ExitStack() as stack:
        if case.device == "cuda" and device == CPU:
            for module in (embedding_tower_sharding, fused_embeddingbag):
                stack.enter_context(patch.object(module, "DistributedDataParallel", wrap))
            stack.enter_context(patch.object(GenericITEPModule, "init_itep_state"))
        yield


def train(case, plan, device=CPU):
    rank, world = dist.get_rank(), dist.get_world_size()
    reference = _reference(case)
    with _as_on_its_device(case, device):
        model = DistributedModelParallel(
            models.build(case, CPU if "tower" in case.module else META),
            device=device,
            plan=on_cpu(plan) if device == CPU else plan,
            sharders=[models.sharder(case)],
            init_data_parallel=False,
        ).module
    whole, own = _tables(reference), models.batch(case, rank).to(device)
    with torch.no_grad():
        for _ in range(2 * ("collision" in case.module)):  # The second step gives ids their rows.
            _forward(case, model["sparse"], own)
        for name, value in _tables(model).items():
            for part, index in local_parts(value):
                part.copy_(whole[name][index])
    actual, looked_up = _forward(case, model["sparse"], own)
    batches = [None] * world
    dist.all_gather_object(batches, models.in_full(looked_up.to(CPU)))
    expected = [_forward(case, reference["sparse"], features)[0] for features in batches]
    for key, value in expected[rank].items():
        _compare(case, f"output {key}", actual[key], value)
    _loss(actual).backward()
    (sum(map(_loss, expected)) / world).backward()
    replicas = _by_table(model["sparse"].named_parameters("sparse"))
    for name, value in _tables(model).items():
        weight, gradient = whole[name].detach(), whole[name].grad
        if plan.plan["sparse"][name].sharding_type == "data_parallel":
            summed = replicas[name].grad.float()
            dist.all_reduce(summed)
            _compare(case, f"gradient of {name}", summed.view_as(gradient) / world, gradient)
            continue
        for part, at in local_parts(value):
            _compare(
                case, f"weights of {name}", part.detach(), _updated(case, weight[at], gradient[at])
            )


def _as_unknown(case, features):
    """Managed collision has met none of these ids, so each gets the last row of its shard."""
    blocks = {
        feature: table.num_embeddings // CLUSTERS[case.cluster][0]
        for table in models.configs(case)
        for feature in table.feature_names
    }
    rows = [
        (ids.values() // blocks[k] + 1) * blocks[k] - 1 for k, ids in features.to_dict().items()
    ]
    return KeyedJaggedTensor(features.keys(), torch.cat(rows), lengths=features.lengths())


@torch.no_grad()
def infer(case, plan):
    """Inference holds every rank in one process, so the first one does it all."""
    if dist.get_rank():
        return
    reference, features = models.quantized(case, _reference(case)), models.batch(case, 0)
    weights = {k: v.clone() for k, v in reference.state_dict().items() if ".embedding" in k}
    twin = models.quantized(replace(case, module="quantized"), _reference(case))
    env = ShardingEnv.from_local(CLUSTERS[case.cluster][0], 0)
    with (
        patch.object(global_settings, "PROPOGATE_DEVICE", True),  # Or else it shards onto CUDA.
        patch.object(torch._C._distributed_c10d, "ProcessGroupNCCL", Mock(), create=True),
    ):
        model = _shard_modules(reference, env, CPU, on_cpu(plan), [models.sharder(case)])
        model.load_state_dict(weights, strict=False)
        actual = _forward(case, model["sparse"], features)[0]
    looked_up = _as_unknown(case, features) if "collision" in case.module else features
    for key, value in _forward(case, twin["sparse"], looked_up)[0].items():
        _compare(case, f"output {key}", actual[key], value)
