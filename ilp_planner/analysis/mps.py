"""Writes a problem's textbook program in MPS, for another solver."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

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
        add_goal(program, goal, limit, unit=limit or 1)  # So no tolerance can hide a small limit.
    program.model.minimize(add_goal(program, goal_named(problem.objective.minimize)))
    write_atomically(path, "\n".join(_lines(program.model.export_to_proto())).encode())


def _lines(model: Any) -> Iterator[str]:
    """OR-Tools' own writer keeps six digits, which would change what fits a nearly full rank.

    Each of the program's rows has one side or is an equation, and each variable starts at 0.
    """
    yield from ("NAME ilp_planner_textbook_v2", "ROWS", " N cost")
    entries, sides = defaultdict(list), []
    for number, row in enumerate(model.constraint):
        low, high = row.lower_bound, row.upper_bound
        yield f" {'E' if low == high else 'G' if high == math.inf else 'L'} r{number}"
        sides.append(f" rhs r{number} {low if high == math.inf else high!r}")
        for index, value in zip(row.var_index, row.coefficient, strict=True):
            entries[index].append(f"r{number} {value!r}")
    yield "COLUMNS"
    bounds = []
    for index, column in enumerate(model.variable):
        name = column.name or f"v{index}"
        for entry in (f"cost {column.objective_coefficient!r}", *entries[index]):
            yield f" {name} {entry}"
        if column.is_integer:
            bounds.append(f" BV bound {name}")
        elif column.upper_bound < math.inf:
            bounds.append(f" UP bound {name} {column.upper_bound!r}")
    yield from ("RHS", *sides, "BOUNDS", *bounds, "ENDATA", "")
