"""Each check has a plan that passes it and one that does not."""

import dataclasses

import pytest

from ilp_planner import Objective, Option, PlacementRules, Run
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement
from ilp_planner.problem.loads import PlanLoads
from tests.support.problems import option, problem

TWO = option("column_wise", shards=2)


def faults(given, *ranks):
    return find_faults(given, tuple(Placement(0, some) for some in ranks))


def four_ranks(first=None, second=None, **fields):
    tables = {"a": [first or option()], "b": [second or option()]}
    return problem(tables, hbm=(10,) * 4, ddr=4, ranks_per_host=2, **fields)


def ruled(first=None, second=None, **rules):
    return four_ranks(first, second, rules=PlacementRules(**rules))


@pytest.mark.parametrize(
    ("given", "good", "bad", "words"),
    [
        (four_ranks(), [(0,), (3,)], [(0,), (4,)], "ranks are 0 to 3"),
        (four_ranks(TWO), [(0, 0), (1,)], [(0,), (1,)], "has 2 shards"),
        (four_ranks(option(hbm=6), option(hbm=5)), [(0,), (1,)], [(1,), (1,)], "rank 1 needs 11 B"),
        (four_ranks(option(ddr=3), option(ddr=2)), [(0,), (1,)], [(0,), (0,)], "5 B of DDR"),
        (
            four_ranks(option("row_wise", shards=4)),
            [(0, 1, 2, 3), (0,)],
            [(1, 0, 2, 3), (0,)],
            "shard i",
        ),
        (
            four_ranks(option("table_row_wise", shards=2)),
            [(2, 3), (0,)],
            [(1, 2), (0,)],
            "whole hosts",
        ),
        (
            four_ranks(option("table_column_wise", shards=2)),
            [(3, 2), (0,)],
            [(1, 2), (0,)],
            "one host",
        ),
        (ruled(TWO, distinct_column_ranks=True), [(0, 1), (0,)], [(0, 0), (0,)], "distinct ranks"),
        (ruled(pin={"a": [1, 2]}), [(2,), (0,)], [(0,), (0,)], "pinned to ranks 1-2"),
        (ruled(avoid={"b": [0]}), [(0,), (1,)], [(0,), (0,)], "b must avoid ranks 0"),
        (ruled(together=[["a", "b"]]), [(1,), (1,)], [(0,), (1,)], "must be together"),
        (ruled(same_host=[["a", "b"]]), [(0,), (1,)], [(1,), (2,)], "must share a host"),
        (ruled(TWO, apart=[["a", "b"]]), [(0, 1), (2,)], [(0, 1), (1,)], "must be apart"),
        (ruled(TWO, max_tables_per_rank=1), [(0, 0), (1,)], [(0, 1), (1,)], "holds 2 tables"),
        (ruled(option(ddr=7), option(ddr=2), pool_ddr=True), [(0,), (2,)], [(0,), (1,)], "host 0"),
        (four_ranks(host_order=(("a", "b"),)), [(1,), (0,)], [(2,), (0,)], "later host"),
        (four_ranks(rising_hosts=(("a", "b"),)), [(1,), (2,)], [(1,), (0,)], "an earlier host"),
        (four_ranks(TWO, host_order=(("a", "b"),)), [(0, 1), (2,)], [(1, 2), (2,)], "on one host"),
        (
            four_ranks(objective=Objective(limits={"max_rank": 1})),
            [(0,), (1,)],
            [(0,), (0,)],
            "limit",
        ),
    ],
)
def test_a_rule_holds_for_one_plan_and_bites_another(given, good, bad, words):
    assert faults(given, *good) == []
    (fault,) = faults(given, *bad)
    assert words in fault


def test_options_must_agree_and_have_what_they_need():
    wide, narrow = (option(agrees=(("width", value),)) for value in ("8", "4"))
    assert not faults(four_ranks(wide, wide), (0,), (1,))
    assert "disagree on width" in faults(four_ranks(wide, narrow), (0,), (1,))[0]
    assert not faults(four_ranks(option(needs="x"), option(provides="x")), (0,), (1,))
    assert "needs x" in faults(four_ranks(option(needs="x")), (0,), (1,))[0]


def test_the_critical_path_waits_for_each_collective():
    run = Run(fwd_compute_ms=1, bwd_compute_ms=2, fwd_comms_ms=10, bwd_comms_ms=20, prefetch_ms=5)
    whole = Option("table_wise", "fused", "any_ranks", (run,))
    plan = Placement(0, (0,)), Placement(0, (1,))
    same = PlanLoads(four_ranks(whole, whole), plan)
    other = PlanLoads(
        four_ranks(whole, dataclasses.replace(whole, sharding_type="column_wise")), plan
    )
    assert (same.max_rank_ms(), same.critical_path_ms()) == (38, 33)
    assert (other.max_rank_ms(), other.critical_path_ms()) == (38, 63)
