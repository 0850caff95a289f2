"""What `shard_model` finds out for itself, and how it races plans."""

import gc
import random
from dataclasses import replace
from itertools import count

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.data import DataLoader
from torchrec import KeyedJaggedTensor
from torchrec.distributed.types import ShardedModule

from ilp_planner import load_plan, load_profile, shard_model
from ilp_planner.adapter import compat
from ilp_planner.costs.devices import device_called
from ilp_planner.measure.calibration import cluster_of
from ilp_planner.measure.steps import ShardedStep
from ilp_planner.sharding import choosing, entry, failing, rivals
from ilp_planner.sharding.parameters import TUNING
from ilp_planner.sharding.race import Course, Timing, winner
from tests.support.gloo import CPU, on_ranks
from tests.support.jobs import Setting, Unsharded, kinds_of, slow_links
from tests.support.models import Model, bag, only

SETTING = Setting()
RACING = {"seconds": 1000, "profile": slow_links(), "batch_size": 10**4}


@pytest.fixture
def short_laps(monkeypatch):
    for module in ("race", "failing"):
        tuning = replace(TUNING, timed_steps=(2, 2), passes=1)
        monkeypatch.setattr(f"ilp_planner.sharding.{module}.TUNING", tuning)


def generators():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_a_first_start_calibrates_and_races_and_leaves_no_trace(tmp_path, short_laps):
    def loader():
        return DataLoader(
            range(99), None, True, collate_fn=lambda n: SETTING.batch(random.randrange(n + 1))
        )

    def job(rank):
        model, states = SETTING.model(CPU), []
        before, groups = generators(), len(dist.distributed_c10d._world.pg_map)
        choosing.race = lambda *given, race=choosing.race: race(*given[:3], 1000)
        choosing.line_up = lambda *given, line_up=choosing.line_up: line_up(*given[:3], 1000, 1000)
        entry.wrap = lambda *given, wrap=entry.wrap: states.append(generators()) or wrap(*given)
        sharded = shard_model(model, loader(), SETTING.sharders(), folder=tmp_path, seconds=0.1)
        assert states == [before] and len(dist.distributed_c10d._world.pg_map) == groups
        assert sum(isinstance(one, ShardedModule) for one in gc.get_objects()) == 1
        Unsharded(SETTING).assert_is_matched_by(sharded, range(2))

    on_ranks(2, job)
    record = load_plan(tmp_path / "plan.json").job
    assert load_profile(tmp_path / "profile.json").measured_on["cluster"] == "1 host of 2 ranks"
    assert record.race[0].measured_ms > 0 and record.dense_memory.startswith("traced")
    assert f"{record.race[0].measured_ms:.4g} ms" in (tmp_path / "report.html").read_text()


def test_a_raced_plan_leaves_none_of_its_replicas_in_memory(monkeypatch, short_laps):
    run, raced = ShardedStep.run, []

    def noting_replicas(self, inputs):
        kernels = compat.dense_kernels(self.modules["ebc"])
        raced.extend(StorageWeakRef(flat.untyped_storage()) for _, flat, _ in kernels)
        run(self, inputs)

    def job(rank):
        gc.disable()
        SETTING.sharded({"a": "data_parallel"}, **RACING)
        return {one.expired() for one in raced}

    monkeypatch.setattr(ShardedStep, "run", noting_replicas)
    assert on_ranks(1, job) == [{True}]


def test_it_calibrates_again_only_on_another_cluster(tmp_path, monkeypatch):
    def calibrate(job, *_):
        job.on_first(lambda: (tmp_path / f"calibrated {job.ranks} {next(numbers)}").touch())
        return replace(load_profile("h100"), measured_on=cluster_of(job))

    numbers, grown = count(), replace(SETTING, rows={**SETTING.rows, "a": 99})
    monkeypatch.setattr(choosing, "calibrate_job", calibrate)
    arguments = {"folder": tmp_path / "job", "seconds": 1e-9}
    on_ranks(2, lambda rank: [one.sharded(**arguments) and None for one in (SETTING, grown)])
    assert load_plan(tmp_path / "job" / "plan.json").problem.tables[0].rows == 99
    on_ranks(1, lambda rank: grown.sharded(**arguments) and None)
    assert sorted(one.name for one in tmp_path.glob("cal*")) == ["calibrated 1 0", "calibrated 2 0"]


@pytest.mark.slow
def test_the_plan_that_is_measured_to_be_fastest_is_taken(tmp_path, monkeypatch):
    def time_steps(self, job, plan, seconds):
        return [10.0 + sum(one.compute_kernel == "dense" for one in plan.plan["ebc"].values())] * 3

    monkeypatch.setattr(Course, "time_steps", time_steps)
    monkeypatch.setattr(rivals, "TUNING", replace(TUNING, most_slowdown=100))
    kinds = on_ranks(2, lambda rank: kinds_of(SETTING.sharded(folder=tmp_path, **RACING)))
    result = load_plan(tmp_path / "plan.json")
    assert kinds[0] == kinds[1] == {t.name: o.sharding_type for t, o, _ in result.choices()}
    assert "data_parallel" not in kinds[0].values() and result.job.race[0].measured_ms > 10
    assert "10 ms a step, measured" in result.job.outcome and result.lower_bound_ms < result.step_ms


@pytest.mark.slow
def test_a_plan_that_fails_on_one_rank_in_a_step_is_dropped_on_all(
    tmp_path, monkeypatch, short_laps
):
    run, first = ShardedStep.run, []

    def fails_in_first_plan(self, inputs):
        if not first:
            first.append(id(self))
            if dist.get_rank() == 1:
                raise torch.OutOfMemoryError("no room")
        run(self, inputs)

    monkeypatch.setattr(ShardedStep, "run", fails_in_first_plan)
    monkeypatch.setattr(rivals, "TUNING", replace(TUNING, most_slowdown=100))
    set_timeout = failing.compat.set_timeout
    monkeypatch.setattr(
        failing.compat, "set_timeout", lambda g, s: set_timeout(g, s if first else 4)
    )

    def job(rank):
        model = SETTING.sharded(model=SETTING.model(CPU), folder=tmp_path, **RACING)
        Unsharded(SETTING).assert_is_matched_by(model, range(1))

    on_ranks(2, job)
    record = load_plan(tmp_path / "plan.json").job
    assert record.race[0].remark.startswith("it failed on rank") and record.race[1].measured_ms
    assert "a step, measured" in record.outcome and not record.outcome.startswith("Took our plan (")


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        ([[100] * 4, [98] * 4], 0),
        ([[100] * 4, [98] * 4, [90] * 4], 2),
        ([[100, 100, 130, 140], [90] * 4], 0),
        ([[], [90] * 4], 0),
        ([None, [120] * 4, [90] * 4], 2),
        ([None, None], 0),
    ],
)
def test_the_predicted_best_wins_within_the_noise(steps, expected):
    assert (
        winner([Timing(one or [], "" if one is not None else "failed") for one in steps])
        == expected
    )


def test_no_race_is_run_without_room_and_stock_is_not_run_on_a_large_model(
    tmp_path, monkeypatch, short_laps
):
    monkeypatch.setattr(rivals, "TUNING", replace(TUNING, stock_seconds_per_table_and_rank=1000))
    monkeypatch.setattr(rivals, "run_stock", None)

    def job(rank):
        SETTING.sharded(folder=tmp_path / "large", **RACING)
        monkeypatch.setattr("ilp_planner.measure.job.host_bytes", lambda: 1000)
        SETTING.sharded(folder=tmp_path / "full", **RACING)

    on_ranks(1, job)
    large, full = (load_plan(tmp_path / name / "plan.json").job for name in ("large", "full"))
    assert large.outcome.endswith("Stock's was not timed: its planner would take too long.")
    assert "No race: a copy of the shards needs" in full.outcome and not full.race


def test_times_go_by_all_ranks_mean_and_memory_by_their_peak_and_a_constraint_comes_first(tmp_path):
    def job(rank):
        lengths = torch.full((16,), (2, 10)[rank])
        batch = KeyedJaggedTensor(["f_a", "f_b"], torch.arange(int(lengths.sum())), lengths=lengths)
        drawn = count()
        endless = (batch for _ in drawn)
        model, constraints = (
            Model(ebc=[bag("a", 200), bag("b", 200)]),
            {"b": only(pooling_factors=[5.0])},
        )
        shard_model(model, endless, folder=tmp_path, seconds=0, constraints=constraints)
        return next(drawn)

    assert on_ranks(2, job) == [16, 16]
    result = load_plan(tmp_path / "plan.json")
    a, b = (table.demand for table in result.problem.tables)
    assert (a.batch_size, a.ids, b.ids) == (8, 8 * 6, 8 * 5)
    assert a.traffic.peak_ratio == pytest.approx(10 / 6, abs=1e-3)
    assert result.job.dense_memory.startswith("reserved by TorchRec's default rule")
    assert result.job.costs == "TorchRec's estimates" and not (tmp_path / "profile.json").exists()


@pytest.mark.parametrize(
    ("name", "preset"),
    [
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("NVIDIA A100-SXM4-40GB", "a100-40gb"),
        ("NVIDIA GB200", "gb200"),
        ("NVIDIA L40S", None),
    ],
)
def test_a_device_is_known_by_its_drivers_name(name, preset):
    assert getattr(device_called(name), "name", None) == preset
