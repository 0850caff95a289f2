"""Reads the logs of NVIDIA's nccl-tests, and of its ports, which have the same format."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from ilp_planner.costs.collectives import Shape
from ilp_planner.costs.profile import COLLECTIVES, Collective
from ilp_planner.files.text import PathLike, read_text
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.wording import format_list

MAX_FILE_BYTES = 2**26
_NAMES: dict[str, Collective] = {name.replace("_", ""): name for name in COLLECTIVES}
_START = re.compile(r"Collective test starting:\s*(\w+)|\b(\w+_perf)(?:_mpi)?\b(?!\S*\.\w)")
_SETTINGS = re.compile(r"#\s*nThread\s+\d+\s+nGpus")
_RANK = re.compile(r"#\s*Rank\s+(\d+)\s+(?:Group\s+(\d+)\s+)?Pid\s+\d+\s+on\s+(\S+)\s+device(.*)")
_DEVICE = re.compile(r"\s*(\d+)?\s*(?:\[([^]]*)\])?")
_TAG = re.compile(r"\[[^][\s]+,\d+\](?:\[[^][]*\])?<std(?:out|err|diag)>:")
_NUMBER = r"\d+(?:\.\d+)?(?:e[+-]?\d+)?"
# The size, the count, the type, perhaps the reduction and the root, the time and two bandwidths.
_ROW = re.compile(
    rf"(?:^|\s)(\d{{1,15}})\s+\d+\s+[a-z]\w*\s+(?:[a-z]\w*\s+)?(?:-1\s+|\d+\s+(?=\S+\s+\S+\s+\d+\.\d+\s+\S+\s+\S+\s+\d+\.\d+))?"
    rf"({_NUMBER})\s+\d+\.\d+\s+\d+\.\d+(?:\s|$)"
)


@dataclass(frozen=True)
class _Place:
    """Where a rank ran. `host` is its machine's name up to the first dot."""

    rank: int
    group: str
    host: str
    index: str
    bus: str


@dataclass
class _Section:
    """One run of one test, as far as it has been read."""

    line: int
    test: str = ""
    device: str = ""
    places: list[_Place] = field(default_factory=list)
    timings: list[tuple[float, float]] = field(default_factory=list)


@dataclass(frozen=True)
class NcclRun:
    """One run of one test. Each timing is one rank's buffer in bytes, and a call's milliseconds.

    Attributes:
        collective: It is None for a test that no sharding type needs, such as `sendrecv`.
    """

    test: str
    collective: Collective | None
    device: str
    shape: Shape
    timings: tuple[tuple[float, float], ...]
    first_host: str = ""


def _untagged(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line's number and text, as they would be without `mpirun --tag-output`.

    A tag stands before each flush, so a row comes in pieces, with other ranks' output between.
    """
    unfinished: dict[str, str] = {}
    for number, line in enumerate(text.splitlines(), start=1):
        tags = _TAG.findall(line)
        before, *pieces = _TAG.split(line)
        for tag, piece in zip(tags, pieces, strict=True):
            unfinished[tag] = unfinished.get(tag, "") + piece
        yield number, unfinished.pop(tags[-1]) if tags else before


def _sections(text: str) -> Iterator[_Section]:
    """A test's name comes from its own line, or else from the command that a script echoed."""
    section = _Section(1)
    for number, line in _untagged(text):
        line = line[:1000]
        start = None if "concluded" in line else _START.search(line)
        if (start or _SETTINGS.search(line)) and (section.timings or section.places):
            yield section
            section = _Section(number, section.test)
        if start:
            section.test = start[1] or start[2]
        elif rank := _RANK.search(line):
            index, bus = next(_DEVICE.finditer(rank[4])).groups("")
            section.places.append(_Place(int(rank[1]), rank[2] or "0", rank[3], index, bus))
            section.device = rank[4].rpartition("]")[2].strip()
        elif row := _ROW.search(line):
            section.timings.append((float(row[1]), float(row[2]) / 1000))
    yield section


def _collective_in(words: str) -> Collective | None:
    """Reads a test's or a file's name. `alltoallv` is another test than `alltoall`."""
    if re.search(r"(toall|to_all|gather|scatter)v(perf|[^a-z0-9]|$)", words.lower()):
        return None
    letters = re.sub("[^a-z]", "", words.lower())
    found = [name for key, name in _NAMES.items() if key in letters]
    return found[0] if len(found) == 1 else None


def _machines(places: Sequence[_Place]) -> list[tuple[str, int]]:
    """Tells apart machines whose names differ only after a dot, by their devices' repeating.

    Where each rank sees only its own device, all have one index, and the bus tells them apart.
    """
    is_by_index = len({place.index for place in places}) > 1
    seen: Counter[tuple[str, str]] = Counter()
    machines = []
    for place in places:
        device = place.index if is_by_index else place.bus
        machines.append((place.host, seen[place.host, device] if device else 0))
        seen[place.host, device] += 1
    return machines


def _shape(section: _Section, where: str) -> Shape:
    """With `NCCL_TESTS_SPLIT`, several groups run the test at once. The first stands for all."""
    places = sorted(section.places, key=lambda place: place.rank)
    if len({place.rank for place in places}) < len(places):
        raise InvalidInputError(
            f"{where} lists a rank twice, so it mixes the output of several runs. A build of "
            "nccl-tests without MPI runs each host alone: build it with MPI=1."
        )
    if [place.rank for place in places] != list(range(max(len(places), 1))):
        raise InvalidInputError(
            f"{where} does not list all of its ranks, in lines like '# Rank 0 Group 0 Pid 1 on "
            "host0 device 0'. Give the whole log."
        )
    pairs = list(zip(_machines(places), (place.group for place in places), strict=True))
    if len(set(pairs)) > len(dict(pairs)):
        raise InvalidInputError(
            f"{where} splits each host's ranks over several groups, as NCCL_TESTS_SPLIT_MASK or "
            "NCCL_TESTS_SPLIT does. Each group then has a part of a host's links, and a job's "
            "collectives have all. Run it without that variable."
        )
    hosts = Counter(machine for machine, group in pairs if group == places[0].group)
    if len(sizes := set(hosts.values())) > 1:
        raise InvalidInputError(
            f"{where} has hosts with {format_list(sorted(sizes))} ranks. Run it with equal hosts."
        )
    return len(hosts), sizes.pop()


def read_nccl_log(path: PathLike) -> list[NcclRun]:
    """Returns each run in the log, with its out-of-place times."""
    runs = []
    for section in _sections(read_text(path, MAX_FILE_BYTES)):
        if not (timings := tuple(pair for pair in section.timings if min(pair) > 0)):
            continue
        where = f"The run from line {section.line} of {path}"
        collective = _collective_in(section.test or os.path.basename(path))
        if not (collective or section.test):
            raise InvalidInputError(
                f"{where} does not name its test, as older nccl-tests do not. Put one of "
                f"{format_list(COLLECTIVES)} in the file's name, with one test to a file."
            )
        shape, host = _shape(section, where), section.places[0].host
        runs.append(NcclRun(section.test, collective, section.device, shape, timings, host))
    if not runs:
        raise InvalidInputError(
            f"{path} has no timings of nccl-tests. Give the output of a test such as alltoall_perf."
        )
    if (
        len(runs) > 1
        and not any(run.test for run in runs)
        and len({run.shape for run in runs}) < len(runs)
    ):
        raise InvalidInputError(
            f"{path} has {len(runs)} runs that do not name their tests, so they may be of "
            "different collectives. Save each in a file of its own."
        )
    return runs
