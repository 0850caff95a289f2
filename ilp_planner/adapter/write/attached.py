"""Keeps with a `ShardingPlan` the profile that it was made for, and what `shard_model` inherited.

Both are kept as JSON, so that a pickled plan still opens where this package is missing.
"""

import msgspec
from torchrec.distributed.types import ShardingPlan

from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.envelope import to_json
from ilp_planner.problem.job_record import Inherited

_ATTRIBUTE, _INHERITED = "_ilp_planner_profile", "_ilp_planner_inherited"


def attach_profile(plan: ShardingPlan, profile: MachineProfile | None) -> None:
    if profile is not None:
        setattr(plan, _ATTRIBUTE, to_json(profile))


def attached_profile(plan: object) -> MachineProfile | None:
    data = getattr(plan, _ATTRIBUTE, None)
    return None if data is None else msgspec.json.decode(data, type=MachineProfile)


def attach_inherited(plan: ShardingPlan, inherited: Inherited) -> None:
    setattr(plan, _INHERITED, to_json(inherited))


def attached_inherited(plan: object) -> Inherited | None:
    """Returns None for a plan that `shard_model` did not run."""
    data = getattr(plan, _INHERITED, None)
    return None if data is None else msgspec.json.decode(data, type=Inherited)
