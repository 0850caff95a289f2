"""No default plan changes what a declared optimizer learns. tests/sweep trains such plans."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec import optim
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    ILPPartitioner,
    ILPPlanLoader,
    ILPProposer,
    PlanningWarning,
    SearchSpace,
    TableTraffic,
    load_sharding_plan,
    save_plan,
)
from tests.adapter.test_pricing import declare
from tests.cli.test_commands import data_of, run
from tests.integration.test_plugins import stock
from tests.support.models import (
    GIB,
    Model,
    bag,
    cluster,
    only,
    plan_of,
    planner,
    sequence,
    sharders,
)

ROW_WISE = {"optimizer": EmbOptimType.EXACT_ROWWISE_ADAGRAD}
WIDER = SearchSpace(column_widths=True)


def freedoms(model, fused_params=None, constraints=None, **arguments):
    """Whether the table may be replicated, and whether it may be split by columns."""
    made = planner(cluster(4, 80 * GIB), constraints, batch_size=512, **arguments)
    (table,) = made.build_problem(model, sharders(**(fused_params or {}))).tables
    return (
        any(option.sharding_type == "data_parallel" for option in table.options),
        any(option.runs[0].columns < table.dim for option in table.options),
    )


def wide():
    return Model(ebc=[bag("a", 1000, 256)])


@pytest.mark.parametrize("space", [SearchSpace(), WIDER])
@pytest.mark.parametrize(
    ("kind", "name", "splits"),
    [
        (torch.optim.SGD, "EXACT_SGD", True),
        (torch.optim.Adagrad, "EXACT_ADAGRAD", True),
        (torch.optim.Adam, "ADAM", True),
        (optim.RowWiseAdagrad, "EXACT_ROWWISE_ADAGRAD", False),
        (optim.PartialRowWiseAdam, "PARTIAL_ROWWISE_ADAM", False),
        (optim.PartialRowWiseLAMB, "PARTIAL_ROWWISE_LAMB", False),
        (optim.LAMB, "LAMB", False),
        (optim.LarsSGD, "LARS_SGD", False),
    ],
)
def test_a_declared_optimizer_rules_out_what_would_change_it(kind, name, splits, space):
    params = {"optimizer": EmbOptimType[name]}
    assert freedoms(declare(wide(), kind), search=space) == (False, splits)
    assert freedoms(wide(), params, search=space) == (False, splits)
    assert freedoms(wide(), params, search=space, keep_training=False) == (True, True)


def test_without_a_declared_optimizer_the_planner_is_as_free_as_stock():
    assert freedoms(wide()) == (True, True)
    assert freedoms(wide(), {"learning_rate": 0.1}) == (False, True)


def test_a_skewed_sequence_gets_no_narrower_shards_under_a_row_wise_optimizer():
    model, skewed = Model(ec=[sequence("a", 10**6, 64)]), {"a": TableTraffic(row_skew=3)}
    constraints = {"a": only(pooling_factors=[100.0])}
    assert freedoms(model, None, constraints, traffic=skewed)[1]
    assert not freedoms(model, ROW_WISE, constraints, traffic=skewed)[1]


def test_a_constraint_that_allows_nothing_else_stands():
    entries, _ = plan_of(wide(), cluster(2), {"a": only("column_wise")}, ROW_WISE)
    assert len(entries["a"].ranks) == 2
    with pytest.warns(PlanningWarning, match="will not train a replicated"):
        entries, _ = plan_of(wide(), cluster(2), {"a": only("data_parallel")}, ROW_WISE)
    assert entries["a"].sharding_type == "data_parallel"
    assert freedoms(wide(), ROW_WISE, {"a": only("data_parallel", "row_wise")}) == (False, False)


def test_a_table_that_can_only_be_replicated_is_planned_with_its_warning():
    with pytest.warns(PlanningWarning) as caught:
        entries, _ = plan_of(Model(ebc=[bag("a", dim=10)]), cluster(2), None, ROW_WISE)
    assert entries["a"].sharding_type == "data_parallel"
    assert any("will not train a replicated" in str(one.message) for one in caught)


@pytest.mark.filterwarnings("ignore:Table ebc.a")
@pytest.mark.parametrize("kind", ["data_parallel", "column_wise"])
def test_a_table_goes_on_being_trained_as_under_the_previous_plan(kind, tmp_path):
    entries, old = plan_of(wide(), cluster(4, 80 * GIB), {"a": only(kind)}, ROW_WISE)
    assert freedoms(wide(), ROW_WISE, previous=old) == (
        kind != "column_wise",
        kind == "column_wise",
    )
    save_plan(old, path := tmp_path / "plan.json")
    loader = ILPPlanLoader(path)
    assert plan_of(wide(), cluster(4, 80 * GIB), None, ROW_WISE, plan_loader=loader)[0] == entries


def test_the_error_offers_keep_training_false_where_that_alone_gives_a_plan():
    model = Model(ebc=[bag("a", 3 * 2**19, 256)])
    constraints = {"a": only("table_wise", "column_wise", kernels=["fused"])}
    with pytest.raises(PlannerError, match="Pass keep_training=False"):
        plan_of(model, cluster(2), constraints, ROW_WISE)
    assert plan_of(model, cluster(2), constraints, ROW_WISE, keep_training=False)[0]
    with pytest.raises(PlannerError, match="Pass keep_training=False"):
        stock(cluster(2), constraints, proposer=ILPProposer()).plan(model, sharders(**ROW_WISE))
    with pytest.raises(PlannerError) as raised:
        plan_of(model, cluster(2, GIB // 2), constraints, ROW_WISE)
    assert "keep_training" not in [fix.kind for fix in raised.value.diagnosis.fixes]


@pytest.mark.filterwarnings("ignore:Table ebc.a")
@pytest.mark.parametrize("part", ["proposer", "partitioner"])
@pytest.mark.parametrize("keeps", [True, False])
def test_the_plug_ins_keep_training_too(part, keeps):
    plug_in = {"proposer": ILPProposer, "partitioner": ILPPartitioner}[part](keep_training=keeps)
    made = EmbeddingShardingPlanner(cluster(4), 4096, **{part: plug_in})
    entry = made.plan(Model(ebc=[bag("a", 10)]), sharders(**ROW_WISE)).plan["ebc"]["a"]
    assert (entry.sharding_type != "data_parallel") == keeps


@pytest.mark.parametrize(
    ("column", "flags", "is_replicated"),
    [
        ("", (), True),
        ("adagrad", (), False),
        ("", ("--optimizer", "sgd"), False),
        ("", ("--optimizer", "adagrad", "--no-keep-training"), True),
    ],
)
def test_a_column_or_a_flag_declares_an_optimizer(column, flags, is_replicated, tmp_path):
    (path := tmp_path / "t.csv").write_text(f"name,rows,dim,optimizer\na,10,16,{column}")
    planned = data_of("plan", path, "--ranks", 4, "--hbm", "1GiB", "--batch-size", 4096, *flags)
    assert (planned["tables"][0]["sharding_type"] == "data_parallel") == is_replicated


def test_a_comparison_says_whose_plan_changes_training(tmp_path):
    (path := tmp_path / "t.csv").write_text("name,rows,dim,optimizer\na,10,16,adagrad")
    shown = run("compare", path, "--ranks", 4, "--hbm", "1GiB", "--batch-size", 4096).stdout
    assert "stock changes the training of ebc.a" in shown and "ilp-planner changes" not in shown


def test_a_widened_table_is_not_split_at_its_old_width():
    _, old = plan_of(
        Model(ebc=[bag("a", 1000, 128)]), cluster(4), {"a": only("table_wise")}, ROW_WISE
    )
    assert freedoms(wide(), ROW_WISE, previous=old) == (False, False)


@pytest.mark.filterwarnings("ignore:Table ebc.a. the optimizer")
@pytest.mark.parametrize("kind", ["data_parallel", "column_wise"])
def test_a_plan_for_another_optimizer_is_not_loaded_in_silence(kind, tmp_path):
    save_plan(plan_of(wide(), cluster(4), {"a": only(kind)})[1], path := tmp_path / "plan.json")
    with pytest.warns(PlanningWarning, match="was made for another optimizer"):
        load_sharding_plan(path, wide(), sharders(**ROW_WISE))
    with pytest.warns(PlanningWarning, match="was made for another optimizer"):
        plan_of(wide(), cluster(4), None, ROW_WISE, plan_loader=ILPPlanLoader(path))
