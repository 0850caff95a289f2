"""The cluster, the workload and the goals of a job that is planned offline."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ilp_planner.costs.devices import DEVICES, Device, device_named
from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.profiles import as_profile
from ilp_planner.files.running import Reserve, RunningJob
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.rules.placement import PlacementRules
from ilp_planner.problem.settings import SearchSpace, SolverOptions
from ilp_planner.wording import format_list


@dataclass(frozen=True, kw_only=True)
class JobSpec:
    """What `Setup` and `Goals` say. Whatever is None or empty was not given.

    Attributes:
        hbm_bytes: One size for all ranks, or one for each.
        bandwidths: In bytes a second, under their names in `BANDWIDTHS`.
        reserve, rank_reserves: The share of HBM kept from the tables, and more bytes by rank.
        profile: A file, a preset, `auto` or `none`.
        distinct_shares: By a table's name, or under "" for all that have none.
        goal_changes: The fields of `Objective` that were given.
        earlier: The problem of the `previous` plan, if its settings are kept.
        poolings, live_rows: Like `distinct_shares`. They replace the tables' own.
        runs_as: A table's name, or "" for all, with its sharding type or kernel in the running job.
        running: The job whose log or checkpoint gives the tables.
        before: The job whose log or checkpoint is `previous`, if its settings are kept.
        logged_reserve: Either job's, unless `--reserve` replaces it.
    """

    ranks: int | None = None
    ranks_per_host: int | None = None
    device: Device | None = None
    hbm_bytes: tuple[int, ...] = ()
    ddr_bytes: int | None = None
    ssd_bytes: int | None = None
    bandwidths: Mapping[str, float] = field(default_factory=dict)
    reserve: float | None = None
    rank_reserves: Mapping[int, int] = field(default_factory=dict)
    ascend_range: bool = True
    profile: str | None = None

    batch_size: int | None = None
    optimizer: str | None = None
    dense_optimizer: str | None = None
    dtype: str | None = None
    distinct_shares: Mapping[str, float] = field(default_factory=dict)
    index_dedup: bool = False
    poolings: Mapping[str, float] = field(default_factory=dict)
    mean_pooling: bool = False
    inference: bool = False
    live_rows: Mapping[str, float] = field(default_factory=dict)
    output_dtype: str | None = None
    collectives_dtype: str | None = None

    rules: PlacementRules = field(default_factory=PlacementRules)
    space: SearchSpace = field(default_factory=SearchSpace)
    keep_training: bool | None = None
    keep_constraints: bool = True
    runs_as: tuple[tuple[str, str], ...] = ()
    previous: str | None = None
    keep_checkpoints: bool = True
    earlier: Problem | None = None
    running: RunningJob | None = None
    before: RunningJob | None = None
    logged_reserve: Reserve | None = None

    goal_changes: Mapping[str, Any] = field(default_factory=dict)
    solver: SolverOptions = field(default_factory=SolverOptions)
    timeout_seconds: float | None = None

    @property
    def preset(self) -> Device:
        """The device that was named, or else one with TorchRec's defaults."""
        return self.device or device_named("cuda")


def check_cluster(spec: JobSpec) -> None:
    """Refuses a job whose ranks or memory are missing, or do not go together."""
    if spec.ranks is None:
        raise InvalidInputError(
            "Give --ranks, the number of devices. `size` finds how many are needed."
        )
    if not (spec.hbm_bytes or spec.preset.hbm_bytes or spec.preset.kind == "cpu"):
        raise InvalidInputError(
            "Give each device's memory, as --hbm 40GiB or --device a100-40gb, or --device cpu."
        )
    if spec.inference and spec.ranks > (host := spec.ranks_per_host or spec.preset.ranks_per_host):
        raise InvalidInputError(
            f"One process serves a copy of the model, so its {spec.ranks} ranks must be on one "
            f"host, which has {host}. Give fewer --ranks, or a larger --ranks-per-host."
        )
    if len(spec.hbm_bytes) not in (0, 1, spec.ranks):
        raise InvalidInputError(f"--hbm has {len(spec.hbm_bytes)} sizes for {spec.ranks} ranks.")
    if (last := max(spec.rank_reserves, default=0)) >= spec.ranks:
        raise InvalidInputError(
            f"--reserve-rank names rank {last}, and the ranks are 0 to {spec.ranks - 1}."
        )


def profile_of(spec: JobSpec) -> MachineProfile | None:
    if spec.profile == "none":
        return None
    if spec.profile != "auto":
        return as_profile(spec.profile)
    if spec.preset.profile is None:
        known = format_list(name for name, one in DEVICES.items() if one.profile)
        raise InvalidInputError(
            f"--profile auto takes the device's preset, and {spec.preset.name} has none. Give "
            f"--device as one of {known}, or a profile from `ilp-planner calibrate`."
        )
    return as_profile(spec.preset.profile)
