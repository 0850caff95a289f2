"""The drop-in replacement for TorchRec's `EmbeddingShardingPlanner`."""

import logging
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, stats
from torchrec.distributed.planner.perf_models import NoopPerfModel, NoopStorageModel
from torchrec.distributed.planner.storage_reservations import InferenceStorageReservation
from torchrec.distributed.planner.types import (
    ParameterConstraints,
    PlannerError,
    ShardingOption,
    Topology,
)
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.own_times import ShardTime
from ilp_planner.adapter.read import ascend
from ilp_planner.adapter.read.demand import Traffic
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer
from ilp_planner.adapter.read.hardware import device_bytes_by_rank, within_devices
from ilp_planner.adapter.read.tables import constraints_by_name, find_tables, is_served
from ilp_planner.adapter.write.attached import attach_profile
from ilp_planner.adapter.write.options import search_space
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.text import PathLike
from ilp_planner.integration.arguments import checked_settings
from ilp_planner.integration.collective import on_first_rank
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.loader import offered_by, save_for_restart
from ilp_planner.planning.evaluation import evaluate
from ilp_planner.planning.pipeline import PlannedModel, plan_model
from ilp_planner.planning.request import Request, read_previous, search_for
from ilp_planner.planning.solving import problem_to_search
from ilp_planner.problem.budgets import Budget
from ilp_planner.problem.data import Problem
from ilp_planner.problem.diff import Shardings
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.goals import GOALS, MAX_RANK, PEAK_HBM
from ilp_planner.problem.rating import Rating
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import (
    Objective,
    SearchSpace,
    SolverOptions,
    objective_for_model,
)
from ilp_planner.problem.validation import require_whole, typed
from ilp_planner.solver.progress import ProgressCallback
from ilp_planner.wording import format_list


class ILPShardingPlanner(EmbeddingShardingPlanner):
    """Finds a sharding plan, and proves how far it can be from the best.

    The positional arguments are `EmbeddingShardingPlanner`'s, in the same order.

    Every failure is a `PlannerError`, whose `__cause__` is a `PlanningError`. Where no plan exists,
    `error.diagnosis` has the conflict and the fixes. Its `error_type` is `INSUFFICIENT_STORAGE` if
    the tables exceed the whole cluster, and otherwise `STRICT_CONSTRAINTS`.

    Args:
        topology: Without one, TorchRec's default hardware is assumed, with a warning.
        enumerator: Yours is called as it is, and prices every shard. Without one, each distinct
            shard is priced once, which is much faster. Placeholder shards, such as the 1 x 1 ones
            of NVIDIA's DynamicEmb, are placed at their stated prices.
        storage_reservation: For the dense model, the CUDA context and NCCL.
        proposer: It supplies a starting plan, and options that it invents join the search.
        partitioner: It places that starting plan.
        performance_model: `NoopPerfModel` means the goal `max_rank`, and `NoopStorageModel`
            `peak_hbm`. Others are refused.
        stats: The default ones are skipped unless their logger is at INFO.
        constraints: A key is a table's name, or its full name such as `ebc.user`, which comes
            first. With your own `enumerator` or the plug-ins, a full name is an error. So is a key
            that misses a table only by case or outer spaces. Other unknown keys get a warning.
        callbacks: What they return is priced and checked again.
        timeout_seconds: A deadline for all of `plan()`. Without one, no clock is read.
        plan_loader: Its plan is reused if it still fits, and is otherwise the start of a new one.
            The context hash of a loader other than `ILPPlanLoader` must match, as with stock.
        objective: What to minimise. The default is `step_time` with a profile, and otherwise
            `critical_path`.
        search: Options beyond the enumerator's.
        rules: Where tables may go.
        budgets: Linear constraints of your own.
        solver: The gap to prove, the work, the seed, and whether the search must repeat exactly.
        previous: A `PlanResult`, a `ShardingPlan` or a plan file, to count `moved_bytes` from.
            A table is found at its path, or else by its name and dim where those are unique.
        keep_checkpoints: With `previous`, allow only plans that load its optimizer checkpoints.
        on_progress: Called with a `Progress` as the search goes on.
        ascend_range: Keep to what Rec SDK Torch documents. The default is to do so on `npu`.
        profile: A `MachineProfile`, its file, or a preset such as `h100`, to price real steps by.
        traffic: A `TableTraffic` under each table's name, as from `traffic_from_batches`.
        keep_training: Do not replicate a table whose optimizer is declared, or split it by columns
            if that optimizer reads whole rows, since either changes what it learns.
        dense_optimizer: What trains replicated tables: a name such as `sgd`, or what builds one
            from a list of parameters. Its state is counted, and by default Adam's.
        cost_model: A function that is shown each shard, and returns its time in milliseconds.

    Attributes:
        result: The `PlanResult` of the last plan.
    """

    def __init__(
        self,
        topology: Topology | None = None,
        batch_size: int | None = None,
        enumerator: Any = None,
        storage_reservation: Any = None,
        proposer: Any = None,
        partitioner: Any = None,
        performance_model: Any = None,
        stats: Any = None,
        constraints: dict[str, ParameterConstraints] | None = None,
        debug: bool = True,
        callbacks: list[Callable[[list[ShardingOption]], list[ShardingOption]]] | None = None,
        timeout_seconds: float | None = None,
        plan_loader: Any = None,
        *,
        objective: Objective | None = None,
        search: SearchSpace | None = None,
        rules: PlacementRules | None = None,
        budgets: Sequence[Budget] = (),
        solver: SolverOptions | None = None,
        previous: PlanResult | ShardingPlan | PathLike | Shardings | None = None,
        keep_checkpoints: bool = True,
        on_progress: ProgressCallback | None = None,
        ascend_range: bool | None = None,
        profile: ProfileLike | None = None,
        traffic: Traffic | None = None,
        keep_training: bool = True,
        dense_optimizer: DenseOptimizer | None = None,
        cost_model: ShardTime | None = None,
    ) -> None:
        stock = {
            "topology": topology,
            "batch_size": batch_size,
            "enumerator": enumerator,
            "storage_reservation": storage_reservation,
            "proposer": proposer,
            "partitioner": partitioner,
            "performance_model": performance_model,
            "stats": stats,
            "constraints": constraints,
            "debug": debug,
            "callbacks": callbacks,
        }
        with as_planner_errors():
            settings = checked_settings(
                *(timeout_seconds, objective, rules, solver, profile, traffic),
                space=typed("search", search, SearchSpace) or SearchSpace(),
                budgets=[typed("Each of budgets", one, Budget) for one in budgets],
                keep_checkpoints=keep_checkpoints,
                keeps_saved_goal=all(x is None for x in (objective, performance_model, profile)),
                on_progress=on_progress,
                keep_training=keep_training,
                dense_optimizer=dense_optimizer,
                cost_model=cost_model,
            )
            if not (cost_model is None or callable(cost_model)):
                raise InvalidInputError(
                    f"cost_model must be a function of a shard, and is {cost_model!r}."
                )
            objective = _objective_of(settings.objective, performance_model)
            if topology is None:
                _warn_of_default_hardware()
            super().__init__(**stock)
            topology = compat.planner_state(self).topology
            on_npu = topology.compute_device == "npu"
            self._settings = replace(
                settings,
                objective=objective_for_model(objective, settings.profile),
                previous=read_previous(previous, objective),
                ascend_range=on_npu if ascend_range is None else ascend_range,
            )
            if self._settings.ascend_range:
                ascend.check_arguments({**stock, "topology": topology}, settings.space)
            require_whole("batch_size", 1 if batch_size is None else batch_size, low=1)
        compat.warn_if_untested()
        compat.record_timeout(self, timeout_seconds)
        self.plan_loader = plan_loader
        self._given = {name for name, value in stock.items() if value is not None}
        if enumerator is None:
            compat.enumerate_on_demand(self)
        self._device_bytes: Sequence[int | None] = ()
        self._planned: PlannedModel | None = None
        self.result: PlanResult | None = None

    def plan(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> ShardingPlan:
        """Plans on this process alone, and sets `result`. Every failure is a `PlannerError`."""
        self.result = self._planned = None
        compat.record_plan(self, None)
        with as_planner_errors():
            request = request_to_plan(self, module, sharders)
            planned = plan_model(request, search_for(request))
            self.result = deliver(self, planned)
        return planned.plan

    def collective_plan(
        self,
        module: nn.Module,
        sharders: Sequence[Any] | None = None,
        pg: dist.ProcessGroup | None = None,
    ) -> ShardingPlan:
        """Plans on the group's first rank. Every rank gets the plan and `result`, or the error.

        The others wait in the group's store, so planning may outlast NCCL's timeout.
        """
        if pg is None and not dist.is_initialized():
            raise PlannerError(
                "collective_plan needs a process group. Call torch.distributed.init_process_group "
                "first, or use plan() on a single process."
            )
        self.result, pg = None, pg or dist.group.WORLD
        read_devices(self, pg)
        plan, self.result = on_first_rank(lambda: (self.plan(module, sharders), self.result), pg)
        return plan

    def evaluate(
        self, plan: ShardingPlan, module: nn.Module, sharders: Sequence[Any] | None = None
    ) -> Rating:
        """Rates any plan: its estimates, what it breaks, and its distance from our bound.

        If tables have grown since, that is a fault, and the figures are of the same layout at the
        new sizes. A plan that changes training is outside what the bound covers, and has no gap.
        """
        with as_planner_errors():
            request = request_of(self, module, sharders)
            rating, findings = evaluate(request, plan, search_for(request), self.result)
        warn(*findings)
        return rating

    def build_problem(self, module: nn.Module, sharders: Sequence[Any] | None = None) -> Problem:
        """Returns the priced options that `plan` would search, for `solve` or `save_problem`."""
        with as_planner_errors():
            return problem_to_search(request_of(self, module, sharders))

    def get_selected_options(self) -> list[ShardingOption]:
        """Returns the placed options of the last plan that was made on this process."""
        return self._planned.options if self._planned else []

    def get_search_space(self) -> list[ShardingOption] | None:
        """Returns every option that the last plan was chosen from. They are built on each call."""
        if self._planned is None:
            return None
        return search_space(self._planned.catalog, self._planned.result.problem)


def read_devices(planner: ILPShardingPlanner, pg: Any) -> None:
    """Tells the planner each rank's real memory. Every rank of the group calls this."""
    planner._device_bytes = device_bytes_by_rank(compat.planner_state(planner).topology, pg)


def request_of(
    planner: ILPShardingPlanner, module: nn.Module, sharders: Sequence[Any] | None
) -> Request:
    """Returns the planner's arguments and this model, as the pipeline takes them."""
    stock = compat.planner_state(planner)
    sharders = get_default_sharders() if sharders is None else sharders
    reservation = stock.storage_reservation
    if "storage_reservation" not in planner._given and is_served(
        find_tables(module, sharders, {}).values()
    ):
        reservation = InferenceStorageReservation(compat.reserved_share(reservation))
    return Request(
        **vars(planner._settings),
        module=module,
        sharders=sharders,
        topology=within_devices(stock.topology, planner._device_bytes),
        batch_size=stock.batch_size,
        constraints=stock.constraints or {},
        enumerator=stock.enumerator if "enumerator" in planner._given else None,
        reservation=reservation,
        proposers=stock.proposers if planner._given & {"proposer", "partitioner"} else (),
        partitioner=stock.partitioner,
        callbacks=stock.callbacks,
    )


def request_to_plan(
    planner: ILPShardingPlanner, module: nn.Module, sharders: Sequence[Any] | None
) -> Request:
    """Returns the request with the plan that the planner's loader offers."""
    request = request_of(planner, module, sharders)
    compat.record_model(planner, request.module, request.sharders)
    return replace(request, saved=offered_by(planner, request))


def deliver(planner: ILPShardingPlanner, planned: PlannedModel) -> PlanResult:
    """Warns of the findings, logs the statistics, and saves the plan for a restart."""
    warn(*planned.findings)
    attach_profile(planned.plan, planned.request.profile)
    result, start = planned.result, time.perf_counter()
    plans_found = max(1, len({(step.goal, step.best) for step in result.history if step.best}))
    planner._planned = planned  # The statistics may ask the planner about its plan.
    compat.record_plan(planner, planned.options, plans_found)
    # The default statistics are slow, and do nothing but log.
    is_logged = logging.getLogger(stats.__name__).isEnabledFor(logging.INFO)
    if planned.options and (is_logged or "stats" in planner._given):
        _log_stats(planner, planned, plans_found)
    phases = {**result.phase_seconds, "stats": time.perf_counter() - start}
    result = replace(result, phase_seconds=phases)
    # The file of a reused plan stays as it is, so that every restart finds what has changed since.
    if not planned.is_reused:
        save_for_restart(planner, result)
    return result


def _log_stats(planner: ILPShardingPlanner, planned: PlannedModel, plans_found: int) -> None:
    request, stock = planned.request, compat.planner_state(planner)
    tables = planned.catalog.model.facts.values()
    for reporter in stock.stats:
        compat.call_with_known(
            reporter.log,
            sharding_plan=planned.plan,
            topology=request.topology,
            batch_size=request.batch_size,
            storage_reservation=request.reservation,
            num_proposals=plans_found,
            num_plans=plans_found,
            run_time=planned.result.history[-1].seconds,
            best_plan=planned.options,
            constraints=stock.constraints and constraints_by_name(tables),
            sharders=list(request.sharders),
            enumerator=planned.catalog.model.enumerator,
            debug=stock.debug,
            debug_stats=compat.debug_stats(type(planner).__name__, request.timeout_seconds),
        )


def _objective_of(objective: Objective, performance_model: Any) -> Objective:
    goals = {NoopPerfModel: MAX_RANK.name, NoopStorageModel: PEAK_HBM.name}
    if performance_model is None:
        return objective
    rate = getattr(type(performance_model), "rate", None)
    goal = next((goal for kind, goal in goals.items() if rate is kind.rate), None)
    if goal is None:
        raise InvalidInputError(
            f"The planner cannot express the performance_model {type(performance_model).__name__}. "
            f"Say what to minimise with objective=Objective(...): one of {format_list(GOALS)}."
        )
    if objective.states_goal and objective.minimize != goal:
        raise InvalidInputError(
            f"performance_model means {goal}, and the Objective minimises {objective.minimize}. "
            "Give only the Objective."
        )
    return replace(objective, minimize=goal)


def _warn_of_default_hardware() -> None:
    if not dist.is_initialized():
        raise InvalidInputError(
            "Give a topology, or call torch.distributed.init_process_group first."
        )
    warn(
        "No topology was given, so TorchRec's default hardware is assumed: 32 GiB of HBM and "
        "128 GiB of DDR a rank. Pass topology=detect_topology() to plan for the real devices."
    )
