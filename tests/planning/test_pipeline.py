import logging
from unittest.mock import Mock

import pytest
from torchrec.distributed.planner.storage_reservations import HeuristicalStorageReservation
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import NoPlanError, OutOfTimeError, PlanningError, Setup, plan_tables
from ilp_planner.adapter.read.model import read_model
from ilp_planner.integration.planner import request_of
from ilp_planner.planning import solving
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.stock import compare_with_stock
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import Deadline, StoppingRule
from tests.support.models import Model, bag, only, planner, sharders
from tests.support.samples import TABLES


def request_for(*tables, constraints=None):
    return request_of(planner(None, constraints), Model(ebc=list(tables)), sharders())


def test_the_pipeline_raises_the_projects_own_errors():
    with pytest.raises(NoPlanError):
        plan_model(request_for(bag("a", 10**11)), Search(StoppingRule(1)))
    cancelled = Deadline()
    cancelled.cancel()
    with pytest.raises(OutOfTimeError, match="pricing 1 table"):
        plan_model(request_for(bag("a")), Search(StoppingRule(1, cancelled)))


def test_reading_the_model_heeds_the_deadline_for_each_table():
    told = []
    read_model(request_for(bag("a"), bag("b"), bag("c")), told.append)
    assert told == [3] * 6  # Once to list each table's offers, and once to read them.


def test_a_deadline_just_after_pricing_still_gives_a_plan(monkeypatch):
    steps = []
    deadline = Deadline(50, lambda: 99.0 * any(steps))
    request = request_for(*(bag(f"t{n}", 100 + n) for n in range(80)))
    monkeypatch.setattr(solving, "propose_plans", lambda *_: steps.append("priced") or [])
    planned = plan_model(request, Search(StoppingRule(20, deadline)))
    assert len(planned.plan.plan["ebc"]) == 80
    assert planned.result.lower_bound_ms > 0 and not planned.result.reproducible


def test_a_failure_inside_torchrec_is_a_planning_error_of_a_command(monkeypatch):
    with pytest.raises(NoPlanError, match="negative available hbm"):
        plan_tables(TABLES, Setup(2, "1KiB"))
    failing = Mock(side_effect=PlannerError("It broke."))
    monkeypatch.setattr(HeuristicalStorageReservation, "reserve", failing)
    with pytest.raises(PlanningError, match="It broke") as raised:
        plan_tables(TABLES, Setup(2, "40GiB"))
    assert type(raised.value) is PlanningError


def test_a_comparison_logs_nothing_of_replicated_tables(caplog):
    request = request_for(bag("a"), constraints={"a": only("data_parallel")})
    stock, ours = compare_with_stock(request)[0].contenders
    assert stock.max_rank_ms == ours.max_rank_ms and "Sharding spec" not in caplog.text
    logging.warning("Sharding spec not found, by the user's own planner")
    assert "Sharding spec" in caplog.text
