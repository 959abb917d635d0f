"""Measure the sides of a job under equal conditions: a new process, an empty cache, known pages."""

import os
import shutil
import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.model import Job, Measurement, Result, Side
from benchmarks.processes import Processes
from benchmarks.workloads import WORKLOADS, provide, provide_indexes


class ContenderError(Exception):
    """The contender could not do the job."""


@dataclass
class Harness:
    processes: Processes
    data: Path
    scratch: Path
    scale: float
    repeat: int

    def measure(self, job: Job, workload: str, sides: list[Side]) -> list[Result]:
        """The sides take turns, so that a slow spell of the machine falls on all of them."""
        runs: dict[str, list[Measurement]] = {side.name: [] for side in sides}
        errors: dict[str, str] = {}
        for side in sides * self.repeat:
            if side.name not in errors:
                try:
                    paths, run = self._describe(job, workload, side)
                    runs[side.name].append(self._measure_once(job, side, paths, run))
                except ContenderError as error:
                    errors[side.name] = str(error)
        return [_summary(job, workload, name, runs[name], errors.get(name)) for name in runs]

    def _describe(self, job: Job, name: str, side: Side) -> tuple[list[Path], dict[str, Any]]:
        """The files that a side reads, and the fields of its `Run`."""
        run = {"scratch": str(self.scratch), "options": side.options}
        if not job.workloads:
            return [], {**run, "shards": [], "samples": 0, "kind": ""}
        workload = WORKLOADS[name]
        paths = provide(workload, self.data, self.scale)[: job.shards]
        is_remote = job.remote and not side.local
        root = self.processes.ask_server(self.data)["url"] if is_remote else self.data
        return paths, {
            **run,
            "shards": [f"{root}/{path.relative_to(self.data)}" for path in paths],
            "samples": len(paths) * workload.per_shard(self.scale),
            "kind": workload.make.__name__,
            "indexes": list(map(str, provide_indexes(paths))) if side.indexed else None,
        }

    def _measure_once(
        self, job: Job, side: Side, paths: list[Path], run: dict[str, Any]
    ) -> Measurement:
        shutil.rmtree(self.scratch, ignore_errors=True)
        self.scratch.mkdir()
        if job.prepare:
            self._ask(side.contender, job.prepare, run)
        for path in paths:
            (evict if job.cold else warm)(path)
        self._take_traffic(job)
        reply = self._ask(side.contender, side.task, run)
        traffic = self._take_traffic(job)
        return Measurement(
            **reply,
            shard_bytes=sum(path.stat().st_size for path in paths),
            stored_bytes=sum(p.stat().st_size for p in self.scratch.rglob("*") if p.is_file()),
            served_bytes=traffic["bytes"],
            requests=traffic["requests"],
        )

    def _ask(self, contender: str, task: str, run: dict[str, Any]) -> dict[str, Any]:
        reply = self.processes.ask_worker(contender, {"task": task, "run": run})
        if "error" in reply:
            raise ContenderError(reply["error"])
        return reply

    def _take_traffic(self, job: Job) -> dict[str, Any]:
        return self.processes.ask_server(self.data) if job.remote else {"bytes": 0, "requests": 0}


def _summary(
    job: Job, workload: str, side: str, runs: list[Measurement], error: str | None
) -> Result:
    if not error and len({each.rows for each in runs}) > 1:
        error = f"the row count varies: {[each.rows for each in runs]}"
    result = Result(job.name, workload, side, error)
    if not error:
        result.runs = [each.seconds for each in runs]
        result.seconds = statistics.median(result.runs)
        result.rows = runs[0].rows
        for figure in job.figures:
            values = [value for each in runs if (value := figure.compute(each)) is not None]
            result.figures[figure.name] = statistics.median(values)
    return result


def warm(path: Path) -> None:
    with path.open("rb", buffering=0) as file:
        while file.read(1 << 20):
            pass


def evict(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())  # pages that are not yet written cannot be dropped
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
