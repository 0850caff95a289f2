import random

import numpy as np
import pytest

from ilp_planner import Objective
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.outliner import Outliner
from ilp_planner.solver.parameters import DEFAULT_PARAMETERS
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import instance_of, option, problem


@pytest.mark.parametrize(("ceiling", "cost"), [(20, 6), (6.9, None)])
def test_an_outline_that_promises_much_gets_another_turn_if_it_does_not_fit_yet(ceiling, cost):
    # Packing the largest first puts 3 + 2 + 2 on one rank, which is too much.
    tables = {f"t{n}": [option(ms=size, hbm=10 * size)] for n, size in enumerate((3, 3, 2, 2, 2))}
    instance = instance_of(problem(tables, hbm=(65, 65), objective=Objective(then=[])))
    annealer = Annealer(instance, DEFAULT_PARAMETERS.annealer)
    outliner = Outliner(instance, annealer, random.Random(0), DEFAULT_PARAMETERS)
    outliner.add_ladder(np.ones(len(instance.options), dtype=bool), ceiling, StoppingRule(1))
    assert outliner.improve_next(ceiling, 0, StoppingRule(0)) is None
    found = outliner.improve_next(ceiling, 0, StoppingRule(1))
    assert (found and found.cost()) == cost
