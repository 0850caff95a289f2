import pytest

from ilp_planner import InvalidInputError, NoPlanError, OutOfTimeError
from ilp_planner.analysis.what_if import what_if
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import option, problem


def test_a_change_is_made_solved_and_rated_under_its_name():
    stop = StoppingRule(1)
    answer = what_if(lambda: problem({"a": [option(ms=3), option(ms=2)]}), stop, "faster")
    rating = answer.rating
    assert (rating.name, rating.cost, rating.valid) == ("faster", pytest.approx(2), True)
    assert answer.result.placements[0].option == 1 and stop.work_done > 0


@pytest.mark.parametrize(
    ("error", "outcome", "faults"),
    [
        (NoPlanError("It is full."), "no_plan", ()),
        (InvalidInputError("There is no rank 9."), "no_plan", ("There is no rank 9.",)),
        (OutOfTimeError("It is late."), "out_of_time", ()),
    ],
)
def test_a_change_that_cannot_be_priced_is_an_answer_too(error, outcome, faults):
    def changed():
        raise error

    answer = what_if(changed, StoppingRule(1))
    assert (answer.rating.outcome, answer.rating.faults, answer.result) == (outcome, faults, None)
