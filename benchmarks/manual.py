"""Writes the manual's figures from the saved rows. With --check, it fails if any page differs.

A page holds one between `<!-- figures: NAME -->` and `<!-- end -->`.
"""

import argparse
import re
from collections.abc import Mapping
from pathlib import Path

from benchmarks import methods, peers, presets, race, sequences, study
from benchmarks.runner import RESULTS, read_rows
from ilp_planner.files.text import write_atomically

PARTS = {
    "race": race,
    "presets": presets,
    "sequences": sequences,
    "suite": peers,
    "methods": methods,
    "study": study,
}
ROOT = Path(__file__).parent.parent
_BLOCK = re.compile(r"(<!-- figures: (\w+) -->\n).*?(<!-- end -->)", re.DOTALL)


def filled(page: str, figures: Mapping[str, str]) -> str:
    return _BLOCK.sub(lambda found: f"{found[1]}\n{figures[found[2]]}\n{found[3]}", page)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.manual", description=__doc__)
    parser.add_argument("--check", action="store_true")
    is_check, figures, stale = parser.parse_args().check, {}, []
    for part, module in PARTS.items():
        rows = read_rows(RESULTS / f"{part}.json")
        figures |= module.tables(rows)
        if hasattr(module, "draw") and not is_check:
            module.draw(rows, ROOT / "docs" / "images" / f"{part}.png")
    for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))):
        if (page := filled(path.read_text(), figures)) != path.read_text():
            stale.append(str(path.relative_to(ROOT)))
            if not is_check:
                write_atomically(path, page.encode())
    if stale and is_check:
        raise SystemExit(
            f"{', '.join(stale)}: not the saved rows. Run python -m benchmarks.manual."
        )


if __name__ == "__main__":
    main()
