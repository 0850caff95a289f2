"""The sweep's axes, and the cases that are drawn from them."""

import itertools
import random
from dataclasses import dataclass

from ilp_planner.problem.data import LAYOUT_OF_TYPE

POOLED = ("bags", "weighted", "fused_bags", "processed", "collision_bags", "pruned_bags")
POOLED += ("tower", "towers", "quantized_bags", "quantized_processed", "quantized_collision_bags")
SEQUENCES = ("sequences", "fused_sequences", "collision_sequences", "pruned_sequences")
SEQUENCES += ("prioritized", "quantized_sequences", "quantized_collision_sequences")
CLUSTERS = {"one_host": (2, 2, 1), "two_hosts": (4, 2, 1), "two_pods": (4, 1, 2)}
"""Each has its ranks, the ranks of a machine, and the machines of a pod."""
AXES = {
    "module": (*POOLED, *SEQUENCES, "torch_bag"),
    "sharding": tuple(LAYOUT_OF_TYPE),
    "beside": ("same", "table_wise", "row_wise", "column_wise", "data_parallel"),
    "kernel": ("fused", "fused_uvm", "fused_uvm_caching"),
    "dtype": ("FP32", "FP16", "BF16"),
    "optimizer": ("EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD", "ADAM"),
    "cluster": tuple(CLUSTERS),
    "device": ("cuda", "cpu"),
    "batches": ("fixed", "variable"),
    "mode": ("SUM", "MEAN"),
    "tables": ("plain", "tiny", "shared"),
}


@dataclass(frozen=True)
class Case:
    """Table `a` takes `sharding`, `kernel`, `dtype` and `mode`, and table `b` is sharded `beside`.

    With `tiny` tables, `a` has fewer rows than there are ranks. With `shared`, both read a feature.
    """

    module: str = "bags"
    sharding: str = "table_wise"
    beside: str = "same"
    kernel: str = "fused"
    dtype: str = "FP32"
    optimizer: str = "EXACT_SGD"
    cluster: str = "two_hosts"
    device: str = "cuda"
    batches: str = "fixed"
    mode: str = "SUM"
    tables: str = "plain"
    dedups: bool = False
    """It has no CPU kernel, so it is no axis, and only tests/on_device.py sets it."""

    def __str__(self):
        changed = (f"{k}={v}" for k, v in vars(self).items() if v != getattr(Case, k))
        return " ".join(changed) or "the plain case"

    @property
    def is_quantized(self):
        return self.module.startswith("quantized")

    @property
    def is_possible(self):
        """Whether TorchRec has such a module at all, however it is sharded."""
        is_single, is_fused = self.module == "torch_bag", self.module.startswith("fused")
        has_means = (
            self.module in POOLED and "processed" not in self.module and self.module != "weighted"
        )
        trains_otherwise = (
            self.optimizer != "EXACT_SGD" or self.kernel != "fused" or self.dtype != "FP32"
        )
        return not (
            (self.mode == "MEAN" and not has_means)
            or self.beside == self.sharding
            or ("collision" in self.module and self.tables == "shared")  # An id gets one row.
            or (is_fused and self.optimizer == "ADAM")  # It needs CUDA to exist.
            or (self.sharding == "data_parallel" and self.kernel != "fused")
            or (is_single and (self.beside, self.batches, self.dtype) != ("same", "fixed", "FP32"))
            or (is_single and self.tables == "shared")
            or (self.is_quantized and (trains_otherwise or self.batches != "fixed"))
        )


CROSSINGS = (
    ("beside", "batches", "mode", "tables", "device"),
    ("kernel", "dtype", "optimizer", "device"),
    ("batches", "dtype", "optimizer", "device"),
    ("cluster", "batches", "mode", "device"),
    ("cluster", "tables", "optimizer"),
)
"""The sweep crosses every module and sharding type with each of these sets of axes in full."""


def crossed():
    cases = {}
    for crossing in CROSSINGS:
        names = "module", "sharding", *crossing
        for values in itertools.product(*(AXES[name] for name in names)):
            cases[Case(**dict(zip(names, values, strict=True)))] = None
    return [case for case in cases if case.is_possible]


def drawn(seed):
    """Yields cases without end, with every axis at random."""
    rng = random.Random(seed)
    while True:
        case = Case(**{name: rng.choice(values) for name, values in AXES.items()})
        if case.is_possible:
            yield case
