"""Holds a stored index to its shard's headers: range by range as it is read, or as a whole."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._tar.buffers import Bytes, Ranges
from .._tar.index_formats import Listing
from .._tar.members import Members
from .._tar.samples import Samples, group
from .._tar.scanner import Scanner
from .index import Index


class IndexMismatch(Exception):
    """The headers that were read do not bear the index out. Only a whole scan can tell why."""


def headers_in(data: Bytes, ranges: Ranges, is_end: bool) -> tuple[Members, list[int]]:
    """The members, and the odd gaps, of ranges that should each open with a header."""
    scanner = Scanner(int(ranges.starts[0]) if len(data) else 0)
    found = scanner.feed(data, ranges, skips=True)
    if is_end:
        size = int(ranges.stops[-1])
        scanner.finish(size, data[len(data) - size + scanner.position :])
    if scanner.damage:
        raise IndexMismatch
    return found, scanner.odd_gaps


def check_listed(index: Index, ranges: Ranges, found: Members) -> Members:
    """Checks that `found` holds what the index lists in these ranges, and gives its other members.

    The others must belong to no sample, or else the index omits something.
    """
    first, last = (index.by_offset.offset.searchsorted(ends, "right") for ends in ranges)
    counts = last - first
    listed = index.by_offset[np.arange(counts.sum()) + (last - counts.cumsum()).repeat(counts)]
    match = found.offset.searchsorted(listed.offset)
    if (match == len(found)).any():
        raise IndexMismatch
    actual, named = found[match], index.listing.named
    if not (
        np.array_equal(actual.offset, listed.offset)
        and np.array_equal(actual.size, listed.size)
        and np.array_equal(actual.kind, listed.kind)
        and _labels(actual, named).equals(_labels(listed, named))
    ):
        raise IndexMismatch
    others = found[np.delete(np.arange(len(found)), match)]
    if len(others) and len(group(others, index.naming)[0]):
        raise IndexMismatch
    return others


def with_names(index: Index, samples: Samples, found: Members) -> Samples:
    """Gives samples from an index without names the real names that were `found` in headers."""
    rows = np.flatnonzero(np.isin(samples.members.offset, found.offset))
    named, _ = group(found[found.offset.searchsorted(samples.members.offset[rows])], index.naming)
    if not np.array_equal(named.owner, samples.owner[rows]):
        raise IndexMismatch
    return named


def agrees(listing: Listing, fresh: Index) -> bool:
    """Whether all that is listed is there, and every file of every sample is listed.

    Links may be absent, as `wds2idx` leaves them out. What lies past damage cannot be judged.
    """
    listed, found, named = listing.members, fresh.listing.members, listing.named
    if fresh.damage:
        listed = listed[np.flatnonzero(listed.offset <= found.offset.max(initial=0))]
    files = fresh.samples.members
    files = files[np.flatnonzero(~np.isin(files.start, list(found.links)))]
    claimed, present, due = (_entries(members, named) for members in (listed, found, files))
    is_repeated = len(claimed.unique()) < len(claimed) and not found.links
    return not (
        is_repeated or pc.is_in(claimed, present).false_count or pc.is_in(due, claimed).false_count
    )


def _labels(members: Members, named: bool) -> pa.LargeBinaryArray:
    """As much of each name as an index states: all of it, or the suffix."""
    if named:
        return members.names
    return pc.replace_substring_regex(members.names, r"^(.*/)?([^/.]*\.)?", "", max_replacements=1)


def _entries(members: Members, named: bool) -> pa.LargeBinaryArray:
    numbers = (pa.array(n).cast(pa.large_string()) for n in (members.offset, members.size))
    words = *(text.cast(pa.large_binary()) for text in numbers), _labels(members, named)
    return pc.binary_join_element_wise(*words, pa.scalar(b" ", pa.large_binary()))
