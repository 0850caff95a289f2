"""What importing the package loads. `lint-imports` checks the direction of imports."""

import pydoc
import re
import subprocess
import sys
from pathlib import Path

import ilp_planner


def test_importing_the_package_loads_neither_torch_nor_ortools():
    code = (
        "import sys; from ilp_planner import Problem; print({'torch', 'ortools'} & {*sys.modules})"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_every_public_name_loads():
    assert all(getattr(ilp_planner, name).__name__ == name for name in ilp_planner.__all__)


def test_the_settings_of_the_commands_load_without_typer():
    code = "import sys; from ilp_planner import Goals, Setup; print('typer' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


def test_help_works_though_one_name_needs_a_newer_torchrec():
    assert "ILPShardingPlanner" in pydoc.render_doc(ilp_planner)


def test_the_reference_lists_every_public_name():
    page = (Path(__file__).parent.parent / "docs" / "reference" / "api.md").read_text()
    listed = re.findall(r"^::: ilp_planner\.(\w+)$", page, re.MULTILINE)
    assert sorted(listed) == sorted([*ilp_planner.__all__, "ILPPlannerProvider"])
