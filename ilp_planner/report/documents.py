"""What each command prints with --json, as plain data. Programs rely on these fields."""

from collections.abc import Sequence
from typing import Any

from ilp_planner.analysis.explanation import Explanation
from ilp_planner.analysis.sizes import Sizing
from ilp_planner.problem.rating import Comparison, Rating

_ESTIMATES = "max_rank_ms", "critical_path_ms", "step_ms"
_TRIAL = "label", "outcome", "cost", "bound", "gap", *_ESTIMATES
_CONTENDER = (
    "name",
    *_ESTIMATES,
    "peak_hbm_bytes",
    "gap",
    "seconds",
    "stopped",
    "faults",
    "overloads",
    "changes_training",
)
_VERDICT = (
    "valid",
    "faults",
    *_ESTIMATES,
    "peak_hbm_bytes",
    "conditions",
    "growth",
    "sync_ms",
    "recomputed",
)
_SIZE = (
    *_TRIAL,
    "ranks",
    "batch_size",
    "dense_ms",
    "recomputed",
    "samples_per_second",
    "price_per_hour",
    "price_per_billion",
)
_GROUP = (*_TRIAL, "group_size", "node_group_size", "sync_ms", "faults")
Document = dict[str, Any]


def _fields(rating: Rating, names: Sequence[str]) -> Document:
    return {name: getattr(rating, name) for name in names}


def verification(verdict: Rating) -> Document:
    return _fields(verdict, _VERDICT)


def groups(trials: Sequence[Rating]) -> list[Document]:
    return [_fields(trial, _GROUP) for trial in trials]


def explanation(found: Explanation) -> Document:
    return {**vars(found), "trials": [_fields(trial, _TRIAL) for trial in found.trials]}


def comparison(found: Comparison) -> Document:
    return {**vars(found), "contenders": [_fields(one, _CONTENDER) for one in found.contenders]}


def sizing(found: Sizing) -> Document:
    sizes = [
        {**vars(size), "costs": [_fields(trial, _SIZE) for trial in size.costs]}
        for size in found.sizes
    ]
    return {**vars(found), "sizes": sizes}
