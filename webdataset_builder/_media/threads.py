"""The one place where media are decoded on threads: ahead of a loop, or a batch at once."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future
from itertools import islice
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


class Pace(NamedTuple):
    threads: int
    longest_run: int = 1

    @staticmethod
    def of(encoded_size: int, threads: int) -> "Pace":
        if encoded_size < SMALLEST_FOR_THREADS:
            return Pace(1)
        return Pace(threads, max(1, RUN_ENCODED_BYTES // encoded_size))


class _Run(NamedTuple):
    results: list[Any]
    size: int
    error: Exception | None = None


class Ahead:
    """Decodes ahead of a loop, as far as the size of what is decoded allows.

    A file's own size says little about that, so each run's items are taken to be as large as those
    of the last one that was handed out. Until there is one, a single item is decoded.
    """

    def __init__(self, decoded_size: Callable[[Any], int]) -> None:
        self._decoded_size = decoded_size
        self._item_size = AHEAD_DECODED_BYTES

    def map(
        self, decode: Callable[[T], R], items: Iterator[T], pace: Pace
    ) -> Generator[R, None, None]:
        if pace.threads == 1:
            yield from map(decode, items)
            return
        pending: deque[tuple[list[T], Future[_Run]]] = deque()
        with Pool(pace.threads) as pool:
            while True:
                length = max(1, min(pace.longest_run, RUN_DECODED_BYTES // self._item_size))
                room = min(pace.threads + 1, AHEAD_DECODED_BYTES // (length * self._item_size))
                while len(pending) < max(1, room) and (run := list(islice(items, length))):
                    pending.append((run, pool.submit(self._decoded, decode, run)))
                if not pending:
                    return
                yield from self._handed_out(decode, *pending.popleft())

    def _decoded(self, decode: Callable[[T], R], run: list[T]) -> _Run:
        results, size = [], 0
        for item in run:
            check_stop()
            try:
                results.append(decode(item))
            except Exception as error:
                return _Run(results, size, error)
            if (size := size + self._decoded_size(results[-1])) > RUN_DECODED_BYTES:
                break
        return _Run(results, size)

    def _handed_out(
        self, decode: Callable[[T], R], run: list[T], done: Future[_Run]
    ) -> Iterator[R]:
        results, size, error = done.result()
        yield from results
        if error:
            raise error
        self._item_size = size // len(results) + 1
        yield from map(decode, run[len(results) :])  # What a run had no room for.


def at_once(decode: Callable[[T], R], items: Sequence[T], pace: Pace) -> list[R]:
    return map_all(decode, items, pace.threads) if pace.threads > 1 else list(map(decode, items))


def stacked(
    decode: Callable[[T], Array | None],
    items: Sequence[T],
    pace: Pace,
    empty: Callable[[Array], Array],
) -> Array | list[Array | None]:
    """Each thread writes its arrays straight into the batch, which `empty` makes from any of them.

    Where they differ in shape or type, or one is None, the result is a list.
    """
    batches: dict[object, Array] = {}
    others: dict[int, Array | None] = {}
    lock = threading.Lock()

    def decode_into_batch(number: int) -> None:
        array = decode(items[number])
        kind = None if array is None else (array.shape, array.dtype)
        with lock:
            if array is not None and not batches:
                batches[kind] = empty(array)
        if kind in batches:
            batches[kind][number] = array
        else:
            others[number] = None if array is None else np.require(array, requirements="W")

    at_once(decode_into_batch, range(len(items)), pace)
    batch: Any = next(iter(batches.values()), [])
    if others:
        return [others[n] if n in others else batch[n].copy() for n in range(len(items))]
    return batch  # type: ignore[no-any-return]
