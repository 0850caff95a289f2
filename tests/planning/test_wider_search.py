import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed.planner.shard_estimators import EmbeddingOffloadStats
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import CacheParams

from ilp_planner import (
    Budget,
    InvalidInputError,
    Objective,
    PlacementRules,
    SearchSpace,
    SolverOptions,
    constraints_from_batches,
)
from ilp_planner.planning import wider_search
from tests.adapter.test_training import stock_plan
from tests.support.models import (
    GIB,
    MEAN,
    Model,
    bag,
    cluster,
    gib_rows,
    only,
    plan_of,
    planner,
    sharders,
)
from tests.support.problems import brute_force
from tests.support.stopping import tuned

CACHES, WIDTHS = SearchSpace(cache_sizes=True), SearchSpace(column_widths=True)
STATISTICS = EmbeddingOffloadStats(0.3, 10**6, torch.tensor([90, 6, 2, 1, 1]), gib_rows(4))


def cached(**params):
    settings = CacheParams(**params) if params else None
    return only("table_wise", kernels=["fused_uvm_caching"], cache_params=settings)


def factors(constraints, hbm, search=CACHES, fused_params=None, **arguments):
    model = Model(ebc=[bag(name, gib_rows(4), 128) for name in constraints])
    topology = cluster(1, hbm * GIB)
    entries, result = plan_of(
        model, topology, constraints, fused_params, search=search, batch_size=512, **arguments
    )
    return [e.cache_params and e.cache_params.load_factor for e in entries.values()], result


def test_a_factor_is_chosen_for_each_table_and_refined_beyond_the_grid():
    chosen, result = factors({"a": cached(), "b": cached()}, hbm=4.8)
    assert sorted(chosen) == [0.55, 0.575]
    assert "cache factors 0.01, 0.02" in result.search_space
    assert (
        result.objective_ms < factors({"a": cached(), "b": cached()}, 4.8, None)[1].objective_ms / 2
    )


def test_a_grid_that_is_costly_to_price_gives_way_to_a_coarser_one():
    with tuned(wider_search.TUNING, most_pricing_work=0):
        chosen, result = factors({"a": cached(), "b": cached()}, hbm=4.8)
    assert "cache factors 0.05, " in result.search_space and min(chosen) >= 0.5


def test_a_smaller_cache_gives_a_plan_where_the_default_has_none():
    with pytest.raises(PlannerError, match="No plan exists"):
        factors({"a": cached()}, 0.5, None)
    assert factors({"a": cached()}, 0.5)[0] == [0.1]


def test_a_factor_that_the_user_set_is_kept():
    assert factors({"a": cached(load_factor=0.3)}, 9)[0] == [0.3]
    assert factors({"a": cached()}, 9, fused_params={"cache_load_factor": 0.3})[0] == [None]


def test_the_default_factor_is_stated_beside_another():
    assert factors({"a": cached(load_factor=0.6), "b": cached()}, 9, None)[0] == [0.6, 0.2]


@pytest.mark.parametrize(
    ("statistics", "goal", "shrinks"),
    [
        (None, "max_rank", False),
        (STATISTICS, "critical_path", False),
        (STATISTICS, "max_rank", True),
    ],
)
def test_a_prefetched_cache_shrinks_only_where_its_misses_are_priced(statistics, goal, shrinks):
    arguments = {"a": cached(prefetch_pipeline=True, stats=statistics)}, 0.5
    if shrinks:
        chosen, result = factors(*arguments, objective=Objective(goal))
        assert chosen[0] < 0.2 and result.rank_loads[0].prefetch_ms > 0
    else:
        with pytest.raises(PlannerError, match="No plan exists"):
            factors(*arguments, objective=Objective(goal))


@pytest.mark.parametrize(
    ("floor", "widths"), [(None, {32, 64, 128}), (8, {8, 16, 32, 64, 128}), (64, {64, 128})]
)
def test_every_legal_width_is_offered(floor, widths):
    constraints = {"a": only("column_wise", kernels=["fused"], min_partition=floor)}
    _, result = plan_of(Model(ebc=[bag("a", dim=128)]), cluster(4), constraints, search=WIDTHS)
    assert {option.runs[0].columns for option in result.problem.tables[0].options} == widths


def test_the_wider_optimum_is_that_of_brute_force():
    model = Model(ebc=[bag("a", gib_rows(1.5), 128), bag("b", gib_rows(0.6, 64), 64)])
    constraints = {"a": only("column_wise", kernels=["fused"]), "b": only("table_wise")}
    search = SearchSpace(cache_sizes=True, column_widths=True)
    _, result = plan_of(model, cluster(2), constraints, search=search, solver=SolverOptions(gap=0))
    assert result.objective_ms == pytest.approx(brute_force(result.problem))


def test_pooled_ddr_fits_a_400_gib_table_on_a_host():
    model, constraints = (
        Model(ebc=[bag("a", gib_rows(400), 128)]),
        {"a": only("table_wise", kernels=["fused_uvm"])},
    )
    with pytest.raises(PlannerError, match=r"400\.0 GiB of DDR.*128\.0 GiB"):
        plan_of(model, cluster(8), constraints)
    _, result = plan_of(model, cluster(8), constraints, rules=PlacementRules(pool_ddr=True))
    assert max(load.ddr_bytes for load in result.rank_loads) == 400 * GIB


def test_rules_name_tables_by_name_or_by_path():
    model = Model(ebc=[bag("a"), bag("b")], other=[bag("a")])
    rules = PlacementRules(
        pin={"other.a": [3]}, together=[["b", "other.a"]], avoid={"ebc.a": [0, 1, 3]}
    )
    plan = planner(cluster(4), rules=rules).plan(model, sharders()).plan
    assert [plan["ebc"]["a"].ranks, plan["ebc"]["b"].ranks, plan["other"]["a"].ranks] == [
        [2],
        [3],
        [3],
    ]
    with pytest.raises(PlannerError, match=r"ebc\.a, other\.a"):
        plan_of(model, rules=PlacementRules(pin={"a": [0]}))


def test_evaluate_rates_a_stock_plan_against_our_bound():
    tables = {"ebc": [bag(f"t{i}", 10**5, 64 * (1 + i)) for i in range(3)]}
    constraints = dict.fromkeys(["t0", "t1", "t2"], only("table_wise"))
    plan, made = stock_plan(tables, cluster(2), constraints), planner()
    verdict = made.evaluate(plan, Model(**tables), sharders())
    ours = made.plan(Model(**tables), sharders())
    assert verdict.valid and verdict.bound <= made.result.max_rank_ms <= verdict.max_rank_ms
    assert verdict.gap == pytest.approx(1 - verdict.bound / verdict.max_rank_ms)
    again = made.evaluate(ours, Model(**tables), sharders())
    assert (again.critical_path_ms, again.gap) == (made.result.critical_path_ms, made.result.gap)


def test_evaluate_lists_what_a_plan_breaks():
    tables = {"ebc": [bag("m", 10**5, pooling=MEAN), bag("s")]}
    plan = stock_plan(tables, cluster(2), {"m": only("row_wise"), "s": only("table_wise")})
    strict = planner(
        cluster(2, 10**6), {"s": only("column_wise")}, rules=PlacementRules(avoid={"m": [0]})
    )
    faults = " | ".join(strict.evaluate(plan, Model(**tables), sharders()).faults)
    for words in (
        "constraints do not allow",
        "disagree on splitting",
        "must avoid",
        "rank 1 needs",
    ):
        assert words in faults
    other = strict.evaluate(plan, Model(ebc=[bag("m", 7)]), sharders())
    assert other.faults == (
        "the model has no table ebc.s",
        "table ebc.m has shape (7, 16), and the plan is for (100000, 16)",
        "table m must avoid ranks 0",
    )


def test_pooling_and_cacheability_are_measured_from_batches():
    generator = torch.Generator().manual_seed(0)

    def batch():
        hot, flat = (
            torch.randint(rows, (count,), generator=generator)
            for rows, count in ((50, 300), (10**5, 100))
        )
        lengths = torch.tensor([3] * 100 + [2, 0] * 50)
        return {
            "sparse": KeyedJaggedTensor(
                ["f_hot", "f_flat"], torch.cat([hot, flat]), lengths=lengths
            )
        }

    model, old = Model(ebc=[bag("hot", 10**5), bag("flat", 10**5)]), {"hot": only("table_wise")}
    found = constraints_from_batches(model, (batch() for _ in range(8)), old)
    assert [found[name].pooling_factors for name in ("hot", "flat")] == [[3.0], [1.0]]
    assert found["hot"].sharding_types == ["table_wise"] and old["hot"].cache_params is None
    assert found["hot"].cache_params.stats.expected_miss_rate(0.2) < 0.01
    assert found["flat"].cache_params.stats.expected_miss_rate(0.2) == pytest.approx(0.8, abs=0.02)
    assert plan_of(model, None, found)[0]["hot"].sharding_type == "table_wise"
    with pytest.raises(InvalidInputError, match="'f_other' of table other"):
        constraints_from_batches(Model(ebc=[bag("other")]), [batch()])


def test_a_budget_of_ones_own_binds_the_plan_and_is_named_when_it_cannot_hold():
    model = Model(ebc=[bag(name, gib_rows(0.9), 128) for name in "abc"])

    def offloaded(most):
        return [Budget("offloaded shards", most, lambda _t, o, _s: "uvm" in o.kernel, False)]

    made = planner(cluster(2), budgets=offloaded(1))
    plan = made.plan(model, sharders())
    assert sum(len(e.ranks) for e in plan.plan["ebc"].values() if "uvm" in e.compute_kernel) == 1
    strict = planner(cluster(2), budgets=offloaded(0))
    assert "uses 1 of the budget" in strict.evaluate(plan, model, sharders()).faults[0]
    with pytest.raises(PlannerError, match="Drop the budget 'offloaded shards' of 0"):
        strict.plan(model, sharders())
