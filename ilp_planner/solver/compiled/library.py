"""Loads the compiled code, and hands it NumPy's arrays. The C files explain each field."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any, ClassVar

import numpy as np

MOST_LOADS = 64
PIECE_FIELDS, RUN, SPAN, SLOT, LIFTED_FIELDS = 4, 0, 2, 3, 6
"""A `Piece` is four numbers, three of which have a name here. A `Lifted` is six."""
SETTINGS = (
    "swaps rebuilds burdened_chance option_chance next_option_chance "
    "clearing_chance highest_chance pieces_cleared block_chance blink_chance slots_tried"
)
"""These fields of a `State` are those of `AnnealerParameters`."""


def _fields(kind: Any, names: str) -> list[tuple[str, Any]]:
    return [(name, kind) for name in names.split()]


class _WithArrays(ctypes.Structure):
    """Its pointers lead into `arrays`, of doubles or 64-bit integers, which it keeps alive."""

    def __init__(self, arrays: dict[str, Any], **numbers: float) -> None:
        names = [field[0] for field in self._fields_ if field[1] is ctypes.c_void_p]
        self.arrays = {name: _plain(arrays[name]) for name in names}
        addresses = {name: array.ctypes.data for name, array in self.arrays.items()}
        super().__init__(**addresses, **numbers)


def _plain(array: Any) -> Any:
    return np.ascontiguousarray(array, np.float64 if array.dtype.kind == "f" else np.int64)


class State(_WithArrays):
    """One run of the annealer, in moves.c."""

    _fields_: ClassVar[Any] = [
        *_fields(ctypes.c_int64, "ranks loads terms tables cells"),
        *_fields(
            ctypes.c_void_p,
            "term rows counts first_run span piece_count first_charge charges base mean largest "
            "amounts first_choice choice_count choices first_cell option payers pieces height "
            "floor mean_height weight best_option best_pieces lifted near_top by_size burdened",
        ),
        *_fields(ctypes.c_double, "best_cost temperature softness weight_rise weight_fall"),
        *_fields(ctypes.c_uint64, "random"),
        *_fields(ctypes.c_int64, "movable touched tried"),
        *_fields(ctypes.c_double, SETTINGS),
    ]


class Branches(_WithArrays):
    """One exhaustive search, in branches.c."""

    _fields_: ClassVar[Any] = [
        *_fields(ctypes.c_int64, "ranks host loads terms tables measures"),
        *_fields(
            ctypes.c_void_p,
            "group first_choice piece_count span first_charge charges base load size amounts "
            "needs weights height floor is_placed payers least_choice dropped_at "
            "path found room host_room least_needs spare",
        ),
        *_fields(ctypes.c_double, "most share_wanted found_cost"),
        *_fields(ctypes.c_int64, "path_length touched until"),
    ]


@cache
def compiled() -> ctypes.CDLL | None:
    """Returns None in a checkout that was never built, or whose structs have changed since."""
    try:
        library = np.ctypeslib.load_library("_library", Path(__file__).parent)
        sizes = library.size_of_state(), library.size_of_branches()
    except (OSError, AttributeError):
        return None
    if sizes != (ctypes.sizeof(State), ctypes.sizeof(Branches)):
        return None
    library.prepare.argtypes = [ctypes.POINTER(State)]
    library.anneal.argtypes = [ctypes.POINTER(State), ctypes.c_int64, ctypes.c_int64]
    library.prepare.restype = library.anneal.restype = None
    library.branch.argtypes, library.branch.restype = [ctypes.POINTER(Branches)], ctypes.c_bool
    return library
