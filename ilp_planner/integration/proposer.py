"""A proposer, for frameworks that build the stock planner themselves."""

import copy
import dataclasses
from collections.abc import Iterator
from typing import Any

from torchrec.distributed.planner.types import (
    PlannerError,
    Proposer,
    ShardingOption,
    Topology,
)

from ilp_planner.adapter.price.catalog import freed_of_training
from ilp_planner.adapter.read.model import Memory
from ilp_planner.adapter.risks import risks_of
from ilp_planner.adapter.write.options import decode
from ilp_planner.adapter.write.topology import take_own_batch
from ilp_planner.analysis.conflict import Conflict
from ilp_planner.analysis.diagnosis import diagnosed
from ilp_planner.analysis.fixes import Fix, free_training
from ilp_planner.analysis.what_if import what_if
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.plugin import Plugin
from ilp_planner.problem.data import MAX_BYTES
from ilp_planner.problem.errors import NoPlanError, warn
from ilp_planner.problem.goals import MAX_RANK
from ilp_planner.problem.result import PlanResult
from ilp_planner.solver.stopping import StoppingRule

_MARGINS = 0.02, 0.05, 0.1, 0.2, 0.35
"""The shares of every capacity that are left free, in turn, for a greedy partitioner to pack."""
_CLOSE_ENOUGH = 1.01
"""A packing that is within this factor of our cost is accepted."""


class ILPProposer(Plugin, Proposer):
    """Proposes the options of the best plan, with their ranks set for `ILPPartitioner`.

    A greedy partitioner may not pack so tight a choice. It is then offered roomier ones. It
    keeps neither placement rules nor the towers' order. The plan fits both a step's peak and
    TorchRec's own count, since the stock partitioner goes by that.

    Attributes:
        result: The `PlanResult` of the first proposal, with its bound.
    """

    def load(self, search_space: list[ShardingOption], enumerator: Any = None) -> None:
        self._offers, self._offered_by = search_space, enumerator
        self._available: Topology | None = None
        self._margins, self.result = list(_MARGINS), None

    def propose(self) -> list[ShardingOption] | None:
        if not self._offers:
            return None
        if self._available is None:
            return self._probe()
        with as_planner_errors():
            result = self._roomier() if self.result else self._first(self._available)
        if result is None:
            return None
        proposal = decode(self._catalog, result.problem, result.placements)
        for option in proposal:
            option.placed_by_ilp = True
        return proposal

    def _probe(self) -> list[ShardingOption]:
        """Capacities arrive only with feedback, so the first proposal is one that cannot fit."""
        probe = copy.deepcopy(list({option.fqn: option for option in self._offers}.values()))
        probe[0].shards[0].storage.hbm = MAX_BYTES
        probe[0].is_ilp_probe = True
        return probe

    def _first(self, available: Topology) -> PlanResult:
        search = self._start_search(self._offers, available)
        model = self._read(self._offers, self._offered_by, available)
        if model.memory != Memory.KEPT:
            model = dataclasses.replace(model, memory=Memory.AS_FLOOR)
        self._catalog = self._price(model)
        problem = self._problem(self._catalog)

        def fixes(_: Conflict, stop: StoppingRule) -> Iterator[Fix]:
            return free_training(problem, self._problem(freed_of_training(self._catalog)), stop)

        try:
            result = self._solve(problem, search)
        except NoPlanError as error:
            raise diagnosed(error, problem, fixes) from None
        take_own_batch(available, problem)  # The stock planner hands this one to its partitioner.
        warn(*risks_of(self._catalog.model, result))
        return result

    def _roomier(self) -> PlanResult | None:
        if not self._margins or self.result is None:
            return None
        share, problem = 1 - self._margins.pop(0), self.result.problem
        ranks = [
            dataclasses.replace(
                r, hbm_bytes=int(r.hbm_bytes * share), ddr_bytes=int(r.ddr_bytes * share)
            )
            for r in problem.ranks
        ]
        tighter = dataclasses.replace(problem, ranks=tuple(ranks))
        stop = self._start_search(self._offers, self._catalog.model.available).stop
        return what_if(tighter, stop.share_with_time(1 / len(_MARGINS))).result

    def feedback(
        self,
        partitionable: bool,
        plan: list[ShardingOption] | None = None,
        perf_rating: float | None = None,
        storage_constraint: Topology | None = None,
    ) -> None:
        if self._available is None and storage_constraint is None:
            raise PlannerError("ILPProposer.feedback needs storage_constraint, for the capacities.")
        self._available = self._available or storage_constraint
        if self.result and partitionable:
            timed = self.result.goal == MAX_RANK.name and perf_rating is not None
            if not timed or (perf_rating or 0) <= self.result.max_rank_ms * _CLOSE_ENOUGH:
                self._margins = []
