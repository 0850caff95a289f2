import pytest

from ilp_planner.analysis.probing import rank_counts
from ilp_planner.analysis.sizes import Size, SizeRating
from ilp_planner.analysis.throughput import meeting

COUNTS = rank_counts(8, 1024)


def sized(target, speed):
    def rate(ranks):
        return SizeRating(ranks=ranks, samples_per_second=speed(ranks))

    return meeting(target, Size(True, 2, True, (rate(2), rate(3), rate(8))), COUNTS, rate)


@pytest.mark.parametrize("target", [1, 2, 4.5, 8, 9, 100, 1017, 1024])
def test_the_fewest_ranks_that_meet_a_target_are_found(target):
    least = min(cost.ranks for cost in sized(target, float).costs if cost.meets(target))
    assert least == min(count for count in COUNTS if count >= max(2, target))


def test_a_target_out_of_reach_gives_the_fastest_size_and_the_reason():
    found = sized(500, lambda ranks: min(ranks, 64))
    assert found.costs[-1].ranks == 64 and "up to 256" in found.shortfall
    assert "1,024 ranks is the most" in sized(2000, float).shortfall
