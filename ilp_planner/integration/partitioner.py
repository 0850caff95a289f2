"""A partitioner, for frameworks that build the stock planner themselves."""

from torchrec.distributed.planner.types import (
    Partitioner,
    PlannerError,
    PlannerErrorType,
    ShardingOption,
    Topology,
)

from ilp_planner.adapter.price.catalog import to_problem
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.plugin import Plugin
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement, Problem
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.settings import Objective
from ilp_planner.solver.starting import start_search


class ILPPartitioner(Plugin, Partitioner):
    """Places the shards of any proposal optimally, and refuses one that would not train.

    `timeout_seconds` is for each proposal. Prices are taken as the proposal has them.
    """

    def partition(
        self, proposal: list[ShardingOption], storage_constraint: Topology
    ) -> list[ShardingOption]:
        if any(getattr(option, "is_ilp_probe", False) for option in proposal):
            raise PlannerError(
                "This proposal only asks for the capacities.", PlannerErrorType.PARTITION
            )
        search = start_search(self._timeout, self._solver)
        with as_planner_errors():
            catalog = self._price(proposal, None, storage_constraint)
            objective = self._objective or Objective(then=())
            problem = to_problem(catalog, objective, self._rules)
            options = [table.offers[0] for table in catalog.model.tables if table.offers]
            ranks = [tuple(shard.rank for shard in option.shards) for option in options]
            starts = (
                []
                if any(None in some for some in ranks)
                else [tuple(Placement(0, r) for r in ranks)]
            )
            ours = all(getattr(option, "placed_by_ilp", False) for option in options)
            if ours and starts and not self._objective and not find_faults(problem, starts[0]):
                return proposal
            try:
                result = self._solve(problem, search, starts)
            except (NoPlanError, OutOfTimeError) as error:
                raise PlannerError(_refusal(problem, error), PlannerErrorType.PARTITION) from error
        for option, placement in zip(options, result.placements, strict=True):
            for shard, rank in zip(option.shards, placement.ranks, strict=True):
                shard.rank = rank
        return keep_caches_apart(proposal, problem)


def _refusal(problem: Problem, error: Exception) -> str:
    """Avoids the words "No plan exists", since another proposal may well have one."""
    notes = [f"For {t.full_name}, {note}." for t in problem.tables for note in t.notes]
    reason = str(error).removeprefix("No plan exists: ")
    return " ".join([f"This proposal was not placed: {reason}", *notes[:3]])
