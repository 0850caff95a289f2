"""Sizes a cluster of one kind of device for a workload, by pricing each size that it tries."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial

from ilp_planner.adapter.read import ascend
from ilp_planner.adapter.risks import certain_risks
from ilp_planner.analysis.parameters import TUNING
from ilp_planner.analysis.probing import rank_counts
from ilp_planner.analysis.repricing import doubts_of
from ilp_planner.analysis.sizes import Size, SizeRating, Sizing
from ilp_planner.analysis.sizing import Candidate, Sizer, without_and_with_offloading
from ilp_planner.analysis.throughput import in_copies, meeting
from ilp_planner.analysis.what_if import Notify
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.planning.changes import with_batch_size
from ilp_planner.planning.dense import Traced
from ilp_planner.planning.pricing import full_catalog, problem_of, reprice
from ilp_planner.planning.request import search_for
from ilp_planner.planning.workload import Workload, topology_of
from ilp_planner.problem.data import MAX_RANKS, Problem
from ilp_planner.problem.errors import InvalidInputError, NoPlanError
from ilp_planner.problem.rules.resolve import resolve_rules
from ilp_planner.problem.variations import with_objective
from ilp_planner.solver.stopping import Deadline
from ilp_planner.wording import format_list

MAX_BATCH_SIZE = 2**24


def size_workload(
    workload: Workload, unit: str, notify: Notify, dense_ms: float | None, target: float | None
) -> tuple[Sizing, list[str]]:
    """Returns the sizes in a `Sizing`'s unit, and the findings. `target` is in samples a second."""
    request, spec, traced = workload.request, workload.spec, Traced(workload)
    ranks, host = request.topology.world_size, spec.ranks_per_host or spec.preset.ranks_per_host
    first = traced.plain(with_batch_size(request, 1) if unit == "batch_size" else request).request
    catalog = full_catalog(first)
    problem = replace(problem_of(first, catalog), device=spec.preset.kind)
    if unit == "ranks":
        _check_rules_at_any_size(problem)
    else:
        resolve_rules(problem)

    one = search_for(request).stop
    stop = one.step(one.work * TUNING.searches_per_sizing)
    build = cache(partial(_candidates, workload, traced, dense_ms, stop.deadline))

    def at_batch(count: int) -> list[Candidate]:
        return build(count, request.batch_size)

    counts = rank_counts(host, ascend.MAX_RANKS if request.ascend_range else MAX_RANKS)
    counts = list(range(1, host + 1)) if problem.is_serving else counts
    most_batch = ascend.MAX_BATCH_SIZE if request.ascend_range else MAX_BATCH_SIZE
    searches: dict[str, Callable[[Sizer], Size]] = {
        "ranks": lambda sizer: sizer.fewest_ranks(at_batch, counts, problem),
        "devices": lambda sizer: sizer.on_ranks(at_batch, ranks),
        "hbm_bytes": lambda sizer: sizer.least_hbm(at_batch(ranks)),
        "batch_size": lambda sizer: sizer.largest_batch(partial(build, ranks), most_batch),
    }
    sizes: tuple[Size, ...] = without_and_with_offloading(searches[unit], stop, notify)

    def rate(count: int) -> SizeRating:
        return Sizer(True, one.step(one.work), notify).rated(at_batch, count)

    if target and problem.is_serving:
        sizes = tuple(in_copies(target, size) for size in sizes)
    elif target and unit == "ranks":
        sizes = sizes[0], meeting(target, sizes[1], counts, rate)
    if traced.is_cut_short:
        sizes = tuple(replace(size, proved=False) for size in sizes)
    findings = list(certain_risks(catalog.model, problem))
    for count in {size.costs[0].ranks for size in sizes if size.costs}:
        sized = replace(problem, tables=(), ranks=problem.ranks[:1] * count, ranks_per_host=host)
        findings += doubts_of(request.profile, sized)
    counted = with_objective(problem, then=None, tolerance=0.0)  # Only the first goal is searched.
    conditions = assumption_rows(counted, unit) | _at_the_answers(sizes, build)
    uncounted = "not counted, in time or in samples a second"
    conditions["dense model"] = traced.model.assumptions if traced.model else uncounted
    if dense_ms is not None:
        memory = (
            f"its memory is {traced.model.assumptions}" if traced.model else "no memory of its own"
        )
        conditions["dense model"] = (
            f"{dense_ms:g} ms for a batch of {request.batch_size:,}, after the embeddings; {memory}"
        )
    goal = request.objective.minimize
    return Sizing(unit, goal, sizes, conditions, target, workload.assumed), findings


def _candidates(
    workload: Workload,
    traced: Traced,
    dense_ms: float | None,
    deadline: Deadline,
    ranks: int,
    batch: int,
) -> list[Candidate]:
    """A given `dense_ms` replaces the traced one, and grows with the batch."""
    given = None if dense_ms is None else dense_ms * batch / workload.request.batch_size
    request, found = replace(workload.request, topology=topology_of(workload.spec, ranks)), []
    for one in traced.extremes(with_batch_size(request, batch), deadline):
        # The reservation may take all, or a rule may need more ranks.
        with suppress(NoPlanError, InvalidInputError):
            ms = one.dense_ms if given is None else given
            found.append(Candidate(reprice(one.request), ms, one.recomputed))
    return found


def _at_the_answers(
    sizes: Sequence[Size], build: Callable[[int, int], list[Candidate]]
) -> dict[str, str]:
    """Returns the conditions that change with the size, as they are at each size that was found."""
    rows: dict[str, dict[str, list[str]]] = {"reserved": {}, "bandwidths": {}, "recomputed": {}}
    for cost in (cost for size in sizes for cost in size.costs[:1]):
        candidates = build(cost.ranks, cost.batch_size or 1)
        chosen = next(one for one in candidates if one.recomputed == cost.recomputed)
        words = assumption_rows(chosen.problem) | {"recomputed": format_list(cost.recomputed, 8)}
        for label, names in rows.items():
            names.setdefault(words.get(label) or "none", []).append(cost.name)
    return {
        label: "; ".join(
            words + f" (at {names[0]})" * (len(found) > 1) for words, names in found.items()
        )
        for label, found in rows.items()
        if set(found) - {"none"}
    }


def _check_rules_at_any_size(problem: Problem) -> None:
    """Refuses rules that are wrong even on the largest cluster, such as a misspelt name."""
    tables = tuple(replace(table, options=(), stay=None) for table in problem.tables)
    resolve_rules(replace(problem, tables=tables, ranks=problem.ranks[:1] * MAX_RANKS))
