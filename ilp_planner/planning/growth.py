"""Keeps a plan's layout for tables that have grown."""

from dataclasses import replace

from ilp_planner.adapter.price.variants import split_by_torchrec
from ilp_planner.problem.data import BUCKETS, LAYOUT_OF_TYPE, Option, Problem, Run
from ilp_planner.problem.diff import Shardings, TableSharding
from ilp_planner.problem.layouts import shard_boxes


def stretched(shardings: Shardings, problem: Problem) -> Shardings:
    """Cuts each table as before, on the same ranks, at the size that it has in the problem."""
    shapes = {(table.module, table.name): (table.rows, table.dim) for table in problem.tables}
    buckets = {(t.module, t.name): t.settings.get(BUCKETS) for t in problem.tables}
    return {
        key: _stretched(one, shapes.get(key), buckets.get(key), problem)
        for key, one in shardings.items()
    }


def _stretched(
    old: TableSharding, shape: tuple[int, int] | None, buckets: int | None, problem: Problem
) -> TableSharding:
    """A table stays as it was if it cannot be cut into as many shards."""
    kind, hosts = old.sharding_type, (len(problem.ranks), problem.ranks_per_host)
    if shape is None or old.shape in (None, shape) or kind not in LAYOUT_OF_TYPE:
        return old
    width = max(1, shape[1] // len({column for _, column in old.offsets}))
    runs = tuple(Run(*run) for run in split_by_torchrec(shape, hosts, kind, width, buckets=buckets))
    boxes = shard_boxes(Option(kind, old.kernel, LAYOUT_OF_TYPE[kind], runs), hosts[1])
    if len(boxes) != len(old.ranks):
        return old
    sizes, offsets = (tuple((box[i][0], box[i][1]) for box in boxes) for i in (0, 1))
    return replace(old, sizes=sizes, offsets=offsets)
