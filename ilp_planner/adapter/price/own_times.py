"""The cost model that takes each shard's time from the user's function. Memory stays as it is."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ilp_planner.adapter import compat
from ilp_planner.adapter.price.cost_model import Adjusted, CostModel
from ilp_planner.adapter.read.model import Model, ModelTable
from ilp_planner.problem import shard_ids
from ilp_planner.problem.data import Option, Run
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

PARTS = "fwd_compute_ms", "bwd_compute_ms", "fwd_comms_ms", "bwd_comms_ms", "prefetch_ms"


@dataclass(frozen=True)
class ShardToPrice:
    """What a `cost_model` is shown of one shard.

    Attributes:
        table, name: The table's full name, such as `ebc.user`, and its own.
        rows, columns: The shard's shape. The table's is `table_rows` and `table_dim`.
        shards: How many the option has.
        cache_factor: The share of the shard that a caching kernel keeps in HBM, or else None.
        ids, bags: What the shard looks up in a step, and the pooled vectors that it puts out, for
            all batches that it serves. A sequence table has no bags.
        element_bytes: The size of a weight.
        batch_size: That of one rank.
        estimates: TorchRec's `fwd_compute_ms`, `bwd_compute_ms`, `fwd_comms_ms`, `bwd_comms_ms`
            and `prefetch_ms`.
    """

    table: str
    name: str
    sharding_type: str
    kernel: str
    rows: int
    columns: int
    table_rows: int
    table_dim: int
    shards: int
    cache_factor: float | None
    ids: float
    bags: float
    element_bytes: float
    optimizer: str
    batch_size: int
    ranks: int
    ranks_per_host: int
    estimates: Mapping[str, float]


ShardTime = Callable[[Any], float | Mapping[str, float]]
"""Returns a shard's whole time in milliseconds, or some of its `PARTS` by name."""


def with_own_times(base: CostModel, model: Model, time_of: ShardTime) -> CostModel:
    ranks, host = model.topology.world_size, compat.host_size(model.topology)

    def priced(table: ModelTable, option: Option) -> Option:
        facts, demand = table.facts, table.demand
        block, (rows, dim) = shard_ids.row_shard_count(option, ranks, host), facts.weight.shape
        batches = 1 if option.sharding_type == "data_parallel" or facts.is_quantized else ranks
        shares = shard_ids.run_shares(demand, option, block, demand.sends_distinct)
        runs = []
        for run, share in zip(option.runs, shares, strict=True):
            shard = ShardToPrice(
                table=facts.full_name,
                name=facts.name,
                sharding_type=option.sharding_type,
                kernel=option.kernel,
                rows=run.rows,
                columns=run.columns,
                table_rows=rows,
                table_dim=dim,
                shards=option.shard_count,
                cache_factor=option.cache_factor,
                ids=shard_ids.sent_ids(demand, rows) * batches * share,
                bags=demand.bags * batches,
                element_bytes=demand.element_bytes,
                optimizer=demand.optimizer,
                batch_size=demand.batch_size,
                ranks=ranks,
                ranks_per_host=host,
                estimates={part: getattr(run, part) for part in PARTS},
            )
            runs.append(_timed(run, _times_of(shard, time_of), is_one_host=ranks == host))
        return replace(option, runs=tuple(runs))

    def adjust(table: ModelTable, options: list[Option]) -> list[Option]:
        return [priced(table, option) for option in options]

    return Adjusted(base, adjust, lambda table: table.facts.key)


def _times_of(shard: ShardToPrice, time_of: ShardTime) -> dict[str, Any]:
    """A single number stands for the forward lookup, and leaves nothing to the other parts."""
    where = (
        f"for table {shard.table}, option {shard.sharding_type}/{shard.kernel}, with shards of "
        f"{shard.rows:,} x {shard.columns}"
    )
    try:
        given = time_of(shard)
    except Exception as error:
        raise InvalidInputError(f"cost_model raised {error!r} {where}.") from error
    parts = given if isinstance(given, Mapping) else dict.fromkeys(PARTS, 0) | {PARTS[0]: given}
    try:
        times = {part: _as_number(ms) for part, ms in parts.items()}
        if set(times) <= set(PARTS) and all(0 <= ms < math.inf for ms in times.values()):
            return times
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise InvalidInputError(
        f"cost_model returned {given!r} {where}. Return milliseconds that are finite and not "
        f"negative: one number, or a dict with any of {format_list(PARTS)}."
    )


def _as_number(ms: Any) -> float:
    """A learned model often returns an array or a tensor of one element."""
    return math.nan if isinstance(ms, str) else float(ms.item() if hasattr(ms, "item") else ms)


def _timed(run: Run, times: Mapping[str, Any], is_one_host: bool) -> Run:
    """Under a profile, they also replace that one's lookups, and its time on the slowest link.

    A profile has no part for prefetching, so that is added to the forward lookup.
    """
    step: dict[str, Any] = {}
    for way in ("fwd", "bwd"):
        if (ms := times.get(f"{way}_compute_ms")) is not None:
            step[f"{way}_lookup_ms"] = ms
        if (ms := times.get(f"{way}_comms_ms")) is not None:
            step |= {
                f"{way}_within_ms": ms * is_one_host,
                f"{way}_across_ms": ms * (not is_one_host),
            }
    if run.step:
        lookup_ms = step.get("fwd_lookup_ms", run.step.fwd_lookup_ms)
        step["fwd_lookup_ms"] = lookup_ms + times.get("prefetch_ms", 0)
    miss_ms = 0.0 if "prefetch_ms" in times else run.miss_ms
    return replace(run, **times, miss_ms=miss_ms, step=run.step and replace(run.step, **step))
