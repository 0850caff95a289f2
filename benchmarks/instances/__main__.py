"""Runs your planner on the open instances, checks their records, or makes them again."""

import argparse
import fnmatch
import logging
import pkgutil
import runpy
import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path

from benchmarks import instances, methods
from benchmarks.instances import contest, edition, load_instance, load_records
from benchmarks.instances.records import TOLERANCE, faults_of, improved
from benchmarks.runner import RESULTS, Job, markdown, read_rows, run_jobs
from ilp_planner import SolverOptions

YOURS = "yours"


def _planner(name: str) -> contest.Planner:
    source, _, function = name.rpartition(":")
    try:
        if source.endswith(".py"):
            sys.path.insert(0, str(Path(source).parent))
            return runpy.run_path(source)[function]
        if source:
            return pkgutil.resolve_name(name)
        reason = "it has no colon"
    except (OSError, ImportError, AttributeError, ValueError) as error:
        reason = str(error)
    except KeyError as error:
        reason = f"{source} has no {error}"
    raise SystemExit(f"Cannot load {name}: {reason}. Give FILE.py:FUNCTION or MODULE:FUNCTION.")


def run(args: argparse.Namespace, names: list[str]) -> None:
    """Prints your planner's gaps beside ours, the plain model's and a greedy packer's."""
    planner, known = _planner(args.planner), load_records()
    args.output.mkdir(parents=True, exist_ok=True)
    died = {"outcome": "error", "reason": "Its process died."}
    attempt = partial(contest.attempt, planner)
    jobs = [
        Job({"instance": n, "planner": YOURS}, partial(attempt, n), args.seconds, died)
        for n in names
    ]
    with tempfile.TemporaryDirectory() as folder:  # Your planner may have changed, so none resumes.
        own = run_jobs(jobs, path := Path(folder, f"{YOURS}.json"), args.workers)
        (args.output / path.name).write_bytes(path.read_bytes())
    records = {name: known[name] for name in names}
    saved = methods.without_scip(read_rows(RESULTS / "methods.json"))
    rows = own + [row for row in saved if row["instance"] in records]
    print(f"Each planner's cell is 1 - bound / cost, by the records of edition {edition()}.")
    print("The other planners' rows are saved ones, from another machine.\n")
    print(contest.gaps(rows, records))
    for row in own:
        record, cost = records[row["instance"]], row.get("cost")
        if "reason" in row:
            print(f"{row['instance']}: {row['reason']}")
        elif cost and cost < record.cost * (1 - TOLERANCE):
            beaten = "proved bound: a bug" if cost < record.bound * (1 - TOLERANCE) else "known"
            print(f"{row['instance']}: {cost:.6g} ms is below the best {beaten}.")
    contest.draw_profile(rows, records, picture := args.output / f"{YOURS}.png")
    print(f"Your rows are in {args.output / path.name}, and the performance profile in {picture}.")


def show(args: argparse.Namespace, names: list[str]) -> None:
    """Lists the instances, with their goals and records."""
    records = load_records()
    print(markdown(contest.ABOUT, (contest.about(name, records[name]) for name in names)))


def check(args: argparse.Namespace, names: list[str]) -> None:
    """Checks that each best plan is valid and has its cost, and that its bound is not above it."""
    records, count = load_records(), 0
    for name in names:
        for fault in faults_of(load_instance(name), records[name], args.prove):
            print(f"{name}: {fault}")
            count += 1
    if count:
        raise SystemExit(1)
    print(f"The records of {len(names)} instances hold.")


def improve(args: argparse.Namespace, names: list[str]) -> None:
    """Solves again, and keeps any better plan or higher bound in the records."""
    options = SolverOptions(gap=args.gap, seed=args.seed, work=args.work, method=args.method)
    for name in names:
        before = load_records().get(name)
        if (record := improved(load_instance(name), before, options)) and record != before:
            instances.save_records(load_records() | {name: record})
            print(f"{name}: {record.cost:.6g} ms, with a bound of {record.bound:.6g}", flush=True)


def make(args: argparse.Namespace, names: list[str]) -> None:
    """Prices the instances again from their seeds. One that has changed loses its record."""
    from benchmarks.instances.recipes import recipes

    logging.disable(logging.ERROR)
    for name, recipe in recipes().items():
        if not args.only or name in names:
            problem = recipe.problem()
            if name not in instances.names() or problem != load_instance(name):
                instances.save_records({n: r for n, r in load_records().items() if n != name})
                instances.save_instance(name, problem)
                print(f"{name} has changed. Run `improve` for its record.", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.instances", description=__doc__)
    commands, own = parser.add_subparsers(required=True), {}
    for command in (run, show, check, improve, make):
        words = command.__doc__
        own[command] = commands.add_parser(command.__name__, help=words, description=words)
        own[command].set_defaults(command=command)
        own[command].add_argument(
            "--only", action="append", metavar="NAME", help="such as 'dlrm_*'; may repeat"
        )
    own[run].add_argument("planner", help="FILE.py:FUNCTION, from a Problem to its placements")
    own[run].add_argument(
        "--seconds", type=float, default=60, help="for each instance; a later plan is lost (60)"
    )
    own[run].add_argument("--workers", type=int, default=1, help="instances at a time (1)")
    own[run].add_argument("--output", type=Path, default=Path("benchmark-results"), help="a folder")
    own[check].add_argument(
        "--prove", action="store_true", help="also repeat the search behind each bound"
    )
    own[improve].add_argument("--method", default="search", choices=("search", "cp_sat"))
    own[improve].add_argument("--gap", type=float, default=0)
    own[improve].add_argument("--seed", type=int, default=0)
    own[improve].add_argument("--work", type=float)
    args, names = parser.parse_args(), instances.names()
    for pattern in args.only or ():
        if not fnmatch.filter(names, pattern):
            parser.error(f"no instance matches {pattern!r}. They are {', '.join(names)}")
    if getattr(args, "workers", 1) < 1 or not getattr(args, "seconds", 1) > 0:
        parser.error("--workers and --seconds must be above 0")
    warnings.filterwarnings("ignore", module="ilp_planner|benchmarks|torch")
    patterns = args.only or ["*"]
    args.command(args, [n for n in names if any(fnmatch.fnmatch(n, one) for one in patterns)])


if __name__ == "__main__":
    main()
