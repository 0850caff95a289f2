"""Counts a saved plan's memory again, for the model that it is loaded for and by today's count."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace

import torch
from torch import nn
from torchrec.distributed.planner.types import ParameterConstraints
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter import runtime
from ilp_planner.adapter.price.buffers import TableStep, own_batch_bytes
from ilp_planner.adapter.price.storage import held_bytes
from ilp_planner.adapter.read.demand import demand_of, with_variable_batches
from ilp_planner.adapter.read.dense_optimizer import DenseOptimizer, state_count
from ilp_planner.adapter.read.exchange import Choices, exchanges_of
from ilp_planner.adapter.read.kernels import cache_settings
from ilp_planner.adapter.read.model import NO_DEMAND, ModelTable
from ilp_planner.adapter.read.optimizers import optimizer_state
from ilp_planner.adapter.read.reserved import reserved_in
from ilp_planner.adapter.read.tables import TableFacts, TableKey
from ilp_planner.problem.assumptions import batch_size_of
from ilp_planner.problem.data import Option, Problem, Run, Table
from ilp_planner.problem.diff import TableSharding, shardings_of
from ilp_planner.problem.own_batch import with_own_batch
from ilp_planner.problem.result import PlanResult
from ilp_planner.problem.step import Demand

_DEFAULT = ParameterConstraints()


def saved_tables_in(
    result: PlanResult,
    plan: ShardingPlan | None,
    model: Mapping[TableKey, TableFacts] | None,
    batch_size: int | None = None,
    dense_optimizer: DenseOptimizer | None = None,
) -> list[ModelTable | None]:
    """Returns each saved table as the model has it, or without a model as its file describes it.

    The batch size and the dense optimizer are the file's, unless they are given.
    """
    problem, chosen = result.problem, list(result.choices())
    keys = [(table.module, table.name) for table in problem.tables]
    known = (
        model
        if model is not None
        else dict(zip(keys, map(_described, problem.tables), strict=True))
    )
    traffic = {table.full_name: table.demand.traffic for table in problem.tables if table.demand}
    listed = with_variable_batches([known[key] for key in keys if key in known], traffic)
    facts, options = (
        {t.key: t for t in listed},
        dict(zip(keys, (o for _, o, _ in chosen), strict=True)),
    )
    choices = [(table, _choice(table, options[table.key])) for table in listed]
    exchanges = exchanges_of(choices, batch_size or batch_size_of(problem) or 0)
    named = problem.conditions and problem.conditions.dense_optimizer
    dense_states = state_count(dense_optimizer or named or None)
    shardings = shardings_of(plan or result)

    def now(saved: Table, own: TableFacts) -> ModelTable:
        demand, exchange = _demand(saved, own, batch_size), exchanges[own.key]
        if demand.bags:
            exchange = replace(
                exchange, bags=demand.bags, samples=max(exchange.samples, demand.bags)
            )
        asked = replace(own.constraint, sharding_types=[options[own.key].sharding_type])
        table = ModelTable(
            replace(own, constraint=asked),
            optimizer_state(own),
            cache_settings(own, None),
            offers=(),
            in_pods=problem.ranks_per_host > (problem.devices_per_node or problem.ranks_per_host),
            demand=demand,
            exchange=exchange,
            ranks=len(problem.ranks),
            is_copied=bool(problem.replicas and problem.replicas.count > 1),
            dense_states=dense_states,
        )
        return table.under(shardings[own.key].settings)

    pairs = zip(problem.tables, keys, strict=True)
    return [now(table, facts[key]) if key in facts else None for table, key in pairs]


def _described(table: Table) -> TableFacts:
    is_half = table.weight_bytes < 4 * table.rows * table.dim
    dtype = torch.float16 if is_half else torch.float32
    weight = torch.empty(table.rows, table.dim, dtype=dtype, device="meta")
    is_pooled = not table.demand or bool(table.demand.bags)
    where = table.module, table.name, weight, nn.Module(), None, None, _DEFAULT, table.module
    return TableFacts(*where, is_pooled, False, False, False, False)


def _choice(table: TableFacts, option: Option) -> Choices:
    shards = table.weight.shape[1] // max(1, option.runs[0].columns)
    return Choices(frozenset([option.sharding_type]), frozenset([option.kernel]), max(1, shards))


def _demand(saved: Table, facts: TableFacts, batch_size: int | None) -> Demand:
    """It is the file's, for today's features and batch, unless a constraint says what that asks."""
    if (old := saved.demand) is None:
        return NO_DEMAND
    given, batch_size = facts.constraint, batch_size or old.batch_size
    if given.pooling_factors == _DEFAULT.pooling_factors and not given.batch_sizes:
        features = len(getattr(facts.config, "feature_names", ()))
        known = old.features or old.bags / old.batch_size or features
        growth = batch_size / old.batch_size * (max(1, features / known) if known else 1)
        return replace(old, batch_size=batch_size, ids=old.ids * growth, bags=old.bags * growth)
    offer = SimpleNamespace(
        input_lengths=given.pooling_factors,
        batch_size=batch_size,
        is_pooled=facts.pooled,
        output_dtype=given.output_dtype,
    )
    traffic = {facts.name: old.traffic}
    return demand_of(facts, offer, optimizer_state(facts), traffic, old.index_dedup)


def recounted(
    result: PlanResult, tables: Sequence[ModelTable | None], plan: ShardingPlan | None
) -> Problem:
    """Returns the problem with only each table's chosen option, at the memory that it now takes.

    `plan` is given if the tables come with their sharders, and so with their optimizer and caches.
    """
    problem, conditions = result.problem, result.problem.conditions
    is_old = not (conditions and conditions.counts_peak)
    # An estimator for inference, or one of a user's own, counts no buffers.
    has_steps = is_old or any(run.buffer_bytes for _, o, _ in result.choices() for run in o.runs)
    shardings, changed, steps = plan and shardings_of(plan), [], []
    for table, (saved, option, _) in zip(tables, result.choices(), strict=True):
        is_trained = has_steps and not option.kernel.startswith("quant")
        if table and is_trained and not runtime.is_placeholder(table, runtime.split_in(option)):
            sharding = shardings[table.facts.key] if shardings else None
            runs = (_held_now(table, option, r, sharding, problem, is_old) for r in option.runs)
            steps.append(TableStep(table, problem.ranks_per_host, problem.device))
            option = steps[-1].with_buffers(replace(option, runs=tuple(runs)))
        changed.append(replace(saved, options=(option,), stay=None))
    return replace(
        problem,
        tables=tuple(changed),
        ranks=with_own_batch(problem, own_batch_bytes(steps, reserved_in(problem))),
        objective=replace(problem.objective, limits={}),
    )


def _held_now(
    table: ModelTable,
    option: Option,
    run: Run,
    sharding: TableSharding | None,
    problem: Problem,
    is_old: bool,
) -> Run:
    """Returns the shard without its buffers. What cannot be counted again stays as it was saved."""
    kernel, demand, is_cpu = option.kernel, table.demand, problem.device == "cpu"
    saved = (
        run.hbm_bytes - run.buffer_bytes * (not is_cpu),
        run.ddr_bytes - run.buffer_bytes * is_cpu,
    )
    held = saved
    if is_old if kernel == "dense" else sharding and kernel != "key_value":
        stated = sharding and sharding.cache_factor
        factor = option.cache_factor and (stated or table.cache.default_factor)
        held = held_bytes(table, kernel, (run.rows, run.columns), factor, problem.device)
    elif is_old and kernel == "fused" and demand.batch_size:
        row = run.columns * (demand.element_bytes + demand.state_bytes) + demand.row_state_bytes
        held = (0, math.ceil(run.rows * row)) if is_cpu else (math.ceil(run.rows * row), saved[1])
    if not (is_old and demand.batch_size):  # Otherwise the saved figure has TorchRec's buffers.
        held = max(held[0], saved[0]), max(held[1], saved[1])
    return replace(run, hbm_bytes=held[0], ddr_bytes=held[1], buffer_bytes=0)
