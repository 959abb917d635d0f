"""Pools of threads, and the one way to stop them.

Leaving a `Pool`, by a break, an error or Ctrl-C, waits for its running tasks. So every task that
can take long calls `check_stop` as it goes, and sleeps only with `pause`.
"""

import math
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, suppress
from functools import cache
from pathlib import Path
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_DEFAULT_THREADS = 8
PARALLEL_REQUESTS = 32
STOP_INTERVAL = 0.05
"""The seconds that a task may wait before it calls `check_stop` again."""
# Where versions 2 and 1 of Linux's control groups state a container's quota and its period.
QUOTA_FILES = (
    ["/sys/fs/cgroup/cpu.max"],
    ["/sys/fs/cgroup/cpu/cpu.cfs_quota_us", "/sys/fs/cgroup/cpu/cpu.cfs_period_us"],
)


class Stopped(BaseException):
    """Ends a task whose result nobody waits for. No handler of errors may take it for one."""


class _Tokens(threading.local):
    stops: tuple[threading.Event, ...] = ()
    """One for the pool of this thread, and one for each pool whose task made that pool."""


_tokens = _Tokens()


class Pool(ThreadPoolExecutor):
    """Leaving it drops the tasks that have not begun, and stops those that have."""

    def __init__(self, threads: int) -> None:
        self._stop = threading.Event()
        stops = *_tokens.stops, self._stop
        super().__init__(threads, "webdataset_builder", setattr, (_tokens, "stops", stops))

    def __exit__(self, *_: object) -> None:
        self._stop.set()
        self.shutdown(cancel_futures=True)


def in_background(task: Callable[[], None], stop: threading.Event) -> threading.Thread:
    """Runs a task that nobody waits for, not even the program's exit. Setting `stop` ends it."""

    def run() -> None:
        _tokens.stops = (stop,)
        with suppress(Stopped):
            task()

    thread = threading.Thread(None, run, "webdataset_builder_background", daemon=True)
    thread.start()
    return thread


def stoppable(call: Callable[[], R]) -> R:
    """For another library's call, which cannot be stopped: a stop leaves it to the background."""
    result: Future[R] = Future()

    def run() -> None:
        try:
            result.set_result(call())
        except BaseException as error:
            result.set_exception(error)

    thread = in_background(run, threading.Event())
    while thread.is_alive():
        check_stop()
        thread.join(STOP_INTERVAL)
    return result.result()


def check_stop() -> None:
    for stop in _tokens.stops:
        if stop.is_set():
            raise Stopped


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while (left := end - time.monotonic()) > 0:
        check_stop()
        time.sleep(min(left, STOP_INTERVAL))


def this_worker() -> tuple[int, int] | None:
    """In a DataLoader worker, its number and the number of workers."""
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data and torch_data.get_worker_info()
    return (worker.id, worker.num_workers) if worker else None


def thread_count(requested: int | None) -> int:
    """The threads to compute on. By default, ranks and their workers share the cores."""
    if requested:
        return requested
    ranks = os.environ.get("LOCAL_WORLD_SIZE", "")
    processes = max(1, int(ranks)) if ranks.isdecimal() else 1
    _, workers = this_worker() or (0, 1)
    return max(1, min(MOST_DEFAULT_THREADS, _cores() // (processes * workers)))


def _cores() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    return min(cores, _quota() or cores)


@cache
def _quota() -> int | None:
    """The cores that a container may keep busy. One without a limit states "max" or -1."""
    for files in QUOTA_FILES:
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join(Path(file).read_text() for file in files).split())
            return math.ceil(quota / period) if quota > 0 else None
    return None


def one_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items, none of which may be None. Each is made while the one before is in use."""
    with closing(items), Pool(1) as pool:
        following = pool.submit(next, items, None)
        while (item := following.result()) is not None:
            following = pool.submit(next, items, None)
            yield item


def map_all(function: Callable[[T], R], items: Sequence[T], threads: int) -> list[R]:
    """`list(map(...))` on threads, this one included. Each takes the next item when it is free."""
    results: dict[int, R] = {}
    errors: dict[int, Exception] = {}
    numbers = iter(range(len(items)))

    def work() -> None:
        try:
            for number in numbers:
                results[number] = function(items[number])
        except Exception as error:
            errors[number] = error
        finally:
            deque(numbers, maxlen=0)  # After an error or an interrupt, nothing more is begun.

    with Pool(threads) as pool:
        helpers = [pool.submit(work) for _ in range(1, min(threads, len(items)))]
        work()
        for helper in helpers:
            helper.result()
    if errors:
        raise errors[min(errors)]
    return [results[number] for number in range(len(items))]


def ordered_map(
    function: Callable[[T], R],
    items: Iterable[T],
    threads: int,
    is_light: Callable[[T], bool] = lambda _: False,
    ahead: int = 0,
) -> Generator[R, None, None]:
    """`map` on threads, one item ahead for each or `ahead` in all. Errors keep their place.

    A light item, which is not worth handing over, is done at once if nothing waits before it.
    """
    if threads == 1 and not ahead:
        yield from map(function, items)
        return
    pending: deque[Future[R]] = deque()
    remaining = iter(items)
    failure = None
    with Pool(threads) as pool:
        while True:
            try:
                item = next(remaining)
            except StopIteration:
                break
            except Exception as error:
                failure = error
                break
            if not pending and is_light(item):
                yield function(item)
                continue
            pending.append(pool.submit(function, item))
            while pending and (len(pending) > (ahead or threads) or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
        if failure:
            raise failure
