"""Under a default plan, several steps of a declared optimizer give the unsharded weights."""

import pytest
import torch
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.distributed import DistributedModelParallel

from tests.support.gloo import CPU, batch_for, copy_weights, local_parts, loss_of, on_cpu, on_ranks
from tests.support.models import Model, bag, cluster, only, planner, sequence, sharders
from tests.sweep.models import EPS, OPTIMIZERS, RATE

WORLD, STEPS = 4, 4
TABLES = {
    "ebc": [bag("tiny", 5), bag("small", 12, 32), bag("wide", 60, 512)],
    "ec": [sequence("history", 60, 256)],
}
CONSTRAINTS = {
    "wide": only("table_wise", "column_wise", pooling_factors=[50.0]),
    "history": only("table_wise", "column_wise", "row_wise"),
}
"""A free planner replicates the small tables, and splits the wide one by columns."""


def declared(name, is_on_weights):
    """Returns the model and its sharders."""
    model = Model(**TABLES)
    if not is_on_weights:
        return model, sharders(optimizer=EmbOptimType[name], learning_rate=RATE, eps=EPS)
    _apply_optimizer_in_backward(OPTIMIZERS[name], model.parameters(), settings_of(name))
    return model, sharders()


def settings_of(name):
    return {"lr": RATE} | ({} if name == "EXACT_SGD" else {"eps": EPS})


def largest_errors(name, is_on_weights, **arguments):
    """Returns each table's largest error in a weight. The dense optimizer is a plain SGD."""
    made = planner(cluster(WORLD), CONSTRAINTS, batch_size=2048, **arguments)
    plan = on_cpu(made.plan(*declared(name, is_on_weights)))

    def task(rank):
        torch.manual_seed(0)
        reference = Model(CPU, **TABLES)
        for weight in reference.parameters():
            torch.nn.init.normal_(weight)
        optimizer = OPTIMIZERS[name](reference.parameters(), **settings_of(name))
        module, given = declared(name, is_on_weights)
        model = DistributedModelParallel(module, device=CPU, plan=plan, sharders=given)
        copy_weights(reference, model)
        for step in range(STEPS):
            batches = [batch_for(TABLES, seed + WORLD * (step % 2)) for seed in range(WORLD)]
            loss_of(model(batches[rank])).backward()
            (sum(loss_of(reference(batch)) for batch in batches) / WORLD).backward()
            optimizer.step()
            optimizer.zero_grad()
        whole = reference.state_dict()
        return {
            key.split(".")[-2]: max(
                (float((part - whole[key][at]).abs().max()) for part, at in local_parts(value)),
                default=0.0,
            )
            for key, value in model.state_dict().items()
        }

    by_rank = on_ranks(WORLD, task)
    return {table: max(errors[table] for errors in by_rank) for table in by_rank[0]}


@pytest.mark.parametrize("is_on_weights", [False, True])
@pytest.mark.parametrize("name", ["EXACT_SGD", "EXACT_ADAGRAD", "EXACT_ROWWISE_ADAGRAD"])
def test_a_default_plan_trains_as_the_unsharded_model(name, is_on_weights):
    assert max(largest_errors(name, is_on_weights).values()) < 1e-4


@pytest.mark.filterwarnings("ignore:Tables? ")
def test_a_free_plan_does_not():
    errors = largest_errors("EXACT_ROWWISE_ADAGRAD", False, keep_training=False)
    assert min(errors["tiny"], errors["wide"]) > 1e-3
