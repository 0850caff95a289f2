"""The ways in which planning fails. The TorchRec planner wraps them in a PlannerError."""

import warnings
from inspect import currentframe
from itertools import takewhile
from traceback import walk_stack
from typing import Any


class PlanningError(Exception):
    """Planning failed, and the message says why."""


class InvalidInputError(PlanningError, ValueError):
    """An argument, a rule or a file is wrong."""


class NoPlanError(PlanningError):
    """It is proved that no plan exists.

    Attributes:
        diagnosis: What conflicts, and what fixes it, where that was worked out.
        detail: A figure from the proof that is worth keeping beside the diagnosis.
    """

    def __init__(self, message: str, diagnosis: Any = None, detail: str = "") -> None:
        super().__init__(message)
        self.diagnosis, self.detail = diagnosis, detail


class OutOfTimeError(PlanningError):
    """The allowed time or work ended before a plan was found. One may still exist."""


class PlanningWarning(UserWarning):
    """The plan is valid, but perhaps not what was meant."""


def warn(*findings: str) -> None:
    """Warns of each finding, at the line outside this package that called into it."""
    frames = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    own = takewhile(lambda module: module.split(".")[0] in ("ilp_planner", "contextlib"), frames)
    level = 1 + len(list(own))
    for finding in dict.fromkeys(findings):
        warnings.warn(finding, PlanningWarning, stacklevel=level)
