"""Writes a problem's textbook program in MPS, for another solver."""

from ilp_planner.files.text import PathLike, write_atomically
from ilp_planner.problem.data import Problem
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.goals import goal_named
from ilp_planner.problem.settings import limits_of
from ilp_planner.solver.plain.model import Program, add_goal, binaries_of

MAX_BINARIES = 2_000_000


def export_mps(problem: Problem, path: PathLike) -> None:
    """Writes free-format MPS. Its optimum is the first goal's, in milliseconds or in GiB."""
    if (size := binaries_of(problem)) > MAX_BINARIES:
        raise InvalidInputError(
            f"The textbook model would have about {size:,} binaries, and the limit is "
            f"{MAX_BINARIES:,}. Export a smaller problem."
        )
    program = Program(problem)
    for goal, limit in limits_of(problem.objective).items():
        add_goal(program, goal, limit)
    program.model.minimize(add_goal(program, goal_named(problem.objective.minimize)))
    program.model.name = "ilp_planner_textbook_v2"
    write_atomically(path, program.model.export_to_mps_string().encode())
