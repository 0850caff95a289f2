import dataclasses
import random
from collections import Counter, defaultdict

import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import NoPlanError, Objective, PlacementRules
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.problem.rules import placement
from ilp_planner.problem.rules.base import Cluster, PlanRule, RanksRule, Rule
from ilp_planner.problem.rules.placement import (
    RULES,
    Apart,
    Avoid,
    HostOrder,
    Pin,
    SameHost,
    Together,
    blocks_used,
    rules_in,
    stating_only,
)
from ilp_planner.solver.encodings import encode_rule
from tests.support.problems import brute_force, option, problem, random_problem
from tests.support.seeds import some
from tests.support.stopping import solve_with_work

GROUP_RULES = Together, SameHost, Apart, HostOrder


@pytest.mark.parametrize("kind", [*RULES, HostOrder])
def test_every_rule_has_an_encoding(kind):
    assert encode_rule.dispatch(kind) is not encode_rule.dispatch(object)


@pytest.mark.parametrize("kind", [Pin, Avoid, *GROUP_RULES])
def test_a_rules_quick_open_ranks_are_those_that_trying_each_rank_finds(kind):
    rng, cluster = random.Random(0), Cluster(6, 2)
    rule = kind(("a",), (1, 4)) if issubclass(kind, RanksRule) else kind(("a", "b", "c"))
    drawn = [
        [tuple(rng.choices(range(6), k=rng.choice([0, 0, 1, 2]))) for _ in rule.tables]
        for _ in range(300)
    ]
    kept = [held for held in drawn if rule.is_kept(held, cluster)]
    assert 30 < len(kept) < 270
    for held in kept:
        position = rng.randrange(len(held))
        tried = Rule.open_ranks(rule, position, held, cluster)
        assert rule.open_ranks(position, held, cluster).tolist() == tried.tolist()


def test_settings_come_back_equal_from_their_rules():
    given = PlacementRules({"a": 1}, {"b": {2, 0}}, [{"b", "a"}], [["c"]], [["a", "c"]], 3, True)
    assert list(map(str, rules_in(given))) == [
        *("pin a: ranks 1", "avoid b: ranks 0, 2", "together [a, b]", "same_host [c]"),
        *("apart [a, c]", "max_tables_per_rank=3", "distinct_column_ranks=True"),
    ]
    assert stating_only(PlacementRules(), rules_in(given)) == given
    assert stating_only(given, []) == PlacementRules()


@pytest.mark.parametrize("kind", GROUP_RULES)
def test_a_group_of_three_or_four_is_solved_to_the_optimum_of_brute_force(kind):
    solved = 0
    for seed in some(range(7000, 7120)):
        given = random_problem(seed, 300)
        if len(given.tables) < 3:
            continue
        names = tuple(random.Random(seed).sample([t.name for t in given.tables], len(given.tables)))
        group = names[: len(given.ranks)] if kind is Apart else names
        rules, order = ({}, (group,)) if kind is HostOrder else ({kind.name: [group]}, ())
        given = dataclasses.replace(given, rules=PlacementRules(**rules), host_order=order)
        if (best := brute_force(given)) is None:
            with pytest.raises(NoPlanError):
                solve_with_work(given, 24)
        else:
            assert cost_and_bound(solve_with_work(given, 24))[0] == pytest.approx(best, rel=2e-7)
            solved += 1
    assert solved >= 1


def test_rising_hosts_give_both_solvers_the_optimum_of_brute_force():
    binding = 0
    for seed in some(range(7200, 7280)):
        plain = random_problem(seed, 300)
        plain = dataclasses.replace(plain, objective=Objective(), rules=PlacementRules())
        if len(plain.tables) < 2 or plain.ranks_per_host == len(plain.ranks):
            continue
        chain = (tuple(table.name for table in plain.tables[:2]),)
        given = dataclasses.replace(plain, host_order=(), rising_hosts=chain)
        best, (_, second_opinion) = brute_force(given), solve_textbook(given)
        if best is None:
            assert second_opinion is None
            with pytest.raises(NoPlanError):
                solve_with_work(given, 24)
        else:
            assert solve_with_work(given, 24).objective_ms == pytest.approx(best, rel=2e-7)
            assert second_opinion == pytest.approx(best, rel=1e-6)
        binding += best != brute_force(dataclasses.replace(plain, host_order=chain))
    assert binding >= 1


class MaxTablesPerHost(PlanRule):
    """A rule over the whole plan that the solver has no load for."""

    name = "max_tables_per_rank"

    def faults(self, held, cluster):
        tables_on = Counter(
            h for ranks in held for h in blocks_used([ranks], cluster.ranks_per_host)
        )
        yield from (f"host {host} is too full" for host, n in tables_on.items() if n > self.value)


@encode_rule.register
def _count_by_host(rule: MaxTablesPerHost, tables, v):
    here = defaultdict(lambda: defaultdict(lambda: v.model.new_bool_var("")))
    for table in tables:
        for rank, variables in v.presence(table).items():
            v.model.add(sum(variables) <= here[rank // v.instance.host][table])
    for by_table in here.values():
        v.model.add(sum(by_table.values()) <= rule.value)


@pytest.mark.parametrize(
    ("times", "hosts", "best"), [([1, 1, 1, 3], 2, 4), ([1] * 37 + [9] * 3, 4, 18)]
)
def test_a_new_rule_over_the_whole_plan_binds_equal_tables_too(times, hosts, best, monkeypatch):
    monkeypatch.setattr(placement, "RULES", (MaxTablesPerHost,))
    tables = {f"t{number}": [option(ms=ms)] for number, ms in enumerate(times)}
    rules = PlacementRules(max_tables_per_rank=len(times) // hosts)
    given = problem(tables, (99,) * hosts, ranks_per_host=1, rules=rules)
    assert solve_with_work(given, 2).objective_ms == best
