"""Applies the examples in the architecture page to a copy of the package, and tries them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.stopping import WITHOUT_DEADLINES

ROOT = Path(__file__).parent.parent
AGAINST_BRUTE_FORCE = """
import dataclasses, math
import ilp_planner
from ilp_planner import NoPlanError, Objective, PlacementRules, Setup, SolverOptions
from ilp_planner import Goals, load_problem, save_problem, solve
from ilp_planner.commands.parsing import parse_flags
from benchmarks.scip import solve_textbook
from tests.support.seeds import some
from tests.support.problems import GIB, brute_force, random_problem

assert {folder!r} in ilp_planner.__file__
changed = 0
for seed in some(range(70)):
    plain = dataclasses.replace(random_problem(seed, 200), rules=PlacementRules(), host_order=())
    plain = dataclasses.replace(plain, objective=Objective())
    given = dataclasses.replace(plain, {change})
    save_problem(given, "problem.json")
    assert load_problem("problem.json") == given
    best, (_, second_opinion) = brute_force(given), solve_textbook(given)
    try:
        result = solve(given, solver=SolverOptions(gap=0))
    except NoPlanError as error:
        assert best is None and second_opinion is None
        changed += any("different_hosts" in rule for rule in error.diagnosis.rules)
        continue
    cost = result.objective_ms or result.objective_bytes or 0
    assert math.isclose(cost, best, rel_tol=2e-7) and result.status == "optimal"
    assert math.isclose(second_opinion, best / {unit}, rel_tol=1e-6, abs_tol=1e-6)
    changed += best != brute_force(plain)
assert changed >= 1

from typer.testing import CliRunner
from ilp_planner.cli.main import app
assert {word!r} in CliRunner().invoke(app, ["plan", "--help"], env=dict(COLUMNS="200")).stdout
"""


@pytest.mark.parametrize(
    ("heading", "most_files", "change", "unit", "word"),
    [
        (
            "Add a placement rule",
            3,
            "rules=parse_flags(Setup(different_hosts=['t0,t1']), Goals()).rules",
            "1",
            "--different-hosts",
        ),
        ("Add a goal", 1, "objective=Objective('peak_ddr')", "GIB", "peak_ddr"),
    ],
)
@pytest.mark.slow
def test_an_example_works_from_end_to_end(heading, most_files, change, unit, word, tmp_path):
    page = (ROOT / "docs" / "explanation" / "architecture.md").read_text()
    section = page.split(f"## {heading}\n")[1].split("\n## ")[0]
    patches = re.findall(r"```diff\n(.*?)```", section, re.DOTALL)
    assert "".join(patches).count("+++ ") == most_files
    shutil.copytree(ROOT / "ilp_planner", tmp_path / "ilp_planner")
    subprocess.run(["git", "apply"], input="".join(patches), text=True, cwd=tmp_path, check=True)
    script = AGAINST_BRUTE_FORCE.format(folder=str(tmp_path), change=change, unit=unit, word=word)
    code = f"import sys; sys.path.insert(1, {str(ROOT)!r})\n{WITHOUT_DEADLINES}{script}"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
