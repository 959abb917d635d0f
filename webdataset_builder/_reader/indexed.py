"""Reads the samples of an index, fetching only the ranges that hold what is selected."""

from collections.abc import Collection, Generator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np

from .._columns.selection import Selection
from .._columns.table import Chunk
from .._storage.source import Range, Source
from .._tar.members import Members
from .._tar.samples import Samples, group
from .._tar.scanner import Scanner
from .._tar.spans import Bytes, Ints
from .index import Index
from .part import Part, Position, part_numbers, position_of, runs_of
from .report import Report
from .scan import walk
from .sequential import RecentKeys

# Ranges closer than this are fetched as one.
NEARBY = 128 << 10
TO_THE_END = np.iinfo(np.int64).max


class IndexMismatch(Exception):
    """The headers of the shard are not those that the index lists."""


class _Fetch(NamedTuple):
    """The ranges that one part needs. Each starts at a header, so together they form a tar."""

    start: int
    stop: int
    starts: Ints
    stops: Ints

    def ranges(self) -> list[Range]:
        stops = [None if stop == TO_THE_END else stop for stop in self.stops.tolist()]
        return list(zip(self.starts.tolist(), stops, strict=True))

    def places(self) -> Ints:
        return np.append(0, (self.stops - self.starts)[:-1].cumsum())


def indexed_parts(
    source: Source,
    index: Index,
    wanted: range,
    selection: Selection,
    required: Collection[str],
    part_size: int,
    report: Report,
) -> Generator[Part, None, None]:
    samples = index.complete(selection, required)
    first, stop = min(wanted.start, len(samples)), min(wanted.stop, len(samples))
    if not wanted.start:
        report.left_out(source.url, index.left_out)
        report.odd_gaps(source.url, index.odd_gaps)
    needed = selection.needs_bytes(samples)
    if source.is_local and not index.is_fresh:
        needed |= samples.members.size < NEARBY  # Cheap to read, and so to check.
    if not index.listing.named:
        needed[samples.bounds[:-1]] = True  # Only its header knows a sample's key.

    fetches = []
    runs = runs_of(part_numbers(index.offsets(samples)[first:stop], part_size))
    for start, end in ((first + start, first + end) for start, end in runs or [(0, 0)]):
        rows = slice(*samples.bounds[[start, end]])
        offsets = samples.members.offset[rows][needed[rows]]
        checks_end = end == len(samples) and not index.is_fresh
        fetches.append(_Fetch(start, end, *_ranges(index, offsets, checks_end)))

    is_seekable = index.is_fresh and index.is_in_order and not index.listing.members.links
    is_seekable &= selection.options.media == "embed"
    recent = RecentKeys()
    with closing(source.read_ranges([r for fetch in fetches for r in fetch.ranges()])) as pieces:
        for fetch in fetches:
            data = _joined(list(islice(pieces, len(fetch.starts))))
            here = samples[fetch.start : fetch.stop]
            if not index.is_fresh and len(fetch.starts):
                found = _headers(data, fetch)
                left_out = index.unlisted(found, fetch.starts, fetch.stops)
                if left_out is None:
                    raise IndexMismatch
                report.left_out(source.url, left_out)
                if not index.listing.named:
                    rows = slice(*samples.bounds[[fetch.start, fetch.stop]])
                    here = _named(here, np.flatnonzero(needed[rows]), found, index)
                    recent.check(here)
            following = None
            if fetch.stop < len(samples) and index.listing.named:
                following = position_of(samples, fetch.stop, fetch.stop, is_seekable)
            elif fetch.stop < len(samples) or index.damage:
                following = Position(fetch.stop)
            if len(here):
                at = _moved(here.members.offset, fetch.starts, fetch.places())
                chunk = Chunk(here, data, at, here.members.size)
                yield Part(chunk, fetch.start, following, is_seekable, index.listing.named)
    if index.damage and wanted.stop > len(samples):
        raise index.damage


def _ranges(index: Index, offsets: Ints, checks_end: bool) -> tuple[Ints, Ints]:
    listed = index.by_offset.offset
    offsets = offsets if index.is_in_order else np.unique(offsets)
    starts = index.ends[listed.searchsorted(offsets)]
    stops = index.ends[listed.searchsorted(offsets, "right")]
    if checks_end:
        starts, stops = np.append(starts, index.ends[-1]), np.append(stops, TO_THE_END)
    if (stops <= starts).any():
        raise IndexMismatch
    apart = np.flatnonzero(starts[1:] - stops[:-1] > NEARBY)
    return np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:])


def _joined(pieces: list[Bytes]) -> Bytes:
    return pieces[0] if len(pieces) == 1 else np.concatenate([*pieces, np.empty(0, np.uint8)])


def _moved(offsets: Ints, old_starts: Ints, new_starts: Ints) -> Ints:
    """Offsets within some ranges, after each range has moved to a new start."""
    if not len(old_starts):
        return offsets
    return offsets + (new_starts - old_starts)[old_starts.searchsorted(offsets) - 1]


def _headers(data: Bytes, fetch: _Fetch) -> Members:
    scanner, is_whole = Scanner(), bool(fetch.stops[-1] == TO_THE_END)
    found = walk(scanner, lambda start, stop: data[start:stop], len(data), is_whole)
    if scanner.damage or not (is_whole or scanner.position == len(data)):
        raise IndexMismatch
    return replace(found, offset=_moved(found.offset, fetch.places(), fetch.starts))


def _named(samples: Samples, rows: Ints, found: Members, index: Index) -> Samples:
    """The fetched members of an index without names, under the names in their headers."""
    members = found[found.offset.searchsorted(samples.members.offset[rows])]
    named, _ = group(members, index.options.key_rule, index.options.case_sensitive)
    listed_fields = np.array(samples.fields)[samples.field[rows]]
    if not np.array_equal(named.owner, samples.owner[rows]):
        raise IndexMismatch
    if not np.array_equal(np.array(named.fields)[named.field], listed_fields):
        raise IndexMismatch
    return named
