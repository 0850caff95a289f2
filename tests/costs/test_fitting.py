"""Each fit recovers the figures that its timings were made from."""

import random
from collections import Counter
from dataclasses import replace
from statistics import median

import pytest
import torch

from ilp_planner import load_profile
from ilp_planner.costs import fitting
from ilp_planner.costs.correction import corrected
from ilp_planner.costs.lookups import lookup_work, work_ms
from ilp_planner.costs.profile import CollectiveRate
from ilp_planner.costs.step_fitting import Trial, fit_step
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import PHASES, part_times, timeline
from ilp_planner.measure.drafts import Drafter, largest_output_bytes
from ilp_planner.measure.job import Job
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.step import Demand
from tests.support.profiles import round_profile

SIZES = [4**power for power in range(5, 14)]


def drafts(count):
    job = Job(None, torch.device("cpu"), 0, 4, 2, 2, 2**40)
    drafter = Drafter(job, round_profile(latency_us=2000), 2**31, 0.0)
    return [list(drafter.next_plans()) for _ in range(count)]


def step_ms(profile, draft):
    return PlanLoads(with_profile(draft[0], profile), draft[1]).step_ms()


@pytest.mark.parametrize("fit", [fitting.fit_collective, fitting.fit_sustained])
def test_a_collective_has_a_latency_and_a_rate(fit):
    rate = fit("all_reduce", (2, 2), [(size, 0.02 + size / 5e6) for size in SIZES])
    assert (rate.latency_us, rate.gb_per_s) == (20, 5)


def test_short_bursts_do_not_pass_for_the_sustained_rate():
    timings = [(size, 1 + max(0, size - 2**16) / 5e3) for size in SIZES[:7]]
    assert fitting.fit_sustained("all_gather", (2, 2), timings).gb_per_s == pytest.approx(
        5e-3, 0.03
    )


def test_large_buffers_alone_keep_the_usual_latency():
    usual = CollectiveRate("all_reduce", 2, 2, 50, 1, "measured")
    timings = [
        (2**power, 0.05 + 2**power / 5e6 * noise)
        for power, noise in ((30, 1.01), (31, 1), (32, 0.99))
    ]
    rate = fitting.fit_collective("all_reduce", (2, 2), timings, usual)
    assert (rate.latency_us, rate.gb_per_s) == (50, pytest.approx(5, 0.01))


def test_a_held_out_error_is_of_a_fit_that_never_saw_the_timing():
    assert fitting.held_out_errors([1, 2, 3], sum, lambda total, one: total) == [5, 4, 3]


def test_a_lookup_has_a_rate_for_each_unit_that_costs():
    rng, timings = random.Random(0), []
    forward, backward = {"id": 3.0, "output_byte": 0.1}, {"distinct_byte": 0.5, "state_byte": 0.7}
    for _ in range(60):
        demand = Demand(
            1,
            0,
            0,
            rng.choice((2, 4)),
            state_bytes=rng.choice((0, 4, 8)),
            row_state_bytes=rng.choice((0, 4)),
        )
        shape, counts = (
            (rng.randrange(10**6), rng.choice((8, 64, 256))),
            [rng.uniform(1e3, 1e6) for _ in range(3)],
        )
        work = lookup_work(demand, shape, *counts)
        timings.append(
            fitting.LookupTiming(
                "fused", work, 0.1 + work_ms(work, forward), work_ms(work, backward)
            )
        )
    rate = fitting.fit_lookup(timings)
    assert max(abs(timing.error(rate)) for timing in timings) < 1e-3
    assert {unit: rate.backward_ns[unit] for unit in backward} == backward


@pytest.mark.parametrize(
    "truth",
    [
        {"across_scale": 1.5, "lookup_scale": 2.0, "lookup_sharing": 0.5, "group_us": 3000.0},
        {
            "collectives_overlap": True,
            "parallel_share": 0.4,
            "link_sharing": 0.3,
            "ring_scale": 1.4,
        },
    ],
)
def test_a_step_fit_predicts_models_that_it_has_not_seen(truth):
    plain, real = round_profile(latency_us=2000), round_profile(latency_us=2000, **truth)
    *seen, unseen = drafts(13)
    fitted = fit_step(plain, [[Trial(*one, step_ms(real, one)) for one in some] for some in seen])
    assert fitted.step.collectives_overlap == real.step.collectives_overlap
    assert fitted.step.parallel_share == pytest.approx(real.step.parallel_share, abs=0.1)
    assert fitted.held_out_errors["steps"] < 0.03
    for one in unseen:
        assert step_ms(fitted, one) == pytest.approx(step_ms(real, one), rel=0.04)


def test_a_correction_from_one_plan_holds_for_the_others():
    profile, real = (
        round_profile(),
        round_profile(lookup_scale=3.0, within_scale=0.5, across_scale=0.5),
    )
    first, *others = drafts(1)[0]
    spans = timeline(with_profile(first[0], real), first[1])
    # Timed one at a time, the phases take longer than they do in a step.
    phases = {name: 1.3 * sum(s.ms for s in spans if s.phase == name) for name in PHASES}
    better = corrected(
        replace(profile, held_out_errors={"steps": 0.1}), *first, phases, step_ms(real, first)
    )
    assert [step_ms(better, one) for one in others] == pytest.approx(
        [step_ms(real, one) for one in others], rel=2e-3
    )
    assert (better.name, better.held_out_errors) == ("round, corrected", {})


def test_steps_are_drawn_long_enough_to_outlast_a_shaped_links_head_start():
    rate = CollectiveRate("all_to_all", 2, 2, 0, 5e-3, "measured")
    shaped = [(size, 1 + max(0, size - 2**16) / 5e3) for size in SIZES[:7]]
    head_start = fitting.head_start_ms(rate, shaped)
    assert head_start == pytest.approx(2**16 / 5e3 - 1)
    assert fitting.head_start_ms(rate, [(size, 0.9 * size / 5e3) for size in SIZES]) == 0
    slow = tuple(replace(c, gb_per_s=c.gb_per_s / 1000) for c in round_profile().collectives)
    profile = replace(round_profile(), collectives=slow)
    drafter = Drafter(Job(None, torch.device("cpu"), 0, 4, 2, 2, 2**40), profile, 2**31, head_start)
    assert min(step_ms(profile, next(drafter.next_plans())) for _ in range(9)) > 11 * head_start


def test_a_trial_deals_its_tables_evenly_over_two_collectives_and_each_over_the_ranks():
    for _, (problem, plan), *_ in drafts(5):
        used = {
            (t.options[0].sharding_type, at.ranks)
            for t, at in zip(problem.tables, plan, strict=True)
        }
        count = Counter(table.options[0].sharding_type for table in problem.tables)
        assert len(used) == sum(min(n, len(problem.ranks)) for n in count.values())
        signs = {"table_wise": 1, "column_wise": -1}
        apart = sum(signs[t.options[0].sharding_type] * t.dim for t in problem.tables)
        assert abs(apart) <= sum(t.dim for t in problem.tables) / 10


def on_h100s(ranks, models):
    job = Job(None, torch.device("cuda"), 0, ranks, 8, 8, 2**36)
    drafter = Drafter(job, load_profile("h100"), 2**31, 0.0)
    return [list(drafter.next_plans()) for _ in range(models)]


def test_on_fast_links_the_lookups_of_trials_do_not_drown_their_collectives():
    firsts = (some[0] for some in on_h100s(8, 9))
    times = [part_times(with_profile(one, load_profile("h100")), plan) for one, plan in firsts]
    assert median(some["links within hosts"] / sum(some.values()) for some in times) > 0.25


@pytest.mark.slow
def test_noisy_trials_do_not_make_copying_outputs_stand_in_for_the_links():
    real, drawn = round_profile(latency_us=2000, link_sharing=1.0), drafts(6)
    problem, plan = drawn[0][0]
    for rng in map(random.Random, range(8)):
        timed = [
            [Trial(*one, step_ms(real, one) * rng.uniform(0.9, 1.1)) for one in some]
            for some in drawn
        ]
        fitted = fit_step(round_profile(latency_us=2000), timed)
        times = part_times(with_profile(problem, fitted), plan)
        assert times["copying outputs"] < 0.05 * sum(times.values())


@pytest.mark.parametrize(("ranks", "head_start"), [(8, 0.0), (8, 0.2), (1, 0.0)])
def test_on_fast_links_trials_differ_in_size_and_stay_within_the_timed_buffers(ranks, head_start):
    job = Job(None, torch.device("cuda"), 0, ranks, ranks, ranks, 2**36)
    drafter = Drafter(job, load_profile("h100"), 2**31, head_start)
    tables = [next(drafter.next_plans())[0].tables for _ in range(12)]
    sizes = [sum(4 * table.dim * table.demand.bags for table in some) for some in tables]
    assert 3 * min(sizes) < max(sizes) <= 2**31 / 8


@pytest.mark.parametrize(("ranks", "models"), [(64, 6), (512, 2)])
def test_no_trial_on_many_gpus_has_buffers_that_dwarf_its_tables(ranks, models):
    found = [draft for some in on_h100s(ranks, models) for draft in some]
    assert max(map(largest_output_bytes, found)) <= 2**32
    kinds = {t.options[0].sharding_type for one, _ in found for t in one.tables}
    assert ranks > 64 or "row_wise" in kinds
