"""Runs the code of Markdown pages, each page in a process and an empty folder of its own.

`python` blocks share one namespace. Of a `sh` block, the commands in `PROGRAMS` are run. A comment
on the line before a block changes that:

    <!-- file: NAME -->     The block is saved under that name.
    <!-- not run: WHY -->   It is left out.
    <!-- output -->         The page must print it. `...` stands for any text.

`<!-- setup CODE -->` holds Python that a block needs and a reader does not.
"""

import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

BLOCK = re.compile(r"<!-- setup\n(.*?)-->|(?:<!-- ([^\n]*) -->\n)?```(\w+)\n(.*?)```", re.DOTALL)
PROGRAMS = "ilp-planner ", "torchrun ", "python -m benchmarks.instances run "
CHECKOUT = Path(__file__).resolve().parent.parent


def statements(page: str) -> Iterator[str]:
    for setup, note, language, code in BLOCK.findall(page):
        if note.startswith("file: "):
            yield f"pathlib.Path({note.removeprefix('file: ')!r}).write_text({code!r})"
        elif setup or (language == "python" and not note):
            yield setup or code
        elif language == "sh" and not note:
            for line in code.replace("\\\n", " ").splitlines():
                if line.startswith(PROGRAMS):
                    yield f"subprocess.run({line!r}, shell=True, check=True)"


def not_printed(page: str, printed: str) -> list[str]:
    """Returns the parts of the page's outputs that its code did not print, but for spacing."""
    shown = (code for _, note, _, code in BLOCK.findall(page) if note == "output")
    parts = (" ".join(part.split()) for code in shown for part in code.split("..."))
    return [part for part in parts if part not in " ".join(printed.split())]


def main() -> None:
    for path in map(Path, sys.argv[1:]):
        if not (code := list(statements(page := path.read_text()))):
            continue
        with tempfile.TemporaryDirectory() as folder:
            done = subprocess.run(
                [sys.executable, "-c", "\n".join(["import pathlib, subprocess", *code])],
                cwd=folder,
                env={**os.environ, "PYTHONPATH": str(CHECKOUT)},
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        if done.returncode:
            sys.exit(f"{path} fails:\n{done.stdout[-6000:]}")
        if missing := not_printed(page, done.stdout):
            sys.exit(f"{done.stdout[-9000:]}\n{path} shows what it does not print: {missing}")
        print(f"{path}: ran {len(code)} blocks and commands")


if __name__ == "__main__":
    main()
