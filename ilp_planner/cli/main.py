"""The `ilp-planner` command: its arguments, and what it prints."""

import dataclasses
import logging
import sys
from typing import Annotated, Any

import typer

from ilp_planner import __version__
from ilp_planner.analysis.verification import Verdict
from ilp_planner.cli import timing
from ilp_planner.cli.answers import fields_of, hot_spots_of
from ilp_planner.cli.arguments import HtmlOut, Json, PlanFile, PlanOut, Profile, Source
from ilp_planner.cli.flags import with_flags
from ilp_planner.cli.terminal import Output, terminal
from ilp_planner.commands import demo as demo_command
from ilp_planner.commands.compare import compare_planners, compare_plans
from ilp_planner.commands.doctor import doctor as check_install
from ilp_planner.commands.explain import explain_plan
from ilp_planner.commands.outputs import check_outputs, save_page
from ilp_planner.commands.plan import Planned, plan_tables, save_outputs, solve_file
from ilp_planner.commands.running import refuse_flags
from ilp_planner.commands.settings import Goals, Setup
from ilp_planner.commands.size import nothing_fits, parse_prices, parse_target, size_cluster
from ilp_planner.commands.verify import verify_job, verify_plan, verify_tables
from ilp_planner.costs.devices import DEVICES
from ilp_planner.describe.assumptions import assumption_rows
from ilp_planner.describe.summary import format_details
from ilp_planner.files.numbers import parse_sizes
from ilp_planner.files.running import read_running_job
from ilp_planner.files.saved import result_fields
from ilp_planner.problem.errors import InvalidInputError
from ilp_planner.problem.live_rows import room_for_rows
from ilp_planner.report import advice, buying, grids, text

app = typer.Typer(
    help="Plans the sharding of TorchRec embedding tables, with a proved bound.\n\n"
    "Exit codes: 0 done, 1 a check failed, 2 bad input, 3 no plan exists, 4 out of time.\n\n"
    "Example: ilp-planner plan tables.csv --ranks 8 --hbm 40GiB",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


@app.callback(invoke_without_command=True)
def _root(
    version: Annotated[bool, typer.Option("--version", help="Print the version.")] = False,
) -> None:
    if version:
        print(f"ilp-planner {__version__}")


def _groups(words: str) -> Any:
    return typer.Option(help=words, rich_help_panel="2D parallelism", show_default=False)


def _deliver(out: Output, planned: Planned, output: str | None, html: str | None) -> None:
    result, execution = planned.result, planned.execution
    save_outputs(planned, output, html, out.progress)
    out.data = {**result_fields(result), "assumed": planned.assumed}
    if room := room_for_rows(result):
        out.data["room_for_live_rows"] = room
    out.data["conditions"] = assumption_rows(result.problem)
    out.parts = [*advice.opening(result, planned.running), "", text.placements(result)]
    out.parts += format_details(result).split("\n")
    if planned.running:
        out.data["running"] = planned.running
    if planned.groups:
        out.data["groups"] = planned.groups
        out.parts += ["", text.table(grids.groups(planned.groups))]
        out.parts += text.chosen_group(result, planned.groups).split("\n")
    if execution:
        out.data["execution"] = execution.summary()
        out.parts += repr(execution).split("\n")
    out.parts += text.assumed(planned.assumed)
    out.parts += [f"Saved {path}" for path in (output, html) if path]


@app.command()
@with_flags
def plan(
    source: Source,
    setup: Setup,
    goals: Goals,
    output: PlanOut = None,
    html: HtmlOut = None,
    export_problem: Annotated[
        str | None, typer.Option(help="Save the priced problem here.")
    ] = None,
    group_size: Annotated[
        str | None, _groups("The ranks of one sharding group, or auto to try each size.")
    ] = None,
    sync_every: Annotated[
        int | None, _groups("Steps from one synchronisation to the next. Default: 1.")
    ] = None,
    group_layout: Annotated[
        str | None, _groups("strided (default), or contiguous as with use_inter_host_allreduce.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Plan a table list, a model, or a running job from its log or checkpoint.

    Example: ilp-planner plan tables.csv --ranks 8 --hbm 40GiB --batch-size 8192 --output plan.json
    """
    with terminal(as_json) as out:
        outputs = {"--output": output, "--html": html, "--export-problem": export_problem}
        check_outputs(source, outputs, setup.previous, setup.profile)
        planned = plan_tables(
            source,
            setup,
            goals,
            export_problem=export_problem,
            on_progress=out.progress,
            group_size=group_size,
            sync_every=sync_every,
            group_layout=group_layout,
        )
        _deliver(out, planned, output, html)


@app.command()
@with_flags
def solve(
    problem: Annotated[str, typer.Argument(help="A file that `plan --export-problem` wrote.")],
    goals: Goals,
    output: PlanOut = None,
    html: HtmlOut = None,
    profile: Profile = None,
    as_json: Json = False,
) -> None:
    """Solve a priced problem. This needs no torch.

    Example: ilp-planner solve problem.json --objective max_rank
    """
    with terminal(as_json) as out:
        check_outputs(problem, {"--output": output, "--html": html}, profile=profile)
        _deliver(out, solve_file(problem, goals, out.progress, profile), output, html)


@app.command()
@with_flags
def verify(
    plan: PlanFile,
    setup: Setup,
    tables: Annotated[
        str | None,
        typer.Option(help="Check the layout against this table list or factory. Needs TorchRec."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check a plan as it is, on other devices or with grown tables.

    A saved plan takes --hbm, --ddr, --ssd and --profile, and with --tables also --batch-size and
    --optimizer. The other flags supply what a log or a checkpoint lacks.

    With --tables, each table keeps its sharding type, kernel and ranks, and one that came or went
    is a fault. A calibrated profile must be given again, and a file of format 1 needs --batch-size.
    A Budget is not checked, and a larger batch is refused where the reserve has a fixed size.

    Example: ilp-planner verify plan.json --hbm 24GiB

    Example: ilp-planner verify plan.json --tables grown.csv
    """
    with terminal(as_json) as out:
        job = read_running_job(plan)
        verdict = verify_job(job, setup, tables) if job else _verify_file(plan, setup, tables)
        out.data = fields_of(verdict) | hot_spots_of(verdict)
        out.parts, out.failed = text.verification(verdict), not verdict.valid


def _verify_file(plan: str, setup: Setup, tables: str | None) -> Verdict:
    refuse_flags(setup, plan, but=("hbm", "ddr", "ssd", "profile", "batch_size", "optimizer"))
    given = {"hbm": setup.hbm, "ddr": setup.ddr, "ssd": setup.ssd}
    sizes: dict[str, Any] = {
        f"{n}_bytes": parse_sizes(size, f"--{n}") for n, size in given.items() if size
    }
    batch, optimizer, profile = setup.batch_size, setup.optimizer, setup.profile
    if tables is not None:
        return verify_tables(
            plan, tables, batch_size=batch, optimizer=optimizer, **sizes, profile=profile
        )
    if batch is not None or optimizer is not None:
        raise InvalidInputError("--batch-size and --optimizer need --tables, to price again.")
    return verify_plan(plan, **sizes, profile=profile)


@app.command()
@with_flags
def explain(
    plan: PlanFile,
    setup: Setup,
    table: Annotated[str | None, typer.Argument(help="Price this table's other options.")] = None,
    timeout: Annotated[
        float | None, typer.Option(help="A deadline in seconds, for all the solves together.")
    ] = None,
    work: Annotated[float | None, typer.Option(help="For each solve. Default: by size.")] = None,
    html: HtmlOut = None,
    as_json: Json = False,
) -> None:
    """Say what to change and what limits a plan, or what a table's other options would cost.

    A saved plan takes --profile. The other flags supply what a log or a checkpoint lacks.

    Example: ilp-planner explain job.log --html advice.html

    Example: ilp-planner explain plan.json user_id
    """
    with terminal(as_json) as out:
        check_outputs(plan, {"--html": html}, setup.previous, setup.profile)
        found = explain_plan(
            plan, table, setup=setup, timeout_seconds=timeout, work=work, on_trial=out.progress
        )
        save_page(found, html, out.progress)
        out.data = fields_of(found) | hot_spots_of(found.trials[0])
        out.parts = text.explanation(found) + [f"Saved {html}"] * bool(html)


@app.command()
@with_flags
def compare(
    source: Source,
    setup: Setup,
    goals: Goals,
    second: Annotated[
        str | None,
        typer.Argument(
            metavar="[PLAN]", help="A saved plan, a log or a checkpoint, to compare with FILE."
        ),
    ] = None,
    as_json: Json = False,
) -> None:
    """Show TorchRec's plan or a running job's beside ours, or one plan beside another.

    Example: ilp-planner compare tables.csv --ranks 8 --hbm 40GiB

    Example: ilp-planner compare old.json new.json
    """
    with terminal(as_json) as out:
        if second:
            found = compare_plans(source, second, profile=setup.profile, setup=setup)
        else:
            found = compare_planners(source, setup, goals, on_progress=out.progress)
        out.data = fields_of(found)
        out.parts = text.comparison(found)
        out.parts += text.conditions(found.conditions) + text.assumed(found.assumed)


@app.command()
@with_flags
def size(
    source: Source,
    setup: Setup,
    goals: Goals,
    device: Annotated[
        list[str] | None,
        typer.Option(help=f"Any of {', '.join(DEVICES)}. Repeat the flag to compare several."),
    ] = None,
    price: Annotated[
        list[str] | None, typer.Option(help="h100=2.50: one device's price for an hour.")
    ] = None,
    dense_ms: Annotated[
        float | None, typer.Option(help="The dense model's time in a step, at --batch-size.")
    ] = None,
    samples_per_second: Annotated[
        str | None, typer.Option(help="The target, for all ranks together, as 2000000 or 2M.")
    ] = None,
    largest_batch: Annotated[
        bool, typer.Option("--largest-batch", help="Find the largest batch that fits on --ranks.")
    ] = False,
    html: HtmlOut = None,
    as_json: Json = False,
) -> None:
    """Recommend the cheapest cluster or, given --ranks, the least HBM or the largest batch.

    Only the first goal is searched, and no sharding groups. A device's sizes share the work of
    several plans and any --timeout, so a gap can be wider than from plan. "Proved" means that
    every smaller size, or the next larger batch, has no plan among the options of plan.

    Example: ilp-planner size tables.csv --hbm 40GiB --batch-size 8192

    Example: ilp-planner size tables.csv --device h100,b200 --price h100=2.5 --price b200=5
    """
    with terminal(as_json) as out:
        check_outputs(source, {"--html": html}, setup.previous, setup.profile)
        found = size_cluster(
            source,
            dataclasses.replace(setup, device=",".join(device) if device else None),
            goals,
            on_trial=out.progress,
            prices=parse_prices(price or ()),
            largest_batch=largest_batch,
            dense_ms=dense_ms,
            samples_per_second=parse_target(samples_per_second),
        )
        if not any(one.fits for one in found.sizes):
            raise nothing_fits(found)
        save_page(found, html, out.progress)
        out.data = fields_of(found) | {
            "recommended": found.recommended,
            "answer": buying.recommendation(found),
        }
        out.parts = text.sizing(found) + [f"Saved {html}"] * bool(html)


app.command()(timing.calibrate)
app.command()(timing.measure)


@app.command()
def doctor(as_json: Json = False) -> None:
    """Check that the installed versions work together.

    Example: ilp-planner doctor
    """
    with terminal(as_json) as out:
        found = check_install()
        out.data, out.failed = {**dataclasses.asdict(found), "ok": found.ok}, not found.ok
        out.parts = [
            f"{name:<16}{version or 'not installed'}" for name, version in found.versions.items()
        ]
        verdicts = {
            "Solving priced problems": found.can_solve,
            "Planning TorchRec models": found.can_plan,
        }
        out.parts += [
            "",
            *(f"{what}: {'works' if ok else 'fails'}" for what, ok in verdicts.items()),
        ]
        out.parts += [line for one in (*found.problems, *found.fixes) for line in one.split("\n")]


@app.command()
def demo(profile: Profile = None, as_json: Json = False) -> None:
    """Plan MLPerf's DLRM-v2 and DLRMv4 on three clusters each, stock beside ours.

    Example: ilp-planner demo
    """
    with terminal(as_json) as out:
        found = demo_command.demo(out.progress, profile=profile)
        out.data = found
        parts: list[Any] = []
        for name, compared in found.items():
            parts += [demo_command.title_of(name), *text.comparison(compared), ""]
        if len(found) == 1:
            parts.append(
                "TorchRec is missing, so a bundled priced problem was solved. See `doctor`."
            )
        out.parts = parts


def main() -> None:
    for stream in (sys.stdout, sys.stderr):  # A table's name may lie outside the locale's encoding.
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    # TorchRec logs warnings about its own defaults, which a user of the command cannot act on.
    logging.getLogger("torchrec").setLevel(logging.ERROR)
    app()
