import pytest

from ilp_planner.solver.stopping import Deadline, Stall, StoppingRule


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


def work_until_stall(asked_gap, gaps):
    stop = StoppingRule(len(gaps))
    stall = Stall(asked_gap, stop)
    for gap in gaps:
        if stall.is_reached(gap):
            break
        stop.count(1)
    return stop.work_done


def test_the_wider_a_gap_the_longer_it_may_stay_as_it_is():
    narrow, wider, wide = (work_until_stall(0.001, [gap] * 100) for gap in (0.002, 0.01, 0.5))
    assert 0 < narrow < wider < wide == 100


def test_no_search_stalls_while_its_gap_narrows_or_if_a_gap_of_0_is_asked_for():
    assert work_until_stall(0.001, [0.1 * 0.8**n for n in range(15)]) == 15
    assert work_until_stall(0, [1e-6] * 100) == 100
