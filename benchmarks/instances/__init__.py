"""The open instances: problems with fixed names, and the best plan and bound known for each.

Reading them needs no torch. Each file in `problems` is a problem file, packed with xz.
"""

import hashlib
import json
import lzma
import tempfile
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from ilp_planner import Placement, Problem, load_problem, save_problem
from ilp_planner.files.text import write_atomically

FORMAT_VERSION = 1
PROBLEMS = Path(__file__).with_name("problems")
RECORDS = Path(__file__).with_name("records.json.xz")


@dataclass(frozen=True)
class Record:
    """The best that is known for one instance, in milliseconds of its `goal`.

    Attributes:
        proof: The `SolverOptions` with which `solve` proves `bound`.
    """

    goal: str
    cost: float
    bound: float
    proof: dict[str, Any]
    placements: tuple[Placement, ...]


def names() -> list[str]:
    return sorted(path.name.removesuffix(".json.xz") for path in PROBLEMS.glob("*.json.xz"))


def load_instance(name: str) -> Problem:
    if name not in names():
        raise ValueError(f"There is no instance {name!r}. Choose from {', '.join(names())}.")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, f"{name}.json")
        path.write_bytes(lzma.decompress((PROBLEMS / f"{name}.json.xz").read_bytes()))
        return load_problem(path)


def save_instance(name: str, problem: Problem) -> None:
    with tempfile.TemporaryDirectory() as folder:
        save_problem(problem, path := Path(folder, "problem.json"))
        write_atomically(PROBLEMS / f"{name}.json.xz", lzma.compress(path.read_bytes()))


def edition() -> str:
    """Names the records as they are now, so that a published gap can say what it is to."""
    return hashlib.sha256(lzma.decompress(RECORDS.read_bytes())).hexdigest()[:8]


def load_records(path: Path = RECORDS) -> dict[str, Record]:
    saved = json.loads(lzma.decompress(path.read_bytes()))
    if saved["format_version"] != FORMAT_VERSION:
        raise ValueError(f"{path} has format {saved['format_version']}, not {FORMAT_VERSION}.")
    records = {}
    for name, fields in saved["records"].items():
        plan = tuple(Placement(one["option"], tuple(one["ranks"])) for one in fields["placements"])
        records[name] = Record(**{**fields, "placements": plan})
    return records


def save_records(records: Mapping[str, Record], path: Path = RECORDS) -> None:
    fields = {name: asdict(records[name]) for name in sorted(records)}
    text = json.dumps({"format_version": FORMAT_VERSION, "records": fields})
    write_atomically(path, lzma.compress(text.encode()))
