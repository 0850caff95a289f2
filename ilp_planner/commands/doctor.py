"""`doctor`, which checks that the installed versions work together."""

import platform
import subprocess
import sys
from dataclasses import dataclass
from importlib import metadata

from packaging.version import Version

from ilp_planner import __version__
from ilp_planner.install import TESTED_TORCHREC, install_advice
from ilp_planner.solver.compiled.building import build_command

_PACKAGES = (
    "ortools",
    "numpy",
    "protobuf",
    "torch",
    "torchrec",
    "fbgemm-gpu",
    "fbgemm-gpu-cpu",
    "torch-npu",
)
_SOLVE = (
    "from ilp_planner import Problem, solve\n"
    "from ilp_planner.solver.compiled.library import library\n"
    "library()\n"
    "solve(Problem.from_arrays([[1]], [[1]], [1]))"
)
_PLAN = (
    "from ilp_planner import Setup, plan_tables\n"
    "from ilp_planner.files.tablelist import TableSpec\n"
    "plan_tables([TableSpec('a', 8, 8)], Setup(ranks=2, hbm='1GiB'))"
)


@dataclass(frozen=True)
class Checkup:
    """The state of the install. `can_solve` and `can_plan` come from really trying each."""

    versions: dict[str, str | None]
    can_solve: bool
    can_plan: bool
    problems: tuple[str, ...]
    fixes: tuple[str, ...]

    @property
    def ok(self) -> bool:
        return self.can_solve and self.can_plan


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _failure(code: str) -> str | None:
    """Runs the code in a process of its own, since a broken install can crash on import."""
    # Without our own path, it would import a checkout in the working directory, perhaps unbuilt.
    code = f"import sys; sys.path[:] = {list(map(str, sys.path))!r}\n{code}"
    try:
        done = subprocess.run(
            [sys.executable, "-c", code], capture_output=True, text=True, timeout=120
        )
    except subprocess.TimeoutExpired:
        return "no answer in 120 s"
    errors = [line for line in done.stderr.splitlines() if "Error" in line and line[:1] != " "]
    return None if done.returncode == 0 else (errors or [f"exit code {done.returncode}"])[0]


def known_conflicts(versions: dict[str, str | None], can_plan: bool) -> list[str]:
    def minor(name: str) -> tuple[int, ...] | None:
        return Version(found).release[:2] if (found := versions.get(name)) else None

    torch, torchrec = minor("torch"), minor("torchrec")
    fbgemm = minor("fbgemm-gpu-cpu") or minor("fbgemm-gpu")
    found = []
    if versions.get("fbgemm-gpu") and versions.get("fbgemm-gpu-cpu"):
        found.append("fbgemm-gpu and fbgemm-gpu-cpu are both installed, and share their files.")
    if torch and fbgemm and fbgemm[0] == 1 and torch != (2, fbgemm[1] + 5):
        found.append(
            f"fbgemm 1.{fbgemm[1]} is built for torch 2.{fbgemm[1] + 5}, not {versions['torch']}."
        )
    if torchrec and torchrec > Version(TESTED_TORCHREC[-1]).release[:2]:
        found.append(
            f"TorchRec {versions['torchrec']} is newer than the tested {TESTED_TORCHREC[-1]}."
        )
    if torchrec and torchrec < Version(TESTED_TORCHREC[0]).release[:2]:
        found.append(
            f"TorchRec {versions['torchrec']} is older than the tested {TESTED_TORCHREC[0]}."
        )
    if versions.get("torch-npu") and not can_plan:
        found.append("Without Huawei's CANN, torch-npu breaks torch: pip uninstall -y torch-npu")
    return found


def _fixes(solving: str | None, planning: str | None) -> list[str]:
    """Returns the commands that mend these two failures."""
    build, fixes = build_command(), []
    if solving:
        fixes.append(build if build in solving else "pip install --upgrade ortools numpy protobuf")
    if planning and build not in planning:
        fixes += install_advice().splitlines()
    return fixes


def doctor() -> Checkup:
    """Tries to solve a problem and to plan a model, and says what would fix a failure."""
    versions = {"ilp-planner": __version__, "python": platform.python_version()}
    found = {**versions, **{package: _version(package) for package in _PACKAGES}}
    solving, planning = _failure(_SOLVE), _failure(_PLAN)
    problems = [f"Solving fails: {solving}"] if solving else []
    problems += [f"Planning a TorchRec model fails: {planning}"] if planning else []
    fixes = _fixes(solving, planning)
    problems += known_conflicts(found, not planning)
    return Checkup(found, not solving, not planning, tuple(problems), tuple(fixes))
