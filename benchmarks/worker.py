"""A contender's warm parent: it imports the contender once and forks a child per measurement.

Requests and replies are JSON lines on standard input and output. Standard library only, since it
also runs in DALI's environment.
"""

import contextlib
import gc
import importlib
import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from multiprocessing.connection import Connection
from pathlib import Path
from types import ModuleType
from typing import Any

from benchmarks.run import Run

SAMPLE_SECONDS = 0.005
TIMEOUT_SECONDS = 600


def heap(pid: int) -> int:
    """Anonymous resident bytes. Mapped files are left out: the kernel can drop them at will."""
    for line in Path(f"/proc/{pid}/status").read_text().splitlines():
        if line.startswith("RssAnon:"):
            return int(line.split()[1]) * 1024
    return 0  # the process has ended


def failure(error: Exception) -> dict[str, Any]:
    traceback.print_exception(error)
    return {"error": f"{type(error).__name__}: {error}".splitlines()[0]}


def time_task(contender: ModuleType, name: str, run: Run, parent: Connection) -> None:
    os.setpgid(0, 0)  # so that the parent can end whatever the task starts
    try:
        task = getattr(getattr(contender, "TASKS", contender), name)
        with contextlib.ExitStack() as stack:
            if hasattr(contender, "session"):
                stack.enter_context(contender.session(run, task))
            run.start_clock()
            rows = task(run)
            seconds = time.perf_counter() - run.started
        parent.send({"seconds": seconds, "rows": rows, "score": run.score})
    except Exception as error:
        parent.send(failure(error))


def measure(contender: ModuleType, name: str, run: Run) -> dict[str, Any]:
    """Sample the heap from out here, where the child's GIL cannot delay it."""
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=time_task, args=(contender, name, run, sender))
    inherited = peak = heap(os.getpid())
    deadline = time.monotonic() + TIMEOUT_SECONDS
    child.start()
    assert child.pid is not None
    try:
        while not receiver.poll(SAMPLE_SECONDS):
            peak = max(peak, heap(child.pid))
            if not child.is_alive() and not receiver.poll():
                return {"error": f"the process ended with status {child.exitcode}"}
            if time.monotonic() > deadline:
                return {"error": f"no result in {TIMEOUT_SECONDS} s"}
        return {**receiver.recv(), "heap": peak - inherited}
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
        child.join()


def main() -> None:
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # what libraries print must not end up among the replies
    try:
        contender = importlib.import_module(f"benchmarks.contenders.{sys.argv[1]}")
    except Exception as error:
        for _ in sys.stdin:
            print(json.dumps(failure(error)), file=replies)
        return
    # A child's collector would otherwise write to, and so copy, every page of the imports.
    gc.collect()
    gc.freeze()
    for line in sys.stdin:
        request = json.loads(line)
        print(json.dumps(measure(contender, request["task"], Run(**request["run"]))), file=replies)


if __name__ == "__main__":
    main()
