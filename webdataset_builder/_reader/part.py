"""The reader's vocabulary: a shard, a position in it, and a part of it that has been read."""

import zlib
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._columns.table import Chunk
from .._storage.source import Source
from .._tar.samples import Samples
from .._tar.spans import Ints

# The first part of a shard is small, so that its first row comes soon.
FIRST_PART = 1 << 18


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


class Position(NamedTuple):
    """The sample to read next. The checksums let a resumed run notice that the shard changed."""

    sample: int = 0
    offset: int | None = None
    """Where the sample's headers start, if reading can simply go on from there."""
    key: int | None = None
    stamp: int | None = None


@dataclass(frozen=True)
class Part:
    """Consecutive samples of a shard, with their bytes."""

    chunk: Chunk
    first: int
    """The number of its first sample."""
    following: Position | None
    """None if nothing follows."""
    is_seekable: bool
    has_stable_keys: bool = True

    def __len__(self) -> int:
        return len(self.chunk.samples)

    def position(self, row: int) -> Position | None:
        if row == len(self):
            return self.following
        if not self.has_stable_keys:
            return Position(self.first + row)
        return position_of(self.chunk.samples, row, self.first + row, self.is_seekable)

    def unseekable(self) -> "Part":
        following = self.following and self.following._replace(offset=None)
        return replace(self, following=following, is_seekable=False)

    def last(self) -> "Part":
        return replace(self, following=None)

    def cut(self, start: int, stop: int) -> "Part":
        if (start, stop) == (0, len(self)):
            return self
        chunk = self.chunk
        rows = slice(*chunk.samples.bounds[[start, stop]])
        chunk = Chunk(chunk.samples[start:stop], chunk.data, chunk.at[rows], chunk.size[rows])
        return replace(self, chunk=chunk, first=self.first + start, following=self.position(stop))


def position_of(samples: Samples, row: int, number: int, is_seekable: bool) -> Position:
    offset = int(samples.members.start[samples.bounds[row]]) if is_seekable else None
    return Position(number, offset, zlib.crc32(samples.keys[row].as_py()))


def stamp_of(source: Source) -> int:
    """Local copies on several machines differ in their times, so there only the size counts."""
    size, tag = source.stat()
    return zlib.crc32(str(size if source.is_local else tag).encode())


def part_numbers(offsets: Ints, part_size: int) -> Ints:
    """Parts are cut by offset alone, so a resumed run cuts them as the first run did.

    `datasets` counts tables in its checkpoints, and relies on that.
    """
    return np.where(offsets < FIRST_PART, -1, offsets // part_size)


def part_end(offset: int, part_size: int) -> int:
    return FIRST_PART if offset < FIRST_PART else (offset // part_size + 1) * part_size


def runs_of(numbers: Ints) -> list[tuple[int, int]]:
    """Start and stop of each run of equal numbers."""
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return list(pairwise(cuts)) if len(numbers) else []
