"""Flags that repeat, that an earlier plan supplies, or that name another file."""

from dataclasses import replace

import pytest

from ilp_planner import Goals, Setup, load_plan, save_plan, solve
from ilp_planner.commands.parsing import parse_flags
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.variations import fixed_reserve_bytes
from tests.cli.test_commands import CLUSTER, data_of, run
from tests.support.models import GIB
from tests.support.samples import PEAK_PLAN, TABLES

FLAGS = (
    *("--ranks", 4, "--ranks-per-host", 2, "--device", "h100", "--hbm", "64GiB"),
    *("--batch-size", 2048, "--optimizer", "adam", "--dense-optimizer", "sgd", "--dtype", "fp16"),
    *("--reserve", "10%", "--reserve-rank", "1=2GiB", "--inter-host-bandwidth", "20GB/s"),
    *("--pin", "ebc.b=3", "--objective", "critical_path", "--no-keep-training", "--column-widths"),
)


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    folder = tmp_path_factory.mktemp("old")
    (tables := folder / "t.csv").write_text("name,rows,dim,pooling\na,9M,128,5\nb,1M,64,2")
    return tables, folder / "old.json", data_of("plan", tables, *FLAGS, "-o", folder / "old.json")


def again(old, tmp_path, *flags):
    shown = data_of("plan", old[0], "--previous", old[1], *flags, "-o", tmp_path / "new.json")
    return shown, load_plan(tmp_path / "new.json").problem


def test_the_previous_plans_settings_hold(old, tmp_path):
    (shown, new), before = again(old, tmp_path), load_plan(old[1]).problem
    assert shown["conditions"].items() <= old[2]["conditions"].items()
    assert (new.ranks, new.rules, new.objective) == (before.ranks, before.rules, before.objective)
    assert new.conditions == before.conditions
    assert [table.demand for table in new.tables] == [table.demand for table in before.tables]


def test_a_flag_replaces_only_its_own_setting(old, tmp_path):
    _, new = again(old, tmp_path, "--batch-size", 64, "--pin", "a=0,1", "--keep-training")
    assert (new.conditions.batch_size, new.conditions.keep_training) == (64, True)
    assert list(new.rules.pin) == ["a"] and new.objective.minimize == "critical_path"
    assert {table.demand.optimizer for table in new.tables} == {"ADAM"} and len(new.ranks) == 4


def test_the_settings_can_be_left_behind(old, tmp_path):
    _, new = again(old, tmp_path, "--no-keep-settings", *CLUSTER)
    assert (new.conditions.batch_size, new.tables[0].demand.optimizer) == (512, "EXACT_SGD")
    assert not new.rules.pin


def test_repeated_flags_add_up_or_all_hold_or_must_agree():
    setup = Setup(reserve_rank=["0=30GiB", "0-1=1GiB"], avoid=["a=0", "a=1"])
    spec = parse_flags(setup, Goals(limit=["peak_hbm=2GiB", "peak_hbm=3GiB"]))
    assert spec.rank_reserves == {0: 31 * GIB, 1: GIB} and list(spec.rules.avoid["a"]) == [0, 1]
    assert spec.goal_changes == {"limits": {"peak_hbm": 2 * GIB}}
    with pytest.raises(InvalidInputError, match=r"both 0\.1 and 0\.2 for a"):
        parse_flags(Setup(distinct_share=["a=10%", "a=20%"]), Goals())


@pytest.mark.parametrize("flag", ["--output", "--html", "--export-problem"])
def test_an_output_replaces_only_its_own_kind_or_an_empty_file(flag, tmp_path):
    files = {one: tmp_path / one[2:] for one in ("--output", "--html", "--export-problem")}
    assert (
        run("plan", TABLES, *CLUSTER, *(x for pair in files.items() for x in pair)).exit_code == 0
    )
    (tmp_path / "other.csv").write_text("name,rows,dim\nx,1,4")
    (tmp_path / "empty").touch()
    for path in sorted(tmp_path.iterdir()):
        before, result = path.read_bytes(), run("plan", TABLES, *CLUSTER, flag, path)
        if path in (files[flag], tmp_path / "empty"):
            assert result.exit_code == 0 and path.stat().st_size
        else:
            assert result.exit_code == 2 and path.read_bytes() == before


def test_a_new_limit_leaves_the_limits_on_other_goals(old, tmp_path):
    again(old, tmp_path, "--limit", "peak_hbm=30GiB")
    _, new = again((old[0], tmp_path / "new.json"), tmp_path, "--limit", "max_rank=80ms")
    assert new.objective.limits == {"peak_hbm": 30 * GIB, "max_rank": 80}


def test_a_traced_reserve_outlasts_other_flags_and_grows_with_the_batch(tmp_path):
    (tables := tmp_path / "t.csv").write_text(
        "name,rows,dim\n" + "".join(f"t{n},1000,32\n" for n in range(6))
    )
    traced = load_plan(PEAK_PLAN).problem
    save_plan(solve(replace(traced, rising_hosts=())), old := tmp_path / "old.json")
    size, batch = traced.conditions.reserved_for_dense, traced.conditions.batch_size
    flags = "--reserve-rank", "0=1MiB", "--ranks", 8, "--batch-size", 4 * batch
    _, new = again((tables, old), tmp_path, *flags)
    assert (new.conditions.reserved_for_dense, new.conditions.recomputed) == (
        4 * size,
        ("blocks.0",),
    )
    more = [fixed_reserve_bytes(new, rank) - new.conditions.reserved_for_ids for rank in new.ranks]
    assert more == pytest.approx([4 * size + 2**20] + [4 * size] * 7, abs=2)
    larger = "--tables", tables, "--batch-size", 8 * batch
    assert run("verify", tmp_path / "new.json", *larger).exit_code == 2


def test_a_plan_for_other_ranks_is_kept_when_the_output_replaces_it(tmp_path):
    for ranks in (2, 2, 1):
        data_of("plan", TABLES, "--ranks", ranks, "--hbm", "80GiB", "-o", tmp_path / "p.json")
    found = {one.name: len(load_plan(one).problem.ranks) for one in tmp_path.iterdir()}
    assert found == {"p.json": 1, "p.replaced-1.json": 2}


def test_size_keeps_the_preset_of_a_previous_plan_and_solve_can_promote_a_later_goal(tmp_path):
    plan, problem = tmp_path / "plan.json", tmp_path / "problem.json"
    flags = "--device", "h100", "--profile", "auto", "--then", "peak_hbm", "--gap", "5%"
    data_of("plan", TABLES, "--ranks", 2, *flags, "--output", plan, "--export-problem", problem)
    sized = data_of("size", TABLES, "--previous", plan, "--ranks", 2, "--work", 0.2)
    assert (sized["goal"], sized["conditions"]["profile"]) == ("step_time", "h100")
    assert data_of("solve", problem, "--objective", "peak_hbm")["goal"] == "peak_hbm"
