"""Numbers and names as messages show them."""

import difflib
import re
import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

GIB = 2**30
_CONTROLS = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def format_bytes(size: float, digits: int = 1) -> str:
    for unit, scale in (("TiB", 2**40), ("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(size) >= scale:
            return f"{size / scale:.{digits}f} {unit}"
    return f"{size:.0f} B"


def format_ms(ms: float) -> str:
    return f"{ms:,.0f} ms" if ms >= 1000 else f"{ms:.4g} ms"


def format_apart(first: float, second: float) -> tuple[str, str]:
    """Writes two sizes with as many digits as it takes to tell them apart."""
    for digits in (1, 2, 3):
        if format_bytes(first, digits) != format_bytes(second, digits):
            return format_bytes(first, digits), format_bytes(second, digits)
    return f"{first:,.0f} B", f"{second:,.0f} B"


def format_list(items: Iterable[object], most: int = 8) -> str:
    names = [one_line(str(item)) for item in items]
    rest = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + rest


def format_tally(names: Iterable[str]) -> str:
    """Counts equal names, as in `20 fused, 6 dense`."""
    return (
        format_list(f"{count:,} {name}" for name, count in Counter(names).most_common()) or "none"
    )


def format_ranks(ranks: Iterable[int], most: int = 8) -> str:
    """Writes ranks with their runs shortened, as in `0-3, 7`."""
    spans: list[list[int]] = []
    for rank in ranks:
        if spans and rank == spans[-1][1] + 1:
            spans[-1][1] = rank
        else:
            spans.append([rank, rank])
    return format_list((f"{a}" if a == b else f"{a}-{b}" for a, b in spans), most)


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def suggest(name: str, known: Iterable[str]) -> str:
    """Returns a sentence that points from an unknown name to the known ones."""
    names = list(known)
    close = difflib.get_close_matches(name, names, n=1)
    return f"Did you mean {close[0]!r}?" if close else f"Known: {format_list(names) or 'none'}."


def one_line(text: str) -> str:
    """Writes out line breaks and other control characters, which a user's name may hold."""
    return _CONTROLS.sub(lambda found: repr(found[0])[1:-1], text)


def join_lines(lines: Iterable[str]) -> str:
    return "\n".join(map(one_line, lines))


def format_rows(title: str, rows: Mapping[str, str], most_lines: int | None = 3) -> str:
    lines, width = [title], max([12, *map(len, rows)]) + 1
    for label, text in rows.items():
        lead = f"  {one_line(label):<{width}}"
        indents: dict[str, Any] = {"initial_indent": lead, "subsequent_indent": " " * len(lead)}
        lines += textwrap.wrap(one_line(text), 84 + len(lead), max_lines=most_lines, **indents)
    return "\n".join(lines)
