"""Reads the windows of a shuffled order. A window holds Arrow tables, so media stay encoded."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, zip_longest

import numpy as np
import pyarrow as pa

from .._columns.take import take_each
from .._index.shard import Position
from .._order.epoch import Span, sample_count
from .._order.windows import Windows
from .._reader.batch import Batch
from .._tar.buffers import Ints
from .checkpoint import Checkpoint

MOST_STEPS = 64
# A row of this size is most of the table that it came in, so a copy of it would free little.
LARGEST_COPIED_ROW = 1 << 20

OpenLane = Callable[[Sequence[Span], Position], Generator[Batch[Position], None, None]]


def shuffled_batches(
    windows: Windows, start: Checkpoint, open_lane: OpenLane, step_size: int
) -> Generator[Batch[Checkpoint], None, None]:
    """A window is filled, and handed out, in steps of about `step_size` bytes.

    One window fills as the one before empties, so reading never pauses and memory stays near that
    of one window.
    """

    def steps(window_size: int) -> int:
        return min(MOST_STEPS, window_size // step_size + 1)

    with ExitStack() as stack:
        starts = zip_longest(windows.lanes, windows.starts(start.window), start.positions)
        lanes = [_Lane(spans, done, at or Position(), open_lane) for spans, done, at in starts]
        for lane in lanes:
            stack.enter_context(closing(lane.batches))
        first_steps = start.steps or steps(_row_size(lanes) * sum(windows.starts(1)))
        window = _Window(windows, lanes, start._replace(steps=first_steps))
        filling = window.fill()
        for number in range(start.window + 1, windows.count + 1):
            for _ in filling:
                pass
            following = start._replace(window=number, steps=steps(window.size), slot=0)
            current, window = window, _Window(windows, lanes, following)
            filling = window.fill()
            for table, slots in current.drain():
                end = window.start if slots[-1] == current.last_slot else None
                yield Batch(table, slots, partial(_after, current.start, slots, end))
                del table
                next(filling, None)
        # What lies past a lane's last sample may still prove damaged, or miscounted.
        for lane in lanes:
            for _ in lane.batches:
                pass


def _after(start: Checkpoint, slots: Ints, end: Checkpoint | None, rows: int) -> Checkpoint:
    if rows < len(slots):
        return start._replace(slot=int(slots[rows]))
    return end or start._replace(slot=int(slots[-1]) + 1)


class _Lane:
    def __init__(self, spans: list[Span], done: int, start: Position, open_lane: OpenLane) -> None:
        """The first `done` samples of the spans went into earlier windows."""
        self.position, self.batches = start, open_lane(spans, start)
        self._spans, self._done = spans, done
        self._before = list(accumulate((sample_count([span]) for span in spans), initial=0))
        self._batch: Batch[Position] | None = None
        self._rows: Ints = np.empty(0, np.int64)
        self._numbers: Ints = self._rows

    def peek(self) -> Batch[Position] | None:
        """The current batch, which is read first if need be.

        `_rows` lists its rows that are not holes, and `_numbers` has their numbers in the lane.
        """
        while not self._batch and (batch := next(self.batches, None)):
            number = batch.after(0).span
            span, samples = self._spans[number], batch.numbers
            self._rows = np.arange(len(samples))
            if span.holes:
                self._rows = np.flatnonzero(~np.isin(samples, span.holes))
                samples = samples[self._rows] - np.searchsorted(span.holes, samples[self._rows])
            self._numbers = self._before[number] - span.start + samples
            self._batch = batch if len(samples) else None
        return self._batch

    def take(self, stop: int) -> Iterator[tuple[pa.Table, Ints]]:
        """The rows among the lane's first `stop` samples, with their numbers in the lane."""
        while self._done < stop and (batch := self.peek()):
            rows, numbers = self._rows, self._numbers
            start, end = numbers.searchsorted([self._done, stop]).tolist()
            if start < end:
                table = batch.table.slice(rows[start], rows[end - 1] + 1 - rows[start])
                is_whole = len(table) == end - start
                yield table if is_whole else batch.table.take(rows[start:end]), numbers[start:end]
            if end < len(rows):
                self._done, self.position = stop, batch.after(int(rows[end]))
            else:
                self._done = max(self._done, int(numbers[-1]) + 1)
                self._batch, self.position = None, batch.after(len(batch.table))


def _row_size(lanes: list[_Lane]) -> int:
    tables = [batch.table for lane in lanes if (batch := lane.peek())]
    return int(sum(table.nbytes for table in tables) // max(1, sum(map(len, tables))))


class _Window:
    """Rows are sorted into bins as they arrive, one bin for each step of handing them out."""

    def __init__(self, windows: Windows, lanes: list[_Lane], start: Checkpoint) -> None:
        self.start = start._replace(positions=[lane.position for lane in lanes])
        self.size, self.last_slot = 0, -1
        self._windows, self._lanes = windows, lanes
        self._bins: list[list[tuple[pa.Table, Ints]]] = [[] for _ in range(start.steps)]

    def fill(self) -> Iterator[None]:
        number, steps = self.start.window, self.start.steps
        if number == self._windows.count:
            return
        slots = self._windows.slots(number)
        starts, stops = self._windows.starts(number), self._windows.starts(number + 1)
        for step in range(1, steps + 1):
            arrived, before = [], 0
            for lane, start, stop in zip(self._lanes, starts, stops, strict=True):
                taken = lane.take(start + (stop - start) * step // steps)
                arrived += [(table, slots[before + numbers - start]) for table, numbers in taken]
                before += stop - start
            if arrived:
                self._sort_in(*_joined(arrived), len(slots))
            yield

    def _sort_in(self, table: pa.Table, slots: Ints, slot_count: int) -> None:
        self.size += table.nbytes
        self.last_slot = max(self.last_slot, int(slots.max()))
        bins = np.where(slots < self.start.slot, -1, slots * len(self._bins) // slot_count)
        groups = [np.flatnonzero(bins == number) for number in np.unique(bins) if number >= 0]
        is_one_group = len(groups) == 1 and len(groups[0]) == len(table)
        tables = [table] if is_one_group and len(self._bins) == 1 else _taken(table, groups)
        for rows, taken in zip(groups, tables, strict=True):
            self._bins[bins[rows[0]]].append((taken, slots[rows]))

    def drain(self) -> Iterator[tuple[pa.Table, Ints]]:
        return map(_sorted, filter(None, (self._bins.pop(0) for _ in range(len(self._bins)))))


def _sorted(arrived: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    table, slots = _joined(arrived)
    order = slots.argsort()
    return next(_taken(table, [order])), slots[order]


def _joined(arrived: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    """Empties `arrived`, so that its tables go as soon as they are copied."""
    tables, slots = zip(*arrived, strict=True)
    arrived.clear()
    return pa.concat_tables(tables, promote_options="default"), np.concatenate(slots)


def _taken(table: pa.Table, groups: Sequence[Ints]) -> Iterator[pa.Table]:
    if table.nbytes < LARGEST_COPIED_ROW * len(table):
        return take_each(table, groups)
    rows = table.to_batches(max_chunksize=1)
    return (pa.Table.from_batches([rows[row] for row in group]) for group in groups)
