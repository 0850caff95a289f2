"""Reads numbers and sizes as people write them, and refuses those that could mean two things."""

import re
from collections.abc import Iterable
from contextlib import suppress
from decimal import Decimal
from functools import lru_cache

from babel import Locale
from babel.numbers import parse_decimal

from ilp_planner.problem.errors import InvalidInputError

_NUMBER = re.compile(r"'?\+?([\d.,]{1,27}(?:e[+-]?\d{1,3})?)\s*([kmb]?)", re.ASCII)
_SPACED = re.compile(r"(?<=\d)[\s'\u2019_](?=\d{3}(?!\d))|\s(?=[kmb]$)")
_LOCALES = ((".", Locale("en")), (".", Locale("en", "IN")), (",", Locale("de")))
"""Each decimal mark, and a locale whose grouping of digits goes with it."""
_SUFFIXES = {"k": 10**3, "m": 10**6, "b": 10**9}
_PREFIXES = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


@lru_cache(maxsize=2**16)
def _readings(text: str) -> tuple[dict[str, Decimal], str]:
    """Returns the value under each decimal mark with which it makes sense, and any k, m or b."""
    if power := re.fullmatch(r"(2|10) ?(?:\^|\*\*) ?(\d\d?)", text.strip()):
        return {mark: Decimal(int(power[1]) ** int(power[2])) for mark, _ in _LOCALES}, ""
    if not (found := _NUMBER.fullmatch(_SPACED.sub("", text.strip().lower()))):
        return {}, ""
    values = {}
    for mark, locale in _LOCALES:
        with suppress(ValueError, ArithmeticError):
            values[mark] = parse_decimal(found[1], locale, strict=True)
    return values, found[2]


def decimal_marks(cells: Iterable[str]) -> set[str]:
    """Returns the decimal marks that a file's numbers show."""
    readings = (_readings(cell)[0] for cell in cells)
    return {mark for values in readings if len(values) == 1 for mark in values}


def unambiguous(number: str) -> str:
    """Gives a program's 1.234 a fourth decimal, so that it is never read as thousands."""
    return number + "0" if re.fullmatch(r"\d+\.\d{3}", number) else number


def parse_number(
    text: str,
    whole: bool = False,
    mark: str | None = None,
    likely: str = ".",
    unit: Decimal = Decimal(1),
) -> Decimal:
    """Reads a number such as `2,5`, `40,000,000`, `4e7`, `2^40` or `40M`, or raises a ValueError.

    `1,234` could be either of two numbers. That is settled by `mark`, the decimal mark that the
    file is known to use. Without one, the `likely` mark is trusted only if it makes a count into
    thousands or a factor into a fraction. Anything else is refused as ambiguous.

    The number counts in `unit`, such as millions. It may repeat that unit, and name no other.
    """
    readings, suffix = _readings(text)
    if not readings:
        negative = text.strip().startswith(("-", "\u2212"))
        raise ValueError("must not be negative" if negative else "is not a number")
    if suffix and unit not in (1, _SUFFIXES[suffix]):
        raise ValueError("has another unit than its column: write it in the column's")
    scale = _SUFFIXES.get(suffix, unit)
    values = sorted({value * scale for value in readings.values()})
    if len(values) > 1 and mark is None and (likely in text) == (whole and scale == 1):
        first, second = (f"{value.normalize():f}" for value in values)
        raise ValueError(f"could be {first} or {second}: write it as one of those")
    value = readings[mark or likely] * scale if len(values) > 1 else values[0]
    if whole and value != value.to_integral_value():
        raise ValueError("is not a whole number")
    return value


def parse_size(text: str | int, name: str) -> int:
    """Reads a size such as `40GiB` (of 2^30 bytes each) or `40GB` (of 10^9), as bytes."""
    if isinstance(text, int):
        return text
    found = re.fullmatch(r"(.*?)\s*(?:([kmgt])(i?))?b", text.strip().lower())
    try:
        if not found:
            if text.strip() == "0":
                return 0
            raise ValueError("needs a unit: write 40GiB (2^30 bytes each) or 40GB (10^9 each)")
        size = int(
            parse_number(found[1]) * (1024 if found[3] else 1000) ** _PREFIXES[found[2] or ""]
        )
        if size >= 2**50:
            raise ValueError("is over the limit of 1,024 TiB")
    except ValueError as error:
        raise InvalidInputError(f"{name} {text!r} {error}.") from None
    return size


def parse_sizes(text: str | int, name: str) -> list[int]:
    """Reads one size, or one for each rank, as `40GiB+24GiB`."""
    parts = re.split(r"(?<![eE])\+", text) if isinstance(text, str) else [text]
    return [parse_size(part, name) for part in parts]


def parse_rate(text: str, name: str) -> float:
    """Reads a rate such as `900GB/s` or `200Gb/s`, as bytes a second."""
    size = re.sub(r"(/s|ps)$", "", text.strip())
    if re.search(r"[kmgt]i?b$", size):
        raise InvalidInputError(
            f"{name} {text!r} could be in bits or in bytes. Write Gb/s for bits, or GB/s for bytes."
        )
    is_bits = size.endswith(("b", "bit"))
    return parse_size(size.removesuffix("it"), name) / (8 if is_bits else 1)


def parse_share(text: str | float, name: str, whole: bool = False) -> float:
    """Reads a share such as `15%` or `0.15`, which may be 100% only if `whole` is set."""
    words = str(text).strip()
    try:
        value = float(parse_number(words.removesuffix("%"))) / (100 if words.endswith("%") else 1)
    except ValueError as error:
        raise InvalidInputError(f"{name} {text!r} {error}.") from None
    if value > 1 or (value == 1 and not whole):
        most = "at most" if whole else "below"
        raise InvalidInputError(f"{name} {text!r} must be {most} 100%. Write it as 15% or 0.15.")
    return value
