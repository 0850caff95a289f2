"""The arguments that several commands have."""

from typing import Annotated

import typer

from ilp_planner.commands.settings import PROFILE_HELP

Source = Annotated[
    str,
    typer.Argument(
        metavar="FILE",
        help="A table list (CSV, TSV, .xlsx or JSON), a job's log or checkpoint, or "
        "package.module:factory.",
    ),
]
PlanFile = Annotated[
    str,
    typer.Argument(
        metavar="PLAN", help="A file that `plan --output` wrote, or a job's log or checkpoint."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print only JSON on stdout.")]
PlanOut = Annotated[str | None, typer.Option("--output", "-o", help="Save the plan here.")]
HtmlOut = Annotated[str | None, typer.Option(help="Save a report here.")]
Profile = Annotated[str | None, typer.Option(help=PROFILE_HELP)]
