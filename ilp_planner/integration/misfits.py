"""Says where a saved plan does not suit the model or the devices that it is loaded for."""

from collections.abc import Mapping
from dataclasses import replace

from torchrec.distributed.planner.types import Topology
from torchrec.distributed.types import ShardingPlan, get_tensor_size_bytes

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.price.recount import recounted, saved_tables_in
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.adapter.risks import warn_of_other_training
from ilp_planner.problem.assumptions import batch_size_of, has_old_count
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import OTHER_PATHS, Placement, Plan, Problem, Table
from ilp_planner.problem.matching import match_tables
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.variations import on_devices


def device_misfits(problem: Problem, plan: Plan, topology: Topology) -> list[str]:
    saved = len(problem.ranks), problem.ranks_per_host, problem.device
    given = topology.world_size, compat.host_size(topology), topology.compute_device
    if saved != given:
        words = "{} ranks, {} to a host, on {}"
        return [f"it is for {words.format(*saved)}, and the topology is {words.format(*given)}"]
    hbm, ddr, ssd = zip(*(compat.storage_bytes(d.storage) for d in topology.devices), strict=True)
    return find_faults(on_devices(problem, hbm=hbm, ddr=ddr, ssd=ssd), plan)


def model_misfits(problem: Problem, tables: Mapping[TableKey, TableFacts]) -> list[str]:
    """A plan may list a module under its later paths too. The runtime reads only the first."""
    repeated = {path for table in tables.values() for path in table.other_paths}
    saved = {
        t.full_name: (t.rows, t.dim, t.weight_bytes)
        for t in problem.tables
        if t.module not in repeated
    }
    given = {
        table.full_name: (*table.weight.shape, get_tensor_size_bytes(table.weight))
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


def faults_in_running(
    result: PlanResult,
    plan: ShardingPlan | None,
    topology: Topology | None,
    tables: Mapping[TableKey, TableFacts] | None = None,
    has_sharders: bool = False,
    batch_size: int | None = None,
    dense_optimizer: DenseOptimizer | None = None,
) -> list[str]:
    """Returns the runtime rules that the plan breaks for these tables, and the memory it lacks.

    The shapes are known to match. The pooling, the optimizer or the caches may have changed.
    """
    is_same_batch = batch_size in (None, batch_size_of(result.problem))
    if tables is None and is_same_batch and not has_old_count(result.problem):
        return []
    now = saved_tables_in(result, plan, tables, batch_size, dense_optimizer)
    warn_of_other_training(now, result)
    problem, faults = recounted(result, now, plan if has_sharders else None), []
    changed = list(problem.tables)
    for index, table in enumerate(now if tables else ()):
        if table is not None:
            (option,) = changed[index].options
            reasons = runtime.refusals(table, option, problem.device)
            faults += [f"table {table.facts.full_name}: {reason}" for reason in reasons]
            option = replace(option, agrees=(), needs=None, provides=None)
            tied = runtime.with_ties(table, option, problem.device)
            changed[index] = replace(changed[index], options=(tied,))
    problem = replace(problem, tables=tuple(changed))
    placements = tuple(Placement(0, at.ranks) for at in result.placements)
    if topology is None:
        return faults + find_faults(problem, placements)
    return faults + device_misfits(problem, placements, topology)
