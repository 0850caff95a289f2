"""A saved plan is found again under other paths, and is never lost to another."""

import pytest
import torch
from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.planner.types import PlannerError

from ilp_planner import (
    ILPPlanLoader,
    InvalidInputError,
    MemoryEstimator,
    Objective,
    apply_checkpoints,
    load_plan,
    load_sharding_plan,
    plan_execution,
    save_plan,
    verify_plan,
)
from tests.cli.test_commands import run
from tests.planning.test_execution import INPUTS, MIB, ROWS, make
from tests.support.dense import Deep
from tests.support.models import Model, bag, cluster, only, planner, sharders


def model(names="ab"):
    return Model(ebc=[bag(name, 5000) for name in names])


def restart(path, module, ranks=2, given=None):
    made = planner(cluster(ranks), plan_loader=ILPPlanLoader(path, save=True))
    return made.plan(module, given or sharders())


@pytest.fixture
def saved(tmp_path):
    """Its plan is one that no search would choose."""
    made = planner(cluster(2), {"a": only("row_wise"), "b": only("column_wise", min_partition=8)})
    plan = made.plan(model(), sharders())
    save_plan(made.result, path := tmp_path / "plan.json")
    return path, plan.plan["ebc"]


@pytest.mark.filterwarnings("ignore:The plan in")
@pytest.mark.parametrize(
    ("wrap", "path"),
    [
        (torch.compile, "_orig_mod.ebc"),
        (lambda inner: nn.ModuleDict({"model": inner}), "model.ebc"),
        (lambda inner: nn.ModuleDict({"sparse": inner.ebc}), "sparse"),
    ],
)
def test_tables_are_found_under_other_paths(wrap, path, saved):
    file, entries = saved
    before = file.read_bytes()
    assert restart(file, wrap(model())).plan == {path: entries}
    assert load_sharding_plan(file, wrap(model())).plan == {path: entries}
    made = planner(cluster(2), previous=file, objective=Objective("moved_bytes"))
    assert made.plan(wrap(model()), sharders()).plan == {path: entries}
    assert file.read_bytes() == before


def test_tables_are_not_guessed_where_name_and_dim_are_not_unique(saved):
    twice = Model(one=[bag("a", 5000), bag("b", 5000)], two=[bag("a", 5000), bag("b", 5000)])
    with pytest.raises(InvalidInputError, match=r"ebc\.a"):
        load_sharding_plan(saved[0], twice)


@pytest.mark.parametrize(
    ("names", "given", "words"),
    [
        ("xy", None, "this model has ebc.x, ebc.y"),
        ("ab", [EmbeddingCollectionSharder()], "find no table"),
    ],
)
@pytest.mark.filterwarnings("ignore::ilp_planner.PlanningWarning")
def test_another_models_plan_is_left_untouched(names, given, words, saved):
    file, before = saved[0], saved[0].read_bytes()
    with pytest.raises(PlannerError, match=words):
        restart(file, model(names), given=given)
    assert [one.read_bytes() for one in file.parent.iterdir()] == [before]


def test_tables_of_the_same_names_at_other_paths_and_dims_are_another_model(saved):
    with pytest.raises(PlannerError, match="It is left as it is"):
        restart(saved[0], Model(other=[bag(name, 5000, 32) for name in "ab"]))


def test_towers_with_tables_of_one_name_are_found_when_each_is_compiled(tmp_path):
    def towers(wrap):
        return nn.ModuleDict({name: wrap(model("u")) for name in ("query", "item")})

    old = restart(path := tmp_path / "plan.json", towers(lambda one: one)).plan
    new = load_sharding_plan(path, towers(torch.compile)).plan
    assert new == {key.replace(".", "._orig_mod."): value for key, value in old.items()}


def test_each_replaced_plan_is_kept(saved):
    file = saved[0]
    for ranks in (1, 4):
        restart(file, model(), ranks)
    found = {one.name: len(load_plan(one).problem.ranks) for one in file.parent.iterdir()}
    assert found == {"plan.replaced-1.json": 2, "plan.replaced-2.json": 1, "plan.json": 4}


def test_a_plan_that_counts_on_recomputing_says_so_and_loads_only_with_it(tmp_path):
    path, plain = tmp_path / "plan.json", {"batch_sizes": [], "recommend": False}
    found = plan_execution(make(180 * MIB), Deep(ROWS), INPUTS(4), sharders(), **plain)
    save_plan(found.result, path)
    call = f"apply_checkpoints(model, {found.checkpoint_points})"
    assert found.checkpoint_points == list(verify_plan(path).recomputed) != []
    assert call in " ".join(run("verify", path).stdout.split())
    with pytest.raises(InvalidInputError) as loading:
        load_sharding_plan(path, Deep(ROWS))
    with pytest.raises(PlannerError) as restarting:
        make(180 * MIB, plan_loader=ILPPlanLoader(path)).plan(Deep(ROWS), sharders())
    assert call in str(loading.value) and call in str(restarting.value)
    apply_checkpoints(wrapped := Deep(ROWS), found.checkpoint_points)
    assert load_sharding_plan(path, wrapped).plan["ebc"].keys() == found.plan.plan["ebc"].keys()


class WithLossHead(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(8, 8), nn.Linear(8, 50_000)

    def forward(self, x):
        return self.head(self.body(x)).sum(1) if self.training else self.body(x)


def test_training_is_traced_whichever_mode_the_model_is_in():
    def peak(module, **options):
        return MemoryEstimator().estimate(module, (torch.rand(256, 8),), **options).peak_bytes

    training, left_in_eval = peak(module := WithLossHead()), WithLossHead().eval()
    assert peak(left_in_eval) == training > 256 * 50_000 * 4
    with torch.inference_mode():
        assert peak(module) == training
    assert peak(module, inference=True) < training / 10
    assert module.training and not left_in_eval.training and not left_in_eval.head.training
