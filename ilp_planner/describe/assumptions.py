"""All that a problem's figures rest on, in words, so that a page can be sent on as it is."""

from collections.abc import Iterable, Mapping

from ilp_planner.problem.conditions import BANDWIDTHS
from ilp_planner.problem.data import Problem, Table, device_tier
from ilp_planner.problem.priced_for import (
    batch_size_of,
    has_old_count,
    may_replicate,
    recomputed_in,
)
from ilp_planner.problem.rules.placement import rules_in
from ilp_planner.problem.settings import limits_of
from ilp_planner.problem.step import Demand
from ilp_planner.problem.variations import fixed_reserve_bytes
from ilp_planner.wording import format_bytes, format_list, format_tally, plural

NO_PROFILE = "none: one from `calibrate`, or a preset, plans for the cluster's real step time"
_OLD_COUNT = (
    "as saved, with TorchRec's estimate of a step's buffers, which is too low. `verify --tables` "
    "counts a step's peak"
)


def assumption_rows(problem: Problem, varied: str = "") -> dict[str, str]:
    """Returns them by their labels, less what is `varied`: ranks, hbm_bytes or batch_size."""
    demands = [table.demand for table in problem.tables if table.demand]
    rows = {
        "cluster": _cluster(problem, varied),
        "groups": _groups(problem),
        "reserved": _reserved(problem),
        "recomputed": format_list(recomputed_in(problem), 1000),
        "replicas": _replicas(problem),
        "memory": _OLD_COUNT if has_old_count(problem) else "",
        "bandwidths": _bandwidths(problem),
        "profile": problem.step_model.profile
        if problem.step_model
        else NO_PROFILE * (not problem.is_serving),
        "tables": _tables(problem, demands),
        "virtual": _virtual(problem),
        "batch": _batch(problem, demands, varied),
        "asked for": _demands_of_the_user(problem),
    }
    return {label: words for label, words in rows.items() if words}


def side_by_side(named: Mapping[str, Mapping[str, str]]) -> dict[str, str]:
    """Merges several problems' rows. Where those differ, each gets a row under its name."""
    merged = {}
    for label in dict.fromkeys(label for rows in named.values() for label in rows):
        words = {name: rows.get(label, "none") for name, rows in named.items()}
        if len(distinct := set(words.values())) == 1:
            merged[label] = distinct.pop()
        else:
            merged |= {f"{label}, {name}": one for name, one in words.items()}
    return merged


def _span(sizes: Iterable[int]) -> str:
    distinct = sorted(set(sizes))
    return " to ".join(dict.fromkeys(map(format_bytes, (distinct[0], distinct[-1]))))


def _cluster(problem: Problem, varied: str) -> str:
    ranks, replicas = problem.ranks, problem.replicas
    name = (problem.conditions and problem.conditions.device_name) or problem.device
    if varied != "ranks":
        count = replicas.job_ranks if replicas else len(ranks)
        name = f"{count:,} x {name}"
    host = replicas.job_ranks_per_host if replicas else problem.ranks_per_host
    memory = {
        "HBM": [rank.hbm_bytes + rank.reserved_hbm_bytes for rank in ranks],
        "DDR": [rank.ddr_bytes + rank.reserved_ddr_bytes for rank in ranks],
    }
    if varied == "hbm_bytes":
        del memory["HBM"]
    kernels = {option.kernel for table in problem.tables for option in table.options}
    if any(kernel == "key_value" or "ssd" in kernel for kernel in kernels):
        memory["SSD"] = [rank.ssd_bytes for rank in ranks]
    each = " and ".join(f"{_span(sizes)} of {tier}" for tier, sizes in memory.items() if any(sizes))
    return f"{name}, {host} to a host" + f", each with {each}" * bool(each)


def _groups(problem: Problem) -> str:
    if (replicas := problem.replicas) is None:
        return ""
    if replicas.count == 1:
        return "one, of all ranks"
    steps = "step" if replicas.sync_every == 1 else f"{replicas.sync_every:,} steps"
    return (
        f"{replicas.count} {replicas.layout} groups of {plural(replicas.group_size, 'rank')}, "
        f"{problem.ranks_per_host} to a host, synchronised every {steps}"
    )


def _reserved(problem: Problem) -> str:
    tier = device_tier(problem.device)
    if not any(sizes := [getattr(rank, f"reserved_{tier}_bytes") for rank in problem.ranks]):
        return ""
    if tier == "ddr" or not problem.reserved_share:
        return f"{_span(sizes)} of a rank's {tier.upper()}"
    fixed = [fixed_reserve_bytes(problem, rank) for rank in problem.ranks]
    return f"{problem.reserved_share * 100:.3g}% of HBM" + f", and {_span(fixed)} more" * any(fixed)


def _bandwidths(problem: Problem) -> str:
    rates = problem.conditions.bandwidths if problem.conditions else {}
    listed = format_list(f"{BANDWIDTHS[n]} {float(f'{r / 1e9:.4g}'):,g}" for n, r in rates.items())
    return listed and f"in GB/s a device: {listed}"


def _tables(problem: Problem, demands: list[Demand]) -> str:
    if not (weights := sum(table.weight_bytes for table in problem.tables)):
        return ""
    words = f"{len(problem.tables):,}, with {format_bytes(weights)} of weights"
    if not demands:
        return words
    types = format_tally(f"in {one.element_bytes * 8:g}-bit weights" for one in demands)
    if problem.is_serving:
        return f"{words}; {types}; served by one process"
    optimizers = format_tally(
        "frozen" if one.frozen else one.optimizer.lower().removeprefix("exact_") for one in demands
    )
    return f"{words}; {types}; optimizer: {optimizers}"


def _virtual(problem: Problem) -> str:
    def words(table: Table, demand: Demand) -> str:
        rows, caches = demand.traffic.live_rows, table.settings.get("key_value_params", {})
        l1 = f", an L1 cache of {mib:,} MiB" if (mib := caches.get("max_l1_cache_size")) else ""
        return f"{table.full_name} ({f'{rows:,}' if rows else 'no'} live rows{l1})"

    live = [words(t, t.demand) for t in problem.tables if t.demand and t.demand.live_row_bytes]
    assumed = "each lookup is assumed to miss the L1 cache"
    return f"{format_list(live, 3)}; {assumed}" if live else ""


def _batch(problem: Problem, demands: list[Demand], varied: str) -> str:
    if not (size := batch_size_of(problem)):
        return ""
    words = [plural(size, "sample") + " a rank" * (not problem.is_serving)] * (
        varied != "batch_size"
    )
    if demands:
        known = sum(one.traffic.distinct_share is not None for one in demands)
        uneven = sum(one.traffic.is_uneven for one in demands)
        words += [f"{sum(one.ids for one in demands) / size:,.0f} ids a sample"]
        words += [f"repeated ids known for {plural(known, 'table')}"] * bool(known)
        words += [f"uneven rows in {plural(uneven, 'table')}"] * bool(uneven)
        words += ["spread evenly over the rows"] * (not known and not uneven)
        words += ["index dedup"] * any(one.index_dedup for one in demands)
    return ", ".join(words)


def _replicas(problem: Problem) -> str:
    conditions = problem.conditions
    if not (conditions and conditions.counts_peak and may_replicate(problem)):
        return ""
    return f"with the state of the dense optimizer: {conditions.dense_optimizer or 'adam, assumed'}"


def _demands_of_the_user(problem: Problem) -> str:
    objective = problem.objective
    words = [f"{goal.name} at most {goal.format(n)}" for goal, n in limits_of(objective).items()]
    words += [f"then {format_list(objective.then)}"] if objective.then else []
    words += [f"a tolerance of {objective.tolerance * 100:.3g}%"] * bool(objective.tolerance)
    words += ["input distribution counted"] * objective.input_dist
    words += [f"{objective.shard_overhead_ms:g} ms a shard"] * bool(objective.shard_overhead_ms)
    words += [f"rule {name}" for name in dict.fromkeys(r.name for r in rules_in(problem.rules))]
    words += ["pooled DDR"] * problem.rules.pool_ddr
    words += [f"budget {budget.name}" for budget in problem.budgets]
    return format_list(words, 12)
