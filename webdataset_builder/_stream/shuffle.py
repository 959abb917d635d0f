"""Reads the windows of a shuffled order. A window holds Arrow tables, so media stay encoded."""

from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing
from functools import partial
from itertools import accumulate, zip_longest

import numpy as np
import pyarrow as pa

from .. import _sizes
from .._columns.encode import take_each
from .._index.shard import Position
from .._order.epoch import Span, sample_count
from .._order.windows import Buckets, Windows
from .._plan.plan import Plan
from .._reader.part import Batch
from .._tar.buffers import Ints
from .checkpoint import Checkpoint, ShortBatch, bits_text
from .gauge import Floats, Gauge

MOST_STEPS = 64
# A row of this size is most of the table that it came in, so a copy of it would free little.
LARGEST_COPIED_ROW = 1 << 20
# Under `bucket_by`, tables have a column of this name, with the aspect of each row's batch.
BATCH_ASPECT = "__batch_aspect__"

OpenLane = Callable[[Sequence[Span], Position], Generator[Batch[Position], None, None]]


def shuffled_batches(
    windows: Windows, start: Checkpoint, open_lane: OpenLane, plan: Plan
) -> Generator[Batch[Checkpoint], None, None]:
    """A window is filled, and handed out, in steps of about `_sizes.STEP` bytes.

    One window fills as the one before empties, so reading never pauses and memory stays near that
    of one window.
    """

    def steps(window_size: int) -> int:
        return min(MOST_STEPS, window_size // _sizes.STEP + 1)

    def window_at(at: Checkpoint) -> _Window:
        if isinstance(windows, Buckets):
            return _BucketWindow(windows, lanes, at, Gauge(plan))
        return _Window(windows, lanes, at)

    with ExitStack() as stack:
        starts = zip_longest(windows.lanes, windows.starts(start.window), start.positions)
        lanes = [_Lane(spans, done, at or Position(), open_lane) for spans, done, at in starts]
        for lane in lanes:
            stack.enter_context(closing(lane.batches))
        first_steps = start.steps or steps(_row_size(lanes) * windows.before(1))
        window = window_at(start._replace(steps=first_steps))
        filling = window.fill()
        for number in range(start.window + 1, windows.count + 1):
            for _ in filling:
                pass
            following = window.start._replace(window=number, steps=steps(window.size), slot=0)
            current, window = window, window_at(following._replace(due="", short=window.short))
            filling = window.fill()
            for table, slots in current.drain():
                end = window.start if slots[-1] == current.last_slot else None
                yield Batch(table, slots, partial(_after, current.at_slot, slots, end))
                del table
                next(filling, None)
        # What lies past a lane's last sample may still prove damaged, or miscounted.
        for lane in lanes:
            for _ in lane.batches:
                pass


def _after(
    at_slot: Callable[[int], Checkpoint], slots: Ints, end: Checkpoint | None, rows: int
) -> Checkpoint:
    return at_slot(int(slots[rows])) if rows < len(slots) else end or at_slot(int(slots[-1]) + 1)


def _at_slot(start: Checkpoint, bucketed: Ints | None, slot: int) -> Checkpoint:
    """Slots that `bucket_by` gave depend on the data, so `resume` could not work them out."""
    return start._replace(slot=slot, due="" if bucketed is None else bits_text(bucketed >= slot))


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
        self.size, self.last_slot, self.short = 0, -1, start.short
        self.at_slot = partial(_at_slot, self.start, None)
        self._windows, self._lanes = windows, lanes
        self._bins: list[list[tuple[pa.Table, Ints]]] = [[] for _ in range(start.steps)]

    def fill(self) -> Iterator[None]:
        slots = self._windows.slots(self.start.window)
        for arrived in self._arrivals():
            if arrived:
                table, numbers = _joined(arrived)
                self._sort_in(table, slots[numbers], len(slots))
                del table
            yield

    def _arrivals(self) -> Iterator[list[tuple[pa.Table, Ints]]]:
        """The tables of each step, with the numbers that their samples have in the window."""
        number, steps = self.start.window, self.start.steps
        starts, stops = self._windows.starts(number), self._windows.starts(number + 1)
        for step in range(1, steps + 1) if number < self._windows.count else ():
            arrived, before = [], 0
            for lane, start, stop in zip(self._lanes, starts, stops, strict=True):
                taken = lane.take(start + (stop - start) * step // steps)
                arrived += [(table, before + numbers - start) for table, numbers in taken]
                before += stop - start
            yield arrived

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


class _BucketWindow(_Window):
    """A row's slot depends on the measures of all rows, so sorting waits for the last of them."""

    _windows: Buckets

    def __init__(
        self, buckets: Buckets, lanes: list[_Lane], start: Checkpoint, gauge: Gauge
    ) -> None:
        super().__init__(buckets, lanes, start)
        self._gauge = gauge

    def fill(self) -> Iterator[None]:
        count = len(self._windows.slots(self.start.window))
        pieces, measures = [], np.zeros(count)
        for arrived in self._arrivals():
            if arrived:
                pieces.append(_joined(arrived))
                measures[pieces[-1][1]] = self._gauge.measures(pieces[-1][0])
            yield
        if not pieces:
            return
        table, numbers = _joined(pieces.copy())
        rows = np.empty(count, np.int64)
        rows[numbers] = np.arange(len(table))
        if len(table) < count:
            # Other rows are repeated in place of skipped ones, or all later batches would shift.
            lost = np.setdiff1d(np.arange(count), numbers)
            rows[lost] = np.arange(len(lost)) * len(table) // len(lost)
            measures[lost] = measures[numbers[rows[lost]]]
            pieces.append((pa.concat_tables(table.slice(row, 1) for row in rows[lost]), lost))
        slots, aspects = self._arranged(table, rows, self._gauge.known(measures))
        self.at_slot = partial(_at_slot, self.start, slots)
        while pieces:
            table, numbers = pieces.pop()
            table = table.append_column(BATCH_ASPECT, pa.array(aspects[slots[numbers]]))
            self._sort_in(table, slots[numbers], count)

    def _arranged(self, table: pa.Table, rows: Ints, measures: Floats) -> tuple[Ints, Floats]:
        """The slot of each sample, and the aspect for each slot. `rows` finds a sample's row."""
        buckets, number, before = self._windows, self.start.window, self.start.short
        batches = buckets.batches(number, measures, before.measure)
        aspects = [self._gauge.aspect(table, rows[batch]) for batch in batches]
        if buckets.head and not number:
            aspects[0] = before.aspect
        if number == buckets.count - 1:
            lacks = (before.lacks - buckets.before(buckets.count)) % buckets.batch_size
            self.short = ShortBatch(lacks, float(measures[batches[-1][0]]), aspects[-1])
        return np.concatenate(batches).argsort(), np.repeat(aspects, list(map(len, batches)))


def _sorted(arrived: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    table, slots = _joined(arrived)
    order = slots.argsort()
    return next(_taken(table, [order])), slots[order]


def _joined(arrived: list[tuple[pa.Table, Ints]]) -> tuple[pa.Table, Ints]:
    """Empties `arrived`, so that its tables are freed as soon as they are copied."""
    tables, slots = zip(*arrived, strict=True)
    arrived.clear()
    return pa.concat_tables(tables, promote_options="default"), np.concatenate(slots)


def _taken(table: pa.Table, groups: Sequence[Ints]) -> Iterator[pa.Table]:
    if table.nbytes < LARGEST_COPIED_ROW * len(table):
        return take_each(table, groups)
    rows = table.to_batches(max_chunksize=1)
    return (pa.Table.from_batches([rows[row] for row in group]) for group in groups)
