"""A part: consecutive samples of a shard with their bytes, which is what is read at a time."""

import zlib
from dataclasses import dataclass, field, replace
from itertools import pairwise
from typing import NamedTuple, Self, TypeVar

import numpy as np

from .._columns.chunk import Chunk
from .._columns.side import Side
from .._errors import WebDatasetError
from .._index.shard import Position, stamp_of
from .._storage.source import Source
from .._tar.buffers import Ints
from .._tar.samples import Samples

E = TypeVar("E", bound=WebDatasetError)


@dataclass
class Part:
    source: Source
    chunk: Chunk
    first: int
    """The number of its first sample in the shard."""
    following: Position | None
    """The position after its last sample. None if the span ends there."""
    is_seekable: bool
    """Whether reading can resume at a sample's offset, with no index."""
    has_keys: bool = True
    """False under an index without names, where the next part's first key is not known yet."""
    span: int = 0
    """Which of the pass's spans it belongs to."""
    side: Side | None = None
    problems: dict[int, WebDatasetError] = field(default_factory=dict)
    """Why a filter could not judge some samples, by their numbers in the shard."""

    def __len__(self) -> int:
        return len(self.chunk.samples)

    def urls(self) -> tuple[list[str], Ints]:
        """The shards, and which of them each sample is from."""
        return [self.source.url], np.zeros(len(self), np.int8)

    def blame(self, error: E, sample: int) -> E:
        """The error, naming the sample's shard."""
        return error.in_shard(self.source.url)

    def position(self, sample: int) -> Position:
        """The position before one of its samples, or after the last."""
        position = self._in_shard(sample)
        if position is None:
            return Position(self.span + 1)
        return position._replace(span=self.span, stamp=stamp_of(self.source))

    def cut(self, start: int, stop: int) -> Self:
        if (start, stop) == (0, len(self)):
            return self
        chunk = self.chunk
        rows = slice(*chunk.samples.bounds[[start, stop]])
        chunk = Chunk(chunk.samples[start:stop], chunk.data, chunk.at[rows], chunk.size[rows])
        return replace(self, chunk=chunk, first=self.first + start, following=self._in_shard(stop))

    def drop_bytes(self) -> None:
        """The generators that made the part hold it while they wait, and would hold these too."""
        self.chunk.data = np.empty(0, np.uint8)

    def _in_shard(self, sample: int) -> Position | None:
        if sample == len(self):
            position = self.following
        elif self.has_keys:
            position = position_of(self.chunk.samples, sample, self.first + sample)
        else:
            position = Position(sample=self.first + sample)
        return position._replace(offset=None) if position and not self.is_seekable else position


def position_of(samples: Samples, sample: int, number: int) -> Position:
    """Before `samples[sample]`, which has this number in its shard."""
    offset = int(samples.members.start[samples.bounds[sample]])
    return Position(sample=number, offset=offset, key=zlib.crc32(samples.keys[sample].as_py()))


class Grid(NamedTuple):
    """Where a shard is cut into parts: by offset alone, so a resumed pass cuts the same ones."""

    first: int
    size: int

    def numbers(self, offsets: Ints) -> Ints:
        return np.where(offsets < self.first, -1, offsets // self.size)

    def end(self, offset: int) -> int:
        """Where the part ends that holds this offset."""
        return self.first if offset < self.first else (offset // self.size + 1) * self.size


def runs_of(numbers: Ints) -> list[tuple[int, int]]:
    """Start and stop of each run of equal numbers."""
    cuts = [0, *(np.flatnonzero(numbers[1:] != numbers[:-1]) + 1).tolist(), len(numbers)]
    return list(pairwise(cuts)) if len(numbers) else []
