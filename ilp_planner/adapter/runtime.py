"""What TorchRec's runtime needs of a plan, beyond what its enumerator checks.

The enumerator offers options that compute wrong numbers, or fail when the model is sharded. A
function in `REFUSALS` names the options that are wrong by themselves. One in `TIES` marks what an
option asks of the other tables. docs/reference/runtime-rules.md lists them by number.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from torch import nn
from torchrec.distributed.fused_params import (
    FUSED_PARAM_QUANT_STATE_DICT_SPLIT_SCALE_BIAS as SPLIT_SCALE_BIAS,
)
from torchrec.distributed.types import CommOp
from torchrec.modules.embedding_configs import data_type_to_sparse_type
from torchrec.modules.fused_embedding_modules import FusedEmbeddingBagCollection

from ilp_planner.adapter import compat
from ilp_planner.adapter.read import ascend
from ilp_planner.adapter.read.exchange import codecs_of
from ilp_planner.adapter.read.kernels import kernel_group
from ilp_planner.adapter.read.model import ModelTable
from ilp_planner.adapter.read.tables import TableFacts
from ilp_planner.problem.data import Option, is_key_value, is_virtual
from ilp_planner.problem.layouts import rows_in_buckets

ROW_TYPES = ("row_wise", "table_row_wise")
COLUMN_TYPES = ("column_wise", "table_column_wise", "grid_shard")
_MOST_SERVED_ROW_BYTES = 4096
"""CUDA's kernels for inference take no longer row, with its scale and its padding."""
_MOST_LFU_ROWS = (2**24 - 2) * 32
"""FBGEMM allows so many sets, of 32 rows each."""


def is_fused(kernel: str) -> bool:
    return kernel != "dense" and not kernel.startswith("quant")


def has_uneven_rows(
    table: ModelTable, sharding_type: str, kernel: str, split: Sequence[Sequence[int]]
) -> bool:
    """Whether a training option's rows are not in blocks of ceil(rows / shards), or in buckets.

    `split` has the number of shards in each run, and the rows of each.
    """
    if sharding_type not in ROW_TYPES or kernel.startswith("quant"):
        return False
    if buckets := table.facts.buckets:
        expected = rows_in_buckets(table.facts.weight.shape[0], buckets, table.ranks)
        given, whole = (
            [run[1] for run in runs for _ in range(run[0])] for runs in (split, expected)
        )
        return given != whole
    total, first = sum(count * rows for count, rows, *_ in split), 0
    block = -(-total // sum(count for count, *_ in split))
    for count, rows, *_ in split:
        if any(rows != max(0, min(block, total - i * block)) for i in (first, first + count - 1)):
            return True
        first += count
    return False


def is_placeholder(table: ModelTable, split: Sequence[Sequence[int]]) -> bool:
    """Whether the shards are too small to hold the table, so that they only stand for it.

    NVIDIA's DynamicEmb offers shards of 1 x 1, and then stores the table in its own way.
    """
    return (
        sum(count * rows * columns for count, rows, columns in split) < table.facts.weight.numel()
    )


def fails_in_sync(table: TableFacts) -> bool:
    remapper = compat.collision_modules(table.module).get(table.name)
    return remapper is not None and not compat.is_synchronised(remapper)


def split_in(option: Option) -> list[tuple[int, int, int]]:
    return [(run.count, run.rows, run.columns) for run in option.runs]


def _uneven_rows(table: ModelTable, option: Option, device: str) -> str | None:  # R3
    if has_uneven_rows(table, option.sharding_type, option.kernel, split_in(option)):
        if buckets := table.facts.buckets:
            return f"its shards are not the ranks' shares of its {buckets:,} total_num_buckets"
        return "its rows are split unevenly, and training buckets ids evenly"
    return None


def _odd_width(table: ModelTable, option: Option, device: str) -> str | None:  # R6
    if is_fused(option.kernel) and any(run.columns % 4 for run in option.runs):
        dim = table.facts.weight.shape[1]
        advice = f"pad its dim from {dim} to {dim + -dim % 4}" if dim % 4 else "use such a width"
        return f"fused kernels need a width that is a multiple of 4: {advice}"
    return None


def _too_wide(table: ModelTable, option: Option, device: str) -> str | None:  # R12
    most, width = compat.most_cuda_columns(), option.runs[0].columns
    is_packed = table.facts.is_quantized and table.facts.data_type.startswith("INT")
    if is_packed:
        most = int((_MOST_SERVED_ROW_BYTES - 16) / table.demand.element_bytes)
    if device == "cuda" and width > most and (is_packed or not table.facts.is_quantized):
        return (
            f"CUDA kernels take shards of at most {most:,} columns, not {width:,}: allow "
            f"column_wise, with a min_partition of at most {most:,} that divides the dim"
        )
    return None


def _missing_optimizer(table: ModelTable, option: Option, device: str) -> str | None:
    if is_fused(option.kernel) and not table.optimizer.runs_on(device):
        name = table.optimizer.name
        if table.optimizer.supported:
            return f"fused kernels do not have the optimizer {name} on {device}: use SGD or Adagrad"
        return f"fused kernels do not have the optimizer {name}: choose one that fbgemm has"
    return None


def _virtual_table(table: ModelTable, option: Option, device: str) -> str | None:  # R26
    facts, kernel = table.facts, option.kernel
    if is_virtual(kernel) and not facts.is_virtual:
        return f"the {kernel} kernel needs use_virtual_table=True in the table's config"
    if facts.is_virtual and not (is_virtual(kernel) and option.sharding_type == "row_wise"):
        return "a virtual table is row_wise, with dram_virtual_table or ssd_virtual_table"
    is_cache = not facts.pooled and getattr(facts.config, "enable_embedding_update", False)
    if kernel == "dram_ssd_virtual_table" and not is_cache:
        return f"the {kernel} kernel takes only a sequence table with enable_embedding_update"
    return None


def _impossible_cache(table: ModelTable, option: Option, device: str) -> str | None:
    if option.cache_factor is not None and not 0 < option.cache_factor < 1:
        return f"a cache load factor must lie between 0 and 1, and is {option.cache_factor}"
    return None


def _lfu_cache_too_large(table: ModelTable, option: Option, device: str) -> str | None:  # R22
    rows = option.runs[0].rows * (option.cache_factor or 0)
    if table.cache.is_lfu and not table.cache.sets and rows > _MOST_LFU_ROWS:
        return f"an LFU cache holds at most {_MOST_LFU_ROWS:,} rows: use LRU, or a smaller factor"
    return None


def _mean_in_grid(table: ModelTable, option: Option, device: str) -> str | None:  # R2
    if option.sharding_type == "grid_shard" and table.facts.is_mean:
        return "grid_shard computes wrong means: pool with SUM, or allow another sharding type"
    return None


def _mean_of_summed_feature(table: ModelTable, option: Option, device: str) -> str | None:  # R9
    facts = table.facts
    if option.sharding_type in ROW_TYPES and facts.has_unclear_feature and facts.is_mean:
        return (
            "with a MEAN table split by rows, TorchRec divides by the wrong lengths if a SUM table "
            "and another read the same feature, or a feature has @ in its name: rename the features"
        )
    return None


def _variable_batches_in_grid(table: ModelTable, option: Option, device: str) -> str | None:  # R8
    is_such = option.sharding_type == "grid_shard" and table.facts.variable_batches
    if is_such and compat.grid_fails_with_variable_batches():
        return "TorchRec 1.8 fails on grid_shard with variable batch sizes: use 1.9"
    return None


def _variable_batches_of_means(table: ModelTable, option: Option, device: str) -> str | None:  # R13
    facts = table.facts
    if option.sharding_type in ROW_TYPES and facts.variable_batches and facts.is_mean:
        return (
            "with variable batch sizes, a MEAN table is divided by the wrong lengths if it is "
            "split by rows: pool with SUM, or allow another sharding type"
        )
    return None


def _variable_batches_replicated(
    table: ModelTable, option: Option, device: str
) -> str | None:  # R14
    if option.sharding_type == "data_parallel" and table.facts.variable_batches and device == "cpu":
        return "on a cpu topology, a module with variable batch sizes has no data_parallel table"
    return None


def _replicated_hash_table(table: ModelTable, option: Option, device: str) -> str | None:
    is_replicated = option.sharding_type == "data_parallel"
    if device == "npu" and is_replicated and not ascend.asks_for_replicas(table.facts):
        return "a replicated hash table loses its map: name data_parallel to allow that"
    return None


def _scales_in_columns(table: ModelTable, option: Option, device: str) -> str | None:  # R10
    facts = table.facts
    if not facts.is_quantized or option.sharding_type == "table_wise":
        return None
    if not facts.data_type.startswith("INT"):
        return f"TorchRec serves an {facts.data_type} table only whole: quantize it to int8 or int4"
    if facts.has_inline_scales or not facts.fused_params.get(SPLIT_SCALE_BIAS, True):
        return (
            "a table is split only if each row's scale and bias are apart from its weights: "
            "quantize with quant_state_dict_split_scale_bias"
        )
    block = data_type_to_sparse_type(facts.config.data_type).align_size()
    if option.runs[0].columns < facts.weight.shape[1] and option.runs[0].columns % block:
        return f"an {facts.data_type} shard has a multiple of {block} columns: use such a width"
    return None


def _quantized_mean_by_rows(table: ModelTable, option: Option, device: str) -> str | None:  # R11
    is_quantized = option.kernel.startswith("quant")
    if is_quantized and option.sharding_type == "row_wise" and table.facts.is_mean:
        return "quantized inference computes wrong means by rows: allow another sharding type"
    return None


def _replicated_sequence(table: ModelTable, option: Option, device: str) -> str | None:  # R7
    if option.sharding_type == "data_parallel" and not table.facts.pooled and device == "cpu":
        return "an EmbeddingCollection cannot be data_parallel on a cpu topology"
    return None


def _sequence_by_hosts(table: ModelTable, option: Option, device: str) -> str | None:  # R15
    if not table.facts.pooled and "host" in option.layout:
        return f"an EmbeddingCollection cannot be {option.sharding_type}"
    return None


def _plain_bag(table: ModelTable, option: Option, device: str) -> str | None:  # R16
    is_bag, kind = isinstance(table.facts.module, nn.EmbeddingBag), option.sharding_type
    if is_bag and (kind == "table_wise" or option.runs[0].columns < table.facts.weight.shape[1]):
        return "an nn.EmbeddingBag cannot be table_wise or split by columns: allow row_wise"
    return None


def _replicated_fused_module(table: ModelTable, option: Option, device: str) -> str | None:  # R17
    is_fused_module = isinstance(table.facts.module, FusedEmbeddingBagCollection)
    if not is_fused_module or option.sharding_type != "data_parallel":
        return None
    if device == "cpu":
        return "a FusedEmbeddingBagCollection cannot be data_parallel on a cpu topology"
    if "ADAGRAD" in table.optimizer.name:
        return "a FusedEmbeddingBagCollection can be data_parallel only with SGD or Adam"
    return None


def _quantized_sequence_by_columns(
    table: ModelTable, option: Option, device: str
) -> str | None:  # R18
    is_such = option.kernel.startswith("quant") and not table.facts.pooled
    if is_such and option.sharding_type == "column_wise" and device == "cpu":
        return "a quantized EmbeddingCollection cannot be column_wise on a cpu topology"
    return None


def _empty_beside_other_dims(table: ModelTable, option: Option, device: str) -> str | None:  # R19
    is_empty = is_fused(option.kernel) and not all(run.rows for run in option.runs)
    if is_empty and table.facts.collection_has_several_dims and device == "cpu":
        return (
            "on a cpu topology, an empty shard spoils the updates of a table with another dim: "
            "do not split so few rows"
        )
    return None


def _row_state_in_pod_grid(table: ModelTable, option: Option, device: str) -> str | None:  # R21
    if option.sharding_type == "grid_shard" and table.in_pods and table.optimizer.bytes_per_row:
        return (
            f"with pods, grid_shard fails to lay out the row-wise state of {table.optimizer.name}: "
            "allow another sharding type"
        )
    return None


def _unquantizable_message(table: ModelTable, option: Option, device: str) -> str | None:  # R23
    """A message holds the shards of a rank, so it is whole blocks if each shard's part is."""
    facts, kind = table.facts, option.sharding_type
    if table.ranks == 1 or kind == "data_parallel" or (facts.pooled and kind == "row_wise"):
        return None
    operation = CommOp.SEQUENCE_EMBEDDINGS_ALL_TO_ALL
    if facts.pooled:
        operation = CommOp.POOLED_EMBEDDINGS_ALL_TO_ALL
    is_fixed = facts.pooled and not facts.variable_batches
    vectors, columns = table.demand.batch_size if is_fixed else 1, option.runs[0].columns
    for number, codec in enumerate(codecs_of(facts, operation)):
        block = compat.codec_block(codec, is_padded=is_fixed and number == 0)
        if vectors * columns % block:
            size = f"{vectors:,} samples x " * is_fixed + f"{columns} columns"
            return (
                f"a quantized all-to-all sends whole blocks of {block} elements, which {size} are "
                "not: change fp8_quantize_dim (or mx4_quantize_dim, or the precision)"
            ) + ", or the batch size, or allow row_wise" * is_fixed
    return None


def _unsynchronised_copy(table: ModelTable, option: Option, device: str) -> str | None:  # R24
    if not table.is_copied:
        return None
    module, way_out = table.facts.module, "make one group of all ranks"
    if fails_in_sync(table.facts):
        return f"DMPCollection.sync() raises on its managed collision module: {way_out}"
    if table.facts.name in compat.unpruned_rows(module):
        return f"each sharding group would prune other rows, and sync() mixes those: {way_out}"
    if option.cache_factor is not None or is_key_value(option.kernel):
        return (
            f"DMPCollection.sync() does not average the rows that {option.kernel} caches, so the "
            f"groups' copies drift apart: allow another kernel, or {way_out}"
        )
    return None


def _all_or_none_by_rows(table: ModelTable, option: Option, device: str) -> Option:  # R1
    facts, by_rows = table.facts, option.sharding_type in ROW_TYPES
    if facts.collection_has_mean and (facts.is_mean or not by_rows):
        topic = f"splitting {facts.collection} by rows (if a MEAN table is, all must be)"
        value = "rows split" if by_rows else "rows whole"
        return replace(option, agrees=(*option.agrees, (topic, value)))
    return option


def _one_column_width(table: ModelTable, option: Option, device: str) -> Option:  # R4
    if not table.facts.pooled and option.sharding_type == "column_wise":
        tie = f"the column width in {table.facts.collection}", f"width {option.runs[0].columns}"
        return replace(option, agrees=(*option.agrees, tie))
    return option


def _no_empty_kernel(table: ModelTable, option: Option, device: str) -> Option:  # R7
    if device == "cpu" and option.sharding_type in ROW_TYPES and is_fused(option.kernel):
        where = f"{table.facts.collection} ({kernel_group(table.facts)})"
        need = f"a {option.sharding_type} table with rows on every rank, in {where}"
        is_full = all(run.rows for run in option.runs)
        return replace(option, provides=need) if is_full else replace(option, needs=need)
    return option


def _one_kernel_a_type(table: ModelTable, option: Option, device: str) -> Option:  # R20
    facts = table.facts
    is_such = (
        device == "cpu" and facts.variable_batches and facts.pooled and is_fused(option.kernel)
    )
    if is_such and compat.merges_variable_batches_on_gpus_only():
        topic = (
            f"the kernel's settings for {option.sharding_type} tables in {facts.collection} (on "
            "cpu, variable batch sizes allow only one)"
        )
        return replace(option, agrees=(*option.agrees, (topic, kernel_group(facts))))
    return option


REFUSALS = (
    _uneven_rows,
    _odd_width,
    _too_wide,
    _missing_optimizer,
    _virtual_table,
    _impossible_cache,
    _lfu_cache_too_large,
    _mean_in_grid,
    _mean_of_summed_feature,
    _variable_batches_in_grid,
    _variable_batches_of_means,
    _variable_batches_replicated,
    _replicated_hash_table,
    _scales_in_columns,
    _quantized_mean_by_rows,
    _replicated_sequence,
    _sequence_by_hosts,
    _plain_bag,
    _replicated_fused_module,
    _quantized_sequence_by_columns,
    _empty_beside_other_dims,
    _row_state_in_pod_grid,
    _unquantizable_message,
    _unsynchronised_copy,
)
TIES = (_all_or_none_by_rows, _one_column_width, _no_empty_kernel, _one_kernel_a_type)


def refusals(table: ModelTable, option: Option, device: str) -> Iterator[str]:
    """Yields each reason why the runtime cannot take the option, with the way out."""
    if is_placeholder(table, split_in(option)):  # It is not TorchRec's runtime that holds it.
        return iter(())
    return filter(None, (refuse(table, option, device) for refuse in REFUSALS))


def with_ties(table: ModelTable, option: Option, device: str) -> Option:
    for tie in TIES:
        option = tie(table, option, device)
    return option


def tower_rules(tables: Iterable[ModelTable]) -> tuple[list[list[str]], list[tuple[str, ...]]]:
    """Returns each tower's tables, which share a host, and R5: the towers' order over the hosts."""
    groups: dict[str, list[str]] = defaultdict(list)
    towers: dict[str, dict[int, str]] = defaultdict(dict)
    for table in tables:
        if dependency := table.offers and table.offers[0].dependency:
            groups[dependency].append(table.facts.full_name)
            prefix, found, index = dependency.rpartition(".tower_")
            if found and prefix == table.facts.path and index.isdigit():
                towers[prefix].setdefault(int(index), table.facts.full_name)
    orders = [tuple(name for _, name in sorted(chain.items())) for chain in towers.values()]
    return list(groups.values()), orders


def towers_to_keep_apart(
    tables: Iterable[ModelTable], orders: Iterable[Sequence[str]], hosts: int
) -> list[tuple[str, ...]]:
    """Returns R25: for each feature that several towers read, those towers in their order.

    Where the hosts are too few for that, no plan runs, and a warning says so.
    """
    facts = {table.facts.full_name: table for table in tables}
    features: dict[str, set[str]] = defaultdict(set)
    for table in facts.values():
        tower = table.offers and table.offers[0].dependency
        if tower and table.facts.pooled and compat.refuses_repeated_keys():
            features[tower] |= set(table.facts.config.feature_names)
    chains = []
    for order in orders:
        readers: dict[str, list[str]] = defaultdict(list)
        needed, on_host = 1, set[str]()
        for name in order:
            own = features[facts[name].offers[0].dependency]
            needed, on_host = (needed + 1, own) if own & on_host else (needed, own | on_host)
            for feature in sorted(own):
                readers[feature].append(name)
        if needed <= hosts:
            chains += [tuple(names) for names in readers.values() if len(names) > 1]
    return list(dict.fromkeys(chains))
