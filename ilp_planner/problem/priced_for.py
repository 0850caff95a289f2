"""What a problem was priced for, whichever format it was saved in."""

from ilp_planner.problem.data import Problem


def batch_size_of(problem: Problem) -> int | None:
    if problem.conditions:
        return problem.conditions.batch_size
    return next((table.demand.batch_size for table in problem.tables if table.demand), None)


def declares_sgd(problem: Problem) -> bool:
    """Whether its tables with SGD have that by declaration, and not for want of another."""
    return bool(problem.conditions and problem.conditions.declares_sgd)


def recomputed_in(problem: Problem) -> tuple[str, ...]:
    return problem.conditions.recomputed if problem.conditions else ()


def may_replicate(problem: Problem) -> bool:
    distinct = {id(table.options): table.options for table in problem.tables}.values()
    return any(option.kernel == "dense" for options in distinct for option in options)


def has_old_count(problem: Problem) -> bool:
    """Whether it was priced from a model, and saved in a format before 4."""
    is_priced = any(table.demand for table in problem.tables)
    return not problem.conditions.counts_peak if problem.conditions else is_priced
