import random
import time

from ilp_planner import Objective, SolverOptions
from ilp_planner.solver.bound.prover import Prover
from ilp_planner.solver.improve.improver import Improver
from ilp_planner.solver.parameters import SolverParameters, StageParameters
from ilp_planner.solver.stage import Stage
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import instance_of, option, problem


def test_a_stalled_provers_thread_improves_plans_and_the_order_of_threads_is_nothing_to_it(
    monkeypatch,
):
    rng, run = random.Random(0), Improver.run
    tables = {f"t{n}": [option(ms=rng.uniform(1, 9), hbm=rng.randrange(9, 99))] for n in range(40)}
    given = problem(tables, hbm=[200] * 12, objective=Objective(then=[]))
    parameters = SolverParameters(stage=StageParameters(most_patient_places=0))
    monkeypatch.setattr(Prover, "run", lambda *_: [])

    def plan_with_one_late(late):
        stage, seen = Stage(instance_of(given), [], SolverOptions(), parameters), set()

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
