"""Loads published workloads and users' own, and generates others from a seed."""

import dataclasses
import json
import math
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.planner import Topology

from ilp_planner import ILPShardingPlanner, Objective
from ilp_planner.adapter.read.building import build_model
from ilp_planner.files.tablelist import TableSpec, read_tables
from ilp_planner.integration.planner import request_of
from ilp_planner.planning.request import Request

GIB = 2**30
PUBLISHED = Path(__file__).with_name("workloads.json")


@dataclass(frozen=True)
class Case:
    """Tables on hosts of up to 8 ranks. `topology` has other `Topology` arguments."""

    name: str
    tables: tuple[TableSpec, ...]
    ranks: int
    hbm_gib: float
    batch_size: int
    optimizer: str = "sgd"
    topology: dict[str, float] = dataclasses.field(default_factory=dict)

    def planner(self, **arguments: Any) -> tuple[ILPShardingPlanner, Any, list[Any]]:
        """Returns our planner, the model and its sharders. The planner minimises `max_rank`.

        It may change training as its peers may, so that all choose among the same options.
        """
        usual = {"objective": Objective("max_rank"), "keep_training": False}
        arguments = {**usual, **arguments}
        module, constraints = build_model(
            dataclasses.replace(t, optimizer=t.optimizer or self.optimizer) for t in self.tables
        )
        topology = Topology(
            self.ranks,
            "cuda",
            hbm_cap=int(self.hbm_gib * GIB),
            **{"local_world_size": min(8, self.ranks), **self.topology},
        )
        planner = ILPShardingPlanner(
            topology, self.batch_size, constraints=constraints, **arguments
        )
        return planner, module, [EmbeddingBagCollectionSharder()]

    def request(self, **arguments: Any) -> Request:
        return request_of(*self.planner(**arguments))


def load_cases(path: Path = PUBLISHED) -> dict[str, Case]:
    """A workload has `clusters`, and either `count_rows_dim_pooling` or `tables`, a table list."""
    cases = {}
    for workload in json.loads(path.read_text())["workloads"].values():
        if "tables" in workload:
            tables = read_tables(path.parent / workload["tables"])
        else:
            shapes = [row[1:] for row in workload["count_rows_dim_pooling"] for _ in range(row[0])]
            tables = [
                TableSpec(f"t{n}", rows, dim, tuple(map(float, pooling)))
                for n, (rows, dim, pooling) in enumerate(shapes)
            ]
        for name, cluster in workload["clusters"].items():
            cases[name] = Case(name, tuple(tables), **cluster)
    return cases


def generate(seed: int, tables: int, ranks: int, pressure: float, skew: float) -> Case:
    """Generates distinct tables on 40 GiB devices.

    Args:
        pressure: The weights' size over the HBM that the default reservation leaves.
        skew: The standard deviation of the logarithm of the tables' sizes.
    """
    rng = random.Random(seed)
    sizes = [math.exp(rng.gauss(0, skew)) for _ in range(tables)]
    scale = pressure * ranks * 34 * GIB / sum(sizes)
    specs = []
    for number, size in enumerate(sizes):
        dim = rng.choice((32, 64, 128, 128, 256))
        pooling = round(min(100.0, 1 + rng.expovariate(1 / 12)), 1)
        specs.append(TableSpec(f"t{number}", max(16, int(size * scale / dim / 4)), dim, (pooling,)))
    return Case(f"generated{tables}_{ranks}x40_seed{seed}", tuple(specs), ranks, 40, 2048)
