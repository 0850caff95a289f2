"""Finds what the user should know of a plan. Whoever hands the plan over warns of these."""

from collections.abc import Iterator

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.adapter.read import validation
from ilp_planner.adapter.risks import risks_of
from ilp_planner.adapter.synchronising import failures_in_sync
from ilp_planner.analysis.repricing import doubts_of
from ilp_planner.planning.dedup import gain_of_dedup
from ilp_planner.planning.parameters import TUNING
from ilp_planner.planning.replanning import lost_checkpoints
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import chosen_kernels
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.live_rows import room_in_words
from ilp_planner.problem.result import PlanResult, cost_and_bound
from ilp_planner.solver.stopping import Deadline
from ilp_planner.wording import format_list


def review(request: Request, catalog: Catalog, result: PlanResult, deadline: Deadline) -> list[str]:
    model, kernels = catalog.model, chosen_kernels(result.problem, result.placements)
    return [
        *validation.stray_constraints(request.constraints, model.facts),
        *(() if request.by_shard_model else validation.default_pooling(model.facts)),
        *validation.other_pooling({table.facts.full_name: table.demand for table in model.tables}),
        *lost_checkpoints(request.previous or {}, model),
        *risks_of(model, result),
        *(failures_in_sync(model) if request.replicas else ()),
        *doubts_of(request.profile, result.problem, kernels, model.device),
        *(_short_timeout(catalog, result, request, deadline) if deadline.cut_short else ()),
        *gain_of_dedup(catalog, result, request.profile),
        *_room_for_rows(result),
    ]


def _room_for_rows(result: PlanResult) -> Iterator[str]:
    if room := room_in_words(result):
        yield (
            f"No memory is set aside for the live rows of virtual tables. There is room for "
            f"{room}. To plan for them, give TableTraffic(live_rows=...) or --live-rows."
        )


def _short_timeout(
    catalog: Catalog, result: PlanResult, request: Request, deadline: Deadline
) -> Iterator[str]:
    if catalog.untried:
        yield (
            f"timeout_seconds was too short to price {format_list(catalog.untried)}, so the search "
            "went without. Raise the timeout, or leave it out."
        )
    if result.gap > max(TUNING.wide_gap, request.solver.gap):
        cost, bound = map(goal_named(result.goal).format, cost_and_bound(result))
        yield (
            f"timeout_seconds={deadline.seconds:g} left a wide gap. This plan's {result.goal} is "
            f"{cost}, and the best may be as low as {bound}. Raise the timeout, or leave it out."
        )
