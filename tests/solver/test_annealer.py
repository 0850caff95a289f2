import random

import numpy as np
import pytest

from ilp_planner import Objective
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.anneal.state import AnnealingRun
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.stopping import Deadline, StoppingRule
from tests.support.problems import (
    instance_of,
    option,
    problem,
    random_problem,
    valid_plans,
    with_steps,
)
from tests.support.seeds import some

FIRST_GOAL_ONLY = Objective(then=[])


def cooled(packing, stop=None, seed=0, enough=0):
    instance = packing.instance
    reduced_costs, stop = np.zeros(len(instance.options)), stop or StoppingRule(0.003)
    return Annealer(instance).cool(packing, reduced_costs, enough, random.Random(seed), stop)


def piled(sizes, hbm):
    """Returns a packing with every table on the first rank. A table's time is its size."""
    options = {f"t{n}": [option(ms=size, hbm=size)] for n, size in enumerate(sizes)}
    instance = instance_of(problem(options, hbm=hbm, objective=FIRST_GOAL_ONLY))
    return Packing.of(instance, [(instance.options_of(g)[0], (0,)) for g in instance.group_of])


@pytest.mark.parametrize("batch", some(range(4)))
def test_its_plans_are_valid_and_cost_what_it_thinks(batch, monkeypatch):
    believed, best_of, made_optimal = [], AnnealingRun.best, 0
    monkeypatch.setattr(
        AnnealingRun, "best", lambda r: believed.append(r.state.c.best_cost) or best_of(r)
    )
    for seed in range(90 * batch, 90 * batch + 90):
        given = random_problem(seed, 200)
        given = with_steps(given, seed) if seed % 3 == 0 else given
        if not (plans := valid_plans(given)):
            continue
        instance = instance_of(given, plans)
        costs = [PlanLoads(given, plan).value(instance.goal) for plan in plans]
        worst = Packing.of(instance, instance.to_choices(plans[np.argmax(costs)]))
        if found := cooled(worst, StoppingRule(0.001), seed):
            plan = instance.to_plan(found.choices())
            assert not find_faults(given, plan)
            cost = PlanLoads(given, plan).value(instance.goal)
            assert believed[-1] * worst.cost() == pytest.approx(cost, abs=1e-9 * worst.cost())
            made_optimal += max(costs) != pytest.approx(cost) == min(costs)
    assert made_optimal >= 4


def test_a_packing_that_overflows_is_made_to_fit_to_the_byte():
    unit = 2**30 + 7
    found = cooled(piled([unit * n for n in (3, 3, 2, 2, 2)], hbm=(6 * unit, 6 * unit)))
    assert found.cost() == 6 * unit


def test_the_few_ranks_that_overflow_among_many_are_found_with_little_work():
    ranks, rng = 256, random.Random(0)
    sizes = [rng.randrange(10, 400) for _ in range(8 * ranks)]
    room = [sum(sizes[rank::ranks]) + (2 if rank % 16 else -6) for rank in range(ranks)]
    options = {f"t{n}": [option(ms=1, hbm=size)] for n, size in enumerate(sizes)}
    instance = instance_of(problem(options, hbm=room, objective=FIRST_GOAL_ONLY))
    dealt = [(instance.options_of(g)[0], (t % ranks,)) for t, g in enumerate(instance.group_of)]
    start = Packing.of(instance, dealt)
    assert all(cooled(start, StoppingRule(0.001), seed) for seed in range(5))


def test_one_byte_too_many_leaves_no_plan():
    unit = 2**30 + 7
    assert cooled(piled([unit * n for n in (3, 3, 2, 2, 2)], hbm=(6 * unit, 6 * unit - 1))) is None


def test_a_seed_gives_one_plan_and_another_seed_another():
    start = piled(range(1, 60), hbm=(300,) * 8)
    first, again, other = (cooled(start, StoppingRule(0.01), seed).choices() for seed in (1, 1, 2))
    assert first == again != other


def test_it_ends_at_a_cost_that_is_enough_and_at_the_deadline():
    start, stop = piled(range(1, 60), hbm=(300,) * 8), StoppingRule(1e6)
    assert cooled(start, stop, enough=250).cost() < 250 and stop.work_done < 0.1
    ticks = iter(range(10**6))
    stop = StoppingRule(1e6, Deadline(5, lambda: next(ticks)))
    assert cooled(start, stop) and stop.work_done < 0.2 and stop.deadline.cut_short
