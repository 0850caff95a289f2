"""A profile, on the planner, the plug-ins and the commands."""

import json
import pickle
from dataclasses import replace

import pytest
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.fbgemm_qcomm_codec import (
    CommType,
    QCommsConfig,
    get_qcomm_codecs_registry,
)
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    ILPPartitioner,
    ILPPlanLoader,
    ILPProposer,
    InvalidInputError,
    Objective,
    PlanningWarning,
    SearchSpace,
    TableTraffic,
    compare_plans,
    explain_plan,
    load_plan,
    load_problem,
    plan_execution,
    save_plan,
    save_profile,
    save_report,
    solve,
    verify_plan,
)
from ilp_planner.analysis.repricing import repriced_result
from tests.cli.test_commands import CLUSTER, TABLES, data_of, run
from tests.support.dense import deep_model
from tests.support.models import GIB, Model, bag, cluster, only, plan_of, planner, sharders
from tests.support.profiles import round_profile
from tests.support.samples import PROBLEM, SAMPLES, STEP_PROBLEM

MODEL = Model(
    ebc=[
        bag(name, rows, 64)
        for name, rows in zip("abcde", (50, 900, 10**5, 10**6, 10**6), strict=True)
    ]
)
TOPOLOGY = cluster(4, host=2)
ROUND = round_profile(latency_us=100)


def planned(profile=ROUND, **arguments):
    made = planner(TOPOLOGY, batch_size=2048, profile=profile, **arguments)
    return made, made.plan(MODEL, sharders())


def test_a_profile_makes_step_time_the_goal_and_leaves_torchrecs_figures_alone():
    slow = round_profile(latency_us=5000)  # So a second collective does not pay.
    (ours, _), (plain, plain_plan) = planned(slow), planned(None)
    result, rating = ours.result, ours.evaluate(plain_plan, MODEL, sharders())
    assert (result.goal, result.objective_ms) == ("step_time", result.step_ms)
    assert result.lower_bound_ms <= result.step_ms < rating.step_ms - 1
    assert {option.sharding_type for _, option, _ in result.choices()} == {"row_wise"}
    assert (rating.max_rank_ms, rating.critical_path_ms) == (
        plain.result.max_rank_ms,
        plain.result.critical_path_ms,
    )
    assert plain.result.step_ms is None and "TorchRec's estimate" in repr(plain.result)


def test_only_a_goal_that_the_user_did_not_name_gives_way():
    assert planned(objective=Objective(limits={"peak_hbm": GIB}))[0].result.goal == "step_time"
    named = planned(objective=Objective("max_rank"))[0].result
    assert named.goal == "max_rank" and named.step_ms > 0


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"profile": None, "objective": Objective("step_time")}, "needs a machine profile"),
        ({"profile": 7}, "profile must be a MachineProfile"),
        ({"traffic": {"aa": TableTraffic(0.5)}}, "matches no table. Did you mean 'a'"),
        ({"traffic": {"a": 0.5}}, r"must be TableTraffic\(...\)"),
    ],
)
def test_a_wrong_argument_is_named(arguments, words):
    with pytest.raises(PlannerError, match=words):
        planned(**arguments)


@pytest.mark.parametrize("share", [0, 1.5, float("nan"), "30%"])
def test_a_distinct_share_is_above_0_and_at_most_1(share):
    with pytest.raises(InvalidInputError, match="distinct_share"):
        TableTraffic(share)


@pytest.mark.parametrize(
    ("profile", "topology", "kernel", "words"),
    [
        (round_profile("cpu"), TOPOLOGY, "fused", "is from cpu devices"),
        (ROUND, cluster(32, host=2), "fused", "2 hosts of 2 ranks, which is far from 16 hosts"),
        (
            replace(ROUND, collectives=ROUND.collectives[:4]),
            TOPOLOGY,
            "fused",
            "no all_to_all.* across hosts",
        ),
        (ROUND, TOPOLOGY, "fused_uvm", "no lookups for fused_uvm"),
    ],
)
def test_a_profile_that_is_a_poor_guide_is_used_with_a_warning(profile, topology, kernel, words):
    with pytest.warns(PlanningWarning, match=words):
        _, result = plan_of(
            Model(ebc=[bag("a")]), topology, {"a": only(kernels=[kernel])}, profile=profile
        )
    assert result.step_ms > 0


def test_a_profile_that_suits_the_cluster_gives_no_warning(recwarn):
    planned()
    assert not [warning for warning in recwarn if "profile" in str(warning.message)]


def test_a_saved_plan_carries_its_prices_and_takes_another_profile(tmp_path):
    made, plan = planned()
    save_plan(made.result, path := tmp_path / "plan.json")
    assert load_plan(path) == made.result and verify_plan(path).valid
    assert solve(load_problem(path)).step_ms == pytest.approx(made.result.step_ms, rel=0.01)
    on_h100 = planned("h100")[0]
    assert (
        verify_plan(path, profile="h100").step_ms
        == on_h100.evaluate(plan, MODEL, sharders()).step_ms
    )
    assert solve(load_problem(path), profile="h100").step_ms == pytest.approx(
        on_h100.result.step_ms, rel=0.01
    )
    assert planned(plan_loader=ILPPlanLoader(path))[1] == plan
    path.write_text(json.dumps({**json.loads(path.read_text()), "step_ms": 0.1}))
    assert "gives step_ms as 0.1" in verify_plan(path).faults[0]


def test_a_file_of_version_1_cannot_take_a_profile():
    with pytest.raises(InvalidInputError, match=r"format 1.*Plan the model again"):
        solve(load_problem(PROBLEM), profile="h100")


def test_a_pickled_plan_names_nothing_of_ours():
    assert b"ilp_planner." not in pickle.dumps(planned()[1])


def test_the_plug_ins_plan_for_the_step_inside_the_stock_planner():
    parts = {"proposer": ILPProposer(profile=ROUND), "partitioner": ILPPartitioner(profile=ROUND)}
    plan = EmbeddingShardingPlanner(TOPOLOGY, 2048, **parts).plan(MODEL, sharders())
    ours = planned()[0]
    assert ours.evaluate(plan, MODEL, sharders()).step_ms == pytest.approx(
        ours.result.step_ms, 0.01
    )
    alone = ILPPartitioner(1, profile=ROUND)
    constraints = dict.fromkeys("abcde", only("table_wise", kernels=["fused"]))
    EmbeddingShardingPlanner(TOPOLOGY, 2048, partitioner=alone, constraints=constraints).plan(
        MODEL, sharders()
    )
    assert alone.result.goal == "step_time"


def test_the_wider_search_sizes_caches_by_their_misses():
    model, constraints = (
        Model(ebc=[bag("a", 2**22, 128)]),
        {"a": only(kernels=["fused_uvm_caching"], pooling_factors=[20.0])},
    )
    arguments = {"profile": "h100", "batch_size": 8192}
    usual = plan_of(model, cluster(1, 1.8 * GIB), constraints, **arguments)[1]
    wider = plan_of(
        model, cluster(1, 1.8 * GIB), constraints, search=SearchSpace(cache_sizes=True), **arguments
    )[1]
    assert next(wider.choices())[1].cache_factor > 0.5 and wider.step_ms < 0.85 * usual.step_ms


def test_an_execution_plan_adds_the_dense_model_to_the_predicted_step():
    model, inputs = deep_model()
    made = planner(cluster(1), profile="h100")
    found = plan_execution(made, model, inputs, sharders(), batch_sizes=[], recommend=False)
    assert found.result.goal == "step_time" and found.step_ms > found.result.step_ms > 0


def test_the_report_draws_a_step_and_says_what_limits_it(tmp_path):
    save_report(planned()[0].result, tmp_path / "report.html")
    page = (tmp_path / "report.html").read_text()
    assert 'alt="One step, by rank and link"' in page and "limited by links across hosts" in page


def test_every_command_takes_a_profile_and_gives_the_step(tmp_path):
    plan, problem, flag = tmp_path / "plan.json", tmp_path / "problem.json", ("--profile", "h100")
    first = data_of("plan", TABLES, *CLUSTER, "--output", plan, "--export-problem", problem)
    best = data_of("plan", TABLES, *CLUSTER, *flag)
    assert (first["step_ms"], best["goal"]) == (None, "step_time")
    assert data_of("solve", problem, *flag)["step_ms"] == pytest.approx(best["step_ms"], rel=0.01)
    step_ms = data_of("verify", plan, *flag)["step_ms"]
    explained = data_of("explain", plan, *flag)
    assert explained["trials"][0]["step_ms"] == step_ms and "step is limited by" in str(explained)
    assert data_of("compare", plan, plan, *flag)["contenders"][0]["step_ms"] == step_ms
    stock, ours = data_of("compare", TABLES, *CLUSTER, *flag)["contenders"]
    assert stock["step_ms"] >= ours["step_ms"] == best["step_ms"]
    assert data_of("size", TABLES, *CLUSTER, *flag)["sizes"][0]["costs"][0]["step_ms"] > 0
    assert (
        data_of("plan", TABLES, *CLUSTER, *flag, "--distinct-share", "5%")["step_ms"]
        < best["step_ms"]
    )


def test_no_output_replaces_the_profile(tmp_path):
    save_profile(ROUND, path := tmp_path / "p.json")
    result = run("plan", TABLES, *CLUSTER, "--profile", path, "--output", path)
    assert result.exit_code == 2 and "is the profile" in result.output


def test_each_collective_is_priced_at_its_own_codecs_precision():
    def link_ms(registry):
        made = planner(cluster(2), profile=round_profile(), batch_size=1024)
        sharder = EmbeddingBagCollectionSharder(qcomm_codecs_registry=registry)
        (table,) = made.build_problem(Model(ebc=[bag("a", 10**4, 64)]), [sharder]).tables
        return {o.sharding_type: o.runs[0].step.fwd_within_ms for o in table.options}

    plain = link_ms(None)
    fp8 = link_ms(get_qcomm_codecs_registry(QCommsConfig(CommType.FP8, CommType.FP8)))
    assert fp8["table_wise"] == pytest.approx(plain["table_wise"] / 4)
    assert fp8["row_wise"] == pytest.approx(plain["row_wise"] / 2)  # TorchRec falls back on fp16.


def test_solve_warns_of_a_kernel_that_the_profile_lacks():
    with pytest.warns(PlanningWarning, match="no lookups for fused_uvm_caching"):
        solve(load_problem(STEP_PROBLEM), profile=ROUND)


def test_an_offloading_kernel_that_the_profile_lacks_is_slower_than_fused():
    kernels = tuple(
        replace(one, forward_ns={"id": 1e4}, backward_ns={"id": 1e4}) for one in ROUND.lookups
    )
    made = planner(TOPOLOGY, batch_size=2048, profile=replace(ROUND, lookups=kernels))
    for table in made.build_problem(MODEL, sharders()).tables:
        ms = {
            o.kernel: o.runs[0].step.fwd_lookup_ms
            for o in table.options
            if o.sharding_type == "table_wise"
        }
        assert ms["fused"] < ms["fused_uvm_caching"] < ms["fused_uvm"]


def test_plans_under_other_prices_are_not_given_false_bounds(tmp_path):
    paths = {name: tmp_path / f"{name}.json" for name in ("h100", "a100")}
    for name, path in paths.items():
        save_plan(solve(load_problem(SAMPLES / "problem-v2.json"), profile=name), path)
    with pytest.warns(PlanningWarning, match="two profiles, h100 and a100"):
        compare_plans(*paths.values())
    repriced, same = compare_plans(*paths.values(), profile="a100").contenders
    assert (repriced.gap, repriced.stopped) == (None, False) and same.gap < 0.01
    own = explain_plan(repriced_result(load_plan(paths["h100"]), "a100")).trials[0]
    assert own.bound == pytest.approx(same.cost, rel=0.02)
