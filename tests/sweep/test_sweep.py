"""A seeded sample of the sweep, and a case for each rule and warning that it gave rise to."""

from collections import Counter
from itertools import islice

import pytest
import torch
from torchrec import KeyedJaggedTensor
from torchrec.distributed import DistributedModelParallel

from ilp_planner.adapter import runtime
from tests.support.gloo import CPU, copy_weights, on_cpu, on_ranks
from tests.support.models import MEAN, META, Model, bag, cluster, only, planner, sharders
from tests.support.seeds import some
from tests.sweep import models
from tests.sweep.cases import Case, drawn
from tests.sweep.run import (
    FAILS,
    MATCHES,
    NEEDS_CUDA,
    REFUSED,
    WARNED,
    plan_case,
    planner_for,
    run_plans,
    sweep,
)

pytestmark = pytest.mark.filterwarnings("ignore:Tables? ")

ON_CPU = {"device": "cpu", "cluster": "one_host"}
VARIABLE = {"batches": "variable"}
ADAGRAD = {"optimizer": "EXACT_ADAGRAD"}
ROW_STATE = {"optimizer": "EXACT_ROWWISE_ADAGRAD"}
RULES = [
    (runtime._variable_batches_in_grid, Case(sharding="grid_shard", **VARIABLE)),
    (runtime._variable_batches_replicated, Case(sharding="data_parallel", **VARIABLE, **ON_CPU)),
    (runtime._sequence_by_hosts, Case("pruned_sequences", "table_row_wise")),
    (runtime._plain_bag, Case("torch_bag", "table_wise")),
    (runtime._plain_bag, Case("torch_bag", "column_wise")),
    (runtime._replicated_fused_module, Case("fused_bags", "data_parallel", **ON_CPU)),
    (runtime._replicated_fused_module, Case("fused_bags", "data_parallel", **ADAGRAD)),
    (runtime._quantized_mean_by_rows, Case("quantized_bags", "row_wise", mode="MEAN")),
    (runtime._quantized_sequence_by_columns, Case("quantized_sequences", "column_wise", **ON_CPU)),
    (runtime._one_kernel_a_type, Case(sharding="column_wise", mode="MEAN", **VARIABLE, **ON_CPU)),
    (runtime._row_state_in_pod_grid, Case(sharding="grid_shard", cluster="two_pods", **ROW_STATE)),
    (runtime._missing_optimizer, Case(optimizer="ADAM", **ON_CPU)),
]
WARNINGS = [
    Case(dtype="BF16"),
    Case(**VARIABLE, **ADAGRAD),
    Case("tower", "table_column_wise", **ON_CPU),
    Case("tower", "table_row_wise", **VARIABLE),
    Case("tower", "table_row_wise", tables="shared"),
    Case("towers", "table_row_wise", tables="shared", cluster="one_host"),
    Case("pruned_bags", **ON_CPU),
    Case("fused_sequences"),
    Case("collision_sequences", "row_wise", **VARIABLE),
    Case("sequences", **VARIABLE, **ON_CPU),
]


def outcome_of_running(case):
    """Runs the case's plan, whatever the planner warns of."""
    plan = planner_for(case).plan(models.build(case, META), [models.sharder(case)])
    ((_, outcome, details),) = run_plans([(case, plan)])
    print(details)
    return outcome


@pytest.mark.parametrize("seed", some(range(4)))
def test_a_sample_of_the_sweep_matches_the_unsharded_model(seed):
    outcomes = list(sweep(islice(drawn(seed), 100)))
    assert [f"{case}: {words}" for case, outcome, words in outcomes if outcome == FAILS] == []
    assert Counter(outcome for _, outcome, _ in outcomes)[MATCHES] >= 2


@pytest.mark.parametrize(("rule", "case"), RULES, ids=lambda v: getattr(v, "__name__", ""))
def test_a_case_is_refused_and_fails_without_its_rule(rule, case, monkeypatch):
    assert plan_case(case)[0] == REFUSED
    for name in ("REFUSALS", "TIES"):
        monkeypatch.setattr(runtime, name, [r for r in getattr(runtime, name) if r is not rule])
    assert outcome_of_running(case) == FAILS


@pytest.mark.parametrize("case", WARNINGS, ids=str)
def test_a_case_gets_a_warning_and_does_fail(case):
    assert plan_case(case)[0] == WARNED
    assert outcome_of_running(case) == FAILS


def test_towers_that_read_one_feature_are_put_on_two_hosts_and_run():
    case = Case("towers", "table_row_wise", tables="shared")
    assert [outcome for _, outcome, _ in sweep([case])] == [MATCHES]
    made = planner_for(case)
    problem = made.build_problem(models.build(case, META), [models.sharder(case)])
    assert problem.rising_hosts == (("sparse.a", "sparse.b"),)


def test_an_empty_shard_spoils_a_table_of_another_dim_on_the_cpu():
    """TorchRec's own sharders do not offer this on `cpu`, so the case is planned for `cuda`."""
    case = Case(sharding="row_wise", tables="tiny")
    outcome, reason = plan_case(case)
    assert (outcome, "an empty shard" in reason) == (NEEDS_CUDA, True)
    assert outcome_of_running(case) == FAILS


def test_mean_tables_with_variable_batches_give_the_unsharded_outputs(monkeypatch):
    sizes = {"a": 20, "b": 30, "c": 90_000, "d": 80_000}
    tables = [bag(name, rows, 16, [name], pooling=MEAN) for name, rows in sizes.items()]
    keys, lengths = list("dbca"), torch.tensor([1, 2, 3, 4, 2, 1, 5, 3])
    ids, inverse = torch.arange(21) % 20, torch.tensor([[0, 1, 1], [1, 0, 0], [0, 0, 1], [1, 1, 0]])
    merged = KeyedJaggedTensor(
        keys, ids, None, lengths, stride_per_key_per_rank=[[2]] * 4, inverse_indices=(keys, inverse)
    )

    def error_of(plan):
        def step(rank):
            torch.manual_seed(0)
            reference = Model(CPU, ebc=tables)
            for weight in reference.parameters():
                torch.nn.init.normal_(weight)
            model = DistributedModelParallel(Model(ebc=tables), None, CPU, plan, sharders())
            copy_weights(reference, model)
            expected, actual = reference({"ebc": merged}), model({"ebc": merged})
            return max(float((actual[key] - expected[key]).abs().max()) for key in expected)

        return max(on_ranks(2, step))

    def plan_for(device, *kinds):
        constraints = dict.fromkeys(sizes, only(*kinds, batch_sizes=[4096]))
        made = planner(cluster(2, device=device), constraints)
        return on_cpu(made.plan(Model(ebc=tables), sharders()))

    assert error_of(plan_for("cpu")) < 1e-5
    assert error_of(plan_for("cuda", "row_wise", "table_row_wise", "table_wise")) < 1e-5
    monkeypatch.setattr(runtime, "REFUSALS", [])
    assert error_of(plan_for("cuda", "row_wise")) > 0.1
