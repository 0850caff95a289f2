import dataclasses
import random

import numpy as np
import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Objective
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.solver.bound import exhaustive
from ilp_planner.solver.bound.exhaustive import Exhaustive
from ilp_planner.solver.bound.relaxation import relax, without_capacities
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import (
    brute_force,
    instance_of,
    option,
    problem,
    random_problem,
    with_steps,
)
from tests.support.seeds import some

FIRST_GOAL_ONLY = Objective(then=[])


@pytest.fixture
def in_one_step(monkeypatch):
    """Makes the first cutoff the wanted cost itself."""
    monkeypatch.setattr(exhaustive, "_FIRST_STEP", 1)


def searched(given, wanted, work=5, runs=1):
    """Returns the bound, and the plan that the search met."""
    instance, found = instance_of(given), None
    search = Exhaustive(instance)
    relaxation = relax(instance, StoppingRule(1)) or without_capacities(instance)
    every = np.ones(len(instance.options), dtype=bool)
    for _ in range(runs):
        found = search.run(lambda _: every, relaxation, wanted, StoppingRule(work)) or found
    return search.bound, found and instance.to_plan(found)


def crowded(seed, tables=6):
    """Two hosts of two ranks, nearly full, with even shards and no rules. Two tables are equal."""
    rng, options = random.Random(seed), {}

    def priced(kind, shards, size, lookups, sent):
        choice = option(kind, lookups / shards, size // shards, shards)
        run = dataclasses.replace(choice.runs[0], fwd_comms_ms=sent)
        return dataclasses.replace(choice, runs=(run,))

    for n in range(tables - 1):
        size, lookups, sent = 4 * rng.randint(5, 25), rng.uniform(1, 4), rng.uniform(0.5, 1)
        options[f"t{n}"] = [
            priced("table_wise", 1, size, lookups, sent),
            priced("table_wise", 1, size // 4, 5 * lookups, sent),
            priced("column_wise", 2, size, 1.1 * lookups, 0.6 * sent),
            priced("table_row_wise", 2, size, lookups, 0.8 * sent),
            priced("row_wise", 4, size, lookups, sent),
        ]
    options["twin"] = options["t0"]
    goal = Objective(rng.choice(["max_rank", "critical_path"]), then=[])
    room = sum(choices[0].runs[0].hbm_bytes for choices in options.values()) // 4 + 2
    hbm = [room - rng.choice([0, 0, 0, 5]) for _ in range(4)]
    return problem(options, hbm=hbm, ranks_per_host=2, objective=goal)


@pytest.mark.parametrize("batch", some(range(8)))
def test_no_bound_is_above_the_optimum_by_brute_force_and_many_reach_it(batch):
    reached = 0
    for seed in range(60 * batch, 60 * batch + 60):
        given = random_problem(seed, 200)
        given = with_steps(given, seed) if seed % 3 == 0 else given
        if best := brute_force(given):
            bound, _ = searched(given, 2 * best)
            assert bound <= best
            reached += bound == pytest.approx(best, rel=1e-5)
    assert reached >= 2


@pytest.mark.parametrize("seed", some(range(8)))
def test_without_rules_it_finds_and_proves_the_optimum_of_another_solver(seed):
    given = crowded(seed)
    status, best = solve_textbook(given)
    bound, plan = searched(given, 1.5 * best)
    assert status == "OPTIMAL" and not find_faults(given, plan)
    cost = PlanLoads(given, plan).value(instance_of(given).goal)
    assert cost == pytest.approx(best, rel=1e-5) == bound


@pytest.mark.parametrize("seed", some(range(8)))
def test_a_search_that_is_stopped_at_every_few_nodes_ends_as_one_that_is_not(
    seed, monkeypatch, in_one_step
):
    given = crowded(seed, tables=7)
    whole, _ = searched(given, 60)
    monkeypatch.setattr(exhaustive, "_CALL_WORK", 5e-5)
    stopped, _ = searched(given, 60, 5e-5, 10**4)
    assert 0 < stopped == pytest.approx(whole, rel=1e-6)


def test_a_table_fits_to_the_byte():
    size = 2**39 + 1
    options = {name: [option(ms=1, hbm=size), option(ms=9, hbm=0)] for name in "abcd"}
    for room, best in (2 * size, 2), (2 * size - 1, 10):
        given = problem(options, hbm=(room, room), objective=FIRST_GOAL_ONLY)
        assert searched(given, 20)[0] == pytest.approx(best, rel=1e-5)


def test_it_stops_amid_the_shards_of_one_table(in_one_step):
    """Every rank must take one shard, and there are 2^32 ways to leave some out."""
    options = {"wide": [option("column_wise", hbm=6000, shards=32)], "late": [option(hbm=5000)]}
    instance = instance_of(problem(options, hbm=range(10000, 10032), objective=FIRST_GOAL_ONLY))
    search, stop = Exhaustive(instance), StoppingRule(0.01)
    every = np.ones(len(instance.options), dtype=bool)
    assert not search.run(lambda _: every, without_capacities(instance), 9, stop)
    assert search.bound == 0 and stop.work_done < 0.02


def test_a_cutoff_that_is_too_hard_gives_way_to_one_that_can_be_decided(monkeypatch, in_one_step):
    given = problem({name: [option(ms=2)] for name in "abc"}, objective=FIRST_GOAL_ONLY)
    search = Exhaustive._search

    def only_up_to_three(self, decision, stop):
        if decision.cost > 3:
            stop.count(stop.work_left)
        return search(self, decision, stop)

    monkeypatch.setattr(Exhaustive, "_search", only_up_to_three)
    assert searched(given, 4, runs=1)[0] == 0
    assert searched(given, 4, runs=2)[0] == pytest.approx(2)
