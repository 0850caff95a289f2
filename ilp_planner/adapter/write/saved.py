"""Builds TorchRec's objects from a saved result alone, with no model at hand."""

from types import SimpleNamespace

import torch
from torch import nn
from torchrec.distributed.planner.enumerators import get_partition_by_type
from torchrec.distributed.planner.types import ShardingOption
from torchrec.distributed.types import ShardingPlan

from ilp_planner.adapter.read.tables import Constraints, constraint_for, names_of
from ilp_planner.adapter.table_settings import restore_settings
from ilp_planner.adapter.write.caches import keep_caches_apart
from ilp_planner.adapter.write.options import sharding_plan, to_shards
from ilp_planner.problem.caches import stated_cache_factors
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.result import PlanResult


def saved_options(result: PlanResult, constraints: Constraints) -> list[ShardingOption]:
    """Returns the chosen options, with stand-ins for the modules and weights that a file lacks."""
    problem, options = result.problem, []
    factors = stated_cache_factors(problem, result.placements)
    for (table, option, ranks), factor in zip(result.choices(), factors, strict=True):
        settings, names = (
            dict(table.settings),
            names_of(table.name, table.module, *table.other_paths),
        )
        try:
            if factor is not None:
                settings["cache_params"] = {
                    **settings.get("cache_params", {}),
                    "load_factor": factor,
                }
            restored = restore_settings(settings, constraint_for(constraints, names))
        except (TypeError, KeyError, AttributeError) as error:
            raise InvalidInputError(
                f"This TorchRec does not know the settings of table {table.full_name}: {error!r}."
            ) from None
        options.append(
            ShardingOption(
                name=table.name,
                tensor=torch.empty(table.rows, table.dim, device="meta"),
                module=(table.module, nn.Module()),
                input_lengths=[],
                batch_size=0,
                sharding_type=option.sharding_type,
                partition_by=get_partition_by_type(option.sharding_type),
                compute_kernel=option.kernel,
                shards=to_shards(option, problem.ranks_per_host, ranks),
                **restored,
            )
        )
    return keep_caches_apart(options, problem)


def saved_sharding_plan(result: PlanResult, constraints: Constraints) -> ShardingPlan:
    """TorchRec reads only two things of the topology here, so a stand-in serves for that too."""
    problem = result.problem
    local = problem.devices_per_node or problem.ranks_per_host
    topology = SimpleNamespace(compute_device=problem.device, local_world_size=local)
    return sharding_plan(saved_options(result, constraints), topology, problem)
