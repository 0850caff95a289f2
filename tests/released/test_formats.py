"""Files that a release saved open whole."""

import json

import pytest

from ilp_planner import (
    Objective,
    PlacementRules,
    load_plan,
    load_problem,
    load_profile,
    save_plan,
    save_problem,
    save_profile,
    solve,
    verify_plan,
)
from ilp_planner.files import profiles
from ilp_planner.files.saved import FORMAT_VERSION
from tests.support.samples import (
    FULL_PLAN,
    FULL_PROBLEM,
    GROUP_PLAN,
    GROUP_PROBLEM,
    PEAK_PLAN,
    PEAK_PROBLEM,
    PLAN,
    PROBLEM,
    PROFILE,
    STEP_PLAN,
    STEP_PROBLEM,
)


def holds(new, old):
    """Whether everything in `old` is in `new`, which may have more fields."""
    if isinstance(old, dict):
        return all(key in new and holds(new[key], value) for key, value in old.items())
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize(
    ("plan", "problem"),
    [
        (PLAN, PROBLEM),
        (FULL_PLAN, FULL_PROBLEM),
        (STEP_PLAN, STEP_PROBLEM),
        (GROUP_PLAN, GROUP_PROBLEM),
        (PEAK_PLAN, PEAK_PROBLEM),
    ],
)
def test_a_file_of_any_version_loses_nothing_when_it_is_opened_and_saved(plan, problem, tmp_path):
    assert verify_plan(plan).valid and load_plan(plan).problem == load_problem(problem)
    save_plan(load_plan(plan), tmp_path / plan.name)
    save_problem(load_problem(problem), tmp_path / problem.name)
    for path in (plan, problem):
        old = {**json.loads(path.read_text()), "format_version": FORMAT_VERSION}
        assert holds(json.loads((tmp_path / path.name).read_text()), old)


def test_version_1_holds_rules_budgets_cache_factors_and_a_previous_plan():
    result = load_plan(FULL_PLAN)
    problem = result.problem
    assert problem.rules == PlacementRules(
        pin={"cached": [3]},
        avoid={"ebc.mean": [0]},
        together=[["left", "right"]],
        same_host=[["wide", "left"]],
        apart=[["cached", "chosen"]],
        max_tables_per_rank=4,
        distinct_column_ranks=True,
        pool_ddr=True,
    )
    assert problem.objective == Objective(
        "critical_path", ["moved_bytes", "peak_hbm"], 0.05, {"max_rank": 50.0}, True, 0.01
    )
    assert [(budget.name, budget.most, budget.per_rank) for budget in problem.budgets] == [
        ("shards", 4, True),
        ("offloaded shards", 3, False),
    ]
    assert [option.cache_factor for _, option, _ in result.choices()][:3] == [0.3, 0.9, None]
    stays = [table.stay and table.stay.ranks for table in problem.tables]
    assert stays == [(1,), (2, 3), (0, 1), (0,), (0,), None]
    assert result.moved_bytes == sum(table.weight_bytes for table in problem.tables[:5])


def test_a_problem_of_version_1_is_solved_to_the_cost_that_was_saved():
    saved, again = load_plan(FULL_PLAN), solve(load_problem(FULL_PROBLEM))
    assert again.lower_bound_ms == pytest.approx(saved.lower_bound_ms, rel=1e-3)
    assert again.moved_bytes == saved.moved_bytes


def test_version_2_holds_step_prices_and_what_a_profile_needs_to_price_it_again():
    saved, problem = load_plan(STEP_PLAN), load_problem(STEP_PROBLEM)
    assert (saved.goal, saved.step_ms) == ("step_time", pytest.approx(12.904613))
    demands = {table.name: table.demand for table in problem.tables}
    assert (demands["item"].ids, demands["item"].traffic.distinct_share) == (12 * 1024, 0.25)
    assert (demands["history"].bags, demands["history"].row_state_bytes) == (0, 4)
    assert demands["history"].index_dedup and demands["history"].traffic.row_shares == (4, 2, 1, 1)
    assert solve(problem).step_ms == pytest.approx(saved.step_ms)
    assert solve(problem, profile=PROFILE).step_ms == pytest.approx(saved.step_ms)


def test_version_3_holds_the_sharding_groups_and_what_was_assumed():
    saved, problem = load_plan(GROUP_PLAN), load_problem(GROUP_PROBLEM)
    replicas, conditions = problem.replicas, problem.conditions
    assert (replicas.count, replicas.layout, replicas.sync_every) == (4, "contiguous", 50)
    assert (conditions.device_name, conditions.dtype, conditions.batch_size) == (
        "h100",
        "fp16",
        512,
    )
    assert conditions.bandwidths["inter_host"] == 50e9 and conditions.reserved_for_ids > 0
    assert solve(problem).objective_ms == pytest.approx(saved.objective_ms, rel=1e-3)
    assert saved.objective_ms > 2 * saved.max_rank_ms


def test_version_4_holds_a_steps_buffers_and_the_settings_to_plan_again_with():
    saved, problem = load_plan(PEAK_PLAN), load_problem(PEAK_PROBLEM)
    conditions, (first, *_) = problem.conditions, problem.tables
    assert conditions.counts_peak and conditions.declares_sgd and not conditions.keep_training
    assert conditions.recomputed == verify_plan(PEAK_PLAN).recomputed == ("blocks.0",)
    assert conditions.reserved_for_dense > conditions.traced_batch_bytes > 0
    assert conditions.dense_optimizer == "adam"
    assert first.demand.traffic.int64_lengths and first.options[0].runs[0].buffer_bytes > 0
    assert problem.ranks[0].batch_hbm_bytes > 0 and problem.rising_hosts == (("ebc.t0", "ebc.t1"),)
    assert solve(problem).objective_ms == pytest.approx(saved.objective_ms, rel=1e-3)


@pytest.mark.parametrize("path", [PROFILE, PROFILE.with_name("profile-v2.json")])
def test_a_profile_of_any_version_loses_nothing_when_it_is_opened_and_saved(path, tmp_path):
    save_profile(load_profile(path), tmp_path / "again.json")
    old = {**json.loads(path.read_text()), "format_version": profiles.FORMAT_VERSION}
    assert holds(json.loads((tmp_path / "again.json").read_text()), old)
