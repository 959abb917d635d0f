"""Reads the windows of a shuffled order. A window holds Arrow tables, so media stay encoded."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, zip_longest
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._columns.take import take_each
from .._order.plan import Span, sample_count
from .._order.windows import Windows
from .._tar.spans import Ints
from .pieces import START, Batch, Cursor

# A window is read, and handed out, in steps of about this size. The next one fills as this one
# empties, so reading never pauses and memory stays near one window.
STEP_BYTES = 32 << 20
MOST_STEPS = 64

OpenLane = Callable[[Sequence[Span], Cursor], Generator[Batch, None, None]]


class Place(NamedTuple):
    """Where a pass stands. One that does not shuffle has a single cursor, and nothing else."""

    cursors: Sequence[Cursor] = ()
    """Of each lane, at the start of the window."""
    window: int = 0
    steps: int = 0
    """Of that window. `datasets` counts tables, so a resumed run must cut the same ones."""
    rows: int = 0
    """Those of the window that were handed out."""


class _Lane:
    def __init__(self, spans: list[Span], done: int, cursor: Cursor, open_lane: OpenLane) -> None:
        self.cursor = cursor
        self.batches = open_lane(spans, cursor)
        self._done = done
        before = accumulate((sample_count([span]) for span in spans), initial=0)
        self._shifts = [count - span.start for count, span in zip(before, spans, strict=False)]
        self._batch: Batch | None = None

    def peek(self) -> Batch | None:
        self._batch = self._batch or next(self.batches, None)
        return self._batch

    def take(self, stop: int) -> Iterator[tuple[pa.Table, Ints]]:
        """The rows among the lane's first `stop` samples, with their numbers in the lane."""
        while self._done < stop and (batch := self.peek()):
            first = self._shifts[batch.piece.span] + batch.piece.part.first
            if first >= stop:  # Damage took the samples in between.
                return
            reach = min(stop - first, batch.reach)
            start, end = batch.rows.searchsorted([self._done - first, reach])
            yield batch.table.slice(start, end - start), first + batch.rows[start:end]
            self._done, self.cursor = first + reach, batch.piece.cursor(reach)
            if reach == batch.reach:
                self._batch = None


class _Window:
    """Rows are sorted into bins as they arrive, one bin for each step of handing them out."""

    def __init__(self, windows: Windows, number: int, steps: int, lanes: list[_Lane]) -> None:
        self.start = Place([lane.cursor for lane in lanes], number, steps)
        self.rows = self.bytes = 0
        self._windows, self._lanes = windows, lanes
        self._bins: list[list[tuple[pa.Table, Ints]]] = [[] for _ in range(steps)]

    def fill(self) -> Iterator[None]:
        number, steps = self.start.window, self.start.steps
        if number == self._windows.count:
            return
        all_places = self._windows.places(number)
        starts, stops = self._windows.starts(number), self._windows.starts(number + 1)
        for step in range(1, steps + 1):
            arrived, slot = [], 0
            for lane, start, stop in zip(self._lanes, starts, stops, strict=True):
                for table, numbers in lane.take(start + (stop - start) * step // steps):
                    if len(table):
                        arrived.append((table, all_places[slot + numbers - start]))
                slot += stop - start
            if arrived:
                self._sort_in(*_joined(arrived), len(all_places))
            yield

    def _sort_in(self, table: pa.Table, places: Ints, size: int) -> None:
        self.rows, self.bytes = self.rows + len(table), self.bytes + table.nbytes
        bins = places * len(self._bins) // size
        groups = [np.flatnonzero(bins == number) for number in np.unique(bins)]
        parts = take_each(table, groups) if len(self._bins) > 1 else [table]
        for rows, part in zip(groups, parts, strict=True):
            self._bins[bins[rows[0]]].append((part, places[rows]))

    def drain(self) -> Iterator[pa.Table]:
        while self._bins:
            if arrived := self._bins.pop(0):
                table, places = _joined(arrived)
                del arrived
                [table] = take_each(table, [places.argsort()])
                yield table


def _joined(pieces: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    tables, places = zip(*pieces, strict=True)
    return pa.concat_tables(tables), np.concatenate(places)


def _steps(window_bytes: int) -> int:
    return min(MOST_STEPS, window_bytes // STEP_BYTES + 1)


def _first_steps(windows: Windows, lanes: list[_Lane]) -> int:
    """From the lanes' first rows. Each later window goes by the size of the one before it."""
    tables = [batch.table for lane in lanes if (batch := lane.peek())]
    row_bytes = sum(table.nbytes for table in tables) // max(1, sum(map(len, tables)))
    return _steps(row_bytes * sum(windows.starts(1)))


def shuffled_tables(
    windows: Windows, place: Place, open_lane: OpenLane
) -> Generator[tuple[pa.Table, Place], None, None]:
    """Each table from `place` on, with the place that resumes after it."""
    with ExitStack() as stack:
        starts = zip_longest(windows.lanes, windows.starts(place.window), place.cursors)
        lanes = [_Lane(spans, done, cursor or START, open_lane) for spans, done, cursor in starts]
        for lane in lanes:
            stack.enter_context(closing(lane.batches))
        window = _Window(windows, place.window, place.steps or _first_steps(windows, lanes), lanes)
        filling, skip = window.fill(), place.rows
        for number in range(place.window + 1, windows.count + 1):
            for _ in filling:
                pass
            current, window = window, _Window(windows, number, _steps(window.bytes), lanes)
            filling, done = window.fill(), 0
            for table in current.drain():
                done += len(table)
                if done > skip:
                    is_last = done == current.rows
                    after = window.start if is_last else current.start._replace(rows=done)
                    yield table.slice(max(0, len(table) - done + skip)), after
                next(filling, None)
            skip = 0
        # What lies past a lane's last sample may still prove damaged, or miscounted.
        for lane in lanes:
            for _ in lane.batches:
                pass
