"""The one place where media are decoded on threads: ahead of a loop, or a batch at once."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._threads import Pool, check_stop, map_all

T = TypeVar("T")
R = TypeVar("R")
Array = NDArray[Any]

# Smaller members spend their time in Python, where threads only get in each other's way.
SMALLEST_FOR_THREADS = 4 << 10
# A thread takes a run of items at a time, which ends at either of these sizes.
RUN_ENCODED_BYTES = 256 << 10
RUN_DECODED_BYTES = 8 << 20
AHEAD_DECODED_BYTES = 256 << 20
# The kernel takes so many runs in one call. Each call ends in a wait for the GIL, but Ctrl-C has to
# wait for a call to end.
RUNS_IN_A_CALL = 8


class Pace(NamedTuple):
    threads: int
    longest_run: int = 1

    @staticmethod
    def of(encoded_size: int, threads: int) -> "Pace":
        if encoded_size < SMALLEST_FOR_THREADS:
            return Pace(1)
        return Pace(threads, max(1, RUN_ENCODED_BYTES // encoded_size))


class _Run(NamedTuple):
    items: list[Any]
    size: int
    """What its items are expected to decode to."""
    done: Future[tuple[list[Any], Exception | None]]


class Ahead:
    """Decodes ahead of a loop, as far as the size of what is decoded allows.

    A file's own size says little about that. An item whose size cannot be foreseen is taken to be
    as large as the last one that was decoded, and the first is taken to be huge.
    """

    def __init__(
        self, foreseen_size: Callable[[Any], int | None], decoded_size: Callable[[Any], int]
    ) -> None:
        self._foreseen_size, self._decoded_size = foreseen_size, decoded_size
        self._last_size = AHEAD_DECODED_BYTES

    def map(self, decode: Callable[[T], R], items: list[T], pace: Pace) -> Generator[R, None, None]:
        if pace.threads == 1:
            yield from map(decode, items)
            return
        pending: deque[_Run] = deque()
        with Pool(pace.threads) as pool:
            for run, size in self._runs(items, pace.longest_run):
                while pending and (
                    len(pending) > 2 * pace.threads
                    or size + sum(other.size for other in pending) > AHEAD_DECODED_BYTES
                ):
                    yield from _handed_out(decode, pending.popleft())
                pending.append(_Run(run, size, pool.submit(self._decoded, decode, run)))
            while pending:
                yield from _handed_out(decode, pending.popleft())

    def _runs(self, items: list[T], longest: int) -> Iterator[tuple[list[T], int]]:
        start = size = 0
        for stop, item in enumerate(items, 1):
            size += self._foreseen_size(item) or self._last_size
            if stop in (start + longest, len(items)) or size >= RUN_DECODED_BYTES:
                yield items[start:stop], size
                start, size = stop, 0

    def _decoded(self, decode: Callable[[T], R], run: list[T]) -> tuple[list[R], Exception | None]:
        results: list[R] = []
        size = 0
        for item in run:
            check_stop()
            try:
                results.append(decode(item))
            except Exception as error:
                return results, error
            self._last_size = self._decoded_size(results[-1])
            if (size := size + self._last_size) > RUN_DECODED_BYTES:
                break
        return results, None


def _handed_out(decode: Callable[[T], R], run: _Run) -> Iterator[R]:
    results, error = run.done.result()
    yield from results
    if error:
        raise error
    yield from map(decode, run.items[len(results) :])  # What the run proved to have no room for.


def at_once(decode: Callable[[T], R], items: Sequence[T], pace: Pace) -> list[R]:
    return map_all(decode, items, pace.threads) if pace.threads > 1 else list(map(decode, items))


def stacked(
    decode: Callable[[T], Array | None],
    items: Sequence[T],
    pace: Pace,
    empty: Callable[[Array], Array],
    write: Callable[[Array, range], Iterable[int]] | None = None,
) -> Array | list[Array | None]:
    """Each thread writes its arrays straight into the batch, which `empty` makes from any of them.

    Where they differ in shape or type, or one is None, the result is a list. `write` is a shorter
    way into the batch for a run of the items, and returns the numbers of those that it has left.
    """
    batches: dict[object, Array] = {}
    others: dict[int, Array | None] = {}
    lock = threading.Lock()

    def decode_into_batch(number: int) -> None:
        check_stop()
        array = decode(items[number])
        kind = None if array is None else (array.shape, array.dtype)
        with lock:
            if array is not None and not batches:
                batches[kind] = empty(array)
        if kind in batches:
            batches[kind][number] = array
        else:
            others[number] = None if array is None else np.require(array, requirements="W")

    def decode_run(run: range) -> None:
        while run and not batches:
            decode_into_batch(run[0])
            run = run[1:]
        for number in write(next(iter(batches.values())), run) if write and run else run:
            decode_into_batch(number)

    longest = RUNS_IN_A_CALL * pace.longest_run if write else 1
    at_once(decode_run, _shortening_runs(len(items), pace.threads, longest), pace)
    batch: Any = next(iter(batches.values()), [])
    if others:
        return [others[n] if n in others else batch[n].copy() for n in range(len(items))]
    return batch  # type: ignore[no-any-return]


def _shortening_runs(count: int, threads: int, longest: int) -> list[range]:
    """Runs get shorter towards the end, so that the threads finish together."""
    runs, start = [], 0
    while start < count:
        length = max(1, min(longest, (count - start) // (2 * threads)))
        runs.append(range(start, start := start + length))
    return runs
