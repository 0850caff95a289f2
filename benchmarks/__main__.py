"""Runs the benchmarks, saves their rows and draws the figures. An interrupted run resumes."""

import argparse
import logging
import warnings
from pathlib import Path

from benchmarks import methods, peers, presets, race, sequences, study
from benchmarks.instances.recipes import recipes
from benchmarks.manual import PARTS
from benchmarks.runner import Job, run_jobs
from benchmarks.workloads import load_cases

QUICK_CASE, QUICK_INSTANCES = "hugectr7_32x80", ("gen10_4x40_p0.5_s0.5", "hugectr7_32x80")
SUITE_UP_TO = 500
"""Tables times ranks. On larger workloads, stock's other settings do not end in seconds."""


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument(
        "parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)}; default: all"
    )
    parser.add_argument("--quick", action="store_true", help="a small subset, as CI runs")
    parser.add_argument("--output", type=Path, default=Path("benchmark-results"))
    parser.add_argument(
        "--workloads", type=Path, help="your own, in the form of benchmarks/workloads.json"
    )
    parser.add_argument("--case", action="append", help="only this workload; may repeat")
    parser.add_argument("--peer-seconds", type=float, default=5, help="for each setting of stock")
    parser.add_argument(
        "--peers-up-to",
        type=int,
        default=study.STOCK_UP_TO,
        help="run stock up to this many tables times ranks",
    )
    parser.add_argument("--workers", type=int, default=1, help="jobs at a time, but for races")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"unknown parts {sorted(unknown)}; choose from {', '.join(PARTS)}")
    return args


def _jobs(args: argparse.Namespace) -> dict[str, list[Job]]:
    cases, quick = load_cases(args.workloads) if args.workloads else load_cases(), args.quick
    names = args.case or ([QUICK_CASE] if quick and not args.workloads else list(cases))
    if unknown := set(names) - set(cases):
        raise SystemExit(f"Unknown cases {sorted(unknown)}. Choose from {list(cases)}.")
    chosen = [cases[name] for name in names]
    most = args.peers_up_to if args.case or args.workloads else SUITE_UP_TO
    small = [case for case in chosen if len(case.tables) * case.ranks <= most]
    instances = [one for one in recipes().values() if not quick or one.name in QUICK_INSTANCES]
    return {
        "race": list(race.jobs(quick)),
        "presets": list(presets.jobs(chosen, args.peers_up_to)),
        "sequences": list(sequences.jobs(quick)),
        "suite": list(peers.jobs(small, 1 if quick else args.peer_seconds)),
        "methods": list(methods.jobs([one.name for one in instances], 2 if quick else 20)),
        "study": list(study.jobs(instances)),
    }


def main() -> None:
    args = _arguments()
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    args.output.mkdir(parents=True, exist_ok=True)
    jobs = _jobs(args)
    for part in args.parts or PARTS:
        path, module = args.output / f"{part}.json", PARTS[part]
        rows = run_jobs(jobs[part], path, 1 if module is race else args.workers)
        text = "\n".join(module.tables(rows).values())
        print(f"## {part}\n\n{text}")
        path.with_suffix(".md").write_text(text)
        if hasattr(module, "draw"):
            module.draw(rows, path.with_suffix(".png"))
        if module is methods and (found := methods.contradictions(rows)):
            raise SystemExit(f"The records are contradicted by {', '.join(found)}.")


if __name__ == "__main__":
    main()
