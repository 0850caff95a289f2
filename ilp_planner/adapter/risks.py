"""Warns of what a valid plan cannot mend: tables that will not run, or not train, as they are."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from torch import nn
from torchrec.modules.embedding_tower import EmbeddingTower, EmbeddingTowerCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingCollection
from torchrec.modules.itep_embedding_modules import (
    ITEPEmbeddingBagCollection,
    ITEPEmbeddingCollection,
)
from torchrec.modules.mc_embedding_modules import BaseManagedCollisionEmbeddingCollection
from torchrec.quant.embedding_modules import MODULE_ATTR_QUANT_STATE_DICT_SPLIT_SCALE_BIAS as SPLIT

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.read.kernels import kernel_arguments
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.adapter.read.optimizers import needs_fp32_weights
from ilp_planner.adapter.read.tables import TableKey
from ilp_planner.adapter.read.virtual import missing_settings
from ilp_planner.adapter.training import change_of_training
from ilp_planner.problem.data import Option, Problem, is_key_value
from ilp_planner.problem.priced_for import declares_sgd
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.shard_ids import ids_by_rank, peak_ratio
from ilp_planner.wording import format_list

_TOWERS = (EmbeddingTower, EmbeddingTowerCollection)
_CUDA_MODULES = (*_TOWERS, ITEPEmbeddingBagCollection, ITEPEmbeddingCollection)
_KEY_VALUE = ("EXACT_ROWWISE_ADAGRAD", "PARTIAL_ROWWISE_ADAM", "ADAM")
_CLASH = (
    "TorchRec refuses the batch if towers read a feature twice on one host, so this plan cannot "
    "run as it is. Give each table features of its own"
)
_OVERFLOW = (
    "a rank sends 2^31 or more elements in one sequence all-to-all, and TorchRec counts those in "
    "the type of the batch's lengths. Give lengths and offsets as int64, since int32 overflows"
)


def _untrainable_weights(table: ModelTable, option: Option, device: str) -> str | None:
    kind = table.facts.data_type
    is_trained = kind in ("FP32", "FP16") or (kind == "NFP8" and device != "cpu")
    if not is_trained and not option.kernel.startswith("quant"):
        return (
            f"FBGEMM's training kernels for {device} have no {kind} weights, so this plan cannot "
            "run as it is. Store the weights in FP16 or FP32"
        )
    return None


def _impossible_settings(table: ModelTable, option: Option, device: str) -> str | None:
    if not runtime.is_fused(option.kernel):
        return None
    cache, given = table.cache, kernel_arguments(table.facts)
    output = getattr(
        table.facts.constraint.output_dtype or given.get("output_dtype"), "name", "FP32"
    )
    if cache.is_lfu and cache.is_prefetched:
        reason, remedy = "the prefetch pipeline has no LFU cache", "Use LRU"
    elif option.cache_factor and cache.precision not in (None, "FP32", "FP16", "NFP8"):
        reason, remedy = f"FBGEMM has no {cache.precision} cache", "Cache in FP16 or FP32"
    elif device == "cpu" and output != "FP32":
        reason, remedy = f"CPU kernels have no {output} output", "Leave output_dtype out"
    else:
        return None
    return f"{reason}, so this plan cannot run as it is. {remedy}"


def _unhashable_argument(table: ModelTable, option: Option, device: str) -> str | None:
    given = {} if option.kernel.startswith("quant") else kernel_arguments(table.facts)
    if names := [name for name, value in given.items() if not isinstance(value, Hashable)]:
        return (
            f"TorchRec cannot hash the kernel argument {names[0]}, so this plan cannot run as it "
            "is. Give a hashable one"
        )
    return None


def _unshardable_module(table: ModelTable, option: Option, device: str) -> str | None:
    module = table.facts.module
    if device == "cpu" and isinstance(module, _CUDA_MODULES):
        reason = f"TorchRec shards an {type(module).__name__} only on a GPU"
    elif isinstance(module, FusedEmbeddingCollection) and compat.fused_sequences_fail():
        reason = "this TorchRec fails to shard a FusedEmbeddingCollection"
    elif isinstance(module, nn.EmbeddingBag) and module.mode != "sum":
        reason = "TorchRec shards an nn.EmbeddingBag only with mode='sum'"
    else:
        return None
    return f"{reason}, so this plan cannot run as it is. A plain collection can be sharded"


def _unsupported_collisions(table: ModelTable, option: Option, device: str) -> str | None:
    facts = table.facts
    if not isinstance(facts.module, BaseManagedCollisionEmbeddingCollection):
        return None
    if facts.variable_batches and (not facts.pooled or compat.returns_remapped_ids(facts.module)):
        return (
            "managed collision takes variable batch sizes only with pooling and without "
            "return_remapped_features, so this plan cannot run as it is. Use fixed batch sizes"
        )
    if device == "cpu" and table.optimizer.name == "EXACT_ROWWISE_ADAGRAD":
        return (
            "only a GPU resets row-wise Adagrad's state when managed collision evicts an id, so "
            "this plan cannot run for long. Choose another optimizer"
        )
    return None


def _dedup_on_cpu(table: ModelTable, option: Option, device: str) -> str | None:
    if device == "cpu" and table.demand.index_dedup:
        return "use_index_dedup has no CPU kernel, so this plan cannot run as it is. Turn it off"
    return None


def _variable_batches(table: ModelTable, option: Option, device: str) -> str | None:
    facts = table.facts
    if not facts.variable_batches or not runtime.is_fused(option.kernel):
        return None
    if isinstance(facts.module, _TOWERS):
        reason = "a sharded tower fails"
    elif facts.pooled and not table.optimizer.takes_variable_batches:
        reason = f"the fused optimizer {table.optimizer.name} fails, unlike SGD or row-wise Adagrad"
    elif not facts.pooled and device == "cpu":
        reason = "an EmbeddingCollection gets wrong gradients on cpu"
    else:
        return None
    return (
        f"with variable batch sizes {reason}, so this plan cannot run on such batches. Use fixed "
        "ones, and leave batch_sizes out of the constraints"
    )


def _key_value_optimizer(table: ModelTable, option: Option, device: str) -> str | None:
    optimizer = table.optimizer
    if is_key_value(option.kernel) and optimizer.is_named and optimizer.name not in _KEY_VALUE:
        return (
            f"key-value kernels do not have the optimizer {optimizer.name}, so this plan cannot "
            "run as it is. Use row-wise Adagrad, Adam or partial row-wise Adam"
        )
    return None


def _incomplete_virtual_table(table: ModelTable, option: Option, device: str) -> str | None:
    if table.store and (missing := missing_settings(table.facts, table.offers[0].key_value_params)):
        return f"this plan cannot run until the virtual table is given {format_list(missing)}"
    return None


def _unserved(table: ModelTable, option: Option, device: str) -> str | None:
    facts = table.facts
    is_split = getattr(facts.module, SPLIT, False)
    is_split = facts.fused_params.get(runtime.SPLIT_SCALE_BIAS, is_split)
    if facts.is_quantized and is_split and not facts.data_type.startswith("INT"):
        return (
            f"{facts.data_type} rows have no scale and bias to keep apart, so this plan cannot run "
            "as it is. Turn quant_state_dict_split_scale_bias off, in the sharder too"
        )
    return None


def _odd_dim(table: ModelTable, option: Option, device: str) -> str | None:
    dim = table.facts.weight.shape[1]
    if dim % 4 and option.kernel == "dense" and device == "cuda":
        return (
            f"a dim of {dim} is no multiple of 4, so it can only be replicated, and FBGEMM's CUDA "
            f"kernel may refuse that too. Pad the dim to {dim + -dim % 4}"
        )
    return None


def _adam_on_half_weights(table: ModelTable, option: Option, device: str) -> str | None:
    optimizer, is_fused = table.optimizer, option.kernel.startswith("fused")
    is_exposed = device == "cuda" and is_fused and table.facts.data_type == "FP16"
    if is_exposed and needs_fp32_weights(optimizer.name, optimizer.has_row_counters):
        return (
            "FBGEMM's fused Adam fails on FP16 weights, so this plan cannot run as it is. Store "
            "the weights in FP32, use partial row-wise Adam, or give the sharder an "
            "extra_optimizer_config with use_rowwise_bias_correction"
        )
    return None


def _missing_optimizer(table: ModelTable, option: Option, device: str) -> str | None:
    if option.kernel == "dense" and not table.optimizer.runs_on(device):
        return (
            f"fused kernels on {device} do not have the optimizer {table.optimizer.name}, so "
            "replicating is the only choice. Choose another optimizer to allow sharding"
        )
    return None


def _untrained_replica(table: ModelTable, option: Option, device: str) -> str | None:
    has_optimizer = table.replica_optimizer or hasattr(table.facts.module, "optimizer_type")
    if option.kernel == "dense" and not has_optimizer:
        change = change_of_training(table, option)
        return change and f"{change}. Make sure that your dense optimizer has its weights"
    return None


def _too_wide_to_keep_whole(table: ModelTable, option: Option, device: str) -> str | None:
    is_wide = device == "cuda" and table.facts.weight.shape[1] > compat.most_cuda_columns()
    change = is_wide and option.kernel != "dense" and change_of_training(table, option)
    return f"{change}, and CUDA's kernels take no row as wide as these" if change else None


def _frozen_weights(table: ModelTable, option: Option, device: str) -> str | None:
    facts = table.facts
    if table.optimizer.name == "NONE":
        return (
            "under EmbOptimType.NONE a fused kernel fails in TorchRec, and a replica is left to "
            "the dense optimizer. To keep these weights frozen, use shard_model"
        )
    if facts.weight.requires_grad or not isinstance(facts.weight, nn.Parameter):
        return None
    given = kernel_arguments(facts)
    is_stepped = option.kernel != "dense" or table.replica_optimizer
    is_still = is_stepped and given.get("lr", given.get("learning_rate")) == 0
    if is_still or option.kernel.startswith("quant") or hasattr(facts.module, "optimizer_type"):
        return None
    return (
        "sharding ignores requires_grad=False, so every plan trains these weights. To keep them "
        "frozen, use shard_model, or call apply_optimizer_in_backward(torch.optim.SGD, [weight], "
        "{'lr': 0.0}) in place of setting that, and before planning"
    )


def _served_floats(table: ModelTable, option: Option, device: str) -> str | None:
    facts = table.facts
    is_float = facts.is_quantized and not facts.data_type.startswith("INT")
    if is_float and runtime.SPLIT_SCALE_BIAS not in facts.fused_params:
        return (
            f"the sharders that shard_quant_model picks by itself fail on {facts.data_type} rows. "
            "Give it sharders=get_default_sharders()"
        )
    return None


def _placeholder(table: ModelTable, option: Option, device: str) -> str | None:
    if runtime.is_placeholder(table, runtime.split_in(option)):
        return (
            "the enumerator offers only placeholder shards, so the plan leaves out the real memory "
            "and time. Keep room with the storage reservation"
        )
    return None


FAILURES = (
    _unshardable_module,
    _unsupported_collisions,
    _dedup_on_cpu,
    _variable_batches,
    _untrainable_weights,
    _impossible_settings,
    _unhashable_argument,
    _key_value_optimizer,
    _incomplete_virtual_table,
    _unserved,
)
"""Each says why an option will not run. Of the option, they read only its kernel."""
RISKS = (
    *FAILURES,
    _odd_dim,
    _adam_on_half_weights,
    _missing_optimizer,
    _untrained_replica,
    _too_wide_to_keep_whole,
    _frozen_weights,
    _served_floats,
    _placeholder,
)


def failing_kernels(table: ModelTable, options: Iterable[Option], device: str) -> dict[str, str]:
    """Returns the kernels with a failure that another of the options is free of, and why."""
    left, found = {option.kernel: option for option in options}, dict[str, str]()
    for failure in FAILURES:
        reasons = {kernel: failure(table, option, device) for kernel, option in left.items()}
        if not all(reasons.values()):
            found |= {
                kernel: reason.replace("this plan", f"the {kernel} kernel")
                for kernel, reason in reasons.items()
                if reason
            }
            left = {kernel: option for kernel, option in left.items() if kernel not in found}
    return found


def _replicated_to_run(model: Model, result: PlanResult) -> dict[str, list[str]]:
    """Names the tables that are replicated only because their fused kernels would fail."""
    names = defaultdict(list)
    for table, (_, option, _) in zip(model.tables, result.choices(), strict=True):
        if option.kernel == "dense" and any(o.compute_kernel == "fused" for o in table.offers):
            both = option, replace(option, kernel="fused")
            if reason := failing_kernels(table, both, model.device).get("fused"):
                names[f"replicating is the only choice: {reason}"].append(table.facts.full_name)
    return names


def _tables_past_int32(model: Model, result: PlanResult) -> list[str]:
    """Names the tables of each sequence all-to-all in which a rank may send 2^31 elements."""
    sent: dict[tuple[str, str], Any] = defaultdict(int)
    names = defaultdict(list)
    for table, (priced, option, ranks) in zip(model.tables, result.choices(), strict=True):
        facts, demand = table.facts, table.demand
        if not facts.pooled and runtime.is_fused(option.kernel) and table.ranks > 1:
            collective = facts.collection, option.sharding_type
            ids = ids_by_rank(result.problem, replace(priced, demand=demand), option, ranks)
            sent[collective] += ids * peak_ratio(demand) * option.runs[0].columns
            holders = demand.traffic, facts.constraint
            if not any(getattr(holder, "int64_lengths", False) for holder in holders):
                names[collective].append(facts.full_name)
    return [name for key, some in names.items() if sent[key].max() >= 2**31 for name in some]


def _tower_tables_that_clash(model: Model, result: PlanResult) -> list[str]:
    """Names the tables of towers that read a feature which another reads on the same host."""
    readers = defaultdict(list)
    for table, (_, _, ranks) in zip(model.tables, result.choices(), strict=True):
        facts = table.facts
        if isinstance(facts.module, _TOWERS) and facts.pooled and compat.refuses_repeated_keys():
            for feature in facts.config.feature_names:
                host = ranks[0] // result.problem.ranks_per_host
                readers[facts.path, host, feature].append(facts.full_name)
    return list(dict.fromkeys(name for some in readers.values() if some[1:] for name in some))


def _shared_risks(model: Model, options: Iterable[Sequence[Option]]) -> dict[str, list[str]]:
    """Returns, under each risk's words, the tables that have it with every one of their options."""
    names = defaultdict(list)
    for table, some in zip(model.tables, options, strict=True):
        for risk in RISKS if some else ():
            found = (risk(table, option, model.device) for option in some)
            if (words := next(found)) and all(found):
                names[words].append(table.facts.full_name)
    return names


def other_training(model: Model, keys: Iterable[TableKey], saved: PlanResult) -> Iterator[str]:
    """Finds a saved plan that changes the training of optimizers which it was not made for.

    `keys` says where the model has each of the saved tables.
    """
    tables, names = {table.facts.key: table for table in model.tables}, defaultdict(list)
    for key, (old, option, _) in zip(keys, saved.choices(), strict=True):
        if (table := tables.get(key)) and (change := change_of_training(table, option)):
            planned_for = old.demand.optimizer if old.demand else None
            is_assumed = planned_for == "EXACT_SGD" and not declares_sgd(saved.problem)
            if is_assumed or planned_for != table.optimizer.name:
                words = f"the saved plan was made for another optimizer, and {change}"
                names[f"{words}. Plan afresh, for this model"].append(table.facts.full_name)
    return _findings(names)


def risks_of(model: Model, result: PlanResult) -> Iterator[str]:
    """Gives one finding for each risk, which names the tables that have it."""
    names = _shared_risks(model, ([option] for _, option, _ in result.choices()))
    if clashing := _tower_tables_that_clash(model, result):
        names[_CLASH] = clashing
    if overflowing := _tables_past_int32(model, result):
        names[_OVERFLOW] = overflowing
    names |= _replicated_to_run(model, result)
    if model.is_served and (ranks := model.topology.world_size) > model.topology.local_world_size:
        words = f"one process serves these, so all {ranks} ranks must be on one host"
        names[f"{words}. Set local_world_size to that"] = [
            t.full_name for t in model.facts.values()
        ]
    return _findings(names)


def certain_risks(model: Model, problem: Problem) -> Iterator[str]:
    """Finds, without a plan, the risks that no choice of options avoids."""
    return _findings(_shared_risks(model, (table.options for table in problem.tables)))


def _findings(names: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for words, some in names.items():
        about = f"Table{'s' * (len(some) > 1)} {format_list(some, 20)}"
        yield f"{about}: {words}."
