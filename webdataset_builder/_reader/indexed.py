"""Reads the samples of an index, fetching only the ranges that hold what is selected."""

from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from .._columns.chunk import Chunk
from .._columns.selection import Selection
from .._index.checks import IndexMismatch, check_listed, grouped, headers_in, with_names
from .._index.index import Index, stale
from .._index.shard import Position
from .._storage.source import Source, concatenated
from .._storage.spool import Spool
from .._tar.buffers import Bytes
from .._tar.members import BLOCK, Members
from .._tar.samples import Samples
from .part import Grid, Part, position_of, runs_of
from .ranges import TAIL, Ranges, checked_ranges, data_ranges
from .report import Report
from .sequential import RecentKeys

# A gap of more than this between two listed members is too large to fetch just to check it.
LARGEST_GAP = 16 << 20


@dataclass
class IndexedReader:
    selection: Selection
    grid: Grid
    report: Report
    read_ahead: int
    kept: Callable[[Index], Samples] | None = None
    """The samples that count, where the selection alone cannot tell."""
    _reported: list[int] = field(default_factory=list)

    def parts(self, source: Source, index: Index, wanted: range) -> Generator[Part, None, None]:
        """A stored index that the headers do not bear out gives way to a scan, or to an error."""
        reached = wanted.start
        if index.stored and not index.corrected:
            try:
                with closing(self._parts(source, index, wanted)) as parts:
                    for part in parts:
                        reached = part.first + len(part)
                        yield part
                return
            except IndexMismatch:
                fresh = index.stored.correction(source)
            before, now = self._kept(index), self._kept(fresh)
            given = slice(min(wanted.start, len(now)), min(reached, len(now)))
            if given.start < given.stop and not np.array_equal(
                before[given].members.offset, now[given].members.offset
            ):
                raise stale(index.stored.url, "it leaves out members of samples already read")
            index.corrected = fresh
        yield from self._parts(source, index.corrected or index, range(reached, wanted.stop))

    def with_bytes(self, source: Source, index: Index, parts: list[Part]) -> Iterator[Part]:
        """Parts that another selection has read, with the bytes that this one needs."""
        index = index.corrected or index
        plan = [data_ranges(index, part.chunk.samples, self.selection, source) for part in parts]
        pairs = [pair for ranges in plan for pair in ranges.pairs()]
        with closing(source.read_ranges(pairs, self.read_ahead)) as fetched:
            for part, ranges in zip(parts, plan, strict=True):
                try:
                    chunk = self._chunk(source, index, part.chunk.samples, ranges, fetched, False)
                except IndexMismatch:
                    assert index.stored
                    raise index.stored.correction(source).damage or stale(
                        index.stored.url
                    ) from None
                yield replace(part, chunk=chunk, is_seekable=False)

    def _kept(self, index: Index) -> Samples:
        return self.kept(index) if self.kept else index.kept(self.selection)

    def _parts(self, source: Source, index: Index, wanted: range) -> Generator[Part, None, None]:
        if index.stored and not _can_check_in_parts(source, index):
            raise IndexMismatch
        samples = self._kept(index)
        first, stop = min(wanted.start, len(samples)), min(wanted.stop, len(samples))
        runs = runs_of(self.grid.numbers(index.offsets(samples)[first:stop]))
        cuts = [slice(first + start, first + end) for start, end in runs or [(0, 0)]]
        if index.stored:
            plan = checked_ranges(index, samples, cuts, self.selection, source)
        else:
            plan = [data_ranges(index, samples[cut], self.selection, source) for cut in cuts]
        if not source.seeks_freely and sum(map(Ranges.size, plan)) > 2 * index.ends[-1] + TAIL:
            # The shard is in such disorder that each part would fetch nearly all of it.
            with closing(source.open()) as pieces, closing(Spool.of(source.url, pieces)) as copy:
                index = index.stored.correction(copy) if index.stored else index
                yield from self._parts(copy, index, wanted)
            return

        is_seekable = index.is_in_order and not (index.stored or index.listing.members.links)
        is_seekable &= self.selection.options.media == "embed"
        recent, pairs = RecentKeys(), [pair for ranges in plan for pair in ranges.pairs()]
        with closing(source.read_ranges(pairs, self.read_ahead)) as fetched:
            for cut, ranges in zip(cuts, plan, strict=True):
                is_last = cut.stop == len(samples)
                chunk = self._chunk(source, index, samples[cut], ranges, fetched, is_last)
                if not cut.start:
                    self.report.left_out(source.url, index.left_out)
                    self.report.odd_gaps(source.url, index.odd_gaps)
                if not len(chunk.samples):
                    continue
                if not index.listing.named:
                    recent.check(chunk.samples)
                following = _following(index, samples, cut.stop)
                yield Part(source, chunk, cut.start, following, is_seekable, index.listing.named)
        if index.damage and wanted.stop > len(samples):
            raise index.damage

    def _chunk(
        self,
        source: Source,
        index: Index,
        samples: Samples,
        ranges: Ranges,
        fetched: Iterator[Bytes],
        is_last: bool,
    ) -> Chunk:
        contents = list(islice(fetched, len(ranges.starts)))
        if index.stored:
            found = self._checked_headers(source.url, index, ranges, contents, is_last)
            if not index.listing.named and len(samples):
                samples = with_names(index, samples, found)
        data = concatenated(contents)
        return Chunk(samples, data, ranges.places(samples.members.offset), samples.members.size)

    def _checked_headers(
        self, url: str, index: Index, ranges: Ranges, contents: list[Bytes], is_last: bool
    ) -> Members:
        """The members whose headers lie in the ranges, once they agree with the index."""
        in_ranges, odd_gaps = [], []
        for (start, stop), data in zip(ranges.pairs(), contents, strict=True):
            is_end = is_last and stop == ranges.stops[-1]
            if (len(data) < stop - start) != is_end:
                raise IndexMismatch
            members, gaps = headers_in(data, start, is_end)
            in_ranges.append(members)
            odd_gaps += gaps
        found = Members.join(in_ranges)
        others = check_listed(index, ranges.rows(index), found)
        # What lies between two parts is seen by both, and reported once.
        if len(others):
            is_new = ~np.isin(others.offset, self._reported)
            self.report.left_out(url, grouped(index, others[np.flatnonzero(is_new)])[1])
        self.report.odd_gaps(url, [gap for gap in odd_gaps if gap not in self._reported])
        self._reported = [*others.offset.tolist(), *odd_gaps]
        return found


def _following(index: Index, samples: Samples, number: int) -> Position | None:
    if number < len(samples) and index.listing.named:
        return position_of(samples, number, number)
    # A pass that resumes after the last whole sample has yet to meet the damage.
    return Position(sample=number) if number < len(samples) or index.damage else None


def _can_check_in_parts(source: Source, index: Index) -> bool:
    """Whether the index can be checked as each part is read. If not, the shard is scanned."""
    gaps = index.by_offset.offset - index.ends[:-1]
    if (gaps < BLOCK).any():  # Members that share their bytes are links, with headers elsewhere.
        return False
    if source.seeks_freely:
        return index.is_in_order and index.listing.named
    # Without names, disorder shows only as samples of several kinds that are mostly one member.
    samples = index.samples
    seems_unsorted = len(samples.fields) > 1 and 2 * len(samples.members) < 3 * len(samples)
    return bool((gaps < LARGEST_GAP).all()) and (index.listing.named or not seems_unsorted)
