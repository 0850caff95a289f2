import pytest

from tests.peak.cases import Case, drawn
from tests.peak.steps import assert_holds, real_peak
from tests.support.gloo import on_ranks
from tests.support.seeds import some


def check(case, ranks):
    plan, planned = case.plan(ranks, min(2, ranks))
    assert_holds(case, planned, on_ranks(ranks, lambda _: real_peak(case, plan), min(2, ranks)))


@pytest.mark.parametrize("seed", some(range(40)))
def test_no_rank_holds_more_than_is_planned_and_little_is_wasted(seed):
    check(drawn(seed), (2, 4, 1)[seed // 5 % 3])


def test_column_shards_on_one_rank_are_put_in_order_too():
    check(Case(("column_wise",), features=3), 1)


def test_a_pipeline_that_keeps_the_unordered_output_is_counted():
    """TorchRec 1.6 does, and CI runs this under that release too."""
    check(Case(("column_wise",), dim=128, features=3, batch_size=2048, is_pipelined=True), 1)
