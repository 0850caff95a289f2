"""The folder in which a job keeps its plan, its profile and its report. Only rank 0 sees it."""

import os
from dataclasses import dataclass
from pathlib import Path

from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.profiles import load_profile, save_profile
from ilp_planner.files.saved import load_plan, save_plan
from ilp_planner.files.text import PathLike, check_writable, keep_copy
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.result import PlanResult
from ilp_planner.report.html import save_report

PLAN_FILE, PROFILE_FILE, REPORT_FILE = "plan.json", "profile.json", "report.html"


@dataclass(frozen=True)
class Folder:
    """What the folder held when the job started. With no `path`, nothing is kept."""

    path: Path | None = None
    plan: PlanResult | None = None
    profile: MachineProfile | None = None

    def check_writable(self) -> None:
        """Fails before the long work, whose results would be lost."""
        if self.path:
            try:
                self.path.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise InvalidInputError(
                    f"Cannot make the folder {self.path}: {error.strerror}."
                ) from None
            for name in (PLAN_FILE, PROFILE_FILE, REPORT_FILE):
                check_writable(self.path / name)

    def keep_profile(self, profile: MachineProfile | None) -> None:
        if self.path and profile and profile != self.profile:
            keep_copy(self.path / PROFILE_FILE)
            save_profile(profile, self.path / PROFILE_FILE)

    def keep_plan(self, result: PlanResult) -> None:
        if self.path:
            keep_copy(self.path / PLAN_FILE)
            save_plan(result, self.path / PLAN_FILE)
            save_report(result, self.path / REPORT_FILE)


def open_folder(folder: PathLike | None) -> Folder:
    """A file that does not load is an error, so that it is never written over."""
    if folder is None:
        return Folder()
    plan, profile = Path(folder) / PLAN_FILE, Path(folder) / PROFILE_FILE
    try:
        return Folder(
            Path(folder),
            load_plan(plan) if os.path.lexists(plan) else None,
            load_profile(profile) if os.path.lexists(profile) else None,
        )
    except InvalidInputError as error:
        raise InvalidInputError(
            f"{error} The file is left as it is: restore it, or move it away. Without {PLAN_FILE}, "
            "give the job's checkpoint as previous, so that it still loads."
        ) from None
