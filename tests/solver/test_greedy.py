"""The plan and the bound that need no search, and the deadlines at which they are used."""

import dataclasses
import itertools
import random

import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Objective, OutOfTimeError, PlacementRules, Problem
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.replicas import Replicas
from ilp_planner.problem.rules.resolve import resolve_rules
from ilp_planner.problem.variations import with_objective
from ilp_planner.solver.greedy import Greedy
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.search import check, find_plan, insist_on_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import Deadline, StoppingRule
from tests.solver.test_branch_and_bound import nearly_full
from tests.solver.test_brute_force import with_weights
from tests.solver.test_search import tight
from tests.support.problems import brute_force, feasible, option, problem, with_steps
from tests.support.seeds import some


@pytest.fixture
def always_cut(monkeypatch):
    monkeypatch.setattr("ilp_planner.solver.search._UNCUT_OPTIONS", 0)


def greedy(given):
    goal = goal_named(given.objective.minimize)
    return Greedy(given, resolve_rules(given), goal)


def greedy_plan(given):
    return greedy(given).plan(lambda plan: not find_faults(given, plan))


def late(readings=0, **settings):
    """Returns a search whose deadline passes after the clock is read so many times."""
    count = itertools.count()
    return Search(
        StoppingRule(0.05, Deadline(50, lambda: 99 * (next(count) > readings))), **settings
    )


@pytest.mark.parametrize("batch", some(range(4)))
def test_the_bound_is_never_above_brute_force_and_most_problems_get_a_plan(batch):
    found = []
    for seed, (plain, _) in enumerate(feasible(range(7000 + 40 * batch, 7040 + 40 * batch))):
        ranks = len(plain.ranks)
        replicas = Replicas(2 * ranks, ranks, ranks, False, 2, 1.5, 1.0)
        for given in (
            plain,
            with_steps(plain, seed),
            with_weights(plain, random.Random(0), replicas),
        ):
            if (best := brute_force(given)) is not None:
                assert greedy(given).bound() <= best
                found.append(greedy_plan(given) is not None)
    assert sum(found) > 0.7 * len(found)


def test_the_bound_is_never_above_the_optimum_of_another_solver():
    solved = [(given, *solve_textbook(given)) for given in map(nearly_full, range(20))]
    shares = [greedy(given).bound() / best for given, status, best in solved if status == "OPTIMAL"]
    assert 0.5 < max(shares) <= 1


@pytest.mark.parametrize(("costs", "bound"), [((2, 2, 2), 3), ((5, 1, 1), 5)])
def test_the_bound_is_the_mean_or_the_hardest_table(costs, bound):
    given = problem({f"t{n}": [option(ms=ms), option(ms=9)] for n, ms in enumerate(costs)})
    assert greedy(given).bound() == pytest.approx(bound)


def test_the_tables_that_lose_least_give_up_their_memory():
    options = {f"t{n}": [option(ms=1, hbm=10), option(ms=2 + 5 * n, hbm=1)] for n in range(4)}
    assert [at.option for at in greedy_plan(problem(options, (24,)))] == [1, 1, 0, 0]


def test_every_kind_of_rule_is_kept_on_a_full_cluster():
    rules = PlacementRules(
        pin={"t0": [3]},
        avoid={f"t{i}": [0, 1] for i in range(10, 60)},
        together=[["t4", "t5", "t6"]],
        same_host=[[f"t{i}" for i in range(60, 75)]],
        apart=[[f"t{i}" for i in range(100, 120)]],
        max_tables_per_rank=12,
        distinct_column_ranks=True,
    )
    given = dataclasses.replace(tight(300, 32), rules=rules, ranks_per_host=8)
    plan = greedy_plan(given)
    assert not find_faults(given, plan)
    assert PlanLoads(given, plan).max_rank_ms() < 1.5 * greedy(given).bound()


@pytest.mark.parametrize(("sizes", "fits"), [((18, 12, 8), True), ((18, 12, 9), False)])
def test_the_ranks_of_a_host_share_their_ddr(sizes, fits):
    tables = {f"t{size}": [option(ddr=size)] for size in sizes}
    tables["rows"] = [option("table_row_wise", ddr=1, shards=2)]
    given = problem(tables, (9,) * 4, 10, ranks_per_host=2, rules=PlacementRules(pool_ddr=True))
    found = greedy(given).plan(lambda _: True)
    assert (found and not find_faults(given, found)) if fits else found is None


def test_a_plan_that_only_meets_a_limit_gives_way_to_a_better_greedy_one(always_cut):
    options = {f"t{n}": [option(ms=1, hbm=2), option(ms=50, hbm=1)] for n in range(8)}
    given = problem(options, (99, 99), objective=Objective(limits={"peak_hbm": 20}))
    smallest = tuple(Placement(1, (n % 2,)) for n in range(8))
    for readings in range(16):
        search = late(readings)
        assert check(find_plan(given, search, [smallest]), search).objective_ms == 4


def test_tables_stay_where_they_were_if_moves_count():
    bare = Problem.from_arrays([[1]] * 5, [[1]] * 5, [9, 9])
    old = [dataclasses.replace(t, stay=Placement(0, (0,)), move_bytes=1) for t in bare.tables[:4]]
    grown = dataclasses.replace(bare, tables=(*old, bare.tables[4]))
    assert PlanLoads(grown, greedy_plan(grown)).moved_bytes() == 2
    gentle = with_objective(grown, then=["moved_bytes"])
    assert [at.ranks for at in greedy_plan(gentle)] == [(0,)] * 4 + [(1,)]


@pytest.mark.parametrize("goal", ["max_rank", "critical_path", "peak_hbm"])
def test_there_is_a_plan_whenever_the_deadline_falls(goal, always_cut):
    given = with_objective(tight(70), minimize=goal)
    for readings in range(24):
        search = late(readings)
        result = check(find_plan(given, search), search)
        assert 0 <= result.gap < 0.7 and not result.reproducible


def test_a_large_problem_is_not_set_up_after_the_deadline(monkeypatch):
    monkeypatch.delattr("ilp_planner.solver.search.Instance")
    given = tight(400, 32)
    assert find_plan(given, late()).plan == greedy_plan(given)


def test_packing_stops_at_the_deadline_but_not_on_a_small_problem(monkeypatch):
    placed, put = [], Packing.put
    monkeypatch.setattr(Packing, "put", lambda *given: placed.append(put(*given)))
    for tables, expected in (200, 64), (30, 30):
        placed.clear()
        find_plan(Problem.from_arrays([[1]] * tables, [[1]] * tables, [99] * 4), late())
        assert len(placed) == expected


def test_a_greedy_plan_that_breaks_a_limit_is_not_returned(always_cut):
    given = problem({"a": [option(ms=5)]}, objective=Objective(limits={"max_rank": 4}))
    with pytest.raises(OutOfTimeError, match="a first plan that meets the limits"):
        insist_on_plan(given, late())
