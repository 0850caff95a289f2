"""The changes to a job that need its options priced again, each as a trial for `explain`."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

from torchrec.distributed.planner.types import PlannerError

from ilp_planner.adapter.read.tables import find_tables
from ilp_planner.analysis.advice import Change, Trial
from ilp_planner.analysis.what_if import Answer, what_if
from ilp_planner.planning.changes import unconstrained, with_collectives, with_dtype
from ilp_planner.planning.checking import check_plan
from ilp_planner.planning.groups import best_smaller_group
from ilp_planner.planning.pricing import full_catalog, problem_of
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Problem, device_tier, offloads
from ilp_planner.problem.diff import shardings_of
from ilp_planner.problem.errors import PlanningError
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.step import Demand
from ilp_planner.solver.stopping import StoppingRule
from ilp_planner.wording import format_list, plural

_DEDUP = Change("index dedup", "--index-dedup", "EmbeddingCollectionSharder(use_index_dedup=True)")
_HALF_COLLECTIVES = Change(
    "fp16 collectives",
    "--collectives-dtype fp16",
    "qcomm_codecs_registry=get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP16)) "
    "in each sharder",
    changes_numbers=True,
)
_HALF_WEIGHTS = Change(
    "fp16 weights",
    "--dtype fp16",
    "data_type=DataType.FP16 in each table's config (outputs stay fp32, so TorchRec's own "
    "estimate of the collectives is then too low)",
    True,
    True,
)
_FREE_TRAINING = Change(
    "lifting keep_training", "--no-keep-training", "keep_training=False", True, frees_shards=True
)
_FREE_CHECKPOINTS = Change(
    "letting checkpoints go", "--no-keep-checkpoints", "keep_checkpoints=False", frees_shards=True
)
_CACHE_SIZES = Change("other cache sizes", "--cache-sizes", "search=SearchSpace(cache_sizes=True)")
_COLUMN_WIDTHS = Change(
    "other column widths",
    "--column-widths",
    "search=SearchSpace(column_widths=True)",
    frees_shards=True,
)


def trials_of(request: Request, problem: Problem) -> dict[str, Trial]:
    """Returns each trial under its name. `problem` is that of the request as it is."""
    trials: dict[str, Trial] = {
        change.name: partial(_priced_again, change, changed)
        for change, changed in _changes(request, problem)
    }
    if (
        len(problem.ranks) > problem.ranks_per_host
        and not problem.replicas
        and problem.device == "cuda"
        and not problem.is_serving
    ):
        trials["2D groups"] = partial(_in_groups, request)
    return trials


def _changes(request: Request, problem: Problem) -> Iterator[tuple[Change, Callable[[], Request]]]:
    """Yields only those that apply to the job."""
    demands: list[Demand] = [table.demand for table in problem.tables if table.demand]
    tables = list(find_tables(request.module, request.sharders, request.constraints).values())
    if limited := [
        t
        for t in tables
        if (t.constraint.sharding_types or t.constraint.compute_kernels) and not t.is_virtual
    ]:
        names = format_list((table.full_name for table in limited), 3)
        flag = "--no-keep-constraints"
        line = "no sharding_types or compute_kernels in their ParameterConstraints"
        yield (
            Change(f"lifting the constraints of {names}", flag, line, frees_shards=True),
            partial(unconstrained, request),
        )
    if problem.is_serving:  # The other changes are for training.
        return
    if any("keep_training" in note for table in problem.tables for note in table.notes):
        yield _FREE_TRAINING, partial(replace, request, keep_training=False)
    if request.previous is not None and request.keep_checkpoints:
        yield _FREE_CHECKPOINTS, partial(replace, request, keep_checkpoints=False)
    if problem.device == "cuda" and any(
        d.traffic.distinct_share and not (d.bags or d.index_dedup) for d in demands
    ):
        yield _DEDUP, partial(replace, request, index_dedup=True)
    if len(problem.ranks) > 1 and any(demand.forward_wire_bytes > 2 for demand in demands):
        yield _HALF_COLLECTIVES, partial(with_collectives, request, "fp16")
    if any(demand.element_bytes > 2 for demand in demands):
        # TorchRec would price the collectives at the weights' dtype, but they still carry fp32.
        is_plain = all(demand.forward_wire_bytes == 4 for demand in demands)
        flag = _HALF_WEIGHTS.flag + " --collectives-dtype fp32" * is_plain
        yield replace(_HALF_WEIGHTS, flag=flag), partial(_with_half_weights, request, is_plain)
    space = request.space
    if not space.cache_sizes and device_tier(problem.device) == "hbm" and not request.ascend_range:
        yield _CACHE_SIZES, partial(replace, request, space=replace(space, cache_sizes=True))
    if not space.column_widths and not request.ascend_range:
        yield _COLUMN_WIDTHS, partial(replace, request, space=replace(space, column_widths=True))


def _with_half_weights(request: Request, is_plain: bool) -> Request:
    return with_dtype(with_collectives(request, "fp32") if is_plain else request, "fp16")


def _priced_again(
    change: Change, changed: Callable[[], Request], best: PlanResult | None, stop: StoppingRule
) -> Iterator[tuple[Change, Answer]]:
    if stop.deadline.has_passed() or (
        change is _CACHE_SIZES and best and not offloads(best.problem, best.placements)
    ):
        return
    request = changed()
    try:
        catalog = full_catalog(request)
        problem = problem_of(request, catalog)
    except (PlanningError, PlannerError):  # The runtime has no such option for some table.
        return
    starts = check_plan(catalog, problem, shardings_of(best), request.budgets) if best else None
    is_start = starts and starts.problem.tables == problem.tables
    yield (
        change,
        what_if(problem, stop, change.name, starts.valid_plans if starts and is_start else ()),
    )


def _in_groups(
    request: Request, _: PlanResult | None, stop: StoppingRule
) -> Iterator[tuple[Change, Answer]]:
    if (found := best_smaller_group(request, stop)).result:
        size = len(found.result.problem.ranks)
        name, line = (
            f"2D groups of {plural(size, 'rank')}",
            f"plan_2d(planner, model, sharders, group_size={size})",
        )
        yield Change(name, f"--group-size {size}", line, changes_numbers=True), found
