"""Run this package and its peers side by side, and print Markdown tables. Needs Linux.

The exit status is 1 if our side of a job fails or the sides count different rows.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path

from benchmarks import report
from benchmarks.harness import Harness
from benchmarks.jobs import CONTENDERS, DEFAULT_GROUPS, GROUPS, JOBS
from benchmarks.model import Job, Result, Side
from benchmarks.processes import BESIDE, Processes
from benchmarks.workloads import WORKLOADS, WrongScaleError

TMPFS = Path("/dev/shm")


def names(known: Iterable[str]) -> Callable[[str], list[str]]:
    choices = list(known)

    def parse(text: str) -> list[str]:
        for name in text.split(","):
            if name not in choices:
                raise argparse.ArgumentTypeError(f"{name!r} is not among {', '.join(choices)}")
        return text.split(",")

    return parse


def parse_arguments() -> argparse.Namespace:
    listing = [
        f"  {group}{'' if group in DEFAULT_GROUPS else ' (on request)'}: "
        + ", ".join(job.name for job in jobs)
        for group, jobs in GROUPS.items()
    ]
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and their jobs:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("--data", type=Path, metavar="DIR", help="reuse or create the workloads here")
    add("--scale", type=float, default=0.125, help="size of the workloads (default: 0.125)")
    add("--repeat", type=int, default=3, metavar="N", help="runs per median (default: 3)")
    add("--jobs", type=names(["all", *GROUPS, *JOBS]), help="jobs or groups, by commas; or all")
    add("--workloads", type=names(WORKLOADS), help=", ".join(WORKLOADS))
    add("--contenders", type=names(CONTENDERS), help=", ".join(CONTENDERS))
    add("--beside", metavar="REVISION", help="also run our sides as they were at this Git revision")
    add("--dali-python", type=Path, metavar="PATH", help="a Python with DALI, to include DALI")
    add("--json", type=Path, metavar="FILE", help="also write the results here")
    add("--verbose", action="store_true", help="show the contenders' output and tracebacks")
    args = parser.parse_args()
    if args.repeat < 1:
        parser.error("--repeat must be at least 1")
    if "dali" in (args.contenders or ()) and not args.dali_python:
        parser.error("the contender dali needs --dali-python")
    if not args.contenders:
        args.contenders = [name for name in CONTENDERS if name != "dali" or args.dali_python]
    return args


def chosen_jobs(wanted: Iterable[str]) -> list[Job]:
    return [
        job
        for group, jobs in GROUPS.items()
        for job in jobs
        if {"all", group, job.name}.intersection(wanted)
    ]


def chosen_sides(job: Job, args: argparse.Namespace) -> Iterator[Side]:
    for side in job.sides:
        if side.contender in args.contenders:
            yield side
            if side.contender == "ours" and args.beside:
                label = args.beside if side.name == "ours" else f"{args.beside}: {side.name}"
                yield replace(side, contender=BESIDE, label=label)


def run_job(harness: Harness, job: Job, args: argparse.Namespace) -> list[Result]:
    sides = list(chosen_sides(job, args))
    return [
        result
        for workload in job.workloads or ("simulated",)
        if not args.workloads or workload in args.workloads
        for result in harness.measure(job, workload, sides)
    ]


def run_jobs(harness: Harness, args: argparse.Namespace) -> bool:
    """Report after each job, so that an interrupted run keeps what it has measured."""
    print(report.preamble(args.scale, args.repeat), flush=True)
    setting = {
        "machine": report.machine(),
        "versions": report.versions(),
        "scale": args.scale,
        "repeat": args.repeat,
    }
    records = []
    sound = True
    for job in chosen_jobs(args.jobs or DEFAULT_GROUPS):
        if not (results := run_job(harness, job, args)):
            continue
        print(report.section(job, results), flush=True)
        ours = [result for result in results if result.side.startswith("ours")]
        if report.disagreements(results) or any(result.error for result in ours):
            sound = False
        records += [asdict(result) for result in results]
        if args.json:
            args.json.write_text(json.dumps({**setting, "results": records}, indent=1) + "\n")
    if not records:
        sys.exit("No job matches these filters.")
    return sound


def main() -> int:
    args = parse_arguments()
    # Not `resolve`: following the link would leave DALI's virtual environment.
    dali_python = args.dali_python and args.dali_python.absolute()
    with (
        tempfile.TemporaryDirectory() as on_disk,
        tempfile.TemporaryDirectory(dir=TMPFS if TMPFS.is_dir() else None) as in_memory,
        Processes(Path(in_memory, "run"), dali_python, verbose=args.verbose) as processes,
    ):
        if args.beside:
            processes.unpack(args.beside)
        data = (args.data or Path(on_disk)).resolve()
        harness = Harness(processes, data, Path(in_memory, "run"), args.scale, args.repeat)
        try:
            return 0 if run_jobs(harness, args) else 1
        except WrongScaleError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    sys.exit(main())
