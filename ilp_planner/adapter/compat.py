"""All that a TorchRec release may change: what differs between releases, and its private names.

No other module uses a name of TorchRec's that starts with an underscore.
"""

import copy
import dataclasses
import inspect
import re
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cache
from importlib import metadata
from itertools import repeat
from typing import Any

import fbgemm_gpu
import torch
import torch.distributed as dist
from packaging.version import Version
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torchrec.distributed import DistributedModelParallel, comm, embedding, embeddingbag
from torchrec.distributed.embedding_lookup import GroupedPooledEmbeddingsLookup
from torchrec.distributed.planner import EmbeddingShardingPlanner, types
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.shard_estimators import (
    EmbeddingStorageEstimator,
    _calculate_storage_specific_sizes,
)
from torchrec.distributed.planner.storage_reservations import (
    HeuristicalStorageReservation,
    InferenceStorageReservation,
)
from torchrec.distributed.planner.types import Perf, ShardingOption, Storage, Topology
from torchrec.distributed.types import PipelineType
from torchrec.modules import embedding_configs
from torchrec.modules.embedding_modules import EmbeddingCollection
from torchrec.modules.fused_embedding_modules import FusedEmbeddingCollection

from ilp_planner.install import TESTED_TORCHREC
from ilp_planner.problem.data import Run
from ilp_planner.problem.errors import warn

HAS_INPUT_DIST = "input_dist_comms" in {field.name for field in dataclasses.fields(Perf)}
HAS_SSD = "ssd" in {field.name for field in dataclasses.fields(Storage)}
HAS_VIRTUAL_TABLES = hasattr(embedding_configs, "NoEvictionPolicy")
SHARDS_MODULES_ONCE = "module_id_cache" in inspect.getsource(DistributedModelParallel._init_dmp)
"""Whether a module that several paths lead to is sharded once, and not once for each."""

_NEWEST = Version(TESTED_TORCHREC[-1]).release[:2]

PlanLoader: Any = getattr(types, "PlanLoader", object)


@cache
def release() -> tuple[int, ...]:
    """Returns TorchRec's major and minor version, or () for a source tree without metadata."""
    try:
        return Version(metadata.version("torchrec")).release[:2]
    except metadata.PackageNotFoundError:
        return ()


def is_tested() -> bool:
    return release() <= _NEWEST


def priced_as(sharding_type: str, shards: int) -> str:
    """Returns the simplest sharding type that the tested releases' estimators price the same."""
    if sharding_type not in ("column_wise", "table_column_wise") or not is_tested():
        return sharding_type
    return "column_wise" if shards > 1 else "table_wise"


def warn_if_untested() -> None:
    if not is_tested():
        warn(
            f"TorchRec {'.'.join(map(str, release()))} is newer than the releases that ilp-planner "
            f"is tested with ({', '.join(TESTED_TORCHREC)}). Compare a few steps' outputs with the "
            "unsharded model's."
        )


def grid_fails_with_variable_batches() -> bool:
    return release() == (1, 8)


def pipeline_keeps_outputs() -> bool:
    """Whether a pipeline holds on to what each collective returned, until the step ends."""
    return release() == (1, 6)


def merges_variable_batches_on_gpus_only() -> bool:
    """Whether several kernels write their output into one tensor, which CPU kernels cannot."""
    return hasattr(GroupedPooledEmbeddingsLookup, "_create_vbe_output_and_offsets")


def refuses_repeated_keys() -> bool:
    """Whether a sharded collection checks that its first batch names each feature once."""
    return hasattr(embeddingbag, "validate_keyed_jagged_tensor")


def fused_sequences_fail() -> bool:
    """The sharded module asks for a method that only the plain EmbeddingCollection has."""
    needed = "use_gather_select"
    return hasattr(EmbeddingCollection, needed) and not hasattr(FusedEmbeddingCollection, needed)


@cache
def most_cuda_columns() -> int:
    """Returns the widest shard that FBGEMM's CUDA kernels are compiled for."""
    version = getattr(fbgemm_gpu, "__version__", "")
    return 1024 if re.match(r"0\.|1\.[0-6]\.", version) else 2048


def runtime_hosts(ranks: int, pods: bool = True) -> dict[str, int]:
    """Returns the `Topology` arguments for the hosts that the runtime makes of these ranks."""
    local = comm.get_local_size(ranks)
    pod_of = getattr(comm, "get_topology_group_world_size", None)
    if not pods or pod_of is None or "pod_size" not in inspect.signature(Topology).parameters:
        return {"local_world_size": local}
    pod = pod_of(ranks) // local
    return {"local_world_size": local, **({"pod_size": pod} if pod > 1 else {})}


def host_size(topology: Topology) -> int:
    """Returns the number of ranks that table-row-wise sharding spans. From 1.6 on, it is a pod."""
    size = getattr(topology, "intra_group_size", topology.local_world_size)
    return int(min(size, topology.world_size))


def storage_bytes(storage: Storage) -> tuple[int, int, int]:
    return int(storage.hbm), int(storage.ddr), int(getattr(storage, "ssd", 0))


def to_storage(run: Run) -> Storage:
    return Storage(*run.storage) if HAS_SSD else Storage(run.hbm_bytes, run.ddr_bytes)


def perf_times(perf: Perf) -> tuple[float, float, float, float, float, float]:
    """Returns the times in the order of `Run.times`."""
    return (
        float(perf.fwd_compute),
        float(perf.bwd_compute),
        float(perf.fwd_comms),
        float(perf.bwd_comms),
        float(perf.prefetch_compute),
        float(getattr(perf, "input_dist_comms", 0)),
    )


def to_perf(run: Run) -> Perf:
    perf = Perf(run.fwd_compute_ms, run.fwd_comms_ms, run.bwd_compute_ms, run.bwd_comms_ms)
    perf.prefetch_compute = run.prefetch_ms
    if HAS_INPUT_DIST:
        perf.input_dist_comms = run.input_dist_ms
    return perf


def virtual_table_fields(buckets: int | None) -> dict[str, Any]:
    """Returns the fields of a config that make its table a virtual one, which evicts nothing."""
    return {
        "use_virtual_table": True,
        "total_num_buckets": buckets,
        "virtual_table_eviction_policy": embedding_configs.NoEvictionPolicy(),
    }


def at_path(option: ShardingOption, path: str) -> ShardingOption:
    """Returns the option for the same table, in a module at another path."""
    moved = copy.copy(option)
    moved._module = path, option.module[1]
    return moved


def default_provider() -> Any:
    try:
        from torchrec.distributed.planner.provider import DefaultPlannerProvider
    except ImportError as error:
        raise ImportError("ILPPlannerProvider needs TorchRec 1.9 or later.") from error
    return DefaultPlannerProvider


def call_with_known(function: Callable[..., Any], **arguments: Any) -> Any:
    """Leaves out the keyword arguments that this release, or a class written for one, lacks."""
    parameters = inspect.signature(function).parameters
    if not any(p.kind is p.VAR_KEYWORD for p in parameters.values()):
        arguments = {name: value for name, value in arguments.items() if name in parameters}
    return function(**arguments)


def debug_stats(planner_type: str, timeout_seconds: float | None) -> Any:
    kind = getattr(types, "PlanDebugStats", None)
    return kind and kind(planner_type=planner_type, timeout_seconds=timeout_seconds)


def provider_parts(provider: Any, sku: str, topology: Topology, ctx: Any) -> dict[str, Any]:
    """Builds the parts that TorchRec 1.9's own provider would hand to the stock planner."""
    config = ctx.request.planner_config
    is_pipelined = config.pipeline_type is not None
    return {
        "enumerator": provider._build_enumerator(sku, topology, ctx) if is_pipelined else None,
        "proposer": provider._build_proposer(config, ctx.request.local_world_size),
        "partitioner": provider._build_partitioner(config),
        "performance_model": provider._build_performance_model(config, topology),
    }


def resized(topology: Topology, ranks: int, ranks_per_node: int, ranks_per_host: int) -> Topology:
    """Returns the topology with so many ranks, each like its smallest one."""
    smallest = min(topology.devices, key=lambda device: storage_bytes(device.storage))
    topology = copy.copy(topology)
    topology._devices = [replace(copy.deepcopy(smallest), rank=rank) for rank in range(ranks)]
    topology._world_size, topology._custom_topology_data = ranks, None
    topology._local_world_size = min(ranks_per_node, ranks)
    topology._intra_group_size = min(ranks_per_host, ranks)
    return topology


@dataclass(frozen=True)
class PlannerState:
    """The stock planner's arguments, with its defaults filled in."""

    topology: Topology
    batch_size: int
    constraints: Any
    enumerator: Any
    storage_reservation: Any
    proposers: list[Any]
    partitioner: Any
    stats: list[Any]
    callbacks: list[Any]
    debug: bool


def planner_state(planner: EmbeddingShardingPlanner) -> PlannerState:
    return PlannerState(*(getattr(planner, f"_{f.name}") for f in dataclasses.fields(PlannerState)))


def record_plan(planner: Any, options: list[ShardingOption] | None, plans: int = 0) -> None:
    """Leaves on a planner what the stock one keeps of its last plan, for tools that read it."""
    planner._best_plan, planner._num_proposals, planner._num_plans = options, plans, plans


class _EnumeratorOnDemand(EmbeddingEnumerator):
    """The planner's default enumerator, which we do not need. It runs if its output is read."""

    pending: tuple[nn.Module, list[Any]] | None = None

    @property
    def last_stored_search_space(self) -> list[ShardingOption] | None:
        if self.pending:
            self._last_stored_module = None  # Its cache does not see a module that has changed.
            self.enumerate(*self.pending)
        return getattr(self, "_last_stored_search_space", None)

    def enumerate(self, module: nn.Module, sharders: list[Any]) -> list[ShardingOption]:
        self.pending = None
        return super().enumerate(module, sharders)


def enumerate_on_demand(planner: Any) -> None:
    """Changes the class in place, since each release builds its default enumerator differently."""
    planner._enumerator.__class__ = _EnumeratorOnDemand


def record_model(planner: Any, module: nn.Module, sharders: Sequence[Any]) -> None:
    """Tells the planner's default enumerator which model to list, should anyone ask."""
    if isinstance(planner._enumerator, _EnumeratorOnDemand):
        planner._enumerator.pending = module, list(sharders)


def check_context_hash(planner: Any) -> None:
    """Raises as the stock planner does, if its loader's plan was made for other inputs."""
    saved = getattr(planner.plan_loader, "plan_context_hash", lambda: None)()
    if saved is not None and hasattr(planner, "_loader_plan_validation"):
        planner._loader_plan_validation(planner.hash_planner_context_inputs_str(), saved)


def record_timeout(planner: Any, seconds: float | None) -> None:
    planner._timeout_seconds = seconds


def reserved_share(reservation: Any) -> float:
    return getattr(reservation, "_percentage", 0.0)


def reserved_for_ids(reservation: Any) -> int:
    """Returns what the last call of `reserve` set aside on each rank for the batches' ids.

    A fixed reservation records that figure too, and sets none of it aside.
    """
    is_set_aside = isinstance(
        reservation, HeuristicalStorageReservation | InferenceStorageReservation
    )
    storage = getattr(reservation, "_kjt_storage", None) if is_set_aside else None
    return max(storage_bytes(storage)) if storage else 0


def reserved_for_dense(reservation: Any) -> int:
    """Returns the same for the dense model."""
    storage = getattr(reservation, "_dense_storage", None)
    return max(storage_bytes(storage)) if storage else 0


def describe_reservation(reservation: Any) -> str:
    name = next(kind.__name__ for kind in type(reservation).__mro__ if kind.__name__[0] != "_")
    if (size := getattr(reservation, "_hbm_reserved_bytes", None)) is not None:
        return f"{name}, of {size / 2**30:.3g} GB per device"
    share = reserved_share(reservation)
    return name + (f", with a share of {share:.0%}" if share else "")


class Reservation(HeuristicalStorageReservation):
    """A base for our own reservations, which TorchRec's statistics can read as they do stock's."""

    def __init__(self, share: float) -> None:
        self._percentage, self._last_reserved_topology = share, None
        self._dense_storage = self._kjt_storage = Storage(0, 0)


def record_reservation(
    reservation: Reservation, reserved: Topology, dense: Storage, ids: Storage | None = None
) -> None:
    reservation._last_reserved_topology = copy.deepcopy(reserved)
    reservation._dense_storage, reservation._kjt_storage = dense, ids or Storage(0, 0)


def declared_optimizers(weight: Any) -> tuple[list[type], dict[str, Any]]:
    """Returns the classes that `apply_optimizer_in_backward` set, and the first one's arguments."""
    return getattr(weight, "_optimizer_classes", []), getattr(weight, "_optimizer_kwargs", [{}])[0]


def declare_optimizer(weight: Any, kind: type | None, arguments: Mapping[str, Any]) -> None:
    """Leaves the marks that `apply_optimizer_in_backward` does, without building an optimizer.

    With no class, the table only gets arguments that otherwise come from the sharder.
    """
    weight._optimizer_classes, weight._optimizer_kwargs = [kind], [dict(arguments)]


def counted_bytes(table_bytes: int, weight: Any, size: Sequence[int], factor: float | None) -> int:
    """Returns what TorchRec counts for a shard in a tier that holds so many of its table's bytes.

    That is the weights, their optimizer state, and the bookkeeping of a cache with this factor.
    """
    optimizer = next(iter(declared_optimizers(weight)[0]), None)
    sizes = _calculate_storage_specific_sizes(
        table_bytes, weight.shape, [size], "", optimizer, clf=factor
    )
    return int(sizes[0])


def fused_params(sharder: Any) -> Mapping[str, Any]:
    """The sharders of pruned tables keep theirs in the sharder that they wrap."""
    inner = getattr(sharder, "_ebc_sharder", None)
    return getattr(sharder, "fused_params", None) or getattr(inner, "fused_params", None) or {}


def codecs(sharder: Any) -> Mapping[str, Any]:
    """Returns the sharder's quantized collectives. One that wraps another keeps them in that."""
    inner = (getattr(sharder, name, None) for name in ("_ebc_sharder", "_ec_sharder", "_e_sharder"))
    found = (getattr(one, "qcomm_codecs_registry", None) for one in (sharder, *inner))
    return next(filter(None, found), {})


def with_codecs(sharder: Any, registry: Mapping[str, Any]) -> Any:
    changed = copy.copy(sharder)
    changed._qcomm_codecs_registry = dict(registry)
    return changed


def codec_block(codec: Any, is_padded: bool) -> int:
    """Returns the number of which a quantized all-to-all's elements must be a multiple.

    `is_padded` says that TorchRec pads this message, which it does only for MX4.
    """
    precision = getattr(getattr(codec, "_comm_precision", None), "name", "")
    if precision not in ("FP8", "INT8", "MX4") or (precision == "MX4" and is_padded):
        return 1
    return max(1, int(codec.create_context().row_dim))


def scales_loss(codec: Any) -> bool:
    return getattr(codec, "_loss_scale", None) is not None


def estimates_training(enumerator: Any) -> bool:
    """Whether its storage figures come from TorchRec's estimator for training, which we correct."""
    if not hasattr(enumerator, "_estimators"):
        return True
    stock = (e for e in enumerator._estimators if isinstance(e, EmbeddingStorageEstimator))
    return next((not estimator._is_inference for estimator in stock), False)


def has_default_estimators(enumerator: Any) -> bool:
    """Whether the enumerator and its estimators are TorchRec's own, and price no pipeline."""
    estimators = getattr(enumerator, "_estimators", ())
    pipelines = (getattr(one, "_pipeline_type", PipelineType.NONE) for one in estimators)
    return all(
        type(part).__module__.startswith("torchrec.") for part in (enumerator, *estimators)
    ) and all(pipeline == PipelineType.NONE for pipeline in pipelines)


def calling_planner() -> EmbeddingShardingPlanner | None:
    """Returns the planner whose `plan` is running, if there is one.

    A partitioner is shown neither sharders nor constraints, and only that planner has them.
    """
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(None))
    return next((one for one in callers if isinstance(one, EmbeddingShardingPlanner)), None)


def last_offers(enumerator: Any) -> list[ShardingOption]:
    """Returns what the enumerator last offered, if it keeps that."""
    return getattr(enumerator, "_last_stored_search_space", None) or []


@dataclass(frozen=True)
class EnumeratorState:
    """What an enumerator was built with, and has seen. A user's own class may have none of it."""

    constraints: dict[str, Any]
    sharders: dict[str, Any]
    device: str | None
    memory_sizes: Sequence[int]


def enumerator_state(enumerator: Any) -> EnumeratorState:
    return EnumeratorState(
        getattr(enumerator, "_constraints", None) or {},
        getattr(enumerator, "_sharder_map", None) or {},
        getattr(enumerator, "_compute_device", None),
        getattr(enumerator, "_device_memory_sizes", None) or (),
    )


class ListingEnumerator(EmbeddingEnumerator):
    """TorchRec's default enumerator, which can also list its options without their shards."""

    def __init__(self, topology: Topology, batch_size: int, constraints: Mapping[str, Any]) -> None:
        self._by_name = dict(constraints)
        super().__init__(topology, batch_size, self._by_name)
        speed_up(self)

    def constrain(self, constraints: Mapping[str, Any]) -> None:
        """TorchRec has one constraint for all tables of a name, so each must be set in its turn."""
        self._by_name.update(constraints)

    def list_options(
        self,
        module: nn.Module,
        sharders: Sequence[Any],
        check_buckets: Callable[[str, int], None],
        check_time: Callable[[], None],
    ) -> list[ShardingOption]:
        """Returns the options as they would be on one rank, and without prices.

        One rank can take any number of managed collision buckets, so `check_buckets` is shown each
        table's name and number. `check_time` is called for each table.
        """
        found: list[ShardingOption] = []

        def take(options: list[ShardingOption]) -> None:
            found.extend(options)
            options.clear()  # What is left here would be deep-copied into a cache.

        def show_buckets(name: str, child: nn.Module) -> None:
            collisions = getattr(child, "_managed_collision_collection", None)
            if collisions is not None and hasattr(collisions, "table_to_number_buckets"):
                check_buckets(name, collisions.table_to_number_buckets().get(name) or 0)

        def sharding_types(*arguments: Any, **named: Any) -> list[str]:
            check_time()
            return self._filter_sharding_types(*arguments, **named)

        lister = copy.copy(self)
        lister._filter_sharding_types = sharding_types
        lister._world_size = lister._local_world_size = 1
        lister._device_memory_sizes = None
        lister._get_num_buckets, lister.populate_estimates = show_buckets, take
        lister.enumerate(module, list(sharders))
        for name in ("_sharder_map", "_sharder_data_map"):
            setattr(self, name, getattr(lister, name, None))
        return found

    def estimate_sizes(self, options: list[ShardingOption]) -> None:
        """Prices options whose shards differ in size. Row shards differ in storage, not in time."""
        timer, sizer = (copy.copy(self) for _ in range(2))
        timer._estimators, sizer._estimators = self._estimators[:1], self._estimators[1:]
        sizer.populate_estimates(options)
        shards = [option.shards for option in options]
        for option in options:
            if is_tested() and len({shard.size[1] for shard in option.shards}) == 1:
                option.shards = option.shards[:1]
        timer.populate_estimates(options)
        for option, every in zip(options, shards, strict=True):
            option.shards = every
            for shard in every:
                shard.perf = shard.perf or every[0].perf


def speed_up(enumerator: Any) -> None:
    """Spares the default estimator most of its time, and changes none of its prices.

    From 1.6 on, it scans `dir()` of its configuration for annotated methods 15 times a shard.
    This gives one estimator a configuration that lists only the methods with annotations.
    """
    for estimator in enumerator._estimators:
        config = getattr(estimator, "_config", None)
        if config is not None:
            names = [
                name
                for name in dir(config)
                if inspect.ismethod(member := getattr(config, name)) and vars(member.__func__)
            ]
            listing = {"__dir__": lambda _, names=names: names}
            config.__class__ = type(type(config).__name__, (type(config),), listing)


def placement(text: str) -> Any:
    """Returns a shard's placement, from text such as `rank:3/cpu`."""
    return dist._remote_device(text)


def replicated_lookups(sharded: nn.Module) -> Iterator[bool]:
    """Yields, for each output of a sharded module's `compute`, whether replicas gave it."""
    lookups = next((vars(m)["_lookups"] for m in sharded.modules() if "_lookups" in vars(m)), ())
    yield from (isinstance(lookup, DistributedDataParallel) for lookup in lookups)
    yield from repeat(False)


def collections_of(sharded: nn.Module) -> list[Any]:
    """Returns the plain sharded collections in a sharded module, which may be one itself."""
    kinds = embeddingbag.ShardedEmbeddingBagCollection, embedding.ShardedEmbeddingCollection
    inner = (one for child in sharded.children() for one in collections_of(child))
    return [sharded] if isinstance(sharded, kinds) else list(dict.fromkeys(inner))


def table_configs(collection: Any) -> list[Any]:
    """Returns a sharded collection's tables, in the unsharded one's order."""
    return getattr(collection, "_embedding_bag_configs", None) or collection._embedding_configs


def table_holders(collection: Any) -> tuple[str, Any]:
    """Returns the attribute under which a collection has a module with each table's `weight`."""
    name = "embedding_bags" if hasattr(collection, "embedding_bags") else "embeddings"
    return name, getattr(collection, name)


def lookups_of(collection: Any) -> list[Any]:
    """Returns one for each sharding type. That of trained replicas is inside a DDP."""
    return collection._lookups


def _kernels(collection: Any, is_dense: bool) -> Iterator[tuple[Any, Any, list[str]]]:
    for lookup in collection._lookups:
        for kernel in getattr(lookup, "module", lookup)._emb_modules:
            if (kernel.config.compute_kernel.value == "dense") == is_dense:
                yield lookup, kernel, kernel.config.table_names()


def fused_kernels(collection: Any) -> Iterator[tuple[Any, list[str]]]:
    """Yields each of this rank's kernels that is not one of replicas, and the tables in it."""
    return ((kernel, names) for _, kernel, names in _kernels(collection, is_dense=False))


def dense_kernels(collection: Any) -> Iterator[tuple[Any, Any, list[str]]]:
    """Yields each kernel of replicas: its lookup, its one flat parameter, and its tables."""
    for lookup, kernel, _ in _kernels(collection, is_dense=True):
        yield lookup, kernel.emb_module.weights, [n for n, _ in kernel.named_parameters_by_table()]


def average_trained_replicas_only(collection: Any, lookup: Any) -> None:
    """Builds the lookup's DDP again, for the parameters that still require a gradient, if any."""
    inner = getattr(lookup, "module", lookup)
    place = [getattr(one, "module", one) for one in collection._lookups].index(inner)
    old, collection._lookups[place] = collection._lookups[place], inner
    old._remove_autograd_hooks()
    if any(kernel.emb_module.weights.requires_grad for kernel in inner._emb_modules):
        collection._lookups[place] = DistributedDataParallel(
            inner,
            old.device_ids,
            process_group=old.process_group,
            gradient_as_bucket_view=True,
            static_graph=True,
        )


def learning_rate(kernel: Any) -> float:
    """Returns the rate that a fused kernel would step by now."""
    fused = kernel.emb_module
    is_tensor = hasattr(fused, "learning_rate_tensor")
    return float(fused.learning_rate_tensor if is_tensor else fused.optimizer_args.learning_rate)


def mark_as_trained_in_backward(weight: Any, optimizer: Any) -> None:
    """`in_backward_optimizer_filter` then keeps the weight from the dense optimizer."""
    weight._in_backward_optimizers = [optimizer]


def after_backward(callback: Callable[[], None]) -> None:
    """Has the running backward pass end with this call."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def sharded_weights(collection: Any) -> list[Any]:
    """Returns the `ShardedTensor`s that a collection puts into every state dict."""
    return list(collection._model_parallel_name_to_sharded_tensor.values())


@contextmanager
def other_host_groups(device: Any, backend: str) -> Iterator[Sequence[dist.ProcessGroup]]:
    """Has TorchRec use new groups within and across hosts, in place of those that it keeps."""
    kept, comm._INTRA_PG, comm._CROSS_PG = (comm._INTRA_PG, comm._CROSS_PG), None, None
    try:
        yield comm.intra_and_cross_node_pg(device, backend)
    finally:
        comm._INTRA_PG, comm._CROSS_PG = kept


def set_timeout(group: dist.ProcessGroup, seconds: float) -> None:
    dist.distributed_c10d._set_pg_timeout(timedelta(seconds=seconds), group)


def stored_tensors(jagged: Any) -> dict[str, Any]:
    """Returns the tensors that a jagged or keyed tensor holds, without computing those it lacks."""
    parts = ("values", "weights", "lengths", "offsets")
    return {part: getattr(jagged, f"_{part}", None) for part in parts}


def returns_remapped_ids(collection: Any) -> bool:
    """Whether a managed collision collection also returns the ids that it remapped."""
    return bool(collection._return_remapped_features)


def has_feature_processors(module: Any) -> bool:
    return hasattr(module, "_feature_processors")


def feature_processors(model: Any) -> list[Any]:
    """Returns the module that holds the processors, for each of the model's collections."""
    return [one._feature_processors for one in model.modules() if has_feature_processors(one)]


def collision_modules(module: Any) -> Mapping[str, Any]:
    """Returns each table's managed collision module, if this is a collection that has them."""
    collection = getattr(module, "_managed_collision_collection", None)
    return dict(getattr(collection, "_managed_collision_modules", {}))


def is_synchronised(remapper: Any) -> bool:
    """Whether `DMPCollection.sync` can make the copies of a managed collision module agree."""
    return hasattr(remapper, "sync_identities")


def store_of(group: dist.ProcessGroup) -> dist.Store:
    return dist.distributed_c10d._get_process_group_store(group)


def history_length(remapper: Any) -> int:
    """Returns how many numbers a managed collision module keeps for each id of one step."""
    kinds = getattr(getattr(remapper, "_eviction_policy", None), "metadata_info", None)
    if kinds is None:
        return 0
    return int(remapper._eviction_interval * (1 + sum(kind.is_history_metadata for kind in kinds)))


def unpruned_rows(module: Any) -> Mapping[str, int]:
    """Returns each pruned table's rows before pruning, if this is a collection that prunes."""
    return getattr(getattr(module, "_itep_module", None), "table_name_to_unpruned_hash_sizes", {})


def dedups_ids(sharder: Any) -> bool:
    """Whether the sharder of an EmbeddingCollection, or the one that it wraps, has dedup on."""
    inner = (getattr(sharder, name, None) for name in ("_ec_sharder", "_e_sharder"))
    is_on = any(getattr(one, "_use_index_dedup", False) for one in (sharder, *inner))
    return is_on or embedding.get_ec_index_dedup()
