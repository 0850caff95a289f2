"""Carries a saved plan's settings over to a new call, wherever no flag replaces them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ilp_planner.analysis.solving import for_steps
from ilp_planner.costs.devices import DEVICES, Device, device_named
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.columns import VIRTUAL
from ilp_planner.files.profiles import PRESETS
from ilp_planner.files.tablelist import OPTIMIZERS, TableSpec, VirtualSpec
from ilp_planner.problem.conditions import Conditions
from ilp_planner.problem.data import BUCKETS, Problem, Table, device_tier
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.matching import Key, full_name, match_tables
from ilp_planner.problem.priced_for import batch_size_of, declares_sgd
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective, SearchSpace, objective_for_model
from ilp_planner.problem.step import Demand
from ilp_planner.problem.traffic import NO_TRAFFIC, TableTraffic
from ilp_planner.problem.variations import AMPLE_BYTES, dense_reserve_bytes, fixed_reserve_bytes
from ilp_planner.spec.job import JobSpec


def with_saved_settings(spec: JobSpec, old: Problem) -> JobSpec:
    """Fills in what was not given, from the problem of an earlier plan."""
    saved = old.conditions or Conditions(1)
    ranks = old.replicas.job_ranks if old.replicas else len(old.ranks)
    device = device_named(saved.device_name if saved.device_name in DEVICES else old.device)
    kept: dict[str, Any] = {
        "ranks": ranks,
        "device": device,
        "batch_size": batch_size_of(old),
        "dense_optimizer": saved.dense_optimizer or None,
        "dtype": saved.dtype or None,
        "keep_training": saved.keep_training,
        "output_dtype": _if_halved(old, "output_bytes"),
        "collectives_dtype": None if old.is_serving else _if_halved(old, "forward_wire_bytes"),
        "profile": _profile(spec, old, device),
        "reserve": old.reserved_share,
        "rank_reserves": _rank_reserves(old, spec.ranks or ranks),
        **_hardware(spec, old, device, ranks),
    }
    space = spec.space
    return replace(
        spec,
        **{name: value for name, value in kept.items() if getattr(spec, name) in (None, (), {})},
        bandwidths={**_bandwidths(spec, saved, device, ranks), **spec.bandwidths},
        space=SearchSpace(
            space.cache_sizes or saved.cache_sizes, space.column_widths or saved.column_widths
        ),
        index_dedup=spec.index_dedup or any(t.demand and t.demand.index_dedup for t in old.tables),
        ascend_range=spec.ascend_range and (old.device != "npu" or "Rec SDK" in old.search_space),
        inference=spec.inference or old.is_serving,
        earlier=old,
    )


def _if_halved(old: Problem, size: str) -> str | None:
    sizes = {getattr(table.demand, size, None) for table in old.tables}
    return "fp16" if sizes == {2} else None


def _hardware(spec: JobSpec, old: Problem, device: Device, ranks: int) -> dict[str, Any]:
    """Another device replaces all that the old one gave, and not what flags had changed."""
    sizes = [rank.hbm_bytes + rank.reserved_hbm_bytes for rank in old.ranks]
    if (spec.ranks or ranks) != len(sizes) or len(set(sizes)) == 1:
        sizes = [min(sizes)]
    host = old.replicas.job_ranks_per_host if old.replicas else old.ranks_per_host
    return {
        "hbm_bytes": tuple(sizes) if spec.device in (None, device) and old.device != "cpu" else (),
        "ddr_bytes": min(rank.ddr_bytes + rank.reserved_ddr_bytes for rank in old.ranks),
        "ssd_bytes": min(rank.ssd_bytes for rank in old.ranks) or None,
        "ranks_per_host": None if host == min(ranks, device.ranks_per_host) else host,
    }


def _bandwidths(spec: JobSpec, saved: Conditions, device: Device, ranks: int) -> dict[str, float]:
    def was_given(name: str, rate: float) -> bool:
        preset = getattr(device.among(ranks), f"{name}_bandwidth", None)
        return not math.isclose(rate, preset) if preset else spec.device in (None, device)

    return {name: rate for name, rate in saved.bandwidths.items() if was_given(name, rate)}


def _rank_reserves(old: Problem, ranks: int) -> dict[int, int]:
    """Returns what the user added, without the reserves for the ids and the dense model."""
    tier, saved = device_tier(old.device), old.conditions or Conditions(1)
    others = saved.reserved_for_ids + dense_reserve_bytes(old)
    fixed = [
        max(0, fixed_reserve_bytes(old, rank) - others)
        if getattr(rank, f"{tier}_bytes")
        else AMPLE_BYTES  # All of it was reserved, and the file does not say how much more.
        for rank in old.ranks
    ]
    sizes = dict.fromkeys(range(ranks), min(fixed))
    for rank, size in enumerate(fixed):
        copies = old.replicas.members[:, rank].tolist() if old.replicas else [rank]
        sizes |= {one: size for one in copies if one < ranks}
    return {rank: size for rank, size in sizes.items() if size}


def _profile(spec: JobSpec, old: Problem, device: Device) -> str | None:
    if old.step_model is None or (name := old.step_model.profile) not in PRESETS:
        return None
    return (spec.device or device).profile if name == device.profile else name


def objective_of(spec: JobSpec, profile: MachineProfile | None) -> Objective:
    """Returns the earlier objective under the given goals. A limit replaces only its own goal's."""
    old = _still_wanted(spec, spec.earlier, bool(profile)) if spec.earlier else Objective()
    objective = objective_for_model(replace(old, **spec.goal_changes), profile)
    return replace(objective, limits={**old.limits, **objective.limits})


def _still_wanted(spec: JobSpec, old: Problem, has_profile: bool) -> Objective:
    """Returns the earlier objective, less what no longer goes with the job."""
    objective, changes = old.objective, spec.goal_changes
    limits = {n: most for n, most in objective.limits.items() if has_profile or n != STEP_TIME.name}
    objective = replace(objective, limits=limits)
    lacks_step = STEP_TIME.name in objective.goals and not has_profile
    if "minimize" in changes or lacks_step or objective.minimize in changes.get("then", ()):
        return replace(
            objective, minimize=Objective().minimize, then=None, tolerance=0.0, prefetch=False
        )
    return for_steps(objective) if has_profile and not old.step_model else objective


def tables_before(old: Problem, dims: Mapping[Key, int]) -> dict[Key, Table]:
    """Returns the earlier problem's table for each of the model's that it has, at any dim."""
    tables = {(table.module, table.name): table for table in old.tables}
    return {new: tables[key] for key, new in match_tables(dict.fromkeys(tables), dims).items()}


def tables_of(old: Problem) -> list[TableSpec]:
    """Returns a table list with the problem's tables, each kept to the kinds of option that it has.

    Their optimizers and traffic come with the problem's other settings.
    """

    def spec_of(table: Table, demand: Demand) -> TableSpec:
        features, size = max(1, demand.features), demand.batch_size
        kinds, kernels = (
            {getattr(one, n) for one in table.options} for n in ("sharding_type", "kernel")
        )
        if any("keep_training" in note for note in table.notes):  # That is a setting of its own.
            kinds, kernels = kinds | {"data_parallel"}, kernels | {"dense"}
        is_free = kinds >= {"table_wise", "row_wise"} and (
            kernels >= {"fused", "dense"} or kernels >= {"quant", "quant_uvm"}
        )
        caches = table.settings.get("key_value_params", {})
        virtual = VirtualSpec(table.settings.get(BUCKETS), *map(caches.get, VIRTUAL[2:]))
        is_float = old.is_serving and demand.element_bytes > 1  # Its columns are then its bytes.
        return TableSpec(
            table.name,
            table.rows,
            int(table.dim // demand.element_bytes) if is_float else table.dim,
            pooling=(demand.ids / (demand.bags or features * size),) * features,
            mode="sum" if demand.bags else "sequence",
            dtype={4: "fp32", 1: "int8", 0.5: "int4"}.get(demand.element_bytes, "fp16"),
            virtual=virtual if demand.live_row_bytes else None,
            sharding_types=() if is_free else tuple(sorted(kinds)),
            kernels=() if is_free else tuple(sorted(kernels)),
            module=table.module,
            bags=demand.bags / features / size or 1.0,
        )

    return [spec_of(table, table.demand) for table in old.tables if table.demand]


def optimizers_before(
    old: Problem, before: Mapping[Key, Table], keys: Iterable[Key]
) -> dict[Key, str | None]:
    """Names each table's earlier optimizer, if one was declared. A new table gets the commonest."""

    def name_of(table: Table) -> str | None:
        if table.demand and table.demand.frozen in ("table", "collection") and not old.is_serving:
            return "frozen"
        name = (
            OPTIMIZERS.get(table.demand.optimizer.lower().replace("_", ""))
            if table.demand
            else None
        )
        is_assumed = name == "sgd" and not declares_sgd(old)
        return None if is_assumed else name

    trained = Counter(name for name in map(name_of, old.tables) if name != "frozen")
    usual = next(iter(trained.most_common(1)), (None,))[0]
    return {key: name_of(before[key]) if key in before else usual for key in keys}


def traffic_before(own: TableTraffic, old: Table) -> TableTraffic:
    """Fills in what the earlier plan knew of a table's ids. Its pooling is the model's to say."""
    earlier = replace(old.demand.traffic, pooling_factors=()) if old.demand else NO_TRAFFIC
    if own == NO_TRAFFIC:
        return earlier
    if replace(own, live_rows=None) == NO_TRAFFIC:
        return replace(earlier, live_rows=own.live_rows)
    lacking = {name: getattr(earlier, name) for name in ("distinct_share", "live_rows")}
    return replace(own, **{name: one for name, one in lacking.items() if not getattr(own, name)})


def rules_after(old: Problem, given: PlacementRules, before: Mapping[Key, Table]) -> PlacementRules:
    """A flag replaces all earlier rules of its kind. Tables that have gone are left out of them."""
    names = {table.full_name: full_name(key) for key, table in before.items()}

    def now(name: str) -> str | None:
        return names.get(old.tables[old.index_of(name)].full_name)

    def carried(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {new: ranks for name, ranks in value.items() if (new := now(name))}
        if isinstance(value, tuple | list):
            groups = (list(filter(None, map(now, group))) for group in value)
            return [group for group in groups if group]
        return value

    return PlacementRules(
        **{name: vars(given)[name] or carried(value) for name, value in vars(old.rules).items()}
    )
