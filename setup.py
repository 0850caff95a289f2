"""Compiles the solver's inner loops. Everything else about the package is in pyproject.toml."""

import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOLDER = "ilp_planner/solver/compiled"
# No fused multiply-add, and no instruction that only this CPU has: plans must repeat everywhere.
FLAGS = ["-shared", "-s", "-O3", "-ffp-contract=off", "-mcpu=baseline"]


class BuildWithZig(build_ext):
    """Builds a plain shared library for ctypes, which serves every version of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        suffix = ".dll" if sys.platform == "win32" else ".so"
        return str(Path(*fullname.split("."))) + suffix

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        self.spawn(
            [sys.executable, "-m", "ziglang", "cc", *FLAGS, *ext.sources, "-o", str(library)]
        )


class ForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


# If the build fails, the package still installs and plans. `ilp-planner doctor` then says so.
library = Extension(
    "ilp_planner.solver.compiled._library",
    sources=[f"{FOLDER}/moves.c", f"{FOLDER}/branches.c"],
    depends=[f"{FOLDER}/common.h"],
    optional=True,
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildWithZig, "bdist_wheel": ForEveryPython})
