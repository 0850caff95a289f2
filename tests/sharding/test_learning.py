"""Under `shard_model`, a model learns what the unsharded one does, whatever the plan."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torchrec.distributed import comm_ops
from torchrec.modules.feature_processor_ import PositionWeightedModuleCollection
from torchrec.modules.fp_embedding_modules import FeatureProcessedEmbeddingBagCollection
from torchrec.optim import RowWiseAdagrad, WarmupOptimizer, WarmupPolicy, WarmupStage

from ilp_planner import load_checkpoint, load_plan, shard_model
from tests.support import jobs
from tests.support.gloo import CPU, copy_weights, features_for, local_parts, on_ranks
from tests.support.jobs import Setting, Unsharded, assert_learns_as_unsharded, kinds_of
from tests.support.models import META, Model, bag

MIXED = {"a": "row_wise", "b": "data_parallel", "c": "table_wise", "d": "data_parallel"}
MIXED |= {"e": "data_parallel"}


@pytest.mark.parametrize(
    ("optimizer", "by_class"),
    [(torch.optim.SGD, False), (torch.optim.Adagrad, True), (RowWiseAdagrad, False)],
)
def test_replicas_and_shards_are_trained_by_the_declared_optimizer(optimizer, by_class):
    setting = Setting(sequences={"s": 30, "t": 40, "u": 20}, optimizer=optimizer, by_class=by_class)

    def job(rank):
        model = setting.sharded(MIXED | {"s": "row_wise", "t": "table_wise", "u": "row_wise"})
        assert_learns_as_unsharded(setting, model)
        return [len(group["params"]) for group in jobs.dense_optimizer(model).param_groups]

    assert on_ranks(2, job) == [[2], [2]]


@pytest.mark.parametrize(
    ("optimizer", "more"),
    [(torch.optim.Adam, {"betas": (0.5, 0.9)}), (torch.optim.SGD, {"momentum": 0.8})],
)
def test_an_optimizer_unlike_the_kernels_trains_only_a_table_that_must_be_replicated(
    optimizer, more, tmp_path
):
    setting = Setting(optimizer=optimizer, more=more, by_class=True)

    def job(rank):
        model = setting.sharded(dict.fromkeys(setting.rows, "data_parallel"))
        assert_learns_as_unsharded(setting, model)
        if optimizer is not torch.optim.Adam:  # A CPU has no fused Adam.
            free = setting.sharded(batch_size=10**4, profile=jobs.slow_links())
            assert "data_parallel" not in kinds_of(free).values()
        dcp.save(jobs.state_of(model), checkpoint_id=tmp_path)
        if optimizer is torch.optim.Adam:
            load_checkpoint(jobs.state_of(setting.sharded(previous=tmp_path)), tmp_path)

    on_ranks(2, job)


def test_keep_training_allows_replicas_but_the_largest_table_stays_sharded(tmp_path):
    def job(rank):
        return kinds_of(
            Setting().sharded(batch_size=10**4, profile=jobs.slow_links(), folder=tmp_path)
        )

    assert "data_parallel" in on_ranks(2, job)[0].values()
    tables = load_plan(tmp_path / "plan.json").problem.tables
    assert [t.name for t in tables if all(one.kernel != "dense" for one in t.options)] == ["a"]


def test_a_dense_optimizer_that_is_given_every_parameter_does_not_step_a_replica():
    def job(rank):
        model = Setting().sharded(MIXED)
        model(Setting().batch(rank)).sum().backward()
        before = model.state_dict()["ebc.embedding_bags.d.weight"].clone()
        torch.optim.AdamW(model.parameters(), lr=1).step()
        return before.equal(model.state_dict()["ebc.embedding_bags.d.weight"])

    assert all(on_ranks(2, job))


def test_replicas_follow_a_schedule_and_undivided_gradients_as_shards_do():
    def job(rank):
        comm_ops.set_gradient_division(False)
        outputs = []
        for kinds in (MIXED, dict.fromkeys(MIXED, "table_wise")):
            model = Setting().sharded(kinds)
            copy_weights(Setting().model(CPU), model)
            for group in model.fused_optimizer.param_groups:
                group["lr"] = 0.5
            outputs.append(jobs.train(Setting(), model, range(3))[-1])
        torch.testing.assert_close(*outputs)

    on_ranks(2, job)


def test_pretrained_tables_keep_their_weights_and_frozen_ones_stay_under_a_schedule():
    setting = Setting(frozen=("a", "d"))

    def job(rank):
        model, unsharded = setting.sharded(MIXED, setting.model(CPU)), Unsharded(setting)
        unsharded.assert_is_matched_by(model, range(2))
        WarmupOptimizer(model.fused_optimizer, [WarmupStage(WarmupPolicy.NONE)], lr=1.0).step()
        jobs.train(setting, model, range(2))
        given, now = setting.model(CPU).state_dict(), model.state_dict()
        keys = {name: f"ebc.embedding_bags.{name}.weight" for name in "abd"}
        return {
            name: all(part.equal(given[key][at]) for part, at in local_parts(now[key]))
            for name, key in keys.items()
        }

    assert on_ranks(2, job) == [{"a": True, "b": False, "d": True}] * 2


def test_a_feature_processor_and_a_shared_feature_keep_the_collections_order():
    configs = [bag("a", features=["x", "y"]), bag("b", features=["z"]), bag("c", features=["w"])]
    shared = [bag("p", features=["x"]), bag("q", features=["z", "x"])]

    def build(device):
        positions = PositionWeightedModuleCollection(dict.fromkeys("xyzw", 4), device)
        weighted = Model(device, weighted=configs).weighted
        return torch.nn.ModuleDict(
            {
                "processed": FeatureProcessedEmbeddingBagCollection(weighted, positions),
                "plain": Model(device, ebc=shared).ebc,
            }
        )

    def job(rank):
        batch, unsharded = features_for(configs, rank), build(CPU)
        kinds = {
            "a": "table_wise",
            "b": "data_parallel",
            "c": "table_wise",
            "p": "halves",
            "q": "table_wise",
        }
        model = shard_model(
            build(META), [batch], seconds=0, constraints=jobs.constraints_for(kinds)
        )
        copy_weights(unsharded, model)
        for name, module in unsharded.items():
            actual, expected = model.module[name](batch).wait(), module(batch)
            assert actual.keys() == expected.keys()
            torch.testing.assert_close(actual.values(), expected.values())

    on_ranks(2, job)


def test_a_replica_with_no_declared_optimizer_is_left_to_the_dense_one():
    def job(rank):
        setting, constraints = Setting(), jobs.constraints_for(MIXED)
        model = shard_model(
            setting.model(),
            [setting.batch(rank)],
            [jobs.EveryTypeSharder()],
            seconds=0,
            constraints=constraints,
        )
        return len(jobs.dense_optimizer(model).param_groups[0]["params"])

    assert on_ranks(2, job) == [5, 5]
