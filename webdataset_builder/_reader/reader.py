"""The one reader. Streams, cache builds, Ray and the command line all draw their tables from it."""

from collections.abc import Callable, Collection, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import starmap, takewhile
from typing import Any

import pyarrow as pa

from .. import _sizes
from .._columns.paths import starts_of
from .._columns.selection import Selection
from .._columns.side import Side
from .._columns.table import Conversion, convert
from .._columns.types import Schema, join_schemas
from .._errors import public_url
from .._files.sides import side_stamp, with_tables_prepared
from .._index.index import Index
from .._index.indexes import Indexes
from .._index.references import references_to
from .._index.shard import Position, Shard
from .._options import Options
from .._order.epoch import Span
from .._storage.access import Access
from .._storage.cache_folder import CacheFolder
from .._storage.source import Source
from .._storage.storage import CurrentSources, Storage
from .._subset.filter import Filter
from .._tar.keys import KEY
from .._tar.samples import Samples
from .._threads import PARALLEL_REQUESTS, ordered_map, thread_count
from .batch import Batch, settle
from .bundles import Bundle, read_bundle
from .inflate import bounded_parts
from .judge import Judge
from .lookahead import Lookahead
from .part import Grid, Part
from .report import Report
from .shard_reader import ShardReader
from .side_files import SideFiles
from .subset import Subset

START = Position()
MOST_OPENED_AHEAD = 4
# Each thread holds a part or two, and more threads would only queue for the GIL.
MOST_THREADS = 2


def prepared(options: Options) -> Options:
    """The options, with `filters` and `join` checked and in forms that are cheap to use again."""
    filters = options.filters
    if not (filters is None or isinstance(filters, Filter)):
        filters = Filter(filters)
    join = with_tables_prepared(options.join, options.join_on)
    return replace(options, filters=filters, join=join)


@dataclass(frozen=True)
class Reader:
    options: Options
    selection: Selection
    storage: Storage
    indexes: Indexes
    side_files: SideFiles
    peers: int = 1
    """The readers, this one included, that divide the memory and the threads among them."""
    has_threads: bool = True
    stops_early: bool = False
    """True for a reader that may stop at any sample, and so does no work ahead."""

    @staticmethod
    def of(
        options: Options, access: Access, cache_dir: str, declared: Schema | None = None
    ) -> "Reader":
        options = prepared(options)
        storage = Storage(replace(access, shard_cache=CacheFolder.of(options)), options.mmap)
        indexes = Indexes(storage, options, cache_dir)
        selection = Selection(options, declared)
        return Reader(options, selection, storage, indexes, SideFiles(storage, options))

    def divided(self, count: int) -> "Reader":
        return replace(self, peers=self.peers * count)

    def selecting(self, **changes: Any) -> "Reader":
        return replace(self, selection=replace(self.selection, **changes))

    def typing(self) -> "Reader":
        """A reader for inference. It reads all samples, also those that a filter leaves out."""
        tested = self.judge and self.judge.tested
        reader = self.selecting(required=(), only_types=True, tested=tested)
        return replace(reader, stops_early=self.options.infer_samples != "all")

    def requiring(self, schema: Schema) -> "Reader":
        """A reader that applies `missing="skip"` to these columns."""
        return self.selecting(required=list(schema)) if self.options.missing == "skip" else self

    def narrowed(self, columns: Collection[str]) -> "Reader":
        """A reader that fetches and decodes only these of its columns."""
        selection = self.selection
        entries = selection.entries or {}
        fields = [c for c in columns if c not in (selection.side_names or ()) and not entries]
        chosen = {column: entries.get(column, column) for column in columns}
        return self.selecting(chosen=chosen, seen={*(selection.seen or ()), *fields})

    # Subsets and side data

    @cached_property
    def judge(self) -> Judge | None:
        return Judge.of(self.selection)

    @property
    def has_open_names(self) -> bool:
        """Whether the options hold names that only the first samples can explain, or refute."""
        selection, options = self.selection, self.options
        return bool(selection.lifts or selection.patterns or options.filters or options.join)

    @property
    def drops_samples(self) -> bool:
        """Whether some samples may be left out, so that a count file cannot tell how many stay."""
        return bool(self.selection.required or self.judge)

    def kept(self, shard: Shard, index: Index, source: Source | None = None) -> Samples:
        """The samples of a shard that count. Spans and positions number these alone."""
        subset = self._subset(shard, source or self.storage.source(shard.url))
        return subset.kept(index) if subset else index.kept(self.selection)

    def count_by_side(self, shard: Shard) -> int | None:
        """How many samples count, if a count file and a side file tell it without a download."""
        if not (shard.side and shard.count) or shard.sidecar:
            return None
        source = self.storage.source(shard.url)
        subset = self._subset(shard, source)
        if not subset or source.seeks_freely or self.indexes.from_cache(source):
            return None
        return subset.count_by_side(shard.count)

    def side_names(self, shard: Shard) -> list[str]:
        return self.side_files.names(shard.side, self._side_tar) if shard.side else []

    def side_of(self, shard: Shard) -> Side | None:
        return self._side(shard, self._side_columns)

    def side_digest(self, shard: Shard) -> str | None:
        side = self.side_of(shard)
        return side.digest(self._side_columns) if side else None

    @cached_property
    def _side_columns(self) -> set[str] | None:
        """The columns of the side data that rows and filters need. None stands for all."""
        if self.selection.joins_all:
            return None
        tested = [*self.judge.joined.values()] if self.judge else []
        named = self.options.filters.names if self.options.filters else []
        return starts_of([*self.selection.picked.values(), *tested, *named])

    def _side(self, shard: Shard, columns: set[str] | None) -> Side | None:
        return self.side_files.get(shard.side, columns, self._side_tar) if shard.side else None

    def _side_tar(self, url: str) -> tuple[pa.Table, Schema]:
        """A side tar is read as a shard is, and converted twice: for its types, and under them."""
        options = replace(self.options, columns=None, missing="null", media="embed")
        options = replace(options, filters=None, join=None, join_on=None)
        indexes = self.indexes.under(options)
        reader = Reader(options, Selection(options), self.storage, indexes, self.side_files)
        with closing(Report(options)) as report:
            parts = list(reader.parts([Shard(url)], [Span(0)], report))
            schema: Schema = {}
            for part in parts:
                schema = join_schemas(schema, reader.convert(part, {}, type_unknown=True).found)
            batches = (settle(part, reader.convert(part, schema), report) for part in parts)
            tables = [batch.table for of_part in batches for batch in of_part]
        if not tables:
            return pa.table({KEY: pa.array([], pa.string())}), {}
        return pa.concat_tables(tables), schema

    def _subset(self, shard: Shard, source: Source) -> Subset | None:
        if not self.judge or self.selection.only_types:
            return None
        return Subset(
            self.judge,
            source,
            self.indexes,
            self._grid(source),
            lambda names: self._side(shard, starts_of(names)),
            lambda: shard.side and side_stamp(self.storage, shard.side),
        )

    # Rows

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
            for batches in starmap(partial(settle, report=report), conversions):
                yield from batches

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
                    shard,
                    source,
                    self.indexes,
                    self.selection,
                    grid,
                    read_ahead,
                    lookahead,
                    report,
                    self.side_of(shard),
                    self._subset(shard, source),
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
            is_small = len(part.chunk.data) < _sizes.PART // 16
            return is_small or not part.source.seeks_freely

        with closing(parts):
            yield from ordered_map(work, parts, self.threads, is_done_at_once)

    def convert(self, part: Part, schema: Schema, type_unknown: bool = False) -> Conversion:
        urls, shards = part.urls()
        if self.options.media == "reference":
            urls = list(map(public_url, urls))  # Such a table is stored, and no signature may be.
        column, references = pa.array(urls).take(shards), partial(references_to, part.source)
        conversion = convert(
            part.chunk, column, schema, self.selection, references, part.side, type_unknown
        )
        for number, error in part.problems.items():
            if 0 <= number - part.first < len(part):
                conversion.problems.setdefault(number - part.first, error)
        return conversion

    @property
    def threads(self) -> int:
        if self.stops_early or not self.has_threads:
            return 1
        return max(1, min(MOST_THREADS, thread_count(self.options.num_threads) // self.peers))

    def _grid(self, source: Source) -> Grid:
        size = _sizes.PART
        if not source.seeks_freely:
            # A downloaded part is held three times: as read-ahead, as bytes and as a table.
            size = 0 if self.stops_early else size // 2
        size = max(_sizes.SMALLEST_PART, size // self.peers)
        if self.options.media == "reference" or (self.options.filters and source.seeks_freely):
            size *= 4  # Most of its bytes are never read.
        return Grid(_sizes.FIRST_PART, size)

    def _bundle(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        start: Position,
        sources: CurrentSources,
    ) -> Bundle | None:
        """Bundles start at fixed spans, so that a resumed pass forms the same ones."""
        most = _sizes.BUNDLE
        if start.span % most or start.sample is not None:
            return None
        if self.drops_samples or self.options.join or self.options.media == "reference":
            return None

        def is_plain(span: Span) -> bool:
            return span == Span(span.shard) and not shards[span.shard].has_index

        plain = takewhile(is_plain, spans[start.span : start.span + most])
        return read_bundle((sources.source(shards[s.shard].url) for s in plain), self.options)
