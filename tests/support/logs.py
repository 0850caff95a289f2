"""The logs that stock's planner writes."""

import io
import logging
from contextlib import suppress

import torch
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec import DataType
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.optim import RowWiseAdagrad

from tests.support.models import GIB, Model, bag, only, sequence, sharders

BATCH = 2048
OPTIMIZERS = {"rows": RowWiseAdagrad, "wide": torch.optim.Adam, "host": torch.optim.Adagrad}
CONSTRAINTS = {
    "rows": only("row_wise", pooling_factors=[30.0]),
    "wide": only("column_wise", pooling_factors=[2.0, 2.0]),
    "host": only("table_row_wise"),
    "small": only("table_wise", pooling_factors=[10.0]),
    "tiny": only("data_parallel"),
    "history": only("row_wise", pooling_factors=[20.0]),
}


def logged_model():
    bags = [
        bag("rows", 20_000_000, 64),
        bag("wide", 1_000_000, 256, ["f", "g"]),
        bag("host", 3_000_000, 128),
        bag("small", 4_000_000, 128),
        bag("tiny", 100, 16),
    ]
    bags[3].data_type = DataType.FP16
    model = Model(ebc=bags, ec=[sequence("history", 5_000_000, 64)])
    for name, kind in OPTIMIZERS.items():
        _apply_optimizer_in_backward(kind, [model.ebc.embedding_bags[name].weight], {"lr": 0.1})
    return model


def topology(hbm_gib=16):
    return Topology(4, "cuda", hbm_cap=int(hbm_gib * GIB), ddr_cap=GIB, local_world_size=2)


def stock_log(model, cluster, constraints=CONSTRAINTS):
    """Returns the log, and the plan if there is one."""
    logger = logging.getLogger("torchrec.distributed.planner.stats")
    handler, level, plan = logging.StreamHandler(written := io.StringIO()), logger.level, None
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with suppress(PlannerError):
            stock = EmbeddingShardingPlanner(cluster, BATCH, constraints=constraints)
            plan = stock.plan(model, sharders())
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)
    return written.getvalue(), plan
