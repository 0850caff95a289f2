"""The questions of someone who runs a job for months, and must say what to buy."""

import math

import pytest
import torch
from torch import nn
from torchrec import KeyedJaggedTensor

from ilp_planner import Goals, Setup, load_problem, size_cluster, verify_tables
from ilp_planner.files.tablelist import TableSpec
from tests.cli.test_commands import data_of, run
from tests.support.models import GIB, Model, bag, cluster, only, planner, sharders
from tests.support.samples import PLAN, TABLES

CLUSTER = ("--ranks", 4, "--ranks-per-host", 2, "--device", "h100", "--batch-size", 4096)
FLAGS = (*CLUSTER, "--hbm", "24GiB", "--optimizer", "adagrad", "--timeout", 5)
ROWS = {"rows": 20_000_000, "host": 8_000_000, "wide": 4_000_000, "whole": 3_000_000, "tiny": 900}
TYPES = dict(zip(ROWS, ("rw", "twrw", "cw", "tw", "dp"), strict=True))


def listed(path, times=1.0, pooling=3, **alone):
    lines = [
        f"{name},{math.floor(rows * alone.get(name, times))},{256 if name == 'wide' else 128},"
        f"{pooling},{TYPES[name]},fused|dense"
        for name, rows in ROWS.items()
    ]
    path.write_text("\n".join(["name,rows,dim,pooling,sharding_types,kernels", *lines]))
    return path


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    tables, plan = listed(folder / "tables.csv"), folder / "plan.json"
    return tables, plan, data_of("plan", tables, *FLAGS, "--profile", "auto", "--output", plan)


def test_the_same_tables_verify_at_the_figures_of_the_plan(saved):
    tables, plan, planned = saved
    found = data_of("verify", plan, "--tables", tables)
    for name in ("max_rank_ms", "critical_path_ms", "step_ms", "peak_hbm_bytes"):
        assert found[name] == pytest.approx(planned[name])
    assert found["conditions"] == planned["conditions"]


def test_the_growth_that_is_left_is_where_the_layout_stops_fitting(saved, tmp_path):
    tables, plan, _ = saved
    growth, grown = verify_tables(plan, tables).growth, tmp_path / "grown.csv"
    most, alone = 1 + growth.share, 1 + growth.by_table["ebc.host"]
    assert 1 < most < alone
    assert verify_tables(plan, listed(grown, 0.999 * most)).valid
    assert verify_tables(plan, listed(grown, host=0.999 * alone)).valid
    assert not verify_tables(plan, listed(grown, host=1.001 * alone)).valid
    shown = run("verify", plan, "--tables", listed(grown, 1.25 * most))
    assert shown.exit_code == 1 and f"{growth.limit} needs 20" in shown.stdout


def test_growth_ends_at_a_limit_on_peak_hbm(saved, tmp_path):
    tables, plan = saved[0], tmp_path / "plan.json"
    most = round(saved[2]["peak_hbm_bytes"] * 1.01)
    data_of("plan", tables, *FLAGS, "--limit", f"peak_hbm={most}B", "--output", plan)
    growth = verify_tables(plan, tables).growth
    assert "allowed HBM" in growth.limit
    for times, valid in ((0.999, True), (1.001, False)):
        grown = listed(tmp_path / "grown.csv", times * (1 + growth.share))
        assert verify_tables(plan, grown).valid == valid


def test_more_ids_are_reserved_for_as_a_new_plan_would(saved, tmp_path):
    busier = listed(tmp_path / "busier.csv", pooling=300)
    reserved = data_of("plan", busier, *FLAGS)["conditions"]["reserved"]
    assert verify_tables(saved[1], busier).conditions["reserved"] == reserved
    assert reserved != saved[2]["conditions"]["reserved"]


def test_tables_that_came_or_went_are_faults_and_an_old_file_needs_its_batch_size(saved):
    faults = verify_tables(saved[1], [TableSpec("new", 10, 8), TableSpec("tiny", 900, 128)]).faults
    assert {"table ebc.new is not in the plan", "the model has no table ebc.rows"} <= set(faults)
    assert "Give --batch-size" in data_of("verify", PLAN, "--tables", TABLES, code=2)["message"]


def test_evaluate_rates_a_layout_at_the_rows_that_its_tables_have_now():
    made = planner(cluster(2), {"a": only("row_wise")})
    plan, grown = made.plan(Model(ebc=[bag("a", 1000)]), sharders()), Model(ebc=[bag("a", 3001)])
    rated = made.evaluate(plan, grown, sharders())
    made.plan(grown, sharders())
    assert not rated.valid and "the plan is for (1000, 16)" in rated.faults[0]
    assert (rated.max_rank_ms, rated.peak_hbm_bytes) == (
        made.result.max_rank_ms,
        made.result.peak_hbm_bytes,
    )


def test_verify_takes_a_size_for_each_rank(saved):
    faults = data_of("verify", saved[1], "--hbm", "24GiB+24GiB+4GiB+30GB", code=1)["faults"]
    assert [fault.split(" needs")[0] for fault in faults] == ["rank 2"]
    assert "2 sizes" in data_of("verify", saved[1], "--hbm", "1GiB+1GiB", code=2)["message"]


def test_dtype_and_a_reserve_for_one_rank(saved):
    flags = "--dtype", "float16", "--reserve-rank", "1=2GiB", "--export-problem"
    half = data_of("plan", saved[0], *FLAGS, *flags, problem := saved[1].with_name("half.json"))
    weights = [sum(r["weight_bytes"] for r in one["rank_loads"]) for one in (half, saved[2])]
    assert 2 * weights[0] == weights[1]
    rooms = [rank.hbm_bytes for rank in load_problem(problem).ranks]
    assert [rooms[0] - room for room in rooms] == [0, 2 * GIB, 0, 0]
    refused = data_of("plan", saved[0], *FLAGS, "--reserve-rank", "4=1GiB", code=2)
    assert "names rank 4, and the ranks are 0 to 3" in refused["message"]


def test_plan_chooses_a_group_size(saved):
    flags = *CLUSTER, "--group-size", "auto", "--group-layout", "contiguous"
    found = data_of("plan", TABLES, *flags, "--sync-every", 10**6)
    assert [one["group_size"] for one in found["groups"]] == [1, 2, 4]
    assert (
        found["group_size"] == min(found["groups"], key=lambda one: one["cost"])["group_size"] < 4
    )
    assert saved[2]["group_size"] == 4
    assert (
        "need --group-size"
        in data_of("plan", TABLES, *CLUSTER, "--sync-every", 2, code=2)["message"]
    )


def test_size_compares_devices_in_samples_and_in_price(saved, tmp_path):
    devices = "--device", "l4", "--device", "H200", "--price", "l4=0.5", "--price", "h200=$4"
    devices += "--optimizer", "adagrad"
    found = data_of("size", saved[0], *devices, "--html", tmp_path / "size.html")
    assert [(one["device"], one["least"]) for one in found["sizes"][::2]] == [
        ("l4", 3),
        ("h200", 1),
    ]
    data_of("plan", saved[0], "--device", "l4", "--optimizer", "adagrad", "--ranks", 2, code=3)
    cost = found["sizes"][0]["costs"][0]
    assert cost["samples_per_second"] == pytest.approx(3 * 512 / cost["critical_path_ms"] * 1000)
    assert cost["price_per_billion"] == pytest.approx(1.5e9 / cost["samples_per_second"] / 3600)
    page = (tmp_path / "size.html").read_text()
    assert "139.8 GiB of HBM" in page and "512 samples a rank" in page
    refused = data_of("size", saved[0], "--device", "l4,h100", "--price", "3", code=2)
    assert "as --price l4=3" in refused["message"]


def test_the_largest_batch_is_where_plan_stops_finding_one(saved):
    flags = "--ranks", 2, "--hbm", "16GiB"
    size = data_of("size", saved[0], *flags, "--largest-batch")["sizes"][0]
    assert size["proved"]
    data_of("plan", saved[0], *flags, "--batch-size", size["most"])
    data_of("plan", saved[0], *flags, "--batch-size", math.ceil(size["most"] * 1.07), code=3)


def test_size_finds_where_plan_starts_to_meet_a_limit(tmp_path):
    (tables := tmp_path / "large.csv").write_text("name,rows,dim,pooling\na,50M,128,20")
    flags = "--hbm", "10GiB", "--ddr", "100GiB"
    free = data_of("size", tables, *flags)["sizes"]
    assert [size["least"] for size in free] == [3, 1]
    flags += "--limit", f"critical_path={1.5 * free[0]['costs'][0]['critical_path_ms']}ms"
    assert data_of("size", tables, *flags)["sizes"][1]["least"] == 3
    data_of("plan", tables, *flags, "--ranks", 2, code=3)


def test_devices_are_ranked_by_price_and_one_that_is_too_small_does_not_end_the_comparison():
    setup = Setup(device="l4,a100-80gb,h100", batch_size=2**17)
    prices = {"a100-80gb": 100.0, "h100": 1.0}
    with pytest.warns(UserWarning, match="^l4: "):
        found = size_cluster([TableSpec("a", 10**6, 16, pooling=(1500.0,))], setup, prices=prices)
    assert [size.fits for size in found.sizes[::2]] == [False, True, True]
    assert [one.device for one in found.recommended] == ["h100", "a100-80gb"]


class Wide(Model):
    """A table of 1 GiB, under a layer whose activations take more than that."""

    def __init__(self):
        super().__init__(ebc=[bag("a", 2**24, 16)])
        self.top = nn.Linear(16, 2**16, device="meta")

    def forward(self, features):
        return self.top(self.ebc(features).values()).sin().sum()


def traced():
    features = KeyedJaggedTensor(
        ["f_a"], torch.zeros(2, dtype=torch.long), lengths=torch.ones(2, dtype=torch.long)
    )
    return {"module": Wide(), "args": (features,), "constraints": {"a": only(kernels=["fused"])}}


def test_size_counts_traced_activations_as_plan_does(tmp_path):
    source, setup = f"{__name__}:traced", {"batch_size": 2048}
    least = size_cluster(source, Setup(ranks=1, **setup), Goals(timeout=5)).sizes[0].least
    assert least > 2 * GIB
    flags = "--ranks", 1, "--batch-size", 2048, "--timeout", 1, "--hbm"
    data_of("plan", source, *flags, f"{least}B", "--output", plan := tmp_path / "plan.json")
    refused = data_of("verify", plan, "--tables", source, "--batch-size", 4096, code=2)
    assert "cannot say what 4,096 needs" in refused["message"]
    data_of("plan", source, *flags, smaller := f"{least - GIB // 5}B", code=3)
    found = size_cluster(source, Setup(hbm=smaller, **setup), Goals(timeout=5))
    on_two = data_of("plan", source, *flags[2:], smaller, "--ranks", 2)["conditions"]["reserved"]
    size = found.sizes[0]
    assert found.conditions["reserved"] == on_two
    assert (size.least, size.proved) == (2, True) and size.costs[0].dense_ms > 0


def test_every_command_says_what_it_assumed(saved):
    plan = saved[1]
    for command in (("verify", plan), ("explain", plan, "tiny"), ("compare", plan, plan)):
        words = " ".join(run(*command).stdout.split())
        for part in ("4 x h100", "4,096 samples", "5 adagrad", "between hosts 50", "profile h100"):
            assert part in words
