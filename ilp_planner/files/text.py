"""Reads text as people's programs save it, and writes files whole or not at all."""

import math
import os
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from charset_normalizer import from_bytes

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.wording import format_bytes

PathLike = str | os.PathLike[str]
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]


def read_text(path: PathLike, most_bytes: int) -> str:
    """Reads a file in UTF-8, UTF-16, UTF-32 or Windows-1252, of at most `most_bytes`."""
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > most_bytes
            data = b"" if too_large else file.read(most_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(data) > most_bytes:
        raise InvalidInputError(f"{path} is over the limit of {format_bytes(most_bytes, 0)}.")
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0")):
        raise InvalidInputError(f"{path} is a workbook or an archive. Save it as CSV or JSON.")
    readings = from_bytes(
        data, cp_isolation=_ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    # Table names are not prose, so the library's ranking by language only breaks ties. UTF-16
    # that is read as bytes shows itself by its zeros.
    best = max(
        readings,
        key=lambda one: (
            "\0" not in str(one)[:100],
            one.encoding == "utf_8",
            one.encoding == "cp1252",
        ),
        default=None,
    )
    if best is None:
        raise InvalidInputError(f"{path} is not text, or is cut short. Save it as UTF-8.")
    if not (text := str(best).lstrip("\ufeff")).strip():
        raise InvalidInputError(f"{path} is empty.")
    return text


def check_writable(path: PathLike) -> None:
    """Refuses a path that cannot be written, so that a command can fail before its long work."""
    with _writing(path) as target:
        if _is_replaceable(target):
            _draft_folder(target).cleanup()


def is_same_file(first: PathLike, second: PathLike) -> bool:
    try:
        return os.path.samefile(first, second)
    except (OSError, ValueError):  # One of them does not exist yet.
        return os.path.realpath(first) == os.path.realpath(second)


@contextmanager
def _writing(path: PathLike) -> Iterator[Path]:
    """Yields the file that the path leads to, and reports any failure as bad input."""
    try:
        if os.path.isdir(path) or os.fspath(path).endswith(os.sep):
            raise ValueError("it is a folder")
        target = Path(os.path.realpath(path))
        with suppress(FileNotFoundError):
            mode = os.stat(path).st_mode
            # The superuser may write any file, so the mode is asked as well.
            if not (mode & 0o222 and os.access(path, os.W_OK)):
                raise ValueError("it is read-only. Choose another name, or make it writable")
            target = target if stat.S_ISREG(mode) else Path(path)
        if not target.parent.is_dir():
            raise ValueError(
                f"there is no folder {target.parent if os.path.islink(path) else Path(path).parent}"
            )
        yield target
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InvalidInputError(f"Cannot write {path}: {reason}.") from None


def _is_replaceable(target: Path) -> bool:
    """A pipe or a device must be written to, and not replaced."""
    return target.is_file() or not target.exists()


def _draft_folder(target: Path) -> "tempfile.TemporaryDirectory[str]":
    return tempfile.TemporaryDirectory(dir=target.parent, prefix=".ilp-planner-")


def write_atomically(path: PathLike, data: bytes) -> None:
    """Writes the whole file, or else leaves the old one as it was."""
    with _writing(path) as target:
        if not _is_replaceable(target):
            target.write_bytes(data)
            return
        with _draft_folder(target) as folder:
            draft = Path(folder, "draft")
            with draft.open("wb") as file:
                file.write(data)
                file.flush()
                os.fsync(file.fileno())
            if target.exists():
                draft.chmod(target.stat().st_mode)
            draft.replace(target)


def keep_copy(path: PathLike) -> Path | None:
    """Copies a file that is about to be replaced to the next free name beside it, if it exists."""
    if not (old := Path(path)).is_file():
        return None
    names = (old.with_name(f"{old.stem}.replaced-{number}{old.suffix}") for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    write_atomically(kept, old.read_bytes())
    return kept
