"""Reads and writes problem.json and plan.json. docs/reference/formats.md has their schemas."""

import dataclasses
import re
from dataclasses import dataclass
from typing import Any

from ilp_planner.files.claims import false_bound, is_status_true, trusted_bound
from ilp_planner.files.envelope import read_as, read_document, write_document
from ilp_planner.files.migration import FORMAT_VERSION, migrated
from ilp_planner.files.text import PathLike
from ilp_planner.problem.caches import stated_cache_factors
from ilp_planner.problem.checker import find_faults
from ilp_planner.problem.data import Placement, Plan, Problem, Run, check_size
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.job_record import JobRecord
from ilp_planner.problem.layouts import shard_boxes
from ilp_planner.problem.loads import RankLoad
from ilp_planner.problem.result import PlanResult, Progress, Status, TensorParallelStats, figures_of
from ilp_planner.wording import format_list

MAX_FILE_BYTES = 2**30
PROBLEM, PLAN = "ilp-planner-problem", "ilp-planner-plan"


@dataclass(frozen=True)
class SavedShard:
    placement: str
    sizes: tuple[int, int]
    offsets: tuple[int, int]


@dataclass(frozen=True)
class SavedTable:
    module: str
    name: str
    option: int
    sharding_type: str
    compute_kernel: str
    cache_load_factor: float | None
    shards: tuple[SavedShard, ...]


@dataclass(frozen=True)
class SavedPlan:
    """What a plan file states. Nothing in it has been checked yet."""

    problem: Problem
    tables: tuple[SavedTable, ...]
    status: Status
    max_rank_ms: float
    critical_path_ms: float
    lower_bound_ms: float | None
    lower_bound_bytes: int | None
    objective_ms: float | None
    objective_bytes: int | None
    reproducible: bool
    phase_seconds: dict[str, float]
    history: tuple[Progress, ...]
    goal: str
    gap: float
    peak_hbm_bytes: int
    moved_bytes: int
    search_space: str
    rank_loads: tuple[RankLoad, ...]
    tensor_parallel_stats: tuple[TensorParallelStats, ...]
    step_ms: float | None = None
    group_size: int | None = None
    job: JobRecord | None = None

    @property
    def figures(self) -> dict[str, Any]:
        return dict(vars(self))

    @property
    def plan(self) -> Plan:
        return tuple(
            Placement(table.option, tuple(_rank_of(shard.placement) for shard in table.shards))
            for table in self.tables
        )

    def misstatements(self) -> list[str]:
        """Lists the tables that the file describes differently from what its problem implies."""
        expected = saved_tables(self.problem, self.plan)
        return [
            f"table {table.full_name} is not listed as its option {saved.option} has it"
            for table, saved, right in zip(self.problem.tables, self.tables, expected, strict=True)
            if saved != right
        ]


def _rank_of(placement: str) -> int:
    found = re.fullmatch(r"rank:(\d{1,9})/[a-z]+(:\d+)?", placement)
    if not found:
        raise InvalidInputError(f"The placement {placement!r} is not like 'rank:3/cuda:3'.")
    return int(found[1])


def placement_of(problem: Problem, rank: int) -> str:
    local = rank % (problem.devices_per_node or problem.ranks_per_host)
    return f"rank:{rank}/{problem.device}" + ("" if problem.device == "cpu" else f":{local}")


def saved_tables(problem: Problem, plan: Plan) -> tuple[SavedTable, ...]:
    found, factors = [], stated_cache_factors(problem, plan)
    for table, at, factor in zip(problem.tables, plan, factors, strict=True):
        option = table.options[at.option]
        shards = tuple(
            SavedShard(placement_of(problem, rank), (size[0], size[1]), (offset[0], offset[1]))
            for rank, (size, offset) in zip(
                at.ranks, shard_boxes(option, problem.ranks_per_host), strict=True
            )
        )
        kind = option.sharding_type, option.kernel
        found.append(SavedTable(table.module, table.name, at.option, *kind, factor, shards))
    return tuple(found)


def result_fields(result: PlanResult) -> dict[str, Any]:
    """Returns the result as plain data, with the placed tables in place of the problem."""
    names = [f.name for f in dataclasses.fields(result) if f.name not in ("problem", "placements")]
    fields = {name: getattr(result, name) for name in names if name != "job" or result.job}
    tables = saved_tables(result.problem, result.placements)
    return {**fields, "group_size": len(result.problem.ranks), "tables": tables}


def _plain_problem(problem: Problem) -> dict[str, Any]:
    """Fields of options and runs that have their default are left out, to halve the file."""

    def brief(item: Any) -> dict[str, Any]:
        pairs = ((field, getattr(item, field.name)) for field in dataclasses.fields(item))
        return {field.name: value for field, value in pairs if value != field.default}

    def brief_run(run: Run) -> dict[str, Any]:
        return brief(run) | ({"step": brief(run.step)} if run.step else {})

    distinct = {id(table.options): table.options for table in problem.tables}
    options = {
        key: [{**brief(option), "runs": list(map(brief_run, option.runs))} for option in some]
        for key, some in distinct.items()
    }
    fields = {field.name: getattr(problem, field.name) for field in dataclasses.fields(problem)}
    return {
        **{name: value for name, value in fields.items() if value is not None},
        "tables": [{**brief(t), "options": options[id(t.options)]} for t in problem.tables],
    }


def _write(path: PathLike, kind: str, problem: Problem, fields: dict[str, Any]) -> None:
    write_document(path, kind, FORMAT_VERSION, {**fields, "problem": _plain_problem(problem)})


def save_problem(problem: Problem, path: PathLike) -> None:
    """Writes a priced problem, which `solve` can take without torch."""
    _write(path, PROBLEM, problem, {})


def save_plan(result: PlanResult, path: PathLike) -> None:
    """Writes the plan, its figures and its problem."""
    _write(path, PLAN, result.problem, result_fields(result))


def _read(path: PathLike, kinds: tuple[str, ...]) -> tuple[int, dict[str, Any]]:
    advice = "`ilp-planner plan` writes a plan with --output, and a problem with --export-problem."
    version, fields = read_document(path, kinds, FORMAT_VERSION, MAX_FILE_BYTES, advice)
    if isinstance(problem := fields.get("problem"), dict):
        lists = [problem.get(name) for name in ("tables", "ranks")]
        try:
            check_size(*(len(some) if isinstance(some, list) else 1 for some in lists))
        except InvalidInputError as error:
            raise InvalidInputError(f"{path}: {error}") from None
    return version, fields


def load_problem(path: PathLike) -> Problem:
    """Reads the problem from a problem file, or from a plan file, which holds one."""
    _, fields = _read(path, (PROBLEM, PLAN))
    return read_as(Problem, fields.get("problem"), path)


def read_plan(path: PathLike) -> SavedPlan:
    """Reads a plan file of any version, as the newest would have it."""
    version, fields = _read(path, (PLAN,))
    saved = read_as(SavedPlan, fields, path)
    changes = migrated(version, saved.figures, saved.problem, saved.plan)
    return dataclasses.replace(saved, **changes)


def load_plan(path: PathLike) -> PlanResult:
    """Reads a saved result. The plan is checked again, and its figures are computed afresh."""
    saved = read_plan(path)
    if faults := find_faults(saved.problem, saved.plan) or saved.misstatements():
        raise InvalidInputError(f"The plan in {path} is not valid: {format_list(faults, 5)}.")
    stated, result = saved.figures, figures_of(saved.problem, saved.plan)
    if fault := false_bound(stated, result):
        raise InvalidInputError(f"The plan in {path} is not valid: {fault}. Solve it again.")
    result = figures_of(saved.problem, saved.plan, trusted_bound(stated, result))
    return dataclasses.replace(
        result,
        status=saved.status if is_status_true(stated, result) else result.status,
        reproducible=saved.reproducible,
        phase_seconds=saved.phase_seconds,
        history=saved.history,
        job=saved.job,
    )
