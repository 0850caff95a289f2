"""Reserves for a factory's dense model by its trace, wherever a command plans more than once."""

from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from ilp_planner.commands.workload import Workload
from ilp_planner.files.numbers import parse_share
from ilp_planner.solver.stopping import Deadline

if TYPE_CHECKING:
    from ilp_planner.memory.recomputing import DenseOption
    from ilp_planner.planning.request import Request


class WithDense(NamedTuple):
    """A request with room for the dense model, which takes this long and recomputes these parts."""

    request: "Request"
    dense_ms: float = 0.0
    recomputed: tuple[str, ...] = ()


class Traced:
    """A dense model under the flags, or none if the workload came without example inputs.

    Attributes:
        margin: The share of each device that is reserved beyond the trace.
        assumed: The defaults that were used, written as flags.
        words: What was assumed of the dense model.
        is_cut_short: Some way to recompute was not traced, for lack of time.
    """

    def __init__(self, workload: Workload) -> None:
        from ilp_planner.memory.execution import DEFAULT_TFLOPS, dense_words
        from ilp_planner.memory.recomputing import DenseModel
        from ilp_planner.memory.reservation import DEFAULT_MARGIN
        from ilp_planner.memory.tracing import StepOptions

        setup = workload.setup
        self._model, self._extras = None, setup.rank_reserves()
        self.margin, self.words, self.is_cut_short = DEFAULT_MARGIN, "", False
        self.assumed: tuple[str, ...] = ()
        if workload.args is None:
            return
        if setup.reserve is None:
            self.assumed += (f"--reserve {self.margin:.0%}, beyond the traced dense model",)
        else:
            self.margin = parse_share(setup.reserve, "--reserve")
        self.assumed += ("--dense-optimizer sgd",) * (setup.dense_optimizer is None)
        step, args = StepOptions(optimizer=setup.dense_optimizer), tuple(workload.args)
        self._model = DenseModel(workload.request.module, args, step, DEFAULT_TFLOPS)
        self.words = dense_words(step, DEFAULT_TFLOPS)

    def plain(self, request: "Request") -> WithDense:
        """Recomputes nothing."""
        if self._model is None:
            return WithDense(request)
        return self._with(request, self._model.option(request.batch_size, request.topology))

    def extremes(self, request: "Request", deadline: Deadline) -> list[WithDense]:
        """The first recomputes nothing. A second, if there is one, recomputes the most."""
        if self._model is None:
            return [WithDense(request)]
        first, *rest = self._model.options(request.batch_size, request.topology, deadline)
        self.is_cut_short |= self._model.is_cut_short
        return [self._with(request, one) for one in (first, *rest[-1:])]

    def _with(self, request: "Request", dense: "DenseOption") -> WithDense:
        from ilp_planner.memory.reservation import FixedReservation

        reservation = FixedReservation(self.margin, self._extras, dense.step)
        return WithDense(replace(request, reservation=reservation), dense.total_ms, dense.points)
