import json
import os
import threading
from dataclasses import replace

import pytest

from benchmarks.instances import contest, load_instance, load_records, names, save_records
from benchmarks.instances.recipes import recipes
from benchmarks.instances.records import faults_of
from benchmarks.manual import filled
from benchmarks.methods import contradictions
from benchmarks.runner import Job, run_jobs
from benchmarks.workloads import generate, load_cases
from ilp_planner import Placement
from tests.support.samples import SAMPLES

SMALL = "gen10_4x40_p0.5_s0.5"


def test_a_run_resumes_and_marks_a_job_that_overruns(tmp_path):
    path, first = tmp_path / "rows.json", Job({"n": 1}, lambda: {"value": "first"})
    run_jobs([first], path)
    again = Job({"n": 1}, lambda: {"value": "again"})
    rows = run_jobs([again, Job({"n": 2}, threading.Event().wait, hard_limit=0.1)], path)
    assert (rows[0]["value"], rows[1]["stopped"]) == ("first", True)
    assert "torchrec" in json.loads(path.read_text())["environment"]["versions"]


def test_a_job_whose_process_dies_loses_no_other_row(tmp_path):
    jobs = Job({"n": 1}, lambda: os._exit(1), if_it_dies={"died": True}), Job({"n": 2}, dict)
    assert run_jobs(jobs, tmp_path / "rows.json") == [{"n": 1, "died": True}, {"n": 2}]


def test_workloads_are_published_generated_or_a_users_own(tmp_path):
    assert len(load_cases()["dlrm_4x24"].tables) == 26
    assert generate(3, 9, 4, 0.5, 1) == generate(3, 9, 4, 0.5, 1) != generate(4, 9, 4, 0.5, 1)
    cluster = {"mine": {"ranks": 2, "hbm_gib": 40, "batch_size": 64}}
    own = {"workloads": {"w": {"tables": str(SAMPLES / "tables.csv"), "clusters": cluster}}}
    (tmp_path / "own.json").write_text(json.dumps(own))
    assert load_cases(tmp_path / "own.json")["mine"].tables[0].name == "user"


def test_every_instance_has_a_recipe_and_a_record():
    assert names() == sorted(recipes()) == sorted(load_records())


def test_records_of_the_first_format_open_whole(tmp_path):
    records = load_records(SAMPLES / "records-v1.json.xz")
    assert list(faults_of(load_instance(SMALL), records[SMALL], prove=False)) == []
    save_records(records, tmp_path / "again.json.xz")
    assert load_records(tmp_path / "again.json.xz") == records


def test_a_false_record_is_found():
    problem, record = load_instance(SMALL), load_records()[SMALL]

    def fault(prove=False, **changes):
        return " ".join(faults_of(problem, replace(record, **changes), prove))

    assert fault() == ""
    assert "its plan costs" in fault(cost=record.cost * 1.01)
    assert "is above its plan's" in fault(bound=record.cost * 1.01)
    assert "its proof gives" in fault(True, proof={"gap": 0.9, "work": 0.001})


@pytest.mark.parametrize(
    ("planner", "outcome"),
    [
        (lambda problem: None, "no plan"),
        (lambda problem: [], "error"),
        (lambda problem: 1 / 0, "error"),
        (lambda p: [Placement(0, [0] * t.options[0].shard_count) for t in p.tables], "not valid"),
    ],
)
def test_a_planner_gets_no_cost_without_a_valid_plan(planner, outcome):
    row = contest.attempt(planner, SMALL)
    assert (row["outcome"], row.get("cost")) == (outcome, None)


def test_a_planners_gap_is_to_the_proved_bound():
    record = load_records()[SMALL]
    row = contest.attempt(lambda problem: iter(record.placements), SMALL)
    assert row["cost"] == pytest.approx(record.cost)
    assert contest.gap_cell(row, replace(record, bound=record.cost * 0.75)) == "25.00%"


def test_a_plan_under_a_records_bound_is_a_contradiction():
    record, row = load_records()[SMALL], {"instance": SMALL, "planner": "theirs"}
    assert contradictions([{**row, "cost": record.cost, "bound": record.bound}]) == []
    assert contradictions([{**row, "cost": record.bound * 0.99}]) == [f"theirs on {SMALL}"]
    assert contradictions([{**row, "bound": record.cost * 1.01}]) == [f"theirs on {SMALL}"]


def test_a_pages_figures_are_replaced_and_its_words_are_kept():
    page = "Before\n<!-- figures: race -->\n{}<!-- end -->\nAfter"
    assert filled(page.format("690\n"), {"race": "693\n"}) == page.format("\n693\n\n")
