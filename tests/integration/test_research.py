"""A researcher's own costs, the problem that `plan` searches, and the plain model."""

import numpy as np
import pytest
import torch
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import InvalidInputError, Objective, SearchSpace, SolverOptions, load_plan, solve
from tests.cli.test_commands import run
from tests.support.models import GIB, Model, bag, cluster, gib_rows, only, planner, sharders
from tests.support.samples import TABLES


def result_of(model=None, **arguments):
    made = planner(**arguments)
    made.plan(model or Model(ebc=[bag("a", 1000), bag("b", 1000)]), sharders())
    return made.result


def test_a_function_decides_the_times_and_not_the_memory():
    def prefers_rows_for_a(shard):
        for_a = 1.0 if shard.sharding_type == "row_wise" else 9.0
        return torch.tensor(for_a if shard.name == "a" else 3.0)

    own, usual = (
        result_of(cost_model=prefers_rows_for_a, objective=Objective("max_rank")),
        result_of(),
    )
    assert own.objective_ms == 4 and next(own.choices())[1].sharding_type == "row_wise"
    assert "by the cost model prefers_rows_for_a" in " ".join(str(own).split())
    for mine, theirs in zip(own.problem.tables, usual.problem.tables, strict=True):
        memory = ([run.storage for o in t.options for run in o.runs] for t in (mine, theirs))
        assert next(memory) == next(memory)


def test_an_object_may_give_some_parts_and_is_shown_each_shards_ids():
    class PerId:
        def __call__(self, shard):
            return {
                "fwd_compute_ms": shard.ids,
                "bwd_compute_ms": 2 * shard.estimates["bwd_compute_ms"],
            }

    given = {"constraints": {"a": only("row_wise", kernels=["fused"], pooling_factors=[5.0])}}
    own, usual = (
        next(result_of(profile="h100", **given, **more).choices())[1].runs[0]
        for more in ({"cost_model": PerId()}, {})
    )
    assert own.fwd_compute_ms == own.step.fwd_lookup_ms == 2 * 4 * 5 / 2  # Of 2 batches of 4.
    assert own.bwd_compute_ms == 2 * usual.bwd_compute_ms
    assert (own.fwd_comms_ms, own.step.fwd_within_ms) == (
        usual.fwd_comms_ms,
        usual.step.fwd_within_ms,
    )


@pytest.mark.parametrize("ms", [-1, float("nan"), float("inf"), None, "3", {"fwd": 1}, [1, 2]])
def test_a_time_that_is_none_is_refused_with_the_table_and_the_option(ms):
    def cost(shard):
        return ms if (shard.name, shard.kernel) == ("b", "fused_uvm") else 1.0

    with pytest.raises(PlannerError, match=r"for table ebc\.b, option table_wise/fused_uvm"):
        result_of(cost_model=cost)


def test_build_problem_has_the_options_that_plan_searches():
    model = Model(ebc=[bag("a", gib_rows(3, 128), 128), bag("b", 1000, 128)])
    made = planner(cluster(2, GIB), search=SearchSpace(cache_sizes=True, column_widths=True))
    problem = made.build_problem(model, sharders())
    made.plan(model, sharders())
    assert problem == made.result.problem
    assert len({option.cache_factor for option in problem.tables[0].options}) > 5


def test_the_planner_and_the_commands_take_the_plain_method(tmp_path):
    ours, plain = (result_of(solver=SolverOptions(0, method=one)) for one in ("search", "cp_sat"))
    assert plain.status == "optimal" and plain.objective_ms == pytest.approx(ours.objective_ms)
    flags = "--hbm", "40GiB", "--method", "cp-sat", "--output", tmp_path / "plan.json"
    run("plan", TABLES, "--ranks", 2, *flags, "--export-problem", tmp_path / "problem.json")
    assert load_plan(tmp_path / "plan.json").gap <= 0.001
    assert "default method" in run("plan", TABLES, "--ranks", 16384, *flags).stderr
    assert "no method" in run("solve", tmp_path / "problem.json", "--method", "x").stderr


def test_a_later_profile_does_not_replace_a_cost_models_times():
    own = result_of(cost_model=lambda shard: np.array([2.0]))
    assert own.max_rank_ms == 2
    with pytest.raises(InvalidInputError, match="cost model <lambda>, and the profile h100"):
        solve(own.problem, profile="h100")


def test_a_cost_models_prefetching_counts_under_a_profile():
    def step_ms(prefetch_ms):
        return result_of(cost_model=lambda _: {"prefetch_ms": prefetch_ms}, profile="h100").step_ms

    assert step_ms(1000) == pytest.approx(1000 + step_ms(0), abs=1)


def test_an_error_in_a_cost_model_names_the_table():
    with pytest.raises(PlannerError, match=r"raised ZeroDivisionError.* for table ebc\.a, option"):
        result_of(cost_model=lambda shard: 1 / 0)
