import random

import numpy as np
import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Objective, PlacementRules
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.solver.bound import simplex
from ilp_planner.solver.bound.branch_and_bound import BranchAndBound
from ilp_planner.solver.bound.relaxation import relax
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import (
    brute_force,
    instance_of,
    option,
    problem,
    random_problem,
    valid_plans,
    with_steps,
)
from tests.support.seeds import some
from tests.support.stopping import solve_with_work, tuned

FIRST_GOAL_ONLY = Objective(then=[])
HELD = pytest.mark.parametrize("held", [1000, 0], ids=["all options", "options as needed"])


def grown(given, ceiling, work=0.5, **tuning):
    instance, stop = instance_of(given), StoppingRule(work)
    with tuned(**tuning):
        branching = BranchAndBound(
            instance, np.ones(len(instance.options), dtype=bool), ceiling, stop
        )
        branching.grow(ceiling, 0, stop)
    return branching


def divisible(given):
    return relax(instance_of(given), StoppingRule(1)).bound


def test_some_rank_holds_its_share_of_the_pieces_rounded_up():
    given = problem({f"t{n}": [option(ms=2 + n / 10)] for n in range(3)}, objective=FIRST_GOAL_ONLY)
    assert brute_force(given) == pytest.approx(4.1)
    assert divisible(given) == pytest.approx(3.15)
    assert grown(given, 9).bound == pytest.approx(4, rel=1e-5)


@pytest.mark.parametrize(("rule", "cost"), [("together", 8), ("same_host", 4)])
def test_tables_that_are_kept_together_load_only_their_own_ranks(rule, cost):
    options = {name: [option(ms=2)] for name in "abcd"} | {name: [option(ms=1)] for name in "ef"}
    rules = PlacementRules(**{rule: [list("ef"), list("abcd")]})
    given = problem(
        options, hbm=[100] * 6, ranks_per_host=2, rules=rules, objective=FIRST_GOAL_ONLY
    )
    assert divisible(given) < 3.01
    assert grown(given, 20).bound == pytest.approx(cost, rel=1e-5)
    assert solve_textbook(given) == ("OPTIMAL", pytest.approx(cost))


def test_an_assignment_has_the_options_whose_pieces_come_out_even():
    either = [option(ms=2), option("column_wise", ms=1.1, shards=2)]
    given = problem(dict.fromkeys("abc", either), objective=FIRST_GOAL_ONLY)
    assignment = grown(given, 9).best_assignment()
    assert assignment.counts.tolist() == pytest.approx([2, 1])
    assert assignment.cost == pytest.approx(brute_force(given), rel=1e-5)


def test_a_ceiling_below_every_plan_is_proved_and_leaves_no_assignment():
    given = problem({name: [option(ms=2)] for name in "abc"}, objective=FIRST_GOAL_ONLY)
    branching = grown(given, 3.5)
    assert (branching.bound, branching.best_assignment()) == (3.5, None)


@HELD
@pytest.mark.parametrize("batch", some(range(8)))
def test_no_bound_of_it_is_above_the_optimum_by_brute_force(batch, held):
    tighter = 0
    for seed in range(9000 + 40 * batch, 9040 + 40 * batch):
        given = random_problem(seed, 200)
        given = with_steps(given, seed) if seed % 3 == 0 else given
        if not (best := brute_force(given)):
            continue
        for ceiling in (best, best * 3):
            bound = grown(given, ceiling, most_columns=held).bound
            assert bound <= best * (1 + 1e-12), seed
            tighter += bound > divisible(given) * 1.01
    assert tighter


def test_options_given_as_needed_prove_as_much_in_less_work():
    rng = random.Random(0)
    sizes = [(rng.uniform(1, 9), rng.randint(200, 900)) for _ in range(150)]
    tables = {
        f"t{n}": [option(ms=ms * 30 / k, hbm=hbm * k) for k in range(1, 31)]
        for n, (ms, hbm) in enumerate(sizes)
    }
    instance = instance_of(problem(tables, hbm=[150_000] * 4, objective=FIRST_GOAL_ONLY))
    usable, found = np.ones(len(instance.options), dtype=bool), []
    for held in (len(usable), 0):
        with tuned(most_columns=held):
            found.append(
                (
                    BranchAndBound(instance, usable, 1000, stop := StoppingRule(9)).bound,
                    stop.work_done,
                )
            )
    (bound, work), (needed_bound, needed_work) = found
    assert bound == pytest.approx(relax(instance, StoppingRule(9)).bound, rel=1e-3)
    assert needed_bound == pytest.approx(bound, rel=1e-3)
    assert needed_work < work


def test_it_branches_as_far_with_options_as_needed_as_with_all():
    for seed in range(100040, 100080):
        if best := brute_force(given := random_problem(seed, 200)):
            whole, needed = (grown(given, 3 * best, most_columns=n).bound for n in (1000, 0))
            assert needed == pytest.approx(whole, rel=0.01), seed


def test_a_solve_that_runs_out_of_pivots_proves_nothing(monkeypatch):
    monkeypatch.setattr(simplex, "_MOST_PIVOTS", 1)
    monkeypatch.setattr(simplex, "_MOST_PIVOTS_PER_GROUP", 0)
    given = problem({f"t{n}": [option(ms=2 + n)] for n in range(3)}, objective=FIRST_GOAL_ONLY)
    branching = grown(given, 9)
    assert (branching.bound, branching.best_assignment()) == (0, None)
    assert solve_with_work(given, 2).lower_bound_ms == pytest.approx(5)


def nearly_full(seed):
    """Some tables are large and idle, and others small and busy, so that room is wasted."""
    rng = random.Random(seed)

    def options():
        ms, hbm = rng.choice([(rng.uniform(0.1, 2), rng.randint(50, 100)), (rng.uniform(2, 9), 12)])
        split = option("column_wise", ms * rng.uniform(0.6, 2), hbm // 2, shards=2)
        return [option(ms=ms, hbm=hbm), split][: rng.randint(1, 2)]

    kinds = [options() for _ in range(5)]
    objective = Objective(rng.choice(["max_rank", "critical_path"]), then=[])
    tables = {f"t{n}": rng.choice(kinds) for n in range(6)}
    return problem(tables, hbm=[100] * 3, objective=objective)


@HELD
@pytest.mark.parametrize("batch", some(range(4)))
def test_branching_tightens_the_bound_but_not_above_the_optimum_of_another_solver(batch, held):
    tighter = 0
    for seed in range(30 * batch, 30 * batch + 30):
        status, best = solve_textbook(given := nearly_full(seed))
        if status == "OPTIMAL":
            bound = grown(given, best * 2, most_columns=held).bound
            assert bound <= best * (1 + 1e-6), seed
            tighter += bound > divisible(given) * 1.01
    assert tighter


@HELD
@pytest.mark.parametrize("batch", some(range(4)))
def test_no_option_of_a_plan_is_ruled_out_at_that_plans_cost(batch, held):
    ruled_out = 0
    for seed in range(900 + 40 * batch, 940 + 40 * batch):
        given = random_problem(seed, 200)
        given = with_steps(given, seed) if seed % 3 == 0 else given
        if not (plans := valid_plans(given)):
            continue
        instance, stop = instance_of(given, plans), StoppingRule(0.05)
        costs = [PlanLoads(given, plan).value(instance.goal) for plan in plans]
        ceiling, every = max(costs) + 1, np.ones(len(instance.options), dtype=bool)
        with tuned(most_columns=held):
            branching = BranchAndBound(instance, every, ceiling, stop)
        branching.grow(ceiling, 0, stop)
        for plan, cost in zip(plans, costs, strict=True):
            assert branching.usable_up_to(cost)[[o for o, _ in instance.to_choices(plan)]].all()
        ruled_out += (~branching.usable_up_to(min(costs))).sum()
    assert ruled_out
