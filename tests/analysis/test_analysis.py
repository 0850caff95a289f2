import dataclasses
import itertools

import pytest

from ilp_planner import NoPlanError, PlacementRules, Problem, explain_plan, solve
from ilp_planner.analysis.conflict import user_rules
from ilp_planner.analysis.diagnosis import diagnose
from ilp_planner.analysis.sizing import Candidate, Sizer, without_and_with_offloading
from ilp_planner.analysis.what_if import probe
from ilp_planner.problem.budgets import Budget, with_budgets
from ilp_planner.problem.own_batch import with_own_batch
from ilp_planner.problem.variations import with_more, with_tables
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import GIB, brute_force, option, problem, random_problem
from tests.support.seeds import some


def diagnosis_of(given):
    with pytest.raises(NoPlanError) as raised:
        solve(given)
    return raised.value.diagnosis


def test_the_conflict_leaves_out_bystanders_and_the_fix_is_the_least():
    tables = {name: [option(hbm=6 * GIB)] for name in "abc"} | {"small": [option(hbm=1)]}
    found = diagnosis_of(problem(tables, (10 * GIB,) * 2))
    assert (found.tables, found.capacities, found.minimal) == (("a", "b", "c"), ("hbm",), True)
    assert [(fix.kind, fix.amount) for fix in found.fixes] == [("hbm", 2 * GIB)]
    assert "Add 2.0 GiB of HBM" in str(found)


def test_a_table_is_not_blamed_for_a_need_that_a_bystander_provides():
    tables = {
        "empty": [option(needs="rows")],
        "full": [option(provides="rows")],
        "huge": [option(hbm=11)],
    }
    for names in itertools.permutations(tables):
        assert diagnosis_of(problem({name: tables[name] for name in names})).tables == ("huge",)
    tables = {"empty": [option(needs="rows")], "full": [option(hbm=11, provides="rows"), option()]}
    assert diagnosis_of(problem(tables)).tables == ("empty", "full")


def test_a_rule_in_the_conflict_is_named_and_an_idle_one_is_not():
    tables = {name: [option(hbm=6)] for name in "ab"} | {"c": [option()]}
    rules = PlacementRules(together=[["a", "b"]], avoid={"c": [0]})
    found = diagnosis_of(problem(tables, rules=rules))
    assert (found.tables, found.rules) == (("a", "b"), ("together [a, b]",))
    assert found.fixes[0].description == "Drop together [a, b]."


def test_a_budget_that_was_dropped_is_not_offered_again_as_a_fix():
    tables = {"a": [option(needs="x")], "b": [option(provides="x")]}
    given = with_budgets(problem(tables), [Budget("one", 1, lambda *_: 1, per_rank=False)])
    lifted = dict(user_rules(given))["the budget 'one' of 1"](given)
    assert solve(lifted).objective_ms == 1 and list(user_rules(lifted)) == []


@pytest.mark.slow
def test_conflicts_are_minimal_and_memory_fixes_work_by_brute_force():
    checked = 0
    for seed in some(range(80)):
        given = random_problem(seed, 150)
        if brute_force(given) is not None:
            continue
        found = diagnose(given, StoppingRule(60))
        core = {given.index_of(name) for name in found.tables}
        assert found.minimal and brute_force(with_tables(given, core)) is None
        for index in core if len(core) > 1 else ():
            assert brute_force(with_tables(given, core - {index})) is not None
        for fix in (fix for fix in found.fixes if fix.amount):
            assert brute_force(with_more(given, fix.kind, fix.amount)) is not None
        checked += 1
    assert checked >= 2


def test_a_probe_without_work_claims_nothing():
    assert probe(problem({"a": [option(hbm=99)]}), StoppingRule(0)) == "out_of_time"


def offloadable(ranks=2, hbm=10):
    options = [option(ms=1, hbm=8 * GIB), option(ms=10, hbm=GIB, kernel="fused_uvm")]
    return problem(dict.fromkeys("abc", options), (hbm * GIB,) * ranks)


def test_explain_names_the_capacity_that_limits_the_plan():
    found = explain_plan(solve(offloadable()))
    assert found.findings[0].startswith("Limited by HBM")
    assert [trial.cost for trial in found.trials] == [11, 2]
    assert "Not limited by HBM" in explain_plan(solve(offloadable(3))).findings[0]


def test_explain_prices_a_tables_other_options():
    given = offloadable(3)
    huge = option("column_wise", hbm=99 * GIB)
    first = dataclasses.replace(given.tables[0], options=(*given.tables[0].options, huge))
    found = explain_plan(solve(dataclasses.replace(given, tables=(first, *given.tables[1:]))), "a")
    assert [(trial.name, trial.outcome, trial.cost) for trial in found.trials] == [
        ("table_wise/fused (as planned)", "plan", 1),
        ("table_wise/fused_uvm", "plan", 10),
        ("column_wise/fused", "no_plan", None),
    ]


def sizes_of(size, work=30):
    return without_and_with_offloading(size, StoppingRule(work), lambda _: None)


def on_so_many(ranks):
    return [Candidate(offloadable(ranks))]


def test_the_fewest_ranks_with_and_without_offloading():
    sizes = sizes_of(lambda sizer: sizer.fewest_ranks(on_so_many, [1, 2, 3, 4], offloadable()))
    assert [(s.least, s.proved, s.costs[0].cost) for s in sizes] == [(3, True, 1), (1, True, 21)]


def test_a_narrow_range_of_sizes_that_fit_is_not_stepped_over():
    def build(ranks):
        return on_so_many(3) if ranks in (37, 38) else []

    size, _ = sizes_of(lambda sizer: sizer.fewest_ranks(build, range(1, 200), offloadable()))
    assert (size.least, size.proved) == (37, True)


def test_sizes_that_cannot_hold_the_weights_are_not_priced():
    sample, priced = offloadable(), []
    tables = [
        dataclasses.replace(table, options=table.options[:1], weight_bytes=8 * GIB)
        for table in sample.tables
    ]
    ranks = tuple(dataclasses.replace(rank, ssd_bytes=999 * GIB) for rank in sample.ranks)
    sample = dataclasses.replace(sample, tables=tuple(tables), ranks=ranks)
    size = Sizer(False, StoppingRule(30), lambda _: None).fewest_ranks(
        lambda ranks: priced.append(ranks) or on_so_many(ranks), range(1, 9), sample
    )
    assert (size.least, size.proved, min(priced)) == (3, True, 3)


def test_what_fits_without_offloading_counts_with_it_even_if_no_time_is_left():
    resident, _ = sizes_of(lambda sizer: sizer.fewest_ranks(on_so_many, [1, 2, 3], offloadable()))
    late = Sizer(True, StoppingRule(0), lambda _: None, resident)
    size = late.fewest_ranks(on_so_many, [1, 2, 3], offloadable())
    assert (size.least, size.proved, size.costs[0].cost) == (3, False, 1)


def test_sizes_are_not_called_proved_without_time_to_prove_them():
    sizes = sizes_of(lambda sizer: sizer.fewest_ranks(on_so_many, [1, 2, 3], offloadable()), work=0)
    assert not any(size.proved for size in sizes)


def test_the_least_hbm_puts_the_small_table_on_the_rank_with_a_reserve():
    given = Problem.from_arrays([[1], [1]], [[8 * GIB], [3 * GIB]], [99 * GIB] * 2)
    reserved = dataclasses.replace(given.ranks[0], reserved_hbm_bytes=6 * GIB)
    given = dataclasses.replace(given, ranks=(reserved, given.ranks[1]))
    size, _ = sizes_of(lambda sizer: sizer.least_hbm([Candidate(given)]))
    assert (round(size.least / GIB, 1), size.proved) == (9, True)


def test_the_least_hbm_includes_the_reserved_share():
    given = dataclasses.replace(offloadable(), reserved_share=0.5)
    sizes = sizes_of(lambda sizer: sizer.least_hbm([Candidate(given)]))
    assert [round(size.least / GIB, 1) for size in sizes] == [32, 4]
    assert all(size.proved and size.costs[0].outcome == "plan" for size in sizes)


def test_the_least_hbm_includes_a_ranks_own_batch():
    given = Problem.from_arrays([[1], [1]], [[8 * GIB], [3 * GIB]], [99 * GIB] * 2)
    given = dataclasses.replace(given, ranks=with_own_batch(given, 2 * GIB))
    size, _ = sizes_of(lambda sizer: sizer.least_hbm([Candidate(given)]))
    assert (round(size.least / GIB, 1), size.proved, size.costs[0].outcome) == (10, True, "plan")


def test_added_memory_stops_at_the_largest_size():
    given = Problem.from_arrays([[1]], [[GIB]], [2**53 - GIB])
    assert with_more(given, "hbm", 2 * GIB).ranks[0].hbm_bytes == 2**53
