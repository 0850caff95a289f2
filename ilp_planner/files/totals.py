"""Tells a spreadsheet's rows of sums from its tables, one of which may be named `total` too."""

import re
from collections.abc import Sequence

Size = tuple[float | None, float | None]
"""A row's number of rows and its dim. Each is None where the cell holds no number."""

_WORDS = "totals?|sums?|summe|gesamt(summe|ergebnis)?|totale|total général|合计|总计|合計|итого|Σ"
_NAME = re.compile(
    rf"(.*\s|(grand|sub)-?)?({_WORDS}|overall)(\s.*|\(.*\))?:?|all( \d+)? tables:?", re.IGNORECASE
)
_STATISTIC = re.compile(r"(average|avg|mean|median|min(imum)?|max(imum)?):?", re.IGNORECASE)
_ROUNDING = 0.1
"""A total that was rounded, or is a little out of date, is within this share of the sum."""


def is_named_as_total(name: str) -> bool:
    return not name or bool(_NAME.fullmatch(name.strip("*_")))


def _is_sum(exact: float, stated: float, name: str, tables: int) -> bool:
    """Whether the stated number stands for the sum, rounded or a little out of date.

    A name such as `total spend`, or `sum` beside one other table, may well be a table's.
    """
    if name.islower() and "total" not in name.split()[-1] and (tables < 2 or " " in name):
        return stated == exact
    return abs(stated - exact) <= _ROUNDING * exact or stated == float(f"{exact:.1g}")


def find_totals(names: Sequence[str], sizes: Sequence[Size]) -> set[int]:
    """Returns the positions of the rows that sum up all tables, those above, or their section.

    A row that is named as a total, and lacks a number, cannot be a table and counts as one too.
    So does a row such as `Average` or `Max` that follows one.
    """
    tables = [
        size
        for name, size in zip(names, sizes, strict=True)
        if not is_named_as_total(name) and not _STATISTIC.fullmatch(name)
    ]
    all_rows, all_dims = (sum(size[part] or 0 for size in tables) for part in (0, 1))
    found, above, section = set(), 0.0, 0.0
    for position, (name, (rows, dim)) in enumerate(zip(names, sizes, strict=True)):
        if position - 1 in found and _STATISTIC.fullmatch(name.strip("*_")):
            found.add(position)
            continue
        if is_named_as_total(name):
            sums = filter(None, (all_rows, above, section))
            is_sum = rows is not None and any(_is_sum(one, rows, name, len(tables)) for one in sums)
            if name:
                is_total = is_sum or rows is None or dim is None
            else:  # With a dim of its own, it is more likely a table whose name was forgotten.
                is_total = is_sum and (dim is None or (len(tables) > 1 and dim == all_dims))
            if is_total:
                found.add(position)
                section = 0
                continue
        above, section = above + (rows or 0), section + (rows or 0)
    return found
