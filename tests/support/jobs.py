"""Whole jobs under `shard_model`, held against the unsharded model."""

from dataclasses import dataclass, field, replace

import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import EmbeddingBagCollection, EmbeddingCollection
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ilp_planner import load_profile, shard_model
from tests.support.gloo import CPU, copy_weights, features_for, local_parts
from tests.support.models import META, bag, only, sequence

RATE, DENSE_RATE, EPS = 0.1, 0.02, 1e-3
KERNELS = {
    torch.optim.SGD: EmbOptimType.EXACT_SGD,
    torch.optim.Adagrad: EmbOptimType.EXACT_ADAGRAD,
    RowWiseAdagrad: EmbOptimType.EXACT_ROWWISE_ADAGRAD,
}


def slow_links():
    """A profile under which replicas win, if the batch is large beside their rows."""
    h100 = load_profile("h100")
    return replace(h100, collectives=tuple(replace(one, gb_per_s=0.01) for one in h100.collectives))


class EveryTypeSharder(EmbeddingBagCollectionSharder):
    def sharding_types(self, compute_device_type):
        return super().sharding_types("cuda")


class ByPosition(nn.Module):
    """Its dense layers read both collections' outputs by position."""

    def __init__(self, bags, sequences, device):
        super().__init__()
        self.ebc = EmbeddingBagCollection(bags, device=device)
        self.ec = EmbeddingCollection(sequences, device=device) if sequences else None
        self.top = nn.Linear(sum(one.embedding_dim * len(one.feature_names) for one in bags), 4)

    def forward(self, batch):
        output = self.top(self.ebc(batch).values())
        if self.ec is not None:
            found = self.ec(batch)
            found = found.wait() if hasattr(found, "wait") else found
            for place, one in enumerate(found.values(), 1):
                output = output + place * one.values().sin().sum() / 20
        return output


@dataclass(frozen=True)
class Setting:
    """A model and how it is trained. `by_class` declares the optimizer on the weights."""

    rows: dict = field(default_factory=lambda: {"a": 60, "b": 40, "c": 50, "d": 20, "e": 30})
    sequences: dict = field(default_factory=dict)
    optimizer: type = RowWiseAdagrad
    more: dict = field(default_factory=dict)
    by_class: bool = False
    frozen: tuple = ()

    @property
    def arguments(self):
        return {
            "lr": RATE,
            **({} if self.optimizer is torch.optim.SGD else {"eps": EPS}),
            **self.more,
        }

    def configs(self):
        features = {"b": ["f_b", "g_b"]}
        bags = [bag(n, r, 8 if n == "e" else 16, features.get(n)) for n, r in self.rows.items()]
        return bags, [sequence(name, rows) for name, rows in self.sequences.items()]

    def model(self, device=META):
        torch.manual_seed(0)
        model = ByPosition(*self.configs(), device)
        for name, weight in tables_of(model).items():
            weight.requires_grad_(name not in self.frozen)
        if self.by_class and device == META:
            trained = [one for one in tables_of(model).values() if one.requires_grad]
            _apply_optimizer_in_backward(self.optimizer, trained, self.arguments, False)
        return model

    def sharders(self):
        fused = {"optimizer": KERNELS.get(self.optimizer), "learning_rate": RATE, "eps": EPS}
        fused = None if self.by_class else fused
        return [EveryTypeSharder(fused), EmbeddingCollectionSharder(fused)]

    def batch(self, seed):
        bags, sequences = self.configs()
        return features_for(bags + sequences, seed)

    def sharded(self, kinds=None, model=None, **arguments):
        """`kinds` has the sharding type of some tables."""
        if kinds:
            arguments["constraints"] = constraints_for(kinds)
        batches = [self.batch(dist.get_rank() if dist.is_initialized() else 0)]
        arguments = {"seconds": 0, **arguments}
        return shard_model(model or self.model(), batches, self.sharders(), **arguments)

    def under_torchrec(self, plan, device=CPU):
        return DistributedModelParallel(self.model(), None, device, plan, self.sharders())


def constraints_for(kinds):
    """`halves` stands for `column_wise` in two shards."""
    halves = only("column_wise", min_partition=8)
    return {name: halves if kind == "halves" else only(kind) for name, kind in kinds.items()}


def tables_of(model):
    named = model.named_parameters()
    return {name.split(".")[-2]: weight for name, weight in named if "embedding" in name}


def kinds_of(model):
    parts = model.plan.plan.values()
    return {name: entry.sharding_type for part in parts for name, entry in part.items()}


def dense_optimizer(model):
    weights = dict(in_backward_optimizer_filter(model.named_parameters()))
    return torch.optim.SGD(weights.values(), DENSE_RATE)


def state_of(model):
    return {"model": model, "optimizer": model.fused_optimizer}


def train(setting, model, steps):
    """Returns each step's output."""
    dense, outputs = dense_optimizer(model), []
    for step in steps:
        output = model(setting.batch(100 * step + dist.get_rank()).to(model.device))
        output.sin().sum().backward()
        for optimizer in (dense, model.fused_optimizer):
            optimizer.step()
            optimizer.zero_grad()
        outputs.append(output.detach().cpu())
    return outputs


class Unsharded:
    """Trains on all ranks' batches, with PyTorch's own optimizers."""

    def __init__(self, setting):
        self.setting, self.model = setting, setting.model(CPU)
        trained = [one for one in tables_of(self.model).values() if one.requires_grad]
        self.sparse = setting.optimizer(trained, **setting.arguments)
        self.dense = torch.optim.SGD(self.model.top.parameters(), DENSE_RATE)

    def train(self, steps, ranks=None):
        ranks, outputs = ranks or dist.get_world_size(), []
        for step in steps:
            every = [self.model(self.setting.batch(100 * step + rank)) for rank in range(ranks)]
            (sum(one.sin().sum() for one in every) / ranks).backward()
            for optimizer in (self.sparse, self.dense):
                optimizer.step()
                optimizer.zero_grad()
            outputs.append(every[dist.get_rank() % ranks].detach())
        return outputs

    def assert_is_matched_by(self, sharded, steps):
        for actual, expected in zip(
            train(self.setting, sharded, steps), self.train(steps), strict=True
        ):
            torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)
        whole = self.model.state_dict()
        for name, value in sharded.state_dict().items():
            for part, index in local_parts(value):
                torch.testing.assert_close(
                    part.cpu(), whole[name][index], atol=1e-4, rtol=1e-4, msg=name
                )


def assert_learns_as_unsharded(setting, sharded, steps=range(3)):
    unsharded = Unsharded(setting)
    copy_weights(unsharded.model, sharded)
    unsharded.assert_is_matched_by(sharded, steps)
