"""Fixed charges, shared loads and the largest collective, against brute force and SCIP."""

import dataclasses
import random
from dataclasses import replace
from importlib import resources

import numpy as np
import pytest

from benchmarks.scip import solve_textbook
from ilp_planner import (
    Capacity,
    NoPlanError,
    Objective,
    Option,
    PlacementRules,
    Problem,
    Run,
    Table,
    load_problem,
    load_profile,
)
from ilp_planner.costs.step_prices import with_profile
from ilp_planner.costs.timeline import timeline
from ilp_planner.problem.data import Placement
from ilp_planner.problem.goals import STEP_TIME, goal_named
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.problem.step import StepModel, StepPrice
from ilp_planner.solver.bound.relaxation import relax
from ilp_planner.solver.improve.rank_order import busiest_first
from ilp_planner.solver.model.run import solve_model
from ilp_planner.solver.model.scope import ModelScope
from ilp_planner.solver.packing import Packing
from ilp_planner.solver.progress import ProgressLog
from ilp_planner.solver.search import check, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import StoppingRule
from tests.support.problems import brute_force, instance_of, random_problem, valid_plans, with_steps
from tests.support.seeds import some
from tests.support.stopping import solve_with_work


def drawn(seeds):
    return (with_steps(random_problem(seed, 200), seed) for seed in seeds)


def timed(seeds):
    """Yields each problem that minimises step_time and has a plan, with all of its plans."""
    for problem in drawn(seeds):
        if problem.objective.minimize == "step_time" and (plans := valid_plans(problem)):
            yield problem, plans


@pytest.mark.parametrize("batch", some(range(6)))
def test_the_optimum_and_infeasibility_agree_with_brute_force(batch):
    for problem in drawn(range(30 * batch, 30 * batch + 30)):
        if (best := brute_force(problem)) is None:
            with pytest.raises(NoPlanError):
                solve_with_work(problem, 24)
            continue
        result = solve_with_work(problem, 24)
        assert (cost_and_bound(result)[0], result.status) == (pytest.approx(best, 2e-7), "optimal")


def test_another_solver_finds_the_same_optimum():
    for problem in drawn(some(range(500, 560))):
        if all(
            goal_named(g).is_time for g in (problem.objective.minimize, *problem.objective.limits)
        ):
            best, (status, cost) = brute_force(problem), solve_textbook(problem)
            assert status == ("INFEASIBLE" if best is None else "OPTIMAL")
            assert best is None or cost == pytest.approx(best, rel=1e-6, abs=1e-6)


def test_no_bound_is_above_the_optimum_and_no_optimal_option_is_ruled_out():
    rng = random.Random(0)
    for problem, plans in timed(range(600, 720)):
        best = min(plans, key=lambda plan: PlanLoads(problem, plan).value(STEP_TIME))
        cost, instance = PlanLoads(problem, best).value(STEP_TIME), instance_of(problem, [best])
        usable = relax(instance, StoppingRule(1)).usable_up_to(instance, cost)
        assert all(usable[o] for o, _ in instance.to_choices(best))
        placed = np.array([rng.random() < 0.5 for _ in usable])
        scope = ModelScope(usable, placed, cost * 2 + 1)
        bound = solve_model(instance, scope, StoppingRule(0.2)).bound
        assert bound <= cost * (1 + 1e-12)


def test_a_packing_pays_each_charge_once_as_tables_come_and_go():
    for problem, plans in timed(range(800, 860)):
        instance = instance_of(problem, plans)
        packing = Packing.of(instance, instance.to_choices(plans[0]))
        for plan in plans[::7]:
            for table, choice in enumerate(instance.to_choices(plan)):
                packing.lift(table)
                packing.put(table, choice)
            assert packing.cost() == pytest.approx(PlanLoads(problem, plan).value(STEP_TIME))


def test_a_timeline_adds_up_to_the_step_and_no_rank_outlasts_its_span():
    for problem, plans in timed(range(900, 960)):
        spans = timeline(problem, plans[-1])
        assert sum(s.ms for s in spans) == pytest.approx(PlanLoads(problem, plans[-1]).step_ms())
        assert all(span.busy_ms.max() <= span.ms * (1 + 1e-9) for span in spans)


def demo_problem():
    path = resources.files("ilp_planner.commands") / "data" / "dlrm_4x24.problem.json"
    problem = with_profile(load_problem(str(path)), load_profile("h100"))
    return replace(problem, objective=Objective("step_time", then=[]))


def test_on_one_host_row_wise_stands_for_table_row_wise():
    problem = demo_problem()
    offered = {option.sharding_type for table in problem.tables for option in table.options}
    searched = {option.priced.sharding_type for option in instance_of(problem, []).options}
    assert "table_row_wise" in offered - searched and "row_wise" in searched


@pytest.mark.parametrize("then", [None, ["max_rank"]])
def test_an_estimate_breaks_the_ties_of_a_step_only_if_it_is_named(then):
    given, seen = replace(demo_problem(), objective=Objective("step_time", then=then)), set()
    find_plan(given, Search(StoppingRule(0.5), log=ProgressLog(lambda event: seen.add(event.goal))))
    assert ("max_rank" in seen) == bool(then)


def test_a_sharding_type_is_kept_if_its_twins_would_need_more_kernels():
    def table(name, twin_kernel):
        runs = (Run(1, 1, 4, step=StepPrice(kernel_ms=1)),)
        kinds = ("column_wise", twin_kernel), ("table_wise", "fused")
        return Table(name, tuple(Option(*kind, "any_ranks", runs) for kind in kinds))

    tables, goal = (table("a", "fused"), table("b", "fused_uvm")), Objective("step_time")
    problem = Problem(tables, (Capacity(),), 1, goal, step_model=StepModel("charges"))
    assert solve_with_work(problem, 5).step_ms == 1


def test_the_hosts_first_ranks_get_the_longest_backward_passes_as_far_as_rules_allow():
    def table(name, backward):
        run = Run(1, step=StepPrice(bwd_lookup_ms=backward))
        return Table(name, (Option("table_wise", "fused", "any_ranks", (run,)),))

    tables = tuple(map(table, "abcd", (1, 4, 3, 2)))
    given = Problem(tables, (Capacity(10),) * 4, 2, step_model=StepModel("made up"))
    plan = tuple(Placement(0, (rank,)) for rank in range(4))
    assert [at.ranks[0] for at in busiest_first(given, plan, lambda _: True)] == [3, 0, 2, 1]
    within_hosts = busiest_first(given, plan, lambda ordered: ordered[0].ranks[0] < 2)
    assert [at.ranks[0] for at in within_hosts] == [1, 0, 2, 3]
    pins = PlacementRules(pin={name: [rank] for rank, name in enumerate("abcd")})
    assert solve_with_work(dataclasses.replace(given, rules=pins), 1).placements == plan


@pytest.mark.parametrize(("parallel", "types"), [(0.02, 1), (0.08, 1), (0.2, 2)])
def test_a_second_collective_is_used_only_for_a_notable_gain(parallel, types):
    run = Run(1, step=StepPrice(fwd_within_ms=1))
    options = [Option(kind, "fused", "any_ranks", (run,)) for kind in ("table_wise", "column_wise")]
    tables = tuple(Table(name, tuple(options)) for name in "abcd")
    model = StepModel("made up", 0, 0, True, parallel)
    given = Problem(tables, (Capacity(10),) * 2, 2, Objective("step_time"), step_model=model)
    search = Search(StoppingRule(2))
    result = check(find_plan(given, search), search)
    assert len({option.sharding_type for _, option, _ in result.choices()}) == types
    assert result.lower_bound_ms == pytest.approx(2 - parallel, rel=5e-3)
