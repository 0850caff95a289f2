"""Plans for 2D parallelism: it tries each size of sharding group, and plans the best in full."""

import copy
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import compat, runtime
from ilp_planner.adapter.read.hardware import bandwidths_of
from ilp_planner.adapter.read.inputs import one_group
from ilp_planner.adapter.read.model import Model
from ilp_planner.analysis.conflict import least_weight_bytes
from ilp_planner.costs.replicas import sync_by_bandwidths, sync_by_profile
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.pricing import (
    full_catalog,
    problem_of,
)
from ilp_planner.planning.request import NO_HOOKS, Hooks, Request, Saved
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    OutOfTimeError,
    PlanningWarning,
)
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import GroupRating, Rating, rate_result
from ilp_planner.problem.replicas import Replicas, group_sizes
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.problem.variations import first_goal_only
from ilp_planner.problem.wording import format_list, plural
from ilp_planner.report import grids, text
from ilp_planner.solver.search import check, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule

_SYNCHRONISED_OPTIMIZERS = ("EXACT_SGD", "NONE", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD")
"""`DMPCollection` reads each table's optimizer state as `sum`, and these have that or none."""


@dataclass(frozen=True)
class Grouping:
    """What is asked of the sharding groups. Without a `size`, the best one is chosen."""

    size: int | None = None
    sync_every: int = 1
    contiguous: bool = False


@dataclass(frozen=True, repr=False)
class Plan2D:
    """The plan of one sharding group, which every group follows.

    Attributes:
        node_group_size: The ranks of a group that share a host.
        sync_ms: A step's share of the time to synchronise the groups.
        trials: The best plan found for each group size, the smallest first.
    """

    group_size: int
    node_group_size: int
    sync_ms: float
    plan: ShardingPlan
    result: PlanResult
    trials: tuple[GroupRating, ...]

    @property
    def arguments(self) -> dict[str, Any]:
        """`DMPCollection`'s keywords. The plan is a copy, since that changes it in place."""
        replicas = self.result.problem.replicas
        assert replicas
        # Two paths to one module must not share entries, or their ranks would be mapped twice.
        entries = {path: copy.deepcopy(module) for path, module in self.plan.plan.items()}
        plan = copy.copy(self.plan)
        plan.plan = entries
        return {
            "plan": plan,
            "world_size": replicas.job_ranks,
            "sharding_group_size": self.group_size,
            "node_group_size": self.node_group_size,
            "use_inter_host_allreduce": replicas.contiguous,
        }

    def __repr__(self) -> str:
        table = text.as_string(grids.groups(self.trials))
        return f"{table}{text.chosen_group(self.result, self.trials)}\n{self.result!r}"


def plan_groups(
    request: Request, grouping: Grouping, search: Search, hooks: Hooks = NO_HOOKS
) -> Plan2D:
    """`request` is for the whole job. A saved plan keeps its group size while that has a plan."""
    if request.enumerator is not None:
        raise InvalidInputError(
            "A user's own enumerator is tied to its topology, and each group size has another. "
            "Leave the enumerator out."
        )
    world, saved = request.topology.world_size, hooks.load_saved()
    if grouping.size is not None:
        return _in_full(_for_group(request, grouping, grouping.size), search, hooks, ())
    tried = request
    if saved and request.previous is None:  # A size must have a plan that loads the checkpoints.
        tried = replace(request, previous=shardings_of(saved.plan))
    if saved and isinstance(saved.plan, PlanResult):
        old = saved.plan.problem.replicas
        if old and old.job_ranks == world:
            with suppress(NoPlanError):
                kept = _in_full(_for_group(request, grouping, old.group_size), search, hooks, ())
                if kept.result.problem != saved.plan.problem:
                    _warn_of_better_size(saved, kept, _try_sizes(tried, grouping, search)[1])
                return kept

    with search.log.phase("trying sizes"):
        trials, best = _try_sizes(tried, grouping, search)
    hooks = replace(hooks, starts=[best.placements] if best else ())
    size = len(best.problem.ranks) if best else world
    return _in_full(_for_group(request, grouping, size), search, hooks, trials)


def _try_sizes(
    request: Request, grouping: Grouping, search: Search
) -> tuple[list[GroupRating], PlanResult | None]:
    """Gives each size a preliminary search, from the largest down, in half of any timeout."""
    world, deadline = request.topology.world_size, search.stop.deadline.part(0.5)
    groups = {size: _for_group(request, grouping, size) for size in reversed(group_sizes(world))}
    ratings, results = dict[int, Rating](), dict[int, PlanResult]()

    def cost(size: int) -> float:
        return cost_and_bound(results[size])[0]

    for size, group in groups.items():
        if size not in ratings:
            search.log.report(f"trying groups of {size}", request.objective.minimize)
            stop = StoppingRule(search.stop.work * TUNING.preliminary_share, deadline)
            ratings[size], result = _try(group, Search(stop, search.options), size == world)
            results |= {size: result} if result else {}
            weights = least_weight_bytes(result.problem) if result else 0
            too_small = (n for n in groups if n < size and _total_bytes(groups[n]) < weights)
            ratings |= dict.fromkeys(too_small, Rating(outcome="no_plan"))
    search.stop.deadline.cut_short |= deadline.cut_short
    trials = [_rated(group, ratings[size], results.get(size)) for size, group in groups.items()]
    return trials, results[min(results, key=cost)] if results else None


def _warn_of_better_size(saved: Saved, kept: Plan2D, best: PlanResult | None) -> None:
    if best is None or len(best.problem.ranks) == kept.group_size:
        return
    now, then = (cost_and_bound(result)[0] for result in (kept.result, best))
    if saved.is_stale(now, then):
        warnings.warn(
            f"The group size {kept.group_size} in {saved.source} is kept, but it has gone stale. "
            f"Its {best.goal} is {format_goal(best.goal, now)}, where groups of "
            f"{len(best.problem.ranks)} have {format_goal(best.goal, then)}. To move on, give that "
            "as group_size.",
            PlanningWarning,
            stacklevel=5,
        )


def _for_group(request: Request, grouping: Grouping, size: int) -> Request:
    job = request.topology
    replicas = Replicas(
        job.world_size, compat.host_size(job), size, grouping.contiguous, grouping.sync_every
    )
    rates = bandwidths_of(job)
    links = (rates[name] / 1000 for name in ("intra_host", "inter_host", "hbm_to_ddr"))
    replicas = sync_by_bandwidths(replicas, *links)
    if request.profile:
        replicas = sync_by_profile(replicas, request.profile)
    return replace(request, topology=one_group(job, replicas), replicas=replicas, job=job)


def _total_bytes(group: Request) -> int:
    """Counts HBM and DDR."""
    return sum(device.storage.hbm + device.storage.ddr for device in group.topology.devices)


def _try(group: Request, search: Search, is_whole: bool) -> tuple[Rating, PlanResult | None]:
    if search.stop.deadline.has_passed():
        return Rating(outcome="out_of_time"), None
    try:
        catalog = full_catalog(group)
        if not is_whole and (fault := _unsynchronised_optimizers(catalog.model)):
            return Rating(outcome="no_plan", faults=(fault,)), None
        problem = first_goal_only(problem_of(group, catalog))
        result = check(find_plan(problem, search, gap=TUNING.preliminary_gap), search)
    except OutOfTimeError:
        return Rating(outcome="out_of_time"), None
    except NoPlanError:
        return Rating(outcome="no_plan"), None
    except InvalidInputError as error:  # For example, a rule names a rank that this size lacks.
        if is_whole:
            raise
        return Rating(outcome="no_plan", faults=(str(error),)), None
    return rate_result("", result), result


def _rated(group: Request, rating: Rating, result: PlanResult | None) -> GroupRating:
    size = group.topology.world_size
    return replace(rating, name=plural(size, "rank"), goal=group.objective.minimize).extended(
        GroupRating,
        group_size=size,
        node_group_size=compat.host_size(group.topology),
        sync_ms=PlanLoads(result.problem, result.placements).sync_ms() if result else None,
    )


def _in_full(group: Request, search: Search, hooks: Hooks, trials: Sequence[GroupRating]) -> Plan2D:
    planned = plan_model(group, search, hooks, cuts_pricing=not hooks.starts)
    _warn_of_synchronising(planned.catalog.model)
    final = _rated(group, rate_result("", planned.result), planned.result)
    by_size = {trial.group_size: trial for trial in (*trials, final)}
    return Plan2D(
        final.group_size,
        final.node_group_size,
        final.sync_ms or 0.0,
        planned.plan,
        planned.result,
        tuple(by_size[size] for size in sorted(by_size)),
    )


def _unsynchronised_optimizers(model: Model) -> str | None:
    if names := {table.optimizer.name for table in model.tables} - set(_SYNCHRONISED_OPTIMIZERS):
        return (
            f"DMPCollection cannot synchronise the state of {format_list(sorted(names))} in fused "
            "tables, and fails when it is built. Use SGD, Adagrad or row-wise Adagrad for them."
        )
    return None


def _warn_of_synchronising(model: Model) -> None:
    """What `sync()` fails on, it fails on with one group too."""
    if fault := _unsynchronised_optimizers(model):
        warnings.warn(fault, PlanningWarning, stacklevel=5)
    if names := [t.facts.full_name for t in model.tables if runtime.fails_in_sync(t.facts)]:
        warnings.warn(
            f"DMPCollection.sync() raises on the managed collision of {format_list(names)}, so all "
            "ranks are one group. Do not call it, or give this plan to DistributedModelParallel.",
            PlanningWarning,
            stacklevel=5,
        )
