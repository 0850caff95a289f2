"""Someone with only a job's log gets advice that holds, a plan, and a page."""

import shlex

import pytest
import torch.distributed.checkpoint as dcp

from ilp_planner import (
    ILPShardingPlanner,
    InvalidInputError,
    Setup,
    explain_plan,
    save_report,
    verify_plan,
)
from ilp_planner.problem.rating import result_of
from tests.cli.test_commands import data_of, run
from tests.support.gloo import on_ranks
from tests.support.jobs import Setting, state_of
from tests.support.logs import BATCH, CONSTRAINTS, logged_model, stock_log, topology
from tests.support.models import sharders


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    text, plan = stock_log(logged_model(), topology())
    (path := tmp_path_factory.mktemp("job") / "job.log").write_text(text)
    return path, plan


def test_each_piece_of_advice_gives_its_figure_under_its_flag(job, tmp_path):
    found = data_of("explain", job[0], "--html", tmp_path / "advice.html")
    advice = {one["name"]: one for one in found["advice"]}
    ours, halved = advice["our plan"], advice["fp16 collectives"]
    assert ours["gain"] == pytest.approx(1 - ours["rating"]["cost"] / found["trials"][0]["cost"])
    assert ours["moves"] and (halved["changes_numbers"], halved["changes_checkpoints"]) == (
        True,
        False,
    )
    for one in advice.values():
        flags = shlex.split(one["flag"]) if one is not ours else []
        planned = data_of("plan", job[0], *flags)
        assert planned["objective_ms"] == pytest.approx(one["rating"]["cost"], rel=0.02), one[
            "name"
        ]
    page = (tmp_path / "advice.html").read_text()
    places = [
        page.index(part) for part in ('id="answer"', 'id="advice"', "<img", 'id="conditions"')
    ]
    assert places == sorted(places)


def test_the_other_commands_take_a_log(job, tmp_path):
    log, plan = job[0], tmp_path / "plan.json"
    shown = run("plan", log, "--previous", log, "--output", plan).stdout.split("\n")
    assert shown[0].startswith("The plan fits") and "the plan that runs now" in shown[0]
    assert not shown[1], "with --previous, no state is lost"
    now = data_of("verify", log)
    assert "--output-dtype fp32" in now["assumed"]
    assert "--output-dtype fp32" not in data_of("verify", log, "--output-dtype", "fp16")["assumed"]
    assert not data_of("verify", log, "--hbm", "3GiB", code=1)["valid"]
    old, new = data_of("compare", log, plan)["contenders"]
    assert new["cost"] <= old["cost"] == pytest.approx(now["cost"])
    assert data_of("size", log)["recommended"][0]["ranks"] == 1
    assert verify_plan(log).valid and not verify_plan(log, hbm_bytes=3 * 2**30).valid
    assert "runs on 4 ranks" in run("compare", log, "--ranks", 8).stderr
    assert "runs now" not in run("plan", log, "--ranks", 8).stdout
    assert "can go only with a log" in run("explain", plan, "--ranks", 2).stderr


def test_a_flag_frees_the_tables_of_another_sharder_as_the_advice_says(job, tmp_path):
    text = (
        job[0].read_text().replace("EmbeddingBagCollectionSharder", "HomeGrownBagCollectionSharder")
    )
    (log := tmp_path / "job.log").write_text(text)
    kept, freed = (data_of("plan", log, *flags) for flags in ((), ("--no-keep-constraints",)))
    assert freed["objective_ms"] == pytest.approx(data_of("plan", job[0])["objective_ms"])
    assert freed["objective_ms"] < kept["objective_ms"]
    said = ["--no-keep-constraints" in str(one["assumed"]) for one in (kept, freed)]
    assert said == [True, False]


def test_a_flag_says_what_a_checkpoints_tables_run_as(tmp_path):
    def save(rank):
        model = Setting().sharded(dict.fromkeys("abcd", "table_wise") | {"e": "row_wise"})
        dcp.save(state_of(model), checkpoint_id=tmp_path)

    def verdict(*words):
        return verify_plan(tmp_path, setup=Setup(hbm="8GiB", runs_as=list(words)))

    on_ranks(2, save)
    told = verdict("a=fused", "fused_uvm", "b=cw", "c=dp", "tw")
    found = {t.name: f"{o.sharding_type}/{o.kernel}" for t, o, _ in result_of(told).choices()}
    assert found == {
        "a": "table_wise/fused",
        "b": "column_wise/fused_uvm",
        "c": "data_parallel/dense",
        "d": "table_wise/fused_uvm",
        "e": "row_wise/fused_uvm",
    }
    assert "--runs-as" in str(verdict().assumed) and "--runs-as" not in str(told.assumed)
    assert "--runs-as fused" in verdict("a=fused_uvm").assumed
    for word, message in {
        "e=tw": "contradicts",
        "grid": "contradicts",
        "x=tw": "no table 'x'",
        "a=": "not like",
    }.items():
        with pytest.raises(InvalidInputError, match=message):
            verdict(word)


def test_any_planners_rating_is_explained_and_drawn(job, tmp_path):
    planner = ILPShardingPlanner(topology(), BATCH, constraints=CONSTRAINTS)
    rating = planner.evaluate(job[1], logged_model(), sharders())
    assert rating.costliest_tables[0].table == "ec.history"
    assert sum(rating.fullest_rank.bytes_by_purpose.values()) == rating.fullest_rank.used_bytes
    assert any(
        one.name.startswith("lifting the constraints") for one in explain_plan(rating).advice
    )
    save_report(rating, tmp_path / "stock.html")
    assert "ec.history (row_wise/fused)" in (tmp_path / "stock.html").read_text()


def test_a_plan_that_nothing_improves_gets_no_advice(tmp_path):
    (tables := tmp_path / "tables.csv").write_text("name,rows,dim,dtype\nonly,1000,4,fp16\n")
    run("plan", tables, "--ranks", 1, "--hbm", "8GiB", "--output", tmp_path / "plan.json")
    assert "Nothing that was tried gains over 2%." in run("explain", tmp_path / "plan.json").stdout


def test_size_recommends_the_cheapest_cluster_that_meets_the_target(tmp_path):
    (tables := tmp_path / "tables.csv").write_text("name,rows,dim\nuser,1M,64\n")
    flags = "size", tables, "--device", "a100-80gb,h100", "--price", "a100-80gb=1.5,h100=2.5"
    found = data_of(*flags, "--dense-ms", 40, "--samples-per-second", "60,000")
    # A rank trains a little under 512 / 40 ms = 12,800 samples a second.
    bought = [(one["device"], one["ranks"], one["price_per_hour"]) for one in found["recommended"]]
    assert bought == [("a100-80gb", 5, 7.5), ("h100", 5, 12.5)]
    assert all(one["step_ms"] for one in found["recommended"])
    missed = run(*flags, "--ranks", 2, "--samples-per-second", "1e12").stdout
    assert missed.startswith("No size was found to reach") and "as an upper limit" in missed
