"""Flags that repeat, that an earlier plan supplies, or that name another file."""

import pytest

from ilp_planner import Goals, Objective, Setup, load_plan
from ilp_planner.problem.errors import InvalidInputError
from tests.cli.test_commands import CLUSTER, TABLES, data_of, run
from tests.support.models import GIB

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
    assert shown["conditions"] == old[2]["conditions"]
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
    assert Setup(reserve_rank=["0=30GiB", "0-1=1GiB"]).rank_reserves() == {0: 31 * GIB, 1: GIB}
    goals = Goals(limit=["peak_hbm=2GiB", "peak_hbm=3GiB"])
    assert goals.applied_to(Objective()).limits == {"peak_hbm": 2 * GIB}
    assert list(Setup(avoid=["a=0", "a=1"]).rules().avoid["a"]) == [0, 1]
    with pytest.raises(InvalidInputError, match=r"both 0\.1 and 0\.2 for a"):
        Setup(distinct_share=["a=10%", "a=20%"]).traffic(["a"], {})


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
