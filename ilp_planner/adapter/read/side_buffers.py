"""The buffers that managed collision and pruning keep beside a table, and shard with its rows."""

from dataclasses import dataclass

from ilp_planner.adapter import compat
from ilp_planner.adapter.read.tables import TableFacts

_PRUNING_BYTES = 12
"""Each row of the unpruned table has an address in int64, and its use in fp32."""
_HISTORY_BYTES = 8 * 1.25
"""Each id since the last eviction is kept in int64, with a quarter to spare."""


@dataclass(frozen=True)
class SideBuffers:
    """The bytes for each row of a shard, and for each id that it gets in a step."""

    row_bytes: float = 0.0
    id_bytes: float = 0.0


NO_SIDE_BUFFERS = SideBuffers()


def side_buffers(table: TableFacts) -> SideBuffers:
    rows = table.weight.shape[0]
    unpruned = compat.unpruned_rows(table.module).get(table.name, rows)
    if (remapper := compat.collision_modules(table.module).get(table.name)) is None:
        return SideBuffers(_PRUNING_BYTES * unpruned / rows if unpruned != rows else 0.0)
    held = (*remapper.parameters(), *remapper.buffers())
    by_row = sum(one.numel() * one.element_size() for one in held if one.shape[:1] == (rows,))
    return SideBuffers(by_row / rows, _HISTORY_BYTES * compat.history_length(remapper))


def id_ranges(module: object) -> dict[str, int]:
    """Returns the range of the raw ids, for each of the module's tables that remaps them.

    Row shards split that range, and not the rows. A range of 0 has no end.
    """
    remapped = {name: one.input_size() for name, one in compat.collision_modules(module).items()}
    return {**compat.unpruned_rows(module), **remapped}
