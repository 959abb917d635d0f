"""Results as Markdown."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from benchmarks.model import Job, Result
from webdataset_builder._media.jpeg import has_kernel

PACKAGES = ("webdataset-builder", "datasets", "pyarrow", "webdataset", "torch", "jax", "ray")
PACKAGES += ("av", "torchcodec", "lhotse")


def machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores of {model[1] if model else platform.machine()}"


def versions() -> dict[str, str]:
    found = {"Python": platform.python_version()}
    for package in PACKAGES:
        for distribution in metadata.distributions(name=package):
            found.setdefault(package, distribution.version)
    return found


def preamble(scale: float, repeat: int) -> str:
    return (
        f"Scale {scale} on {machine()}, {'with' if has_kernel() else 'without'} the JPEG kernel; "
        f"{', '.join(f'{name} {version}' for name, version in versions().items())}.\n\n"
        f"Wall seconds with the load call and without imports, median of {repeat} runs that the "
        "sides make in turns. In brackets is the time as a multiple of ours, so above 1x we are "
        "faster. Heap is the peak of anonymous memory beyond the imports, workers left out.\n"
    )


def section(job: Job, results: list[Result]) -> str:
    """A table with a row per workload, and under it what went wrong."""
    sides = list(dict.fromkeys(result.side for result in results))
    header = ["workload", "rows", *(f"{side} s" for side in sides)]
    header += [f"{figure.name} ({' / '.join(sides)})" for figure in job.figures]
    table = [header, ["---", *["--:"] * (len(header) - 1)]]
    for workload in dict.fromkeys(result.workload for result in results):
        table.append(_row(job, [result for result in results if result.workload == workload]))
    lines = [f"### {job.title} [{job.name}]", ""]
    if job.shards:
        lines += [f"Every contender reads only {job.shards} of each workload's shards.", ""]
    lines += [f"| {' | '.join(cells)} |" for cells in table]
    notes = [f"- {r.side} fails on {r.workload}: {r.error}" for r in results if r.error]
    notes += [f"- **Row counts differ** on {workload}." for workload in disagreements(results)]
    return "\n".join([*lines, "", *notes]).rstrip() + "\n"


def disagreements(results: list[Result]) -> list[str]:
    """The workloads on which the sides of one job counted different rows."""
    counts: dict[str, set[int]] = {}
    for result in results:
        if result.rows is not None:
            counts.setdefault(result.workload, set()).add(result.rows)
    return [workload for workload, found in counts.items() if len(found) > 1]


def _row(job: Job, results: list[Result]) -> list[str]:
    subject = next((result for result in results if result.side == job.sides[0].name), None)
    counts = dict.fromkeys(f"{result.rows:,}" for result in results if result.rows is not None)
    cells = [results[0].workload, " / ".join(counts)]
    cells += [_seconds(result, subject) for result in results]
    for figure in job.figures:
        values = (result.figures.get(figure.name) for result in results)
        cells.append(" / ".join("-" if v is None else figure.format.format(v) for v in values))
    return cells


def _seconds(result: Result, subject: Result | None) -> str:
    if result.seconds is None:
        return "fails"
    text = f"{result.seconds:.{3 if result.seconds < 1 else 2}f}"
    if subject is None or subject is result or subject.seconds is None:
        return text
    return f"{text} ({times(result.seconds / subject.seconds)})"


def times(ratio: float) -> str:
    return f"{ratio:.{2 if ratio < 3 else 1}f}x"
