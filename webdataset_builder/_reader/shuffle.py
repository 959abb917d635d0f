"""Reads the windows of a shuffled order. A window holds Arrow tables, so media stay encoded."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from itertools import accumulate, zip_longest

import numpy as np
import pyarrow as pa

from .._order.plan import Span, sample_count
from .._order.windows import Windows
from .._tar.spans import Ints
from .reader import START, Batch, Cursor

# A window is read, and handed out, in steps of about this size. The next one fills as this one
# empties, so reading never pauses and memory stays near one window.
STEP_BYTES = 32 << 20
MOST_STEPS = 64

OpenLane = Callable[[Sequence[Span], Cursor], Generator[Batch, None, None]]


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

    def __init__(self, windows: Windows, number: int, lanes: list[_Lane]) -> None:
        self.number, self.cursors = number, [lane.cursor for lane in lanes]
        self._lanes, self._places = lanes, windows.places(number)
        self._starts, self._stops = windows.starts(number), windows.starts(number + 1)
        self._bins: list[list[tuple[pa.Table, Ints]]] = []

    def fill(self) -> Iterator[None]:
        sample = next((batch.table for lane in self._lanes if (batch := lane.peek())), None)
        size = len(self._places) * sample.get_total_buffer_size() // len(sample) if sample else 0
        steps = min(MOST_STEPS, size // STEP_BYTES + 1)
        self._bins = [[] for _ in range(steps)]
        for step in range(1, steps + 1):
            arrived, slot = [], 0
            for lane, start, stop in zip(self._lanes, self._starts, self._stops, strict=True):
                for table, numbers in lane.take(start + (stop - start) * step // steps):
                    arrived.append((table, self._places[slot + numbers - start]))
                slot += stop - start
            if steps == 1:
                self._bins[0] = arrived
            elif arrived:
                table, places = _joined(arrived)
                bins = places * steps // len(self._places)
                for number, bin_ in enumerate(self._bins):
                    rows = np.flatnonzero(bins == number)
                    bin_.append((table.take(rows), places[rows]))
            yield

    def drain(self) -> Iterator[pa.Table]:
        while self._bins:
            if arrived := self._bins.pop(0):
                table, places = _joined(arrived)
                del arrived
                yield table.take(places.argsort())


def _joined(pieces: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    tables, places = zip(*pieces, strict=True)
    return pa.concat_tables(tables).combine_chunks(), np.concatenate(places)


def shuffled_tables(
    windows: Windows, first: int, cursors: Sequence[Cursor], skip: int, open_lane: OpenLane
) -> Generator[tuple[pa.Table, int, list[Cursor], int], None, None]:
    """Each table with what resumes after it: a window, its lanes' cursors, and rows to skip."""
    if first >= windows.count:
        return
    with ExitStack() as stack:
        starts = zip_longest(windows.lanes, windows.starts(first), cursors)
        lanes = [_Lane(spans, done, cursor or START, open_lane) for spans, done, cursor in starts]
        for lane in lanes:
            stack.enter_context(closing(lane.batches))
        window = _Window(windows, first, lanes)
        filling = window.fill()
        for number in range(first + 1, windows.count + 1):
            for _ in filling:
                pass
            current, done = window, 0
            if number < windows.count:
                window = _Window(windows, number, lanes)
                filling = window.fill()
            for table in current.drain():
                done += len(table)
                if done > skip:
                    rows = table.slice(max(0, len(table) - done + skip))
                    yield rows, current.number, current.cursors, done
                next(filling, None)
            skip = 0
        # What lies past a lane's last sample may still prove damaged, or miscounted.
        for lane in lanes:
            for _ in lane.batches:
                pass
