"""Finds the sets of dense submodules that are worth recomputing, and traces each one's peak.

What two checkpoints save does not add up: the peak moves, and a block that is recomputed first
saves nothing at all. So CP-SAT chooses among whole sets, as the options of one item.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torchrec.distributed.planner.types import Topology

from ilp_planner.adapter.read.recomputed import recomputed_by
from ilp_planner.adapter.read.reserved import TracedStep
from ilp_planner.memory.estimator import estimate_of
from ilp_planner.memory.parameters import TUNING
from ilp_planner.memory.reservation import dense_bytes
from ilp_planner.memory.standins import is_sharded
from ilp_planner.memory.tracing import StepOptions, Trace, trace_step
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.validation import require_number
from ilp_planner.solver.stopping import Deadline

DEFAULT_TFLOPS = 19.5
"""This is an A100's nominal rate in fp32."""


@dataclass(frozen=True)
class DenseOption:
    """The dense model with these submodules recomputed: its bytes on a rank, and its times."""

    points: tuple[str, ...]
    bytes_by_purpose: dict[str, int]
    compute_ms: float
    all_reduce_ms: float
    step: TracedStep

    @property
    def size(self) -> int:
        return sum(self.bytes_by_purpose.values())

    @property
    def total_ms(self) -> float:
        return self.compute_ms + self.all_reduce_ms


class DenseModel:
    """Traces the dense model at any batch size, and remembers each trace."""

    def __init__(
        self, module: nn.Module, args: Sequence[Any], step: StepOptions, tflops: float
    ) -> None:
        require_number("dense_tflops", tflops, low=1e-6)
        self._original, self._args, self._step = module, args, step
        self._flops_per_ms = tflops * 1e9
        self.traced: dict[tuple[int, tuple[str, ...]], Trace] = {}
        self._sets: list[tuple[str, ...]] | None = None
        self.is_cut_short = False
        """The last call of `options` left some sets out, for lack of time."""

    @property
    def assumptions(self) -> str:
        """How it is traced and timed, in words."""
        step, optimizer = self._step, self._step.optimizer or "sgd"
        name = optimizer if isinstance(optimizer, str) else "of the user's own"
        words = ["inference" if step.inference else f"optimizer {name}"]
        words += ["autocast"] if step.autocast else []
        words += [f"in {step.dtype}"] if step.dtype else []
        return f"traced, {', '.join(words)}, timed at {self._flops_per_ms / 1e9:g} TFLOP/s"

    def _trace(self, batch_size: int, points: tuple[str, ...]) -> Trace:
        if (batch_size, points) not in self.traced:
            self.traced[batch_size, points] = trace_step(
                self._original, self._args, self._step, batch_size, points
            )
        return self.traced[batch_size, points]

    def option(
        self, batch_size: int, topology: Topology, points: tuple[str, ...] = ()
    ) -> DenseOption:
        """Time is the traced arithmetic at the given rate, plus the traced memory traffic."""
        trace, world = self._trace(batch_size, points), topology.world_size
        bandwidth = topology.ddr_mem_bw if topology.compute_device == "cpu" else topology.hbm_mem_bw
        local = topology.local_world_size
        link = (
            topology.intra_host_bw
            if world <= local
            else min(topology.intra_host_bw, topology.inter_host_bw * local)
        )
        sizes = dense_bytes(estimate_of(trace), world)
        recomputed = *recomputed_by(self._original), *points
        return DenseOption(
            points,
            sizes,
            trace.flops / self._flops_per_ms + trace.moved_bytes / bandwidth,
            2 * (world - 1) / world * trace.total("gradient") / link,
            TracedStep(
                sum(sizes.values()), trace.batch_bytes, self._step.optimizer, recomputed, True
            ),
        )

    def options(self, batch_size: int, topology: Topology, deadline: Deadline) -> list[DenseOption]:
        """Lists the options from no recomputation to the most, each smaller and slower.

        The sets that save the most are traced first. Past the deadline, only the first still is.
        """
        found, self.is_cut_short = [self.option(batch_size, topology)], False
        sets = self._sets if self._sets is not None else self._candidates(batch_size, topology)
        for number, points in enumerate(sets):
            if number and (batch_size, points) not in self.traced and deadline.has_passed():
                self.is_cut_short = True
                continue
            try:
                found.append(self.option(batch_size, topology, points))
            except InvalidInputError:  # For example, the block changes its input in place.
                continue
        kept = found[:1]
        for option in sorted(found[1:], key=lambda option: (option.compute_ms, option.size)):
            if option.size < (1 - TUNING.least_saving) * kept[-1].size:
                kept.append(option)
        return kept

    def settle_on(self, options: Sequence[DenseOption]) -> None:
        """From now on, only the sets of these options are traced."""
        self._sets = [option.points for option in reversed(options[1:])]

    def _candidates(self, batch_size: int, topology: Topology) -> list[tuple[str, ...]]:
        """Lists all blocks of each depth, and then ever larger sets of them.

        The blocks that hold the most memory for the time that they take come first.
        """
        trace = self._trace(batch_size, ())
        held: Counter[str] = Counter()
        for allocation in trace.allocations:
            held[allocation.made_in] += allocation.size * (
                allocation.saved and allocation.kind == "intermediate"
            )
        times = {
            name: trace.forward_flops[name] / self._flops_per_ms + moved / topology.hbm_mem_bw
            for name, moved in trace.forward_bytes.items()
        }

        def within(values: Any, path: str) -> float:
            return sum(
                v for name, v in values.items() if name == path or name.startswith(f"{path}.")
            )

        wholes, sets = [], []
        for depth in range(1, TUNING.depths + 1):
            blocks = [path for path in _blocks(self._original, "", depth) if within(held, path)]
            blocks.sort(key=lambda path: float(f"{within(times, path) / within(held, path):.2g}"))
            sizes = {
                1,
                len(blocks) - 1,
                *(
                    -(-len(blocks) * n // TUNING.sets_per_depth)
                    for n in range(1, TUNING.sets_per_depth + 1)
                ),
            }
            sets += [tuple(sorted(blocks[:size])) for size in sorted(sizes) if size > 0 and blocks]
            wholes += sets[-1:]
        return list(dict.fromkeys(wholes + sets))


def _blocks(module: nn.Module, path: str, depth: int) -> Iterator[str]:
    """Yields the submodules at this depth that have parts, or the deepest such ones above it."""
    for name, child in module.named_children():
        inner = f"{path}.{name}" if path else name
        if is_sharded(child) or not list(child.children()):
            continue
        is_list = isinstance(child, nn.ModuleList | nn.ModuleDict)
        # Recomputing would look tables up, or update running statistics, a second time.
        unsafe = any(
            is_sharded(m) or getattr(m, "track_running_stats", False) for m in child.modules()
        )
        deeper = (
            list(_blocks(child, inner, max(1, depth - (not is_list))))
            if depth > 1 or is_list or unsafe
            else []
        )
        yield from deeper or ([] if is_list or unsafe else [inner])
