"""A job that already runs, as its log or its checkpoint shows it."""

import os
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import Any

from ilp_planner.files.checkpoints import Checkpoint, SavedTensor, read_checkpoint, table_in
from ilp_planner.files.logged_storage import Storage, storage_of
from ilp_planner.files.planner_logs import HOW_TO_LOG, LoggedTable, PlannerLog, read_log
from ilp_planner.files.tablelist import DTYPES, TableSpec, VirtualSpec
from ilp_planner.problem.data import LAYOUT_OF_TYPE, check_size, is_key_value, is_virtual
from ilp_planner.problem.diff import Shardings, TableSharding, in_buckets
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.matching import Key, full_name, match_tables
from ilp_planner.wording import format_list

_NO_LOGS, _LOGS = (".csv", ".tsv", ".xlsx"), (".log", ".out", ".err")
_ARCHIVES = ".gz", ".xz", ".bz2", ".zst"
_PLAIN_SHARDERS = "EmbeddingBagCollectionSharder", "EmbeddingCollectionSharder", "NoneType"


@dataclass(frozen=True)
class Reserve:
    """A share of each device, and bytes beyond it for the dense model and for a batch's ids."""

    share: float
    dense_bytes: int
    id_bytes: int
    batch_size: int


@dataclass(frozen=True)
class RunningJob:
    """Whatever is None is not shown.

    Attributes:
        shardings: The plan that it runs. It is None if its planner found none.
        hbm_bytes: It is 0 for a job on CPUs.
        doubts: What was read one way and may be another, each with the flag that settles it.
    """

    path: str
    tables: tuple[TableSpec, ...]
    shardings: Shardings | None
    ranks: int
    ranks_per_host: int | None
    doubts: tuple[tuple[str, str], ...]
    batch_size: int | None = None
    hbm_bytes: int | None = None
    ddr_bytes: int | None = None
    reserve: Reserve | None = None

    def plan_that_ran(self) -> Shardings:
        if self.shardings is None:
            raise InvalidInputError(
                f"In {self.path} the planner found no plan, so none ran. For one of ours, run "
                f"`ilp-planner plan` or `explain` on that log."
            )
        return self.shardings


def read_running_job(source: object) -> RunningJob | None:
    """Returns None if the source is neither a checkpoint's folder nor a log."""
    if not isinstance(source, str | os.PathLike):
        return None
    path = Path(source)
    if path.is_dir():
        return _of_checkpoint(read_checkpoint(path))
    if not path.is_file() or path.suffix.lower() in _NO_LOGS:
        return None
    if path.suffix.lower() in _ARCHIVES:
        raise InvalidInputError(f"{path} is compressed. Unpack it first.")
    if log := read_log(path):
        return _of_log(str(source), log)
    if path.suffix.lower() in _LOGS:
        raise InvalidInputError(f"{path} has no Planner Statistics. {HOW_TO_LOG}")
    return None


def _key_of(table: LoggedTable) -> Key:
    module, _, name = table.full_name.rpartition(".")
    return module or ("ebc" if table.is_pooled else "ec"), name


def _named_apart(path: str, tables: Sequence[LoggedTable]) -> Iterator[LoggedTable]:
    """Names that were edited, as to hide them, may have become equal."""
    taken, seen = {table.full_name for table in tables}, set[str]()
    for table in tables:
        if (name := table.full_name) in seen:
            name = next(new for n in count(2) if (new := f"{table.full_name}_{n}") not in taken)
            taken.add(name)
            warn(f"{path} lists {table.full_name} again, so that table is called {name}.")
        seen.add(name)
        yield replace(table, full_name=name)


def _of_log(path: str, log: PlannerLog) -> RunningJob:
    check_size(len(log.tables), log.ranks)
    for table in log.tables:
        if table.kernel.startswith("quant"):
            raise InvalidInputError(
                f"In {path}, table {table.full_name} has the {table.kernel} kernel, whose tables "
                "a log does not describe well enough to plan. Give a table list with --inference."
            )
    log, storage = replace(log, tables=tuple(_named_apart(path, log.tables))), storage_of(log)
    share = round(log.reserved_bytes / log.hbm_bytes, 4) if log.hbm_bytes else 0.0
    return RunningJob(
        path,
        tuple(_logged_spec(path, log, *pair) for pair in zip(log.tables, storage, strict=True)),
        {_key_of(one): _logged_sharding(one) for one in log.tables} if log.has_plan else None,
        log.ranks,
        log.ranks_per_host,
        tuple(_doubts_of_log(log.tables, storage)),
        log.batch_size,
        log.hbm_bytes,
        log.ddr_bytes,
        Reserve(share, log.dense_bytes, log.id_bytes, log.batch_size),
    )


def _logged_spec(path: str, log: PlannerLog, table: LoggedTable, storage: Storage) -> TableSpec:
    """Another sharder than TorchRec's plain ones may offer no type but the one that it ran."""
    module, name = _key_of(table)
    own_batch = table.batch_size and round(table.batch_size)
    return TableSpec(
        name,
        table.rows,
        table.dim,
        pooling=(table.ids / (table.bags or 1),) * table.features,
        mode="sum" if table.is_pooled else "sequence",
        dtype=storage.dtype,
        optimizer=storage.optimizer,
        sharding_types=(table.sharding_type,) if _keeps_its_type(table) else (),
        kernels=(table.kernel,) if is_key_value(table.kernel) else (),
        place=f"table {table.full_name} of {path}",
        module=module,
        is_weighted=table.is_weighted,
        bags=table.bags / table.features,
        batch_size=int(own_batch) if own_batch and own_batch != log.batch_size else None,
        virtual=VirtualSpec(None, storage.l1_mib) if is_virtual(table.kernel) else None,
    )


def _keeps_its_type(table: LoggedTable) -> bool:
    """TorchRec offers `grid_shard` only to a table whose constraint names it."""
    return table.sharder not in _PLAIN_SHARDERS or table.sharding_type == "grid_shard"


def _logged_sharding(table: LoggedTable) -> TableSharding:
    """A log sorts the ranks, so which of a table's equal column shards is where is not known."""
    kind, ranks = table.sharding_type, table.ranks
    if kind == "data_parallel":
        return TableSharding(kind, table.kernel, ranks, (), ())
    if is_virtual(table.kernel):
        return in_buckets((table.rows, table.dim), table.rows, len(ranks), table.kernel)
    blocks = table.dim // table.width
    pieces = max(1, len(ranks) // blocks)
    if kind == "grid_shard":
        firsts = sorted(rank for rank in ranks if rank % pieces == 0)
        ranks = tuple(first + step for first in firsts for step in range(pieces))
    height = -(-table.rows // pieces)
    tops = [min(table.rows, number * height) for number in range(pieces)]
    lefts = [number * table.width for number in range(blocks)]
    widths = [table.width] * (blocks - 1) + [table.dim - lefts[-1]]
    sizes = tuple((min(height, table.rows - top), width) for width in widths for top in tops)
    offsets = tuple((top, left) for left in lefts for top in tops)
    return TableSharding(kind, table.kernel, ranks, sizes, offsets, table.cache_factor)


def _doubts_of_log(
    tables: Sequence[LoggedTable], storage: Sequence[Storage]
) -> Iterator[tuple[str, str]]:
    pairs = list(zip(tables, storage, strict=True))
    if unexplained := [table.full_name for table, found in pairs if not found.is_explained]:
        names = format_list(unexplained, 3)
        yield (
            "dtype",
            f"the commonest dtype and optimizer for {names}, whose storage fits none",
        )
    if not any(found.is_certain for found in storage):
        yield "dtype", f"--dtype {storage[0].dtype}, which the storage column leaves open"
    if any(found.optimizer == "adagrad" for found in storage):
        yield "optimizer", "--optimizer adagrad, for tables with one moment"
    if virtual := [table.full_name for table in tables if is_virtual(table.kernel)]:
        yield (
            "live_rows",
            f"no L2 cache, and no live rows, in {format_list(virtual, 3)} (--live-rows)",
        )
    if kept := dict.fromkeys(t.sharder for t in tables if t.sharder not in _PLAIN_SHARDERS):
        names = format_list(kept, 3)
        yield "constraints", f"only the logged sharding type under {names} (--no-keep-constraints)"


def _of_checkpoint(checkpoint: Checkpoint) -> RunningJob:
    if not (weights := checkpoint.weights()):
        raise InvalidInputError(
            f"The checkpoint in {checkpoint.path} has no table of a TorchRec collection, among "
            f"{format_list(checkpoint.tensors, 3) or 'no tensors'}."
        )
    check_size(len(weights), checkpoint.ranks)
    if ids := next((key for key in checkpoint.tensors if key.endswith(".weight_id")), None):
        raise InvalidInputError(
            f"In {checkpoint.path}, {ids.removesuffix('.weight_id')} is a virtual table, of which "
            "a checkpoint shows neither the id space nor the caches. Give the job's log."
        )
    states: dict[Key, dict[str, SavedTensor]] = defaultdict(dict)
    sequences = set()
    for name, tensor in checkpoint.tensors.items():
        if (found := table_in(name)) and found[1]:
            states[found[0]][found[1]] = tensor
        elif found and name.endswith(f"embeddings.{found[0][1]}.weight"):
            sequences.add(found[0])
    keys = match_tables(dict.fromkeys(states), {key: one.shape[1] for key, one in weights.items()})
    own = {new: states[old] for old, new in keys.items()}
    optimizers = {key: _optimizer_of(key[1], own.get(key, {})) for key in weights}
    tables, shardings = [], {}
    for key, weight in weights.items():
        if weight.dtype not in DTYPES:
            raise InvalidInputError(
                f"In {checkpoint.path}, table {full_name(key)} is of {weight.dtype}, and only "
                "fp32, fp16 and bf16 tables can be planned from a checkpoint."
            )
        rows, dim = weight.shape
        mode = "sequence" if key in sequences else "sum"
        module = key[0] or ("ec" if key in sequences else "ebc")
        place = f"table {full_name(key)} of {checkpoint.path}"
        fields: dict[str, Any] = {"dtype": DTYPES[weight.dtype], "optimizer": optimizers[key]}
        tables.append(TableSpec(key[1], rows, dim, mode=mode, place=place, module=module, **fields))
        lacks_kernel_state = not optimizers[key] and (key in own or any(optimizers.values()))
        shardings[module, key[1]] = weight.sharding(checkpoint.ranks, lacks_kernel_state)
    spanning = (
        one for one in shardings.values() if LAYOUT_OF_TYPE[one.sharding_type] == "whole_hosts"
    )
    host = next((len({top for top, _ in one.offsets}) for one in spanning), None)
    doubts = [
        ("pooling", "--pooling 1"),
        ("kernel", "--runs-as fused"),
        ("sharding_type", "table_wise for a whole table whose state shows no replica (--runs-as)"),
        ("rank_reserves", "no memory for the dense model (--reserve-rank)"),
    ]
    return RunningJob(
        str(checkpoint.path), tuple(tables), shardings, checkpoint.ranks, host, tuple(doubts)
    )


def _optimizer_of(name: str, states: dict[str, SavedTensor]) -> str | None:
    """A fused kernel names its states after the table, and the dense optimizer does not."""
    by_row = [
        len(one.shape) == 1
        for state, one in states.items()
        if state.startswith(f"{name}.") and one.shape[:1] > (1,)
    ]
    if len(by_row) > 1 and not by_row[0]:
        return "partial_rowwise_adam" if by_row[1] else "adam"
    return ("rowwise_adagrad" if by_row[0] else "adagrad") if by_row else None
