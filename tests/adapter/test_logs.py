"""A job's log and its checkpoint give the tables and the plan that ran."""

import pytest
import torch.distributed.checkpoint as dcp

from ilp_planner import ILPShardingPlanner, InvalidInputError, Setup, explain_plan
from ilp_planner.commands.running import rate_job
from ilp_planner.commands.settings import DEFAULT_GOALS
from ilp_planner.files.running import read_running_job
from ilp_planner.problem.diff import shardings_of
from tests.support import jobs
from tests.support.gloo import on_ranks
from tests.support.logs import BATCH, CONSTRAINTS, logged_model, stock_log, topology
from tests.support.models import GIB, sharders


@pytest.fixture(scope="module")
def logged():
    return stock_log(logged_model(), topology())


@pytest.fixture
def read(tmp_path):
    def job_in(text, encoding="utf-8"):
        (tmp_path / "job.log").write_bytes(text.encode(encoding))
        return read_running_job(tmp_path / "job.log")

    return job_in


def test_a_log_gives_the_tables_the_cluster_and_the_plan(logged, read):
    text, plan = logged
    job = read(text)
    found = {t.name: (t.rows, t.dim, t.pooling, t.mode, t.dtype, t.optimizer) for t in job.tables}
    assert found.pop("tiny")[:2] == (100, 16)
    assert found == {
        "rows": (20_000_000, 64, (30,), "sum", "fp32", "rowwise_adagrad"),
        "wide": (1_000_000, 256, (2, 2), "sum", "fp32", "adam"),
        "host": (3_000_000, 128, (1,), "sum", "fp32", "adagrad"),
        "small": (4_000_000, 128, (10,), "sum", "fp16", None),
        "history": (5_000_000, 64, (20,), "sequence", "fp32", None),
    }
    assert (job.ranks, job.ranks_per_host, job.batch_size, job.reserve.share) == (4, 2, BATCH, 0.15)
    assert job.hbm_bytes == pytest.approx(16 * GIB, rel=1e-3)
    for key, ran in shardings_of(plan).items():
        own = job.shardings[key]
        assert (own.sharding_type, own.kernel, own.sizes) == (
            ran.sharding_type,
            ran.kernel,
            ran.sizes,
        )
        assert sorted(own.ranks) == sorted(ran.ranks)


def test_a_logged_plan_is_priced_as_it_is_from_the_model(logged, read):
    planner = ILPShardingPlanner(topology(), BATCH, constraints=CONSTRAINTS)
    real = planner.evaluate(logged[1], logged_model(), sharders())
    rating = rate_job(read(logged[0]), Setup(), DEFAULT_GOALS).rating
    assert rating.critical_path_ms == pytest.approx(real.critical_path_ms, rel=0.01)
    assert rating.peak_hbm_bytes == pytest.approx(real.peak_hbm_bytes, rel=0.01)


def test_prefixes_other_lines_other_ranks_and_earlier_plans_change_nothing(logged, read):
    lines, clean = logged[0].splitlines(), read(logged[0])
    earlier = stock_log(logged_model(), topology(32))[0]
    noisy = "".join(
        f"\x1b[32m[rank{rank}]:I1231 0:{n} stats.py:7] #{n} {line}\x1b[0m\r\nloss # 0.{n}\r\n"
        for n, line in enumerate(lines)
        for rank in (0, 1)
    )
    assert read(f"starting\n{earlier}{noisy}done") == clean
    assert read(logged[0], "utf-16") == clean


def test_a_log_that_lacks_any_part_is_refused_or_reads_the_same(logged, read):
    lines, clean, refused = logged[0].splitlines(True), read(logged[0]), 0
    rows = [n for n, line in enumerate(lines) if " ebc." in line and "pooled" in line]
    damaged = [lines[:end] for end in range(2, len(lines))] + [lines[rows[0] :]]
    for some in damaged + [lines[:n] + lines[n + 1 :] for n in rows]:
        try:
            assert read("".join(some)) == clean
        except InvalidInputError as error:
            refused += "Give the whole log" in str(error)
    assert len(rows) == 5 and refused > rows[-1]


def test_a_job_whose_planner_failed_is_told_what_would_fit(read):
    text, plan = stock_log(logged_model(), topology(3.5))
    job = read(text)
    assert plan is None and job.shardings is None and len(job.tables) == 6
    found = explain_plan(job.path)
    assert found.advice and all(one.rating.valid for one in found.advice)


def test_a_checkpoint_gives_shapes_state_and_shards(tmp_path):
    setting = jobs.Setting(sequences={"s": 30})
    kinds = {"a": "row_wise", "b": "table_wise", "c": "halves", "s": "row_wise"}
    kinds |= {"d": "table_wise", "e": "table_wise"}

    def job(rank):
        model = setting.sharded(kinds)
        dcp.save(jobs.state_of(model), checkpoint_id=tmp_path)
        return shardings_of(model.plan)

    ran, found = on_ranks(2, job)[0], read_running_job(tmp_path)
    assert {t.name: t.rows for t in found.tables} == setting.rows | setting.sequences
    assert {(t.dtype, t.optimizer) for t in found.tables} == {("fp32", "rowwise_adagrad")}
    assert [t.name for t in found.tables if t.mode == "sequence"] == ["s"]
    shards = [
        {key[1]: (one.sharding_type, one.ranks, one.sizes) for key, one in some.items()}
        for some in (ran, found.shardings)
    ]
    assert shards[0] == shards[1]
