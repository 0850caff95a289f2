"""How many live rows a plan leaves room for, in the virtual tables that do not say."""

import numpy as np

from ilp_planner.problem.data import TIERS, is_virtual
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.shard_ids import shard_shares
from ilp_planner.wording import format_list


def store_tier(kernel: str) -> str:
    """Returns the memory in which a virtual table's kernel keeps all of its live rows."""
    return "ssd" if "ssd" in kernel else "ddr"


def room_for_rows(result: PlanResult) -> dict[str, int]:
    """Returns the rows that each of those tables can hold, if those in one tier grow alike."""
    problem, found = result.problem, dict[str, int]()
    for tier in TIERS:
        names, bytes_per_row = [], np.zeros(len(problem.ranks))
        for table, option, _ in result.choices():
            is_here = is_virtual(option.kernel) and store_tier(option.kernel) == tier
            if is_here and (demand := table.demand) and demand.traffic.live_rows is None:
                names.append((table.full_name, table.rows))
                shares = shard_shares(demand, option, len(problem.ranks), of_distinct=True)
                bytes_per_row += shares * demand.live_row_bytes
        if names and any(getattr(rank, f"{tier}_bytes") for rank in problem.ranks):
            pooled = problem.ranks_per_host if tier == "ddr" and problem.rules.pool_ddr else 1
            pools = np.arange(len(problem.ranks)) // pooled
            room = np.array([rank.storage[TIERS.index(tier)] for rank in problem.ranks], float)
            room -= [getattr(load, f"{tier}_bytes") for load in result.rank_loads]
            room, needs = np.bincount(pools, room), np.bincount(pools, bytes_per_row)
            rows = max(0, int((room[needs > 0] / needs[needs > 0]).min()))
            found |= {name: min(rows, most) for name, most in names}
    return found


def room_in_words(result: PlanResult) -> str:
    return format_list(f"{rows:,} in {name}" for name, rows in room_for_rows(result).items())
