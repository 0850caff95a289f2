import random
import time

import pytest

from ilp_planner import Objective, SolverOptions
from ilp_planner.solver.anneal.annealer import Annealer
from ilp_planner.solver.bound.prover import Prover
from ilp_planner.solver.improve.improver import Improver
from ilp_planner.solver.parameters import OutlinerParameters, SolverParameters, StageParameters
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import instance_of, option, problem


def full_ranks():
    rng = random.Random(0)
    tables = {f"t{n}": [option(ms=rng.uniform(1, 9), hbm=rng.randrange(9, 99))] for n in range(40)}
    return instance_of(problem(tables, hbm=[200] * 12, objective=Objective(then=[])))


def test_a_stalled_provers_thread_improves_plans_whichever_thread_is_first(monkeypatch):
    run = Improver.run
    parameters = SolverParameters(stage=StageParameters(most_patient_places=0))
    monkeypatch.setattr(Prover, "run", lambda *_: [])

    def plan_with_one_late(late):
        stage, seen = Stage(full_ranks(), [], SolverOptions(), parameters), set()

        def run_late(improver, *arguments):
            seen.add(is_first := improver is stage._improver)
            time.sleep(0.05 * (is_first == late))
            return run(improver, *arguments)

        monkeypatch.setattr(Improver, "run", run_late)
        stage.find_first_plan(stop := StoppingRule(0.6))
        stage.search(0, stop)
        assert seen == {True, False}
        return stage.plan

    assert plan_with_one_late(True) == plan_with_one_late(False)


def test_annealing_gets_longer_where_outlines_pack_badly(monkeypatch):
    monkeypatch.setattr(Prover, "run", lambda *_: [])

    def longest_annealing(most_effort):
        works = []

        def cool(*arguments):
            works.append((stop := arguments[-1]).work)
            stop.count(stop.work)

        monkeypatch.setattr(Annealer, "cool", cool)
        parameters = SolverParameters(
            stage=StageParameters(first_round_work=1),
            outliner=OutlinerParameters(packed_within=0, effort_growth=9, most_effort=most_effort),
        )
        stage = Stage(full_ranks(), [], SolverOptions(), parameters)
        stage.find_first_plan(stop := StoppingRule(4))
        stage.search(0, stop)
        return max(works)

    assert longest_annealing(2) == pytest.approx(2 * longest_annealing(1), rel=0.01)
