"""Finds out from every rank's sample batches what the job asks of its tables."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints

from ilp_planner.adapter.read.batches import each_batch
from ilp_planner.adapter.read.demand import checked_traffic
from ilp_planner.adapter.read.tables import Constraints
from ilp_planner.measure.constraints import bags_of, measured_constraint
from ilp_planner.measure.features import Features, features_by_module
from ilp_planner.measure.job import Job
from ilp_planner.measure.scan import Scan, TableCounts, pool_over_ranks, scan_batches
from ilp_planner.measure.traffic import doubts_of_scan, traffic_in
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.traffic import NO_TRAFFIC
from ilp_planner.sharding.joining import Tables
from ilp_planner.sharding.parameters import TUNING


@dataclass(frozen=True)
class Workload:
    """This rank's sample batches, their ids by module, and the counts of all ranks' batches."""

    batches: list[Any]
    features: list[Features]
    scan: Scan

    @property
    def batch_size(self) -> int:
        """That of the largest batch on any rank, so that its embeddings fit."""
        return int(max(table.ids.peaks[0] for table in self.scan.tables.values()))


def sample_workload(job: Job, model: nn.Module, tables: Tables, batches: Iterable[Any]) -> Workload:
    """Every rank calls this."""

    def read() -> Workload:
        sample = list(islice(each_batch(batches), TUNING.sample_batches))
        features = features_by_module(list(tables.values()), sample, len(sample))
        if not all(ids.stride() for batch in features for ids in batch.values()):
            raise InvalidInputError("A batch has no samples. Give some of the job's real batches.")
        return Workload(sample, features, scan_batches(model, sample))

    workload = job.on_all(read)
    pool_over_ranks(workload.scan, job)
    return workload


def planner_arguments(
    job: Job, tables: Tables, workload: Workload, given: dict[str, Any]
) -> dict[str, Any]:
    """Returns the planner's `batch_size`, `traffic` and `constraints`. The given ones win."""
    scan = workload.scan
    warn(*doubts_of_scan(replace(scan, unlike_sizes=[])))  # `num_poolings` is set here.
    measured, own = traffic_in(scan, job.ranks), checked_traffic(given.get("traffic"))
    traffic = dict(own)
    for name, one in measured.items():
        said = own.get(name) or own.get(name.rpartition(".")[2]) or NO_TRAFFIC
        if replace(said, live_rows=None) == NO_TRAFFIC:  # No batch shows the live rows.
            traffic[name] = replace(one, live_rows=said.live_rows)
    constraints: Constraints = given.get("constraints") or {}
    if given.get("enumerator") is None:  # A user's enumerator has its constraints already.
        constraints = {**constraints, **_completed_constraints(job, tables, workload)}
    return {
        "batch_size": given.get("batch_size") or workload.batch_size,
        "traffic": traffic,
        "constraints": constraints,
    }


def _completed_constraints(job: Job, tables: Tables, workload: Workload) -> Constraints:
    by_collection = {
        (path or "the model", name): one for (path, name), one in workload.scan.tables.items()
    }
    return {
        table.full_name: _completed(
            job, table.constraint, by_collection[table.collection, table.name], workload
        )
        for table in tables.values()
    }


def _completed(
    job: Job, given: ParameterConstraints, counted: TableCounts, workload: Workload
) -> ParameterConstraints:
    """Fills in what the user's constraint leaves unsaid. Plain pooling comes from the traffic."""
    measured, usual = measured_constraint(given, counted, job.ranks), ParameterConstraints()
    changes: dict[str, Any] = {"is_weighted": measured.is_weighted}
    if job.accelerators and not (given.cache_params and given.cache_params.stats):
        changes["cache_params"] = measured.cache_params
    demand = "pooling_factors", "batch_sizes", "num_poolings"
    if all(getattr(given, name) == getattr(usual, name) for name in demand):
        poolings = [max(1.0, bags / workload.batch_size) for bags in bags_of(counted)]
        if measured.batch_sizes or max(poolings) > 1:
            changes["pooling_factors"] = measured.pooling_factors
            changes["batch_sizes"] = measured.batch_sizes
            changes["num_poolings"] = None if measured.batch_sizes else poolings
    return replace(given, **changes)
