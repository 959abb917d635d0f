"""Local files. Each range is mapped by itself, so no file stays open and memory stays flat."""

import mmap
import os
import sys
from io import FileIO

import numpy as np

from .._errors import AccessError, MissingShardError
from .._tar.buffers import Bytes
from .source import PlainSource, Stat, changed

# Below this, a copy costs less than a mapping.
SMALLEST_MAP = 1 << 18


class LocalFile(PlainSource):
    seeks_freely = True

    def __init__(self, url: str, use_mmap: bool = True, path: str | None = None) -> None:
        """`path` is where a copy lies, if the `url` is a remote one."""
        self.url, self._path = url, path or url.removeprefix("file://")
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

    def _open(self) -> tuple[FileIO, int]:
        try:
            file = FileIO(self._path)
        except (FileNotFoundError, IsADirectoryError):
            remedy = "Check the path; if the shard was moved, load it from its new place"
            raise MissingShardError("there is no such file", remedy, shard=self._path) from None
        except PermissionError:
            remedy = "Check its permissions"
            raise AccessError("access is denied", remedy, shard=self._path) from None
        status = os.fstat(file.fileno())
        stat = Stat(status.st_size, str(status.st_mtime_ns))
        if self._stat not in (None, stat):
            file.close()
            raise changed(self.url)
        self._stat = stat
        return file, status.st_size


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
