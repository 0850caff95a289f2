"""Where an option's layout lets its shards go, and which part of the table each shard holds."""

from ilp_planner.problem.data import Option, Problem

COLUMN_LAYOUTS = ("any_ranks", "one_host")
"""In these layouts each shard has whole rows, and is placed on its own."""


def needs_distinct_ranks(problem: Problem, option: Option) -> bool:
    asked = option.distinct_ranks or problem.rules.distinct_column_ranks
    return asked and option.layout in COLUMN_LAYOUTS


def layout_fault(problem: Problem, option: Option, ranks: tuple[int, ...]) -> str | None:
    """Says what the option's layout asks for, if these ranks do not give it."""
    host = problem.ranks_per_host
    if option.layout == "every_rank":
        return None if ranks == tuple(range(len(problem.ranks))) else "shard i on rank i"
    if option.layout == "whole_hosts":
        firsts = [rank - rank % host for rank in ranks[::host]]
        whole = tuple(first + i for first in firsts for i in range(host))
        return None if ranks == whole else "whole hosts, in rank order"
    if option.layout == "one_host" and len({rank // host for rank in ranks}) > 1:
        return "one host"
    repeats = needs_distinct_ranks(problem, option) and len(set(ranks)) < len(ranks)
    return "distinct ranks" if repeats else None


def shard_boxes(option: Option, ranks_per_host: int) -> list[tuple[list[int], list[int]]]:
    """Returns each shard's size as [rows, columns], and its offset as [first row, first column]."""
    block = {"every_rank": option.shard_count, "whole_hosts": ranks_per_host}.get(option.layout, 1)
    boxes, row, column = [], 0, 0
    for index, run in enumerate(option.shards(), start=1):
        boxes.append(([run.rows, run.columns], [row, column]))
        if option.sharding_type != "data_parallel":
            row, column = (row + run.rows, column) if index % block else (0, column + run.columns)
    return boxes


def rows_in_buckets(rows: int, buckets: int | None, ranks: int) -> list[tuple[int, int]]:
    """Returns runs of row shards, each as a number of ranks and the rows that each of them has.

    The first ranks get one bucket more than the others. Without buckets, each but the last ranks
    gets a block of ceil(rows / ranks).
    """
    if buckets:
        (each, more), size = divmod(buckets, ranks), rows // buckets
        runs = [(more, (each + 1) * size), (ranks - more, each * size)]
    else:
        block = -(-rows // ranks)
        full, rest = divmod(rows, block)
        runs = [(full, block), (int(rest > 0), rest), (ranks - full - (rest > 0), 0)]
    return [(count, size) for count, size in runs if count]
