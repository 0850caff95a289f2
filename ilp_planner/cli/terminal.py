"""What every command shares: progress, warnings, JSON output and exit codes."""

import contextlib
import dataclasses
import enum
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import typer
from rich.console import Console

from ilp_planner.cli.answers import as_data
from ilp_planner.files.envelope import to_json
from ilp_planner.problem.errors import (
    InvalidInputError,
    NoPlanError,
    OutOfTimeError,
    PlanningError,
    PlanningWarning,
)
from ilp_planner.report.text import plain


class Exit(enum.IntEnum):
    FAILED = 1
    BAD_INPUT = 2
    NO_PLAN = 3
    OUT_OF_TIME = 4
    INTERRUPTED = 130


_EXITS = {
    InvalidInputError: Exit.BAD_INPUT,
    NoPlanError: Exit.NO_PLAN,
    OutOfTimeError: Exit.OUT_OF_TIME,
}


@dataclasses.dataclass
class Output:
    """A command fills this in. It is printed once the work, and its progress display, is over."""

    progress: Callable[[object], None]
    data: Any = None
    parts: list[Any] = dataclasses.field(default_factory=list)
    failed: bool = False
    is_silent: bool = False  # In a job, only the first rank prints.


@contextlib.contextmanager
def terminal(as_json: bool) -> Iterator[Output]:
    """During the work, all that is printed goes to stderr, a model factory's prints included."""
    errors = Console(stderr=True, soft_wrap=True)
    try:
        with (
            warnings.catch_warnings(record=True) as caught,
            contextlib.redirect_stdout(sys.stderr),
            errors.status("working") if errors.is_terminal else contextlib.nullcontext() as status,
        ):
            warnings.simplefilter("default", PlanningWarning)
            output = Output(lambda step: status.update(plain(str(step))) if status else None)
            yield output
    except (PlanningError, ImportError, KeyboardInterrupt) as error:
        stopped = isinstance(error, KeyboardInterrupt)
        code = Exit.INTERRUPTED if stopped else _EXITS.get(type(error), Exit.FAILED)
        _print_warnings(errors, caught)
        diagnosis = getattr(error, "diagnosis", None)
        message = "Interrupted." if stopped else str(error)
        # Only these two have several lines. In any other, a line break comes from a user's name.
        for line in (
            message.split("\n") if diagnosis or isinstance(error, ImportError) else [message]
        ):
            errors.print(plain(line))
        if as_json:
            _print_json({"error": code.name.lower(), "message": str(error), "diagnosis": diagnosis})
        raise typer.Exit(code) from None
    if output.is_silent:
        return
    if as_json:
        _print_json(output.data)
    for part in () if as_json else output.parts:
        text = isinstance(part, str)
        Console(width=None if sys.stdout.isatty() else 120).print(
            plain(part) if text else part, soft_wrap=text
        )
    _print_warnings(errors, caught)
    if output.failed:
        raise typer.Exit(Exit.FAILED)


def _print_warnings(console: Console, caught: list[warnings.WarningMessage]) -> None:
    for message in dict.fromkeys(str(w.message) for w in caught if w.category is PlanningWarning):
        console.print(plain(f"Warning: {message}"))


def _print_json(data: Any) -> None:
    sys.stdout.buffer.write(to_json(as_data(data)) + b"\n")
    sys.stdout.flush()
