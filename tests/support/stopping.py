"""Searches that end by counted work alone, so that no test depends on the machine's speed."""

from contextlib import contextmanager

from ilp_planner import SolverOptions
from ilp_planner.problem.validation import require_timeout
from ilp_planner.solver.parameters import TUNING
from ilp_planner.solver.search import check, find_plan
from ilp_planner.solver.starting import Search
from ilp_planner.solver.stopping import Deadline, StoppingRule

EXACT = SolverOptions(gap=0)
WITHOUT_DEADLINES = (
    "from ilp_planner.solver import stopping\n"
    "stopping.deadline_in = lambda _: stopping.Deadline()\n"
)
"""Code that does for a subprocess what conftest.py does for the tests' own process."""


def no_deadline(seconds):
    require_timeout(seconds)
    return Deadline()


def solve_with_work(problem, work, options=EXACT, **settings):
    search = Search(StoppingRule(work), options, **settings)
    return check(find_plan(problem, search), search)


@contextmanager
def tuned(parameters=TUNING, **changes):
    """Changes some of the solver's constants for a while."""
    usual = dict(vars(parameters))
    vars(parameters).update(changes)
    try:
        yield
    finally:
        vars(parameters).update(usual)
