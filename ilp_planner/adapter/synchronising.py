"""What `DMPCollection` cannot keep in step between sharding groups."""

from collections.abc import Iterator

from ilp_planner.adapter import runtime
from ilp_planner.adapter.read.model import Model
from ilp_planner.wording import format_list

_SYNCHRONISED_OPTIMIZERS = ("EXACT_SGD", "NONE", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD")
"""`DMPCollection` reads each table's optimizer state as `sum`, and these have that or none."""


def unsynchronised_optimizers(model: Model) -> str | None:
    if names := {table.optimizer.name for table in model.tables} - set(_SYNCHRONISED_OPTIMIZERS):
        return (
            f"DMPCollection cannot synchronise the state of {format_list(sorted(names))} in fused "
            "tables, and fails when it is built. Use SGD, Adagrad or row-wise Adagrad for them."
        )
    return None


def failures_in_sync(model: Model) -> Iterator[str]:
    """What `sync()` fails on, it fails on with one group too."""
    if fault := unsynchronised_optimizers(model):
        yield fault
    if names := [t.facts.full_name for t in model.tables if runtime.fails_in_sync(t.facts)]:
        yield (
            f"DMPCollection.sync() raises on the managed collision of {format_list(names)}, so all "
            "ranks are one group. Do not call it, or give this plan to DistributedModelParallel."
        )
