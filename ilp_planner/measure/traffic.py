"""Measures each table's traffic from sample batches."""

from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

import torch.distributed as dist
from torch import nn

from ilp_planner.measure.scan import Scan, scan_batches
from ilp_planner.problem.data import MAX_RANKS, USUAL_RANKS_PER_HOST
from ilp_planner.problem.errors import warn
from ilp_planner.problem.matching import full_name
from ilp_planner.problem.traffic import TableTraffic
from ilp_planner.problem.validation import require_whole
from ilp_planner.wording import format_list


def traffic_from_batches(
    model: nn.Module, batches: Iterable[Any], *, world_size: int | None = None
) -> dict[str, TableTraffic]:
    """Returns each table's traffic, for the planner's `traffic`. It reads each batch once.

    The distinct share is counted in parts of a batch and in runs of up to 1,024 batches, and is
    continued beyond those by a power law. Tests hold it within 10% from a quarter of the sample's
    batch to 32 times it. A table takes about 250 KiB, however many batches there are.

    The key is a table's name, or `path.name` where two tables of one name differ. If a batch's
    tensors differ in their samples, the fewest count as its size, with a warning.

    Args:
        model: The unsharded model. It may be on the meta device.
        batches: One rank's batches, as training would draw them and of any size. Each is a
            `KeyedJaggedTensor`, or an object that holds some.
        world_size: The ranks that `row_skew` is shown for. The default is the job's, or else 8.
            Prices go by `row_shares`, which hold for any number.
    """
    job_size = dist.get_world_size() if dist.is_initialized() else 1
    if world_size is None:
        world_size = job_size if job_size > 1 else USUAL_RANKS_PER_HOST
    require_whole("world_size", world_size, 1, MAX_RANKS + 1)
    scan = scan_batches(model, batches)
    warn(*doubts_of_scan(scan))
    return traffic_in(scan, world_size)


def traffic_in(scan: Scan, world_size: int) -> dict[str, TableTraffic]:
    traffic = {
        counted: replace(
            counted.ids.traffic(world_size),
            variable_batches=any(feature.is_variable for feature in counted.features),
            int64_lengths=all(feature.has_int64_lengths for feature in counted.features),
        )
        for counted in scan.tables.values()
    }
    # A table goes under its full name only if another with its name has other traffic.
    users = Counter(counted.name for counted in traffic)
    return {
        full_name(key) if users[counted.name] > 1 else counted.name: traffic[counted]
        for key, counted in scan.tables.items()
    }


def doubts_of_scan(scan: Scan) -> Iterator[str]:
    if unlike := scan.unlike_sizes:
        yield (
            f"A batch has KeyedJaggedTensors of {format_list(unlike)} samples, and its size is "
            f"taken to be {unlike[0]}. Give the planner its batch size in those terms. A pooled "
            "table with several bags for each sample also needs num_poolings in its constraint."
        )
    if strays := [one.name for one in dict.fromkeys(scan.tables.values()) if one.ids.has_strays]:
        yield (
            f"Some ids are outside the rows of {format_list(strays)}, and count as evenly spread. "
            "Give the ids as the tables get them, after any hashing."
        )
