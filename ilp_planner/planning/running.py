"""Rates the plan that a running job's log or checkpoint shows."""

from dataclasses import replace

from ilp_planner.adapter.price.catalog import Catalog
from ilp_planner.planning.checking import check_plan, rate_as_given
from ilp_planner.planning.replanning import in_model
from ilp_planner.planning.request import Request
from ilp_planner.problem.data import Problem
from ilp_planner.problem.diff import Shardings
from ilp_planner.problem.rating import Rating, with_request


def rate_running(
    name: str, shardings: Shardings | None, request: Request, catalog: Catalog, problem: Problem
) -> Rating:
    """`catalog` and `problem` are the request's. With no `shardings`, the job's planner failed."""
    if shardings is None:
        return Rating(name, "unrated", faults=("the job's planner found no plan",))
    shardings = in_model(shardings, catalog.model)
    checked = check_plan(catalog, problem, shardings, request.budgets)
    rating = rate_as_given(catalog, checked, shardings, None)
    return replace(with_request(rating, request), name=name)
