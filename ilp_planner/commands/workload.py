"""Turns a table list or a factory, and the flags, into a request. This needs TorchRec."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ilp_planner.commands.earlier import (
    objective_after,
    optimizers_before,
    rules_after,
    tables_before,
    traffic_before,
)
from ilp_planner.commands.factories import call_factory, is_factory
from ilp_planner.commands.hardware import Hardware, read_hardware, read_profile
from ilp_planner.commands.settings import Goals, Setup
from ilp_planner.files.numbers import parse_share
from ilp_planner.files.tablelist import DTYPES, OPTIMIZERS, TableSpec, canonical, read_tables
from ilp_planner.files.text import PathLike
from ilp_planner.problem.assumptions import batch_size_of
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    PlanningError,
)
from ilp_planner.problem.settings import Objective, SearchSpace, objective_for_model
from ilp_planner.problem.traffic import NO_TRAFFIC
from ilp_planner.problem.validation import require_timeout
from ilp_planner.problem.wording import format_bytes
from ilp_planner.solver.progress import ProgressCallback

Source = PathLike | Sequence[TableSpec]
"""A table list's path, its tables, or `package.module:factory`."""

_DEFAULT_RESERVE = 0.15
"""This is the share that the stock planner reserves."""

if TYPE_CHECKING:
    from ilp_planner.planning.request import Request


@dataclass(frozen=True)
class Workload:
    """What a command plans.

    Attributes:
        setup: The flags, with those that the previous plan supplies.
        args: A model's example inputs, if it came with any.
        assumed: The defaults that were used, written as flags.
    """

    request: "Request"
    hardware: Hardware
    args: tuple[Any, ...] | None
    assumed: tuple[str, ...]
    setup: Setup


@contextmanager
def reporting_any_failure() -> Iterator[None]:
    """Reports a failure inside TorchRec, or a user's model, as a `PlanningError`."""
    from torchrec.distributed.planner.types import PlannerError

    try:
        yield
    except (PlanningError, Warning):
        raise
    except PlannerError as error:
        is_full = error.error_type.name == "INSUFFICIENT_STORAGE"  # The reservation takes it all.
        raise (NoPlanError if is_full else PlanningError)(" ".join(str(error).split())) from error
    except Exception as error:
        raise PlanningError(f"Planning failed with {type(error).__name__}: {error}") from error


def load_workload(
    source: Source,
    setup: Setup,
    goals: Goals,
    on_progress: ProgressCallback | None = None,
    earlier: Problem | None = None,
) -> Workload:
    """Flags and the table list are checked first, since importing TorchRec takes seconds.

    `earlier` is the problem that `with_saved_settings` has taken the missing flags from. It also
    supplies the goals, the rules, and each table's optimizer and traffic.
    """
    tables, hardware = read_source(source), read_hardware(setup)
    device, dtype = hardware.device, setup.dtype and _choice("--dtype", setup.dtype, DTYPES)
    reserve = _DEFAULT_RESERVE if setup.reserve is None else parse_share(setup.reserve, "--reserve")
    optimizer = setup.optimizer and _choice("--optimizer", setup.optimizer, OPTIMIZERS)
    profile, rules, solver = read_profile(setup, device), setup.rules(), goals.solver()
    objective = objective_after(earlier, goals, bool(profile)) if earlier else Objective()
    limits = objective.limits  # A flag replaces only the limit on its own goal.
    objective = objective_for_model(goals.applied_to(objective), profile)
    objective = dataclasses.replace(objective, limits={**limits, **objective.limits})
    require_timeout(goals.timeout)

    from ilp_planner.adapter import compat
    from ilp_planner.adapter.read import ascend, building
    from ilp_planner.adapter.read.demand import traffic_of
    from ilp_planner.adapter.read.reserved import reserved_in
    from ilp_planner.adapter.read.tables import find_tables
    from ilp_planner.integration.arguments import checked_traffic
    from ilp_planner.planning.request import Request, read_previous
    from ilp_planner.planning.what_if import with_dtype

    parts: dict[str, Any] = call_factory(str(source)) if tables is None else {}
    if tables is not None:
        tables = [dataclasses.replace(table, dtype=dtype or table.dtype) for table in tables]
        parts["module"], parts["constraints"] = building.build_model(tables)
        parts["traffic"] = {table.name: table.traffic for table in tables if table.traffic}
    sharders = parts.get("sharders") or building.default_sharders()
    found = find_tables(parts["module"], sharders, {})
    traffic = setup.traffic([name for _, name in found], checked_traffic(parts.get("traffic")))
    dense = (reserved_in(earlier).traced, batch_size_of(earlier) or 1) if earlier else ()
    reservation, optimizers = building.build_reservation(reserve, setup.rank_reserves(), *dense), {}
    if earlier:
        before = tables_before(earlier, {key: one.weight.shape[1] for key, one in found.items()})
        rules, optimizers = (
            rules_after(earlier, rules, before),
            optimizers_before(earlier, before, found),
        )
        for key, old in before.items():
            if (known := traffic_before(traffic_of(found[key], traffic), old)) != NO_TRAFFIC:
                traffic[found[key].full_name] = known
    lacking = building.declare_missing_optimizers(
        found.values(), lambda key: optimizer or optimizers.get(key)
    )
    request = Request(
        module=parts["module"],
        sharders=sharders,
        topology=hardware.topology(setup.ranks or 1),
        batch_size=setup.batch_size or building.DEFAULT_BATCH_SIZE,
        constraints=parts.get("constraints") or {},
        reservation=reservation,
        ascend_range=device.kind == "npu" and setup.ascend_range,
        device=device.kind,
        objective=objective,
        space=SearchSpace(setup.cache_sizes, setup.column_widths),
        rules=rules,
        previous=read_previous(setup.previous, objective),
        keep_checkpoints=setup.keep_checkpoints,
        timeout_seconds=goals.timeout,
        solver=solver,
        on_progress=on_progress,
        profile=profile,
        traffic=traffic,
        keep_training=setup.keep_training is not False,
        dense_optimizer=setup.dense_optimizer,
        index_dedup=setup.index_dedup,
        device_name=device.name,
    )
    request = with_dtype(request, dtype) if dtype else request
    if request.ascend_range:
        given = {name: getattr(request, name) for name in ("topology", "batch_size", "constraints")}
        is_default = reserve == _DEFAULT_RESERVE and not setup.reserve_rank
        given["storage_reservation"] = None if is_default else request.reservation
        ascend.check_arguments(given, request.space)
    compat.warn_if_untested()
    defaults = {
        "optimizer": "sgd" if lacking else None,
        "ranks_per_host": request.topology.local_world_size,
        "reserve": None if parts.get("args") else f"{_DEFAULT_RESERVE:.0%}",
        "ddr": format_bytes(request.topology.devices[0].storage.ddr, 0).replace(" ", ""),
        "batch_size": request.batch_size,
    }
    assumed = [
        f"--{name.replace('_', '-')} {value}"
        for name, value in defaults.items()
        if value is not None and getattr(setup, name) is None
    ]
    assumed += ["TorchRec's default bandwidths"] * (device.hbm_bandwidth is None and not profile)
    assumed += ["evenly spread ids, for want of --distinct-share"] * bool(
        profile and not any(one.distinct_share for one in request.traffic.values())
    )
    assumed += ["no gain from --index-dedup, for want of a distinct_share"] * (
        setup.index_dedup and not any(one.distinct_share for one in request.traffic.values())
    )
    assumed += [f"the settings of {setup.previous}"] if earlier and setup.previous else []
    return Workload(request, hardware, parts.get("args"), tuple(assumed), setup)


def _choice(flag: str, word: str, spellings: Mapping[str, str]) -> str:
    try:
        return canonical(word, spellings)
    except ValueError as error:
        raise InvalidInputError(f"{flag} {word!r} {error}.") from None


def read_source(source: Source) -> Sequence[TableSpec] | None:
    """Returns the tables of a list, or None if the source names a factory."""
    if not isinstance(source, str | os.PathLike):
        return source
    return None if is_factory(source) else read_tables(str(source))
