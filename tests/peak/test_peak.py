import pytest

from tests.peak.cases import drawn
from tests.peak.steps import assert_holds, real_peak
from tests.support.gloo import on_ranks
from tests.support.seeds import some

RANKS_PER_HOST = 2


@pytest.mark.parametrize("seed", some(range(40)))
def test_no_rank_holds_more_than_is_planned_and_little_is_wasted(seed):
    case, ranks = drawn(seed), (2, 4)[seed // 5 % 2]
    plan, planned = case.plan(ranks, RANKS_PER_HOST)
    real = on_ranks(ranks, lambda _: real_peak(case, plan), RANKS_PER_HOST)
    assert_holds(case, planned, real)
