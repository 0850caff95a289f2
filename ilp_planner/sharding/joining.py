"""Joins the job's ranks, and checks that they all mean the same model."""

import os
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torchrec.distributed.types import ShardedModule

from ilp_planner.adapter.read.hardware import accelerator_kind, device_kind
from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.tables import TableFacts, TableKey, find_tables
from ilp_planner.launchers import BACKENDS, launched_ranks
from ilp_planner.measure.job import Job, join
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

Tables = Mapping[TableKey, TableFacts]


def join_job(device: torch.device | str | None) -> Job:
    """Makes the rank's accelerator the current one. A lone process gets a group of its own."""
    if not dist.is_initialized() and (ranks := launched_ranks(os.environ)) > 1:
        raise InvalidInputError(
            f"shard_model needs a process group, since this is one of {ranks} ranks. Call "
            "torch.distributed.init_process_group first, on every rank."
        )
    usual = device_kind(str(dist.get_backend())) if dist.is_initialized() else accelerator_kind()
    fault = _fault_of(device or usual)
    chosen = torch.device(usual if fault else device or usual)
    if chosen.type != "cpu":
        runtime = torch.get_device_module(chosen)
        runtime.set_device(_own_index(runtime) if chosen.index is None else chosen.index)
    if not dist.is_initialized():
        dist.init_process_group(BACKENDS[chosen.type], store=dist.HashStore(), rank=0, world_size=1)
    job = join(None, "shard_model", chosen.type)
    for rank, words in enumerate(job.gather(fault)):
        if words:
            raise InvalidInputError(f"On rank {rank}: {words}")
    return job


def _fault_of(device: torch.device | str) -> str:
    kind, _, index = str(device).partition(":")
    if kind not in BACKENDS or not (index or "0").isdecimal():
        return f"device must be one of {format_list(BACKENDS)}, not {str(device)!r}."
    count = getattr(torch, kind).device_count() if hasattr(torch, kind) else 0
    if kind != "cpu" and int(index or 0) >= count:
        return f"device is {device}, and torch finds {count} of that kind. Leave it out."
    return ""


def _own_index(runtime: Any) -> int:
    """Device 0 is current until another is set, and a launcher may show each rank only its own."""
    local_rank = int(os.environ.get("LOCAL_RANK", 0))
    return runtime.current_device() or local_rank % runtime.device_count()


def agreed_tables(job: Job, model: nn.Module, sharders: Sequence[Any], constraints: Any) -> Tables:
    """Returns the model's tables, or raises on every rank if any rank's model is another."""

    def read() -> tuple[Tables, list[str]]:
        _check_unsharded(model)
        tables = find_tables(model, sharders, constraints)
        if served := [table.full_name for table in tables.values() if table.is_quantized]:
            raise InvalidInputError(
                f"shard_model is for training, and {served[0]} is quantized. Plan it with "
                "ILPShardingPlanner, and give the plan to TorchRec's shard_quant_model."
            )
        return tables, _description(model, tables)

    tables, own = job.on_all(read)
    first = job.from_first(lambda: own)

    def compare() -> None:
        for mine, theirs in zip_longest(own, first, fillvalue="nothing more"):
            if mine != theirs:
                raise InvalidInputError(
                    f"The model has {mine}, where rank 0's has {theirs}. Build the same model, "
                    "with the same sharders, on every rank."
                )

    job.on_all(compare)
    return tables


def _check_unsharded(model: nn.Module) -> None:
    if not isinstance(model, nn.Module):
        raise InvalidInputError(f"model must be an nn.Module, not a {type(model).__name__}.")
    if any(isinstance(child, ShardedModule) for child in model.modules()):
        raise InvalidInputError(
            "The model is sharded already. Call shard_model once, in place of "
            "DistributedModelParallel."
        )


def _description(model: nn.Module, tables: Tables) -> list[str]:
    """Has a phrase for each table and each parameter."""
    parameters = (
        f"the parameter {name}" + ("" if nn.parameter.is_lazy(one) else f" of {tuple(one.shape)}")
        for name, one in model.named_parameters()
    )
    return [*map(_table_in_words, tables.values()), *parameters]


def _table_in_words(table: TableFacts) -> str:
    rows, dim = table.weight.shape
    numbers = {k: v for k, v in kernel_arguments(table).items() if isinstance(v, int | float)}
    parts = (
        f"{rows:,} x {dim}",
        table.data_type,
        "mean" if table.is_mean else "",
        f"features {getattr(table.config, 'feature_names', [])}",
        optimizer_state(table).name if table.weight.requires_grad else "frozen",
        *(f"{name}={value}" for name, value in sorted(numbers.items())),
    )
    return f"the table {table.full_name} ({', '.join(filter(None, parts))})"
