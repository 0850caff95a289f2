"""What a step asks of each table, and what that costs on a machine that has a profile."""

import math
from dataclasses import dataclass
from operator import attrgetter
from typing import Literal

from ilp_planner.problem.traffic import NO_TRAFFIC, TableTraffic
from ilp_planner.problem.validation import require_number, require_share

PRESETS = ("a100", "h100", "h200", "b200", "gb200")
"""These profiles come with the package. They are fitted to published timings."""


Frozen = Literal["", "by_rate", "table", "collection"]
"""How much of the backward pass a table is spared.

by_rate: a fused kernel's, while its learning rate is 0. table: also a replica's, with its
all-reduce. collection: all of it, since no table of its collection gets a gradient.
"""


@dataclass(frozen=True, slots=True)
class Demand:
    """What one rank's batch asks of a table. With this, any profile can price a saved problem.

    Attributes:
        ids, bags: The ids that it looks up, and the pooled vectors that it gets back. A sequence
            table has no bags, and gives a vector for each id.
        element_bytes, output_bytes: The size of a weight, and of an element that a lookup puts out.
        forward_wire_bytes, backward_wire_bytes: The size of that element in an all-to-all.
        scatter_wire_bytes, gather_wire_bytes: The same in a reduce-scatter, and in an all-gather.
        state_bytes, row_state_bytes: The fused `optimizer`'s state for each element and each row.
        index_dedup: The table is a sequence, and its sharder has `use_index_dedup`.
        features: How many read the table, or 0 if that is not known.
        frozen: How much of the backward pass it is spared: `by_rate`, `table` or `collection`.
        live_row_bytes: What a live row takes in the store of a virtual table, and otherwise 0.
    """

    batch_size: int
    ids: float
    bags: float
    element_bytes: float = 4
    output_bytes: float = 4
    forward_wire_bytes: float = 4
    backward_wire_bytes: float = 4
    optimizer: str = "EXACT_SGD"
    state_bytes: float = 0
    row_state_bytes: float = 0
    traffic: TableTraffic = NO_TRAFFIC
    scatter_wire_bytes: float = 4
    gather_wire_bytes: float = 4
    index_dedup: bool = False
    features: int = 0
    frozen: Frozen = ""
    live_row_bytes: int = 0

    def __post_init__(self) -> None:
        for name in set(self.__slots__) - {"optimizer", "traffic", "index_dedup", "frozen"}:
            require_number(f"A table's {name}", getattr(self, name), below=2**60)

    def runs_backward(self, kernel: str) -> bool:
        """Whether a shard with this kernel has a backward pass."""
        return not self.frozen or (self.frozen == "by_rate" and kernel == "dense")

    def gets_gradient(self, kernel: str) -> bool:
        """Whether a collective brings that shard a gradient, even one that it does not use."""
        return self.runs_backward(kernel) if kernel == "dense" else self.frozen != "collection"

    @property
    def sends_distinct(self) -> bool:
        """Whether shards get only a batch's distinct ids, and it is known how many those are."""
        return self.index_dedup and self.traffic.distinct_share is not None


@dataclass(frozen=True, slots=True)
class StepPrice:
    """What one shard adds to a step, by a profile.

    Attributes:
        fwd_lookup_ms, bwd_lookup_ms: The time of its rank's device. The update is in the second.
        fwd_within_ms, bwd_within_ms: The time of its rank's link to the ranks of its host.
        fwd_across_ms, bwd_across_ms: The time of its rank's link to other hosts.
            A sequence's all-to-all includes putting its vectors in rank order.
        output_ms: The time that every rank takes to copy its part of the output, and for dedup.
        module_ms, collective_ms, kernel_ms: Fixed charges. Each is paid once, for all shards of a
            module, for those with one sharding type, and for those that also have one kernel.
    """

    fwd_lookup_ms: float = 0.0
    bwd_lookup_ms: float = 0.0
    fwd_within_ms: float = 0.0
    bwd_within_ms: float = 0.0
    fwd_across_ms: float = 0.0
    bwd_across_ms: float = 0.0
    output_ms: float = 0.0
    module_ms: float = 0.0
    collective_ms: float = 0.0
    kernel_ms: float = 0.0

    @property
    def is_valid(self) -> bool:
        times = _ALL_TIMES(self)
        return min(times) >= 0 and math.isfinite(sum(times))


_ALL_TIMES = attrgetter(*StepPrice.__slots__)


@dataclass(frozen=True, slots=True)
class StepModel:
    """How the ranks' loads add up to a step.

    A phase takes (1 - sharing) * the busiest rank's load + sharing * the mean load. Sharing is 0
    where each rank has its device or link to itself, and 1 where all ranks draw on one pool.

    Attributes:
        profile: Where the prices come from, in words.
        collectives_overlap: Collectives run together, so a link's loads add up before the busiest
            is found. Otherwise each collective waits for its own busiest link.
        parallel_share: On the slowest kind of link, this share of the all-to-alls' time is spent
            only by the largest of them, since the others hide behind it. It is fitted on two
            all-to-alls of one module, and is assumed to hold for more.
    """

    profile: str
    lookup_sharing: float = 0.0
    link_sharing: float = 0.0
    collectives_overlap: bool = False
    parallel_share: float = 0.0

    def __post_init__(self) -> None:
        for name in ("lookup_sharing", "link_sharing", "parallel_share"):
            require_share(name, getattr(self, name))
