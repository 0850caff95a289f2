"""`demo`, which plans the bundled tables of MLPerf's DLRM-v2 and DLRMv4."""

import warnings
from dataclasses import replace
from importlib import resources

from ilp_planner.analysis.solving import solve
from ilp_planner.commands.compare import compare_planners
from ilp_planner.commands.parsing import read_flags
from ilp_planner.commands.settings import DEFAULT_GOALS, Goals, Setup
from ilp_planner.commands.workload import load_workload, reporting_any_failure
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.files.saved import load_problem
from ilp_planner.files.tablelist import TableSpec, read_tables
from ilp_planner.problem.errors import PlanningWarning, warn
from ilp_planner.problem.rating import Comparison, rate_result
from ilp_planner.problem.result import cost_and_bound
from ilp_planner.solver.progress import ProgressCallback

_DATA = resources.files("ilp_planner.commands") / "data"
_SKEWED = "album_id", "artist_id"
DLRM_V2_CLUSTERS = {
    "dlrm_8x80": Setup(ranks=8, hbm="80GiB", batch_size=8192, optimizer="adagrad"),
    "dlrm_4x24": Setup(ranks=4, hbm="24GiB", batch_size=16384, optimizer="rowwise_adagrad"),
    "dlrm_16x40": Setup(ranks=16, hbm="40GiB", batch_size=4096, optimizer="adagrad"),
}
DLRM_V4_CLUSTERS = {
    f"dlrm_v4_{ranks}x288": Setup(
        ranks=ranks, hbm="288GiB", batch_size=1024, optimizer="rowwise_adagrad", index_dedup=True
    )
    for ranks in (8, 16, 32)
}


def demo(
    on_progress: ProgressCallback | None = None, *, profile: str | None = None
) -> dict[str, Comparison]:
    """Plans MLPerf's DLRM-v2 and DLRMv4 on three clusters each, with stock's planner and ours.

    Without TorchRec, it solves one of them from a problem that is priced already.
    """
    try:
        import ilp_planner.adapter  # noqa: F401
    except ImportError:
        problem = load_problem(str(_DATA / "dlrm_4x24.problem.json"))
        result = solve(problem, on_progress=on_progress, profile=profile)
        ours = rate_result("ilp-planner", result)
        return {
            "dlrm_4x24": Comparison(
                result.goal,
                cost_and_bound(result)[1],
                (ours,),
                conditions=assumption_rows(result.problem),
            )
        }
    found = {
        name: compare_planners(
            _bundled("dlrm_v2.csv"),
            replace(setup, profile=profile),
            DEFAULT_GOALS,
            on_progress=on_progress,
        )
        for name, setup in DLRM_V2_CLUSTERS.items()
    }
    for name, setup in DLRM_V4_CLUSTERS.items():
        found[name] = compare_on_dlrm_v4(
            replace(setup, profile=profile), DEFAULT_GOALS, on_progress
        )
    return found


def _bundled(name: str) -> list[TableSpec]:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", PlanningWarning)  # Its line of credit is left out.
        return read_tables(str(_DATA / name))


def title_of(name: str) -> str:
    setup = (DLRM_V2_CLUSTERS | DLRM_V4_CLUSTERS)[name]
    return (
        f"{name}: {'DLRM-v2' if name in DLRM_V2_CLUSTERS else 'DLRMv4'} on {setup.ranks} x "
        f"{setup.hbm}, batch {setup.batch_size}, {setup.optimizer}"
    ) + ", index dedup" * setup.index_dedup


def compare_on_dlrm_v4(
    setup: Setup, goals: Goals, on_progress: ProgressCallback | None = None
) -> Comparison:
    """Adds the two placements that its authors describe.

    They first had every table split by rows. When a rank ran out of memory, they split the two
    skewed tables by columns instead, over all ranks.
    """
    from ilp_planner.planning.stock import compare_with_stock

    tables = _bundled("dlrm_v4.csv")
    by_rows = [replace(t, sharding_types=("row_wise",), kernels=("fused",)) for t in tables]
    by_hand = [
        replace(t, sharding_types=("column_wise",), min_partition=t.dim // (setup.ranks or 1))
        if t.name in _SKEWED
        else t
        for t in by_rows
    ]
    ours, *others = (
        load_workload(some, read_flags(setup, goals), on_progress).request
        for some in (tables, by_rows, by_hand)
    )
    rivals = dict(zip(("all by rows", "its authors'"), others, strict=True))
    with reporting_any_failure():
        comparison, findings = compare_with_stock(ours, rivals)
    warn(*findings)
    return comparison
