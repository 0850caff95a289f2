"""A machine's profile, which is all that the time of a step is priced from."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, get_args

from ilp_planner.costs.lookups import BACKWARD_UNITS, FORWARD_UNITS
from ilp_planner.problem.data import MAX_RANKS
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number, require_share, require_whole
from ilp_planner.wording import format_list, format_rows, plural, suggest

Basis = Literal["measured", "scaled", "assumed"]
"""A figure is fitted to timings, or scaled from such a figure by data sheets, or neither."""
Collective = Literal["all_to_all", "reduce_scatter", "all_gather", "all_reduce"]
COLLECTIVES: tuple[Collective, ...] = get_args(Collective)
_MOST = 1e12
"""No real figure is this large, and below it no price overflows."""


@dataclass(frozen=True)
class CollectiveRate:
    """One call takes `latency_us`, and the time of one rank's whole buffer at `gb_per_s`.

    That is nccl-tests' size and its `algbw`, on this many hosts and ranks.
    """

    collective: Collective
    hosts: int
    ranks_per_host: int
    latency_us: float
    gb_per_s: float
    basis: Basis

    def __post_init__(self) -> None:
        for name in ("hosts", "ranks_per_host"):
            require_whole(f"{name} of {self.collective}", getattr(self, name), 1, MAX_RANKS + 1)
        require_whole(f"The ranks of {self.collective}", self.hosts * self.ranks_per_host, low=2)
        require_number(f"latency_us of {self.collective}", self.latency_us, below=_MOST)
        require_number(f"gb_per_s of {self.collective}", self.gb_per_s, 1 / _MOST, _MOST)

    def ms(self, buffer_bytes: float) -> float:
        return self.latency_us / 1e3 + buffer_bytes / self.gb_per_s / 1e6


@dataclass(frozen=True)
class LookupRate:
    """A kernel's time to launch, and its nanoseconds for each unit of work.

    Attributes:
        least_row_bytes: A narrower row takes as long as one of this size.
    """

    kernel: str
    basis: Basis
    launch_us: float
    forward_ns: Mapping[str, float]
    backward_ns: Mapping[str, float]
    least_row_bytes: float = 0.0

    def __post_init__(self) -> None:
        for name in ("launch_us", "least_row_bytes"):
            require_number(f"{name} of {self.kernel}", getattr(self, name), below=_MOST)
        for rates, units in ((self.forward_ns, FORWARD_UNITS), (self.backward_ns, BACKWARD_UNITS)):
            for unit, rate in rates.items():
                if unit not in units:
                    raise InvalidInputError(
                        f"Kernel {self.kernel} has a rate for {unit!r}, which is no unit of that "
                        f"pass. {suggest(unit, units)}"
                    )
                require_number(f"The rate for {unit} of {self.kernel}", rate, below=_MOST)


@dataclass(frozen=True)
class StepRates:
    """How whole steps differ from the sum of their parts.

    Attributes:
        lookup_scale, within_scale, across_scale: What lookups, and the bytes on each link, take in
            a step, over what they take alone. Overlap lowers these, and contention raises them.
        latency_scale: The same for the latency of collectives.
        ring_scale: A further factor for the whole job's collectives other than all-to-all.
        lookup_sharing, link_sharing, collectives_overlap, parallel_share: As in `StepModel`.
        module_us, group_us: TorchRec's own time for each module, and each sharding type in it.
        output_ns_per_byte: The time to put a rank's output together, and to split its gradient.
        reorder_ns_per_byte: The time to move a sequence's vectors, or their gradients, by an index.
        dedup_ns_per_id: The time to find the distinct ids of a batch, for `use_index_dedup`.
    """

    basis: Basis = "assumed"
    lookup_scale: float = 1.0
    within_scale: float = 1.0
    across_scale: float = 1.0
    latency_scale: float = 1.0
    ring_scale: float = 1.0
    lookup_sharing: float = 0.0
    link_sharing: float = 0.0
    collectives_overlap: bool = False
    parallel_share: float = 0.0
    module_us: float = 0.0
    group_us: float = 0.0
    output_ns_per_byte: float = 0.0
    reorder_ns_per_byte: float = 0.0
    dedup_ns_per_id: float = 0.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if "shar" in name:
                require_share(name, value)
            elif name not in ("basis", "collectives_overlap"):
                require_number(name, value, below=_MOST)


@dataclass(frozen=True, repr=False)
class MachineProfile:
    """What a cluster's links and kernels take. It comes from `calibrate` or `load_profile`.

    Attributes:
        device: The kind of device: `cuda`, `npu` or `cpu`.
        measured_on: The hardware and the software, in words.
        pod_ranks: If it is not 0, so many ranks share the links within a host, on several machines.
        held_out_errors: For each part, the fit's mean relative error on timings that it left out.
        notes: Where the figures come from, and what is assumed.
    """

    name: str
    device: str
    collectives: tuple[CollectiveRate, ...]
    lookups: tuple[LookupRate, ...]
    step: StepRates = StepRates()
    pod_ranks: int = 0
    measured_on: Mapping[str, str] = field(default_factory=dict)
    held_out_errors: Mapping[str, float] = field(default_factory=dict)
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        require_whole("pod_ranks", self.pod_ranks, below=MAX_RANKS + 1)
        if not self.lookup("fused"):
            raise InvalidInputError("A profile needs lookups for the kernel 'fused'.")
        entries = Counter(
            [f"{c.collective} on {c.hosts} x {c.ranks_per_host} ranks" for c in self.collectives]
            + [f"the kernel {one.kernel}" for one in self.lookups]
        )
        if repeated := [entry for entry, count in entries.items() if count > 1]:
            raise InvalidInputError(
                f"The profile repeats {format_list(repeated)}. Keep one of each."
            )

    def lookup(self, kernel: str) -> LookupRate | None:
        return next((one for one in self.lookups if one.kernel == kernel), None)

    def __repr__(self) -> str:
        bases = defaultdict(set)
        for rate in sorted(self.collectives, key=lambda rate: rate.hosts):
            bases[plural(rate.hosts, "host")].add(rate.basis)
        hosts = (f"on {size} ({' and '.join(sorted(some))})" for size, some in bases.items())
        errors = (f"{part} {error:.0%}" for part, error in self.held_out_errors.items())
        rows = {
            "on": format_list(self.measured_on.values()),
            "collectives": format_list(hosts),
            "lookups": format_list(f"{one.kernel} ({one.basis})" for one in self.lookups),
            "whole steps": self.step.basis,
            "mean error": format_list(errors) + ", on timings that were left out of the fit"
            if self.held_out_errors
            else "",
        }
        title = f"Profile {self.name}, for {self.device} devices"
        return format_rows(title, {label: text for label, text in rows.items() if text})
