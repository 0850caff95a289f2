"""A job goes on from its folder, or from another job's plan or checkpoint."""

import logging
import random
import warnings
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.sharding_plan import (
    column_wise,
    construct_module_sharding_plan,
    table_wise,
)
from torchrec.distributed.types import ShardingPlan
from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from ilp_planner import InvalidInputError, load_checkpoint, load_plan
from ilp_planner.adapter.read.output_order import output_order
from ilp_planner.adapter.read.tables import find_tables
from ilp_planner.files.checkpoints import read_checkpoint
from ilp_planner.problem.diff import shardings_of
from ilp_planner.sharding.checkpoint_plan import shardings_in
from tests.support import jobs
from tests.support.gloo import CPU, copy_weights, local_parts, on_cpu, on_ranks
from tests.support.jobs import Setting, Unsharded, state_of, train
from tests.support.models import Model, bag, cluster, only, planner, sharders

MIXED = {
    "a": "row_wise",
    "b": "data_parallel",
    "c": "table_wise",
    "d": "row_wise",
    "e": "table_wise",
}


def assert_close(actual, expected):
    torch.testing.assert_close(torch.tensor(actual), torch.tensor(expected))


def stock_plan(setting, kinds, ranks=2):
    stock = EmbeddingShardingPlanner(
        Topology(ranks, "cpu"), constraints=jobs.constraints_for(kinds)
    )
    return stock.plan(setting.model(), setting.sharders())


def saved_by_torchrec(setting, plan, folder):
    """Saves after two steps. Returns each rank's outputs of the next two."""

    def job(rank):
        model = setting.under_torchrec(plan)
        train(setting, model, range(2))
        dcp.save(state_of(model), checkpoint_id=folder)
        return [one.tolist() for one in train(setting, model, range(2, 4))]

    return on_ranks(2, job)


def resumed(setting, checkpoint, steps=range(2, 4), then_save=None, **arguments):
    def job(rank):
        model = setting.sharded(**arguments)
        load_checkpoint(state_of(model), checkpoint)
        if then_save:
            dcp.save(state_of(model), checkpoint_id=then_save)
        return [one.tolist() for one in train(setting, model, steps)]

    return on_ranks(2, job)


def test_a_restart_reuses_the_plan_and_on_other_ranks_goes_on_as_the_unsharded_model(tmp_path):
    setting, folder = Setting(sequences={"s": 30, "t": 40}), tmp_path / "job"

    def first(rank):
        model = setting.sharded(MIXED, folder=folder if rank == 0 else "/no/such/folder")
        copy_weights(setting.model(CPU), model)
        train(setting, model, range(2))
        dcp.save(state_of(model), checkpoint_id=tmp_path / "step")
        written = (folder / "plan.json").stat().st_mtime_ns
        assert str(setting.sharded(folder=folder, seconds=1000).plan) == str(model.plan)
        assert (folder / "plan.json").stat().st_mtime_ns == written

    def second(rank):
        model = setting.sharded({"a": "data_parallel", "b": "table_wise"}, folder=folder)
        dcp.load(state_of(model), checkpoint_id=tmp_path / "step")
        unsharded = Unsharded(setting)
        unsharded.train(range(2), ranks=2)
        unsharded.assert_is_matched_by(model, range(2, 4))

    on_ranks(2, first)
    on_ranks(3, second)
    assert len(load_plan(folder / "plan.json").problem.ranks) == 3
    assert len(load_plan(folder / "plan.replaced-1.json").problem.ranks) == 2


def test_a_job_goes_on_from_stocks_checkpoint_and_then_from_its_own(tmp_path, caplog):
    """Stock's replica stays with the dense optimizer, and the halves keep their row-wise state."""
    setting, old, folder = Setting(sequences={"s": 30, "t": 40}), tmp_path / "old", tmp_path / "job"
    with caplog.at_level(logging.INFO, "torchrec.distributed.planner.stats"):
        plan = stock_plan(setting, MIXED | {"c": "halves", "s": "row_wise", "t": "table_wise"})
    (tmp_path / "job.log").write_text(caplog.text)
    expected = saved_by_torchrec(setting, plan, old)
    own = tmp_path / "own"
    first = resumed(setting, old, then_save=own, previous=old, folder=folder, constraints={})
    assert_close(first, expected)
    inherited = load_plan(folder / "plan.json").job.inherited
    assert [name for _, name in inherited.output_order] == list("adbcest")
    assert inherited.dense_trained == (("ebc", "b"),)
    for arguments in (
        {"previous": own, "folder": folder},
        {"previous": folder},
        {"previous": plan},
        {"previous": tmp_path / "job.log"},
    ):
        assert_close(resumed(setting, own, **arguments), expected)
    with pytest.raises(AssertionError, match=r"only its plan\.json shows"):
        resumed(setting, own, previous=own)
    for checkpoint in (old, own):
        with pytest.raises(AssertionError, match="trained on another order of outputs"):
            resumed(setting, checkpoint)


def test_a_dense_optimizers_saved_state_is_never_dropped(tmp_path):
    def job(rank):
        model = Setting().sharded()

        def with_adam():
            weights = dict(in_backward_optimizer_filter(model.named_parameters()))
            dense = KeyedOptimizerWrapper(weights, torch.optim.Adam)
            return dense, {"optimizer": CombinedOptimizer([model.fused_optimizer, dense])}

        (old, saved), (new, state) = with_adam(), with_adam()
        old.init_state()
        old.state[model.module.top.bias]["exp_avg"].fill_(7)
        dcp.save(saved, checkpoint_id=tmp_path)
        with pytest.raises(InvalidInputError, match=r"top\..*call its init_state\(\) first"):
            load_checkpoint(state, tmp_path)
        new.init_state()
        load_checkpoint(state, tmp_path)
        assert new.state[model.module.top.bias]["exp_avg"].tolist() == [7] * 4

    on_ranks(2, job)


def by_hand(setting, **types):
    plan = construct_module_sharding_plan(
        setting.model().ebc, types, setting.sharders()[0], 2, 2, "cpu"
    )
    for entry in plan.values():
        entry.compute_kernel = "fused"
    return ShardingPlan({"ebc": plan})


def test_a_whole_table_whose_state_is_listed_out_of_turn_is_not_read_as_table_wise(tmp_path):
    setting = Setting()
    types = {name: table_wise(rank=0) for name in "abcde"} | {"b": column_wise(ranks=[0])}
    expected = saved_by_torchrec(setting, by_hand(setting, **types), tmp_path)
    assert_close(resumed(setting, tmp_path, previous=tmp_path), expected)


def test_two_orders_with_one_metadata_are_told_apart_only_by_the_constraints(tmp_path):
    setting, old, other = Setting(rows={"a": 40, "b": 50}), tmp_path / "old", tmp_path / "other"
    plan = by_hand(setting, a=table_wise(rank=1), b=column_wise(ranks=[0]))
    expected = saved_by_torchrec(setting, plan, old)
    plan = by_hand(setting, a=table_wise(rank=1), b=table_wise(rank=0))
    saved_by_torchrec(setting, plan, other)
    assert list(read_checkpoint(old).tensors.items()) == list(
        read_checkpoint(other).tensors.items()
    )
    tables = find_tables(setting.model(), setting.sharders(), {})
    with pytest.raises(InvalidInputError, match="does not show which sharding type"):
        shardings_in(read_checkpoint(old), tables, lambda ranks: [], has_constraints=False)
    told = jobs.constraints_for({"b": "column_wise"})
    assert_close(resumed(setting, old, previous=old, constraints=told), expected)


@pytest.mark.slow
def test_previous_comes_before_a_folder_whose_plan_has_another_order(tmp_path):
    setting, old, folder = Setting(), tmp_path / "old", tmp_path / "job"
    expected = saved_by_torchrec(setting, stock_plan(setting, MIXED), old)
    on_ranks(2, lambda rank: setting.sharded(MIXED, folder=folder) and None)
    assert_close(resumed(setting, old, previous=old, folder=folder), expected)


def test_a_checkpoint_of_shard_model_keeps_the_collections_own_order(tmp_path):
    setting = Setting(optimizer=torch.optim.SGD)

    def job(rank):
        model = setting.sharded(MIXED)
        dcp.save({"model": model}, checkpoint_id=tmp_path)
        jobs.assert_learns_as_unsharded(setting, setting.sharded(previous=tmp_path), range(1))

    on_ranks(2, job)


def test_without_optimizer_state_stocks_own_plan_settles_what_was_replicated(tmp_path):
    setting = Setting(optimizer=torch.optim.SGD)
    kinds = {"a": "row_wise"}
    constraints = jobs.constraints_for(kinds) | {
        name: only("data_parallel", "table_wise") for name in "bcde"
    }
    plan = EmbeddingShardingPlanner(Topology(2, "cpu"), 4, constraints=constraints).plan(
        setting.model(), setting.sharders()
    )
    expected = saved_by_torchrec(setting, plan, tmp_path)
    assert_close(resumed(setting, tmp_path, previous=tmp_path, constraints=constraints), expected)


def test_a_checkpoint_that_does_not_show_its_order_is_refused(tmp_path, monkeypatch):
    setting = Setting(optimizer=torch.optim.SGD)
    saved_by_torchrec(setting, stock_plan(setting, MIXED), tmp_path)
    monkeypatch.setattr("ilp_planner.sharding.start._stock_plans", lambda inputs, ranks: [])
    with pytest.raises(
        AssertionError, match=r"does not show whether each of ebc\..* was replicated"
    ):
        resumed(setting, tmp_path, previous=tmp_path)


def test_the_order_that_is_worked_out_for_a_plan_is_the_one_that_it_runs_with():
    kinds = (
        "table_wise",
        "column_wise",
        "table_column_wise",
        "table_row_wise",
        "row_wise",
        "data_parallel",
    )

    def drawn(seed):
        rng = random.Random(seed)
        configs = [bag(f"t{n}", rng.randint(20, 99), rng.choice((8, 16, 32))) for n in range(12)]
        some = rng.sample(kinds, 3)
        constraints = {
            one.name: only(
                rng.choice(some), min_partition=8, stochastic_rounding=rng.choice((None, False))
            )
            for one in configs
        }
        plan = planner(cluster(4, host=2), constraints).plan(Model(ebc=configs), sharders())
        return configs, plan

    cases = list(map(drawn, range(5)))

    def job(rank):
        models = (
            jobs.DistributedModelParallel(Model(ebc=c), plan=on_cpu(p), sharders=sharders())
            for c, p in cases
        )
        return [
            one.module.ebc(jobs.features_for(c, 0)).keys()
            for one, (c, _) in zip(models, cases, strict=True)
        ]

    for (configs, plan), keys in zip(cases, on_ranks(4, job, host=2)[0], strict=True):
        tables = find_tables(Model(ebc=configs), sharders(), {})
        entries = {("ebc", name): entry for name, entry in plan.plan["ebc"].items()}
        assert [
            f"f_{name}" for _, name in output_order(tables, shardings_of(plan), entries)
        ] == keys


def whole(value):
    """Returns the tensor that the ranks' parts make up."""
    parts = [None] * 2
    torch.distributed.all_gather_object(
        parts, value is not None and (value.size(), local_parts(value))
    )
    found = torch.zeros(next(filter(None, parts))[0])
    for part, index in (pair for _, some in filter(None, parts) for pair in some):
        found[index] = part
    return found


def test_grown_tables_load_their_old_rows_and_state_and_keep_their_new_rows(tmp_path):
    small, kinds = Setting(sequences={"s": 30}), MIXED | {"c": "halves", "s": "row_wise"}
    grown = replace(
        small, rows={**small.rows, "a": 75, "b": 47, "c": 90}, sequences={"s": 41, "new": 9}
    )

    def tensors(model):
        states = model.fused_optimizer.state_dict()["state"].values()
        named = {
            **model.state_dict(),
            **{key: one for state in states for key, one in state.items()},
        }
        keys = [key for key in named if "embedding" in key] + [
            f"{name}.momentum1" for name in "abcs"
        ]
        return {key: whole(named.get(key)) for key in keys}

    def job(rank):
        model = small.sharded(kinds, folder=tmp_path / "job")
        train(small, model, range(3))
        dcp.save(state_of(model), checkpoint_id=tmp_path / "step")
        old, model = tensors(model), grown.sharded(kinds, folder=tmp_path / "job")
        expected = tensors(model)
        load_checkpoint(state_of(model), tmp_path / "step")
        for key, value in old.items():
            shards = 2 if key == "c.momentum1" else 1
            assert value.any()
            expected[key].view(shards, -1)[:, : value.numel() // shards] = value.view(shards, -1)
        torch.testing.assert_close(tensors(model), expected, atol=0, rtol=0)
        dcp.save(state_of(model), checkpoint_id=tmp_path / "later")
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            fewer = replace(grown, sequences={"s": 41}).sharded(kinds)
            load_checkpoint({"model": fewer}, tmp_path / "later")
        left = [one for one in said if "from model.ec.embeddings.new.weight in" in str(one.message)]
        assert len(left) == (rank == 0)
        with pytest.raises(InvalidInputError, match="Only a table that gained rows"):
            load_checkpoint({"model": small.sharded(kinds)}, tmp_path / "later")
        with pytest.raises(InvalidInputError, match=r"has no net\.ebc.*Did you mean 'model\.ebc"):
            load_checkpoint({"net": model}, tmp_path / "later")

    on_ranks(2, job)
