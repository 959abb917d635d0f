"""Reads the samples of an index, fetching only the ranges that hold what is selected."""

from collections.abc import Callable, Generator, Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._columns.chunk import HEAD, Chunk
from .._columns.selection import Selection
from .._index.index import Index, IndexMismatch, check_listed, headers_in, stale, with_names
from .._index.shard import Position
from .._storage.local import LocalFile, local_copy
from .._storage.source import Source, concatenated
from .._tar.buffers import Bytes, Ints, Mask, Ranges, runs_of
from .._tar.members import BLOCK, Members
from .._tar.samples import Samples, group
from .._threads import one_ahead
from .part import OpenShard, Part, position_of
from .sequential import RecentKeys

# A gap of more than this between two listed members is too large to fetch just to check it.
LARGEST_GAP = 16 << 20
# How much is read after the last listed member, to see that the tar ends there.
TAIL = 1 << 20
# Above this mean size, reading each member straight into its column costs less than copying it.
LARGE_MEMBER = 8 << 10


def indexed_parts(
    opened: OpenShard,
    index: Index,
    selection: Selection,
    wanted: range,
    kept: Callable[[Index], Samples] = lambda index: index.samples,
) -> Generator[Part, None, None]:
    """If the headers contradict a stored index, a scan replaces it or an error is raised."""
    file, reached = index.copy or opened.source, wanted.start
    with ExitStack() as stack:
        while True:
            samples, index = kept(index.latest), index.latest
            first, stop = min(reached, len(samples)), min(wanted.stop, len(samples))
            runs = runs_of(opened.grid.numbers(index.offsets(samples)[first:stop]))
            cuts = [slice(first + run.start, first + run.stop) for run in runs or [slice(0, 0)]]
            try:
                fetch = _Fetch(opened, file, index, selection)
                planned, most = fetch.planned(samples, cuts), 2 * index.ends[-1] + TAIL
                if not file.seeks_freely and sum(map(Ranges.size, planned)) > most:
                    # The shard is in such disorder that each part would fetch nearly all of it.
                    file = stack.enter_context(local_copy(file.url, opened.pieces))
                    continue
                is_plain = (
                    index.is_in_order and not index.stored and not index.listing.members.links
                )
                is_seekable = is_plain and file is opened.source and not selection.has_references
                recent = RecentKeys()
                with closing(fetch.chunks([samples[cut] for cut in cuts], planned)) as chunks:
                    for cut, chunk in zip(cuts, chunks, strict=True):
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
    fetch, samples = _Fetch(opened, file, index, selection), [part.chunk.samples for part in parts]
    try:
        with closing(fetch.chunks(samples, list(map(fetch.data_ranges, samples)))) as chunks:
            for part, chunk in zip(parts, chunks, strict=True):
                yield replace(part, chunk=chunk, is_seekable=False)
    except IndexMismatch:
        assert index.stored
        raise index.stored.correction(file).damage or stale(index.stored.url) from None


class _Apart(NamedTuple):
    """The large members of a part. In its buffer they follow the ranges, and their heads last."""

    rows: Ints
    heads: Ints
    """How many bytes of each are split off."""
    starts: Ints
    sizes: Ints
    """Of the bodies in the file, and then of the heads."""

    def chunk(self, samples: Samples, data: Bytes, at: Ints) -> Chunk:
        bodies, heads = (len(data) - self.sizes[::-1].cumsum()[::-1]).reshape(2, -1)
        at[self.rows] = bodies - self.heads
        of_heads = at.copy()
        of_heads[self.rows] = np.where(self.heads, heads, bodies)
        return Chunk(samples, data, at, samples.members.size, heads=of_heads)


class _Fetch:
    """Reads the bytes of several parts ahead of their use, and checks a stored index by them.

    In a local file, a field whose members are large is read apart from the ranges. Its members are
    placed one after another, so that they form an Arrow column without a copy.
    """

    def __init__(self, opened: OpenShard, file: Source, index: Index, selection: Selection) -> None:
        self._opened, self._file, self._index, self._selection = opened, file, index, selection
        self._large = _large_fields(index.samples) if isinstance(file, LocalFile) else set()

    def planned(self, samples: Samples, cuts: list[slice]) -> list[Ranges]:
        if not self._index.stored:
            return [self.data_ranges(samples[cut]) for cut in cuts]
        if not _can_check_in_parts(self._file, self._index):
            raise IndexMismatch
        needed, checked = self._small(samples), samples.of_fields(self._selection.is_referenced)
        return _checked_ranges(self._index, samples, cuts, needed, checked, self._file)

    def data_ranges(self, samples: Samples) -> Ranges:
        index, offsets = self._index, samples.members.offset[self._small(samples)]
        offsets = offsets if index.is_in_order else np.unique(offsets)
        first, last = (index.by_offset.offset.searchsorted(offsets, s) for s in ("left", "right"))
        return Ranges.merged(index.ends[first], index.ends[last], self._file.seek_cost)

    def chunks(self, parts: list[Samples], planned: list[Ranges]) -> Generator[Chunk, None, None]:
        index, report = self._index, self._opened.report
        aparts = list(map(self._apart, parts))
        reported: list[int] = []
        with closing(self._buffers(planned, aparts)) as buffers:
            for samples, ranges, apart, data in zip(parts, planned, aparts, buffers, strict=True):
                if index.stored:
                    found, odd_gaps = self._headers(data[: len(data) - apart.sizes.sum()], ranges)
                    others = check_listed(index, ranges, found)
                    # What lies between two parts is seen by both, and reported once.
                    if len(new := np.flatnonzero(~np.isin(others.offset, reported))):
                        report.left_out(self._file.url, group(others[new], index.naming)[1])
                    report.odd_gaps(self._file.url, [at for at in odd_gaps if at not in reported])
                    reported = [*others.offset.tolist(), *odd_gaps]
                    if not index.listing.named and len(samples):
                        samples = with_names(index, samples, found)
                yield apart.chunk(samples, data, ranges.places(samples.members.offset))

    def _small(self, samples: Samples) -> Mask:
        """The members whose bytes the ranges must hold."""
        return self._selection.needs_bytes(samples) & ~samples.of_fields(self._large.__contains__)

    def _apart(self, samples: Samples) -> _Apart:
        codecs, is_large = self._selection.codecs, samples.of_fields(self._large.__contains__)
        rows = np.flatnonzero(self._selection.needs_bytes(samples) & is_large)
        rows = rows[samples.field[rows].argsort(kind="stable")]
        offset, size = samples.members.offset[rows], samples.members.size[rows]
        is_split = samples.of_fields(lambda field: bool(codecs.of(field).decode_split))[rows]
        heads = size.clip(None, HEAD) * is_split
        return _Apart(
            rows, heads, np.append(offset + heads, offset), np.append(size - heads, heads)
        )

    def _buffers(self, planned: list[Ranges], aparts: list[_Apart]) -> Generator[Bytes, None, None]:
        file = self._file
        if isinstance(file, LocalFile):
            size = file.stat().size or 0
            buffers = (
                file.gather(
                    np.append(starts, apart.starts),
                    np.append(stops.clip(None, size) - starts, apart.sizes),
                )
                for (starts, stops), apart in zip(planned, aparts, strict=True)
            )
            yield from one_ahead(buffers) if self._opened.has_thread and planned[2:] else buffers
            return
        pairs = [pair for ranges in planned for pair in ranges.pairs()]
        with closing(file.read_ranges(pairs, self._opened.read_ahead)) as contents:
            yield from (concatenated(list(islice(contents, len(r.starts)))) for r in planned)

    def _headers(self, data: Bytes, ranges: Ranges) -> tuple[Members, list[int]]:
        """Only the range past the last listed member may be short, and it must reach the end."""
        end, short = self._index.ends[-1], ranges.size() - len(data)
        is_end = len(ranges.stops) > 0 and ranges.stops[-1] > end
        if is_end != (short > 0) or short >= TAIL or self._index.overruns(self._file):
            raise IndexMismatch
        stops = np.append(ranges.stops[:-1], ranges.stops[-1:] - short)
        return headers_in(data, Ranges(ranges.starts, stops), is_end)


def _large_fields(samples: Samples) -> set[str]:
    excess = np.bincount(samples.field, samples.members.size - LARGE_MEMBER)
    return {samples.fields[code] for code in np.flatnonzero(excess > 0).tolist()}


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
        return index.is_in_order and index.listing.named and not index.overruns(source)
    # Without names, disorder shows only as samples of several kinds that are mostly one member.
    samples = index.samples
    seems_unsorted = len(samples.fields) > 1 and 2 * len(samples.members) < 3 * len(samples)
    return bool((gaps < LARGEST_GAP).all()) and (index.listing.named or not seems_unsorted)


def _checked_ranges(
    index: Index, samples: Samples, cuts: list[slice], needed: Mask, checked: Mask, source: Source
) -> list[Ranges]:
    """For each cut of the samples: their data, and the headers that prove a stored index right.

    Those are all their headers where seeking is free. Elsewhere they are the headers that border
    on data which is fetched anyway, and those before which the index may have omitted a member.
    """
    offset, ends = index.by_offset.offset, index.ends
    rows = offset.searchsorted(samples.members.offset)
    is_needed, is_checked = np.zeros((2, len(offset)), bool)
    is_needed[rows], is_checked[rows] = needed, checked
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
        # A sample may seem to lack a column, and so not count, because the index omits a member.
        if not cut.start:
            around = np.append(around, np.delete(np.arange(len(offset)), rows))
        chosen = np.union1d(own[is_checked[own]], around[is_doubtful[around]])
        starts = ends[chosen]
        stops = np.where(is_needed[chosen] & np.isin(chosen, own), ends[chosen + 1], offset[chosen])
        if cut.stop == len(samples):
            starts, stops = np.append(starts, ends[-1]), np.append(stops, ends[-1] + TAIL)
        return Ranges.merged(starts, stops, source.seek_cost)

    return list(map(ranges, cuts))
