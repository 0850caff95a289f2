import random

import numpy as np
import pytest

from ilp_planner import PlacementRules
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.goals import MOVED_BYTES
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.solver.improve.penalty import is_valid
from ilp_planner.solver.packing import Packing
from tests.support.problems import feasible, instance_of, option, problem


def packing_of(tables, *slots, ddr=4, **rules):
    given = problem(tables, (10,) * 4, ddr=ddr, ranks_per_host=2, rules=PlacementRules(**rules))
    packing = Packing(instance := instance_of(given))
    for table, some in enumerate(slots):
        packing.put(table, (instance.options_of(instance.group_of[table])[0], some))
    return packing


def load_named(packing, name):
    return packing.held()[[load.name for load in packing.instance.loads].index(name)].tolist()


def test_loads_follow_each_put_move_and_lift():
    tables = {"a": [option(ms=1)], "b": [option("table_row_wise", ms=2, shards=2)]}
    packing = packing_of({**tables, "c": [option("row_wise", ms=4, shards=4)]}, (3,), (0,), ())
    assert (load_named(packing, "max_rank"), packing.cost()) == ([6, 6, 4, 5], 6)
    blocks = packing.pieces[2]
    packing.move(blocks, blocks.table.tolist().index(1), 1)
    assert (load_named(packing, "max_rank"), packing.ranks_of(1)) == ([4, 4, 6, 7], (2, 3))
    assert packing.lift(0) == (0, (3,))
    assert (load_named(packing, "max_rank"), packing.ranks_of(0)) == ([4, 4, 6, 6], ())


def test_a_copy_does_not_change_with_the_original():
    packing = packing_of({"a": [option(agrees=(("width", "4"),))]}, (1,))
    kept = packing.copy()
    packing.lift(0)
    assert (kept.choices(), kept.cost(), kept.ties.topics["width"]) == ([(0, (1,))], 1, 1)


def test_pooled_ddr_is_held_by_host_and_a_table_counts_once_on_a_rank():
    tables = {"a": [option("column_wise", ddr=3, shards=3)], "b": [option(ddr=1)]}
    packing = packing_of(tables, (0, 0, 1), (0,), pool_ddr=True, max_tables_per_rank=1)
    assert load_named(packing, "ddr") == [10, 10, 0, 0]
    assert load_named(packing, "tables") == [2, 1, 0, 0]
    assert not packing.keeps_plan_rules()


@pytest.mark.parametrize("rule", ["together", "same_host"])
def test_two_of_a_group_of_three_cannot_leave_the_third(rule):
    tables = {name: [option()] for name in "abc"}
    packing = packing_of(tables, (2,), (2,), (0,), **{rule: [["a", "b", "c"]]})
    assert [packing.keeps_rules(table) for table in range(3)] == [False] * 3


def test_the_open_ranks_follow_the_other_tables_and_the_tables_own_shards():
    tables = {"a": [option()], "b": [option("column_wise", shards=2)], "c": [option()]}
    packing = packing_of(tables, (1,), apart=[["a", "b"]], same_host=[["b"]], avoid={"b": [3]})
    assert packing.open_ranks(1).tolist() == [True, False, True, False]
    assert packing.open_ranks(1, own=(2,)).tolist() == [False, False, True, False]
    assert packing.open_ranks(2) is None


def test_a_table_that_would_break_a_rule_is_not_put():
    packing = packing_of({"a": [option()], "b": [option()]}, (1,), apart=[["a", "b"]])
    assert not packing.put_if_allowed(1, (1, (1,))) and packing.option[1] == -1
    assert packing.put_if_allowed(1, (1, (0,))) and packing.ranks_of(1) == (0,)


def test_random_packings_cost_and_are_valid_as_the_checker_says():
    rng, verdicts = random.Random(0), []
    for given, _ in feasible(range(6000, 6120)):
        instance = instance_of(given)
        # The search keeps a limit on its own goal itself, and counts a table as moved unless it
        # takes the option that stands for staying.
        if instance.goal.name in given.objective.limits or MOVED_BYTES in instance.terms:
            continue
        for _ in range(20):
            packing, agrees = Packing(instance), True
            for table, group in enumerate(instance.group_of):
                o = rng.choice(instance.options_of(group))
                slots = range(instance.world // instance.options[o].span)
                agrees &= packing.agrees_with(o)
                packing.put(
                    table, (o, tuple(rng.choices(slots, k=len(instance.options[o].piece_loads))))
                )
            plan = instance.to_plan(packing.choices())
            keeps = all(map(packing.keeps_rules, range(len(plan))))
            verdicts.append(agrees and keeps and is_valid(packing, packing.load.max(axis=1)))
            assert verdicts[-1] == (not find_faults(given, plan))
            assert packing.cost() == pytest.approx(PlanLoads(given, plan).value(instance.goal))
    assert 0.2 < np.mean(verdicts) < 0.8
