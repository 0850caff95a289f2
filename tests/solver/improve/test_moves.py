import random

import numpy as np
import pytest

from ilp_planner import PlacementRules
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.local_search import LocalSearch, round_counts
from ilp_planner.solver.improve.moves import Moves
from ilp_planner.solver.improve.penalty import Penalty
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import instance_of, option, problem


class AlwaysHeads(random.Random):
    """A move then lifts a table's whole group, or else gives it another option."""

    def random(self):
        return 0.0


def first_option(instance, table):
    return instance.options_of(instance.group_of[table])[0]


def moves_on(tables, slots, aim, ranks=2, host=0, **rules):
    """Moves for a packing in which the first tables have their first option in these slots."""
    given = problem(tables, (10,) * ranks, ranks_per_host=host, rules=PlacementRules(**rules))
    packing = Packing(instance := instance_of(given))
    for table, some in enumerate(slots):
        packing.put(table, (first_option(instance, table), some))
    penalty = Penalty(instance, aim)
    penalty.set_ceilings(packing)
    reduced_costs = np.zeros(len(instance.options))
    return Moves(packing, penalty, reduced_costs, AlwaysHeads(0), StoppingRule(1))


def insert(moves, table):
    return moves.insert(table, first_option(moves.packing.instance, table))


def exchange(moves, rank):
    return moves.exchange(moves.packing.pieces[1], rank, moves.penalty.excess(moves.packing))


def ranks_of(moves):
    return [moves.packing.ranks_of(table) for table in range(len(moves.packing.option))]


def costing(*times):
    return {name: [option(ms=ms)] for name, ms in zip("abcdef", times, strict=False)}


def test_an_insert_takes_the_emptiest_ranks():
    tables = {**costing(3, 1), "c": [option("column_wise", ms=2, shards=2)]}
    moves = moves_on(tables, [(0,), (2,)], aim=9, ranks=3)
    assert insert(moves, 2) and ranks_of(moves)[2] == (1, 2)


def test_an_insert_prefers_a_busy_rank_to_a_full_one():
    tables = {"a": [option(ms=1, hbm=9)], "b": [option(ms=5)], "c": [option(hbm=5)]}
    moves = moves_on(tables, [(0,), (1,)], aim=9)
    assert insert(moves, 2) and ranks_of(moves)[2] == (1,)


@pytest.mark.parametrize(
    ("kind", "rules", "ranks"),
    [
        ("column_wise", {}, (0, 2)),
        ("table_column_wise", {}, (0, 0)),
        ("table_column_wise", {"distinct_column_ranks": True}, (0, 1)),
        ("table_column_wise", {"distinct_column_ranks": True, "avoid": {"b": [1]}}, (2, 3)),
        ("column_wise", {"together": [["b"]]}, (0, 0)),
        ("column_wise", {"together": [["a", "b"]]}, (1, 1)),
        ("column_wise", {"pin": {"b": [1, 3]}, "apart": [["a", "b"]]}, (3, 3)),
    ],
)
def test_an_insert_keeps_the_layout_and_the_rules(kind, rules, ranks):
    tables = {"a": [option(ms=5)], "b": [option(kind, shards=2)]}
    moves = moves_on(tables, [(1,)], aim=9, ranks=4, host=2, **rules)
    assert insert(moves, 1) and ranks_of(moves)[1] == ranks


def test_an_insert_fails_and_changes_nothing_where_the_rules_leave_no_rank():
    tables = {"a": [option("column_wise", shards=2)], "b": [option()]}
    moves = moves_on(tables, [(0, 1)], aim=9, apart=[["a", "b"]])
    assert not insert(moves, 1) and ranks_of(moves) == [(0, 1), ()]


def test_the_best_option_is_one_that_fits_and_agrees():
    wide, narrow = ((("width", value),) for value in "84")
    choices = [option(ms=1, hbm=9), option(ms=2, agrees=narrow), option(ms=3, agrees=wide)]
    moves = moves_on({"a": [option(hbm=5, agrees=wide)], "b": choices}, [(0,)], aim=9, ranks=1)
    assert moves.insert_best(1) and moves.packing.option_of(1).index == 2


def test_an_exchange_gives_two_pieces_for_one_where_only_that_balances():
    moves = moves_on(costing(3, 4, 10, 5, 8), [(0,), (0,), (0,), (1,), (1,)], aim=15)
    assert exchange(moves, 0) and moves.packing.cost() == 15
    assert not exchange(moves, 0)


def test_an_exchange_that_would_break_a_rule_is_not_made():
    slots = [(0,), (0,), (0,)]
    moves = moves_on(costing(1, 2, 3), slots, aim=3, together=[["a", "b", "c"]])
    assert not exchange(moves, 0) and ranks_of(moves) == slots
    free = moves_on(costing(1, 2, 3), slots, aim=3)
    assert exchange(free, 0) and free.packing.cost() == 3


def test_a_change_of_option_is_kept_only_if_it_gains():
    tables = {"a": [option(ms=4), option("column_wise", ms=2.5, shards=2)]}
    moves = moves_on(tables, [(0,)], aim=2)
    assert moves.change_option(0) and ranks_of(moves) == [(0, 1)]
    assert not moves.change_option(0) and ranks_of(moves) == [(0, 1)]


def test_tables_that_share_a_host_change_it_together():
    slots = [(0,), (0,), (0,)]
    moves = moves_on(costing(1, 1, 5), slots, aim=5, host=1, same_host=[["a", "b"]])
    assert moves.change_option(0) and ranks_of(moves) == [(1,), (1,), (0,)]


def test_local_search_mends_what_packing_the_largest_first_cannot_fit():
    tables = {name: [option(hbm=size)] for name, size in zip("abcde", (3, 3, 2, 2, 2), strict=True)}
    instance, stop = instance_of(problem(tables, (6, 6))), StoppingRule(1)
    local = LocalSearch(instance, np.zeros(2), random.Random(0), Annealer(instance))
    packing = local.complete([(first_option(instance, t), None) for t in range(5)], 2.5, stop)
    local.offer(packing, stop)
    assert local.best is None
    assert local.improve(packing, 3, stop, 3).cost() == local.cost == 3
    assert local.best.ranks_of(0) == local.best.ranks_of(1)


def test_the_relaxations_counts_are_rounded_to_whole_tables():
    instance = instance_of(problem({name: [option(hbm=2), option(ms=2)] for name in "abcd"}))
    rounded = round_counts(instance, np.array([2.8, 1.2]), np.zeros(2))
    assert sorted(o for o, _ in rounded) == [0, 0, 0, 1]
