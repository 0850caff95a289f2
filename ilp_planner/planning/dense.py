"""Reserves for a workload's dense model by its trace, if it came with example inputs."""

from dataclasses import dataclass, replace

from ilp_planner.memory.recomputing import DEFAULT_TFLOPS, DenseModel, DenseOption
from ilp_planner.memory.reservation import DEFAULT_MARGIN, FixedReservation
from ilp_planner.memory.tracing import StepOptions
from ilp_planner.planning.request import Request
from ilp_planner.planning.workload import Workload
from ilp_planner.solver.stopping import Deadline


@dataclass(frozen=True)
class WithDense:
    """A request with room for the dense model, which takes this long and recomputes these parts."""

    request: Request
    dense_ms: float = 0.0
    recomputed: tuple[str, ...] = ()


class Traced:
    """Without example inputs, it has no `model`, and leaves each request as it is.

    Attributes:
        bare: What is reserved beyond the trace.
        assumed: The defaults that were used, written as flags.
        is_cut_short: Some way to recompute was not traced, for lack of time.
    """

    def __init__(self, workload: Workload) -> None:
        spec, self.is_cut_short = workload.spec, False
        margin = DEFAULT_MARGIN if spec.reserve is None else spec.reserve
        self.bare = FixedReservation(margin, spec.rank_reserves)
        self.model: DenseModel | None = None
        self.assumed: list[str] = []
        if workload.args is not None:
            step, args = StepOptions(optimizer=spec.dense_optimizer), tuple(workload.args)
            self.model = DenseModel(workload.request.module, args, step, DEFAULT_TFLOPS)
            if spec.reserve is None:
                self.assumed.append(f"--reserve {margin:.0%}, beyond the traced dense model")
            if spec.dense_optimizer is None:
                self.assumed.append("--dense-optimizer sgd")

    def plain(self, request: Request) -> WithDense:
        """Recomputes nothing."""
        if self.model is None:
            return WithDense(request)
        return self._with(request, self.model.option(request.batch_size, request.topology))

    def extremes(self, request: Request, deadline: Deadline) -> list[WithDense]:
        """The first recomputes nothing. A second, if there is one, recomputes the most."""
        if self.model is None:
            return [WithDense(request)]
        first, *rest = self.model.options(request.batch_size, request.topology, deadline)
        self.is_cut_short |= self.model.is_cut_short
        return [self._with(request, one) for one in (first, *rest[-1:])]

    def _with(self, request: Request, dense: DenseOption) -> WithDense:
        reserving = replace(request, reservation=self.bare.beside(dense.step))
        return WithDense(reserving, dense.total_ms, dense.points)
