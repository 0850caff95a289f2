"""Holds a saved plan against the model and the devices that it is loaded for."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner.constants import POOLING_FACTOR
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import ParameterConstraints, Topology
from torchrec.distributed.types import get_tensor_size_bytes
from torchrec.types import DataType

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.building import build_topology, default_sharders
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.stand_ins import stand_in_model, stand_in_sharders
from ilp_planner.adapter.read.tables import Constraints, TableFacts, TableKey, find_tables
from ilp_planner.adapter.table_settings import restore_settings
from ilp_planner.costs.devices import Device
from ilp_planner.planning.layout import check_layout
from ilp_planner.planning.request import Request
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import OTHER_PATHS, Option, Plan, Problem, Table, device_tier
from ilp_planner.problem.errors import NoPlanError
from ilp_planner.problem.matching import match_tables
from ilp_planner.problem.priced_for import batch_size_of, has_old_count
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.variations import on_devices


def device_faults(problem: Problem, plan: Plan, topology: Topology) -> list[str]:
    saved = len(problem.ranks), problem.ranks_per_host, problem.device
    given = topology.world_size, compat.host_size(topology), topology.compute_device
    if saved != given:
        words = "{} ranks, {} to a host, on {}"
        return [f"it is for {words.format(*saved)}, and the topology is {words.format(*given)}"]
    return find_faults(_on_topology(problem, topology), plan)


def shape_faults(problem: Problem, tables: Mapping[TableKey, TableFacts]) -> list[str]:
    """A plan may list a module under its later paths too. The runtime reads only the first."""
    repeated = {path for table in tables.values() for path in table.other_paths}
    saved = {
        t.full_name: (t.rows, t.dim, 0 if t.demand and t.demand.live_row_bytes else t.weight_bytes)
        for t in problem.tables
        if t.module not in repeated
    }
    given = {
        table.full_name: (
            *table.weight.shape,
            0 if table.is_virtual else get_tensor_size_bytes(table.weight),
        )
        for table in tables.values()
    }

    def words(size: tuple[int, ...] | None) -> str:
        return "{:,} x {} in {:,} bytes".format(*size) if size else "absent"

    return [
        f"table {name} is {words(saved.get(name))} in the plan, "
        f"and {words(given.get(name))} in the model"
        for name in {**saved, **given}
        if saved.get(name) != given.get(name)
    ]


def at_paths_of(result: PlanResult, tables: Mapping[TableKey, TableFacts]) -> PlanResult:
    """Returns the result with its tables at the model's paths, where those differ.

    Its rules name the old paths, and were checked when it was loaded, so they are then left out.
    """
    problem = result.problem
    dims = {key: table.weight.shape[1] for key, table in tables.items()}
    keys = match_tables({(table.module, table.name): table.dim for table in problem.tables}, dims)
    if all(old == new for old, new in keys.items()):
        return result

    def moved(table: Table) -> Table:
        if (key := keys.get((table.module, table.name))) is None:
            return table
        settings = {**table.settings, OTHER_PATHS: list(tables[key].other_paths)}
        return replace(table, module=key[0], settings=settings)

    problem = replace(
        problem,
        tables=tuple(map(moved, problem.tables)),
        rules=PlacementRules(pool_ddr=problem.rules.pool_ddr),
        host_order=(),
        rising_hosts=(),
    )
    return replace(result, problem=problem)


def check_running(
    result: PlanResult,
    topology: Topology | None,
    module: nn.Module | None = None,
    sharders: Sequence[Any] | None = None,
    constraints: Constraints | None = None,
    batch_size: int | None = None,
    dense_optimizer: DenseOptimizer | None = None,
) -> tuple[list[str], list[str]]:
    """Returns the plan's faults under today's pooling, optimizer and caches, and any findings.

    The shapes are known to match. Without a module, plain collections stand in for it. Without
    sharders, only a step's buffers are counted again, and the rest is as it was saved.
    """
    problem, saved_batch = result.problem, batch_size_of(result.problem)
    is_old, has_steps = has_old_count(problem), _counts_steps(result)
    has_changed = is_old or batch_size not in (None, saved_batch)
    can_stand_in = has_steps and all(table.demand for table in problem.tables)
    if not problem.tables or (module is None and not (has_changed and can_stand_in)):
        return [], []
    model = stand_in_model(problem) if module is None else module
    pricing = sharders or _sharders_for(result)
    tables, conditions = find_tables(model, pricing, constraints or {}), problem.conditions
    saved = [(t, option) for t, option, _ in result.choices() if (t.module, t.name) in tables]
    request = Request(
        module=model,
        sharders=pricing,
        topology=topology or _topology_of(problem),
        batch_size=batch_size or saved_batch or 1,
        constraints={
            table.full_name: _constraint_for(table, option, tables[table.module, table.name])
            for table, option in saved
        },
        reservation=FixedPercentageStorageReservation(0),
        device=problem.device,
        traffic={t.full_name: t.demand.traffic for t, _ in saved if t.demand},
        dense_optimizer=dense_optimizer or (conditions and conditions.dense_optimizer) or None,
        replicas=problem.replicas,
    )
    base = _on_topology(problem, topology)
    try:
        layout = check_layout(result, base, request)
    except NoPlanError:  # The enumerator has no offer, since the constraints allow only the plan's.
        return ["the sharders do not offer all of its sharding types and kernels"], []
    if layout.plan is None:
        return layout.table_faults, []
    now = layout.problem
    if not (has_steps and sharders):
        pairs = zip(now.tables, result.choices(), strict=True)
        kept = (
            _as_saved(new, old, option, problem.device, has_steps, is_old)
            for new, (old, option, _) in pairs
        )
        now = replace(now, tables=tuple(kept), ranks=(now if has_steps else base).ranks)
    faults = layout.table_faults + find_faults(now, layout.plan)
    return faults, [] if module is None else layout.findings


def _sharders_for(result: PlanResult) -> list[Any]:
    """Returns TorchRec's sharders, made to offer whatever the plan has."""
    chosen = [option for _, option, _ in result.choices()]
    types, kernels = sorted({o.sharding_type for o in chosen}), sorted({o.kernel for o in chosen})
    sharders = [*default_sharders(), *stand_in_sharders(result.problem, torch.device("cpu"))]
    for sharder in sharders:
        sharder.sharding_types = lambda *_, **__: types
        sharder.compute_kernels = lambda *_, **__: kernels
    return sharders


def _as_saved(
    new: Table, old: Table, option: Option, device: str, has_steps: bool, is_old: bool
) -> Table:
    """Returns the table with its saved weights, state and caches, beside today's buffers.

    A sharder's `fused_params` decide those, and a file does not hold them. Today's count is taken
    where the model declares another optimizer, or an old file's has TorchRec's buffers in it.
    """
    (fresh,), field = new.options, f"{device_tier(device)}_bytes"
    optimizers = (old.demand.optimizer, "EXACT_SGD") if old.demand else ("EXACT_SGD",)
    is_declared_anew = new.demand and new.demand.optimizer not in optimizers
    has_stock_buffers = is_old and option.kernel in ("fused", "dense")
    if has_steps and (is_declared_anew or has_stock_buffers):
        return new
    # Equal counts spare a step for each shard. Traffic may have split the runs in another way.
    is_alike = [run.count for run in option.runs] == [run.count for run in fresh.runs]
    pairs = zip(*(one.runs if is_alike else one.shards() for one in (option, fresh)), strict=True)
    runs = []
    for run, now in pairs:
        size = getattr(run, field) + (now.buffer_bytes - run.buffer_bytes if has_steps else 0)
        count = run.count if is_alike else 1
        runs.append(replace(run, count=count, step=None, budget_loads=(), **{field: size}))
    return replace(new, options=(replace(fresh, runs=tuple(runs)),))


def _counts_steps(result: PlanResult) -> bool:
    """Whether it is a plan for training, with memory from TorchRec's estimators or from ours."""
    options = [option for _, option, _ in result.choices()]
    is_old = not (result.problem.conditions and result.problem.conditions.counts_peak)
    has_buffers = any(run.buffer_bytes for option in options for run in option.runs)
    return (is_old or has_buffers) and not any(o.kernel.startswith("quant") for o in options)


def _topology_of(problem: Problem) -> Topology:
    """Its capacities do not count, since the plan is held against the problem's own."""
    ranks, host = len(problem.ranks), problem.ranks_per_host
    topology = build_topology(Device(problem.device), ranks, host, [])
    return compat.resized(topology, ranks, problem.devices_per_node or host, host)


def _on_topology(problem: Problem, topology: Topology | None) -> Problem:
    if topology is None:
        return problem
    hbm, ddr, ssd = zip(*(compat.storage_bytes(d.storage) for d in topology.devices), strict=True)
    return on_devices(problem, hbm=hbm, ddr=ddr, ssd=ssd)


def _constraint_for(saved: Table, option: Option, facts: TableFacts) -> ParameterConstraints:
    """Allows only the saved option, with the saved ids unless the user's constraint gives some.

    A table that may take other options too is counted with the buffers for joining those.
    """
    given, demand = facts.constraint, saved.demand
    changes = restore_settings(saved.settings, given)
    if demand and demand.output_bytes == 2:
        changes.setdefault("output_dtype", DataType.FP16)
    if demand and given.pooling_factors == [POOLING_FACTOR] and not given.batch_sizes:
        features = max(1, len(getattr(facts.config, "feature_names", ())))
        known = demand.features or demand.bags / demand.batch_size or features
        bags = demand.bags or known * demand.batch_size
        changes["pooling_factors"] = [demand.ids / bags] * features
        changes["num_poolings"] = [bags / known / demand.batch_size] * features
    return replace(
        given,
        sharding_types=[option.sharding_type],
        compute_kernels=[option.kernel],
        min_partition=option.runs[0].columns or None,
        **changes,
    )
