"""Timings that were published in traces, charts and text, with the workloads that they are of.

`fit_presets.py` fits to some of them, and tests the presets on all. Times are in milliseconds.
"""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import ParameterConstraints, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.types import CacheParams

from ilp_planner import ILPShardingPlanner, MachineProfile, PlanResult
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.problem.loads import PlanLoads

META = torch.device("meta")


@dataclass(frozen=True)
class TracedKernel:
    """One kernel of pooled fp32 tables with row-wise Adagrad, as the mean of a trace's steps.

    `rows`, `columns` and `ids` are for all tables together, and `bags` is for each.
    """

    gpu: str
    hbm_gb_per_s: float
    tables: int
    rows: int
    columns: int
    bags: int
    ids: float
    forward_ms: float
    backward_ms: float


# facebookresearch/HolisticTraceAnalysis at f4d0062, in tests/data: trace_diff/control,
# negative_queue_length_values_check and trace_diff/test.
A100_LARGE = TracedKernel("A100 40GB", 1555, 122, 90_837, 8720, 8192, 15.8e6, 2.54, 9.63)
A100_SMALL = TracedKernel("A100 80GB", 2039, 6, 400_903, 384, 65_536, 35e3, 0.088, 0.220)
V100 = TracedKernel("V100", 900, 485, 361_797, 34_340, 2048, 15.4e6, 4.50, 15.49)
A100_SORT_MS = 2.40
"""The part of `A100_LARGE`'s backward pass outside the two kernels that add up gradients."""
A100_ID_PERMUTE_NS = 0.445e6 / 15.8e6
"""In the trace of `A100_LARGE`, for each id. Input distribution permutes the ids twice."""
A100_BUCKETIZE_NS = 0.524e6 / 689_144
"""In the trace of `A100_SMALL`, the time to deal an id to its row shard."""

H100_DEDUP_NS = 8.32e6 / 23e6
"""`jagged_unique_indices` for each id, from the message of pytorch/FBGEMM's commit 89b3a95c3."""

# meta-pytorch/torchrec, the message of commit ff8e26e421ff: the forward pass by width, of 262,144
# bags of 9.5 even ids in 400,000 fp32 rows. The GPU is not named.
WIDTH_SWEEP_MS = {
    4: 0.121,
    8: 0.134,
    16: 0.161,
    32: 0.174,
    64: 0.310,
    128: 0.648,
    256: 1.451,
    512: 3.337,
    1024: 7.019,
}

# NVIDIA/recsys-examples at 8d2ff3e7, the chart benchmark_bdet_results_h200.png: both passes with
# SGD and with Adam, by kernel, rows and ids. The lookups are as in that benchmark's H100 runs.
H200_MS = {
    ("fused", 24 * 2**20, 2**16): (0.68, 0.69),
    ("fused", 24 * 2**20, 2**20): (0.89, 1.23),
    ("fused_uvm", 2**28, 2**16): (1.12, 2.01),
    ("fused_uvm", 2**28, 2**20): (12.95, 22.92),
    ("fused_uvm_caching", 2**28, 2**16): (0.90, 1.44),
    ("fused_uvm_caching", 2**28, 2**20): (3.65, 12.62),
}

# NVIDIA/recsys-examples at 43465aea, section 1 of the benchmark's README: whole steps on 8 H100s,
# without and with dedup. They include input distribution, and joining and summing the outputs.
SEQUENCE_STEP_MS = {False: 23.99, True: 14.88}
SEQUENCE_IDS, SEQUENCE_DIM = 8192 * 10, 128
CRITEO_ROWS = (
    *(45833188, 36746, 17245, 7413, 20243, 3, 7114, 1441, 62, 29275261, 1572176, 345138, 10),
    *(2209, 11267, 128, 4, 974, 14, 48937457, 11316796, 40094537, 452104, 12606, 104, 35),
)

# meta-pytorch/torchrec, the message of commit 6a2d4be3: what host memory adds to a step, by the
# cache's load factor. It is one run of ten batches, on 2 GPUs that are not named.
OFFLOAD_MS = {None: 89.0, 0.4: 27.0, 0.2: 182.0}


def _by_rows(
    tables: torch.nn.Module, sharder: Any, ranks: int, batch_size: int, **constraint: Any
) -> PlanResult:
    names = (name.split(".")[1] for name, _ in tables.named_parameters())
    constraints = {name: ParameterConstraints(["row_wise"], **constraint) for name in names}
    topology = Topology(ranks, "cuda", hbm_cap=2**40, ddr_cap=2**40, local_world_size=ranks)
    planner = ILPShardingPlanner(
        topology,
        batch_size,
        constraints=constraints,
        storage_reservation=FixedPercentageStorageReservation(0.0),
    )
    planner.plan(torch.nn.ModuleDict({"tables": tables}), [sharder])
    return planner.result


@cache
def sequence_plan(dedup: bool) -> PlanResult:
    configs = [
        EmbeddingConfig(rows, SEQUENCE_DIM, f"t{n}", feature_names=[f"f{n}"])
        for n, rows in enumerate(CRITEO_ROWS)
    ]
    sharder = EmbeddingCollectionSharder({"optimizer": EmbOptimType.ADAM}, use_index_dedup=dedup)
    tables = EmbeddingCollection(configs, META)
    return _by_rows(tables, sharder, 8, 8192, compute_kernels=["fused"], pooling_factors=[10.0])


def offload_plan(kernel: str, factor: float | None = None) -> PlanResult:
    config = EmbeddingBagConfig(10**7, 512, "large", feature_names=["large"])
    return _by_rows(
        EmbeddingBagCollection([config], device=META),
        EmbeddingBagCollectionSharder(),
        2,
        32_768,
        compute_kernels=[kernel],
        pooling_factors=[30.0],
        cache_params=factor and CacheParams(load_factor=factor, prefetch_pipeline=True),
    )


def step_ms(result: PlanResult, profile: MachineProfile) -> float:
    return PlanLoads(with_profile(result.problem, profile), result.placements).step_ms()
