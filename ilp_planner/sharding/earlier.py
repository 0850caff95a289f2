"""Reads the job that this one goes on from: its plan, and what must stay as it was there."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.read.frozen import is_frozen
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.output_order import output_order
from ilp_planner.adapter.read.replica_optimizer import replica_optimizer
from ilp_planner.adapter.read.tables import TableKey
from ilp_planner.adapter.write.attached import attached_inherited
from ilp_planner.adapter.write.saved import saved_options
from ilp_planner.files.checkpoints import METADATA, read_checkpoint
from ilp_planner.files.running import read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.problem.diff import Shardings, shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.job_record import Inherited
from ilp_planner.problem.matching import full_name, match_tables
from ilp_planner.problem.result import PlanResult
from ilp_planner.sharding.checkpoint_plan import (
    StockPlans,
    ran_shard_model,
    saved_weights,
    shardings_in,
)
from ilp_planner.sharding.folder import PLAN_FILE
from ilp_planner.sharding.joining import Tables
from ilp_planner.sharding.marks import has_inherited
from ilp_planner.wording import format_list


@dataclass(frozen=True)
class EarlierJob:
    """Both have the tables under this model's keys."""

    shardings: Shardings
    inherited: Inherited


def read_earlier(
    previous: Any,
    tables: Tables,
    stock_plans: StockPlans,
    saved: EarlierJob | None,
    has_constraints: bool,
) -> EarlierJob:
    """Takes a plan, a plan file, or another job's folder, log or checkpoint.

    `saved` is from this job's own folder, which knows what its checkpoints do not show.
    """
    if not isinstance(previous, str | os.PathLike):
        return earlier_of_plan(previous, tables, "previous")
    path = Path(previous)
    if (path / PLAN_FILE).is_file() and not (path / METADATA).exists():
        path /= PLAN_FILE
    if not path.is_dir():
        if logged := read_running_job(path):
            return earlier_of_plan(logged.plan_that_ran(), tables, str(path))
        return earlier_of_plan(load_plan(path), tables, str(path))
    checkpoint = read_checkpoint(path)
    shardings = shardings_in(checkpoint, tables, stock_plans, has_constraints)
    weights = saved_weights(checkpoint, tables).values()
    if any(map(has_inherited, weights)):
        if saved and saved.inherited:
            return EarlierJob(shardings, saved.inherited)
        raise InvalidInputError(
            f"The checkpoint in {path} is of a job that kept an earlier job's order of outputs, or "
            f"its replicas' training, and only its {PLAN_FILE} shows those. Give that job's "
            "folder, or its model's `plan`, as previous."
        )
    if ran_shard_model(checkpoint):
        return EarlierJob(shardings, Inherited())
    return EarlierJob(shardings, _as_torchrec_ran(tables, shardings, {}))


def earlier_of_plan(
    plan: PlanResult | ShardingPlan | Shardings, tables: Tables, source: str
) -> EarlierJob:
    old = plan if isinstance(plan, Mapping) else shardings_of(plan)
    dims = {key: table.weight.shape[1] for key, table in tables.items()}
    keys = match_tables({key: one.shape and one.shape[1] for key, one in old.items()}, dims)
    if not keys:
        raise InvalidInputError(
            f"The plan in {source} is for the tables {format_list(map(full_name, old))}, and this "
            f"model has {format_list(map(full_name, tables))}. It is left as it is. Check the "
            "model and the sharders, or give another plan or folder."
        )

    def here(some: Iterable[TableKey]) -> tuple[TableKey, ...]:
        return tuple(keys[key] for key in some if key in keys)

    shardings = {keys.get(key, key): one for key, one in old.items()}
    own = (
        plan.job.inherited
        if isinstance(plan, PlanResult) and plan.job
        else attached_inherited(plan)
    )
    if own is not None:
        return EarlierJob(shardings, Inherited(here(own.output_order), here(own.dense_trained)))
    entries = {keys[key]: entry for key, entry in _entries(plan).items() if key in keys}
    return EarlierJob(shardings, _as_torchrec_ran(tables, shardings, entries))


def _entries(plan: PlanResult | ShardingPlan | Shardings) -> dict[TableKey, Any]:
    """Returns what holds each table's kernel settings."""
    if isinstance(plan, Mapping):
        return {}
    if isinstance(plan, PlanResult):
        return {(option.path, option.name): option for option in saved_options(plan, {})}
    return {(path, name): one for path, part in plan.plan.items() for name, one in part.items()}


def _as_torchrec_ran(
    tables: Tables, shardings: Shardings, entries: Mapping[TableKey, Any]
) -> Inherited:
    """Without `shard_model`, outputs follow the plan, and no replica has its declared optimizer."""
    order = output_order(tables, shardings, entries)
    replicas = (tables[key] for key in order if shardings[key].kernel == "dense")
    declared = (
        t.key for t in replicas if replica_optimizer(t, optimizer_state(t)) and not is_frozen(t)
    )
    return Inherited(order, tuple(declared))
