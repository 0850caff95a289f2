import pytest

from ilp_planner.solver.parameters import Patience
from ilp_planner.solver.stopping import Deadline, StoppingRule


class Clock:
    seconds = 0.0

    def __call__(self):
        return self.seconds


def test_work_counts_in_every_rule_above_it():
    whole = StoppingRule(10)
    half = whole.share(0.5)
    half.at_most(99).count(5)
    assert (half.is_met(), whole.is_met(), whole.work_left) == (True, False, 5)
    assert not whole.deadline.cut_short


def test_a_deadline_keeps_time_back_and_remembers_that_it_cut_the_search():
    deadline = Deadline(100, clock := Clock())
    deadline.keep_back(0.1, 5)
    clock.seconds = 84
    assert not deadline.has_passed() and not deadline.cut_short
    clock.seconds = 85
    assert StoppingRule(1, deadline).is_met() and deadline.cut_short


def test_a_share_with_time_ends_before_the_whole():
    whole = StoppingRule(8, Deadline(100, clock := Clock()))
    clock.seconds = 20
    part = whole.share_with_time(0.25)
    assert (part.work, part.deadline.seconds_left) == (2, pytest.approx(20))
    clock.seconds = 40
    assert part.is_met() and not whole.is_met()


def test_cancelling_interrupts_only_the_step_that_is_running():
    deadline, interrupted = Deadline(), []
    with deadline.interrupting(lambda: interrupted.append("finished")):
        pass
    with deadline.interrupting(lambda: interrupted.append("running")):
        deadline.cancel()
    assert interrupted == ["running"] and deadline.has_passed()


def test_no_round_is_begun_that_would_be_too_slow_even_if_it_closed_the_gap():
    patience = Patience(least_gap=0.001, least_rate=0.03, wide_gap=0.06, wide_share=1.0)
    assert patience.is_futile(gap=0.003, now=5, next_round=3, work=10)
    assert not patience.is_futile(gap=0.003, now=5, next_round=0.5, work=10)
    assert not patience.is_futile(gap=0.003, now=0.4, next_round=3, work=10)


@pytest.mark.parametrize(("last_round", "is_over"), [(2, False), (3, True)])
def test_one_long_round_without_a_gain_ends_a_search(last_round, is_over):
    patience = Patience(0.001, 0.03, 0.04, 1.0, long_share=0.25)
    assert patience.is_over([(3, 0.03), (4, 0.01), (4 + last_round, 0.01)], work=10) == is_over
