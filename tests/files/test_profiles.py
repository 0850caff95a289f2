import json
import re
import subprocess
import sys

import pytest

from ilp_planner import InvalidInputError, PlanningWarning, load_profile, save_profile
from ilp_planner.commands.calibrate import calibrate_from_logs
from ilp_planner.costs.collectives import rate_on
from ilp_planner.costs.profile import COLLECTIVES
from ilp_planner.files.nccl_logs import read_nccl_log
from ilp_planner.files.profiles import PRESETS
from tests.support.profiles import nccl_log, round_profile


def test_a_profile_opens_as_it_was_saved_in_any_encoding(tmp_path):
    save_profile(round_profile(parallel_share=0.3), path := tmp_path / "p.json")
    path.write_text(path.read_text().replace("\n", "\r\n"), "utf-16")
    assert load_profile(path) == round_profile(parallel_share=0.3)


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_has_every_collective_and_kernel_and_says_which_are_measured(name):
    profile = load_profile(name.upper())
    assert all(rate_on(profile.collectives, c, (hosts, 8)) for c in COLLECTIVES for hosts in (1, 4))
    own = "measured" if name == "h100" else "scaled"
    assert {rate.basis for rate in profile.collectives if rate.hosts > 1} == {own}
    assert [rate.basis for rate in profile.lookups] == [own, own, own, "assumed"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda p: p.update(format_version=3), "saved by a newer release"),
        (lambda p: p.update(format="ilp-planner-plan"), "not an ilp-planner-profile file"),
        (lambda p: p["step"].update(link_sharin=1), "Did you mean 'link_sharing'"),
        (lambda p: p["step"].update(link_sharing=1.5), "link_sharing must be a number from 0 to 1"),
        (lambda p: p["collectives"][0].update(gb_per_s=0), "gb_per_s of all_to_all must be"),
        (lambda p: p["collectives"].append(p["collectives"][0]), "repeats all_to_all on 1 x 2"),
        (lambda p: p["lookups"][0]["forward_ns"].update(ids=1), "Did you mean 'id'"),
        (lambda p: p["lookups"].pop(0), "needs lookups for the kernel 'fused'"),
    ],
)
def test_a_wrong_profile_is_refused_with_the_reason(change, words, tmp_path):
    save_profile(round_profile(), path := tmp_path / "p.json")
    change(data := json.loads(path.read_text()))
    path.write_text(json.dumps(data))
    with pytest.raises(InvalidInputError, match=words):
        load_profile(path)


def test_an_unknown_name_lists_the_presets():
    with pytest.raises(InvalidInputError, match=r"no profile 'h10'.*a100, h100"):
        load_profile("h10")


def from_logs(tmp_path, base=None, **logs):
    for name, text in logs.items():
        (tmp_path / f"{name}.log").write_text(text)
    paths = [str(tmp_path / f"{name}.log") for name in logs]
    return calibrate_from_logs(paths, base, str(tmp_path / "out.json"))


@pytest.mark.parametrize("style", ["new", "unnamed", "rootless"])
@pytest.mark.parametrize("prefix", ["", " 0: ", "[1,0]<stdout>:"])
def test_a_log_gives_its_out_of_place_latency_and_rate(style, prefix, tmp_path):
    lines = nccl_log("alltoall", 4, 8, 70, 12, style=style).splitlines()
    lines.insert(-4, "node0:901:901 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/CUMEM")
    profile = from_logs(tmp_path, all_to_all="".join(f"{prefix}{line}\r\n" for line in lines))
    rate = rate_on(profile.collectives, "all_to_all", (4, 8))
    assert (rate.latency_us, rate.gb_per_s, rate.basis) == (pytest.approx(70, 1e-3), 12, "measured")
    assert load_profile(tmp_path / "out.json") == profile


def test_a_note_says_on_which_link_a_collective_has_no_log(tmp_path):
    within, across = (nccl_log("alltoall", hosts, 8, 70, 12) for hosts in (1, 2))
    profile = from_logs(tmp_path, a=within, b=across, c=nccl_log("all_reduce", 2, 8, 70, 12))
    note = next(note for note in profile.notes if note.startswith("No log"))
    assert "all_reduce within a host" in note and "all_reduce across" not in note
    assert "on 2 hosts (measured and scaled)" in repr(profile)


def test_a_slower_network_slows_the_collectives_that_have_no_log(tmp_path):
    preset = load_profile("h100")
    half = rate_on(preset.collectives, "all_reduce", (10, 8)).gb_per_s / 2
    profile = from_logs(tmp_path, run=nccl_log("all_reduce", 10, 8, 500, half))
    for name in COLLECTIVES:
        old, new = (rate_on(one.collectives, name, (2, 8)) for one in (preset, profile))
        assert new.gb_per_s == pytest.approx(old.gb_per_s / 2, rel=0.06)
    assert rate_on(profile.collectives, "all_gather", (1, 8)).basis == "assumed"
    assert profile.lookups == preset.lookups


def test_one_log_may_hold_several_tests(tmp_path):
    runs = [("alltoall", 1, 8), ("sendrecv", 2, 8), ("all_gather", 2, 8), ("alltoall", 2, 4)]
    with pytest.warns(PlanningWarning, match="also have sendrecv_perf"):
        profile = from_logs(tmp_path, "a100", all="".join(nccl_log(*run, 20, 30) for run in runs))
    found = [
        (r.collective, r.hosts, r.ranks_per_host)
        for r in profile.collectives
        if r.basis == "measured"
    ]
    assert found == [("all_to_all", 1, 8), ("all_gather", 2, 8), ("all_to_all", 2, 4)]


GOOD = nccl_log("alltoall", 2, 2, 20, 30)
UNNAMED = nccl_log("alltoall", 2, 2, 20, 30, style="unnamed")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("hello", "has no timings of nccl-tests"),
        (UNNAMED, "does not name its test"),
        (GOOD.replace("#  Rank  1", "#"), "does not list all of its ranks"),
        (GOOD.replace("Pid    903 on node1", "Pid    903 on node0"), "hosts with 1, 2 ranks"),
        (GOOD.replace("H100", "L40S"), "NVIDIA L40S 80GB HBM3, which no one preset is for"),
        (
            nccl_log("alltoall", 2, 2, 20, 30, range(3, 12)),
            "largest buffer of all_to_all is 2.0 KiB",
        ),
        (nccl_log("broadcast", 2, 2, 20, 30), "have only broadcast_perf"),
        (nccl_log("alltoallv", 2, 2, 20, 30), "have only alltoallv_perf"),
        (nccl_log("reduce", 2, 2, 20, 30), "have only reduce_perf"),
        (re.sub(r"(Rank  [13] Group)  0", r"\1  1", GOOD), "NCCL_TESTS_SPLIT_MASK"),
        (re.sub(r"Rank  (\d)", lambda m: f"Rank  {int(m[1]) % 2}", GOOD), "build it with MPI=1"),
    ],
)
def test_a_log_that_cannot_be_read_as_meant_is_refused(text, words, tmp_path):
    with pytest.raises(InvalidInputError, match=words):
        from_logs(tmp_path, run=text)
    assert not (tmp_path / "out.json").exists()


def test_a_tag_before_each_flush_changes_no_rate(tmp_path):
    tag, lines = "[1,0]<stdout>:", []
    for line in GOOD.splitlines():
        pieces = [line[:41], line[41:75], line[75:]] if "float" in line else [line]
        lines.append(f"{tag}{pieces[0]}[1,3]<stdout>:node1 NCCL INFO 1 2 3" if pieces[1:] else "")
        lines.append("".join(tag + piece for piece in pieces[len(pieces) > 1 :]))
    clean = from_logs(tmp_path, run=GOOD).collectives
    assert from_logs(tmp_path, run="\n".join(lines)).collectives == clean


def test_hosts_whose_names_are_cut_to_one_are_told_apart(tmp_path):
    (path := tmp_path / "run.log").write_text(re.sub(r"on node\d", "on 10", GOOD))
    assert [run.shape for run in read_nccl_log(path)] == [(2, 2)]


def test_hosts_that_each_ran_alone_time_no_link_between_hosts(tmp_path):
    alone = nccl_log("alltoall", 1, 8, 20, 300)
    with pytest.warns(PlanningWarning, match="runs of 2 hosts, each alone"):
        profile = from_logs(tmp_path, "a100", run=alone + alone.replace("node0", "node1"))
    assert {rate.hosts for rate in profile.collectives if rate.basis == "measured"} == {1}


def test_unnamed_runs_in_one_file_are_not_taken_for_one_collective(tmp_path):
    (path := tmp_path / "alltoall.log").write_text(UNNAMED * 2)
    with pytest.raises(InvalidInputError, match="2 runs that do not name their tests"):
        read_nccl_log(path)


def test_logs_need_no_torch(tmp_path):
    (tmp_path / "a.log").write_text(GOOD)
    code = "import sys; sys.modules['torch'] = None; from ilp_planner.cli.main import main; main()"
    arguments = ["calibrate", "--nccl-tests", tmp_path / "a.log", "-o", tmp_path / "p.json"]
    subprocess.run([sys.executable, "-c", code, *arguments], check=True)
    assert load_profile(tmp_path / "p.json").name == "h100 with nccl-tests"


@pytest.mark.parametrize("name", ["alltoall_v2", "ncclalltoall", "AllToAllTest"])
def test_an_unnamed_test_is_read_from_any_file_name_that_holds_it(name, tmp_path):
    (path := tmp_path / f"{name}.log").write_text(UNNAMED)
    assert [run.collective for run in read_nccl_log(path)] == ["all_to_all"]
