"""Reads the samples of an index, fetching only the ranges that hold what is selected."""

import sys
import tempfile
from collections.abc import Callable, Generator
from contextlib import closing
from itertools import islice

import numpy as np

from .._columns.table import Chunk
from .._storage.local import LocalFile
from .._storage.source import Source
from .._tar.members import BLOCK, Members
from .._tar.samples import Samples
from .._tar.spans import Bytes
from .index import Index, stale
from .index_checks import IndexMismatch, check_listed, grouped, headers_in, with_names
from .part import Part, Position, part_numbers, position_of, runs_of
from .ranges import NEARBY, TAIL, Ranges, checked_ranges, data_ranges
from .reading import Reading
from .sequential import RecentKeys

# More than this between two listed members is not fetched, in one piece, just to be checked.
LARGEST_GAP = 16 << 20


def indexed_parts(
    source: Source,
    index: Index,
    wanted: range,
    reading: Reading,
) -> Generator[Part, None, None]:
    """A stored index that the headers do not bear out gives way to a scan, or to an error."""
    reader = _IndexedReader(reading)
    given = slice(wanted.start, wanted.start)
    if index.stored and not index.corrected:
        try:
            with closing(reader.parts(source, index, wanted)) as parts:
                for part in parts:
                    given = slice(wanted.start, part.first + len(part))
                    yield part
            return
        except IndexMismatch:
            fresh = index.stored.correction(source)
        before, now = (i.complete(reading.selection, reading.required) for i in (index, fresh))
        known = slice(min(given.start, len(now)), min(given.stop, len(now)))
        if known.start < known.stop and not np.array_equal(
            before[known].members.offset, now[known].members.offset
        ):
            raise stale(index.stored.url, "it leaves out members of samples already read")
        index.corrected = fresh
    rest = range(max(wanted.start, given.stop), wanted.stop)
    yield from reader.parts(source, index.corrected or index, rest)


class _IndexedReader:
    def __init__(self, reading: Reading) -> None:
        self.selection, self.required, self.part_size, self.report = reading
        self._reported: list[int] = []

    def parts(self, source: Source, index: Index, wanted: range) -> Generator[Part, None, None]:
        if index.stored and not _can_check_in_parts(source, index):
            raise IndexMismatch
        samples = index.complete(self.selection, self.required)
        first, stop = min(wanted.start, len(samples)), min(wanted.stop, len(samples))
        runs = runs_of(part_numbers(index.offsets(samples)[first:stop], self.part_size))
        cuts = [slice(first + start, first + end) for start, end in runs or [(0, 0)]]
        plan = self._plan(source, index, samples, cuts)
        is_scattered = sum(ranges.size() for ranges in plan) > 2 * index.ends[-1] + TAIL
        if is_scattered and not source.is_local:
            yield from self._from_copy(source, index, wanted)
            return

        is_seekable = index.is_in_order and not (index.stored or index.listing.members.links)
        is_seekable &= self.selection.options.media == "embed"
        recent = RecentKeys()
        with closing(source.read_ranges([r for ranges in plan for r in ranges.pairs()])) as fetched:
            for cut, ranges in zip(cuts, plan, strict=True):
                here, is_last = samples[cut], cut.stop == len(samples)
                pieces = list(islice(fetched, len(ranges.starts)))
                if index.stored and source.is_local:
                    self._check_local(source, index, samples, cut)
                elif index.stored:
                    found = self._check_remote(source.url, index, ranges, pieces, is_last)
                    if not index.listing.named and len(here):
                        here = with_names(index, here, found)
                        recent.check(here)
                if not cut.start:
                    self.report.left_out(source.url, index.left_out)
                    self.report.odd_gaps(source.url, index.odd_gaps)
                following = None
                if not is_last and index.listing.named:
                    following = position_of(samples, cut.stop, cut.stop, is_seekable)
                elif not is_last or index.damage:
                    following = Position(cut.stop)
                if len(here):
                    at = ranges.places(here.members.offset)
                    chunk = Chunk(here, _joined(pieces), at, here.members.size)
                    yield Part(chunk, cut.start, following, is_seekable, index.listing.named)
        if index.damage and wanted.stop > len(samples):
            raise index.damage

    def _plan(
        self, source: Source, index: Index, samples: Samples, cuts: list[slice]
    ) -> list[Ranges]:
        if index.stored and not source.is_local:
            return checked_ranges(index, samples, cuts, self.selection)
        nearby = NEARBY
        if source.is_local and not index.is_in_order:
            # One map serves members that lie all over the file. Plain reads must be sparing.
            nearby = sys.maxsize if self.selection.options.mmap else 8 * BLOCK
        return [data_ranges(index, samples[cut], self.selection, nearby) for cut in cuts]

    def _check_local(self, source: Source, index: Index, samples: Samples, cut: slice) -> None:
        """Every header from the first sample's up to and including the next part's first."""
        size, offset = source.stat().size or 0, samples.members.offset
        first, following = samples.bounds[[cut.start, cut.stop]]
        is_last = following == len(offset)
        row = index.by_offset.offset.searchsorted(offset[first]) if first < len(offset) else -1
        start = int(index.ends[row]) if first else 0
        stop = size if is_last else int(offset[following])
        if (index.ends[-1] if is_last else stop) > size:
            raise IndexMismatch
        found, odd_gaps = headers_in(source.read, start, stop, is_last)
        rows = Ranges(np.array([start]), np.array([stop])).rows(index)
        self._report(source.url, index, check_listed(index, rows, found), odd_gaps)

    def _check_remote(
        self, url: str, index: Index, ranges: Ranges, pieces: list[Bytes], is_last: bool
    ) -> Members:
        parts, odd_gaps = [], []
        for (start, stop), piece in zip(ranges.pairs(), pieces, strict=True):
            is_end = is_last and stop == ranges.stops[-1]
            if (len(piece) < stop - start) != is_end:
                raise IndexMismatch
            members, gaps = headers_in(_reader_of(piece, start), start, start + len(piece), is_end)
            parts.append(members)
            odd_gaps += gaps
        found = Members.join(parts)
        self._report(url, index, check_listed(index, ranges.rows(index), found), odd_gaps)
        return found

    def _report(self, url: str, index: Index, others: Members, odd_gaps: list[int]) -> None:
        """What lies between two parts is seen by both, and reported once."""
        if len(others):
            is_new = ~np.isin(others.offset, self._reported)
            self.report.left_out(url, grouped(index, others[np.flatnonzero(is_new)])[1])
        self.report.odd_gaps(url, [gap for gap in odd_gaps if gap not in self._reported])
        self._reported = [*others.offset.tolist(), *odd_gaps]

    def _from_copy(
        self, source: Source, index: Index, wanted: range
    ) -> Generator[Part, None, None]:
        """Of a shard in wild disorder, each part would fetch nearly all. One download is less."""
        with tempfile.NamedTemporaryFile(suffix=".tar") as file:
            with closing(source.open()) as pieces:
                file.writelines(pieces)
            file.flush()
            copy = LocalFile(file.name)
            index = index.stored.correction(copy) if index.stored else index
            yield from self.parts(copy, index, wanted)


def _can_check_in_parts(source: Source, index: Index) -> bool:
    """Members that share their bytes are links, whose headers may lie anywhere."""
    gaps = index.by_offset.offset - index.ends[:-1]
    if (gaps < BLOCK).any():
        return False
    if source.is_local:
        return index.is_in_order and index.listing.named
    # Without names, disorder shows only as samples of several kinds that are mostly one member.
    samples = index.samples
    seems_unsorted = len(samples.fields) > 1 and 2 * len(samples.members) < 3 * len(samples)
    return bool((gaps < LARGEST_GAP).all()) and (index.listing.named or not seems_unsorted)


def _reader_of(piece: Bytes, offset: int) -> Callable[[int, int], Bytes]:
    return lambda start, stop: piece[start - offset : stop - offset]


def _joined(pieces: list[Bytes]) -> Bytes:
    return pieces[0] if len(pieces) == 1 else np.concatenate([*pieces, np.empty(0, np.uint8)])
