"""The one reader. Streams, cache builds, Ray and the command line all draw their tables from it."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import takewhile

import pyarrow as pa

from .._columns.selection import Selection
from .._columns.table import Conversion, convert
from .._columns.types import Schema
from .._errors import public_url
from .._options import Options
from .._order.plan import Span
from .._shards.indexes import Indexes
from .._shards.references import references_to
from .._shards.shard import Position, Shard
from .._storage.access import Access
from .._storage.cache_folder import CacheFolder
from .._storage.source import Source
from .._storage.storage import CurrentSources, Storage
from .._tar.keys import KEY
from .._threads import PARALLEL_REQUESTS, ordered_map, thread_count
from .batch import Batch, settle
from .bundles import Bundle, read_bundle
from .inflate import bounded_parts
from .lookahead import Lookahead
from .part import Grid, Part
from .report import Report
from .shard_reader import ShardReader

START = Position()
MOST_OPENED_AHEAD = 4
# Each holds a part or two, and more would only queue for the GIL.
MOST_THREADS = 2


@dataclass(frozen=True)
class Reader:
    options: Options
    selection: Selection
    storage: Storage
    indexes: Indexes
    peers: int = 1
    """The readers, this one included, that divide the memory and the threads among them."""
    has_threads: bool = True
    stops_early: bool = False
    """If so, it does nothing ahead of need."""

    @staticmethod
    def of(
        options: Options, access: Access, cache_dir: str, declared: Schema | None = None
    ) -> "Reader":
        storage = Storage(replace(access, shard_cache=CacheFolder.of(options)), options.mmap)
        indexes = Indexes(storage, options, cache_dir)
        return Reader(options, Selection(options, declared), storage, indexes)

    def divided(self, count: int) -> "Reader":
        return replace(self, peers=self.peers * count)

    def typing(self) -> "Reader":
        """A reader for inference."""
        selection = Selection(self.options, self.selection.declared, only_types=True)
        return replace(self, selection=selection, stops_early=self.options.infer_samples != "all")

    def requiring(self, schema: Schema) -> "Reader":
        """A reader that applies `missing="skip"` to these columns."""
        if self.options.missing != "skip":
            return self
        selection = Selection(self.options, self.selection.declared, list(schema))
        return replace(self, selection=selection)

    def narrowed(self, columns: Collection[str]) -> "Reader":
        """A reader that fetches and decodes only these of its columns."""
        fields = {name: ";".join(self.selection.fields_of(name)) for name in columns}
        return replace(self, selection=Selection(replace(self.options, columns=fields or [KEY])))

    def batches(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        schema: Schema,
        report: Report,
        start: Position = START,
    ) -> Generator[Batch[Position], None, None]:
        """Tables of a fixed schema."""
        parts = self.requiring(schema).parts(shards, spans, report, start)
        with closing(self.conversions(parts, lambda: schema)) as conversions:
            for part, conversion in conversions:
                yield from settle(part, conversion, report)

    def parts(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        report: Report,
        start: Position = START,
    ) -> Generator[Part, None, None]:
        ahead = 0 if self.stops_early else max(1, MOST_OPENED_AHEAD // self.peers)
        asked = 0 if self.stops_early else max(2, PARALLEL_REQUESTS // self.peers)
        with closing(Lookahead(self.storage, self.indexes, self.threads > 1)) as lookahead:
            while (number := start.span) < len(spans):
                lookahead.sources.expect(
                    shards[s.shard].url for s in spans[number : number + asked]
                )
                if bundle := self._bundle(shards, spans, start, lookahead.sources):
                    bundle.span, start = number, Position(number + len(bundle.sources))
                    yield from bounded_parts(bundle, self.selection)
                    continue
                shard, *lookahead.upcoming = (
                    shards[span.shard] for span in spans[number : number + 1 + ahead]
                )
                source = lookahead.sources.source(shard.url)
                grid = self._grid(source)
                # Enough to keep the link busy while a part is parsed and its rows are handed out.
                read_ahead = grid.size * (2 if ahead > 1 else 1)
                yield from ShardReader(
                    shard, source, self.indexes, self.selection, grid, read_ahead, lookahead, report
                ).parts(spans[number], start)
                start = Position(number + 1)

    def conversions(
        self,
        parts: Generator[Part, None, None],
        schema: Callable[[], Schema],
        type_unknown: bool = False,
    ) -> Generator[tuple[Part, Conversion], None, None]:
        """Converts on threads. The parts come back without their bytes."""

        def work(part: Part) -> tuple[Part, Conversion]:
            conversion = self.convert(part, schema(), type_unknown)
            part.drop_bytes()
            return part, conversion

        def is_done_at_once(part: Part) -> bool:
            # Fetching the next part first would hold finished rows back while the network stalls.
            is_small = len(part.chunk.data) < self.options._sizes.part // 16
            return is_small or not part.source.seeks_freely

        with closing(parts):
            yield from ordered_map(work, parts, self.threads, is_done_at_once)

    def convert(self, part: Part, schema: Schema, type_unknown: bool = False) -> Conversion:
        urls, shards = part.urls()
        if self.options.media == "reference":
            urls = list(map(public_url, urls))  # Such a table is stored, and no signature may be.
        column, references = pa.array(urls).take(shards), partial(references_to, part.source)
        return convert(part.chunk, column, schema, self.selection, references, type_unknown)

    @property
    def threads(self) -> int:
        if self.stops_early or not self.has_threads:
            return 1
        return max(1, min(MOST_THREADS, thread_count(self.options.num_threads) // self.peers))

    def _grid(self, source: Source) -> Grid:
        sizes = self.options._sizes
        size = sizes.part
        if not source.seeks_freely:
            # A downloaded part is held three times: as read-ahead, as bytes and as a table.
            size = 0 if self.stops_early else size // 2
        size = max(sizes.smallest_part, size // self.peers)
        if self.options.media == "reference":
            size *= 4  # Most of its bytes are never read.
        return Grid(sizes.first_part, size)

    def _bundle(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        start: Position,
        sources: CurrentSources,
    ) -> Bundle | None:
        """Bundles start at fixed spans, so that a resumed pass forms the same ones."""
        most = self.options._sizes.bundle
        if start.span % most or start.sample is not None:
            return None
        if self.selection.required or self.options.media == "reference":
            return None

        def is_plain(span: Span) -> bool:
            return span == Span(span.shard) and not shards[span.shard].has_index

        plain = takewhile(is_plain, spans[start.span : start.span + most])
        return read_bundle((sources.source(shards[s.shard].url) for s in plain), self.options)
