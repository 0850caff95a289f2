"""The fixes that change a request. Each is priced again, and confirmed by finding a plan."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ilp_planner.adapter.price.catalog import Catalog, freed_of_training
from ilp_planner.adapter.read import ascend
from ilp_planner.analysis.conflict import Conflict
from ilp_planner.analysis.fixes import Fix, free_training, more_options
from ilp_planner.analysis.probing import least, rank_counts
from ilp_planner.analysis.what_if import probe
from ilp_planner.planning.changes import with_batch_size, with_ranks
from ilp_planner.planning.pricing import problem_of, reprice
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import MAX_RANKS, USUAL_RANKS_PER_HOST, Problem
from ilp_planner.problem.errors import PlanningError
from ilp_planner.problem.priced_for import may_replicate
from ilp_planner.problem.rating import Outcome
from ilp_planner.solver.stopping import StoppingRule

_MOST_GROWTH = 64
"""A cluster that is more times larger is no fix that anyone would take."""


def request_fixes(
    request: Request, catalog: Catalog, problem: Problem, conflict: Conflict, stop: StoppingRule
) -> Iterator[Fix]:
    """`catalog` and `problem` are those of the request as it is."""
    yield from free_training(problem, problem_of(request, freed_of_training(catalog)), stop)
    if request.enumerator is not None:  # It is tied to its topology, batch and constraints.
        return
    if conflict.tiers:
        yield from _index_dedup(request, problem, stop)
        yield from _stateless_replicas(request, problem, stop)
        yield from _smaller_batch(request, stop.share_with_time())
    yield from _unconstrained(request, catalog, problem, conflict, stop.share_with_time())
    if conflict.tiers and not (request.replicas and request.replicas.count > 1):
        yield from _more_ranks(request, problem, stop)


def _outcome(changed: Request, stop: StoppingRule) -> Outcome:
    return probe(partial(reprice, changed, stop), stop)


def _index_dedup(request: Request, problem: Problem, stop: StoppingRule) -> Iterator[Fix]:
    demands = (table.demand for table in problem.tables if table.demand)
    can_gain = any(d.traffic.distinct_share and not (d.bags or d.index_dedup) for d in demands)
    changed = replace(request, index_dedup=True)
    if can_gain and problem.device == "cuda" and _outcome(changed, stop) == "plan":
        words = "Give the EmbeddingCollectionSharder use_index_dedup=True (--index-dedup)."
        yield Fix("index_dedup", words)


def _stateless_replicas(request: Request, problem: Problem, stop: StoppingRule) -> Iterator[Fix]:
    is_assumed = problem.conditions and not problem.conditions.dense_optimizer
    changed = replace(request, dense_optimizer="sgd")
    if is_assumed and may_replicate(problem) and _outcome(changed, stop) == "plan":
        yield Fix(
            "dense_optimizer",
            "If plain SGD trains replicated tables, and not Adam, pass dense_optimizer='sgd' "
            "(--dense-optimizer sgd).",
        )


def _smaller_batch(request: Request, stop: StoppingRule) -> Iterator[Fix]:
    """Halves the batch as often as it takes, if a step's buffers are what does not fit."""
    batch = int(request.batch_size)

    def outcome_of(halvings: int) -> Outcome:
        return _outcome(with_batch_size(request, batch >> halvings), stop)

    most = batch.bit_length() - 1
    if most and outcome_of(most) == "plan":
        smaller = batch >> (least(outcome_of, most) or most)
        yield Fix("batch_size", f"Use a batch of {smaller:,} a rank, not {batch:,}.", smaller)


def _more_ranks(request: Request, problem: Problem, stop: StoppingRule) -> Iterator[Fix]:
    world, host = len(problem.ranks), problem.ranks_per_host
    host = max(host, USUAL_RANKS_PER_HOST) if host == world else host
    most = min(ascend.MAX_RANKS if request.ascend_range else MAX_RANKS, _MOST_GROWTH * world)
    counts = [count for count in rank_counts(host, most) if count > world]
    if number := least(lambda n: _outcome(with_ranks(request, counts[n - 1]), stop), len(counts)):
        yield Fix("ranks", f"Use {counts[number - 1]} ranks.", counts[number - 1])


def _unconstrained(
    request: Request, catalog: Catalog, problem: Problem, conflict: Conflict, stop: StoppingRule
) -> Iterator[Fix]:
    names = [t.full_name for t in sorted(conflict.core.tables, key=lambda t: -t.weight_bytes)]
    lifted = {
        table.full_name: replace(given, sharding_types=None, compute_kernels=None)
        for table in catalog.model.facts.values()
        if table.full_name in names
        and ((given := table.constraint).sharding_types or given.compute_kernels)
    }
    if lifted and not stop.is_met():
        with suppress(PlanningError):
            free = reprice(replace(request, constraints={**request.constraints, **lifted}))
            yield from more_options(problem, free, names, stop)
