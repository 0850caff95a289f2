"""Loads the compiled moves, and hands them NumPy's arrays. moves.c explains each field."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

MOST_LOADS = 64
PIECE_FIELDS, SLOT, LIFTED_FIELDS = 4, 3, 6
"""A `Piece` is four numbers, of which the last is its slot. A `Lifted` is six."""

_ARRAYS = (
    "term rows counts first_run span piece_count first_charge charges base mean largest amounts "
    "first_choice choice_count choices first_cell option payers pieces height floor mean_height "
    "weight best_option best_pieces lifted near_top"
)
SETTINGS = (
    "swaps rebuilds option_chance next_option_chance clearing_chance highest_chance "
    "pieces_cleared block_chance blink_chance slots_tried"
)


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class State(ctypes.Structure):
    """One run of the annealer. It keeps its `arrays` alive."""

    _fields_ = [
        *_fields(ctypes.c_int64, "ranks loads terms tables cells"),
        *_fields(ctypes.c_void_p, _ARRAYS),
        *_fields(ctypes.c_double, "best_cost temperature softness weight_rise weight_fall"),
        *_fields(ctypes.c_uint64, "random"),
        *_fields(ctypes.c_int64, "touched tried"),
        *_fields(ctypes.c_double, SETTINGS),
    ]

    def __init__(self, arrays: dict[str, Any], **numbers: float) -> None:
        self.arrays = {name: _plain(arrays[name]) for name in _ARRAYS.split()}
        addresses = {name: array.ctypes.data for name, array in self.arrays.items()}
        super().__init__(**addresses, **numbers)


def _plain(array: Any) -> Any:
    return np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else np.int64)


@cache
def compiled_moves() -> ctypes.CDLL | None:
    """Returns None where the package runs from a checkout that `pip install` has not built."""
    try:
        library = np.ctypeslib.load_library("_moves", Path(__file__).parent)
    except OSError:
        return None
    library.prepare.argtypes = [ctypes.POINTER(State)]
    library.anneal.argtypes = [ctypes.POINTER(State), ctypes.c_int64, ctypes.c_int64]
    library.prepare.restype = library.anneal.restype = None
    return library
