import random

import numpy as np
import pytest

from ilp_planner import Objective
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.improve.assigner import Assigner
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import brute_force, instance_of, option, problem


def with_ladder(given, ceiling, work=1):
    instance = instance_of(given)
    annealer, stop = Annealer(instance), StoppingRule(work)
    assigner = Assigner(instance, annealer, random.Random(0))
    assigner.add_ladder(np.ones(len(instance.options), dtype=bool), ceiling, stop)
    return assigner


def assigned(given, work):
    assigner = with_ladder(given, 99, work)
    found = [assigner.improve_next(99, 0, StoppingRule(0.05)) for _ in range(3)]
    return min((packing.cost() for packing in found if packing), default=None)


def three_and_two(hbm):
    """Packing the largest first puts 3 + 2 + 2 on one rank, where 6 is the best."""
    tables = {f"t{n}": [option(ms=size, hbm=10 * size)] for n, size in enumerate((3, 3, 2, 2, 2))}
    return problem(tables, hbm=(hbm, hbm), objective=Objective(then=[]))


def unpackable_whole():
    """The whole tables fit in the totals, but no two of them fit on one rank."""
    options = {
        name: [option(ms=1, hbm=hbm), option("row_wise", ms=2, hbm=hbm // 2, shards=2)]
        for name, hbm in zip("abc", (84, 62, 44), strict=True)
    }
    return problem(options, hbm=(100, 100), objective=Objective("critical_path", then=[]))


def test_smaller_pieces_are_chosen_where_the_cheapest_cannot_be_packed():
    given = unpackable_whole()
    assert assigned(given, 1) == pytest.approx(brute_force(given))


def test_no_branching_is_begun_whose_first_solve_would_take_all_of_the_work():
    assert assigned(unpackable_whole(), 1e-6) is None


def test_an_assignment_is_improved_however_badly_it_is_packed_at_first():
    assigner = with_ladder(three_and_two(61), ceiling=6.1)
    assert assigner.improve_next(6.1, 0, StoppingRule(1)).cost() == 6


def test_a_packing_that_is_nearly_right_is_mended_before_it_is_annealed(monkeypatch):
    monkeypatch.setattr(Annealer, "cool", lambda *_: None)
    sizes = enumerate((30, 30, 20, 20, 20))
    tables = {f"t{n}": [option(ms=size, hbm=size)] for n, size in sizes}
    tables |= {name: [option(ms=100, hbm=100)] for name in "ab"}
    given = problem(tables, hbm=(165, 165), objective=Objective(then=[]))
    assert with_ladder(given, 200).improve_next(200, 0, StoppingRule(1)).cost() == 160
