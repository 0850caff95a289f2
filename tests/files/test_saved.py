import json
import os
from dataclasses import replace

import pytest

from ilp_planner import (
    Capacity,
    InvalidInputError,
    NoPlanError,
    Objective,
    Problem,
    Table,
    load_plan,
    load_problem,
    save_plan,
    save_problem,
    solve,
    verify_plan,
)
from ilp_planner.problem.data import BudgetLimit, Placement
from tests.support.problems import GIB, option, random_problem
from tests.support.samples import FULL_PLAN, PLAN


def edited(tmp_path, change):
    data = json.loads(PLAN.read_text())
    change(data)
    (tmp_path / "edited.json").write_text(json.dumps(data))
    return tmp_path / "edited.json"


@pytest.mark.parametrize("seed", range(12))
def test_problems_and_plans_come_back_equal(seed, tmp_path):
    problem = random_problem(seed)
    save_problem(problem, tmp_path / "problem.json")
    assert load_problem(tmp_path / "problem.json") == problem
    try:
        result = solve(problem)
    except NoPlanError:
        return
    save_plan(result, tmp_path / "plan.json")
    loaded = load_plan(tmp_path / "plan.json")
    assert (loaded, loaded.history) == (result, result.history)


def test_a_plan_is_verified_against_smaller_devices():
    assert verify_plan(PLAN).valid and verify_plan(PLAN, hbm_bytes=40 * GIB).valid
    verdict = verify_plan(PLAN, hbm_bytes=16 * GIB)
    assert [fault.split(" needs")[0] for fault in verdict.faults] == ["rank 0", "rank 1"]


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d["tables"][1]["shards"][0].update(placement="rank:0/cuda:0"), "pinned"),
        (lambda d: d["tables"][1]["shards"][0].update(placement="rank:9/cuda:1"), "0 to 1"),
        (lambda d: d["tables"][1]["shards"][0].update(sizes=[1, 1]), "not listed as"),
        (lambda d: d.update(max_rank_ms=0.001), "max_rank_ms as 0.001"),
        (lambda d: d.update(lower_bound_ms=1e6), "above the plan's own"),
    ],
)
def test_an_edited_plan_fails_verification(change, words, tmp_path):
    assert words in " ".join(verify_plan(edited(tmp_path, change)).faults)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda d: d.update(format_version=99), "newer release"),
        (lambda d: d.pop("format"), "not an ilp-planner-plan file"),
        (lambda d: d["problem"]["ranks"][0].update(hbm_bytes="x"), r"ranks\[0\].hbm_bytes"),
        (lambda d: d["problem"]["ranks"][0].update(hbm_byte=1), "Did you mean 'hbm_bytes'"),
        (lambda d: d["problem"]["ranks"][0].update(hbm_bytes="1"), "valid integer"),
        (lambda d: d["problem"]["ranks"][0].update(hbm_bytes=2**53 + 1), r"2\^53 bytes"),
        (lambda d: d["problem"]["tables"][0].update(nam="a"), r"tables\[0\].nam: .*mean 'name'"),
        (lambda d: d.update(gaps=d.pop("gap")), "Did you mean 'gap'"),
        (lambda d: d["problem"].update(ranks=[{}] * 20_000), "16,384 ranks"),
        (
            lambda d: d["tables"][0]["shards"][0].update(placement="gpu0"),
            "not like 'rank:3/cuda:3'",
        ),
    ],
)
def test_a_bad_file_gets_a_clear_error(change, words, tmp_path):
    with pytest.raises(InvalidInputError, match=words):
        load_plan(edited(tmp_path, change))


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (PLAN.read_bytes()[:900], "not complete JSON"),
        (b"[" * 10**5, "nested deeper"),
        (b"", "empty"),
    ],
    ids=["truncated", "nested", "empty"],
)
def test_a_broken_file_gets_a_clear_error(content, words, tmp_path):
    (tmp_path / "plan.json").write_bytes(content)
    with pytest.raises(InvalidInputError, match=words):
        load_plan(tmp_path / "plan.json")


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    target = tmp_path / "plan.json"
    target.write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InvalidInputError, match="No space left"):
        save_plan(load_plan(PLAN), target)
    assert (target.read_text(), os.listdir(tmp_path)) == ("old", ["plan.json"])


def test_a_write_keeps_links_and_modes_and_a_new_file_has_the_usual_mode(tmp_path):
    old, link, new, usual = (tmp_path / name for name in ("old", "link", "new", "usual"))
    old.touch(0o640)
    usual.touch()
    link.symlink_to(old)
    for path in (link, new):
        save_plan(load_plan(PLAN), path)
    assert link.is_symlink() and old.read_bytes() == new.read_bytes()
    assert (old.stat().st_mode & 0o777, new.stat().st_mode) == (0o640, usual.stat().st_mode)


@pytest.mark.parametrize(
    "make",
    [
        lambda size: Problem.from_arrays([[1]], [[1]], [size]),
        lambda size: Problem.from_arrays([[1]], [[size]], [1]),
        lambda size: Problem((Table("a", (option(),), move_bytes=size),), (Capacity(1),)),
        lambda size: BudgetLimit("loads", size),
    ],
)
def test_a_size_may_be_2_to_the_53_and_no_more(make):
    make(2**53)
    with pytest.raises(InvalidInputError, match=r"2\^53"):
        make(2**53 + 1)


def figure_paths(data):
    rows = [
        (name, 1, key) for name in ("rank_loads", "tensor_parallel_stats") for key in data[name][1]
    ]
    numbers = (key for key, value in data.items() if type(value) in (int, float))
    return [(key,) for key in numbers if key != "format_version"] + rows


@pytest.mark.parametrize("path", figure_paths(json.loads(FULL_PLAN.read_text())), ids=str)
def test_verify_finds_any_stored_figure_that_was_changed(path, tmp_path):
    holder = data = json.loads(FULL_PLAN.read_text())
    for key in path[:-1]:
        holder = holder[key]
    holder[path[-1]] += 1 if isinstance(holder[path[-1]], int) else 0.001
    (tmp_path / "plan.json").write_text(json.dumps(data))
    name = "gap" if path[0] == "lower_bound_ms" else path[-1]
    assert any(name in fault for fault in verify_plan(tmp_path / "plan.json").faults)


def test_an_edited_bound_or_status_never_loads_as_optimal(tmp_path):
    def full(**changes):
        (tmp_path / "plan.json").write_text(json.dumps(json.loads(FULL_PLAN.read_text()) | changes))
        return tmp_path / "plan.json"

    with pytest.raises(InvalidInputError, match=r"lower bound, 99, is above the plan's own 0\.811"):
        load_plan(full(lower_bound_ms=99))
    true = load_plan(FULL_PLAN)
    for changes in ({"status": "optimal"}, {"lower_bound_ms": true.objective_ms}, {"gap": 0}):
        loaded = load_plan(full(**changes))
        assert loaded.status != "optimal" and loaded.gap == pytest.approx(true.gap)
        assert not verify_plan(full(**changes)).valid
    for changes in ({"goal": "max_rank"}, {"search_space": "all"}, {"lower_bound_bytes": 1}):
        assert next(iter(changes)) in verify_plan(full(**changes)).faults[0]


def test_a_plan_whose_release_counted_a_resized_cache_as_moved_still_opens(tmp_path):
    small, large = (
        option(kernel="fused_uvm_caching", cache_factor=f, hbm=n) for f, n in ((0.1, 1), (0.9, 99))
    )
    table = Table("a", (small, large), move_bytes=500, stay=Placement(1, (0,)))
    result = solve(Problem((table,), (Capacity(10),), objective=Objective("moved_bytes")))
    assert (result.moved_bytes, result.status) == (0, "optimal")
    save_plan(
        replace(result, moved_bytes=500, objective_bytes=500, lower_bound_bytes=500),
        tmp_path / "old.json",
    )
    assert "moved_bytes as 500" in " ".join(verify_plan(tmp_path / "old.json").faults)
    old = json.loads((tmp_path / "old.json").read_text()) | {"format_version": 3}
    (tmp_path / "old.json").write_text(json.dumps(old))
    assert load_plan(tmp_path / "old.json") == result and verify_plan(tmp_path / "old.json").valid
