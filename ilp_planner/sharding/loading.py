"""Loads a checkpoint into a model whose tables have grown, or that has new ones."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.default_planner import create_default_local_load_plan
from torch.distributed.checkpoint.metadata import MetadataIndex

from ilp_planner.files.checkpoints import Checkpoint, read_checkpoint, table_in
from ilp_planner.files.text import PathLike
from ilp_planner.measure.job import join
from ilp_planner.problem.errors import InvalidInputError, warn
from ilp_planner.problem.matching import Key, match_tables
from ilp_planner.sharding.checkpoint_plan import ran_shard_model
from ilp_planner.sharding.marks import has_inherited, has_own_order
from ilp_planner.wording import format_list, suggest


def load_checkpoint(state: dict[str, Any], folder: PathLike) -> None:
    """Does what `torch.distributed.checkpoint.load` does, for tables that have grown too.

    The old rows and their optimizer state are loaded in place. New rows and new tables stay as
    they were initialised. Call it on every rank.

    A warning names what was saved and has no place in the state, such as a removed table. Any other
    difference is an error. So is a dense optimizer that has not run `init_state()`, and another
    job's checkpoint that `shard_model` was not given as `previous`.

    Args:
        state: The objects or their state dicts, under the keys that they were saved with, such as
            `{"model": model, "optimizer": optimizer}`.
    """
    # This refuses metadata that names any other class, before PyTorch unpickles it.
    read = partial(read_checkpoint, folder)
    checkpoint = join(None, "load_checkpoint").on_all(read) if dist.is_initialized() else read()
    try:
        dcp.load(state, checkpoint_id=folder, planner=_GrowingPlanner(checkpoint))
    except dcp.CheckpointException as error:  # It has each rank's error, on every rank.
        errors = (one for one, _ in error.failures.values() if isinstance(one, InvalidInputError))
        raise next(errors, error) from None


class _GrowingPlanner(dcp.DefaultLoadPlanner):
    """Plans the reads as if each saved table had its new size, with nothing in the new rows."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__()
        self._checkpoint = checkpoint

    def set_up_planner(
        self, state_dict: Any, metadata: Any = None, is_coordinator: bool = False
    ) -> None:
        super().set_up_planner(state_dict, metadata, is_coordinator)
        self._saved = metadata.state_dict_metadata
        self._weight_keys: dict[str, dict[Key, str]] = {}
        for key in self.state_dict:
            if (at := table_in(key)) and not at[1]:
                self._weight_keys.setdefault(at[0][1], {})[at[0]] = key

    def create_local_plan(self) -> dcp.LoadPlan:
        self._check_order()
        wanted = self._without_new_tables()
        entries = {key: self._at_new_size(key, value) for key, value in wanted.items()}
        plan = create_default_local_load_plan(wanted, dcp.Metadata(entries))
        return replace(plan, items=list(map(self._from_saved_chunk, plan.items)))

    def create_global_plan(self, global_plan: list[dcp.LoadPlan]) -> list[dcp.LoadPlan]:
        """Only the first rank runs this, and sees what any rank reads."""
        read = {item.storage_index.fqn for plan in global_plan for item in plan.items}
        parts = {key.partition(".")[0] for key in self.state_dict}
        saved = [key for key in self._checkpoint.tensors if key.split(".")[0] in parts]
        moments = [key for key in saved if ".state." in key and not table_in(key)]
        if moments and read.isdisjoint(moments):
            raise InvalidInputError(
                f"The checkpoint in {self._checkpoint.path} has {format_list(moments, 3)}, and the "
                "optimizer has no such state yet, so that would be lost. Pass the dense optimizer "
                "as it was saved, and call its init_state() first."
            )
        if left := [key for key in saved if key not in read]:
            warn(
                f"Nothing was loaded from {format_list(left, 3)} in {self._checkpoint.path}, which "
                "the state lacks. If a table or a layer was renamed, restore its name."
            )
        return super().create_global_plan(global_plan)

    def _check_order(self) -> None:
        """The order of the outputs is fixed when the model is sharded."""
        checkpoint, is_own = self._checkpoint, has_own_order(self.state_dict.values())
        is_inherited = any(map(has_inherited, checkpoint.weights().values()))
        is_ours = ran_shard_model(checkpoint)
        if is_own and (is_inherited or (checkpoint.ranks > 1 and not is_ours)):
            way_out = "that job's folder" if is_inherited else "the checkpoint"
        elif is_own is False and is_ours and not is_inherited:
            way_out = "the checkpoint"
        else:
            return
        raise InvalidInputError(
            f"The checkpoint in {checkpoint.path} may have been trained on another order of "
            f"outputs than this model has. Give {way_out} to shard_model as previous."
        )

    def _without_new_tables(self) -> dict[str, Any]:
        """A table is new if the checkpoint has none of its name, so a wrong prefix is an error."""
        names = {name for _, name in self._checkpoint.weights()}
        found = {key: table_in(key) for key in self.state_dict}
        wanted = {
            key: self.state_dict[key]
            for key, table in found.items()
            if key in self._saved or not (table and names) or table[0][1] in names
        }
        with_state = {at[0][1] for at in map(table_in, self._saved) if at and at[1]}
        for key, table in found.items():  # A table that was frozen has no state yet.
            if (
                with_state
                and key in wanted
                and table
                and table[1]
                and table[0][1] not in with_state
            ):
                del wanted[key]
        for key in (key for key in wanted if key not in self._saved):
            raise InvalidInputError(
                f"The checkpoint in {self._checkpoint.path} has no {key}. "
                f"{suggest(key, self._saved)}"
            )
        return wanted

    def _at_new_size(self, key: str, value: Any) -> Any:
        entry = self._saved[key]
        if not hasattr(entry, "size") or not hasattr(value, "size") or entry.size == value.size():
            return entry
        old, new, table = tuple(entry.size), tuple(value.size()), table_in(key)
        rows = table and self._rows_of(table[0])
        old_rows, new_rows = rows or (0, 0)
        is_grown = 0 < old_rows < new_rows and old[1:] == new[1:]
        if not is_grown or old[0] * new_rows != new[0] * old_rows:
            raise InvalidInputError(
                f"The checkpoint in {self._checkpoint.path} has {key} of {old}, and the model's is "
                f"{new}. Only a table that gained rows can be loaded: restore its size, or leave "
                "it out of the state. Load its optimizer state along with its weights, and under a "
                "plan that was made with the checkpoint as previous."
            )

        def moved(offsets: torch.Size) -> torch.Size:
            """Row-wise state has all rows of one column shard, and then those of the next."""
            block, row = divmod(offsets[0], old_rows)
            return torch.Size((block * new_rows + row, *offsets[1:]))

        chunks = [replace(chunk, offsets=moved(chunk.offsets)) for chunk in entry.chunks]
        return replace(entry, size=value.size(), chunks=chunks)

    def _rows_of(self, table: Key) -> tuple[int, int] | None:
        """Returns the rows of the saved weights and of the model's, for a key of either state."""
        keys = self._weight_keys.get(table[1], {})
        found = match_tables({table: None}, dict.fromkeys(keys, 0))
        if not found or (key := keys[found[table]]) not in self._saved:
            return None
        return self._saved[key].size[0], self.state_dict[key].size()[0]

    def _from_saved_chunk(self, item: dcp.ReadItem) -> dcp.ReadItem:
        at = item.storage_index
        if at.index is None:
            return item
        offsets = self._saved[at.fqn].chunks[at.index].offsets
        return replace(item, storage_index=MetadataIndex(at.fqn, offsets, at.index))
