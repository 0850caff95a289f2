"""Each pass has cases that it must change, cases that it must leave, and a check by brute force."""

import dataclasses

import pytest

from ilp_planner import Budget, NoPlanError, Objective, Option, PlacementRules, Run
from ilp_planner.problem.budgets import with_budgets
from ilp_planner.problem.data import LAYOUT_OF_TYPE, Placement
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.rules.resolve import resolve_rules
from ilp_planner.problem.settings import limits_of
from ilp_planner.problem.step import StepModel, StepPrice
from ilp_planner.solver.instance import task_of
from ilp_planner.solver.presolve import PASSES
from ilp_planner.solver.presolve.collectives import drop_redundant_types, merge_collectives
from ilp_planner.solver.presolve.dominance import drop_dominated
from ilp_planner.solver.presolve.groups import merge_equal_tables
from ilp_planner.solver.presolve.unplaceable import drop_unplaceable
from tests.support.problems import brute_force, feasible, option, problem

PATH = Objective("critical_path")


def task(given):
    goal = goal_named(given.objective.minimize)
    return task_of(given, resolve_rules(given), goal, limits_of(given.objective))


def merged(given):
    return [group.tables for group in merge_equal_tables(task(given))]


def left_by(step, given, keep=()):
    """The options that each group has after the one pass."""
    return [group.options for group in step(task(given), merge_equal_tables(task(given), keep))]


def on_two_hosts(tables, **rules):
    return problem(tables, (10,) * 4, ddr=4, ranks_per_host=2, rules=PlacementRules(**rules))


def with_stays(given, *stays):
    pairs = zip(given.tables, stays, strict=True)
    tables = (dataclasses.replace(table, stay=stay, move_bytes=1) for table, stay in pairs)
    return dataclasses.replace(given, tables=tuple(tables))


def test_tables_with_equal_options_merge():
    tables = {"a": [option()], "b": [option(ms=2)], "c": [option()]}
    assert merged(problem(tables)) == [(0, 2), (1,)]


@pytest.mark.parametrize(
    ("rules", "groups"),
    [
        ({"pin": {"a": [0], "b": [0]}}, [(0, 1), (2,)]),
        ({"pin": {"a": [0], "b": [1]}}, [(0,), (1,), (2,)]),
        ({"apart": [["a", "b"]]}, [(0,), (1,), (2,)]),
        ({"same_host": [["c"]]}, [(0, 1), (2,)]),
    ],
)
def test_tables_that_a_rule_tells_apart_do_not_merge(rules, groups):
    assert merged(on_two_hosts({name: [option()] for name in "abc"}, **rules)) == groups


def test_previous_places_tell_tables_apart_only_where_moves_count():
    given = with_stays(problem({"a": [option()], "b": [option()]}), Placement(0, (0,)), None)
    assert merged(given) == [(0, 1)]
    assert merged(dataclasses.replace(given, objective=Objective("moved_bytes"))) == [(0,), (1,)]


CHOICES = [
    option(hbm=10),
    option(hbm=11),
    option(ddr=5),
    option("table_row_wise", shards=2),
    option("row_wise", shards=4),
    option("column_wise", shards=3, distinct_ranks=True),
]


@pytest.mark.parametrize(
    ("rules", "left"),
    [
        ({}, (0, 3, 4, 5)),
        ({"pool_ddr": True}, (0, 2, 3, 4, 5)),
        ({"avoid": {"a": [0]}}, (0, 3, 5)),
        ({"pin": {"a": [0, 2]}}, (0,)),
        ({"same_host": [["a"]]}, (0, 3)),
        ({"together": [["a"]]}, (0,)),
    ],
)
def test_options_that_fit_no_rank_or_break_a_rule_are_dropped(rules, left):
    assert left_by(drop_unplaceable, on_two_hosts({"a": CHOICES}, **rules)) == [left]


def test_a_table_left_with_no_option_proves_that_there_is_no_plan():
    with pytest.raises(NoPlanError, match="no option of table a"):
        left_by(drop_unplaceable, problem({"a": [option(hbm=11)]}))


@pytest.mark.parametrize(
    ("ranks", "rules", "can_stay"),
    [((0, 1), {}, True), ((1, 2), {}, False), ((0, 1), {"avoid": {"a": [0]}}, False)],
)
def test_a_table_can_stay_only_where_its_layout_and_rules_allow(ranks, rules, can_stay):
    given = on_two_hosts({"a": [option("table_column_wise", shards=2)]}, **rules)
    asked = task(with_stays(given, Placement(0, ranks)))
    assert drop_unplaceable(asked, merge_equal_tables(asked))[0].can_stay is can_stay


@pytest.mark.parametrize(
    ("better", "worse", "is_dropped"),
    [
        (option(), option(ms=2), True),
        (option(), option(hbm=2), True),
        (option(), option(), True),
        (option("column_wise", shards=2), option("table_column_wise", shards=2), True),
        (option(hbm=2), option(ms=2), False),
        (option(), option("column_wise", ms=2, shards=2), False),
        (option("table_column_wise", shards=2), option("column_wise", ms=2, shards=2), False),
        (option(agrees=(("width", "4"),)), option(ms=2), False),
        (option(needs="x"), option(ms=2), False),
        (option(), option(ms=2, provides="x"), False),
        (option(cache_factor=0.5), option(ms=2, cache_factor=0.2), True),
    ],
)
def test_an_option_is_dropped_only_if_another_can_always_replace_it(better, worse, is_dropped):
    left = (0,) if is_dropped else (0, 1)
    assert left_by(drop_dominated, problem({"a": [better, worse]})) == [left]


def test_an_option_that_a_known_plan_or_a_budget_needs_is_not_dominated():
    given = problem({"a": [option(), option(ms=2)]})
    assert left_by(drop_dominated, given, keep=[(Placement(1, (0,)),)]) == [(0, 1)]
    fast = Budget("fast", 0, lambda _table, _option, run: run.fwd_compute_ms < 2)
    assert left_by(drop_dominated, with_budgets(given, [fast])) == [(0, 1)]


def test_dominance_follows_the_terms_of_the_goal():
    runs = Run(fwd_compute_ms=1), Run(bwd_compute_ms=2)
    tables = {"a": [Option("table_wise", "fused", "any_ranks", (run,)) for run in runs]}
    assert left_by(drop_dominated, problem(tables)) == [(0,)]
    assert left_by(drop_dominated, problem(tables, objective=PATH)) == [(0, 1)]


TWINS = [option("column_wise", shards=2), option("table_column_wise", shards=2)]


def test_a_sharding_type_goes_only_if_every_option_of_it_has_a_twin():
    assert left_by(drop_redundant_types, problem({"a": TWINS}, objective=PATH)) == [(0,)]
    assert left_by(drop_redundant_types, problem({"a": TWINS})) == [(0, 1)]
    alone = problem({"a": TWINS, "b": TWINS[1:]}, objective=PATH)
    assert left_by(drop_redundant_types, alone) == [(0, 1), (0,)]
    used = [(Placement(1, (0, 1)),)]
    assert left_by(drop_redundant_types, problem({"a": TWINS}, objective=PATH), used) == [(0, 1)]


def test_where_all_to_alls_overlap_only_the_type_that_hides_nothing_more_goes():
    run = Run(1, 8, 8, step=StepPrice(fwd_across_ms=1))
    kinds = "table_wise", "column_wise", "table_column_wise"
    given = dataclasses.replace(
        on_two_hosts(
            {"a": [Option(kind, "fused", LAYOUT_OF_TYPE[kind], (run,)) for kind in kinds]}
        ),
        step_model=StepModel("any", parallel_share=0.5),
        objective=Objective("step_time"),
    )
    assert left_by(drop_redundant_types, given) == [(0, 1)]


def test_a_plan_gives_up_a_collective_unless_a_table_would_have_to_move():
    given, plan = problem({"a": TWINS, "b": TWINS}), (Placement(0, (0, 1)), Placement(1, (1, 0)))
    assert merge_collectives(given, plan) == (plan[0], Placement(0, (1, 0)))
    assert merge_collectives(with_stays(given, *plan), plan) == plan


@pytest.mark.parametrize("step", PASSES)
def test_a_pass_drops_options_and_keeps_the_optimum(step):
    dropped = 0
    for given, best in feasible(range(4000, 4080)):
        tables = list(given.tables)
        for group in step(task(given), merge_equal_tables(task(given))):
            for index in group.tables:
                kept = {id(tables[index].options[i]) for i in group.options}
                dropped += len(tables[index].options) - len(group.options)
                tables[index] = tables[index].keeping(lambda _, o, kept=kept: id(o) in kept)
        smaller = dataclasses.replace(given, tables=tuple(tables))
        assert brute_force(smaller) == pytest.approx(best, rel=1e-12)
    assert dropped > 0
