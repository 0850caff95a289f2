"""Builds a sharded step and its batches from what a priced problem says of its tables."""

import numpy as np
import torch
from torchrec import (
    KeyedJaggedTensor,
)

from ilp_planner.adapter.read.stand_ins import (
    feature_names,
    saved_demand,
    stand_in_collection,
    stand_in_sharders,
    tables_by_module,
)
from ilp_planner.adapter.write.saved import saved_sharding_plan
from ilp_planner.measure.job import Job
from ilp_planner.measure.steps import ShardedStep
from ilp_planner.problem.arrays import Ints
from ilp_planner.problem.data import Problem, Table
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.ids import spread_of
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.shard_ids import row_shares


def stand_in_step(job: Job, result: PlanResult) -> ShardedStep:
    """Shards plain collections that have the plan's tables."""
    if quantized := [t for t, option, _ in result.choices() if option.kernel.startswith("quant")]:
        raise InvalidInputError(
            f"Table {quantized[0].full_name} is quantized for inference, and only training steps "
            "can be measured."
        )
    for table in result.problem.tables:
        if table.demand and (table.demand.frozen or table.demand.live_row_bytes):
            raise InvalidInputError(
                f"Table {table.full_name} is frozen or virtual, and a plain table cannot stand in "
                "for that. Give the model and its batches."
            )
    modules = {
        path: stand_in_collection(tables)
        for path, tables in tables_by_module(result.problem).items()
    }
    return ShardedStep(
        job, modules, saved_sharding_plan(result, {}), stand_in_sharders(result.problem, job.device)
    )


def _skewed(ids: Ints, table: Table, ranks: int) -> Ints:
    """Moves the ids, in their order, to rows at which each rank's shard gets its share of them."""
    demand, block = saved_demand(table), -(-table.rows // ranks)
    edges = np.minimum(np.arange(ranks + 1) * block, table.rows)
    shares = row_shares(demand, np.diff(edges).tolist(), demand.sends_distinct)
    _, places, counts = np.unique(ids, return_inverse=True, return_counts=True)
    weights = np.ones(len(counts)) if demand.sends_distinct else counts
    rows = np.interp(
        (weights.cumsum() - weights / 2) / weights.sum(), np.cumsum([0, *shares]), edges
    )
    return np.minimum(rows.astype(np.int64), table.rows - 1)[places]


def stand_in_batch(problem: Problem, rng: np.random.Generator) -> dict[str, KeyedJaggedTensor]:
    """Draws one rank's batch for each module."""
    batch = {}
    for path, tables in tables_by_module(problem).items():
        keys, values, lengths = [], [], []
        for number, table in enumerate(tables):
            demand, names = saved_demand(table), feature_names(table, number)
            ends = np.linspace(0, demand.ids, len(names) * demand.batch_size + 1).round()
            keys += names
            lengths.append(np.diff(ends).astype(np.int64))
            ids = spread_of(table.rows, demand).draw(int(ends[-1]), rng)
            is_uneven = demand.traffic.is_uneven and len(ids)
            values.append(_skewed(ids, table, len(problem.ranks)) if is_uneven else ids)
        tensors = (torch.from_numpy(np.concatenate(parts)) for parts in (values, lengths))
        batch[path] = KeyedJaggedTensor.from_lengths_sync(keys, *tensors)
    return batch
