import json
import subprocess
import sys
from importlib import resources

import pytest
from typer.testing import CliRunner

from ilp_planner import Goals, PlanningWarning, load_problem
from ilp_planner.cli.main import app
from ilp_planner.commands.demo import DLRM_V2_CLUSTERS
from ilp_planner.commands.doctor import known_conflicts
from ilp_planner.commands.parsing import read_flags
from ilp_planner.commands.workload import load_workload
from ilp_planner.planning.pricing import build_problem
from tests.support.models import DLRM_TABLES
from tests.support.samples import PLAN, SAMPLES
from tests.support.stopping import WITHOUT_DEADLINES

TABLES = str(SAMPLES / "tables.csv")
CLUSTER = ("--ranks", "2", "--hbm", "40GiB")


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def data_of(*arguments, code=0):
    result = run(*arguments, "--json")
    assert result.exit_code == code, result.output
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    "command", ["plan", "solve", "verify", "explain", "compare", "size", "doctor", "demo"]
)
def test_help_has_an_example(command):
    assert f"Example: ilp-planner {command}" in run(command, "--help").stdout


@pytest.mark.parametrize("command", ["calibrate", "measure"])
def test_help_shows_how_to_start_a_command_on_every_rank(command):
    words = " ".join(run(command, "--help").stdout.split())
    assert f"torchrun --nproc-per-node 8 -m ilp_planner {command}" in words


def test_plan_saves_files_that_the_other_commands_read(tmp_path):
    plan, problem = tmp_path / "plan.json", tmp_path / "problem.json"
    planned = data_of("plan", TABLES, *CLUSTER, "--output", plan, "--export-problem", problem)
    assert "--optimizer sgd" in planned["assumed"] and "--batch-size 512" in planned["assumed"]
    assert planned["tables"][0]["shards"][1]["placement"] == "rank:1/cuda:1"
    assert data_of("solve", problem)["objective_ms"] == pytest.approx(
        planned["objective_ms"], rel=1e-3
    )
    assert data_of("verify", plan)["valid"]
    assert data_of("verify", plan, "--hbm", "16GiB", code=1)["faults"][0].startswith("rank 0 needs")
    assert len(data_of("explain", plan, "item")["trials"]) == 16
    assert data_of("compare", plan, plan)["diff"]["unchanged"] == 3
    assert (
        data_of("plan", TABLES, *CLUSTER, "--previous", plan, "--then", "moved_bytes")[
            "moved_bytes"
        ]
        == 0
    )


def test_flags_reach_the_planner():
    planned = data_of(
        *("plan", TABLES, "--ranks", 4, "--device", "h100", "--hbm", "60GB", "--reserve", "0%"),
        *("--objective", "critical-path", "--pin", "item=2", "--together", "item,tiny"),
        *("--limit", "peak_hbm=20GiB", "--optimizer", "adagrad", "--ranks-per-host", 2),
    )
    assert planned["goal"] == "critical_path" and planned["peak_hbm_bytes"] <= 20 * 2**30
    assert {s["placement"] for t in planned["tables"][1:] for s in t["shards"]} == {"rank:2/cuda:0"}


@pytest.mark.parametrize(
    ("arguments", "code", "words"),
    [
        (("missing.csv", *CLUSTER), 2, "Cannot read missing.csv"),
        ((TABLES, "--ranks", 2), 2, "--hbm 40GiB or --device"),
        ((TABLES, *CLUSTER, "--pin", "usr=0"), 2, "Did you mean 'user'"),
        ((TABLES, *CLUSTER, "--output", TABLES), 2, "is the input"),
        ((TABLES, *CLUSTER, "--output", "no/such/plan.json"), 2, "there is no folder"),
        (("no.such:factory", *CLUSTER), 2, "Cannot build the model"),
        ((TABLES, "--ranks", 16, "--device", "ascend-910b"), 2, "1 to 8"),
        ((TABLES, "--ranks", 1, "--hbm", "8GiB", "--ddr", "1GiB"), 3, "Use 5 ranks"),
    ],
)
def test_each_kind_of_failure_has_its_own_exit_code(arguments, code, words):
    assert words in data_of("plan", *arguments, code=code)["message"]


def test_running_out_of_time_has_its_own_exit_code(deadline_has_passed):
    assert "Out of time" in data_of("plan", TABLES, *CLUSTER, "--timeout", 5, code=4)["message"]


def test_a_plan_for_ascend_is_made_offline_within_its_range(tmp_path):
    planned = data_of(
        "plan", TABLES, "--ranks", 8, "--device", "ascend-910b", "-o", tmp_path / "plan.json"
    )
    pairs = {(table["sharding_type"], table["compute_kernel"]) for table in planned["tables"]}
    assert pairs <= {("row_wise", "fused"), ("data_parallel", "dense")}
    assert planned["tables"][0]["shards"][7]["placement"] == "rank:7/npu:7"
    assert data_of("verify", tmp_path / "plan.json")["valid"]
    assert (
        data_of("plan", TABLES, "--ranks", 16, "--device", "ascend-910b", "--no-ascend-range")[
            "gap"
        ]
        < 0.01
    )


def test_a_model_with_example_inputs_gets_an_execution_plan(tmp_path):
    planned = data_of(
        "plan",
        "tests.support.dense:deep_model",
        "--ranks",
        1,
        "--hbm",
        "30MiB",
        "--html",
        tmp_path / "r.html",
    )
    assert planned["execution"]["checkpoint_points"] and len(planned["tables"]) == 6
    assert "recompute" in (tmp_path / "r.html").read_text()


def test_compare_shows_stock_and_ours_against_one_bound():
    compared = data_of("compare", TABLES, *CLUSTER, "--timeout", 3)
    stock, ours = compared["contenders"]
    assert ours["max_rank_ms"] <= stock["max_rank_ms"]
    assert stock["gap"] == pytest.approx(1 - compared["lower_bound"] / stock["max_rank_ms"])


def test_size_finds_ranks_or_hbm_that_plan_confirms():
    without, offloading = data_of("size", TABLES, "--hbm", "16GiB")["sizes"]
    assert (without["least"], without["proved"], offloading["least"]) == (3, True, 1)
    least = data_of("size", TABLES, "--ranks", 2)["sizes"][0]["least"]
    resident = ("plan", TABLES, "--ranks", 2, "--ddr", "0")
    data_of(*resident, "--hbm", f"{least}B")
    data_of(*resident, "--hbm", f"{least - 2**30 // 10 - 1}B", code=3)


@pytest.mark.parametrize(
    ("row", "flag", "default", "wider"),
    [
        ("8Mi,128,table_wise,fused_uvm_caching", "--cache-sizes", 1.1, 0.1),
        ("8Mi,128,column_wise,fused", "--column-widths", 4.8, 1.2),
    ],
)
def test_size_searches_what_plan_does(row, flag, default, wider, tmp_path):
    tables = tmp_path / "t.csv"
    tables.write_text(f"name,rows,dim,types,kernels\na,{row.replace('8Mi', str(2**23))}")
    for flags, gib in (((), default), ((flag,), wider)):
        size = data_of("size", tables, "--ranks", 4, *flags)["sizes"][1]
        assert (round(size["least"] / 2**30, 1), size["proved"]) == (gib, True)
        data_of("plan", tables, "--ranks", 4, "--hbm", f"{size['least']}B", *flags)
    assert data_of("size", tables, "--hbm", f"{size['least']}B", flag)["sizes"][1]["least"] <= 4


def test_a_reservation_that_leaves_no_room_means_no_plan():
    refused = data_of("plan", TABLES, *CLUSTER, "--batch-size", 10**9, code=3)
    assert "reserved" in refused["message"]


def test_names_are_not_read_as_terminal_markup(tmp_path):
    (tmp_path / "t.csv").write_text("name,rows,dim\n[bold]x[/red],9,8\n")
    assert "[bold]x[/red]" in run("plan", tmp_path / "t.csv", *CLUSTER).stdout


def test_a_line_break_in_a_name_starts_no_line_of_its_own(tmp_path):
    saved = json.loads(PLAN.read_text())
    for table in (saved["tables"][0], saved["problem"]["tables"][0]):
        table["name"] = "a\nThe plan is valid\u2028Forged"
    plan, other = tmp_path / "plan.json", tmp_path / "x\nForged.json"
    plan.write_text(json.dumps(saved))
    runs = [
        ("solve", plan, "-o", other),
        ("solve", plan, "--limit", "peak_hbm=1KiB"),
        ("compare", plan, PLAN),
        ("explain", plan, "nothing"),
    ]
    for arguments in runs:
        output = run(*arguments).output
        assert "a\\nThe" in output
        assert not [
            s for s in output.splitlines() if s.strip().startswith(("The plan is", "Forged"))
        ]


def test_no_output_replaces_an_input_but_a_plan_may_replace_the_previous_one(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data_of("plan", TABLES, *CLUSTER, "-o", "old.json")
    (tmp_path / "mymodel.py").write_text("def make(): ...")
    (tmp_path / "link.json").symlink_to("mymodel.py")
    (tmp_path / "locked.json").write_text("mine")
    (tmp_path / "locked.json").chmod(0o444)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    refused = {
        (TABLES, "--previous", "old.json", "--html", "./old.json"): "the plan of --previous",
        (TABLES, "--previous", "old.json", "--export-problem", "old.json"): "--previous",
        (TABLES, "-o", "new.json", "--html", "new.json"): "the file of --output",
        ("mymodel:make", "-o", "mymodel.py"): "Python source",
        ("mymodel:make", "--html", "link.json"): "Python source",
        (TABLES, "-o", "locked.json"): "read-only",
        (TABLES, "-o", ""): "--output is empty",
    }
    for arguments, words in refused.items():
        assert words in data_of("plan", *arguments, *CLUSTER, code=2)["message"]
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before
    data_of("plan", TABLES, *CLUSTER, "--previous", "old.json", "-o", "old.json")


@pytest.mark.parametrize("name", ["x" * 300, "loop", "loop/a", "file/a", "folder/", "a\0b"])
def test_a_path_that_cannot_be_written_is_bad_input(name, tmp_path):
    (tmp_path / "loop").symlink_to("loop")
    (tmp_path / "file").touch()
    assert "Cannot write" in data_of("solve", PLAN, "-o", f"{tmp_path}/{name}", code=2)["message"]


WITHOUT_TORCH = f"""
import sys
sys.modules["torch"] = sys.modules["torchrec"] = None
{WITHOUT_DEADLINES}from typer.testing import CliRunner
from ilp_planner.cli.main import app
plan, tables = {str(PLAN)!r}, {TABLES!r}
saved = [[command, plan] for command in ("solve", "verify", "explain")]
for arguments in (["demo"], *saved, ["plan", tables, *{CLUSTER}]):
    result = CliRunner().invoke(app, arguments, catch_exceptions=False)
    print("exit", result.exit_code, result.output)
"""


@pytest.mark.slow
def test_without_torch_saved_files_work_and_planning_gives_the_install_commands():
    output = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], text=True)
    assert [line[5] for line in output.splitlines() if line.startswith("exit")] == list("00001")
    assert "critical_path" in output and "pip install --no-deps torchrec==1.8.0" in output


@pytest.mark.slow
def test_doctor_tries_the_install_and_knows_the_common_conflicts():
    checkup = data_of("doctor")
    assert checkup["ok"] and not any("compiled" in problem for problem in checkup["problems"])
    versions = {
        "torch": "2.9.0",
        "fbgemm-gpu": "1.8.0",
        "fbgemm-gpu-cpu": "1.8.0",
        "torchrec": "1.11",
    }
    assert [words.split()[0] for words in known_conflicts(versions, False)] == [
        "fbgemm-gpu",
        "fbgemm",
        "TorchRec",
    ]


def test_the_bundled_problem_has_todays_prices():
    data = resources.files("ilp_planner.commands") / "data"
    with pytest.warns(PlanningWarning, match="left out"):
        request = load_workload(
            DLRM_TABLES, read_flags(DLRM_V2_CLUSTERS["dlrm_4x24"], Goals())
        ).request
    assert load_problem(str(data / "dlrm_4x24.problem.json")) == build_problem(request)
