"""What the reader needs of a file, wherever it lies: its identity, and ranges of its bytes."""

import io
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import count, takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np

from .._errors import ShardError
from .._tar.buffers import Bytes
from .._threads import check_stop

# The bytes that a download may receive before they are asked for.
READ_AHEAD = 8 << 20
PIECE = 1 << 18

Range = tuple[int, int | None]
"""Start and stop. A stop of None, or one past the end, reads to the end."""


class Stat(NamedTuple):
    size: int | None
    tag: str | None
    """The name of this version of the file: an ETag, a generation or a time of modification."""


class Pieces(Protocol):
    """One pass over a file's bytes."""

    @property
    def position(self) -> int:
        """The offset of the next byte."""

    @property
    def has_unproven_end(self) -> bool:
        """True once it has ended where the connection may just as well have dropped."""

    def __iter__(self) -> Iterator[bytes]: ...
    def close(self) -> None: ...


class Source(Protocol):
    """A file. The reader chooses its way by what reads cost, and never by where the file lies."""

    @property
    def url(self) -> str: ...

    @property
    def seeks_freely(self) -> bool:
        """Whether a read at any offset answers at once, with no request that could stall."""

    @property
    def seek_cost(self) -> int:
        """The number of unwanted bytes that cost as much to read as to seek past."""

    @property
    def ignores_ranges(self) -> bool:
        """Whether each read has proved to start from the first byte, whatever it asks for."""

    def former_stat(self) -> Stat:
        """The `stat` with the tag that earlier releases went by. Only `identity.py` needs it."""

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        """Whether `fits` accepts any `Stat` that this version of the file has, as at a mirror."""

    def stat(self) -> Stat: ...
    def read(self, start: int, stop: int | None) -> Bytes: ...
    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]: ...
    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces: ...


class PlainSource(ABC):
    """The base of a source that has one `stat`, and reads a range as well alone as in company."""

    @property
    def ignores_ranges(self) -> bool:
        return False

    @abstractmethod
    def stat(self) -> Stat: ...

    @abstractmethod
    def read(self, start: int, stop: int | None) -> Bytes: ...

    def former_stat(self) -> Stat:
        return self.stat()

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        return fits(self.stat()) or fits(self.former_stat())

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        return (self.read(start, stop) for start, stop in ranges)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces:
        pieces = (self.read(at, at + PIECE).tobytes() for at in count(start, PIECE))
        return CountedPieces(takewhile(len, pieces), start, pieces.close)


class CountedPieces:
    """`Pieces` from an iterator whose end is the file's."""

    has_unproven_end = False

    def __init__(self, pieces: Iterator[bytes], start: int, close: Callable[[], None]) -> None:
        self._pieces, self.position, self._close = pieces, start, close

    def __iter__(self) -> Iterator[bytes]:
        for piece in self._pieces:
            check_stop()
            self.position += len(piece)
            yield piece

    def close(self) -> None:
        self._close()


def concatenated(contents: Sequence[Bytes]) -> Bytes:
    """The bytes of several ranges as one array. A single range is not copied."""
    return contents[0] if len(contents) == 1 else np.concatenate([np.empty(0, np.uint8), *contents])


def changed(url: str) -> ShardError:
    remedy = "Load the dataset again once nothing writes to it"
    return ShardError("the file changed while it was being read", remedy).in_shard(url)


class OtherVersion(Exception):
    """A source that must give the bytes of one tag is only offered those of others."""


class RangeFile(io.RawIOBase):
    """`size` bytes from `start` on, as a seekable file that reads only what is asked of it."""

    def __init__(self, read: Callable[[int, int], Bytes], start: int, size: int) -> None:
        self._read, self._start, self.size = read, start, size
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = max(0, offset + (0, self._at, self.size)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return bytes(self._next(self.size))

    def _next(self, most: int) -> memoryview:
        stop = min(self._at + most, self.size)
        if stop <= self._at:
            return memoryview(b"")
        data = self._read(self._start + self._at, self._start + stop)
        self._at += len(data)
        return data.data
