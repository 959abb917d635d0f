"""Chooses how to read a shard, and gives exactly the samples of one span of it."""

import sys
from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import partial

from .._columns.selection import Selection
from .._columns.side import Side
from .._errors import DamagedShardError, ShardError, naming
from .._index.copies import plain_copy
from .._index.index import Index
from .._index.indexes import Indexes
from .._index.shard import Position, Shard, bears_stamp, changed_since_saved
from .._order.epoch import Span
from .._storage.source import Source
from .._storage.tar_stream import TarStream
from .._storage.volumes import blame_shard
from .indexed import IndexedReader
from .inflate import bounded_parts
from .lookahead import Lookahead
from .part import Grid, Part
from .report import Report
from .sequential import NeedsRandomAccess, sequential_parts
from .subset import Subset


@dataclass
class ShardReader:
    shard: Shard
    source: Source
    indexes: Indexes
    selection: Selection
    grid: Grid
    read_ahead: int
    lookahead: Lookahead
    report: Report
    side: Side | None
    subset: Subset | None

    def parts(self, span: Span, start: Position) -> Generator[Part, None, None]:
        """The span's parts from `start` on. A wrong count is raised, and damage is reported."""
        if start.sample is None:
            start = self.shard.entry(span.start)._replace(span=start.span)
        self._reached = max(span.start, start.sample or 0)
        try:
            with naming(self.shard.url), closing(self._exact_parts(span, start)) as parts:
                for part in parts:
                    part.span, part.source, part.side = start.span, self.source, self.side
                    yield from bounded_parts(part, self.selection)
                    if part.following:
                        self.lookahead.scan_next()
        except DamagedShardError as error:
            self._check_unchanged(start)
            self.report.bad_shard(blame_shard(error, self.shard.url), self._reached)

    def _exact_parts(self, span: Span, start: Position) -> Generator[Part, None, None]:
        stop = sys.maxsize if span.stop is None else span.stop
        # A span that ends its shard is read on, to prove the count.
        ends_shard = span.stop in (None, self.shard.count)
        with closing(self._read(start, sys.maxsize if ends_shard else stop)) as parts:
            for part in parts:
                end = part.first + len(part)
                if part.first <= (start.sample or 0) < end:
                    self._check_unchanged(start, part)
                if end > stop and ends_shard:
                    raise self._miscounted("more")
                if end <= self._reached:
                    continue
                part = part.cut(self._reached - part.first, min(end, stop) - part.first)
                self._reached = min(end, stop)
                if self._reached == stop and not ends_shard:
                    part.following = None
                    yield part
                    return
                yield part
        self._check_unchanged(start)
        if self._reached < (span.stop or 0):
            raise self._miscounted("fewer")

    def _read(self, start: Position, stop: int) -> Generator[Part, None, None]:
        """Parts that cover the samples still wanted, and may hold others before and after."""
        self.lookahead.finish_scan()
        if self.shard.copy:
            yield from self._from_copy(*self.shard.copy, stop)
            return
        index = self.indexes.get(self.shard, self.source) if start.offset is None else None
        if index and not index.listing.compressed:
            if opened := self.lookahead.opened(self.shard.url):
                opened.close()
            yield from self._indexed(self.source, index, stop)
            return
        try:
            yield from self._sequential(start)
        except NeedsRandomAccess:
            with plain_copy(self.source, self.selection.options) as (copy, index):
                yield from self._from_copy(copy, index, stop)

    def _indexed(self, source: Source, index: Index, stop: int) -> Generator[Part, None, None]:
        reader = IndexedReader(self.selection, self.grid, self.report, self.read_ahead)
        if self.side:
            self.side.require_match(index.samples)
        read = partial(self.subset.indexed_parts, reader) if self.subset else reader.parts
        return read(source, index, range(self._reached, stop))

    def _from_copy(self, copy: Source, index: Index, stop: int) -> Generator[Part, None, None]:
        with closing(self._indexed(copy, index, stop)) as parts:
            for part in parts:
                part.is_seekable = False  # Its offsets are the copy's.
                yield part

    def _sequential(self, start: Position) -> Generator[Part, None, None]:
        source, offset = self.source, start.offset or 0
        opened = None if offset else self.lookahead.opened(self.shard.url)
        pieces = opened or source.open(offset, self.read_ahead)
        with closing(TarStream(source, pieces, offset, self.selection.options.key_rule)) as stream:
            if not source.seeks_freely:
                open_next = self.lookahead.open_next
                stream.on_progress = lambda: open_next(source, pieces.position, self.read_ahead)
            first = (start.sample or 0) if offset else 0
            selection = self.subset.unsifted if self.subset else self.selection
            parts = sequential_parts(source, stream, first, selection, self.grid, self.report)
            matched = _matched(parts, self.side) if self.side and not offset else parts
            yield from self.subset.sifted(matched) if self.subset else matched

    def _check_unchanged(self, start: Position, part: Part | None = None) -> None:
        """Holds the shard to a saved position. `part` has the sample that the position names."""
        key = part.position((start.sample or 0) - part.first).key if part else None
        has_other_key = None not in (key, start.key) and key != start.key
        if has_other_key or not (start.stamp is None or bears_stamp(self.source, start.stamp)):
            raise changed_since_saved(self.source.url)

    def _miscounted(self, than: str) -> ShardError:
        cause = f"the shard holds {than} samples than the {self.shard.count} counted for it"
        return ShardError(cause, "Correct or delete its count file or index")


def _matched(parts: Iterable[Part], side: Side) -> Iterator[Part]:
    """The parts of a whole shard, and then an error if its side file had a row for none."""
    has_match, last = False, None
    for part in parts:
        last = part.chunk.samples
        has_match = has_match or side.matches(last)
        yield part
    if last and not has_match:
        side.require_match(last)
