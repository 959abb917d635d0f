"""A shard's samples, known before their bytes are read, and the checks of a stored index."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from .._errors import ShardError, public_url
from .._storage.source import Source
from .._subset.judge import Verdict
from .._tar.buffers import Bytes, Ints, Ranges
from .._tar.index_formats import REINDEX, Listing
from .._tar.members import BLOCK, Members
from .._tar.samples import Naming, Samples, group, regroup
from .._tar.scanner import Scanner


class Stored(NamedTuple):
    """The file that an index was read from."""

    url: str
    correction: Callable[[Source], "Index"]
    """Scans the shard when its headers disagree. Raises if the file is to blame."""


class Index:
    def __init__(self, listing: Listing, naming: Naming, maker: Scanner | Stored) -> None:
        """A listing that was scanned just now is trusted. A stored one is checked as it is used."""
        self.listing, self.naming = listing, naming
        self.stored = maker if isinstance(maker, Stored) else None
        self.damage = maker.damage if isinstance(maker, Scanner) else None
        self.odd_gaps = maker.odd_gaps if isinstance(maker, Scanner) else []
        self.corrected: Index | None = None
        """The scan that replaced this stored index, once the headers proved it wrong."""
        self.copy: Source | None = None
        """A local, decompressed copy of the shard, for as long as there is one."""
        self.verdicts: dict[Path, Verdict] = {}
        """Which of its samples pass each filter, by the path that the verdict has in the cache."""
        neighbours, self.left_out = group(listing.members, naming)
        self.samples = regroup(neighbours)
        self.is_in_order = bool((np.diff(self.samples.members.offset) > 0).all())
        if self.damage and len(neighbours):
            self.samples = _whole(self.samples, neighbours)

    @property
    def latest(self) -> "Index":
        return self.corrected or self

    @property
    def has_places(self) -> bool:
        """Whether a member can be read at its offset, which in a compressed file it cannot."""
        return bool(self.copy) or not self.listing.compressed

    def overruns(self, source: Source) -> bool:
        """Whether the shard is too short for the listed members and the end of a tar."""
        size = source.stat().size
        return size is not None and bool(size <= self.ends[-1])

    def offsets(self, samples: Samples) -> Ints:
        """Where each sample lies, or would if the shard were in order."""
        if self.is_in_order:
            return samples.members.offset[samples.bounds[:-1]]
        return np.append(0, (samples.members.size + BLOCK).cumsum())[samples.bounds[:-1]]

    @cached_property
    def digest(self) -> str:
        """Differs between two indexes of a shard that number its samples differently."""
        numbers = np.concatenate([self.samples.bounds, self.samples.members.offset], dtype="<i8")
        return hashlib.sha256(numbers.data).hexdigest()

    @cached_property
    def by_offset(self) -> Members:
        members = self.listing.members
        is_sorted = (np.diff(members.offset) >= 0).all()
        return members if is_sorted else members[members.offset.argsort(kind="stable")]

    @cached_property
    def ends(self) -> Ints:
        """`ends[i]` is where the headers of `by_offset[i]` start, at the earliest."""
        return np.append(0, self.by_offset.end)


def stale(url: str, why: str = "the shard's headers disagree") -> ShardError:
    return ShardError(f"its index {public_url(url)!r} is stale or wrong: {why}", REINDEX)


def _whole(samples: Samples, neighbours: Samples) -> Samples:
    """The samples of a damaged shard that are sure to have all their members.

    In a sorted shard, only the last one can have lost members to the damage. In an unsorted shard
    any can, so only those are kept that have as many members as the fullest.
    """
    if samples is neighbours:
        return samples[:-1]
    unfinished = np.isin(samples.members.start, neighbours[-1:].members.start)
    whole = np.diff(samples.bounds) == np.diff(samples.bounds).max()
    whole[samples.owner[unfinished]] = False
    return samples.where(whole)


# A stored index is held to its shard's headers: range by range as it is read, or as a whole.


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
