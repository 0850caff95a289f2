import warnings

import pytest
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import NoPlanError, PlanningWarning, Setup, plan_tables
from ilp_planner.integration.planner import request_of
from ilp_planner.planning.pipeline import plan_model
from ilp_planner.planning.request import search_for
from tests.support.models import Model, bag, only, planner, sharders
from tests.support.samples import TABLES

STRAY = {"usr": only("row_wise"), "user": only(pooling_factors=[3.0])}
WORDS = "The constraint under 'usr' matches no table. Did you mean 'user'?"


def test_the_pipeline_returns_its_findings_and_the_planner_warns_of_them_at_its_caller():
    made, model = planner(None, STRAY), Model(ebc=[bag("user")])
    request = request_of(made, model, sharders())
    with warnings.catch_warnings():
        warnings.simplefilter("error", PlanningWarning)
        assert plan_model(request, search_for(request)).findings == (WORDS,)
    with pytest.warns(PlanningWarning) as caught:
        made.plan(model, sharders())
    ours = [(str(w.message), w.filename) for w in caught if w.category is PlanningWarning]
    assert ours == [(WORDS, __file__)]


def test_without_a_plan_the_error_names_a_stray_constraint():
    with pytest.raises(PlannerError) as raised:
        planner(None, STRAY).plan(Model(ebc=[bag("user", 10**11)]), sharders())
    assert isinstance(raised.value.__cause__, NoPlanError) and WORDS in str(raised.value)
    assert raised.value.diagnosis.tables == ("ebc.user",)


def test_a_command_returns_the_defaults_that_it_assumed():
    assert plan_tables(TABLES, Setup(2, "40GiB")).assumed == (
        *("--optimizer sgd", "--ranks-per-host 2", "--reserve 15%", "--ddr 128GiB"),
        *("--batch-size 512", "TorchRec's default bandwidths"),
    )
