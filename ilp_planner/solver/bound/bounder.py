"""The job that raises the lower bound in each round."""

from dataclasses import dataclass, field

from ilp_planner.problem.arrays import Mask
from ilp_planner.problem.settings import SolverOptions
from ilp_planner.solver.bound.aggregate_lp import root_work
from ilp_planner.solver.bound.branch_and_bound import BranchAndBound
from ilp_planner.solver.bound.cp_sat import CpSatBound
from ilp_planner.solver.bound.exhaustive import Exhaustive
from ilp_planner.solver.bound.relaxation import Relaxation
from ilp_planner.solver.instance import LEAST_GAP, Instance
from ilp_planner.solver.model.run import ModelResult
from ilp_planner.solver.options import PartialPlan
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.stopping import StoppingRule

_MOST_OVERRUN = 4
"""The first LP cannot be cut short, so it waits for a round that is not far shorter than it."""


@dataclass(frozen=True)
class Proof:
    """What one round proved, and what it met on the way.

    Attributes:
        is_refuted: No plan costs as little as was wanted.
        solutions: CP-SAT's, which the improver packs in the next round.
        plan: The exhaustive search's best, which may break a rule.
    """

    bound: float
    is_refuted: bool = False
    solutions: list[ModelResult] = field(default_factory=list)
    plan: PartialPlan | None = None


class Bounder:
    """Branches on the aggregate LP. Then it searches a small problem in full, or asks CP-SAT."""

    def __init__(self, instance: Instance, options: SolverOptions) -> None:
        self._instance, self._cp_sat = instance, CpSatBound(instance, options)
        self._exhaustive = Exhaustive(instance)
        self._branching: BranchAndBound | None = None

    @property
    def placed(self) -> Mask:
        """Marks the options whose pieces CP-SAT's model puts in slots."""
        return self._cp_sat.placed

    def run(
        self,
        relaxation: Relaxation,
        incumbent_cost: float | None,
        bound: float,
        wanted: float,
        gap: float,
        stop: StoppingRule,
    ) -> Proof:
        """Works on whether any plan costs `wanted` or less. A no proves the `gap`."""
        instance, cp_sat, exhaustive = self._instance, self._cp_sat, self._exhaustive

        def usable_up_to(cost: float) -> Mask:
            usable = relaxation.usable_up_to(instance, cost)
            return usable & self._branching.usable_up_to(cost) if self._branching else usable

        def branch(bound: float, stop: StoppingRule) -> float:
            if incumbent_cost is None or bound >= wanted:
                return bound
            return self._branch(relaxation, incumbent_cost, bound, wanted, stop)

        bound = branch(bound, stop.share(0.5))
        if exhaustive.can_gain and incumbent_cost and bound < incumbent_cost * (1 - LEAST_GAP):
            exhaustive.bound = bound
            plan = exhaustive.run(usable_up_to, relaxation, incumbent_cost, stop)
            return Proof(exhaustive.bound, plan=plan)
        if bound >= wanted and incumbent_cost is not None:
            return Proof(bound)
        cp_sat.bound = bound
        solutions = cp_sat.run(usable_up_to, wanted, gap, stop)
        return Proof(branch(cp_sat.bound, stop), cp_sat.refuted, solutions)

    def _branch(
        self, relaxation: Relaxation, cost: float, bound: float, wanted: float, stop: StoppingRule
    ) -> float:
        """The narrower the gap, the smaller the violations that are worth branching on."""
        instance = self._instance
        if self._branching is None:
            usable = relaxation.usable_up_to(instance, cost)
            if root_work(instance, usable) > _MOST_OVERRUN * stop.work:
                return bound
            self._branching = BranchAndBound(instance, usable, cost, stop)
        gap = 1 - max(bound, self._branching.bound) / cost
        self._branching.grow(wanted, gap * TUNING.branching_tolerance, stop)
        return max(bound, self._branching.bound)
