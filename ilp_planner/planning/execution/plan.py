"""An execution plan as data: what each rank holds, and what the plan saves."""

from dataclasses import dataclass, field
from typing import Any

from torchrec.distributed.types import ShardingPlan

from ilp_planner.memory.recomputing import DenseOption
from ilp_planner.planning.execution import advice
from ilp_planner.problem.data import device_tier
from ilp_planner.problem.layouts import shard_boxes
from ilp_planner.problem.loads import bytes_by_purpose
from ilp_planner.problem.result import PlanResult
from ilp_planner.wording import format_bytes, format_list, format_rows


@dataclass(frozen=True)
class PlacedShard:
    table: str
    sharding_type: str
    kernel: str
    sizes: list[int]
    offsets: list[int]


@dataclass(frozen=True)
class Partition:
    """What one rank holds. `bytes_by_purpose` is of its device, with the unused `margin`."""

    rank: int
    shards: list[PlacedShard]
    bytes_by_tier: dict[str, int]
    bytes_by_purpose: dict[str, int]


@dataclass(frozen=True, repr=False)
class ModelExecutionPlan:
    """A sharding plan, with the dense model's memory and time beside it. All are estimates.

    Attributes:
        result: It covers the tables alone.
        partitions: For each rank, its shards, and its bytes by tier and by purpose.
        checkpoint_points: For `apply_checkpoints`. The plan fits only if they are applied.
        memory_savings: The device bytes that sharding, offloading and checkpointing each save, on
            the rank where each saves most.
        estimated_peak_memory_mb: Of the fullest rank, in units of 2^20 bytes, without the margin.
        recommended_batch_size: The best of `batch_trials`, where each doubling must gain 5%. The
            plan is for `batch_size`. It says nothing of how well the model then learns.
        optimization_recommendations: fp16 for a named table, row-wise Adagrad, or one more host,
            each with its gain from solving again.
        untried: The batch sizes and the changes that the timeout left no time for.
        step_ms: The tables' time and the dense model's, one after the other.
    """

    plan: ShardingPlan
    result: PlanResult
    partitions: list[Partition]
    checkpoint_points: list[str]
    memory_savings: dict[str, int]
    estimated_peak_memory_mb: float
    batch_size: int
    step_ms: float
    recommended_batch_size: int
    batch_trials: list[advice.BatchTrial]
    optimization_recommendations: list[advice.Recommendation]
    untried: list[str] = field(default_factory=list)
    dense_assumptions: str = ""

    def summary(self) -> dict[str, Any]:
        """Returns every field but `plan` and `result`."""
        return {name: value for name, value in vars(self).items() if name not in ("plan", "result")}

    def summary_rows(self) -> dict[str, str]:
        peak = format_bytes(self.estimated_peak_memory_mb * 2**20)
        tried = format_list((trial.batch_size for trial in self.batch_trials), 12)
        return {
            "whole step": f"{self.step_ms:.3f} ms with the dense model, at batch {self.batch_size}",
            "dense model": self.dense_assumptions,
            "peak memory": f"{peak} on the fullest rank",
            "recompute": format_list(self.checkpoint_points) or "nothing",
            "saved": ", ".join(
                f"{format_bytes(size)} by {how}" for how, size in self.memory_savings.items()
            ),
            "best batch": f"{self.recommended_batch_size} a rank, of {tried}",
            **{
                f"advice {n}": str(one)
                for n, one in enumerate(self.optimization_recommendations, 1)
            },
            **({"no time for": format_list(self.untried)} if self.untried else {}),
        }

    def __repr__(self) -> str:
        return format_rows("Execution plan (estimated, not measured)", self.summary_rows())


def partitions_of(result: PlanResult, dense: DenseOption, extras: list[int]) -> list[Partition]:
    problem = result.problem
    shards: list[list[PlacedShard]] = [[] for _ in problem.ranks]
    for table, option, ranks in result.choices():
        for rank, box in zip(ranks, shard_boxes(option, problem.ranks_per_host), strict=True):
            shards[rank].append(
                PlacedShard(table.full_name, option.sharding_type, option.kernel, *box)
            )
    tables, partitions = bytes_by_purpose(problem, result.placements), []
    for load, extra in zip(result.rank_loads, extras, strict=True):
        purposes = {name: sizes[load.rank] for name, sizes in tables.items()}
        margin = purposes.pop("reserved") - dense.size - extra
        tiers = {"hbm": load.hbm_bytes, "ddr": load.ddr_bytes, "ssd": load.ssd_bytes}
        tiers[device_tier(problem.device)] += dense.size + extra + purposes["own_batch"]
        purposes |= {**dense.bytes_by_purpose, "extra": extra, "margin": margin}
        partitions.append(Partition(load.rank, shards[load.rank], tiers, purposes))
    return partitions


def table_savings(result: PlanResult) -> dict[str, int]:
    """Returns the weights that the fullest rank lacks, and the most that a rank offloads."""
    held = [load.weight_bytes for load in result.rank_loads]
    resident = bytes_by_purpose(result.problem, result.placements)["table_weights"]
    return {
        "sharding": sum(table.weight_bytes for table in result.problem.tables) - max(held),
        "offloading": max(whole - kept for whole, kept in zip(held, resident, strict=True)),
    }
