"""Binds the compiled code with cffi, which reads its structs and functions from library.h.

cffi releases the GIL during each call, so two threads can search at once.
"""

import sys
from collections.abc import Mapping
from functools import cache
from typing import Any

import numpy as np
from cffi import FFI
from numpy.typing import NDArray

from ilp_planner.solver.compiled.building import FOLDER, build_command, source_digest

_FILE_NAME = "_library.dll" if sys.platform == "win32" else "_library.so"
_NUMBERS = {"double": np.float64, "int64_t": np.int64}

_ffi = FFI()
_ffi.cdef((FOLDER / "library.h").read_text(encoding="utf-8"))


@cache
def library() -> Any:
    """Returns the functions and constants of library.h.

    Raises:
        ImportError: The library is missing, does not load, or was built from other sources.
    """
    path = FOLDER / _FILE_NAME
    if not path.exists():
        raise _build_error(f"is not built: {path} is missing")
    try:
        loaded: Any = _ffi.dlopen(str(path))
    except OSError as error:
        raise _build_error(f"does not load: {path} is damaged, or for another platform") from error
    if not hasattr(loaded, "source_digest") or loaded.source_digest() != source_digest():
        raise _build_error(f"is out of date: {path} was built from other C files")
    return loaded


def _build_error(fault: str) -> ImportError:
    return ImportError(f"The solver's compiled code {fault}. Run: {build_command()}")


class Struct:
    """A struct of library.h, with the NumPy arrays that its pointers lead into.

    Attributes:
        c: The pointer to pass to C. The struct's fields are its attributes. It is valid for as
            long as this object lives.
        arrays: The array behind each pointer field. Writes in C and in Python are seen by both.
    """

    def __init__(self, name: str, arrays: Mapping[str, NDArray[Any]], **numbers: float) -> None:
        """Every pointer field needs an array. A number that is not given starts at 0."""
        self.c: Any = _ffi.new(f"{name} *", numbers)
        self.arrays: dict[str, NDArray[Any]] = {}
        for field, ctype in fields_of(name).items():
            if ctype.kind == "pointer":
                item = ctype.item.cname
                array = arrays[field].astype(dtype_of(item), order="C", casting="safe", copy=False)
                self.arrays[field] = array
                setattr(self.c, field, _ffi.from_buffer(f"{item}[]", array.data))


@cache
def dtype_of(name: str) -> np.dtype[Any]:
    """Returns the NumPy type with the layout of a C number, or of a struct without pointers."""
    if name in _NUMBERS:
        return np.dtype(_NUMBERS[name])
    fields = [(field, dtype_of(ctype.cname)) for field, ctype in fields_of(name).items()]
    return np.dtype(fields, align=True)


def fields_of(name: str) -> dict[str, FFI.CType]:
    """Returns the C type of each field of a struct, in the order of library.h."""
    return {field: declared.type for field, declared in _ffi.typeof(name).fields or ()}
