"""Reads the samples of an index, fetching only the ranges that hold what is selected."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._columns.chunk import Chunk
from .._columns.selection import Selection
from .._index.checks import IndexMismatch, check_listed, headers_in, with_names
from .._index.index import Index, stale
from .._index.shard import Position
from .._storage.cache.copies import local_copy
from .._storage.source import Source, concatenated
from .._tar.buffers import Bytes, Ints, runs_of
from .._tar.members import BLOCK, Members
from .._tar.samples import Samples, group
from .part import OpenShard, Part, position_of
from .sequential import RecentKeys

# A gap of more than this between two listed members is too large to fetch just to check it.
LARGEST_GAP = 16 << 20
# How much is read after the last listed member, to see that the tar ends there.
TAIL = 1 << 20


def indexed_parts(
    opened: OpenShard,
    index: Index,
    selection: Selection,
    wanted: range,
    kept: Callable[[Index], Samples] = lambda index: index.samples,
) -> Generator[Part, None, None]:
    """A stored index that the headers do not bear out gives way to a scan, or to an error."""
    file, reached = index.copy or opened.source, wanted.start
    with ExitStack() as stack:
        while True:
            samples, index = kept(index.latest), index.latest
            first, stop = min(reached, len(samples)), min(wanted.stop, len(samples))
            runs = runs_of(opened.grid.numbers(index.offsets(samples)[first:stop]))
            cuts = [slice(first + run.start, first + run.stop) for run in runs or [slice(0, 0)]]
            try:
                planned = _planned(file, index, samples, cuts, selection)
                if (
                    not file.seeks_freely
                    and sum(map(Ranges.size, planned)) > 2 * index.ends[-1] + TAIL
                ):
                    # The shard is in such disorder that each part would fetch nearly all of it.
                    file = stack.enter_context(local_copy(file.url, opened.pieces))
                    continue
                is_seekable = index.is_in_order and not (
                    index.stored or index.listing.members.links
                )
                is_seekable &= file is opened.source and not selection.has_references
                recent, chunks = RecentKeys(), _Fetch(opened, file, index, planned)
                with closing(chunks):
                    for cut, ranges in zip(cuts, planned, strict=True):
                        chunk = chunks.next(samples[cut], ranges, cut.stop == len(samples))
                        if not cut.start:
                            opened.report.left_out(file.url, index.left_out)
                            opened.report.odd_gaps(file.url, index.odd_gaps)
                        if not index.listing.named:
                            recent.check(chunk.samples)
                        if len(chunk.samples):
                            after, reached = _following(index, samples, cut.stop), cut.stop
                            yield opened.part(
                                chunk, cut.start, after, is_seekable, index.listing.named
                            )
                break
            except IndexMismatch:
                assert index.stored
                fresh = index.stored.correction(file)
                given = slice(min(wanted.start, len(kept(fresh))), min(reached, len(kept(fresh))))
                if given.start < given.stop and not np.array_equal(
                    samples[given].members.offset, kept(fresh)[given].members.offset
                ):
                    why = "it leaves out members of samples already read"
                    raise stale(index.stored.url, why) from None
                index.corrected = fresh
    if index.damage and wanted.stop > len(samples):
        raise index.damage


def with_bytes(
    opened: OpenShard, index: Index, selection: Selection, parts: list[Part]
) -> Iterator[Part]:
    """Parts that another selection has read, with the bytes that this one needs."""
    file = index.copy or opened.source
    planned = [_data_ranges(index, part.chunk.samples, selection, file) for part in parts]
    with closing(_Fetch(opened, file, index, planned)) as chunks:
        for part, ranges in zip(parts, planned, strict=True):
            try:
                chunk = chunks.next(part.chunk.samples, ranges, False)
            except IndexMismatch:
                assert index.stored
                raise index.stored.correction(file).damage or stale(index.stored.url) from None
            yield replace(part, chunk=chunk, is_seekable=False)


class _Fetch:
    """Asks for the ranges of several parts at once, and checks a stored index against them."""

    def __init__(
        self, opened: OpenShard, file: Source, index: Index, planned: list["Ranges"]
    ) -> None:
        self._file, self._index, self._report = file, index, opened.report
        pairs = [pair for ranges in planned for pair in ranges.pairs()]
        self._contents = file.read_ranges(pairs, opened.read_ahead)
        self._reported: list[int] = []

    def close(self) -> None:
        self._contents.close()

    def next(self, samples: Samples, ranges: "Ranges", is_last: bool) -> Chunk:
        contents = list(islice(self._contents, len(ranges.starts)))
        if self._index.stored:
            found = self._checked_headers(ranges, contents, is_last)
            if not self._index.listing.named and len(samples):
                samples = with_names(self._index, samples, found)
        data = concatenated(contents)
        return Chunk(samples, data, ranges.places(samples.members.offset), samples.members.size)

    def _checked_headers(self, ranges: "Ranges", contents: list[Bytes], is_last: bool) -> Members:
        """The members whose headers lie in the ranges, once they agree with the index."""
        index, url, size = self._index, self._file.url, self._file.stat().size
        if size is not None and size <= index.ends[-1]:  # It is cut, if only past these ranges.
            raise IndexMismatch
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
            self._report.left_out(url, group(others[np.flatnonzero(is_new)], index.naming)[1])
        self._report.odd_gaps(url, [gap for gap in odd_gaps if gap not in self._reported])
        self._reported = [*others.offset.tolist(), *odd_gaps]
        return found


def _planned(
    file: Source, index: Index, samples: Samples, cuts: list[slice], selection: Selection
) -> list["Ranges"]:
    if not index.stored:
        return [_data_ranges(index, samples[cut], selection, file) for cut in cuts]
    if not _can_check_in_parts(file, index):
        raise IndexMismatch
    return _checked_ranges(index, samples, cuts, selection, file)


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


class Ranges(NamedTuple):
    """Ascending and apart. Each starts at a header."""

    starts: Ints
    stops: Ints

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def places(self, offsets: Ints) -> Ints:
        """Where offsets within the ranges come to lie when the ranges are joined."""
        if not len(self.starts):
            return offsets
        joined = np.append(0, (self.stops - self.starts)[:-1].cumsum())
        shifts: Ints = (joined - self.starts)[self.starts.searchsorted(offsets) - 1]
        return offsets + shifts

    def rows(self, index: Index) -> Ints:
        """The rows of `index.by_offset` whose headers lie in the ranges."""
        first, last = (index.by_offset.offset.searchsorted(ends, "right") for ends in self)
        return np.concatenate([np.empty(0, np.int64), *map(np.arange, first, last)])


def _data_ranges(index: Index, samples: Samples, selection: Selection, source: Source) -> Ranges:
    offsets = samples.members.offset[selection.needs_bytes(samples)]
    offsets = offsets if index.is_in_order else np.unique(offsets)
    first, last = (index.by_offset.offset.searchsorted(offsets, side) for side in ("left", "right"))
    return _merged(index.ends[first], index.ends[last], source.seek_cost)


def _checked_ranges(
    index: Index, samples: Samples, cuts: list[slice], selection: Selection, source: Source
) -> list[Ranges]:
    """For each cut of the samples: their data, and the headers that prove a stored index right.

    Those are all their headers where seeking is free. Elsewhere they are the headers that border
    on data which is fetched anyway, and those before which the index may have omitted a member.
    """
    offset, ends = index.by_offset.offset, index.ends
    rows = offset.searchsorted(samples.members.offset)
    is_needed, is_checked = np.zeros((2, len(offset)), bool)
    is_needed[rows] = selection.needs_bytes(samples)
    is_checked[rows] = samples.of_fields(selection.is_referenced)
    is_checked |= is_needed | np.roll(is_needed, 1) | source.seeks_freely
    is_checked[:1] = is_checked[-1:] = True
    if not index.listing.named:
        is_checked[rows[samples.bounds[:-1]]] = True  # Only its header knows a sample's key.
    # More than the usual room before a member may hide another, which the index omits.
    room = offset - ends[:-1]
    is_doubtful = room > room.min(initial=3 * BLOCK)

    def ranges(cut: slice) -> Ranges:
        own = rows[slice(*samples.bounds[[cut.start, cut.stop]])]
        around = np.append(own, own[own + 1 < len(offset)] + 1)
        if not cut.start:  # A sample may be left out only because its member was omitted.
            around = np.append(around, np.delete(np.arange(len(offset)), rows))
        chosen = np.union1d(own[is_checked[own]], around[is_doubtful[around]])
        starts = ends[chosen]
        stops = np.where(is_needed[chosen] & np.isin(chosen, own), ends[chosen + 1], offset[chosen])
        if cut.stop == len(samples):
            starts, stops = np.append(starts, ends[-1]), np.append(stops, ends[-1] + TAIL)
        return _merged(starts, stops, source.seek_cost)

    return list(map(ranges, cuts))


def _merged(starts: Ints, stops: Ints, seek_cost: int) -> Ranges:
    apart = np.flatnonzero(starts[1:] - stops[:-1] > seek_cost)
    return Ranges(np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:]))
