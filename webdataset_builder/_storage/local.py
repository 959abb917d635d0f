"""Local files. Each range is mapped by itself, so no file stays open and memory stays flat."""

import mmap
import os
import sys
from collections.abc import Generator, Iterator, Sequence
from io import FileIO

import numpy as np

from .._errors import AccessError, MissingShardError
from .._tar.buffers import Bytes
from .source import READ_AHEAD, OneStat, Range, Source, Stat, changed

# Below this, a copy costs less than a mapping.
SMALLEST_MAP = 1 << 18
PIECE = 1 << 18


class LocalFile(OneStat):
    seeks_freely = True
    ignores_ranges = False

    def __init__(self, url: str, use_mmap: bool = True) -> None:
        self.url = url
        self._use_mmap = use_mmap
        # Mapped bytes cost nothing until they are touched.
        self.seek_cost = sys.maxsize if use_mmap else 4 << 10
        self._stat: Stat | None = None

    def stat(self) -> Stat:
        if self._stat is None:
            self._open()[0].close()
        assert self._stat
        return self._stat

    def read(self, start: int, stop: int | None) -> Bytes:
        file, size = self._open()
        with file:
            count = max(0, (size if stop is None else min(stop, size)) - start)
            data = read_from(file, start, count, self._use_mmap)
        if len(data) < count:
            raise changed(self.url)
        return data

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        return (self.read(start, stop) for start, stop in ranges)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> "LocalPieces":
        return LocalPieces(self, start)

    def _open(self) -> tuple[FileIO, int]:
        try:
            file = FileIO(self.url.removeprefix("file://"))
        except (FileNotFoundError, IsADirectoryError):
            remedy = "Check the path; if the shard was moved, load it from its new place"
            raise MissingShardError("there is no such file", remedy, shard=self.url) from None
        except PermissionError:
            raise AccessError("access is denied", "Check its permissions", shard=self.url) from None
        status = os.fstat(file.fileno())
        stat = Stat(status.st_size, str(status.st_mtime_ns))
        if self._stat not in (None, stat):
            file.close()
            raise changed(self.url)
        self._stat = stat
        return file, status.st_size


class LocalPieces:
    has_unproven_end = False

    def __init__(self, source: Source, start: int) -> None:
        self._source, self.position = source, start

    def __iter__(self) -> Iterator[bytes]:
        while piece := self._source.read(self.position, self.position + PIECE).tobytes():
            self.position += len(piece)
            yield piece

    def close(self) -> None:
        """No file stays open between two pieces."""


def read_from(file: FileIO, start: int, count: int, use_mmap: bool) -> Bytes:
    """Gives fewer bytes only if the file has shrunk."""
    if use_mmap and count >= SMALLEST_MAP:
        return mapped(file.fileno(), start, count)
    data, filled = np.empty(count, np.uint8), 0
    file.seek(start)
    while filled < count and (step := file.readinto(data[filled:].data)):
        filled += step
    return data[:filled]


def mapped(descriptor: int, start: int, count: int) -> Bytes:
    lead = start % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(descriptor, lead + count, access=mmap.ACCESS_READ, offset=start - lead)
    return np.frombuffer(memory, np.uint8, count, lead)
