"""A frozen table stays as it is, runs only what it must, and is priced for that."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.profiler import profile
from torchrec import KeyedJaggedTensor

from ilp_planner import PlanningWarning, load_checkpoint, load_plan, shard_model
from ilp_planner.adapter import compat
from tests.cli.test_commands import run
from tests.support import jobs
from tests.support.gloo import CPU, copy_weights, features_for, local_parts, on_cpu, on_ranks
from tests.support.jobs import Setting, Unsharded, tables_of
from tests.support.models import Model, bag, only, planner, sharders

KINDS = {"a": "row_wise", "b": "data_parallel", "c": "table_wise", "d": "data_parallel"}
KINDS |= {"e": "table_wise", "s": "row_wise", "t": "table_wise"}
WAYS = {
    "requires_grad": lambda weight: weight.requires_grad_(False),
    "rate": lambda weight: compat.declare_optimizer(weight, torch.optim.SGD, {"lr": 0.0}),
    "none": lambda weight: compat.declare_optimizer(weight, None, {"optimizer": EmbOptimType.NONE}),
}


def model_with(way, names, setting):
    model = setting.model()
    for name in names:
        WAYS[way](tables_of(model)[name])
    return model


def backward_of(setting, model):
    """Says what the backward pass of a step runs: kernels, collectives and all-reduces."""
    jobs.train(setting, model, range(2))
    loss = model(setting.batch(0)).sum()
    with profile() as recorded:
        loss.backward()
    names = [event.name for event in recorded.events()]
    return (
        any("backward_codegen" in name for name in names),
        any(name in ("gloo:all_to_all", "gloo:all_gather") for name in names),
        names.count("gloo:all_reduce") - 1,  # One is the dense model's.
    )


def test_each_way_of_freezing_learns_as_the_unsharded_model():
    plain = Setting(sequences={"s": 30, "t": 40})

    def job(rank):
        for way, names in (*((way, "abcs") for way in WAYS), ("none", "abcde"), ("rate", "st")):
            model = plain.sharded(KINDS, model_with(way, names, plain))
            frozen = Setting(sequences=plain.sequences, frozen=tuple(names))
            copy_weights((unsharded := Unsharded(frozen)).model, model)
            unsharded.assert_is_matched_by(model, range(2))

    on_ranks(2, job)


def test_a_step_runs_just_the_parts_of_the_backward_pass_that_are_priced(tmp_path):
    setting = Setting()
    kinds = {name: KINDS[name] for name in setting.rows}
    cases = {
        ("requires_grad", ""): (True, True, 1),
        ("requires_grad", "ace"): (False, True, 1),
        ("requires_grad", "bd"): (True, True, 0),
        ("none", "abcde"): (False, False, 0),
        ("rate", "abcde"): (False, True, 1),
    }

    def job(rank):
        return [
            backward_of(setting, setting.sharded(kinds, model_with(*case, setting), folder=folder))
            for number, case in enumerate(cases)
            for folder in [tmp_path / str(number)]
        ]

    assert on_ranks(2, job) == [list(cases.values())] * 2
    for number, expected in enumerate(cases.values()):
        chosen = [o for _, o, _ in load_plan(tmp_path / f"{number}/plan.json").choices()]
        fused = [option.runs[0] for option in chosen if option.kernel != "dense"]
        replica = next(option.runs[0] for option in chosen if option.kernel == "dense")
        assert expected == (
            any(one.bwd_compute_ms for one in fused),
            any(one.bwd_comms_ms for one in fused),
            bool(replica.bwd_comms_ms),
        )
        copies = (replica.ddr_bytes - replica.buffer_bytes) / (replica.rows * replica.columns * 4)
        assert (copies == 1) == (not expected[2])


def test_a_rate_that_only_starts_at_zero_trains_once_it_is_raised():
    setting = Setting()

    def job(rank):
        model = setting.sharded({"a": "row_wise"}, model_with("rate", "a", setting))
        ((part, _),) = local_parts(model.state_dict()["ebc.embedding_bags.a.weight"])
        before, is_still = part.clone(), []
        for rate in (0.0, 0.1):
            for group in model.fused_optimizer.param_groups:
                group["lr"] = rate
            jobs.train(setting, model, range(2))
            is_still.append(part.equal(before))
        return is_still

    assert on_ranks(2, job) == [[True, False]] * 2


def test_under_torchrec_alone_the_whole_backward_pass_runs_and_is_priced():
    setting, made = Setting(), planner(None, dict.fromkeys("abcde", only("row_wise")))
    made.plan(setting.model(), setting.sharders())
    trained = made.result.rank_loads[0].compute_ms

    def job(rank):
        found = []
        for way in ("requires_grad", "rate"):
            plan = made.plan(model := model_with(way, "abcde", setting), setting.sharders())
            sharded = jobs.DistributedModelParallel(
                model, None, CPU, on_cpu(plan), setting.sharders()
            )
            found.append((backward_of(setting, sharded)[:2], made.result.rank_loads[0].compute_ms))
        return found

    assert on_ranks(2, job)[0] == [((True, True), trained)] * 2
    with pytest.warns(PlanningWarning, match="under EmbOptimType.NONE a fused kernel fails"):
        planner().plan(Model(ebc=[bag("a")]), sharders(optimizer=EmbOptimType.NONE))


def test_a_table_list_says_frozen(tmp_path):
    tables, plan = tmp_path / "tables.csv", tmp_path / "plan.json"
    tables.write_text("name,rows,dim,optimizer\nold,1M,64,frozen\nnew,1M,64,\n")
    flags = "--ranks", 4, "--device", "h100", "--optimizer", "adam"
    run("plan", tables, *flags, "--output", plan)
    tables.write_text("name,rows,dim\nold,1M,64\nnew,1M,64\n")
    run("plan", tables, "--previous", plan, "--output", tmp_path / "again.json")
    for path in (plan, tmp_path / "again.json"):
        old, new = load_plan(path).problem.tables
        (replica,) = next(option.runs for option in old.options if option.kernel == "dense")
        assert replica.hbm_bytes - replica.buffer_bytes == 10**6 * 64 * 4
        assert (
            replica.bwd_compute_ms
            == replica.bwd_comms_ms
            == 0
            < new.options[0].runs[0].bwd_compute_ms
        )
    run("plan", tables, "--previous", plan, "--profile", "h100", "--output", plan)
    old, new = load_plan(plan).problem.tables
    assert not any(option.runs[0].step.bwd_lookup_ms for option in old.options)
    assert all(option.runs[0].step.bwd_lookup_ms for option in new.options)


def test_learned_weights_of_a_frozen_tables_ids_keep_their_gradient():
    configs = [bag("a"), bag("b")]

    def gradient(model, takers):
        """The weights are made after the ids are distributed, as a feature processor's are."""
        scale = torch.ones(1, requires_grad=True)

        def weigh(_, given):
            ids = given[0]
            return KeyedJaggedTensor(ids.keys(), ids.values(), ids.weights() * scale, ids.lengths())

        hooks = [one.register_forward_pre_hook(weigh) for one in takers]
        model.weighted(features_for(configs, 0, weighted=True)).values().sum().backward()
        for hook in hooks:
            hook.remove()
        return float(scale.grad)

    def job(rank):
        model = Model(CPU, weighted=configs).requires_grad_(False)
        expected = gradient(model, [model.weighted])
        kinds = {"a": "table_wise", "b": "data_parallel"}
        batches = [features_for(configs, 0, weighted=True)]
        sharded = shard_model(model, batches, seconds=0, constraints=jobs.constraints_for(kinds))
        lookups = compat.lookups_of(sharded.module.weighted)
        assert gradient(sharded.module, lookups) == pytest.approx(expected)

    on_ranks(1, job)


def test_a_table_is_unfrozen_at_a_restart(tmp_path):
    def job(rank):
        model = Setting(frozen=("a",)).sharded({"a": "row_wise"}, folder=tmp_path / "job")
        jobs.train(Setting(), model, range(1))
        dcp.save(jobs.state_of(model), checkpoint_id=tmp_path / "step")
        again = Setting().sharded({"a": "row_wise"}, folder=tmp_path / "job")
        load_checkpoint(jobs.state_of(again), tmp_path / "step")
        torch.testing.assert_close(*(one(Setting().batch(rank)) for one in (model, again)))

    on_ranks(2, job)
