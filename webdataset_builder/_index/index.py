"""A shard's samples, known before their bytes are read."""

import hashlib
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .._errors import ShardError, public_url
from .._storage.source import Source
from .._subset.judge import Verdict
from .._tar.buffers import Ints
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
