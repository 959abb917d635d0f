"""Threads that run finite tasks only, so that a break, a fork or an exit never waits long."""

import os
import sys
from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")

MOST_DEFAULT_THREADS = 8
PARALLEL_REQUESTS = 32


def thread_count(requested: int | None) -> int:
    """The threads to compute on. By default, DataLoader workers divide the cores among them."""
    if requested:
        return requested
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    torch_data = sys.modules.get("torch.utils.data")
    worker = torch_data.get_worker_info() if torch_data else None
    return max(1, min(MOST_DEFAULT_THREADS, cores // (worker.num_workers if worker else 1)))


def one_ahead(items: Generator[T, None, None]) -> Generator[T, None, None]:
    """The same items, none of which may be None. Each is made while the one before is in use."""
    with closing(items), ThreadPoolExecutor(1, thread_name_prefix="webdataset_builder") as pool:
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

    with ThreadPoolExecutor(threads, thread_name_prefix="webdataset_builder") as pool:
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
    pool = ThreadPoolExecutor(threads, thread_name_prefix="webdataset_builder")
    pending: deque[Future[R]] = deque()
    remaining = iter(items)
    failure = None
    try:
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
    finally:
        pool.shutdown(cancel_futures=True)
