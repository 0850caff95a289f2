"""Parses the flags, once, into typed data."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from ilp_planner.commands.settings import Goals, Setup
from ilp_planner.costs.devices import device_named
from ilp_planner.files.numbers import parse_number, parse_rate, parse_share, parse_size, parse_sizes
from ilp_planner.files.running import RunningJob, read_running_job
from ilp_planner.files.saved import load_plan
from ilp_planner.files.tablelist import (
    DTYPES,
    KERNELS,
    OPTIMIZERS,
    SHARDING_TYPES,
    WEIGHT_DTYPES,
    canonical,
)
from ilp_planner.problem.conditions import BANDWIDTHS
from ilp_planner.problem.data import MAX_RANKS, check_size
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.rules.base import GroupRule, RanksRule, Rule
from ilp_planner.problem.rules.placement import RULES, PlacementRules
from ilp_planner.problem.settings import Objective, SearchSpace, SolverOptions
from ilp_planner.problem.validation import require_timeout, require_whole
from ilp_planner.spec.earlier import with_saved_settings
from ilp_planner.spec.job import JobSpec
from ilp_planner.spec.running import with_running_job


def read_flags(setup: Setup, goals: Goals, running: RunningJob | None = None) -> JobSpec:
    """Parses them, and fills in what they leave open.

    That comes from the `running` job whose tables are planned, or else from `--previous`.
    """
    spec = parse_flags(setup, goals)
    if running and spec.inference:
        raise InvalidInputError(
            f"{running.path} is of a job that trains, and --inference takes a table list or a "
            "quantized model. Write its tables to a list."
        )
    if running:
        return with_running_job(spec, running)
    is_kept = setup.previous and setup.keep_settings
    if is_kept and (before := read_running_job(setup.previous)):
        spec = with_running_job(spec, before)
        return replace(spec, running=None, before=spec.running)
    if spec.runs_as:
        raise InvalidInputError(
            "--runs-as says how a checkpoint's tables were sharded, and no checkpoint is read. To "
            "limit a table's sharding, use the table list's sharding_types and kernels."
        )
    return with_saved_settings(spec, load_plan(str(setup.previous)).problem) if is_kept else spec


def parse_flags(setup: Setup, goals: Goals) -> JobSpec:
    if setup.ranks is not None:
        check_size(0, setup.ranks)
    for name in ("ranks_per_host", "batch_size"):
        if getattr(setup, name) is not None:
            require_whole(flag_of(name), getattr(setup, name), 1, 2**31)
    require_timeout(goals.timeout)
    rates = {name: getattr(setup, f"{name}_bandwidth") for name in BANDWIDTHS}
    rules = {kind.name: _rule_value(kind, getattr(setup, kind.name)) for kind in RULES}
    gap = parse_share(goals.gap, "--gap")
    return JobSpec(
        ranks=setup.ranks,
        ranks_per_host=setup.ranks_per_host,
        device=device_named(setup.device) if setup.device else None,
        hbm_bytes=() if setup.hbm is None else tuple(parse_sizes(setup.hbm, "--hbm")),
        ddr_bytes=None if setup.ddr is None else parse_size(setup.ddr, "--ddr"),
        ssd_bytes=None if setup.ssd is None else parse_size(setup.ssd, "--ssd"),
        bandwidths={
            n: parse_rate(text, flag_of(f"{n}_bandwidth")) for n, text in rates.items() if text
        },
        reserve=None if setup.reserve is None else parse_share(setup.reserve, "--reserve"),
        rank_reserves=_rank_reserves(setup.reserve_rank or ()),
        ascend_range=setup.ascend_range,
        profile=setup.profile,
        batch_size=setup.batch_size,
        optimizer=_choice("--optimizer", setup.optimizer, OPTIMIZERS),
        dense_optimizer=setup.dense_optimizer,
        dtype=_choice("--dtype", setup.dtype, WEIGHT_DTYPES),
        distinct_shares=_distinct_shares(setup.distinct_share or ()),
        index_dedup=setup.index_dedup,
        poolings=_by_table("--pooling", setup.pooling or (), "20"),
        inference=setup.inference,
        live_rows=_by_table("--live-rows", setup.live_rows or (), "500M", whole=True),
        mean_pooling=setup.mean_pooling,
        output_dtype=_choice("--output-dtype", setup.output_dtype, DTYPES),
        collectives_dtype=_choice("--collectives-dtype", setup.collectives_dtype, DTYPES),
        rules=PlacementRules(**rules, pool_ddr=setup.pool_ddr),
        space=SearchSpace(setup.cache_sizes, setup.column_widths),
        keep_training=setup.keep_training,
        keep_constraints=setup.keep_constraints,
        runs_as=tuple(map(_runs_as, setup.runs_as or ())),
        previous=setup.previous,
        keep_checkpoints=setup.keep_checkpoints,
        goal_changes=_goal_changes(goals),
        solver=SolverOptions(
            gap, goals.seed, goals.reproducible, goals.work, _goal_name(goals.method)
        ),
        timeout_seconds=goals.timeout,
    )


def flag_of(field: str) -> str:
    return f"--{field.replace('_', '-')}"


def _choice(flag: str, word: str | None, spellings: Mapping[str, str]) -> str | None:
    try:
        return canonical(word, spellings) if word else None
    except ValueError as error:
        raise InvalidInputError(f"{flag} {word!r} {error}.") from None


def _rank_reserves(texts: Iterable[str]) -> dict[int, int]:
    """Repeats add up."""
    found: Counter[int] = Counter()
    for text in texts:
        listed, _, size = text.partition("=")
        if not (size and (ranks := _ranks(listed))):
            raise InvalidInputError(f"--reserve-rank {text!r} is not like 0=4GiB or 0,8-9=4GiB.")
        found.update(dict.fromkeys(ranks, parse_size(size, "--reserve-rank")))
    return dict(found)


def _distinct_shares(texts: Iterable[str]) -> dict[str, float]:
    flag, given = "--distinct-share", (text.rpartition("=") for text in texts)
    return agreeing(flag, ((n.strip(), parse_share(s, flag, whole=True)) for n, _, s in given))


def _by_table(
    flag: str, texts: Iterable[str], example: str, whole: bool = False
) -> dict[str, float]:
    found = []
    for text in texts:
        name, _, number = text.rpartition("=")
        try:
            found.append((name.strip(), float(parse_number(number.strip(), whole))))
        except ValueError as error:
            raise InvalidInputError(
                f"{flag} {text!r}: {number!r} {error}. Write item={example}."
            ) from None
    return agreeing(flag, found)


def _runs_as(text: str) -> tuple[str, str]:
    name, _, word = text.rpartition("=")
    if not (known := _choice("--runs-as", word.strip(), SHARDING_TYPES | KERNELS)):
        raise InvalidInputError(f"--runs-as {text!r} is not like item=fused_uvm.")
    return name.strip(), known


def _goal_changes(goals: Goals) -> dict[str, Any]:
    later = [_goal_name(goal) for goal in _items(goals.then or ()) if goal != "none"]
    changes = {
        "minimize": _goal_name(goals.objective) if goals.objective else None,
        "then": later if goals.then else None,
        "tolerance": parse_share(goals.tolerance, "--tolerance") if goals.tolerance else None,
        "limits": _tightest(map(_limit, goals.limit)) if goals.limit else None,
        "input_dist": goals.input_dist,
        "shard_overhead_ms": goals.shard_overhead_ms,
    }
    return {name: value for name, value in changes.items() if value is not None}


def agreeing(flag: str, pairs: Iterable[tuple[str, float]]) -> dict[str, float]:
    """Returns a repeated flag's value under each name, and refuses two values for one."""
    found: dict[str, float] = {}
    for name, value in pairs:
        if found.setdefault(name, value) != value:
            raise InvalidInputError(
                f"{flag} is given as both {found[name]:g} and {value:g}"
                f"{f' for {name}' if name else ''}. Give one of them."
            )
    return found


def _tightest(limits: Iterable[tuple[str, float]]) -> dict[str, float]:
    found: dict[str, float] = {}
    for goal, most in limits:
        found[goal] = min(most, found.get(goal, most))
    return found


def _goal_name(text: str) -> str:
    return text.strip().lower().replace("-", "_")


def _items(texts: Iterable[str]) -> list[str]:
    return [item.strip() for text in texts for item in text.split(",") if item.strip()]


def _limit(text: str) -> tuple[str, float]:
    name, _, most = text.partition("=")
    goal = Objective(_goal_name(name)).minimize
    if not goal_named(goal).is_time:
        return goal, parse_size(most, f"--limit {goal}")
    try:
        return goal, float(parse_number(most.strip().removesuffix("ms")))
    except ValueError as error:
        raise InvalidInputError(f"--limit {text!r}: {most!r} {error}. Write {goal}=8ms.") from None


def _rule_value(kind: type[Rule], given: Any) -> Any:
    if issubclass(kind, RanksRule):
        return _ranks_by_table(flag_of(kind.name), given or ())
    return [_items([group]) for group in given or ()] if issubclass(kind, GroupRule) else given


def _ranks(text: str) -> list[int]:
    """Reads ranks such as `0,2-3`. There are none if the text is anything else."""
    spans = [[end.strip() for end in item.split("-")] for item in _items([text])]
    if not all(end.isdecimal() and int(end) < MAX_RANKS for span in spans for end in span):
        return []
    return [rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1)]


def _ranks_by_table(flag: str, texts: Iterable[str]) -> dict[str, list[int]]:
    found: dict[str, list[int]] = {}
    for text in texts:
        name, _, listed = text.rpartition("=")
        if not (name and (ranks := _ranks(listed))):
            raise InvalidInputError(f"{flag} {text!r} is not like user=0 or user=0,2-3.")
        found.setdefault(name.strip(), []).extend(ranks)
    return found
