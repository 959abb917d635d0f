"""What the reader needs of a file, wherever it lies: its identity, and ranges of its bytes."""

import io
from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

from .._errors import ShardError
from .._tar.spans import Bytes

Range = tuple[int, int | None]
"""Start and stop. A stop of None, or one past the end, reads to the end."""


class Stat(NamedTuple):
    size: int | None
    tag: str | None
    """Changes when the file does: an ETag or a time of modification."""


class Pieces(Protocol):
    def __iter__(self) -> Iterator[bytes]: ...
    def close(self) -> None: ...


class Source(Protocol):
    url: str
    is_local: bool

    def stat(self) -> Stat: ...
    def read(self, start: int, stop: int | None) -> Bytes: ...
    def read_ranges(self, ranges: Sequence[Range]) -> Generator[Bytes, None, None]: ...
    def open(self, start: int = 0) -> Pieces: ...


def changed(url: str) -> ShardError:
    remedy = "Load the dataset again once nothing writes to it"
    return ShardError("the file changed while it was being read", remedy).in_shard(url)


class SpanFile(io.RawIOBase):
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

    def _next(self, count: int) -> memoryview:
        count = min(count, self.size - self._at)
        if count <= 0:
            return memoryview(b"")
        data = self._read(self._start + self._at, self._start + self._at + count)
        self._at += len(data)
        return data.data
