"""Plans for 2D parallelism: it tries each size of sharding group, and plans the best in full."""

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.hardware import bandwidths_of
from ilp_planner.adapter.read.inputs import one_group
from ilp_planner.adapter.read.tables import find_tables, is_served
from ilp_planner.adapter.synchronising import unsynchronised_optimizers
from ilp_planner.analysis.conflict import least_weight_bytes
from ilp_planner.analysis.what_if import Answer, roughly, what_if
from ilp_planner.costs.replicas import sync_by_bandwidths, sync_by_profile
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.pipeline import PlannedModel, plan_model
from ilp_planner.planning.pricing import (
    full_catalog,
    problem_of,
)
from ilp_planner.planning.request import Request, Saved
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
)
from ilp_planner.problem.goals import format_goal
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.rating import GroupRating, Rating, rate_result
from ilp_planner.problem.replicas import Grouping, Replicas, group_sizes
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import plural


def plan_groups(request: Request, grouping: Grouping, search: Search) -> PlannedModel:
    """`request` is for the whole job. A saved plan keeps its group size while that has a plan."""
    if request.enumerator is not None:
        raise InvalidInputError(
            "A user's own enumerator is tied to its topology, and each group size has another. "
            "Leave the enumerator out."
        )
    if is_served(find_tables(request.module, request.sharders, {}).values()):
        raise InvalidInputError(
            "Sharding groups are for training, and this model is quantized. Plan one copy of it. "
            "`size --inference` counts the copies."
        )
    if grouping.size is not None:
        return _in_full(_for_group(request, grouping, grouping.size), search)
    world, saved, tried = request.topology.world_size, request.saved, request
    if saved and request.previous is None:  # A size must have a plan that loads the checkpoints.
        tried = replace(request, previous=shardings_of(saved.plan))
    if saved and isinstance(saved.plan, PlanResult):
        old = saved.plan.problem.replicas
        if old and old.job_ranks == world:
            with suppress(NoPlanError):
                kept = _in_full(_for_group(request, grouping, old.group_size), search)
                if kept.result.problem == saved.plan.problem:
                    return kept
                better = _better_size(saved, kept.result, _try_sizes(tried, grouping, search)[1])
                return replace(kept, findings=(*kept.findings, *better))

    with search.log.phase("trying sizes"):
        trials, best = _try_sizes(tried, grouping, search)
    size, starts = (len(best.problem.ranks), [best.placements]) if best else (world, [])
    return _in_full(_for_group(request, grouping, size), search, starts, trials)


def _try_sizes(
    request: Request, grouping: Grouping, search: Search
) -> tuple[list[GroupRating], PlanResult | None]:
    """Gives each size a preliminary search, from the largest down, in half of any timeout."""
    world, deadline = request.topology.world_size, search.stop.deadline.part(0.5)
    ratings, results, weights = [], [], 0
    for size in reversed(group_sizes(world)):
        group = _for_group(request, grouping, size)
        if _total_bytes(group) < weights:
            trial = Answer(Rating(outcome="no_plan"))
        elif deadline.has_passed():
            trial = Answer(Rating(outcome="out_of_time"))
        else:
            search.log.report(f"trying groups of {size}", request.objective.minimize)
            stop = StoppingRule(search.stop.work * TUNING.preliminary_share, deadline)
            trial = what_if(partial(_problem_of, group), stop, options=roughly(search.options))
        ratings.append(_rated(group, trial))
        if trial.result:
            results.append(trial.result)
            weights = least_weight_bytes(trial.result.problem)
    return ratings, min(results, key=lambda result: cost_and_bound(result)[0], default=None)


def best_smaller_group(request: Request, stop: StoppingRule) -> Answer:
    """Halves the group for as long as that gains. Groups are synchronised after every step."""
    best, size = Answer(Rating(outcome="no_plan")), request.topology.world_size
    while size % 2 == 0 and not stop.deadline.has_passed():
        group = _for_group(request, Grouping(None, 1, False), size := size // 2)
        found = what_if(partial(_problem_of, group), stop.share_with_time())
        if found.result is None or (best.rating.cost or math.inf) <= (found.rating.cost or 0):
            break
        best = found
    return best


def _better_size(saved: Saved, kept: PlanResult, best: PlanResult | None) -> Iterator[str]:
    size = len(kept.problem.ranks)
    if best is None or len(best.problem.ranks) == size:
        return
    now, then = (cost_and_bound(result)[0] for result in (kept, best))
    if saved.is_stale(now, then):
        yield (
            f"The group size {size} in {saved.source} is kept, but it has gone stale. "
            f"Its {best.goal} is {format_goal(best.goal, now)}, where groups of "
            f"{len(best.problem.ranks)} have {format_goal(best.goal, then)}. To move on, give that "
            "as group_size."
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


def _problem_of(group: Request) -> Problem:
    catalog, is_copied = full_catalog(group), group.replicas and group.replicas.count > 1
    if is_copied and (fault := unsynchronised_optimizers(catalog.model)):
        raise InvalidInputError(fault)
    return problem_of(group, catalog)


def _rated(group: Request, trial: Answer) -> GroupRating:
    size, result = group.topology.world_size, trial.result
    return replace(trial.rating, name=plural(size, "rank"), goal=group.objective.minimize).extended(
        GroupRating,
        group_size=size,
        node_group_size=compat.host_size(group.topology),
        sync_ms=PlanLoads(result.problem, result.placements).sync_ms() if result else None,
    )


def _in_full(
    group: Request, search: Search, starts: Sequence[Plan] = (), trials: Sequence[GroupRating] = ()
) -> PlannedModel:
    planned = plan_model(group, search, starts)
    final = _rated(group, Answer(rate_result("", planned.result), planned.result))
    by_size = {trial.group_size: trial for trial in (*trials, final)}
    return replace(planned, groups=tuple(by_size[size] for size in sorted(by_size)))
