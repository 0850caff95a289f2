"""Carries a saved plan's settings over to a new call, wherever no flag replaces them."""

import math
import warnings
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ilp_planner.analysis.solving import for_steps
from ilp_planner.commands.settings import Goals, Setup
from ilp_planner.costs.devices import DEVICES, Device, device_named
from ilp_planner.files.profiles import PRESETS
from ilp_planner.files.saved import load_plan
from ilp_planner.files.tablelist import OPTIMIZERS
from ilp_planner.problem.assumptions import batch_size_of, declares_sgd
from ilp_planner.problem.conditions import Conditions
from ilp_planner.problem.data import Problem, Table, device_tier
from ilp_planner.problem.errors import PlanningWarning
from ilp_planner.problem.goals import STEP_TIME
from ilp_planner.problem.matching import Key, full_name, match_tables
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import Objective
from ilp_planner.problem.traffic import NO_TRAFFIC, TableTraffic
from ilp_planner.problem.variations import AMPLE_BYTES, dense_reserve_bytes, fixed_reserve_bytes


def earlier_problem(setup: Setup) -> Problem | None:
    """Returns the problem of `--previous`, if its settings are to be kept."""
    return load_plan(setup.previous).problem if setup.previous and setup.keep_settings else None


def with_saved_settings(setup: Setup, old: Problem | None) -> Setup:
    """Fills in the flags that were not given, from the problem of an earlier plan."""
    if old is None:
        return setup
    saved = old.conditions or Conditions(1)
    ranks = old.replicas.job_ranks if old.replicas else len(old.ranks)
    device = device_named(saved.device_name if saved.device_name in DEVICES else old.device)
    flags: dict[str, Any] = {
        "ranks": ranks,
        "device": device.name,
        "batch_size": batch_size_of(old),
        "dense_optimizer": saved.dense_optimizer or None,
        "dtype": saved.dtype or None,
        "keep_training": saved.keep_training,
        "profile": _profile(setup, old, device),
        **_hardware(setup, old, device, ranks),
        **_reserves(old, setup.ranks or ranks),
    }
    return replace(
        setup,
        **{name: value for name, value in flags.items() if getattr(setup, name) is None},
        cache_sizes=setup.cache_sizes or saved.cache_sizes,
        column_widths=setup.column_widths or saved.column_widths,
        index_dedup=setup.index_dedup or any(t.demand and t.demand.index_dedup for t in old.tables),
        ascend_range=setup.ascend_range and (old.device != "npu" or "Rec SDK" in old.search_space),
    )


def _hardware(setup: Setup, old: Problem, device: Device, ranks: int) -> dict[str, Any]:
    """Another `--device` replaces all that the old one gave, and not what flags had changed."""
    sizes = [rank.hbm_bytes + rank.reserved_hbm_bytes for rank in old.ranks]
    if (setup.ranks or ranks) != len(sizes) or len(set(sizes)) == 1:
        sizes = [min(sizes)]
    flags: dict[str, Any] = {
        "ddr": f"{min(rank.ddr_bytes + rank.reserved_ddr_bytes for rank in old.ranks)}B",
        "ssd": f"{ssd}B" if (ssd := min(rank.ssd_bytes for rank in old.ranks)) else None,
    }
    is_same = _device_asked(setup, device) == device
    if is_same and old.device != "cpu":
        flags["hbm"] = "+".join(f"{size}B" for size in sizes)
    host = old.replicas.job_ranks_per_host if old.replicas else old.ranks_per_host
    if host != min(ranks, device.ranks_per_host):
        flags["ranks_per_host"] = host
    for name, rate in old.conditions.bandwidths.items() if old.conditions else ():
        preset = getattr(device.among(ranks), f"{name}_bandwidth", None)
        if not math.isclose(rate, preset) if preset else is_same:
            flags[f"{name}_bandwidth"] = f"{rate:.0f}B/s"
    return flags


def _reserves(old: Problem, ranks: int) -> dict[str, Any]:
    """Returns what the user added. The reserves for the ids and the dense model are no flags."""
    tier, saved = device_tier(old.device), old.conditions or Conditions(1)
    others = saved.reserved_for_ids + dense_reserve_bytes(old)
    fixed = [
        max(0, fixed_reserve_bytes(old, rank) - others)
        if getattr(rank, f"{tier}_bytes")
        else AMPLE_BYTES  # All of it was reserved, and the file does not say how much more.
        for rank in old.ranks
    ]
    extras = [f"0-{ranks - 1}={least}B"] if (least := min(fixed)) else []
    for rank, size in enumerate(fixed):
        copies = old.replicas.members[:, rank] if old.replicas else [rank]
        extras += [f"{one}={size - least}B" for one in copies if size > least and one < ranks]
    return {"reserve": f"{old.reserved_share * 100:.10g}%", "reserve_rank": extras or None}


def _profile(setup: Setup, old: Problem, device: Device) -> str | None:
    if old.step_model is None or (name := old.step_model.profile) not in PRESETS:
        return None
    new = _device_asked(setup, device)
    return new.profile if new and name == device.profile else name


def _device_asked(setup: Setup, old: Device) -> Device | None:
    """`size` may name several, and then there is none."""
    return None if "," in (setup.device or "") else device_named(setup.device or old.name)


def objective_after(old: Problem, goals: Goals, has_profile: bool) -> Objective:
    """Returns the earlier objective, less what no longer goes with these flags."""
    objective = old.objective
    if old.step_model and not has_profile:
        warnings.warn(
            f"The previous plan was priced by the profile {old.step_model.profile}, which its file "
            "does not hold, so this one is for TorchRec's estimates. Give --profile again.",
            PlanningWarning,
            stacklevel=4,
        )
    limits = {n: most for n, most in objective.limits.items() if has_profile or n != STEP_TIME.name}
    objective = replace(objective, limits=limits)
    lacks_step = STEP_TIME.name in objective.goals and not has_profile
    later = goals.later_goals() or ()
    if goals.objective or lacks_step or objective.minimize in later:
        return replace(
            objective, minimize=Objective().minimize, then=None, tolerance=0.0, prefetch=False
        )
    return for_steps(objective) if has_profile and not old.step_model else objective


def tables_before(old: Problem, dims: Mapping[Key, int]) -> dict[Key, Table]:
    """Returns the earlier problem's table for each of the model's that it has, at any dim."""
    tables = {(table.module, table.name): table for table in old.tables}
    return {new: tables[key] for key, new in match_tables(dict.fromkeys(tables), dims).items()}


def optimizers_before(
    old: Problem, before: Mapping[Key, Table], keys: Iterable[Key]
) -> dict[Key, str | None]:
    """Names each table's earlier optimizer, if one was declared. A new table gets the commonest."""

    def name_of(table: Table) -> str | None:
        name = (
            OPTIMIZERS.get(table.demand.optimizer.lower().replace("_", ""))
            if table.demand
            else None
        )
        is_assumed = name == "sgd" and not declares_sgd(old)
        return None if is_assumed else name

    usual = next(iter(Counter(map(name_of, old.tables)).most_common(1)), (None,))[0]
    return {key: name_of(before[key]) if key in before else usual for key in keys}


def traffic_before(own: TableTraffic, old: Table) -> TableTraffic:
    """Fills in what the earlier plan knew of a table's ids. Its pooling is the model's to say."""
    earlier = replace(old.demand.traffic, pooling_factors=()) if old.demand else NO_TRAFFIC
    if own == NO_TRAFFIC:
        return earlier
    return replace(own, distinct_share=own.distinct_share or earlier.distinct_share)


def rules_after(old: Problem, given: PlacementRules, before: Mapping[Key, Table]) -> PlacementRules:
    """A flag replaces all earlier rules of its kind. Tables that have gone are left out of them."""
    names = {table.full_name: full_name(key) for key, table in before.items()}

    def now(name: str) -> str | None:
        return names.get(old.tables[old.index_of(name)].full_name)

    def carried(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {new: ranks for name, ranks in value.items() if (new := now(name))}
        if isinstance(value, tuple | list):
            groups = (list(filter(None, map(now, group))) for group in value)
            return [group for group in groups if group]
        return value

    return PlacementRules(
        **{name: vars(given)[name] or carried(value) for name, value in vars(old.rules).items()}
    )
