"""Checks a saved plan again, as saved or on other devices."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from ilp_planner.analysis.growth import Growth
from ilp_planner.analysis.repricing import repriced
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.files.claims import false_claims
from ilp_planner.files.profiles import ProfileLike
from ilp_planner.files.saved import read_plan
from ilp_planner.files.text import PathLike
from ilp_planner.problem.checker import find_faults, find_malformed
from ilp_planner.problem.data import Plan, Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.loads import PlanLoads
from ilp_planner.problem.priced_for import recomputed_in
from ilp_planner.problem.rating import Rating, rating_of
from ilp_planner.problem.result import figures_of
from ilp_planner.problem.variations import on_devices

Sizes = int | Sequence[int] | None
"""Each device's whole memory: one size for all ranks of the job, or one for each."""


@dataclass(frozen=True)
class Verdict(Rating):
    """A saved plan's rating.

    Attributes:
        conditions: All that the figures rest on, in words, under labels.
        growth: How much the tables may still grow, if they were priced again.
        sync_ms: A step's share of the time to synchronise sharding groups, if there are any.
        recomputed: The submodules that the model must recompute, for the plan to fit.
        assumed: What a log or a checkpoint lacks, written as flags.
    """

    conditions: Mapping[str, str] = field(default_factory=dict)
    growth: Growth | None = None
    sync_ms: float = 0.0
    recomputed: tuple[str, ...] = ()
    assumed: tuple[str, ...] = ()

    def __str__(self) -> str:
        caveat = self.conditions.get("memory")
        return super().__str__() + (f"\nMemory is {caveat}" if caveat else "")


def verify_file(path: PathLike, sizes: Mapping[str, Sizes], profile: ProfileLike | None) -> Verdict:
    """`sizes` has those that replace the plan's, by tier."""
    saved = read_plan(path)
    problem = on_job_devices(saved.problem, **sizes)
    if malformed := find_malformed(problem, saved.plan):
        return rating_of(problem, None, malformed).extended(Verdict)
    problem = repriced(problem, profile, (table.compute_kernel for table in saved.tables))
    faults = find_faults(problem, saved.plan) + saved.misstatements()
    faults += false_claims(saved.figures, figures_of(saved.problem, saved.plan))
    rating = rating_of(problem, saved.plan, faults)
    return verdict_of(rating, problem, saved.plan)


def verdict_of(rating: Rating, problem: Problem, plan: Plan) -> Verdict:
    return rating.extended(
        Verdict,
        conditions=assumption_rows(problem),
        sync_ms=PlanLoads(problem, plan).sync_ms(),
        recomputed=recomputed_in(problem),
    )


def on_job_devices(problem: Problem, **totals: Sizes) -> Problem:
    """With sharding groups, each rank of the problem gets the least of its copies' sizes."""
    replicas = problem.replicas
    members = replicas.members if replicas else np.arange(len(problem.ranks))[None]
    for tier, sizes in totals.items():
        if isinstance(sizes, Sequence):
            if len(sizes) not in (1, members.size):
                raise InvalidInputError(
                    f"--{tier} has {len(sizes)} sizes, and the plan is for {members.size} ranks. "
                    "Give one size for all, or one for each."
                )
            totals[tier] = np.broadcast_to(sizes, members.size)[members].min(0).tolist()
    return on_devices(problem, **totals)
