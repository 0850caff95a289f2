"""Says which part of a predicted step is the longest."""

import numpy as np

from ilp_planner.costs.timeline import part_times
from ilp_planner.problem.data import Plan, Problem, choices_of
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.wording import format_list

_LIMITS = {
    "forward lookups": "step.fwd_lookup_ms",
    "backward lookups": "step.bwd_lookup_ms",
    "links within hosts": "step.bwd_within_ms",
    "links across hosts": "step.bwd_across_ms",
}


def what_limits(problem: Problem, plan: Plan) -> list[str]:
    """Says in words which part of the step is the longest, and what the busiest rank has in it."""
    times = sorted(part_times(problem, plan).items(), key=lambda pair: -pair[1])
    if not (total := sum(ms for _, ms in times)):
        return []
    (name, ms), others = (
        times[0],
        [f"{n} {t / total:.0%}" for n, t in times[1:] if t >= total / 200],
    )
    lines = [f"The predicted step is limited by {name}, at {ms / total:.0%} of it."]
    lines += [f"The rest is {format_list(others)}."] if others else []
    if name not in _LIMITS:
        return lines
    loads = PlanLoads(problem, plan, optional_costs=False)
    per_shard = loads.runs[_LIMITS[name]]
    if "links" in name:
        per_shard = per_shard + loads.runs[_LIMITS[name].replace("bwd", "fwd")]
    by_rank = loads.per_rank(per_shard)
    busiest, shards = int(by_rank.argmax()), iter(np.repeat(per_shard, loads.runs.counts))
    shares = {
        f"{table.full_name} ({option.sharding_type}/{option.kernel})": sum(
            next(shards) * (rank == busiest) for rank in ranks
        )
        / by_rank[busiest]
        for table, option, ranks in choices_of(problem, plan)
    }
    largest = sorted((pair for pair in shares.items() if pair[1]), key=lambda pair: -pair[1])[:3]
    mean = by_rank.mean() / by_rank[busiest]
    return [
        *lines,
        f"In {name}, rank {busiest} is the busiest, and the mean load is {mean:.0%} of its own. "
        f"Its largest parts are {format_list(f'{table} {share:.0%}' for table, share in largest)}.",
    ]
