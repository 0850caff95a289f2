"""TorchRec's extension points, hardware helpers, and Ascend's range."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torchrec
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed.planner import EmbeddingShardingPlanner
from torchrec.distributed.planner.enumerators import EmbeddingEnumerator
from torchrec.distributed.planner.perf_models import NoopPerfModel
from torchrec.distributed.planner.proposers import GreedyProposer
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.shard import _shard_modules

from ilp_planner import (
    ILPPartitioner,
    ILPProposer,
    ILPShardingPlanner,
    Objective,
    PlacementRules,
    PlanningWarning,
    SearchSpace,
    detect_topology,
)
from ilp_planner.adapter import compat
from tests.support.gloo import CPU, on_ranks, train
from tests.support.models import (
    GIB,
    MEAN,
    Model,
    bag,
    cluster,
    gib_rows,
    only,
    plan_of,
    planner,
    sharders,
)
from tests.support.stopping import WITHOUT_DEADLINES

SIZES = dict(zip("abcde", (3, 3, 2, 2, 2), strict=True))
TIGHT = [bag(name, gib_rows(size), 128) for name, size in SIZES.items()]
WHOLE = dict.fromkeys(SIZES, only("table_wise", kernels=["fused"]))


def stock(topology, constraints=None, **parts):
    nothing = FixedPercentageStorageReservation(0.0)
    return EmbeddingShardingPlanner(topology, 4, None, nothing, constraints=constraints, **parts)


def both(**settings):
    return {"proposer": ILPProposer(**settings), "partitioner": ILPPartitioner()}


@pytest.mark.parametrize("fused_params", [{}, {"optimizer": EmbOptimType.ADAM}])
def test_the_pair_reaches_our_planners_cost(fused_params):
    topology, model = cluster(2, 6.1 * GIB), Model(ebc=TIGHT)
    made = stock(topology, **both())
    made.plan(model, sharders(**fused_params))
    ours = plan_of(model, topology, None, fused_params)[1]
    assert NoopPerfModel(topology).rate(made._best_plan) == pytest.approx(
        ours.max_rank_ms, rel=1e-3
    )


def test_the_pair_keeps_the_runtime_rules_and_its_own():
    tables = {
        "ebc": [bag("m", 4000, pooling=MEAN), bag("s")],
        "other": [bag("p", 90), bag("odd", 50, 6)],
    }
    constraints = {"m": only("row_wise", kernels=["fused"])}
    parts = both(rules=PlacementRules(pin={"p": [1]}), objective=Objective("critical_path"))
    plan = stock(cluster(2, [10**6, 3 * 10**6]), constraints, **parts).plan(
        Model(**tables), sharders()
    )
    assert plan.plan["other"]["p"].ranks == [1]
    assert max(error for error, _ in train(tables, plan, 2)) < 1e-4


def test_the_partitioner_packs_a_stock_proposal_that_greedy_cannot():
    topology, model = cluster(2, 6.1 * GIB), Model(ebc=TIGHT)
    with pytest.raises(PlannerError):
        stock(topology, WHOLE).plan(model, sharders())
    plan = stock(topology, WHOLE, proposer=GreedyProposer(), partitioner=ILPPartitioner()).plan(
        model, sharders()
    )
    assert plan.plan["ebc"]["a"].ranks == plan.plan["ebc"]["b"].ranks


def test_the_partitioner_refuses_a_proposal_that_would_not_train():
    topology = cluster(2)
    constraints = {"odd": only("table_wise", kernels=["fused"])}
    proposal = EmbeddingEnumerator(topology, 4, constraints).enumerate(
        Model(ebc=[bag("odd", 9, 6)]), sharders()
    )
    with pytest.raises(PlannerError, match="from 6 to 8"):
        ILPPartitioner().partition(proposal, topology)


def test_the_proposer_backs_off_until_the_greedy_partitioner_can_pack():
    constraints = dict.fromkeys(SIZES, only("table_wise"))
    plan = stock(cluster(2, 6.1 * GIB), constraints, proposer=ILPProposer()).plan(
        Model(ebc=TIGHT), sharders()
    )
    assert sorted(e.compute_kernel for e in plan.plan["ebc"].values()).count("fused") == 4


def test_the_proposer_says_why_no_plan_exists():
    with pytest.raises(PlannerError, match="No plan exists"):
        stock(cluster(2, GIB), WHOLE, **both()).plan(Model(ebc=TIGHT), sharders())


def test_torchrec_can_be_handed_the_planner_itself():
    def task(_):
        made = planner(cluster(2, device="cpu"))
        model = _shard_modules(Model(ebc=[bag("a")]), device=CPU, sharders=sharders(), planner=made)
        return type(model.ebc).__name__, made.result.status

    assert on_ranks(2, task) == [("ShardedEmbeddingBagCollection", "optimal")] * 2


def test_the_topology_is_read_from_the_process_group():
    def task(_):
        topology = detect_topology(preset="h100")
        with pytest.warns(PlanningWarning, match="default hardware is assumed"):
            ILPShardingPlanner()
        sizes = (
            topology.world_size,
            topology.local_world_size,
            topology.devices[0].storage.ddr > GIB,
        )
        return topology.compute_device, topology.hbm_mem_bw, *sizes

    assert on_ranks(4, task, host=2) == [("cpu", 3.35e9, 4, 2, True)] * 4


@pytest.mark.parametrize(
    ("types", "expected"), [((), "row_wise"), (("row_wise", "data_parallel"), "data_parallel")]
)
def test_on_ascend_a_table_is_replicated_only_if_its_constraint_names_that(types, expected):
    constraints = {"a": only(*types, pooling_factors=[2.0])}
    made = ILPShardingPlanner(cluster(8, host=2), 4096, constraints=constraints, ascend_range=True)
    assert (
        made.plan(Model(ebc=[bag("a", 8)]), sharders()).plan["ebc"]["a"].sharding_type == expected
    )


def test_a_newer_release_gets_a_warning(monkeypatch):
    monkeypatch.setattr(compat, "release", lambda: (1, 12))
    with pytest.warns(PlanningWarning, match=r"TorchRec 1\.12 is newer"):
        assert plan_of(Model(ebc=[bag("a")]))[0]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"topology": cluster(16)}, "world_size is 16.*1 to 8"),
        ({"batch_size": 2_000_000}, "1 to 1,000,000"),
        ({"constraints": None}, "constraints is None"),
        ({"proposer": GreedyProposer()}, "proposer is given.*only None"),
        ({"debug": False}, "only True"),
        ({"search": SearchSpace(cache_sizes=True)}, "no offloading"),
        (
            {"constraints": {"a": only("table_wise")}},
            "ebc.a asks for table_wise.*row_wise with fused",
        ),
    ],
)
def test_an_argument_outside_ascends_range_is_refused_with_the_range(arguments, words):
    given = {"topology": cluster(2), "constraints": {}, **arguments}
    with pytest.raises(PlannerError, match=f"{words}.*ascend_range=False"):
        ILPShardingPlanner(**given, ascend_range=True).plan(Model(ebc=[bag("a")]), sharders())


NPU_SCRIPT = """
import torch
from tests.support.models import *
torch.utils.rename_privateuse1_backend("npu")
model = Model(ebc=[bag("big", 10**7, 128), bag("tiny", 4)])
for lifted in ({}, {"ascend_range": False}):
    made = ILPShardingPlanner(cluster(4, 64 * GIB, 2, "npu"), constraints={}, **lifted)
    big = made.plan(model, sharders()).plan["ebc"]["big"]
    offered = {(o.sharding_type, o.kernel) for o in made.result.problem.tables[0].options}
    print(len(offered), big.sharding_type, big.sharding_spec.shards[-1].placement)
"""


@pytest.mark.slow
def test_it_plans_on_a_torchrec_that_treats_npu_as_cuda(tmp_path):
    """Huawei's patches add `npu` wherever the planner tests for `cuda`, and change no signature."""
    copy = shutil.copytree(Path(torchrec.__file__).parent, tmp_path / "torchrec")
    patterns = "planner/**/*.py", "*types.py", "sharding_plan.py"
    for path in (path for pattern in patterns for path in copy.glob(f"distributed/{pattern}")):
        path.write_text(re.sub(r'"cuda"', '"npu"', path.read_text()))
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r})\n{WITHOUT_DEADLINES}{NPU_SCRIPT}"
    documented, lifted = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).splitlines()[-2:]
    assert documented == "1 row_wise rank:3/npu:1"
    assert lifted.startswith("15 ") and "/npu:" in lifted
