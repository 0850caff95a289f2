"""Works out the plan under which a checkpoint was saved.

Its chunks are the shards, and their files name the ranks. But a table in one chunk may have been
`table_wise`, `column_wise` in one shard, or replicated, and each gives another order of outputs.
The optimizer's state often tells which. So do the old job's constraints, and a plan of stock's that
has just these shards.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from itertools import product
from math import prod

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.price.variants import split_by_torchrec
from ilp_planner.adapter.read.kernels import cache_settings
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.output_order import output_order, output_positions
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.files.checkpoints import Checkpoint, SavedTensor, table_in
from ilp_planner.problem.diff import Shardings, TableSharding, in_buckets, shardings_of
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import full_name, match_tables
from ilp_planner.sharding.joining import Tables
from ilp_planner.sharding.marks import is_marked
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.wording import format_list

StockPlans = Callable[[int], list[ShardingPlan]]
"""Returns what the stock planner would plan for so many ranks, or nothing if that takes long."""
_REPLICATED, _COLUMNS = "data_parallel", "column_wise"
_DENSE_STATES = {"sum", "exp_avg", "momentum_buffer", "square_avg", "step"}


def saved_weights(checkpoint: Checkpoint, tables: Tables) -> dict[TableKey, SavedTensor]:
    """Returns the checkpoint's tables that the model has, under the model's keys."""
    weights, virtual = checkpoint.weights(), {t.name for t in tables.values() if t.is_virtual}
    dims = {key: None if key[1] in virtual else one.shape[1] for key, one in weights.items()}
    keys = match_tables(dims, _dims(tables))
    if not keys:
        found = format_list(map(full_name, weights)) or "no table"
        raise InvalidInputError(
            f"The checkpoint in {checkpoint.path} has {found}, and none of those is clearly one of "
            f"this model's: {format_list(map(full_name, tables))}."
        )
    return {new: weights[old] for old, new in keys.items()}


def _dims(tables: Tables) -> dict[TableKey, int]:
    return {key: table.weight.shape[1] for key, table in tables.items()}


def ran_shard_model(checkpoint: Checkpoint) -> bool:
    """A model of replicas alone has no mark, but may have state that no kernel would save so."""
    weights, ranks = checkpoint.weights(), {}
    for name, tensor in checkpoint.tensors.items():
        if (at := table_in(name)) and at[1].startswith(f"{at[0][1]}."):
            ranks[at[0][1], at[1].partition(".")[2]] = {chunk.rank for chunk in tensor.chunks}
    return any(
        is_marked(one)
        or (name, "step") in ranks
        or ranks.get((name, "momentum1"), set()) - {chunk.rank for chunk in one.chunks}
        for (_, name), one in weights.items()
    )


def shardings_in(
    checkpoint: Checkpoint, tables: Tables, stock_plans: StockPlans, has_constraints: bool
) -> Shardings:
    """Raises if the metadata leaves the order of the outputs open.

    With `has_constraints`, the tables' constraints are those of the job that saved it.
    """
    weights = saved_weights(checkpoint, tables)
    found = {key: _as_sharded(tables[key], one, checkpoint) for key, one in weights.items()}
    for key, table in tables.items():  # A virtual table's chunks are only its live rows.
        if table.is_virtual and key in weights:
            (rows, dim), _ = table.weight.shape, weights.pop(key)
            kernel = (table.constraint.compute_kernels or ["dram_virtual_table"])[0]
            found[key] = in_buckets((rows, dim), table.buckets, checkpoint.ranks, kernel)
    whole = [key for key, one in weights.items() if len(one.chunks) == 1]
    if ran_shard_model(checkpoint):
        return _with_replicas(found, [key for key in whole if not is_marked(weights[key])])
    if all(tables[key].constraint.sharding_types == [_REPLICATED] for key in found):
        raise _not_shown(checkpoint, "whether shard_model sharded a model of replicas alone")
    states = _optimizer_states(checkpoint, tables)
    was_replica = {key: _was_replica(tables[key], states, checkpoint) for key in whole}
    found = _with_replicas(found, [key for key in whole if was_replica[key]])
    unknown = [key for key in whole if was_replica[key] is None]
    listed = [key for key in states if key in found and _is_fused(key, states)]

    def lists_so(reading: Shardings) -> bool:
        """Each rank listed its optimizer's state in the order of its outputs."""
        at = output_positions(tables, reading, {})
        return listed == sorted(listed, key=lambda key: (at[key].rank, at[key]))

    plans = [shardings_of(plan) for plan in stock_plans(checkpoint.ranks)] if whole else []
    for plan in plans:
        if _explains(plan, found, unknown) and lists_so(plan):
            return {key: plan[key] for key in found}
    if replicas := [key for key in unknown if not plans or any(_is_replica(p[key]) for p in plans)]:
        raise _not_shown(checkpoint, f"whether {_names(replicas)} was replicated")
    if cached := [key for key in found if _may_be_prefetched(tables[key])]:
        raise _not_shown(checkpoint, f"whether {_names(cached)} had a prefetched cache")
    kinds = {
        key: one.sharding_types(checkpoint.ranks)
        for key, one in weights.items()
        if not _is_replica(found[key])
    }
    in_doubt = _types_in_doubt(tables, kinds, has_constraints)
    if prod(map(len, in_doubt.values())) <= TUNING.most_readings_of_a_checkpoint:
        readings = list(filter(lists_so, _readings(found, tables, in_doubt)))
        if len({output_order(tables, one, {}) for one in readings}) == 1:
            return readings[0]
    raise _not_shown(checkpoint, f"which sharding type {_names(list(in_doubt or found))} had")


def _types_in_doubt(
    tables: Tables, kinds: Mapping[TableKey, list[str]], has_constraints: bool
) -> dict[TableKey, list[str]]:
    """Returns those of the `kinds` that cut a pooled table so, where it may have had several.

    Constraints that the chunks contradict are not the old job's. Under the old job's, a table
    that names no type had the one that stock prefers.
    """
    allowed = {key: [one for one in kinds[key] if _allows(tables[key], one)] for key in kinds}
    if has_constraints and all(allowed.values()):
        kinds = {key: allowed[key] for key in kinds if tables[key].constraint.sharding_types}
    return {key: some for key, some in kinds.items() if tables[key].pooled and len(some) > 1}


def _names(keys: list[TableKey]) -> str:
    return "each of " * (len(keys) > 1) + format_list(map(full_name, keys))


def _not_shown(checkpoint: Checkpoint, question: str) -> InvalidInputError:
    return InvalidInputError(
        f"The checkpoint in {checkpoint.path} does not show {question}, and the order of the "
        "outputs that it was trained on depends on that. Pass the old job's constraints, or "
        "constraints={} if it had none. Or give its log or its ShardingPlan as previous: its "
        "model's `plan`, or what its planner returns for the same inputs. If it ran shard_model, "
        "its folder will do."
    )


def _is_replica(sharding: TableSharding) -> bool:
    return sharding.sharding_type == _REPLICATED


def _with_replicas(found: Shardings, keys: list[TableKey]) -> dict[TableKey, TableSharding]:
    return {
        **found,
        **{k: replace(found[k], sharding_type=_REPLICATED, kernel="dense") for k in keys},
    }


def _as_sharded(table: TableFacts, weight: SavedTensor, checkpoint: Checkpoint) -> TableSharding:
    """Of the types that cut a table so, it takes the one that the stock planner prefers."""
    if any(chunk.rank is None for chunk in weight.chunks):
        raise _not_shown(checkpoint, f"which ranks held {table.full_name}")
    kinds = weight.sharding_types(checkpoint.ranks)
    kind = next((one for one in kinds if _allows(table, one)), kinds[0])
    return replace(weight.sharding(checkpoint.ranks), sharding_type=kind)


def _allows(table: TableFacts, kind: str) -> bool:
    offered = table.sharder.sharding_types("cuda")
    return kind in offered and kind in (table.constraint.sharding_types or [kind])


def _may_be_prefetched(table: TableFacts) -> bool:
    """Such a table has a kernel apart from the others, if it is cached."""
    kernels = table.constraint.compute_kernels or ["fused_uvm_caching"]
    is_prefetched = cache_settings(table, table.constraint.cache_params).is_prefetched
    return is_prefetched and "fused_uvm_caching" in kernels


def _optimizer_states(checkpoint: Checkpoint, tables: Tables) -> dict[TableKey, list[str]]:
    """Returns the names of each table's states. The tables are in the checkpoint's order."""
    states = defaultdict(list)
    for key, state in filter(None, map(table_in, checkpoint.tensors)):
        if state:
            states[key].append(state)
    keys = match_tables(dict.fromkeys(states), _dims(tables))
    return {keys[key]: names for key, names in states.items() if key in keys}


def _is_fused(key: TableKey, states: Mapping[TableKey, list[str]]) -> bool:
    return f"{key[1]}.momentum1" in states.get(key, ())


def _was_replica(
    table: TableFacts, states: Mapping[TableKey, list[str]], checkpoint: Checkpoint
) -> bool | None:
    """A sharded table has its kernel's state, and a replica has the dense optimizer's."""
    optimizer = optimizer_state(table)
    if table.key in states:
        return not _is_fused(table.key, states)
    has_state = optimizer.bytes_per_element or optimizer.bytes_per_row
    if has_state and any(_is_fused(key, states) for key in states):
        return True
    if table.constraint.sharding_types == [_REPLICATED] or not _allows(table, _REPLICATED):
        return _allows(table, _REPLICATED)
    others = (key.rpartition(".")[2] for key in checkpoint.tensors if not table_in(key))
    return None if _DENSE_STATES.isdisjoint(others) else False


def _readings(
    found: Shardings, tables: Tables, in_doubt: Mapping[TableKey, list[str]]
) -> Iterator[Shardings]:
    """Yields each plan that has these shards. Stock also tries one type for all the tables."""
    choices = [dict(zip(in_doubt, some, strict=True)) for some in product(*in_doubt.values())]
    if all(_is_cut_as_columns(tables[key], one) for key, one in found.items()):
        choices.append(dict.fromkeys(found, _COLUMNS))
    for choice in choices:
        yield {
            key: replace(one, sharding_type=choice.get(key, one.sharding_type))
            for key, one in found.items()
        }


def _is_cut_as_columns(table: TableFacts, sharding: TableSharding) -> bool:
    if _is_replica(sharding) or not _allows(table, _COLUMNS) or not sharding.shape:
        return False
    split = split_by_torchrec(sharding.shape, (1, 1), _COLUMNS, table.constraint.min_partition)
    return split[0][1:] == sharding.sizes[0]


def _explains(plan: Shardings, found: Shardings, unknown: list[TableKey]) -> bool:
    """Whether the plan has just these shards. One that only replicates would match any ranks."""

    def is_same(key: TableKey) -> bool:
        planned, saved = plan[key], found[key]
        if _is_replica(planned) or _is_replica(saved):
            return _is_replica(planned) and (_is_replica(saved) or key in unknown)
        return (planned.ranks, planned.sizes[0][1]) == (saved.ranks, saved.sizes[0][1])

    return all(map(is_same, found)) and not all(_is_replica(plan[key]) for key in found)
