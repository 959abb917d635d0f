"""The one reader. Streams, cache builds, Ray and the command line all draw their tables from it."""

import copy
import sys
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from .._columns.selection import Selection
from .._columns.table import Conversion, convert
from .._columns.types import Schema
from .._errors import DamagedShardError, ShardError, WebDatasetError, public_url
from .._options import Options
from .._order.plan import Span
from .._storage.access import Access
from .._storage.source import Source
from .._storage.storage import Storage, is_local
from .._tar.keys import KEY
from .._tar.spans import Ints
from .._threads import ordered_map, thread_count
from .indexes import Indexes
from .inflate import bounded_parts
from .part import Part, Position, Shard, stamp_of
from .references import references_to
from .report import Report
from .shard_reader import ShardReader

PART_SIZE = 8 << 20
SMALLEST_PART_SIZE = 2 << 20
MOST_OPENED_AHEAD = 4


class Cursor(NamedTuple):
    """Where a pass over some spans stands. Without a position, at the start of the span."""

    span: int = 0
    position: Position | None = None


START = Cursor()


class Piece(NamedTuple):
    """A part, and where it comes from."""

    span: int
    source: Source
    part: Part

    def cursor(self, row: int) -> Cursor:
        position = self.part.position(row)
        if position is None:
            return Cursor(self.span + 1)
        return Cursor(self.span, position._replace(stamp=stamp_of(self.source)))


class Batch(NamedTuple):
    table: pa.Table
    piece: Piece
    rows: Ints
    """Which of the piece's samples the table holds."""
    reach: int
    """How many of the piece's samples are accounted for."""


class Reader:
    def __init__(
        self, options: Options, access: Access, cache_dir: str, declared: Schema | None = None
    ) -> None:
        self.options = options
        self.selection = Selection(options, declared)
        self.storage = Storage(access, options.mmap)
        self.indexes = Indexes(self.storage, options, cache_dir)
        self.opens_ahead = True
        self.spools = False
        self._share = 1

    def divided(self, count: int) -> "Reader":
        """One of `count` readers that run side by side, and share the threads and the memory."""
        reader = copy.copy(self)
        reader._share *= count
        return reader

    def narrowed(self, columns: Collection[str]) -> "Reader":
        """A reader that fetches and decodes only these of its columns."""
        fields = {name: ";".join(self.selection.fields_of(name)) for name in columns}
        reader = copy.copy(self)
        reader.selection = Selection(replace(self.options, columns=fields or [KEY]))
        return reader

    def required(self, schema: Schema) -> Collection[str]:
        return list(schema) if self.options.missing == "skip" else ()

    def pieces(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        report: Report,
        required: Collection[str] = (),
        cursor: Cursor = START,
    ) -> Generator[Piece, None, None]:
        part_size = max(SMALLEST_PART_SIZE, PART_SIZE // self._share)
        if self.options.media == "reference":
            part_size *= 4  # Most of those bytes are never read.
        ahead = self.opens_ahead * max(1, MOST_OPENED_AHEAD // self._share)
        settings = self.selection, required, part_size, ahead, report, self.spools
        with closing(ShardReader(self.storage, self.indexes, *settings)) as reader:
            for number in range(cursor.span, len(spans)):
                span, shard = spans[number], shards[spans[number].shard]
                upcoming = [shards[later.shard] for later in spans[number + 1 : number + 1 + ahead]]
                source = self.storage.source(shard.url)
                start = (number == cursor.span and cursor.position) or Position(span.start)
                reached = start.sample
                try:
                    for whole in _span_parts(reader, shard, source, span, start, upcoming):
                        for part in bounded_parts(whole, self.selection):
                            yield Piece(number, source, part)
                        reached = whole.first + len(whole)
                except DamagedShardError as error:
                    _check_resume(source, start)
                    report.bad_shard(error.in_shard(shard.url), reached)
                except WebDatasetError as error:
                    error.in_shard(error.shard or shard.url)
                    raise

    def convert(self, piece: Piece, schema: Schema, type_unknown: bool = False) -> Conversion:
        url, references = piece.source.url, partial(references_to, piece.source)
        if self.options.media == "reference":
            url = public_url(url)  # Such a table is stored, and no signature may be.
        return convert(piece.part.chunk, url, schema, self.selection, references, type_unknown)

    def conversions(
        self,
        pieces: Generator[Piece, None, None],
        shards: Sequence[Shard],
        schema: Callable[[], Schema],
        type_unknown: bool = False,
    ) -> Generator[tuple[Piece, Conversion], None, None]:
        def work(piece: Piece) -> tuple[Piece, Conversion]:
            return piece, self.convert(piece, schema(), type_unknown)

        # Looking ahead in a remote shard would hold finished rows back while the network stalls.
        threads = thread_count(self.options.num_threads) if is_local(shards[0].url) else 1
        with closing(pieces):
            yield from ordered_map(work, pieces, max(1, threads // self._share))

    def batches(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        schema: Schema,
        report: Report,
        cursor: Cursor = START,
    ) -> Generator[Batch, None, None]:
        """Tables of a fixed schema. The rows before a problem come before its error."""
        pieces = self.pieces(shards, spans, report, self.required(schema), cursor)
        with closing(self.conversions(pieces, shards, lambda: schema)) as conversions:
            for piece, conversion in conversions:
                yield from settle(piece, conversion, report)


def settle(piece: Piece, conversion: Conversion, report: Report) -> Generator[Batch, None, None]:
    """Applies `on_error` and `on_unknown_field` to a conversion."""
    options, url = report.options, piece.source.url
    table, problems = conversion.table, sorted(conversion.problems.items())
    reach, fatal = len(table), None
    if problems and options.on_error == "raise":
        reach, fatal = problems[0]
    for name, (sample, error) in conversion.unknown.items():
        if sample < reach and options.on_unknown_field == "raise":
            reach, fatal = sample, error
        elif sample < reach:
            report.unknown_field(name, error.in_shard(url))
    rows, bad = np.arange(reach), [sample for sample, _ in problems if sample < reach]
    for sample in bad:
        report.bad_sample(conversion.problems[sample].in_shard(url))
    if bad:
        rows = np.delete(rows, bad)
    yield Batch(table.take(rows) if bad else table.slice(0, reach), piece, rows, reach)
    if fatal:
        raise fatal.in_shard(url)


def _span_parts(
    reader: ShardReader,
    shard: Shard,
    source: Source,
    span: Span,
    start: Position,
    upcoming: Sequence[Shard],
) -> Generator[Part, None, None]:
    """Exactly the span's samples. One that ends its shard is read on, to prove the count."""
    stop = sys.maxsize if span.stop is None else span.stop
    is_last = span.stop in (None, shard.count)
    reached = start.sample
    with closing(
        reader.parts(shard, source, start, sys.maxsize if is_last else stop, upcoming)
    ) as parts:
        for part in parts:
            end = part.first + len(part)
            if end > stop and is_last:
                raise _miscounted(shard, "more")
            if end <= reached:
                continue
            part = part.cut(reached - part.first, min(end, stop) - part.first)
            if reached == start.sample:
                _check_resume(source, start, part)
            reached = part.first + len(part)
            if reached == stop and not is_last:
                yield part.last()
                return
            yield part
    _check_resume(source, start)
    if reached < (span.stop or 0):
        raise _miscounted(shard, "fewer")


def _check_resume(source: Source, start: Position, part: Part | None = None) -> None:
    if start.stamp is None:
        return
    key = (part.position(0) or start).key if part else None
    if start.stamp != stamp_of(source) or (None not in (key, start.key) and key != start.key):
        cause = "the shard has changed since the state was saved"
        raise ShardError(cause, "Restore the shard, or start the epoch anew").in_shard(source.url)


def _miscounted(shard: Shard, than: str) -> ShardError:
    cause = f"the shard holds {than} samples than the {shard.count} that were counted for it"
    return ShardError(cause, "Correct or delete its count file or index")
