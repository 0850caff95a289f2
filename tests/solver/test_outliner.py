import random

import numpy as np
import pytest

from ilp_planner import Objective
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.outliner import Outliner
from ilp_planner.solver.parameters import DEFAULT_PARAMETERS
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import instance_of, option, problem


def outliner_of(sizes, hbm, ceiling):
    tables = {f"t{n}": [option(ms=size, hbm=10 * size)] for n, size in enumerate(sizes)}
    instance = instance_of(problem(tables, hbm=hbm, objective=Objective(then=[])))
    annealer = Annealer(instance, DEFAULT_PARAMETERS.annealer)
    outliner = Outliner(instance, annealer, random.Random(0), DEFAULT_PARAMETERS)
    outliner.add_ladder(np.ones(len(instance.options), dtype=bool), ceiling, StoppingRule(1))
    return outliner


def test_an_outline_is_improved_however_badly_it_is_packed_at_first():
    # Packing the largest first puts 3 + 2 + 2 on one rank, which is too slow and too much.
    outliner = outliner_of((3, 3, 2, 2, 2), (61, 61), ceiling=6.1)
    assert outliner.improve_next(6.1, 0, StoppingRule(1)).cost() == 6


@pytest.mark.parametrize(("work", "cost", "effort"), [(1, 6, 1), (0, None, 1.5)])
def test_only_an_outline_that_packs_badly_makes_later_turns_longer(work, cost, effort):
    outliner = outliner_of((3, 3, 2, 2, 2), (65, 65), ceiling=20)
    found = outliner.improve_next(20, 0, StoppingRule(work))
    assert (found and found.cost(), outliner.effort) == (cost, effort)
