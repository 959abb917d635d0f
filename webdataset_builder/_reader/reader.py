"""The one reader. Streams, cache builds, Ray and the command line all draw their tables from it.

Each span goes through the same stages:

    open      the shard, and its side data                        `_span_parts`
    locate    its samples: with an index, or else as they come    `_locate`
    choose    the samples that count                              `_fetch`, choosing.py
    fetch     their bytes, a part at a time                       indexed.py, sequential.py
    convert   each part to a table, on threads                    `convert`
    settle    the table's problems, as `on_error` says            part.py
"""

from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import starmap, takewhile

import numpy as np
import pyarrow as pa

from .. import _sizes
from .._columns.chunk import Decoder
from .._columns.table import Conversion, Unknown, convert, widened
from .._columns.types import Schema, has_drifted, open_types
from .._errors import DamagedShardError, SampleError, ShardError, naming, public_url
from .._index.index import Index
from .._index.indexes import Indexes
from .._index.references import references_to
from .._index.scan import is_compressed, scan_copy
from .._index.shard import Position, Shard
from .._order.epoch import Span
from .._plan.plan import Plan
from .._storage.source import Source
from .._storage.storage import Storage
from .._storage.volumes import blame_shard
from .._subset.sides import Sides
from .._tar.samples import Samples
from .._threads import PARALLEL_REQUESTS, ordered_map, thread_count
from .bundles import read_bundle
from .choosing import Chooser, matched
from .indexed import indexed_parts
from .inflate import bounded_parts
from .lookahead import Lookahead
from .part import Batch, Cursor, Grid, OpenShard, Part, Parts, settle
from .report import Report
from .sequential import NeedsRandomAccess, sequential_parts

START = Position()
NUMBER = "__number__"
MOST_OPENED_AHEAD = 4
# Each thread holds a part or two, and more threads would only queue for the GIL.
MOST_THREADS = 2


def whole_spans(shards: Sequence[Shard]) -> list[Span]:
    return [Span(number) for number in range(len(shards))]


@dataclass(frozen=True)
class Reader:
    plan: Plan
    storage: Storage
    indexes: Indexes
    peers: int = 1
    """The readers, this one included, that divide the memory and the threads among them."""
    has_threads: bool = True
    has_numbers: bool = False
    """Whether `batches` have the column `NUMBER`, with each row's number in its shard."""
    stops_early: bool = False
    """True for a reader that may stop at any sample, and so does no work ahead."""

    def divided(self, count: int) -> "Reader":
        return replace(self, peers=self.peers * count)

    def with_schema(self, schema: Schema) -> "Reader":
        return replace(self, plan=replace(self.plan, schema=schema))

    def report(self, is_muted: bool = False) -> Report:
        return Report(self.plan.on_error, self.plan.on_unknown_field, is_muted)

    @property
    def threads(self) -> int:
        if self.stops_early or not self.has_threads:
            return 1
        return max(1, min(MOST_THREADS, thread_count(self.plan.num_threads) // self.peers))

    # Parts to tables

    def batches(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        report: Report,
        start: Position = START,
    ) -> Generator[Batch[Position], None, None]:
        """Tables of the plan's schema, with any late values beside it."""
        unknown: Unknown = "kept" if self.plan.on_unknown_field == "keep" else "reported"

        def converted(part: Part) -> tuple[Part, Conversion]:
            conversion = self.convert(part, self.plan.schema, unknown)
            if self.has_numbers:
                conversion.table = conversion.table.append_column(NUMBER, [part.numbers()])
            part.drop_bytes()
            return part, conversion

        parts = self.parts(shards, spans, report, start)
        conversions = ordered_map(converted, parts, self.threads, _is_done_at_once)
        with closing(parts), closing(conversions):
            for batches in starmap(partial(settle, report=report), conversions):
                yield from batches

    def widening(self, parts: Parts) -> Generator[tuple[Part, Conversion, Schema], None, None]:
        """Converts each part under the plan's schema, widened to hold all parts so far.

        The parts come back without their bytes. Where only types are read, so do the tables.
        """
        schema, selection = self.plan.schema, self.plan.selection

        def converted(part: Part) -> tuple[Part, Conversion, Schema]:
            used = open_types(schema) if selection.only_types else schema
            return part, self.convert(part, used, "typed"), used

        conversions = ordered_map(converted, parts, self.threads, _is_done_at_once)
        with closing(parts), closing(conversions):
            for part, conversion, used in conversions:
                if selection.declared is None:
                    with naming(part.source.url):
                        schema = widened(schema, conversion.found)
                if not selection.only_types and has_drifted(used, schema):
                    conversion = self.convert(part, schema)
                part.drop_bytes()
                yield part, conversion, schema

    def convert(self, part: Part, schema: Schema, unknown: Unknown = "reported") -> Conversion:
        selection, required = self.plan.selection, self.plan.required
        urls, shards = part.urls()
        urls = list(map(public_url, urls))
        probe = Decoder(part.chunk, selection.also or selection)
        matches = part.sides.matches(probe)
        column, references = pa.array(urls).take(shards), partial(references_to, part.source)
        conversion = convert(part.chunk, column, schema, selection, references, matches, unknown)
        for lacks, what in required.lacking(probe, matches) if required else ():
            for sample in np.flatnonzero(lacks).tolist():
                remedy, key = "Pass missing='null' or missing='skip'", probe.samples.key(sample)
                error = SampleError(f"the sample has {what}", remedy, key=key)
                conversion.problems.setdefault(sample, error)
        unjudged = {number - part.first: error for number, error in part.problems.items()}
        for sample, problem in (unjudged | probe.problems).items():
            if 0 <= sample < len(part):
                conversion.problems.setdefault(sample, problem)
        return conversion

    # Spans to parts

    def parts(
        self,
        shards: Sequence[Shard],
        spans: Sequence[Span],
        report: Report,
        start: Position = START,
    ) -> Parts:
        ahead = 0 if self.stops_early else max(1, MOST_OPENED_AHEAD // self.peers)
        asked = 0 if self.stops_early else max(2, PARALLEL_REQUESTS // self.peers)
        with closing(Lookahead(self.storage, self.indexes, self.threads > 1)) as lookahead:
            while (number := start.span) < len(spans):
                coming = [
                    (shards[s.shard], s) for s in spans[number : number + 1 + max(ahead, asked)]
                ]
                lookahead.sources.expect(shard.url for shard, _ in coming[:asked])
                tiny = (shard.url for shard in self._bundled(shards, spans, start))
                if bundle := read_bundle(map(lookahead.sources.source, tiny), self.plan.naming):
                    bundle.span, count = number, len(bundle.sources)
                    yield from bounded_parts(bundle, self.plan.selection)
                else:
                    lookahead.upcoming, count = coming[1 : 1 + ahead], 1
                    yield from self._span_parts(*coming[0], start, report, lookahead)
                start = Position(number + count)

    def _span_parts(
        self, shard: Shard, span: Span, start: Position, report: Report, lookahead: Lookahead
    ) -> Parts:
        """A wrong count is raised, and damage is reported."""
        opened = self.open(shard, lookahead.sources.source(shard.url), report)
        cursor = Cursor(opened, span, start)
        try:
            with naming(shard.url), ExitStack() as stack:
                lookahead.finish_scan()
                index = self._locate(opened, cursor)
                while not cursor.is_done:
                    try:
                        with closing(self._fetch(opened, index, cursor, lookahead)) as parts:
                            for part in cursor.within_span(parts):
                                yield from bounded_parts(part, self.plan.selection)
                                if part.following:
                                    lookahead.scan_next()
                    except NeedsRandomAccess:
                        index = stack.enter_context(scan_copy(opened.source, self.plan.naming))
        except DamagedShardError as error:
            cursor.check_unchanged()
            report.bad_shard(blame_shard(error, shard.url), cursor.reached)

    def open(self, shard: Shard, source: Source, report: Report) -> OpenShard:
        size = _sizes.PART
        if not source.seeks_freely:
            # A downloaded part is held three times: as read-ahead, as bytes and as a table.
            size = 0 if self.stops_early else size // 2
        size = max(_sizes.SMALLEST_PART, size // self.peers)
        is_filtered = self.plan.judge and self.plan.judge.filter and source.seeks_freely
        if self.plan.selection.has_references or is_filtered:
            size *= 4  # Most of its bytes are never read.
        # Enough to keep the link busy while a part is parsed and its rows are handed out.
        read_ahead = size * (1 if self.stops_early or self.peers > MOST_OPENED_AHEAD // 2 else 2)
        sides, grid = Sides(self.plan.joins, shard.sides), Grid(_sizes.FIRST_PART, size)
        has_thread = self.threads > 1
        return OpenShard(
            shard, source, sides, self.plan.naming, grid, read_ahead, report, has_thread
        )

    def _locate(self, opened: OpenShard, cursor: Cursor) -> Index | None:
        """None for a shard that is read in one pass, from the start or from a saved offset."""
        shard, source = opened.shard, opened.source
        needs_places = self.plan.selection.has_references
        if shard.index:
            return shard.index
        if cursor.start.offset is not None:
            return None
        if needs_places and is_compressed(source):
            raise _no_places()
        index = self.indexes.get(shard, source, shard.is_covered_by(cursor.span))
        if needs_places and not (index and index.has_places):
            raise _no_places()
        return index if index and index.has_places else None

    def _fetch(
        self, opened: OpenShard, index: Index | None, cursor: Cursor, lookahead: Lookahead
    ) -> Parts:
        """Parts that cover the samples still wanted, and may hold others before and after."""
        chooser = self._chooser(opened)
        if index:
            lookahead.drop_download(opened.shard.url)
            opened.sides.require_match(index.samples)
            if chooser:
                return chooser.parts(index, self.plan, cursor.wanted)
            return indexed_parts(opened, index, self.plan.selection, cursor.wanted)
        parts = sequential_parts(opened, self.plan.unjudged, cursor.start, lookahead)
        if opened.shard.sides and not cursor.start.offset:
            parts = matched(parts, opened.sides)
        return chooser.sifted(parts) if chooser else parts

    def _bundled(
        self, shards: Sequence[Shard], spans: Sequence[Span], start: Position
    ) -> list[Shard]:
        """The shards that a bundle may take. It starts at a fixed span, the same in every pass."""
        plan = self.plan
        is_plain = not (plan.judge or plan.joins or plan.selection.has_references)
        if start.span % _sizes.BUNDLE or start.sample is not None or not is_plain:
            return []

        def is_read_whole(span: Span) -> bool:
            return span == Span(span.shard) and not shards[span.shard].has_index

        following = spans[start.span : start.span + _sizes.BUNDLE]
        return [shards[span.shard] for span in takewhile(is_read_whole, following)]

    # Which samples count

    def kept(self, shard: Shard, index: Index, source: Source | None = None) -> Samples:
        """The samples of a shard that count."""
        chooser = self.chooser(shard, source or self.storage.source(shard.url))
        return chooser.kept(index) if chooser else index.latest.samples

    def chooser(self, shard: Shard, source: Source) -> Chooser | None:
        """For counting, which reads of the side data only what the verdict needs."""
        if not (judge := self.plan.judge):
            return None
        opened = self.open(shard, source, self.report(is_muted=True))
        pairs = zip(self.plan.joins, judge.in_sides, strict=True)
        opened.sides = Sides([join.reading(tested.values()) for join, tested in pairs], shard.sides)
        return self._chooser(opened)

    def _chooser(self, opened: OpenShard) -> Chooser | None:
        return Chooser(self.plan.judge, opened, self.indexes) if self.plan.judge else None


def _is_done_at_once(part: Part) -> bool:
    # Fetching the next part first would hold finished rows back while the network stalls.
    return len(part.chunk.data) < _sizes.PART // 16 or not part.source.seeks_freely


def _no_places() -> ShardError:
    return ShardError(
        "a compressed shard has no places for media='reference' to point at",
        "Decompress it, for example with `webdataset-builder convert`, or pass media='embed'",
    )
