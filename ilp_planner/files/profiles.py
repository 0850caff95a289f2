"""Reads and writes machine profiles, and finds the presets."""

import os
from importlib import resources

from ilp_planner.costs.profile import MachineProfile
from ilp_planner.files.envelope import read_as, read_document, write_document
from ilp_planner.files.text import PathLike
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.step import PRESETS
from ilp_planner.wording import format_list

FORMAT_VERSION = 2
MAX_FILE_BYTES = 2**22
PROFILE = "ilp-planner-profile"

ProfileLike = MachineProfile | PathLike
"""A profile, its file, or a preset's name."""


def save_profile(profile: MachineProfile, path: PathLike) -> None:
    """Writes a profile as JSON, which `profile=` and `--profile` take."""
    if not isinstance(profile, MachineProfile):
        raise InvalidInputError(f"save_profile takes a MachineProfile first, not {profile!r}.")
    write_document(path, PROFILE, FORMAT_VERSION, vars(profile))


def load_profile(source: PathLike) -> MachineProfile:
    """Reads a profile's file, or a preset such as `h100`. A file of that name is `./h100`."""
    if isinstance(source, str) and (name := source.strip().lower()) in PRESETS:
        source = str(resources.files("ilp_planner.costs") / "presets" / f"{name}.json")
    if not os.path.lexists(source):
        raise InvalidInputError(
            f"There is no profile {os.fspath(source)!r}. Give a file that `ilp-planner calibrate` "
            f"wrote, or a preset: {format_list(PRESETS)}."
        )
    advice = "`ilp-planner calibrate` writes a profile."
    _, fields = read_document(source, [PROFILE], FORMAT_VERSION, MAX_FILE_BYTES, advice)
    return read_as(MachineProfile, fields, source)


def as_profile(given: ProfileLike | None) -> MachineProfile | None:
    if given is None or isinstance(given, MachineProfile):
        return given
    if not isinstance(given, str | os.PathLike):
        raise InvalidInputError(
            f"profile must be a MachineProfile, a path or a preset's name, not {given!r}."
        )
    return load_profile(given)
