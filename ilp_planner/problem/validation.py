"""Checks the numbers that users give."""

import math
from numbers import Integral, Real
from typing import Any

from ilp_planner.problem.errors import InvalidInputError


def require_number(name: str, value: object, low: float = 0, below: float = math.inf) -> None:
    number: Any = value if isinstance(value, Real) and not isinstance(value, bool) else math.nan
    if not low <= number < below:
        upper = "" if below == math.inf else f" and below {below:g}"
        raise InvalidInputError(
            f"{name} must be a finite number of at least {low:g}{upper}, not {value!r}."
        )


def require_share(name: str, value: object) -> None:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) <= 1 + 1e-12:
        raise InvalidInputError(f"{name} must be a number from 0 to 1, not {value!r}.")


def require_whole(name: str, value: object, low: int = 0, below: float = math.inf) -> None:
    if not isinstance(value, Integral):
        raise InvalidInputError(f"{name} must be a whole number, not {value!r}.")
    require_number(name, value, low, below)


def require_timeout(seconds: object) -> None:
    if seconds is not None:
        require_number("timeout_seconds", seconds, low=1e-3)


def typed(name: str, value: Any, kind: type) -> Any:
    if value is not None and not isinstance(value, kind):
        raise InvalidInputError(f"{name} must be {kind.__name__}(...), not {value!r}.")
    return value
