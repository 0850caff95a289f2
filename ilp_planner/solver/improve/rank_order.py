"""Orders the ranks by their lookups, where no price tells them apart.

On gloo, steps are quicker where the hosts' first ranks have the longest backward passes. On DLRM-v2
with 2 x 4 CPU ranks, sorting within hosts was 12% quicker than the reverse order, and dealing over
hosts 6% quicker again (means of eight and of twelve timings). The likely cause is the all-reduce's
ring, which loads the link of one rank in each host. It has not been tried on NCCL.
"""

from collections.abc import Callable

import numpy as np

from ilp_planner.problem.data import Placement, Plan, Problem, choices_of
from ilp_planner.problem.layouts import COLUMN_LAYOUTS
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.settings import goals_of
from ilp_planner.solver.instance import ROUNDING


def busiest_first(problem: Problem, plan: Plan, is_valid: Callable[[Plan], bool]) -> Plan:
    """Deals the ranks over the hosts, or else sorts them within each, if that costs nothing."""
    world, host = len(problem.ranks), problem.ranks_per_host
    if problem.step_model is None or world <= host or any(table.stay for table in problem.tables):
        return plan
    before, goals = PlanLoads(problem, plan), goals_of(problem.objective)
    backward, ranks = before.per_rank(before.runs["step.bwd_lookup_ms"]), np.arange(world)
    dealt = np.lexsort((ranks, ranks % host))[np.argsort(np.lexsort((ranks, -backward)))]
    for new_ranks in dealt, np.argsort(np.lexsort((-backward, ranks // host))):
        ordered = _moved(problem, plan, new_ranks.tolist())
        after = PlanLoads(problem, ordered)
        is_free = all(after.value(goal) <= before.value(goal) * (1 + ROUNDING) for goal in goals)
        if is_free and (ordered == plan or is_valid(ordered)):
            return ordered
    return plan


def _moved(problem: Problem, plan: Plan, new_ranks: list[int]) -> Plan:
    return tuple(
        Placement(at.option, tuple(new_ranks[rank] for rank in ranks))
        if option.layout in COLUMN_LAYOUTS
        else at
        for at, (_, option, ranks) in zip(plan, choices_of(problem, plan), strict=True)
    )
