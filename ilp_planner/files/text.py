"""Reads text as people's programs save it, and writes files whole or not at all."""

import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from typing import BinaryIO, cast
from uuid import uuid4

import chardet
import safer

from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_bytes

PathLike = str | os.PathLike[str]
ZIP_MARK = b"PK\x03\x04"
_OLD_WORKBOOK_MARK = b"\xd0\xcf\x11\xe0"
_WIDE_ENCODINGS = [f"utf-{bits}{order}" for bits in (16, 32) for order in ("", "-le", "-be")]
_ENCODINGS = ["utf-8", "utf-8-sig", *_WIDE_ENCODINGS, "cp1252"]


def read_bytes(path: PathLike, most_bytes: int) -> bytes:
    try:
        with open(path, "rb") as file:
            too_large = os.fstat(file.fileno()).st_size > most_bytes
            data = b"" if too_large else file.read(most_bytes + 1)
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None
    if too_large or len(data) > most_bytes:
        raise InvalidInputError(f"{path} is over the limit of {format_bytes(most_bytes, 0)}.")
    return data


def decode(data: bytes, path: PathLike) -> str:
    """Returns the text of a file in UTF-8, UTF-16, UTF-32 or Windows-1252."""
    if data.startswith((ZIP_MARK, _OLD_WORKBOOK_MARK)):
        raise InvalidInputError(
            f"{path} is an archive, or a workbook that is old or has a password. Unpack it, or "
            "save a table list as CSV or a plain .xlsx."
        )
    found = chardet.detect(data, max_bytes=len(data) + 1, include_encodings=_ENCODINGS)
    try:
        text = data.decode(found["encoding"] or "utf-8").lstrip("\ufeff")
    except UnicodeDecodeError:
        raise InvalidInputError(f"{path} is not text, or is cut short. Save it as UTF-8.") from None
    if not text.strip():
        raise InvalidInputError(f"{path} is empty.")
    return text


def text_lines(path: PathLike, most_bytes: int, longest: int) -> Iterator[str]:
    """Yields a large file's lines in little memory. A line over `longest` comes in pieces.

    Bytes that are not text in the encoding of the file's beginning are replaced.
    """
    try:
        if os.path.getsize(path) > most_bytes:
            raise InvalidInputError(f"{path} is over the limit of {format_bytes(most_bytes, 0)}.")
        with open(path, "rb") as file:
            found = chardet.detect(file.read(longest), include_encodings=_ENCODINGS)["encoding"]
        encoding = found if str(found).lower() in _WIDE_ENCODINGS else "utf-8"
        with open(path, encoding=encoding, errors="replace") as text:
            yield from iter(partial(text.readline, longest), "")
    except OSError as error:
        raise InvalidInputError(f"Cannot read {path}: {error.strerror}.") from None


def read_text(path: PathLike, most_bytes: int) -> str:
    return decode(read_bytes(path, most_bytes), path)


def check_writable(path: PathLike) -> None:
    """Refuses a path that cannot be written, so that a command can fail before its long work."""
    with _writing(path) as target:
        if _is_replaceable(target):
            safer.open(target, "wb", temp_file=True, dry_run=True).close()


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


def write_atomically(path: PathLike, data: bytes) -> None:
    """Writes the whole file, or else leaves the old one as it was."""
    with _writing(path) as target:
        if not _is_replaceable(target):
            target.write_bytes(data)
            return
        # A draft that safer names itself would leave a new file readable by its owner alone.
        draft = target.with_name(f".ilp-planner-{uuid4().hex}")
        with safer.open(target, "wb", temp_file=draft) as file:
            file.write(data)
            file.flush()
            os.fsync(cast(BinaryIO, file).fileno())


def keep_copy(path: PathLike) -> Path | None:
    """Copies a file that is about to be replaced to the next free name beside it, if it exists."""
    if not (old := Path(path)).is_file():
        return None
    names = (old.with_name(f"{old.stem}.replaced-{number}{old.suffix}") for number in count(1))
    kept = next(name for name in names if not os.path.lexists(name))
    write_atomically(kept, old.read_bytes())
    return kept
