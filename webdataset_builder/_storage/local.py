"""Local files. A read notices a change, and a write appears whole or not at all."""

import errno
import math
import mmap
import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from io import FileIO
from itertools import accumulate
from pathlib import Path
from typing import BinaryIO

import numpy as np
import pyarrow as pa
from filelock import BaseFileLock, FileLock

from .._errors import AccessError, MissingShardError
from .._tar.buffers import Bytes, Ints, gather, ranges_of
from .._threads import pause
from .source import PlainSource, Stat, changed

# Below this, a copy costs less than a mapping.
SMALLEST_MAP = 1 << 18
# Linux and macOS fill at most 1,024 buffers in one call.
BUFFERS_PER_CALL = 1000
LOCK_INTERVAL = 0.01


class LocalFile(PlainSource):
    seeks_freely = True
    seek_cost = 12 << 10

    def __init__(self, url: str, use_mmap: bool = False, path: str | None = None) -> None:
        """`path` is where a copy lies, if the `url` is a remote one."""
        self.url, self._path = url, path or url.removeprefix("file://")
        self._use_mmap = use_mmap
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
            if self._use_mmap and count >= SMALLEST_MAP:
                return mapped(file.fileno(), start, count)
            data = read_from(file, start, count)
        if len(data) < count:
            raise changed(self.url)
        return data

    def gather(self, starts: Ints, sizes: Ints) -> Bytes:
        """Ranges within the file, joined in the order given. Each byte is copied only once."""
        starts, sizes = starts[sizes > 0], sizes[sizes > 0]
        if len(starts) == 1:
            return self.read(int(starts[0]), int(starts[0] + sizes[0]))
        if self._use_mmap and len(starts):
            first = int(starts.min())
            data = self.read(first, int((starts + sizes).max()))
            return ranges_of(gather(data, starts - first, sizes))[0]
        data, places, order = pooled(int(sizes.sum())), sizes.cumsum() - sizes, starts.argsort()
        memory, unwanted = data.data, memoryview(bytearray(self.seek_cost))
        ranges = zip(*(numbers[order].tolist() for numbers in (starts, sizes, places)), strict=True)
        calls: list[tuple[int, list[memoryview]]] = []
        end = 0
        for start, size, place in ranges:
            has_room = calls and len(calls[-1][1]) < BUFFERS_PER_CALL
            if has_room and 0 <= start - end <= len(unwanted):
                calls[-1][1].append(unwanted[: start - end])
            else:
                calls.append((start, []))
            calls[-1][1].append(memory[place : place + size])
            end = start + size
        with self._open()[0] as file:
            if not all(_fill(file, start, buffers) for start, buffers in calls):
                raise changed(self.url)
        return data

    @contextmanager
    def peeking(self) -> Iterator[Callable[[int, int], bytes]]:
        """A function from a size and a start to those bytes, for thousands of small reads."""
        with self._open()[0] as file:
            if hasattr(os, "pread"):
                yield partial(os.pread, file.fileno())
            else:
                yield lambda size, start: read_from(file, start, size).tobytes()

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


def read_from(file: FileIO, start: int, count: int) -> Bytes:
    """Gives fewer bytes only if the file has shrunk."""
    data = pooled(count)
    return data[: _read_into(file, start, data.data)]


def mapped(descriptor: int, start: int, count: int) -> Bytes:
    lead = start % mmap.ALLOCATIONGRANULARITY
    memory = mmap.mmap(descriptor, lead + count, access=mmap.ACCESS_READ, offset=start - lead)
    return np.frombuffer(memory, np.uint8, count, lead)


def pooled(size: int) -> Bytes:
    """Arrow's pool hands out memory again, where NumPy would ask the system for fresh pages."""
    return np.frombuffer(pa.allocate_buffer(size), np.uint8)


def _fill(file: FileIO, start: int, buffers: list[memoryview]) -> bool:
    """Fills the buffers in turn with the bytes from `start` on. False if the file ends first."""
    size = sum(map(len, buffers))
    # Windows lacks this call. Elsewhere it stops early at a signal, and after 2 GB.
    if hasattr(os, "preadv") and size < 2**31 and os.preadv(file.fileno(), buffers, start) == size:
        return True
    starts = accumulate(map(len, buffers[:-1]), initial=start)
    return sum(map(partial(_read_into, file), starts, buffers)) == size


def _read_into(file: FileIO, start: int, buffer: memoryview) -> int:
    filled = 0
    file.seek(start)
    while filled < len(buffer) and (step := file.readinto(buffer[filled:])):
        filled += step
    return filled


@contextmanager
def write_atomically(path: Path) -> Iterator[BinaryIO]:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{secrets.token_hex(8)}.incomplete")
    try:
        with draft.open("wb") as file:
            yield file
        os.replace(draft, path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def turn_at(path: Path) -> Iterator[None]:
    """Lets one process at a time make `path`. That only saves work, so it may fail to lock."""
    with ExitStack() as stack:
        with suppress(OSError):
            stack.callback(acquired(path.with_suffix(".lock")).release)
        yield


def acquired(path: Path, seconds: float = math.inf) -> BaseFileLock:
    """A lock that ends with its process. Raises TimeoutError if another holds it for `seconds`."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock, end = FileLock(path), time.monotonic() + seconds
    while True:
        try:
            lock.acquire(0)
            return lock
        except NotImplementedError:
            raise OSError(errno.ENOLCK, "its file system has no locks") from None
        except TimeoutError:
            if time.monotonic() >= end:
                raise
        pause(LOCK_INTERVAL)
