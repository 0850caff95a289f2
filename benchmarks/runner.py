"""Runs jobs in processes of their own, and saves each result as it comes, so that runs resume."""

import contextlib
import functools
import gc
import json
import math
import multiprocessing
import os
import platform
import sys
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import metadata
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any

from ilp_planner.files.text import write_atomically

FORMAT_VERSION = 1
RESULTS = Path(__file__).with_name("results")
"""The rows that the manual's figures are made from."""
Row = dict[str, Any]


@dataclass(frozen=True)
class Job:
    """`key` names it, and is part of its row. It is ended after `hard_limit` seconds.

    If its process dies, its row is `if_it_dies`. Without one, the whole run stops.
    """

    key: Row
    work: Callable[[], Row]
    hard_limit: float = math.inf
    if_it_dies: Row | None = None


@functools.cache
def environment() -> Row:
    packages = ("ilp-planner", "ortools", "numpy", "torch", "torchrec")
    installed = {one.name.replace("_", "-"): one.version for one in metadata.distributions()}
    processor = platform.processor()
    with contextlib.suppress(OSError, StopIteration):
        lines = Path("/proc/cpuinfo").read_text().splitlines()
        processor = next(line for line in lines if "model name" in line).split(":")[1].strip()
    return {
        "versions": {
            "python": platform.python_version(),
            **{name: installed[name] for name in packages if name in installed},
        },
        "processor": processor,
        "cores": os.cpu_count(),
        "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
    }


def read_rows(path: Path) -> list[Row]:
    if not path.exists():
        return []
    saved = json.loads(path.read_text())
    if saved["format_version"] != FORMAT_VERSION:
        raise SystemExit(
            f"{path} has format version {saved['format_version']}, not {FORMAT_VERSION}."
        )
    return list(saved["rows"])


def save_rows(path: Path, rows: list[Row]) -> None:
    head = json.dumps({"format_version": FORMAT_VERSION, "environment": environment()})[:-1]
    body = ",\n".join(json.dumps(row) for row in rows)
    write_atomically(path, f'{head}, "rows": [\n{body}\n]}}\n'.encode())


def _child(job: Job, pipe: Any) -> None:
    pipe.send(job.work())


def run_jobs(jobs: Iterable[Job], path: Path, workers: int = 1) -> list[Row]:
    """Returns the rows of these jobs. Those that the file already has are not run again."""
    jobs, rows = list(jobs), read_rows(path)
    if rows and json.loads(path.read_text())["environment"] != environment():
        raise SystemExit(f"{path} is from other versions or hardware. Choose another --output.")

    def row_of(job: Job) -> Row | None:
        return next((row for row in rows if job.key.items() <= row.items()), None)

    waiting = [job for job in jobs if row_of(job) is None]
    gc.freeze()  # Or else each job's first collection would copy all of the parent's memory.
    context, running = multiprocessing.get_context("fork"), {}
    try:
        while waiting or running:
            while waiting and len(running) < workers:
                job, (ours, theirs) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_child, args=(job, theirs))
                process.start()
                theirs.close()
                running[ours] = job, process, time.monotonic()
            ready = wait(list(running), timeout=0.5)
            for pipe, (job, process, start) in list(running.items()):
                seconds = time.monotonic() - start
                if pipe in ready or seconds > job.hard_limit:
                    try:
                        row = (
                            pipe.recv() if pipe in ready else {"stopped": True, "seconds": seconds}
                        )
                    except EOFError:
                        if job.if_it_dies is None:
                            raise SystemExit(f"{job.key} failed. Run again to resume.") from None
                        row = job.if_it_dies
                    process.kill()
                    process.join()
                    del running[pipe]
                    rows.append({**job.key, **row})
                    save_rows(path, rows)
                    done = ", ".join(map(str, job.key.values()))
                    print(f"{done}: done, {len(waiting) + len(running)} to go", file=sys.stderr)
    finally:
        for _, process, _ in running.values():
            process.kill()
    return [row for job in jobs if (row := row_of(job))]


def markdown(headers: Iterable[str], rows: Iterable[Iterable[object]]) -> str:
    names = list(headers)
    lines = [
        names,
        ["---"] * len(names),
        *([str(cell).replace("|", r"\|") for cell in row] for row in rows),
    ]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines) + "\n"
