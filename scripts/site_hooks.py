"""An MkDocs hook that puts Typer's own account of every command where a page asks for it."""

import subprocess
import sys

MARK = "<!-- commands -->"


def on_page_markdown(markdown: str, **_: object) -> str:
    if MARK not in markdown:
        return markdown
    command = ["-m", "typer", "ilp_planner.cli.main", "utils", "docs", "--name", "ilp-planner"]
    commands = subprocess.check_output([sys.executable, *command], text=True)
    return markdown.replace(MARK, f"#{commands}")
