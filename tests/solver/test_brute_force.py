import dataclasses
import random
from collections import Counter

import numpy as np
import pytest

from ilp_planner import NoPlanError, Objective
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.replicas import Replicas
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.problem.variations import with_objective
from ilp_planner.solver.bound.relaxation import relax
from ilp_planner.solver.model.run import solve_model
from ilp_planner.solver.model.scope import EXACT, ModelScope
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import (
    GOALS,
    brute_force,
    feasible,
    instance_of,
    random_problem,
    valid_plans,
)
from tests.support.seeds import some
from tests.support.stopping import solve_with_work


def solve_exactly(problem):
    return solve_with_work(problem, 24)


@pytest.mark.parametrize("seed", some(range(300)))
def test_the_optimum_and_infeasibility_agree_with_brute_force(seed):
    problem = with_objective(random_problem(seed), then=[])
    best = brute_force(problem)
    if best is None:
        with pytest.raises(NoPlanError):
            solve_exactly(problem)
        return
    result = solve_exactly(problem)
    assert cost_and_bound(result)[0] == pytest.approx(best, rel=2e-7)
    assert result.status == "optimal"


@pytest.mark.parametrize("batch", some(range(3)))
def test_the_optimum_with_the_synchronisation_of_groups_agrees_with_brute_force(batch):
    rng, changed = random.Random(batch), 0
    for plain, alone in feasible(range(4000 + 15 * batch, 4015 + 15 * batch)):
        ranks = len(plain.ranks)
        replicas = Replicas(2 * ranks, ranks, ranks, False, 2, rng.uniform(0.1, 2), 1.0)
        problem = with_objective(with_weights(plain, rng, replicas), then=[])
        if (best := brute_force(problem)) is not None:
            result, changed = solve_exactly(problem), changed + (best > alone)
            assert cost_and_bound(result)[0] == pytest.approx(best, rel=2e-7)
            assert result.status == "optimal"
    assert changed


def with_weights(problem, rng, replicas):
    def sized(option):
        runs = (dataclasses.replace(run, rows=rng.randint(1, 3), columns=1) for run in option.runs)
        return dataclasses.replace(option, runs=tuple(runs))

    tables = (
        dataclasses.replace(t, rows=3, dim=1, weight_bytes=6, options=tuple(map(sized, t.options)))
        for t in problem.tables
    )
    return dataclasses.replace(problem, tables=tuple(tables), replicas=replicas)


@pytest.mark.parametrize("batch", some(range(6)))
def test_later_goals_are_optimal_within_the_tolerance_of_earlier_ones(batch):
    for number, (problem, best) in enumerate(feasible(range(1000 + 15 * batch, 1015 + 15 * batch))):
        first = problem.objective.minimize
        later = [goal for goal in GOALS if goal != first][number % 3]
        tolerance = (0.0, 0.3)[number % 2]
        problem = with_objective(problem, then=[later], tolerance=tolerance)
        costs = [PlanLoads(problem, plan) for plan in valid_plans(problem)]
        most = best * (1 + tolerance) * (1 + 1e-9)
        ours = PlanLoads(problem, solve_exactly(problem).placements)
        assert ours.value(goal_named(first)) <= most
        expected = min(
            cost.value(goal_named(later)) for cost in costs if cost.value(goal_named(first)) <= most
        )
        assert ours.value(goal_named(later)) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize("batch", some(range(6)))
def test_the_bound_holds_whatever_is_placed_and_is_exact_when_all_is(batch):
    rng = random.Random(batch)
    for problem, best in feasible(range(2000 + 20 * batch, 2020 + 20 * batch)):
        instance = instance_of(problem)
        usable = np.ones(len(instance.options), dtype=bool)

        def solve(instance=instance, best=best, usable=usable, **scope):
            setting = ModelScope(usable, most_cost=best * 2 + 1, **scope)
            return solve_model(instance, setting, StoppingRule(20))

        for share in (0, 0.3, 0.7, 1):
            placed = np.array([rng.random() < share for _ in usable])
            answer = solve(placed=placed, even_rows=rng.random() < 0.7)
            assert answer.finished and answer.bound <= best * (1 + 1e-12)
        exact = solve(placed=usable, resolution=EXACT)
        assert exact.bound == pytest.approx(best, rel=1e-7)
        assert not find_faults(problem, instance.to_plan(exact.solution))


def test_the_relaxation_never_rules_out_an_optimal_plan():
    for problem, best in feasible(some(range(3000, 3060))):
        instance = instance_of(problem)
        relaxation = relax(instance, StoppingRule(1))
        usable = relaxation.usable_up_to(instance, best)
        scope = ModelScope(usable, usable, best * 2 + 1, resolution=EXACT)
        assert relaxation.bound <= best * (1 + 1e-12)
        answer = solve_model(instance, scope, StoppingRule(20))
        assert answer.cost == pytest.approx(best, rel=1e-7)


def test_the_default_objective_breaks_ties_by_critical_path():
    for problem, _ in feasible(range(5000, 5030)):
        problem = dataclasses.replace(problem, objective=Objective())
        costs = [PlanLoads(problem, plan) for plan in valid_plans(problem)]
        best = min(cost.max_rank_ms() for cost in costs)
        tied = [
            cost.critical_path_ms() for cost in costs if cost.max_rank_ms() <= best * (1 + 1e-9)
        ]
        assert solve_exactly(problem).critical_path_ms == pytest.approx(min(tied), rel=1e-6)


def test_the_draws_have_every_feature_in_problems_that_have_a_plan():
    found = Counter()
    for problem in map(random_problem, range(300)):
        has = Counter()
        rules, options = problem.rules, [o for table in problem.tables for o in table.options]
        groups = {name: getattr(rules, name) for name in ("together", "same_host", "apart")}
        for name, listed in {**groups, "host_order": problem.host_order}.items():
            has[name] += any(len(group) > 2 for group in listed)
        has["needs"] += any(o.needs and o.needs == p.provides for o in options for p in options)
        has["resizes"] += any(len(table.staying_options()) > 1 for table in problem.tables)
        if set(+has) - set(found) and brute_force(problem) is not None:
            found += has
    assert set(found) == set(has)


def test_a_search_that_gains_one_step_a_conflict_ends_with_its_work():
    for problem, best in feasible([2516, 2611, 3351]):
        instance, stop = instance_of(problem), StoppingRule(0.05)
        usable = np.ones(len(instance.options), dtype=bool)
        scope = ModelScope(usable, usable, best * 2 + 1)
        assert solve_model(instance, scope, stop).bound <= best
        assert stop.work_done < 3 * stop.work
