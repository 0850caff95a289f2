"""Calibration and measured steps, on gloo ranks. Nothing here asserts how long anything takes."""

import json
import os
import subprocess
import sys
from collections import Counter
from contextlib import suppress
from unittest.mock import Mock

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torchrec.distributed import DistributedModelParallel

from ilp_planner import (
    InvalidInputError,
    PlanningWarning,
    calibrate,
    load_profile,
    measure_plan,
    save_plan,
    verify_plan,
)
from ilp_planner.commands.launch import torchrun_job
from ilp_planner.costs.profile import COLLECTIVES
from ilp_planner.costs.timeline import PHASES
from ilp_planner.measure import parameters
from ilp_planner.measure.job import Job, join
from ilp_planner.measure.stand_ins import stand_in_batch, stand_in_step
from ilp_planner.measure.steps import on_devices_of
from tests.support.gloo import CPU, batch_for, on_ranks
from tests.support.models import (
    META,
    Model,
    bag,
    cluster,
    only,
    plan_of,
    planner,
    sequence,
    sharders,
)
from tests.support.profiles import ACROSS, WITHIN, round_profile
from tests.sweep import models
from tests.sweep.cases import Case

pytestmark = pytest.mark.filterwarnings("ignore:The profile")
TABLES = {"ebc": [bag("a", 40), bag("b", 900, 32)], "weighted": [bag("w")], "ec": [sequence("s")]}
KINDS = {"a": only("data_parallel"), "b": only("row_wise"), "s": only("table_wise")}
CALLS = {
    "all_to_all": "all_to_all_single",
    "reduce_scatter": "reduce_scatter_tensor",
    "all_gather": "all_gather_into_tensor",
}


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        *(
            (make, kind)
            for make in (bag, sequence)
            for kind in ("table_wise", "column_wise", "row_wise")
        ),
        (bag, "table_row_wise"),
        (bag, "grid_shard"),
    ],
)
def test_the_collectives_that_are_priced_are_those_that_torchrec_calls(make, kind):
    constraints = {"a": only(kind, kernels=["fused"], min_partition=32, pooling_factors=[3.0])}
    model = Model(ebc=[make("a", 4000, 64)])
    _, result = plan_of(
        model, cluster(4, host=2), constraints, batch_size=500, profile=round_profile()
    )

    def link_ms(rank):
        spent, step = Counter(), stand_in_step(join(None, ""), result)
        inputs = step.distribute(stand_in_batch(result.problem, np.random.default_rng(rank)))

        def counted(name, call):
            def wrapper(output, input, *arguments, group, **named):
                is_within = dist.get_process_group_ranks(group) in ([0, 1], [2, 3])
                # The owner of a shard sends it forward, and receives its gradient.
                is_backward = torch._C._current_graph_task_id() >= 0
                size = 4 * (output if is_backward else input).numel()
                spent[is_within] += size / (WITHIN if is_within else ACROSS)[name] / 1e6
                return call(output, input, *arguments, group=group, **named)

            return wrapper

        for name, function in CALLS.items():
            setattr(dist, function, counted(name, getattr(dist, function)))
        step.run(inputs)
        return spent[True], spent[False]

    ((_, option, ranks),) = result.choices()
    expected = np.zeros((4, 2))
    for run, rank in zip(option.shards(), ranks, strict=True):
        price = run.step
        expected[rank] += (
            price.fwd_within_ms + price.bwd_within_ms,
            price.fwd_across_ms + price.bwd_across_ms,
        )
    assert np.array(on_ranks(4, link_ms, 2)) == pytest.approx(expected, rel=0.06)


@pytest.mark.parametrize(("ranks", "host", "shapes"), [(1, 1, []), (4, 2, [(2, 2), (1, 2)])])
@pytest.mark.slow
def test_calibration_gives_every_rank_one_profile_of_all_that_it_timed(ranks, host, shapes):
    def task(_rank):
        small = {
            "most_machine_bytes": 2**22,
            "least_models": 3,
            "timed_steps": (1, 1),
            "tables": (4, 4),
        }
        for name, value in small.items():
            object.__setattr__(parameters.TUNING, name, value)
        lines, state = [], torch.get_rng_state()
        profile = calibrate(seconds=0, on_progress=lines.append)
        return profile, len(lines), torch.equal(state, torch.get_rng_state())

    profiles, lines, kept_seed = zip(*on_ranks(ranks, task, host), strict=True)
    first = profiles[0]
    assert all(profile == first for profile in profiles) and all(kept_seed)
    assert lines[0] > 4 and not any(lines[1:])
    timed = [(rate.collective, (rate.hosts, rate.ranks_per_host)) for rate in first.collectives]
    assert timed == [(name, shape) for shape in shapes for name in COLLECTIVES]
    assert [rate.kernel for rate in first.lookups] == ["fused", "dense"]
    assert {"lookups", "steps"} <= set(first.held_out_errors) and first.step.basis == "measured"
    assert plan_of(Model(**TABLES), cluster(ranks, host=host), profile=first)[1].step_ms > 0


def test_a_plan_is_measured_beside_its_own_profile_and_the_model_is_left_alone():
    made = planner(cluster(2), KINDS, profile=round_profile(latency_us=100))
    plan = made.plan(Model(**TABLES), sharders())

    def task(rank):
        model = Model(CPU, **TABLES)
        before = {name: value.clone() for name, value in model.state_dict().items()}
        batches = [batch_for(TABLES, rank + seed) for seed in (0, 2)]
        found = measure_plan(plan, model, sharders(), batches, steps=2)
        again = measure_plan(
            plan, model, sharders(), batches, steps=2, profile=found.corrected_profile
        )
        torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
        return found, again

    (found, again), (other, _) = on_ranks(2, task)
    assert found == other and [phase.name for phase in found.phases] == list(PHASES)
    assert all(
        len(p.measured_ms) == len(p.predicted_ms) == 2 and max(p.predicted_ms) > 0
        for p in found.phases
    )
    assert again.predicted_ms == pytest.approx(found.measured_ms, rel=5e-3)
    assert "as measured / predicted" in repr(found)


@pytest.mark.parametrize(
    "module", ["weighted", "processed", "collision_bags", "collision_sequences"]
)
def test_wrapped_collections_are_measured_too(module):
    case = Case(module, "row_wise")
    plan = planner(cluster(2), dict.fromkeys("ab", only("row_wise"))).plan(
        models.build(case, META), [models.sharder(case)]
    )

    def task(rank):
        batch = models.batch(case, rank)
        return measure_plan(plan, models.build(case, META), [models.sharder(case)], batch, steps=1)

    found = on_ranks(2, task)[0]
    assert (found.predicted_ms, found.corrected_profile) == (None, None)
    assert "Give a profile" in repr(found)


def test_a_wrong_input_on_one_rank_is_refused_on_all():
    made = planner(cluster(2), KINDS)
    plan, batch = made.plan(Model(**TABLES), sharders()), batch_for(TABLES, 0)
    larger = plan_of(Model(**TABLES), cluster(4))[1]

    def task(rank):
        other = Model(**TABLES | {"ebc": [bag("a", 41), bag("b", 901, 32)]})
        sharded = DistributedModelParallel(Model(ebc=[bag("a")]), device=CPU)
        calls = {
            "On rank 1: .* lacks f_s": (
                plan,
                Model(**TABLES),
                None,
                [{**batch, "ec": None} if rank else batch],
            ),
            "not for this model.*has shape": (plan, other, None, [batch]),
            "sharded already": (plan, sharded, None, [batch]),
            "both the model and its batches": (plan,),
            "is for 4 ranks": (larger,),
        }
        for words, arguments in calls.items():
            with pytest.raises(InvalidInputError, match=words):
                measure_plan(*arguments)
        with pytest.raises(InvalidInputError, match="1 of the job's 2 ranks"):
            calibrate([dist.new_group([one]) for one in range(2)][rank])

    on_ranks(2, task)


def test_without_a_process_group_the_way_out_is_named():
    with pytest.raises(InvalidInputError, match="init_process_group"):
        calibrate()


@pytest.mark.slow
def test_the_command_measures_a_saved_plan_and_writes_a_corrected_profile(tmp_path):
    constraints = {"a": only("data_parallel"), "s": only("table_wise")}
    result = plan_of(Model(**TABLES), cluster(1), constraints, profile="h100")[1]
    save_plan(result, plan := tmp_path / "plan.json")
    flags = ["--profile", "h100", "--output", tmp_path / "better.json", "--device", "cpu", "--json"]
    command = [sys.executable, "-m", "ilp_planner", "measure", plan, *flags]
    found = json.loads(
        subprocess.check_output(command, env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"})
    )
    assert found["predicted_ms"] == pytest.approx(result.step_ms)
    better = verify_plan(plan, profile=load_profile(tmp_path / "better.json"))
    assert better.step_ms == pytest.approx(found["measured_ms"], rel=5e-3)


def test_a_feature_processor_is_left_without_gradients():
    case = Case("processed", "table_wise")
    plan = planner(cluster(1, device="cpu")).plan(models.build(case, META), [models.sharder(case)])

    def task(rank):
        model = models.build(case, CPU)
        measure_plan(plan, model, [models.sharder(case)], models.batch(case, rank), steps=1)
        return [name for name, weight in model.named_parameters() if weight.grad is not None]

    assert on_ranks(1, task) == [[]]


def test_saved_prices_for_other_batches_and_cold_caches_get_warnings():
    tables = {"ebc": [bag("a", 1000)]}
    cached = {"a": only("table_wise", kernels=["fused_uvm_caching"], pooling_factors=[500.0])}
    with pytest.warns(PlanningWarning, match="no lookups for fused_uvm_caching"):
        result = plan_of(Model(**tables), cluster(1), cached, profile=round_profile())[1]

    def task(rank):
        with pytest.warns(PlanningWarning) as seen:
            found = measure_plan(result, Model(**tables), None, [batch_for(tables, rank)], steps=1)
        return found.predicted_ms, " ".join(str(one.message) for one in seen)

    ((predicted, words),) = on_ranks(1, task)
    assert predicted == pytest.approx(result.step_ms)
    assert "another number of ids for ebc.a" in words and "caches of ebc.a" in words


def test_shards_go_to_the_devices_that_the_ranks_really_have():
    job = Job(None, torch.device("cuda"), 0, 4, 2, 4, 2**30, ("cuda:0", "cuda:1") * 2)
    made = planner(cluster(4), {"a": only("row_wise")})
    part = made.plan(Model(ebc=[bag("a")]), sharders()).plan["ebc"]
    placed = [str(shard.placement) for shard in on_devices_of(job, part)["a"].sharding_spec.shards]
    assert placed == ["rank:0/cuda:0", "rank:1/cuda:1", "rank:2/cuda:0", "rank:3/cuda:1"]
    assert str(part["a"].sharding_spec.shards[3].placement) == "rank:3/cuda:3"


@pytest.mark.parametrize(("error", "waits"), [(AssertionError, False), (None, True)])
def test_a_rank_that_fails_alone_does_not_wait_for_the_others(monkeypatch, error, waits):
    fake = Mock(get_world_size=lambda: 2)
    for name in ("init_process_group", "get_world_size", "destroy_process_group"):
        monkeypatch.setattr(dist, name, getattr(fake, name))
    monkeypatch.setattr("ilp_planner.measure.job.join", Mock())
    with suppress(AssertionError), torchrun_job("cpu"):
        if error:
            raise error
    assert fake.destroy_process_group.called == waits
