"""Compiles the solver's inner loops. Everything else about the package is in pyproject.toml."""

import runpy
import sys
from pathlib import Path

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext

FOLDER = Path("ilp_planner/solver/compiled")
# No fused multiply-add, and no instruction that only this CPU has: plans must repeat everywhere.
FLAGS = ["-shared", "-s", "-O3", "-ffp-contract=off", "-mcpu=baseline"]


class BuildWithZig(build_ext):
    """Builds a plain shared library, which cffi loads in every version of Python."""

    def get_ext_filename(self, fullname: str) -> str:
        suffix = ".dll" if sys.platform == "win32" else ".so"
        return str(Path(*fullname.split("."))) + suffix

    def build_extension(self, ext: Extension) -> None:
        library = Path(self.get_ext_fullpath(ext.name))
        library.parent.mkdir(parents=True, exist_ok=True)
        digest = runpy.run_path(str(FOLDER / "building.py"))["source_digest"]()
        compiler = [sys.executable, "-m", "ziglang", "cc", *FLAGS, f"-DSOURCE_DIGEST={digest}u"]
        self.spawn([*compiler, *ext.sources, "-o", str(library)])


class ForEveryPython(bdist_wheel):
    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


library = Extension(
    "ilp_planner.solver.compiled._library",
    sources=sorted(path.as_posix() for path in FOLDER.glob("[!.]*.c")),
)
setup(ext_modules=[library], cmdclass={"build_ext": BuildWithZig, "bdist_wheel": ForEveryPython})
