"""What the stages of the reader hand on.

A part is what is read at a time: consecutive samples of a shard, with their bytes. A batch is the
rows that were made of it, and knows where reading stands after any number of them.
"""

import sys
import zlib
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from typing import Generic, NamedTuple, Self, TypeVar

import numpy as np
import pyarrow as pa

from .._columns.chunk import Chunk
from .._columns.table import Conversion
from .._errors import ShardError, WebDatasetError
from .._index.shard import Position, Shard, bears_stamp, changed_since_saved, stamp_of
from .._order.epoch import Span
from .._storage.source import Source
from .._subset.sides import Sides
from .._tar.buffers import Ints
from .._tar.samples import Naming, Samples
from .report import Report

E = TypeVar("E", bound=WebDatasetError)
NO_SIDES = Sides((), ())


@dataclass
class Part:
    source: Source
    chunk: Chunk
    first: int
    """The number of its first sample in the shard."""
    following: Position | None
    """The position after its last sample. None if the span ends there."""
    is_seekable: bool
    """Whether reading can resume at a sample's offset, with no index."""
    has_keys: bool = True
    """False under an index without names, where the next part's first key is not known yet."""
    span: int = 0
    """Which of the pass's spans it belongs to."""
    sides: Sides = NO_SIDES
    problems: dict[int, WebDatasetError] = field(default_factory=dict)
    """Why a filter could not judge some samples, by their numbers in the shard."""

    def __len__(self) -> int:
        return len(self.chunk.samples)

    def urls(self) -> tuple[list[str], Ints]:
        """The shards, and which of them each sample is from."""
        return [self.source.url], np.zeros(len(self), np.int8)

    def numbers(self) -> Ints:
        """Each sample's number in its shard."""
        return self.first + np.arange(len(self))

    def blame(self, error: E, sample: int) -> E:
        """The error, naming the sample's shard."""
        return error.in_shard(self.source.url)

    def position(self, sample: int) -> Position:
        """The position before one of its samples, or after the last."""
        position = self._in_shard(sample)
        if position is None:
            return Position(self.span + 1)
        return position._replace(span=self.span, stamp=stamp_of(self.source))

    def cut(self, start: int, stop: int) -> Self:
        if (start, stop) == (0, len(self)):
            return self
        chunk = self.chunk[start:stop]
        return replace(self, chunk=chunk, first=self.first + start, following=self._in_shard(stop))

    def drop_bytes(self) -> None:
        """Frees the bytes, since the generators that made the part still hold it as they wait."""
        self.chunk.data, self.chunk.values = np.empty(0, np.uint8), {}

    def _in_shard(self, sample: int) -> Position | None:
        if sample == len(self):
            position = self.following
        elif self.has_keys:
            position = position_of(self.chunk.samples, sample, self.first + sample)
        else:
            position = Position(sample=self.first + sample)
        return position._replace(offset=None) if position and not self.is_seekable else position


Parts = Generator[Part, None, None]


def position_of(samples: Samples, sample: int, number: int) -> Position:
    """Before `samples[sample]`, which has this number in its shard."""
    offset = int(samples.members.start[samples.bounds[sample]])
    return Position(sample=number, offset=offset, key=zlib.crc32(samples.keys[sample].as_py()))


class Grid(NamedTuple):
    """Where a shard is cut into parts: by offset alone, so a resumed pass cuts the same ones."""

    first: int
    size: int

    def numbers(self, offsets: Ints) -> Ints:
        return np.where(offsets < self.first, -1, offsets // self.size)

    def end(self, offset: int) -> int:
        """Where the part ends that holds this offset."""
        return self.first if offset < self.first else (offset // self.size + 1) * self.size


@dataclass
class OpenShard:
    """A shard while it is read, with all that the stages need to know of the pass."""

    shard: Shard
    source: Source
    sides: Sides
    naming: Naming
    grid: Grid
    read_ahead: int
    report: Report
    has_thread: bool
    """Whether the next part may be read on a thread."""

    def part(
        self, chunk: Chunk, first: int, after: Position | None, seeks: bool, has_keys: bool = True
    ) -> Part:
        return Part(self.source, chunk, first, after, seeks, has_keys, sides=self.sides)

    def pieces(self) -> Iterator[bytes]:
        with closing(self.source.open()) as pieces:
            yield from pieces


class Cursor:
    """Cuts a shard's parts to one span, and checks them against its count and a saved position."""

    def __init__(self, opened: OpenShard, span: Span, start: Position) -> None:
        self._shard, self._source, self.span = opened.shard, opened.source, span
        is_saved = start.sample is not None
        self.start = start if is_saved else self._shard.entry(span.start)._replace(span=start.span)
        self.reached = max(span.start, self.start.sample or 0)
        self.is_done = False
        self._stop = sys.maxsize if span.stop is None else span.stop
        self._ends_shard = span.stop in (None, self._shard.count)

    @property
    def wanted(self) -> range:
        """The samples still to be read. A span that ends its shard reads on, to prove the count."""
        return range(self.reached, sys.maxsize if self._ends_shard else self._stop)

    def within_span(self, parts: Iterator[Part]) -> Iterator[Part]:
        for part in parts:
            end, part.span = part.first + len(part), self.start.span
            if part.first <= (self.start.sample or 0) < end:
                self.check_unchanged(part)
            if end > self._stop and self._ends_shard:
                raise self._miscounted("more")
            if end > self.reached:
                start, self.reached = self.reached, min(end, self._stop)
                part = part.cut(start - part.first, self.reached - part.first)
                if self.reached == self._stop and not self._ends_shard:
                    part.following, self.is_done = None, True
                yield part
                if self.is_done:
                    return
        self.check_unchanged()
        if self.reached < (self.span.stop or 0):
            raise self._miscounted("fewer")
        self.is_done = True

    def check_unchanged(self, part: Part | None = None) -> None:
        """Raises if the shard changed since the position was saved. `part` has its sample."""
        start = self.start
        key = part.position((start.sample or 0) - part.first).key if part else None
        has_other_key = None not in (key, start.key) and key != start.key
        if has_other_key or not (start.stamp is None or bears_stamp(self._source, start.stamp)):
            raise changed_since_saved(self._source.url)

    def _miscounted(self, than: str) -> ShardError:
        cause = f"the shard holds {than} samples than the {self._shard.count} counted for it"
        return ShardError(cause, "Correct or delete its count file or index")


# The reader's batches resume at a `Position`, and those of a stream at a `Checkpoint`.
Resume = TypeVar("Resume")


class Batch(NamedTuple, Generic[Resume]):
    table: pa.Table
    """Never empty."""
    numbers: Ints
    """Each row's number in its shard, or in its shuffle window. Skipped samples leave gaps."""
    after: Callable[[int], Resume]
    """Where to resume once so many of the rows have been handed out."""


def settle(part: Part, conversion: Conversion, report: Report) -> Iterator[Batch[Position]]:
    """Applies `on_error` and `on_unknown_field`. The rows before a problem precede its error."""
    table, problems = conversion.table, sorted(conversion.problems.items())
    stop, fatal = len(table), None
    if problems and report.on_error == "raise":
        stop, fatal = problems[0]
    for name, (sample, error) in conversion.unknown.items():
        if sample < stop and report.on_unknown_field == "raise":
            stop, fatal = sample, error
        elif sample < stop:
            report.unknown_field(name, part.blame(error, sample))
    bad = [sample for sample, _ in problems if sample < stop]
    for sample in bad:
        report.bad_sample(part.blame(conversion.problems[sample], sample))
    good = np.delete(np.arange(stop), bad)

    def after(rows: int) -> Position:
        return part.position(int(good[rows]) if rows < len(good) else stop)

    kept = table.take(good) if bad else table.slice(0, stop)
    batches = [Batch(kept, part.numbers()[good], after)] if len(good) else []
    return _handed_over(batches, fatal and part.blame(fatal, stop))


def _handed_over(
    batches: list[Batch[Position]], fatal: WebDatasetError | None
) -> Iterator[Batch[Position]]:
    """Lets go of each batch as it yields it, since a lane of a shuffle then waits for long."""
    while batches:
        yield batches.pop()
    if fatal:
        raise fatal
