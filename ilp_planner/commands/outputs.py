"""Refuses, before any long work, an output that cannot be written or would lose another file."""

import os
import re
from collections.abc import Callable, Mapping

from ilp_planner.files.text import PathLike, check_writable, is_same_file
from ilp_planner.problem.errors import InvalidInputError

_HEAD_BYTES = 2**16
_REPORT = r'<link rel="icon" href="data:,">\s*<title>'
"""Every report that any release has written has this in its head."""


def _holds_other_than(kind: str, path: PathLike) -> bool:
    """Whether the path is a file with something in it, and without the mark of that kind."""
    if not os.path.isfile(path):
        return False
    try:
        with open(path, "rb") as file:
            head = file.read(_HEAD_BYTES)
    except OSError:
        return True
    mark = _REPORT if kind == "report" else rf'"format"\s*:\s*"ilp-planner-{kind}"'
    return bool(head.strip()) and not re.search(mark.encode(), head)


def check_outputs(
    source: object,
    outputs: Mapping[str, PathLike | None],
    previous: PathLike | None = None,
    profile: object = None,
    output_kind: str = "plan",
) -> None:
    """`outputs` has each path under its flag. Only `--output` may replace the previous plan."""
    taken = {"the input": source} if isinstance(source, str | os.PathLike) else {}
    taken |= {"the profile": profile} if isinstance(profile, str | os.PathLike) else {}
    for flag, path in outputs.items():
        if path is None:
            continue
        if not os.fspath(path):
            raise InvalidInputError(f"{flag} is empty. Give it a file's name, or leave it out.")
        check_writable(path)
        old = {"the plan of --previous": previous} if previous and flag != "--output" else {}
        replaced = [what for what, other in (taken | old).items() if is_same_file(path, other)]
        # A model's factory may import any module, so no Python file is replaced.
        if os.path.exists(path) and os.path.realpath(path).endswith(".py"):
            replaced.append("Python source")
        kind = {"--html": "report", "--export-problem": "problem"}.get(flag, output_kind)
        if not replaced and _holds_other_than(kind, path):
            replaced.append(f"not one of our {kind} files")
        if replaced:
            raise InvalidInputError(
                f"{flag} {path} is {replaced[0]}, and would be lost. Choose another name."
            )
        taken[f"the file of {flag}"] = path


def save_page(found: object, path: str | None, notify: Callable[[str], None]) -> None:
    if path:
        from ilp_planner.report.html import save_report  # Matplotlib is slow to import.

        notify("writing the report")
        save_report(found, path)
