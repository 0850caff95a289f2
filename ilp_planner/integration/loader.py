"""Hands saved plans to TorchRec, for a restart."""

import logging
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn
from torchrec.distributed.planner.planners import to_sharding_plan
from torchrec.distributed.planner.types import ShardingOption, Topology
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.storage import CACHED
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.hardware import within_devices
from ilp_planner.adapter.read.inputs import after_reservation
from ilp_planner.adapter.read.recomputed import check_recomputes
from ilp_planner.adapter.read.tables import Constraints, find_tables
from ilp_planner.adapter.table_settings import settings_of
from ilp_planner.adapter.write.saved import saved_options, saved_sharding_plan
from ilp_planner.files.saved import load_plan, save_plan
from ilp_planner.files.text import PathLike, check_writable, keep_copy
from ilp_planner.planning.loading import at_paths_of, check_running, device_faults, shape_faults
from ilp_planner.planning.request import Request, Saved
from ilp_planner.problem.data import is_virtual
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.priced_for import has_old_count, recomputed_in
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.settings import DEFAULT_RESTART_TOLERANCE
from ilp_planner.problem.validation import require_number
from ilp_planner.wording import format_list

logger = logging.getLogger("ilp_planner")
_ASSUMED_ADAM = " Its replicas count with Adam's state: if they have less, give dense_optimizer=."


def load_sharding_plan(
    path: PathLike,
    module: nn.Module | None = None,
    sharders: Sequence[Any] | None = None,
    topology: Topology | None = None,
    constraints: Constraints | None = None,
    *,
    dense_optimizer: DenseOptimizer | None = None,
) -> ShardingPlan:
    """Returns a saved plan as a `ShardingPlan`.

    It is refused if it does not fit the module or the topology, where those are given, or if the
    runtime would get the module wrong under it. Memory is a step's peak, whichever release saved
    it. With `sharders`, their optimizer and caches count. `constraints` supply what a file cannot
    hold, such as cache statistics. `dense_optimizer` is the planner's, for files that name none.
    """
    result, constraints = load_plan(path), constraints or {}
    if module is not None:
        tables = find_tables(module, sharders or get_default_sharders(), constraints)
        result = at_paths_of(result, tables)
        _refuse(path, shape_faults(result.problem, tables))
        check_recomputes(module, recomputed_in(result.problem), path)
    if topology is not None:
        topology = within_devices(topology)
        _refuse(path, device_faults(result.problem, result.placements, topology))
    if result.problem.device == "npu" and not hasattr(torch, "npu"):
        raise InvalidInputError(
            f"The plan in {path} is for NPUs. Load it where torch-npu is imported."
        )
    plan = saved_sharding_plan(result, constraints)
    faults, findings = check_running(
        result, topology, module, sharders, constraints, dense_optimizer=dense_optimizer
    )
    has_replicas = any(option.kernel == "dense" for _, option, _ in result.choices())
    is_assumed = has_old_count(result.problem) and has_replicas and not dense_optimizer
    _refuse(path, faults, _ASSUMED_ADAM if is_assumed else "")
    warn(*findings, *(_recomputing(path, result) if module is None else ()))
    warn(*_of_shard_model(path, result))
    return plan


def _recomputing(path: PathLike, result: PlanResult) -> Iterator[str]:
    """With no model at hand, it cannot be checked."""
    if points := recomputed_in(result.problem):
        yield (
            f"The plan in {path} fits only if the model has had "
            f"apply_checkpoints(model, {list(points)!r})."
        )


def _of_shard_model(path: PathLike, result: PlanResult) -> Iterator[str]:
    if result.job:
        yield (
            f"The plan in {path} is shard_model's, which also gives replicas their optimizers and "
            "keeps the order of outputs. DistributedModelParallel does neither, so to go on with "
            "that job, give its folder to shard_model."
        )


def _refuse(path: PathLike, faults: Sequence[str], advice: str = "") -> None:
    if faults:
        raise InvalidInputError(
            f"The plan in {path} does not fit: {format_list(faults, 4)}. Plan again.{advice}"
        )


class ILPPlanLoader(compat.PlanLoader):
    """Offers a saved plan to a planner, as `plan_loader=`. A missing file offers nothing.

    `ILPShardingPlanner` reuses the plan while it fits, also on other devices. It warns if a new
    plan would be faster by over `tolerance`, or if the objective has changed. Without an objective
    it keeps the saved goal. If the plan no longer fits, it makes one that loads the saved one's
    checkpoints and moves the fewest bytes, unless `previous` and an objective say otherwise.

    The stock planner finds a loaded plan's tables only at their saved paths. It also resets
    `CacheParams.reserved_memory`, so that unlike shards share a cache, and then this warns.

    Args:
        topology: For the stock planner, which does not check the plan against the devices.
        tolerance: The share of the goal that a new plan may give up, to move fewer bytes.
        save: Has `ILPShardingPlanner` write each new plan to `path`, for the next restart. The
            plan that it replaces is kept beside it, as `plan.replaced-1.json` and so on. A file
            that has none of the model's tables is an error, and is left as it is.
    """

    def __init__(
        self,
        path: PathLike,
        topology: Topology | None = None,
        *,
        tolerance: float = DEFAULT_RESTART_TOLERANCE,
        save: bool = False,
    ) -> None:
        require_number("tolerance", tolerance)
        self.path, self._planned_for = path, topology
        self._moves_tolerance, self._saves = tolerance, save

    def load(self) -> dict[int, ShardingOption] | None:
        result, topology = _saved_result(self.path), self._planned_for
        if result is None:
            return None
        topology = topology and within_devices(topology)
        if topology and device_faults(result.problem, result.placements, topology):
            return None
        planner = compat.calling_planner()
        batch_size = planner and compat.planner_state(planner).batch_size
        if faults := check_running(result, topology, batch_size=batch_size)[0]:
            logger.warning("The plan in %s does not fit: %s.", self.path, format_list(faults, 3))
            return None
        _check_virtual_tables(self.path, result, planner)
        warn(*self._review(result))
        options = saved_options(result, {})
        for table, option in zip(result.problem.tables, tuple(options), strict=True):
            options += [compat.at_path(option, path) for path in table.other_paths]
        return {option.storage_hash(): option for option in options}

    def _review(self, result: PlanResult) -> Iterator[str]:
        """Finds what the stock planner leaves unchecked, or undoes."""
        yield from _recomputing(self.path, result)
        yield from _of_shard_model(self.path, result)
        if self._planned_for is None:
            yield (
                f"The plan in {self.path} is not checked against the devices. Give ILPPlanLoader "
                "the topology, or use ILPShardingPlanner."
            )
        if _has_unlike_caches(result):
            yield (
                f"The plan in {self.path} keeps caches of different widths or load factors apart. "
                "The stock planner drops that, and they then take more HBM than was planned. Use "
                "ILPShardingPlanner or load_sharding_plan."
            )

    def plan_context_hash(self) -> None:
        """TorchRec's hash rounds capacities to 100 GB, so it is not relied on."""

    def get_plan_id(self) -> str:
        return os.fspath(self.path)


def _check_virtual_tables(path: PathLike, result: PlanResult, planner: Any) -> None:
    """The stock planner takes a loaded table's kernel and caches from its own constraints."""
    constraints = (planner and compat.planner_state(planner).constraints) or {}
    for table, option, _ in result.choices() if planner else ():
        given, caches = constraints.get(table.name), table.settings.get("key_value_params")
        is_named = given and option.kernel in (given.compute_kernels or ())
        if is_virtual(option.kernel) and not (
            is_named and settings_of(given).get("key_value_params") == caches
        ):
            raise InvalidInputError(
                f"In {path}, table {table.full_name} has the {option.kernel} kernel and the "
                f"KeyValueParams {caches}. The stock planner keeps those only if its constraints "
                "have them too. Use ILPShardingPlanner or load_sharding_plan."
            )


def _has_unlike_caches(result: PlanResult) -> bool:
    caches = {
        (table.module, option.sharding_type, option.runs[0].columns, option.cache_factor)
        for table, option, _ in result.choices()
        if option.kernel == CACHED
    }
    return len(caches) > len({cache[:2] for cache in caches})


def _saved_result(path: PathLike) -> PlanResult | None:
    return load_plan(path) if os.path.exists(path) else None


def offered_by(planner: Any, request: Request) -> Saved | None:
    """Returns what a planner's `plan_loader` offers. Our own loader's plan comes with its bound."""
    loader = planner.plan_loader
    if isinstance(loader, ILPPlanLoader):
        if loader._saves:
            check_writable(loader.path)
        result = _saved_result(loader.path)
        if result is None:
            return None
        warn(*(() if request.by_shard_model else _of_shard_model(loader.path, result)))
        return Saved(result, os.fspath(loader.path), loader._moves_tolerance, loader._saves)
    if loader is not None:
        after_reservation(request)  # TorchRec's hash covers what the reservation leaves.
        compat.check_context_hash(planner)
    options = loader and loader.load()
    if not options:
        return None
    return Saved(to_sharding_plan(list(options.values()), request.topology), type(loader).__name__)


def save_for_restart(planner: Any, result: PlanResult) -> None:
    loader = planner.plan_loader
    if isinstance(loader, ILPPlanLoader) and loader._saves and result.placements:
        if kept := keep_copy(loader.path):
            logger.warning("The plan that was in %s is kept as %s.", loader.path, kept)
        save_plan(result, loader.path)
