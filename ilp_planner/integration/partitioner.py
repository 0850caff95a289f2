"""A partitioner, for frameworks that build the stock planner themselves."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from torchrec.distributed.planner.types import (
    Partitioner,
    PlannerError,
    PlannerErrorType,
    ShardingOption,
    Topology,
)

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.catalog import Catalog, Entry, reasons_to_avoid
from ilp_planner.adapter.read.model import Memory
from ilp_planner.adapter.training import change_of_training
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.integration.errors import as_planner_errors
from ilp_planner.integration.plugin import Plugin
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Option, Placement, Problem
from ilp_planner.problem.errors import NoPlanError, OutOfTimeError
from ilp_planner.problem.settings import Objective

_REFUSED = "This proposal was not placed:"


class ILPPartitioner(Plugin, Partitioner):
    """Places the shards of any proposal optimally, and refuses one that would not train.

    `timeout_seconds` is for each proposal, so give the stock planner one too. Times are taken as
    the proposal has them, and `traffic` changes only buffers and a profile's prices. A lone stock
    proposer may offer nothing that it accepts, so keep TorchRec's default ones or add ours.

    Outside a stock planner it cannot see `fused_params`. Give `cache_reserved_memory` in the
    constraint's `CacheParams` then, and use `ILPProposer` too with `cache_sets`.
    """

    default_objective = Objective(then=())
    _vetted: tuple[Topology, dict[Hashable, str]] | None = None

    def partition(
        self, proposal: list[ShardingOption], storage_constraint: Topology
    ) -> list[ShardingOption]:
        if any(getattr(option, "is_ilp_probe", False) for option in proposal):
            raise PlannerError(
                "This proposal only asks for the capacities.", PlannerErrorType.PARTITION
            )
        search = self._start_search(proposal, storage_constraint)
        with as_planner_errors():
            catalog = self._price_proposal(proposal, storage_constraint)
            problem = self._problem(catalog)
            options = [table.offers[0] for table in catalog.model.tables if table.offers]
            ranks = [tuple(shard.rank for shard in option.shards) for option in options]
            starts = (
                []
                if any(None in some for some in ranks)
                else [tuple(Placement(0, r) for r in ranks)]
            )
            ours = all(getattr(option, "placed_by_ilp", False) for option in options)
            if ours and starts and not self._has_objective and not find_faults(problem, starts[0]):
                return proposal
            try:
                result = self._solve(problem, search, starts)
            except (NoPlanError, OutOfTimeError) as error:
                raise PlannerError(_refusal(problem, error), PlannerErrorType.PARTITION) from error
        for option, placement in zip(options, result.placements, strict=True):
            for shard, rank in zip(option.shards, placement.ranks, strict=True):
                shard.rank = rank
        return keep_caches_apart(proposal, problem)

    def _price_proposal(self, proposal: list[ShardingOption], available: Topology) -> Catalog:
        """Counts a step's peak for a stock proposal, and refuses one that has an avoided option."""
        if all(getattr(option, "priced_by_ilp", False) for option in proposal):
            return self._price(replace(self._read(proposal, None, available), memory=Memory.KEPT))
        planner = compat.calling_planner()
        enumerator = planner and compat.planner_state(planner).enumerator
        model = self._read(proposal, enumerator, available)
        if model.memory == Memory.REPLACED and enumerator is None:
            model = replace(model, memory=Memory.WITH_SURPLUS)
        catalog = self._price(replace(model, enumerator=None))  # Its shards stay as they are.
        for entry in catalog.entries:
            for option in entry.options:
                if reason := self._why_avoided(entry, option, enumerator, available):
                    words = f"For {entry.table.facts.full_name}, {reason}."
                    raise PlannerError(f"{_REFUSED} {words}", PlannerErrorType.PARTITION)
        return catalog

    def _why_avoided(
        self, entry: Entry, option: Option, enumerator: Any, available: Topology
    ) -> str | None:
        """Only the enumerator's other offers show whether the table has a better option."""
        if not (offers := compat.last_offers(enumerator)):
            change = self._settings.keep_training and change_of_training(entry.table, option)
            return f"{change}: keep_training=False allows that" if change else None
        if self._vetted is None or self._vetted[0] is not available:
            whole = self._price(self._read(offers, enumerator, available))
            reasons = {
                _key(one, known): reason
                for one in whole.entries
                for known, reason in zip(
                    one.options, reasons_to_avoid(whole.model, one), strict=True
                )
                if reason
            }
            self._vetted = available, reasons
        return self._vetted[1].get(_key(entry, option))


def _key(entry: Entry, option: Option) -> Hashable:
    return entry.table.facts.key, option.sharding_type, option.kernel


def _refusal(problem: Problem, error: Exception) -> str:
    """Avoids the words "No plan exists", since another proposal may well have one."""
    notes = [f"For {t.full_name}, {note}." for t in problem.tables for note in t.notes]
    reason = str(error).removeprefix("No plan exists: ")
    return " ".join([f"{_REFUSED} {reason}", *notes[:3]])
