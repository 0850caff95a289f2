"""One round of a search, in which two threads work on the bound and on the plan.

The threads share nothing that changes, so the order in which they run cannot matter.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.exhaustive import Exhaustive
from ilp_planner.solver.bound.prover import Prover
from ilp_planner.solver.improve.improver import Improver, RoundStart
from ilp_planner.solver.instance import Instance
from ilp_planner.solver.model.run import ModelResult
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.parameters import SolverParameters
from ilp_planner.solver.stopping import StoppingRule, side_by_side


@dataclass(frozen=True)
class Asked:
    """Whether any plan costs `wanted` or less. A no proves the `gap`.

    Attributes:
        worth_having: Marks the options that can be part of a plan of at most the given cost.
    """

    wanted: float
    gap: float
    worth_having: Callable[[float], Mask]


class Workers:
    """The first thread is the prover's, and the second the improver's. Each may lend some of it.

    Attributes:
        solutions: What the prover met in the last round, for the improver to pack in the next.
        refuted: The last round proved that no plan costs as little as was wanted.
    """

    def __init__(
        self, instance: Instance, options: SolverOptions, parameters: SolverParameters
    ) -> None:
        self._instance, self._parameters, self._tuning = instance, parameters, parameters.stage
        self._seed, self._annealer = options.seed, Annealer(instance)
        self.prover = Prover(instance, options, parameters)
        self.improver = Improver(instance, self._annealer, options.seed, parameters)
        self._exhaustive = Exhaustive(instance)
        self.solutions: list[ModelResult] = []
        self.refuted = self._has_run = self._is_prover_stalled = self._is_improver_stalled = False

    @cached_property
    def _second_improver(self) -> Improver:
        return Improver(self._instance, self._annealer, f"second {self._seed}", self._parameters)

    @property
    def bound(self) -> float:
        return max(self.prover.bound, self._exhaustive.bound)

    def run_round(
        self, known: RoundStart, asked: Asked, work: float, stop: StoppingRule
    ) -> list[Packing | None]:
        """Each thread gets `work`, and the round counts as much as the busier one did."""
        self.prover.bound = self._exhaustive.bound = known.bound
        first, second = (StoppingRule(work, stop.deadline, stop.rates) for _ in range(2))
        self.solutions, self.refuted = [], False
        jobs = [partial(self._first_thread, known, asked, first)]
        jobs += [partial(self._second_thread, known, asked, second)]
        packings = side_by_side(jobs, stop.deadline)
        stop.count(max(stop.rates.least_step, first.work_done, second.work_done))
        self._has_run = True
        return packings

    def _is_notable(self, gain: float, known: RoundStart) -> bool:
        return not known.best or gain > (known.ceiling - known.bound) * self._tuning.least_gain

    def _is_large(self, known: RoundStart, best: Packing) -> bool:
        instance, tuning = self._instance, self._tuning
        options = int(known.relaxation.worth_having(instance, known.ceiling).sum())
        pieces = sum(len(slots) for _, slots in best.choices())
        has_many_pieces = pieces > tuning.most_patient_pieces * len(best.option)
        return has_many_pieces or tuning.is_large(options, instance.world)

    def _first_thread(self, known: RoundStart, asked: Asked, stop: StoppingRule) -> Packing | None:
        """A prover that stalls on a large model seldom gains again, so an improver takes over."""
        best, annealer = known.best, self._annealer
        if (
            self._is_prover_stalled
            and best
            and self._is_large(known, best)
            and annealer.free_tables(best)
        ):
            return self._second_improver.run(replace(known, solutions=[]), stop)
        self.solutions = self.prover.run(asked.worth_having, asked.wanted, asked.gap, stop)
        self.refuted = self.prover.refuted
        self._is_prover_stalled = not self._is_notable(self.prover.bound - known.bound, known)
        return None

    def _second_thread(self, known: RoundStart, asked: Asked, stop: StoppingRule) -> Packing | None:
        """A small problem is first searched exhaustively, for longer if the improver stalls."""
        exhaustive, improves = self._exhaustive, self._has_run or self._instance.is_a_sum
        if exhaustive.can_gain and known.best:
            share = self._tuning.exhaustive_shares[self._is_improver_stalled] if improves else 1
            how = asked.wanted, asked.gap, stop.share(share)
            if found := exhaustive.run(asked.worth_having, known.relaxation, *how):
                known = self.improver.with_plan(known, found, stop)
            if exhaustive.bound >= known.ceiling * (1 - asked.gap):
                return known.best
        if not improves:
            return known.best
        best = self.improver.run(known, stop)
        gain = known.ceiling - best.cost() if best else 0.0
        self._is_improver_stalled = not self._is_notable(gain, known)
        return best
