"""Builds the request for a job that is planned offline, from its tables or model and its spec."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torchrec.distributed.planner.types import Topology

from ilp_planner.adapter import compat
from ilp_planner.adapter.read import ascend, building
from ilp_planner.adapter.read.demand import Traffic, checked_traffic, traffic_of
from ilp_planner.adapter.read.frozen import is_frozen
from ilp_planner.adapter.read.reserved import reserved_in
from ilp_planner.adapter.read.tables import TableFacts, find_tables, is_served
from ilp_planner.files.tablelist import TableSpec
from ilp_planner.planning.changes import unconstrained, with_collectives, with_dtype, with_outputs
from ilp_planner.planning.request import Request, read_previous
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import full_name, match_tables
from ilp_planner.problem.priced_for import batch_size_of
from ilp_planner.problem.traffic import NO_TRAFFIC, TableTraffic
from ilp_planner.spec.earlier import (
    optimizers_before,
    rules_after,
    tables_before,
    traffic_before,
)
from ilp_planner.spec.job import JobSpec
from ilp_planner.spec.running import assumed_of_running_job
from ilp_planner.wording import format_bytes, suggest

_DEFAULT_RESERVE = 0.15
"""This is the share that the stock planner reserves."""


@dataclass(frozen=True)
class Workload:
    """What a command plans.

    Attributes:
        args: A model's example inputs, if it came with any.
        assumed: The defaults that were used, written as flags.
    """

    request: Request
    spec: JobSpec
    args: tuple[Any, ...] | None
    assumed: tuple[str, ...]


def parts_of(tables: Sequence[TableSpec], spec: JobSpec) -> dict[str, Any]:
    """Returns a table list in the form in which a factory returns a model."""
    names = [name for one in tables for name in (one.name, full_name((one.module, one.name)))]
    for name in spec.poolings.keys() - {"", *names}:
        raise InvalidInputError(f"--pooling names no table {name!r}. {suggest(name, names)}")
    if spec.dtype in ("int8", "int4") and not spec.inference:
        raise InvalidInputError(f"Tables of --dtype {spec.dtype} cannot train. Add --inference.")
    tables = [_under_flags(table, spec) for table in tables]
    outputs = spec.output_dtype or "fp32"
    module, constraints = building.build_model(tables, outputs if spec.inference else None)
    traffic = {table.name: table.traffic for table in tables if table.traffic}
    return {"module": module, "constraints": constraints, "traffic": traffic, "is_listed": True}


def _under_flags(table: TableSpec, spec: JobSpec) -> TableSpec:
    """A running job's optimizer is only inferred, so there the flag replaces it."""
    names = full_name((table.module, table.name)), table.name, ""
    ids = next((spec.poolings[name] for name in names if name in spec.poolings), None)
    return replace(
        table,
        dtype=spec.dtype or table.dtype,
        optimizer=(spec.optimizer if spec.running else None) or table.optimizer,
        pooling=table.pooling if ids is None else (ids,) * len(table.pooling),
        mode="mean" if spec.mean_pooling and table.mode == "sum" else table.mode,
    )


def topology_of(spec: JobSpec, ranks: int) -> Topology:
    """At another number of ranks than the sizes of HBM are for, each has the least of them."""
    rates: dict[str, Any] = {f"{name}_bandwidth": rate for name, rate in spec.bandwidths.items()}
    ddr_rate, preset = rates.pop("ddr_bandwidth", None), spec.preset
    hbm = spec.hbm_bytes or ([preset.hbm_bytes] if preset.hbm_bytes else [])
    return building.build_topology(
        replace(preset.among(ranks), **rates),
        ranks,
        min(spec.ranks_per_host or preset.ranks_per_host, ranks),
        hbm if len(hbm) in (0, ranks) else [min(hbm)],
        ddr_cap=spec.ddr_bytes,
        ssd_cap=spec.ssd_bytes,
        ddr_mem_bw=ddr_rate and ddr_rate / 1000,
    )


def build_workload(parts: Mapping[str, Any], spec: JobSpec, **settings: Any) -> Workload:
    """`parts` has the `module`, and what came with it. `settings` are more of the request's fields.

    An earlier plan supplies the rules, and each table's optimizer and traffic.
    """
    sharders, earlier = parts.get("sharders") or building.default_sharders(), spec.earlier
    found, rules, optimizers = find_tables(parts["module"], sharders, {}), spec.rules, {}
    listed = checked_traffic(parts.get("traffic"))
    traffic = _with_shares(listed, [name for _, name in found], spec.distinct_shares)
    is_serving = is_served(found.values())
    _check_serving(spec, is_serving)
    if earlier:
        before = tables_before(earlier, {key: one.weight.shape[1] for key, one in found.items()})
        rules = rules_after(earlier, rules, before)
        optimizers = optimizers_before(earlier, before, found)
        if not parts.get("is_listed"):  # A model says for itself which of its tables are frozen.
            optimizers = {
                k: o for k, o in optimizers.items() if o != "frozen" or is_frozen(found[k])
            }
        for key, old in before.items():
            if (known := traffic_before(traffic_of(found[key], traffic), old)) != NO_TRAFFIC:
                traffic[found[key].full_name] = known
    if spec.before:
        logged = {(table.module, table.name): table for table in spec.before.tables}
        dims = {key: one.weight.shape[1] for key, one in found.items()}
        keys = match_tables({key: table.dim for key, table in logged.items()}, dims)
        optimizers = {new: logged[old].optimizer for old, new in keys.items()}
    traffic = _with_live_rows(traffic, list(found.values()), spec.live_rows)
    lacking = building.declare_missing_optimizers(
        () if is_serving else found.values(), lambda key: spec.optimizer or optimizers.get(key)
    )
    reserve = _DEFAULT_RESERVE if spec.reserve is None else spec.reserve
    dense = (reserved_in(earlier).traced, batch_size_of(earlier) or 1) if earlier else ()
    reservation = building.build_reservation(reserve, spec.rank_reserves, *dense)
    if (spec.running or spec.before) and spec.reserve is not None:
        reservation = building.AsLogged(reserve, spec.logged_reserve, spec.rank_reserves)
    if is_serving:
        reservation = building.ForServing(reserve, spec.rank_reserves)
    # The plan that runs may stay as it is. Only `--previous` asks that its checkpoints load.
    previous = spec.previous or (spec.running.shardings if spec.running else None)
    if spec.before:  # It has been read already, and a log may be large.
        previous = spec.before.plan_that_ran()
    request = Request(
        module=parts["module"],
        sharders=sharders,
        topology=topology_of(spec, spec.ranks or 1),
        batch_size=spec.batch_size or building.DEFAULT_BATCH_SIZE,
        constraints=parts.get("constraints") or {},
        reservation=reservation,
        ascend_range=spec.preset.kind == "npu" and spec.ascend_range,
        device=spec.preset.kind,
        space=spec.space,
        rules=rules,
        previous=read_previous(previous, settings["objective"]),
        keep_checkpoints=spec.keep_checkpoints and bool(spec.previous),
        timeout_seconds=spec.timeout_seconds,
        solver=spec.solver,
        traffic=traffic,
        keep_training=spec.keep_training is not False,
        dense_optimizer=spec.dense_optimizer,
        index_dedup=spec.index_dedup,
        device_name=spec.preset.name,
        **settings,
    )
    request = request if spec.keep_constraints else unconstrained(request)
    if spec.dtype:
        request = (
            replace(request, dtype=spec.dtype) if is_serving else with_dtype(request, spec.dtype)
        )
    request = with_outputs(request, spec.output_dtype) if spec.output_dtype else request
    request = (
        with_collectives(request, spec.collectives_dtype) if spec.collectives_dtype else request
    )
    if request.ascend_range:
        given = {name: getattr(request, name) for name in ("topology", "batch_size", "constraints")}
        is_default = reserve == _DEFAULT_RESERVE and not spec.rank_reserves
        given["storage_reservation"] = None if is_default else request.reservation
        ascend.check_arguments(given, request.space)
    compat.warn_if_untested()
    args = None if is_serving else parts.get("args")
    return Workload(request, spec, args, tuple(_assumed(spec, request, bool(lacking), bool(args))))


def _check_serving(spec: JobSpec, is_serving: bool) -> None:
    if not is_serving and (spec.inference or spec.dtype in ("int8", "int4")):
        raise InvalidInputError(
            "The factory's model is not quantized, so it cannot be served. Return it from "
            "TorchRec's quantize_inference_model, or give a table list."
        )
    for_training = {
        "--collectives-dtype": spec.collectives_dtype,
        "--optimizer": spec.optimizer,
        "--index-dedup": spec.index_dedup,
    }
    if is_serving and (given := [flag for flag, value in for_training.items() if value]):
        raise InvalidInputError(f"{given[0]} is for training. Leave it out, to serve.")


def _with_live_rows(
    traffic: Traffic, tables: Sequence[TableFacts], given: Mapping[str, float]
) -> dict[str, TableTraffic]:
    found, virtual = dict(traffic), [table for table in tables if table.is_virtual]
    names = [name for table in virtual for name in table.names]
    for name in given.keys() - {*names, *([""] if virtual else [])}:
        raise InvalidInputError(
            f"--live-rows names no virtual table {name!r}. {suggest(name, names)}"
        )
    for table in virtual:
        if rows := next((given[name] for name in (*table.names, "") if name in given), None):
            found[table.full_name] = replace(traffic_of(table, traffic), live_rows=int(rows))
    return found


def _with_shares(
    listed: Traffic, names: Iterable[str], given: Mapping[str, float]
) -> dict[str, TableTraffic]:
    """A share for one table takes the place of its own, and a share for all only fills gaps."""
    shares, found = dict(given), dict(listed)
    if (others := shares.pop("", None)) is not None:
        lacking = (name for name in names if found.get(name, NO_TRAFFIC).distinct_share is None)
        shares = dict.fromkeys(lacking, others) | shares
    for name, share in shares.items():
        own = listed.get(name) or listed.get(name.rpartition(".")[2]) or NO_TRAFFIC
        found[name] = replace(own, distinct_share=share, batch_size=None, distinct_shares=())
    return found


def _assumed(
    spec: JobSpec, request: Request, lacks_optimizers: bool, is_traced: bool
) -> Iterator[str]:
    if lacks_optimizers:
        yield "--optimizer sgd"
    if spec.ranks_per_host is None:
        yield f"--ranks-per-host {request.topology.local_world_size}"
    if spec.reserve is None and not is_traced:
        yield f"--reserve {_DEFAULT_RESERVE:.0%}"
    if spec.ddr_bytes is None:
        yield f"--ddr {format_bytes(request.topology.devices[0].storage.ddr, 0).replace(' ', '')}"
    if spec.batch_size is None:
        yield f"--batch-size {request.batch_size}"
    if spec.preset.hbm_bandwidth is None and not request.profile:
        yield "TorchRec's default bandwidths" + " (--device)" * bool(spec.running)
    if not any(one.distinct_share for one in request.traffic.values()):
        if request.profile:
            yield "evenly spread ids, for want of --distinct-share"
        if spec.index_dedup:
            yield "no memory saved by --index-dedup, for want of a distinct_share"
    yield from assumed_of_running_job(spec)
    if (spec.earlier or spec.before) and spec.previous:
        yield f"the settings of {spec.previous}"
