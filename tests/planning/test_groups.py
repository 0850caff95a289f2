import inspect
import textwrap

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_embedding_configs import EmbOptimType
from torchrec.distributed import model_parallel
from torchrec.distributed.planner.types import PlannerError, Topology

from ilp_planner import (
    ILPPlanLoader,
    Objective,
    PlacementRules,
    load_plan,
    plan_2d,
    save_plan,
    save_report,
    verify_plan,
)
from ilp_planner.analysis import what_if
from ilp_planner.planning import groups
from ilp_planner.problem.replicas import Replicas
from ilp_planner.solver import stopping
from tests.support.gloo import CPU, batch_for, copy_weights, local_parts, loss_of, on_ranks
from tests.support.models import GIB, Model, bag, cluster, gib_rows, only, planner, sharders

INTRA, INTER = 600e6, 10e6
LINKS = {"intra_host_bw": INTRA, "inter_host_bw": INTER}
FUSED = only("table_wise", "row_wise", kernels=["fused"], pooling_factors=[5.0])


def planned(tables=(3, 3), topology=None, arguments=None, fused=None, **grouping):
    model = Model(ebc=[bag(f"t{n}", gib_rows(size), 128) for n, size in enumerate(tables)])
    topology = topology or cluster(8, 4 * GIB, host=2, **LINKS)
    constraints = {f"t{n}": FUSED for n in range(len(tables))}
    made = planner(topology, constraints, batch_size=8192, **(arguments or {}))
    return plan_2d(made, model, sharders(**(fused or {})), **grouping)


@pytest.mark.parametrize(
    ("size", "contiguous", "in_group", "among_copies"),
    [(8, False, 2, 4), (8, True, 8, 1), (4, False, 1, 8), (16, True, 8, 1), (4, True, 4, 2)],
)
def test_who_shares_a_host_follows_the_layout(size, contiguous, in_group, among_copies):
    replicas = Replicas(32, 8, size, contiguous)
    assert (replicas.group_neighbours(8), replicas.copy_neighbours(8)) == (in_group, among_copies)


def test_the_best_size_is_the_cheapest_of_all_that_divide_the_ranks(tmp_path):
    found = planned(sync_every=10**6, use_inter_host_allreduce=True)
    outcomes = {trial.group_size: trial.outcome for trial in found.trials}
    assert outcomes == {1: "no_plan", 2: "plan", 4: "plan", 8: "plan"}
    assert found.group_size == len(found.result.rank_loads) == 2
    assert found.result.objective_ms == min(trial.cost for trial in found.trials[1:])
    assert planned(use_inter_host_allreduce=True).group_size == 8
    assert "sharding_group_size=2, node_group_size=2, use_inter_host_allreduce=True" in repr(found)
    save_report(found, tmp_path / "page.html")
    assert "4 contiguous groups of 2 ranks" in (tmp_path / "page.html").read_text()


def test_the_plan_of_a_trial_is_not_lost_to_the_deadline(monkeypatch):
    checked, check = [], what_if.check
    monkeypatch.setattr(what_if, "check", lambda *given: checked.append(1) or check(*given))
    monkeypatch.setattr(
        stopping, "deadline_in", lambda s: stopping.Deadline(s, lambda: s * len(checked))
    )
    found = planned()
    assert [trial.outcome for trial in found.trials][-2:] == ["out_of_time", "plan"]
    assert found.group_size == 8 and not found.result.reproducible


def test_a_strided_group_is_priced_across_hosts_and_the_sync_as_a_ring():
    strided, contiguous = (
        planned(group_size=2, sync_every=10, use_inter_host_allreduce=one) for one in (False, True)
    )
    assert (strided.node_group_size, contiguous.node_group_size) == (1, 2)
    assert strided.result.max_rank_ms > 3 * contiguous.result.max_rank_ms
    assert contiguous.sync_ms == pytest.approx(2 * 3 / 4 * 3 * GIB / INTER / 10)
    assert strided.sync_ms == pytest.approx(contiguous.sync_ms / 2)
    assert strided.result.objective_ms == pytest.approx(
        strided.result.max_rank_ms + strided.sync_ms
    )


def test_optimizer_state_is_synchronised_too_or_else_warned_of():
    plain = planned((1, 1), group_size=2).sync_ms
    adagrad = planned((1, 1), group_size=2, fused={"optimizer": EmbOptimType.EXACT_ADAGRAD})
    assert adagrad.sync_ms == pytest.approx(2 * plain)
    with pytest.warns(UserWarning, match="DMPCollection cannot synchronise the state of ADAM"):
        planned((1, 1), group_size=2, fused={"optimizer": EmbOptimType.ADAM})


def test_a_rank_of_the_group_has_the_least_memory_of_its_copies():
    topology = cluster(4, [8 * GIB, 2 * GIB, 8 * GIB, 6 * GIB], host=2)
    rooms = [
        [rank.hbm_bytes // GIB for rank in found.result.problem.ranks]
        for contiguous in (False, True)
        for found in [planned((1,), topology, group_size=2, use_inter_host_allreduce=contiguous)]
    ]
    assert rooms == [[2, 6], [8, 2]]


def test_a_profile_prices_the_groups_and_their_plan_opens_from_a_file(tmp_path):
    found = planned(arguments={"profile": "h100"}, group_size=4, sync_every=50)
    assert found.result.objective_ms == pytest.approx(found.result.step_ms + found.sync_ms)
    save_plan(found.result, tmp_path / "plan.json")
    assert load_plan(tmp_path / "plan.json").objective_ms == found.result.objective_ms


def test_a_restart_keeps_its_group_size_while_that_has_a_plan(tmp_path):
    arguments = {"plan_loader": ILPPlanLoader(tmp_path / "plan.json", save=True)}
    first = planned(arguments=arguments, group_size=2)
    assert planned(arguments=arguments).plan == first.plan
    assert planned((3, 3, 3), arguments=arguments).group_size > 2


def test_a_kept_group_size_that_is_now_far_slower_is_warned_of_with_both_figures(tmp_path):
    arguments = {"plan_loader": ILPPlanLoader(tmp_path / "plan.json", save=True)}
    assert planned((1, 1), arguments=arguments, sync_every=10**6).group_size == 1
    with pytest.warns(UserWarning, match=r"size 1 in .*plan\.json.* ms, where groups of 4 have"):
        kept = planned((1, 1), arguments=arguments)
    assert kept.group_size == 1


def test_verify_gives_the_synchronisation_and_too_small_groups_are_not_priced(
    tmp_path, monkeypatch
):
    priced, real = [], groups.full_catalog
    monkeypatch.setattr(
        groups, "full_catalog", lambda one: priced.append(one.topology.world_size) or real(one)
    )
    topology = Topology(8, "cuda", hbm_cap=4 * GIB, ddr_cap=GIB, local_world_size=2, **LINKS)
    found = planned(topology=topology, sync_every=10**6, use_inter_host_allreduce=True)
    assert (found.trials[0].outcome, priced) == ("no_plan", [8, 4, 2])
    save_plan(found.result, tmp_path / "plan.json")
    assert verify_plan(tmp_path / "plan.json").sync_ms == found.sync_ms > 0


def test_a_size_that_a_rule_cannot_hold_on_is_refused_with_the_reason():
    found = planned((1,), arguments={"rules": PlacementRules(pin={"t0": [3]})})
    assert [bool(trial.faults) for trial in found.trials] == [True, True, False, False]
    assert "A group of 2 ranks is refused: " in repr(found) and "proved)" not in repr(found)


def test_a_module_under_two_paths_gets_entries_of_its_own_under_each():
    model = Model(ebc=[bag("a")])
    model.other = Model()
    model.other.ebc = model.ebc
    made = planner(cluster(4), {"a": only("table_wise")})
    entries = plan_2d(made, model, sharders(), group_size=2).arguments["plan"].plan
    first, second = entries["ebc"]["a"], entries["other.ebc"]["a"]
    assert first == second and first is not second


def test_bad_sizes_and_models_that_fit_nowhere_are_explained():
    with pytest.raises(
        PlannerError, match=r"3 does not divide the 8 ranks\. Give one of 1, 2, 4, 8"
    ):
        planned(group_size=3)
    with pytest.raises(PlannerError, match="No plan exists"):
        planned((40,), arguments={"objective": Objective("critical_path")})


def collection_for_any_device():
    """`DMPCollection` without the assertion that its device is a GPU, and so without its number."""
    source = textwrap.dedent(inspect.getsource(model_parallel.DMPCollection))
    names = dict(vars(model_parallel))
    names["_remote_device"] = lambda text: dist._remote_device(text.rpartition(":")[0])
    exec(compile(source, "DMPCollection", "exec", optimize=1), names)
    return names["DMPCollection"]


@pytest.mark.parametrize("contiguous", [False, True])
def test_dmp_collection_takes_the_arguments_and_trains_as_the_unsharded_model(contiguous):
    kinds = {"a": "table_wise", "b": "row_wise", "c": "data_parallel", "d": "column_wise"}
    tables = {"ebc": [bag(name, 50, 32) for name in kinds]}
    constraints = {name: only(kind, min_partition=16) for name, kind in kinds.items()}
    collection = collection_for_any_device()

    def task(rank):
        made = planner(cluster(4, host=2), constraints)
        grouping = {"group_size": 2, "use_inter_host_allreduce": contiguous, "pg": dist.group.WORLD}
        found = plan_2d(made, Model(**tables), sharders(), **grouping)
        torch.manual_seed(0)
        reference = Model(CPU, **tables)
        given = {"global_pg": dist.group.WORLD, "sharders": sharders(learning_rate=0.1)}
        model = collection(Model(**tables), CPU, **found.arguments, **given)
        copy_weights(reference, model)
        actual = model(batch_for(tables, rank))
        expected = [reference(batch_for(tables, seed)) for seed in range(4)]
        errors = [(actual[key] - value).abs().max() for key, value in expected[rank].items()]
        loss_of(actual).backward()
        (sum(map(loss_of, expected)) / 4).backward()
        copies = model.device_mesh.get_group("replicate")
        model.set_all_reduce_hook(
            lambda some: [dist.all_reduce(t.div_(2), group=copies) for t in some]
        )
        model.sync()
        for name, weight in reference.named_parameters():
            parts = local_parts(model.state_dict()[name]) if ".c." not in name else ()
            errors += [(part - (weight - 0.1 * weight.grad)[at]).abs().max() for part, at in parts]
        members = found.result.problem.replicas.members.tolist()
        return max(errors).item() < 1e-5, model.device_mesh.mesh.tolist() == members

    assert on_ranks(4, task, host=2) == [(True, True)] * 4
