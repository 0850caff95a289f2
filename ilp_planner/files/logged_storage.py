"""Works out each logged table's dtype and optimizer from the storage that TorchRec counted for it.

That is its weights, a multiple of them for the optimizer's state, and its ids and outputs. How
those two are counted depends on the release and on the pipeline, but is the same for all tables of
a log. So each way is tried, and the one that explains the most tables is taken.
"""

from dataclasses import dataclass, replace
from itertools import product
from statistics import mode

import numpy as np

from ilp_planner.files.planner_logs import LoggedTable, PlannerLog
from ilp_planner.problem.arrays import Ints
from ilp_planner.problem.data import USUAL_RANKS_PER_HOST, is_virtual
from ilp_planner.wording import GIB

_ROUNDING_BYTES, _ROUNDING_IDS = 0.0005 * GIB, 0.0005
_ID_BYTES = 8
_ELEMENT_BYTES = {"fp32": 4, "fp16": 2}
_OPTIMIZERS = None, "rowwise_adagrad", "adagrad", "adam"
"""TorchRec counts no state for SGD or for `fused_params`, and one moment for most others."""
_KINDS = list(product(_ELEMENT_BYTES, _OPTIMIZERS))


@dataclass(frozen=True)
class Storage:
    """What a table's storage implies.

    Attributes:
        is_explained: Its figure fits these two. If it fits none, they are the commonest.
        is_certain: It fits no others. A small table's figure is rounded too much for that.
        l1_mib: The L1 cache of a virtual table on each rank, if TorchRec counted one.
    """

    dtype: str
    optimizer: str | None
    is_explained: bool
    is_certain: bool
    l1_mib: int | None = None


@dataclass(frozen=True)
class _Counting:
    """How a release and a pipeline count a step's buffers.

    Attributes:
        output_bytes: Of an element, or None for the table's own.
        skips_empty_bags: With under one id in a bag, only that share of the bags has an output.
    """

    id_copies: int
    output_bytes: int | None
    skips_empty_bags: bool


_COUNTINGS = [
    _Counting(copies, size, skips)
    for copies, size, skips in product((1, 2, 3), (None, 4, 2, 0), (True, False))
]


def storage_of(log: PlannerLog) -> list[Storage]:
    """A virtual table's figure has only its L1 cache, ids and outputs. It shows no dtype."""
    plain = tuple(table for table in log.tables if not is_virtual(table.kernel))
    found = _of_plain_tables(replace(log, tables=plain)) if plain else []
    usual, rest = mode([one.dtype for one in found] or ["fp32"]), iter(found)
    return [
        Storage(usual, None, True, False, _l1_mib(log, t)) if is_virtual(t.kernel) else next(rest)
        for t in log.tables
    ]


def _l1_mib(log: PlannerLog, table: LoggedTable) -> int | None:
    _, _, _, ids, _, outputs, _ = _figures(log, table, _Counting(1, None, True))
    cache_bytes = table.hbm_bytes - ids * _ID_BYTES - outputs * _ELEMENT_BYTES["fp32"]
    return max(0, round(cache_bytes / log.ranks / 2**20)) or None


def _of_plain_tables(log: PlannerLog) -> list[Storage]:
    fits = max((_fits(log, one) for one in _COUNTINGS), key=lambda some: some.any(axis=1).sum())
    sizes = np.array([_ELEMENT_BYTES[dtype] for dtype, _ in _KINDS])
    elements = np.array([float(table.rows * table.dim) for table in log.tables])

    def preferring(kind: int) -> Ints:
        """Of the kinds that fit a table, it takes this one, and then the commonest."""
        ranking = fits.sum(axis=0) + len(fits) * (np.arange(len(_KINDS)) == kind)
        return np.argmax((fits | ~fits.any(axis=1, keepdims=True)) * (1 + ranking), axis=1)

    def misfit(kind: int) -> tuple[bool, int]:
        total = elements @ sizes[preferring(kind)]
        is_off = bool(
            log.weight_bytes and abs(total - log.weight_bytes) > 2 * len(_KINDS) * _ROUNDING_BYTES
        )
        return is_off, -fits[:, kind].sum()

    chosen = preferring(min(range(len(_KINDS)), key=misfit))
    return [
        Storage(*_KINDS[int(kind)], bool(some.any()), some.sum() == 1)
        for kind, some in zip(chosen, fits, strict=True)
    ]


def _fits(log: PlannerLog, counting: _Counting) -> np.ndarray:
    """[table, kind] Whether the logged storage is within rounding of what TorchRec would count."""
    figures = np.array([_figures(log, table, counting) for table in log.tables]).T[:, :, None]
    logged, elements, dim, ids, fewest_outputs, most_outputs, slack = figures
    size = np.array([_ELEMENT_BYTES[dtype] for dtype, _ in _KINDS])
    moments = np.array([(0, 0, 1, 2)[_OPTIMIZERS.index(name)] for _, name in _KINDS])
    by_row = np.array([name == "rowwise_adagrad" for _, name in _KINDS])
    left = (
        logged
        - elements * size * (1 + moments + by_row / dim)
        - counting.id_copies * ids * _ID_BYTES
    )
    each = size if counting.output_bytes is None else counting.output_bytes
    return (fewest_outputs * each - slack <= left) & (left <= most_outputs * each + slack)


def _figures(log: PlannerLog, table: LoggedTable, counting: _Counting) -> tuple[float, ...]:
    """Returns the logged bytes, the weights, the dim, the ids, a range of outputs, and slack."""
    kind, elements = table.sharding_type, float(table.rows * table.dim)
    if "uvm" in table.kernel:  # Its DDR has the weights and the state, and nothing else.
        return table.ddr_bytes, elements, table.dim, 0, 0, 0, _ROUNDING_BYTES
    blocks, host = (
        table.dim // table.width,
        log.ranks_per_host or min(log.ranks, USUAL_RANKS_PER_HOST),
    )
    row_shards = {"row_wise": log.ranks, "table_row_wise": host, "grid_shard": host}.get(kind, 1)
    samples = (table.batch_size or log.batch_size) * log.ranks
    if not table.is_pooled:
        fewest = most = table.ids * table.dim
    elif counting.skips_empty_bags:  # Only the sum of the features' ids is logged.
        fewest, most = (
            row_shards * table.dim * min(table.ids, n)
            for n in (table.bags / table.features, table.bags)
        )
    else:
        fewest = most = row_shards * table.dim * table.bags
    is_by_ids = not table.is_pooled or (counting.skips_empty_bags and table.ids < table.bags)
    by_rounded_ids = (
        _ROUNDING_IDS * samples * (3 * blocks * _ID_BYTES + is_by_ids * 4 * row_shards * table.dim)
    )
    return (
        table.hbm_bytes + table.ddr_bytes,
        elements * (log.ranks if kind == "data_parallel" else 1),
        table.dim,
        samples * table.ids * blocks,
        samples * fewest,
        samples * most,
        _ROUNDING_BYTES + by_rounded_ids,
    )
