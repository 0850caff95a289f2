import dataclasses
import random
from functools import partial

import numpy as np
import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import Objective, SolverOptions
from ilp_planner.solver.bound.prover import Prover
from ilp_planner.solver.bound.relaxation import relax
from ilp_planner.solver.model.run import solve_model
from ilp_planner.solver.model.scope import ModelScope
from ilp_planner.solver.parameters import DEFAULT_PARAMETERS, ModelParameters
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


def bound_of(given, most_cost, placed=False, **scope):
    instance = instance_of(given)
    usable = np.ones(len(instance.options), dtype=bool)
    placed = instance.in_blocks | (placed(usable) if placed else False)
    setting = ModelScope(usable, placed, most_cost, **scope)
    return solve_model(instance, setting, ModelParameters(), StoppingRule(1)).bound


def test_a_whole_table_stands_on_the_floor_of_its_host():
    """Three tables take a host each. The fourth leaves the totals even, but joins one of them."""
    options = {f"rows{n}": [option("table_row_wise", ms=3 + n / 10, shards=2)] for n in range(3)}
    options["whole"] = [option(ms=2)]
    given = problem(options, hbm=[10] * 6, ranks_per_host=2, objective=Objective(then=[]))
    assert brute_force(given) == pytest.approx(5)
    assert bound_of(given, 20) == pytest.approx(4, rel=1e-3)
    assert bound_of(given, 20, by_hosts=True) == pytest.approx(5, rel=1e-3)
    prover = Prover(instance := instance_of(given), SolverOptions(), DEFAULT_PARAMETERS)
    worth_having = partial(relax(instance, StoppingRule(1)).worth_having, instance)
    prover.run(worth_having, 4.9, 0.001, StoppingRule(1))
    assert prover.by_hosts and prover.refuted


@pytest.mark.parametrize("batch", some(range(4)))
def test_no_bound_by_hosts_is_above_the_optimum_by_brute_force(batch):
    rng, tried = random.Random(batch), 0
    for seed in range(7000 + 80 * batch, 7080 + 80 * batch):
        given = random_problem(seed, 200)
        given = with_steps(given, seed) if seed % 3 == 0 else given
        if len(given.ranks) == given.ranks_per_host or (best := brute_force(given)) is None:
            continue
        for share, most in ((0, best * 2 + 1), (0.5, best * 2 + 1), (0, best * 1.001 + 1e-9)):

            def placed(usable, share=share):
                return np.array([rng.random() < share for _ in usable])

            bound = bound_of(given, most, placed, even_rows=seed % 2 == 0, by_hosts=True)
            assert bound <= best * (1 + 1e-12), seed
            tried += instance_of(given).in_blocks.any()
    assert tried


def on_three_hosts(seed):
    rng = random.Random(seed)

    def options():
        ms, hbm = rng.uniform(1, 9), rng.randint(2, 12)
        offered = [
            option(ms=ms, hbm=hbm),
            option("column_wise", ms * 0.7, hbm // 2, shards=2),
            option("table_row_wise", ms * rng.uniform(0.3, 0.6), hbm // 2, shards=2),
        ]
        return rng.sample(offered, rng.randint(1, 2))

    given = problem({f"t{n}": options() for n in range(7)}, hbm=[16] * 6, ranks_per_host=2)
    return dataclasses.replace(given, objective=Objective(then=[]))


def test_bounds_by_hosts_are_tighter_and_none_is_above_the_optimum_of_another_solver():
    tighter = 0
    for given in map(on_three_hosts, range(4)):
        status, best = solve_textbook(given)
        assert status == "OPTIMAL"
        plain, by_hosts = (bound_of(given, best * 2, by_hosts=by) for by in (False, True))
        assert plain * 0.999 <= by_hosts <= best * (1 + 1e-6)
        tighter += by_hosts > plain * 1.01
    assert tighter
