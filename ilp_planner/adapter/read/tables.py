"""Finds a model's tables, and the facts about each that pricing and the runtime rules need."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints, ShardingOption
from torchrec.distributed.planner.utils import sharder_name
from torchrec.modules.embedding_configs import PoolingType

from ilp_planner.adapter import compat
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import unwrapped

Constraints = Mapping[str, ParameterConstraints]
TableKey = tuple[str, str]
"""A module's path and a table's name. Two modules may use one table name."""


@dataclass(frozen=True)
class TableFacts:
    """A table of the model.

    Attributes:
        collection: The path of the innermost collection, which differs from `path` in a tower.
        pooled: False in an EmbeddingCollection.
        has_unclear_feature: A SUM table's feature is also read by another table of the collection,
            or a feature has `@` in its name, with which TorchRec marks those that are shared.
        collection_has_several_dims: Its tables do not all have the same dim.
        variable_batches: Some table of the module has `batch_sizes` in its constraint.
        other_paths: The later paths that lead to the same module, which is sharded only once.
    """

    path: str
    name: str
    weight: torch.Tensor
    module: nn.Module
    sharder: Any
    config: Any
    constraint: ParameterConstraints
    collection: str
    pooled: bool
    has_unclear_feature: bool
    collection_has_mean: bool
    collection_has_several_dims: bool
    variable_batches: bool
    other_paths: tuple[str, ...] = ()

    @property
    def key(self) -> TableKey:
        return self.path, self.name

    @property
    def full_name(self) -> str:
        return f"{self.path}.{self.name}" if self.path else self.name

    @property
    def names(self) -> tuple[str, ...]:
        """The names that a constraint or traffic may be given under, the first in force first."""
        return names_of(self.name, self.path, *self.other_paths, self.collection)

    @property
    def data_type(self) -> str:
        """The type in which a kernel stores the weights. Unsharded, all but FP32 are in fp16."""
        return getattr(getattr(self.config, "data_type", None), "name", "FP32")

    @property
    def element_bytes(self) -> int:
        """The size of a weight in its kernel. A plain `nn.EmbeddingBag` is sharded in fp32."""
        if isinstance(self.module, nn.EmbeddingBag):
            return 4
        return 1 if self.data_type == "NFP8" else self.weight.element_size()

    @property
    def is_mean(self) -> bool:
        return _is_mean(self.config)

    @property
    def has_inline_scales(self) -> bool:
        """Whether a quantized table's rows are longer than its dim."""
        return bool(self.weight.shape[1] != getattr(self.config, "embedding_dim", None))

    @property
    def is_quantized(self) -> bool:
        return self.weight.dtype == torch.uint8

    @property
    def is_virtual(self) -> bool:
        """Whether its rows are only a space of ids, of which a store holds the live ones."""
        return bool(getattr(self.config, "use_virtual_table", False))

    @property
    def buckets(self) -> int | None:
        """The number of equal parts in a virtual table's id space, if it has said."""
        return self.config.total_num_buckets if self.is_virtual else None

    @property
    def eviction(self) -> str:
        """The class of a virtual table's eviction policy, if it has one."""
        policy = self.is_virtual and getattr(self.config, "virtual_table_eviction_policy", None)
        return type(policy).__name__ if policy else ""

    @property
    def may_be_key_value(self) -> bool:
        return self.is_virtual or "key_value" in (self.constraint.compute_kernels or ())

    @property
    def fused_params(self) -> Mapping[str, Any]:
        return compat.fused_params(self.sharder)


def is_served(tables: Iterable[TableFacts]) -> bool:
    """Whether they are a quantized model's, which one process looks up and nothing trains."""
    return {table.is_quantized for table in tables} == {True}


def names_of(name: str, *paths: str) -> tuple[str, ...]:
    spellings = dict.fromkeys((*paths, *map(unwrapped, paths)))
    return *(f"{path}.{name}" for path in spellings if path), name


def constraint_for(constraints: Constraints, names: Iterable[str]) -> ParameterConstraints:
    return next(filter(None, map(constraints.get, names)), None) or ParameterConstraints()


def constraints_by_name(tables: Iterable[TableFacts]) -> dict[str, ParameterConstraints]:
    """Keys the constraints as TorchRec does. The busier of two tables of a name stands for both."""
    by_ids = sorted(tables, key=lambda table: sum(table.constraint.pooling_factors))
    return {table.name: table.constraint for table in by_ids}


def _is_mean(config: Any) -> bool:
    return getattr(config, "pooling", None) == PoolingType.MEAN


def sharded_modules(
    module: nn.Module, sharders: Sequence[Any]
) -> Iterator[tuple[str, nn.Module, Any]]:
    """Yields the path, the module and the sharder of each outermost module that has a sharder."""
    by_type = {sharder_name(sharder.module_type): sharder for sharder in sharders}

    def visit(path: str, child: nn.Module) -> Iterator[tuple[str, nn.Module, Any]]:
        if sharder := by_type.get(sharder_name(type(child))):
            yield path, child, sharder
            return
        for name, grandchild in child.named_children():
            yield from visit(f"{path}.{name}" if path else name, grandchild)

    return visit("", module)


def collections_in(module: nn.Module) -> Iterator[tuple[str, list[Any], bool]]:
    """Yields each collection's path, its tables' configurations, and whether it pools."""
    for path, child in module.named_modules():
        for method, pooled in (("embedding_bag_configs", True), ("embedding_configs", False)):
            if callable(getattr(child, method, None)):
                yield path, list(getattr(child, method)()), pooled


def find_tables(
    module: nn.Module, sharders: Sequence[Any], constraints: Constraints
) -> dict[TableKey, TableFacts]:
    """Returns each table once, under the first path at which the runtime meets its module."""
    places = defaultdict(list)
    for path, child, sharder in sharded_modules(module, sharders):
        places[id(child) if compat.SHARDS_MODULES_ONCE else path].append((path, child, sharder))
    found = {}
    for (path, child, sharder), *later in places.values():
        others = tuple(other for other, _, _ in later)
        weights = _weights(path, child, sharder)
        for table in _tables_in(path, child, sharder, weights, constraints, others):
            found[table.key] = table
    return found


def _weights(path: str, module: nn.Module, sharder: Any) -> Mapping[str, torch.Tensor]:
    try:
        return sharder.shardable_parameters(module)
    except NotImplementedError:
        raise InvalidInputError(
            f"{type(sharder).__name__} lists no tables for {path or 'the model'}, so no planner "
            "can place it. Leave that sharder out, and add the module to the plan yourself."
        ) from None


def tables_of_options(
    options: Iterable[ShardingOption], enumerator: Any
) -> dict[TableKey, TableFacts]:
    """Finds the tables for a proposer or a partitioner, which sees only the model's options."""
    state = compat.enumerator_state(enumerator)
    weights: dict[tuple[str, nn.Module], dict[str, torch.Tensor]] = defaultdict(dict)
    for option in options:
        weights[option.module][option.name] = option.tensor
    return {
        table.key: table
        for (path, child), some in weights.items()
        for table in _tables_in(
            path, child, state.sharders.get(sharder_name(type(child))), some, state.constraints
        )
    }


def _tables_in(
    path: str,
    module: nn.Module,
    sharder: Any,
    weights: Mapping[str, torch.Tensor],
    constraints: Constraints,
    other_paths: tuple[str, ...] = (),
) -> Iterator[TableFacts]:
    known: dict[str, tuple[Any, str, bool, bool, bool, bool]] = {}
    for inner, configs, pooled in collections_in(module):
        readers = Counter(f for c in configs for f in c.feature_names)
        summed = (f for c in configs if not _is_mean(c) for f in c.feature_names)
        unclear = any(readers[f] > 1 for f in summed) or any("@" in f for f in readers)
        has_mean = any(map(_is_mean, configs))
        has_dims = len({config.embedding_dim for config in configs}) > 1
        collection = ".".join(part for part in (path, inner) if part) or "the model"
        for config in configs:
            known[config.name] = config, collection, pooled, unclear, has_mean, has_dims
    facts = {name: known.get(name, (None, path, True, False, False, False)) for name in weights}
    own = {
        name: constraint_for(constraints, names_of(name, path, *other_paths, collection))
        for name, (_, collection, *_) in facts.items()
    }
    variable = any(constraint.batch_sizes for constraint in own.values())
    for name, weight in weights.items():
        config, rest = facts[name][0], facts[name][1:]
        yield TableFacts(
            path, name, weight, module, sharder, config, own[name], *rest, variable, other_paths
        )


def dense_size(module: nn.Module, tables: Mapping[TableKey, TableFacts]) -> tuple[int, int]:
    """Returns the number and the bytes of the parameters that are not tables."""
    sparse = {id(table.weight) for table in tables.values()}
    for child in {id(table.module): table.module for table in tables.values()}.values():
        if hasattr(child, "fused_optimizer"):  # Its sharder hands out copies of the parameters.
            sparse |= set(map(id, child.parameters()))
    dense = [
        weight
        for weight in module.parameters()
        if id(weight) not in sparse and not nn.parameter.is_lazy(weight)
    ]
    return sum(w.numel() for w in dense), sum(w.numel() * w.element_size() for w in dense)
