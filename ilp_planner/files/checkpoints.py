"""Reads the metadata of a `torch.distributed.checkpoint` folder, which needs no torch.

The metadata is a pickle, and a pickle may call anything. So each class that it may name is
replaced here by plain data, nothing is imported for it, and any other name is refused.
"""

import io
import pickle
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ilp_planner.files.text import PathLike, read_bytes
from ilp_planner.problem.diff import TableSharding, replicated, types_that_cut
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.matching import Key
from ilp_planner.wording import one_line

METADATA = ".metadata"
MAX_METADATA_BYTES = 2**30
_TABLE = re.compile(r"(?:(.*)\.)?(?:embedding_bags|embeddings)\.([^.]+)\.weight(?:\.(.+))?")
_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_MEMORY_FORMATS = "contiguous_format", "channels_last", "preserve_format"


@dataclass(frozen=True)
class Chunk:
    """A part of a tensor, and the rank that wrote it, which is None if its file does not say."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    rank: int | None


@dataclass(frozen=True)
class SavedTensor:
    shape: tuple[int, ...]
    dtype: str
    memory_format: str
    chunks: tuple[Chunk, ...]

    def sharding_types(self, ranks: int) -> list[str]:
        return types_that_cut([chunk.offsets for chunk in self.chunks], ranks)

    def sharding(self, ranks: int, may_be_replica: bool = False) -> TableSharding:
        """Reads a table's chunks as its shards, of the likeliest type."""
        if may_be_replica and len(self.chunks) == 1:
            return replicated(ranks)
        chunks = sorted(self.chunks, key=lambda one: (one.offsets[::-1], one.rank or 0))
        return TableSharding(
            self.sharding_types(ranks)[0],
            "fused",
            tuple(chunk.rank or 0 for chunk in chunks),
            tuple((chunk.sizes[0], chunk.sizes[1]) for chunk in chunks),
            tuple((chunk.offsets[0], chunk.offsets[1]) for chunk in chunks),
        )


@dataclass(frozen=True)
class Checkpoint:
    """`tensors` has them under their keys, in the order in which the ranks listed them."""

    path: Path
    ranks: int
    tensors: Mapping[str, SavedTensor]

    def weights(self) -> dict[Key, SavedTensor]:
        """Returns each table's weights, under its collection's key in the state and its name."""
        named = ((table_in(key), tensor) for key, tensor in self.tensors.items())
        return {at[0]: one for at, one in named if at and not at[1] and len(one.shape) == 2}


def table_in(key: str) -> tuple[Key, str] | None:
    """Returns the table that a state dict's key is about, and which optimizer state it is, if any.

    A wrapper holds its collection in a private attribute, which is no part of a plan's path.
    """
    if not (found := _TABLE.fullmatch(key)):
        return None
    return (re.sub(r"(^|\.)_embedding\w*$", "", found[1] or ""), found[2]), found[3] or ""


class _Record:
    """Stands for an object of any of the metadata's classes."""

    state: Any = None

    def __setstate__(self, state: Any) -> None:
        self.state = state


def _first(*arguments: Any) -> Any:
    return arguments[0] if arguments else None


_RECORDS = {
    "Metadata",
    "MetadataIndex",
    "TensorStorageMetadata",
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "TensorProperties",
    "StorageMeta",
}
_STAND_INS: dict[tuple[str, str], Any] = {
    **{("torch.distributed.checkpoint.metadata", name): _Record for name in _RECORDS},
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"): _Record,
    ("torch.distributed.checkpoint.metadata", "_MEM_FORMAT_ENCODING"): _first,
    ("torch.serialization", "_get_layout"): _first,
    ("torch", "Size"): _first,
    **{
        (module, name): _first
        for module in ("pathlib", "pathlib._local")
        for name in ("PosixPath", "WindowsPath")
    },
}
_DTYPE = re.compile(r"bool|(b?float|u?int|complex)\d\w*")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch" and _DTYPE.fullmatch(name):
            return name
        if (module, name) not in _STAND_INS:
            raise pickle.UnpicklingError(
                f"it names {module}.{name}, which no checkpoint's metadata needs, and that was not "
                "run"
            )
        return _STAND_INS[module, name]


def read_checkpoint(folder: PathLike) -> Checkpoint:
    path = Path(folder) / METADATA
    if not path.is_file():
        raise InvalidInputError(
            f"{folder} is no torch.distributed.checkpoint folder, or is not complete: it has no "
            f"{METADATA}. That file is hidden, so check that it was copied."
        )
    data = read_bytes(path, MAX_METADATA_BYTES)
    try:
        tensors = _tensors(_Unpickler(io.BytesIO(data)).load().state)
    except Exception as error:  # Damaged bytes can make a pickle raise anything.
        raise InvalidInputError(
            f"{path} is damaged, or is not a checkpoint's metadata: {one_line(str(error))}."
        ) from None
    # A rank that had nothing to save is named only by its empty file.
    ranks = [_rank_of(file.name) for file in Path(folder).iterdir()]
    ranks += [chunk.rank for tensor in tensors.values() for chunk in tensor.chunks]
    return Checkpoint(Path(folder), 1 + max(filter(None, ranks), default=0), tensors)


def _rank_of(file_name: str) -> int | None:
    return int(found[1]) if (found := _FILE.fullmatch(file_name)) else None


def _tensors(metadata: Mapping[str, Any]) -> dict[str, SavedTensor]:
    ranks = {
        (index.state["fqn"], tuple(index.state.get("offset") or ())): _rank_of(
            place.state["relative_path"]
        )
        for index, place in metadata["storage_data"].items()
    }

    def chunk(key: str, offsets: Any, sizes: Any) -> Chunk:
        return Chunk(_whole(offsets), _whole(sizes), ranks.get((key, tuple(offsets))))

    return {
        str(key): SavedTensor(
            _whole(entry.state["size"]),
            str(entry.state["properties"].state[0]),
            _MEMORY_FORMATS[entry.state["properties"].state[3]],
            tuple(chunk(key, **one.state) for one in entry.state["chunks"]),
        )
        for key, entry in metadata["state_dict_metadata"].items()
        if entry.state  # An entry that is no tensor has none.
    }


def _whole(numbers: Any) -> tuple[int, ...]:
    return tuple(map(int, numbers))
