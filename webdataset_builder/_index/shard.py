"""A shard, and a position in one."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .._errors import ShardError
from .._order.epoch import Span
from .._storage.source import Source
from .._subset.side_files import SideData
from .index import Index


class Position(NamedTuple):
    """Where a pass over some spans stands: at the sample that it would read next."""

    span: int = 0
    sample: int | None = None
    """The sample's number in its shard. None stands for the first of the span."""
    offset: int | None = None
    """Where the sample's headers start, if reading can simply go on from there."""
    key: int | None = None
    """A checksum of the sample's key, by which a resumed pass notices that the shard changed."""
    stamp: int | None = None
    """A checksum of the shard's size, for the same purpose."""


@dataclass(frozen=True)
class Shard:
    url: str
    sidecar: str | None = None
    """The URL of its index."""
    is_sidecar_optional: bool = False
    """True for one that was only found, or guessed, beside the shard."""
    count: int | None = None
    keeps_index: bool = False
    """Whether, for lack of a sidecar, an index is made and kept in the cache."""
    index: Index | None = None
    """The index of a decompressed copy, which is read in the shard's place."""
    landmarks: Sequence[Position] = ()
    """Positions with offsets from an earlier run, at which it can be entered without an index."""
    sides: Sequence[SideData] = ()
    """Its side data, for each join."""

    @property
    def has_index(self) -> bool:
        return bool(self.sidecar or self.keeps_index)

    def is_covered_by(self, span: Span) -> bool:
        return not span.start and span.stop in (None, self.count)

    def entry(self, sample: int) -> Position:
        """Where to start reading, in order to get to this sample."""
        before = [position for position in self.landmarks if (position.sample or 0) <= sample]
        return max(before, default=Position())


def stamp_of(source: Source) -> int | None:
    """Only the size enters it, since the copies of a shard differ in their times and ETags."""
    size = source.stat().size
    return None if size is None else _checksum(size)


def bears_stamp(source: Source, stamp: int) -> bool:
    return stamp_of(source) in (None, stamp)


def changed_since_saved(url: str) -> ShardError:
    cause = "the shard has changed since the state was saved"
    return ShardError(cause, "Restore the shard, or start the epoch anew").in_shard(url)


def _checksum(value: object) -> int:
    return zlib.crc32(str(value).encode())
