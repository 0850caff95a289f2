"""Every rank leaves `collective_plan` with the same plan, or the same error."""

import threading
import time
from datetime import timedelta

import pytest
import torch.distributed as dist
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import NoPlanError
from tests.support.gloo import on_ranks
from tests.support.models import Model, bag, cluster, only, planner, sharders


def test_every_rank_gets_the_plan_and_the_result():
    def task(_):
        made = planner(cluster(2, device="cpu"))
        plan = made.collective_plan(Model(ebc=[bag("a"), bag("b", 9000)]), sharders())
        return str(plan), made.result

    first, second = on_ranks(2, task)
    assert first == second
    assert [stats.tp_rank for stats in second[1].tensor_parallel_stats] == [0, 1]


def failure_of(made):
    try:
        made.collective_plan(Model(ebc=[bag("a")]), sharders())
    except (PlannerError, KeyboardInterrupt) as error:
        return error


def test_every_rank_gets_the_error_its_cause_and_its_diagnosis():
    def task(_):
        error = failure_of(planner(cluster(2, hbm=1000), {"a": only(kernels=["fused"])}))
        cause = error.__cause__
        return str(error), error.error_type.name, type(cause), cause.diagnosis, error.diagnosis

    first, second = on_ranks(2, task)
    assert first == second and first[1:3] == ("INSUFFICIENT_STORAGE", NoPlanError)
    assert first[3].tables == ("ebc.a",)


class QuotaError(Exception):
    def __init__(self, team, *, limit):
        super().__init__(f"{team} is over {limit}")
        self.limit, self.lock = limit, threading.Lock()


class VetoError(PlannerError):
    def __init__(self, team, reason):
        super().__init__(f"{team} says {reason}")


def raising(error):
    def callback(_):
        raise error

    return planner(cluster(2), callbacks=[callback])


def test_errors_that_pickle_cannot_rebuild_reach_every_rank():
    class LocalError(KeyError):
        pass

    def task(_):
        errors = QuotaError("ads", limit=3), VetoError("ads", "no"), LocalError("key")
        quota, veto, local = (failure_of(raising(error)) for error in errors)
        cause = quota.__cause__
        return (
            (type(cause), str(cause), cause.limit),
            (type(veto), str(veto), veto.error_type.name),
            (isinstance(local.__cause__, KeyError), str(local.__cause__)),
        )

    expected = (
        (QuotaError, "ads is over 3", 3),
        (VetoError, "ads says no", "OTHER"),
        (True, "'key'"),
    )
    assert on_ranks(2, task) == [expected] * 2


def test_an_interrupted_first_rank_releases_the_others():
    def task(_):
        error = failure_of(raising(KeyboardInterrupt()))
        return type(error), str(error)

    first, second = on_ranks(2, task)
    assert first[0] is KeyboardInterrupt
    assert second[0] is PlannerError and "interrupted" in second[1]


def test_a_plan_that_cannot_be_sent_is_an_error_on_every_rank():
    def unsendable(options):
        options[0].key_value_params = threading.Lock()
        return options

    def task(_):
        return str(failure_of(planner(cluster(2), callbacks=[unsendable])))

    assert all("cannot pickle" in words for words in on_ranks(2, task))


@pytest.mark.slow
def test_ranks_wait_for_the_plan_longer_than_a_collective_may_take():
    def task(_):
        impatient = dist.new_group(timeout=timedelta(seconds=3))
        made = planner(cluster(2, device="cpu"), callbacks=[lambda found: time.sleep(5) or found])
        dist.barrier()
        return str(made.collective_plan(Model(ebc=[bag("a")]), sharders(), impatient))

    first, second = on_ranks(2, task)
    assert first == second
