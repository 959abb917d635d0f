"""The one reader. Streams, cache builds, Ray and the command line all draw their tables from it."""

import copy
from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import replace
from functools import partial
from itertools import takewhile

import pyarrow as pa

from .._columns.selection import Selection
from .._columns.table import Conversion, convert
from .._columns.types import Schema
from .._errors import public_url
from .._options import Options
from .._order.plan import Span
from .._storage.access import Access
from .._storage.storage import Storage, is_local
from .._tar.keys import KEY
from .._threads import ordered_map, thread_count
from .bundles import MOST_BUNDLED, Bundle, read_bundle
from .indexes import Indexes
from .inflate import bounded_parts
from .part import Part, Position, Shard
from .pieces import START, Batch, Cursor, Piece, settle
from .reading import Reading
from .references import references_to
from .report import Report
from .shard_reader import ShardReader
from .span_reader import SpanReader

PART_SIZE = 12 << 20
SMALLEST_PART_SIZE = 2 << 20
MOST_OPENED_AHEAD = 4
# Each holds a part or two, and more would only queue for the GIL.
MOST_THREADS = 2


class Reader:
    def __init__(
        self, options: Options, access: Access, cache_dir: str, declared: Schema | None = None
    ) -> None:
        self.options = options
        self.selection = Selection(options, declared)
        self.storage = Storage(access, options.mmap)
        self.indexes = Indexes(self.storage, options, cache_dir)
        self._looks_ahead = True
        self._share = self._thread_share = 1

    def divided(self, count: int, take_turns: bool = False) -> "Reader":
        """One of `count` readers that share the memory and, unless they take turns, the threads."""
        reader = copy.copy(self)
        reader._share *= count
        reader._thread_share *= 1 if take_turns else count
        return reader

    def sampling(self) -> "Reader":
        """One that will stop early, and so does nothing ahead of need."""
        reader = copy.copy(self)
        reader._looks_ahead = False
        return reader

    @property
    def _threads(self) -> int:
        threads = thread_count(self.options.num_threads) if self._looks_ahead else 1
        return max(1, min(MOST_THREADS, threads // self._thread_share))

    def _part_size(self, are_local: bool) -> int:
        # A remote part is held three times: as read-ahead, as bytes and as a table.
        remote_size = PART_SIZE // 2 if self._looks_ahead else SMALLEST_PART_SIZE
        size = PART_SIZE if are_local else remote_size
        size = max(SMALLEST_PART_SIZE, size // self._share)
        return 4 * size if self.options.media == "reference" else size  # Most is never read.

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
        ahead = max(1, MOST_OPENED_AHEAD // self._share) if self._looks_ahead else 0
        reader = ShardReader(
            self.storage,
            self.indexes,
            Reading(self.selection, required, self._part_size(is_local(shards[0].url)), report),
            most_opened_ahead=ahead,
            scans_ahead=self._threads > 1,
        )
        with closing(reader):
            number, position = cursor
            while number < len(spans):
                found = None if position or required else self._bundle(shards, spans, number)
                if found:
                    bundle, whole = found
                    for part in bounded_parts(whole, self.selection):
                        yield Piece(number, bundle.sources[0], part, bundle)
                    number += len(bundle.sources)
                    continue
                span, shard = spans[number], shards[spans[number].shard]
                upcoming = [shards[later.shard] for later in spans[number + 1 : number + 1 + ahead]]
                source = self.storage.source(shard.url)
                start = position or Position(span.start)
                for part in SpanReader(reader, shard, source, span, start).parts(upcoming):
                    yield Piece(number, source, part)
                number, position = number + 1, None

    def _bundle(
        self, shards: Sequence[Shard], spans: Sequence[Span], first: int
    ) -> tuple[Bundle, Part] | None:
        """Bundles start at fixed places, so that a resumed run forms the same ones."""
        if first % MOST_BUNDLED or self.options.media == "reference":
            return None

        def is_plain(span: Span) -> bool:
            shard = shards[span.shard]
            return span == Span(span.shard) and not (shard.sidecar or shard.keeps_index)

        plain = takewhile(is_plain, spans[first : first + MOST_BUNDLED])
        return read_bundle((self.storage.source(shards[s.shard].url) for s in plain), self.options)

    def convert(self, piece: Piece, schema: Schema, type_unknown: bool = False) -> Conversion:
        urls, homes = piece.urls()
        if self.options.media == "reference":
            urls = list(map(public_url, urls))  # Such a table is stored, and no signature may be.
        column, references = pa.array(urls).take(homes), partial(references_to, piece.source)
        return convert(piece.part.chunk, column, schema, self.selection, references, type_unknown)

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
        threads = self._threads if is_local(shards[0].url) else 1
        with closing(pieces):
            yield from ordered_map(work, pieces, threads, _is_light)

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


def _is_light(piece: Piece) -> bool:
    return len(piece.part.chunk.data) < PART_SIZE // 16
