"""The binding of the C code, and what a user is told when that code is not built."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from ilp_planner.solver.compiled import library
from ilp_planner.solver.compiled.library import Struct, dtype_of, fields_of

ROOT = Path(__file__).parents[2]
COMPILED = "ilp_planner/solver/compiled"
PROBLEM = ROOT / "tests/samples/problem-v1.json"


@pytest.fixture
def checkout(tmp_path):
    """Returns a built copy of this checkout."""
    shutil.copytree(ROOT / "ilp_planner", tmp_path / "ilp_planner")
    shutil.copy(ROOT / "setup.py", tmp_path)
    return tmp_path


def run(folder, *arguments):
    return subprocess.run([sys.executable, *arguments], cwd=folder, capture_output=True, text=True)


def doctor_in(folder, first_on_path):
    """Runs `doctor` from the package in `first_on_path`. It leaves out the slow try of TorchRec."""
    code = (
        f"import sys; sys.path[0] = {str(first_on_path)!r}\n"
        "import dataclasses, json; from ilp_planner.commands import doctor\n"
        "doctor._PLAN = doctor._SOLVE; print(json.dumps(dataclasses.asdict(doctor.doctor())))"
    )
    return json.loads(run(folder, "-c", code).stdout)


def unbuild(checkout):
    (checkout / COMPILED / library._FILE_NAME).unlink()


def damage(checkout):
    (checkout / COMPILED / library._FILE_NAME).write_text("not a library")


def change_a_constant(checkout):
    source = checkout / COMPILED / "moves.c"
    source.write_text(source.read_text().replace("BATCH = ", "BATCH = 1"))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(unbuild, "is not built"), (damage, "does not load"), (change_a_constant, "is out of date")],
)
def test_a_checkout_without_a_current_build_does_not_solve_and_says_what_to_run(
    checkout, spoil, words
):
    spoil(checkout)
    done = run(checkout, "-m", "ilp_planner", "solve", PROBLEM)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert words in done.stderr and f"pip install --editable {checkout}" in done.stderr


def test_doctor_tells_an_install_without_the_library_to_reinstall_and_nothing_else(checkout):
    unbuild(checkout)
    (checkout / "setup.py").unlink()
    found = doctor_in(checkout, first_on_path=checkout)
    (fix,) = found["fixes"]
    assert not found["can_solve"] and "pip install --force-reinstall" in fix


def test_doctor_tries_its_own_package_and_not_an_unbuilt_one_in_the_working_directory(checkout):
    unbuild(checkout)
    assert doctor_in(checkout, first_on_path=ROOT)["can_solve"]


def arrays_for_state():
    fields = fields_of("State").items()
    return {n: np.zeros(2, dtype_of(t.item.cname)) for n, t in fields if t.kind == "pointer"}


def test_c_and_numpy_see_the_same_fields_of_an_array_of_structs():
    state = Struct("State", arrays_for_state())
    state.c.lifted[1].was.slot, state.arrays["lifted"]["size"][1] = 7, 0.5
    assert state.arrays["lifted"]["was"]["slot"].tolist() == [0, 7]
    assert state.c.lifted[1].size == 0.5


def test_a_missing_array_and_fractions_for_integers_are_refused():
    arrays = arrays_for_state()
    with pytest.raises(TypeError, match="Cannot cast"):
        Struct("State", arrays | {"term": np.array([0.5])})
    del arrays["term"]
    with pytest.raises(KeyError, match="term"):
        Struct("State", arrays)
