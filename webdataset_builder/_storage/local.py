"""Local files and copies. A read notices a change, and a write appears whole or not at all."""

import errno
import hashlib
import math
import mmap
import os
import secrets
import sys
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from io import FileIO
from itertools import accumulate
from pathlib import Path
from typing import IO, BinaryIO

import numpy as np
import pyarrow as pa
from filelock import BaseFileLock, FileLock

from .._errors import AccessError, MissingShardError
from .._tar.buffers import Bytes, Ints, gather, ranges_of
from .._tar.members import DIRECTORY, FILE, NO_MEMBERS, Members
from .._threads import check_stop, pause
from .identity import is_recorded
from .source import OtherVersion, PlainSource, Source, Stat, changed

if sys.platform != "win32":
    import fcntl

try:
    from . import reads
except ImportError:  # The package was installed without a C compiler.
    reads = None  # type: ignore[assignment]

FIRST_WALKED, MOST_WALKED, MOST_NAME_BYTES = 32, 1 << 14, 1 << 20
# Below this, a copy costs less than a mapping.
SMALLEST_MAP = 1 << 18
# Linux and macOS fill at most 1,024 buffers in one call.
BUFFERS_PER_CALL = 1000
# Linux may read ahead no more than this for one call of `posix_fadvise`.
LARGEST_ADVICE = 128 << 10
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
        ranges = np.stack([starts, sizes, places], axis=1, dtype=np.int64)[order]
        with self._open()[0] as file:
            is_whole = reads and reads.gather(file.fileno(), ranges, data)
            if not (is_whole or _gather(file, ranges, data.data)):
                raise changed(self.url)
        return data

    def walk(self, start: int) -> Members:
        """The next ordinary members of a tar, from this header on. Empty without the C module."""
        if not reads:
            return NO_MEMBERS
        # The first few soon tell the caller how far apart the members lie.
        most = MOST_WALKED if start else FIRST_WALKED
        rows, text = pooled(most * 5 * 8).view(np.int64).reshape(most, 5), pooled(MOST_NAME_BYTES)
        with self._open()[0] as file:
            count = reads.walk(file.fileno(), start, rows, text)
        starts, offsets, sizes, is_directory, ends = rows[:count].T.copy()
        bounds = np.append(0, ends)
        names = gather(text[: bounds[-1]].copy(), bounds[:-1], np.diff(bounds))
        kinds = np.where(is_directory, DIRECTORY, FILE).astype(np.uint8)
        return Members(names, starts, offsets, sizes, kinds)

    def expect(self, start: int, stop: int) -> None:
        """Asks Linux to read these bytes in the background, unless the last of them is cached."""
        if sys.platform == "linux" and start < stop:
            with self._open()[0] as file, suppress(OSError):
                # Not every Python, nor every file system, can read without waiting.
                with suppress(OSError, AttributeError):
                    if os.preadv(file.fileno(), [bytearray(1)], stop - 1, os.RWF_NOWAIT):
                        return
                for at in range(start, stop, LARGEST_ADVICE):
                    os.posix_fadvise(file.fileno(), at, LARGEST_ADVICE, os.POSIX_FADV_WILLNEED)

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


def _gather(file: FileIO, ranges: Ints, memory: memoryview) -> bool:
    """As `read_ranges` in `reads.c`. False if the file ends first."""
    unwanted, end = memoryview(bytearray(LocalFile.seek_cost)), 0
    calls: list[tuple[int, list[memoryview]]] = []
    for start, size, place in ranges.tolist():
        has_room = calls and len(calls[-1][1]) < BUFFERS_PER_CALL
        if has_room and 0 <= start - end <= len(unwanted):
            calls[-1][1].append(unwanted[: start - end])
        else:
            calls.append((start, []))
        calls[-1][1].append(memory[place : place + size])
        end = start + size
    return all(_fill(file, start, buffers) for start, buffers in calls)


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
    """Lets one process at a time make `path`. The lock only saves work, so a failure is ignored."""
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


# Local copies of bytes that came in one pass
#
# A copy with one user is a file without a name. A shared one has a name, and each user holds a
# shared lock on it, which ends with the user's process. Whoever comes or goes deletes the files
# that nobody has locked. Users read through their open file, so a race can only cost another copy.
#
# A download lives until its file changes. `NAME.identity` beside it holds the size and the tag that
# its bytes came with.


@contextmanager
def local_copy(
    url: str,
    pieces: Callable[[], Iterable[bytes]],
    folder: Path | None = None,
    shared_as: Path | None = None,
) -> Iterator[Source]:
    """The bytes of `pieces()`, on disk in `folder` or else in the temporary folder.

    Processes of one machine that pass the same `shared_as` make one copy, except on Windows. It is
    only a name, which must change whenever the bytes do: nothing is written there.
    """
    if folder:
        folder.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        if shared_as and (room := _private_room(folder or Path(tempfile.gettempdir()))):
            name = hashlib.sha256(os.fsencode(shared_as)).hexdigest()
            file = stack.enter_context(_shared(room / name, pieces))
        else:
            file = stack.enter_context(tempfile.TemporaryFile(dir=folder))
            _write(file, pieces())
        yield _OpenFile(url, file)


def download(origin: Source, exact: Source, path: Path, force: bool) -> str | None:
    """Brings `path` up to date, and gives the tag of its bytes if they all came with one.

    `exact` reads the same file as `origin`, but raises `OtherVersion` if the tag changes.
    """
    stat, record = exact.stat(), path.with_name(f"{path.name}.identity")

    def fetch(source: Source) -> None:
        with write_atomically(path) as file, closing(source.open()) as pieces:
            _write(file, pieces)
            os.fsync(file.fileno())
            record.unlink(missing_ok=True)

    with turn_at(record):
        with suppress(FileNotFoundError):
            is_complete = stat.size in (path.stat().st_size, None)
            if not force and stat.tag and is_complete and is_recorded(exact, record.read_text()):
                return stat.tag
        try:
            fetch(exact)
        except OtherVersion:
            fetch(origin)
            return None
        record.write_text(repr(tuple(stat)))
    return stat.tag


class Downloaded(LocalFile):
    """A download keeps the URL and the tag of its origin."""

    def __init__(self, url: str, use_mmap: bool, path: str, tag: str | None) -> None:
        super().__init__(url, use_mmap, path)
        self._tag = tag

    def stat(self) -> Stat:
        return Stat(super().stat().size, self._tag)


def _write(file: IO[bytes], pieces: Iterable[bytes]) -> None:
    for piece in pieces:
        check_stop()
        file.write(piece)
    file.flush()


def _private_room(folder: Path) -> Path | None:
    """A folder that no other user can read or plant a file in."""
    if sys.platform == "win32":
        return None
    room = folder / f"webdataset-copies-{os.getuid()}"
    room.mkdir(0o700, exist_ok=True)
    status = room.lstat()
    return room if status.st_uid == os.getuid() and not status.st_mode & 0o077 else None


@contextmanager
def _shared(path: Path, pieces: Callable[[], Iterable[bytes]]) -> Iterator[IO[bytes]]:
    with ExitStack() as stack:
        stack.callback(_delete_unused, path.parent)
        _delete_unused(path.parent)
        with turn_at(path):
            try:
                file = stack.enter_context(_in_use(path))
            except FileNotFoundError:
                descriptor, draft = tempfile.mkstemp(dir=path.parent)
                file = stack.enter_context(_in_use(descriptor))
                _write(file, pieces())
                with suppress(FileNotFoundError):  # It was deleted just before it was locked.
                    os.replace(draft, path)
        yield file


@contextmanager
def _in_use(path: Path | int) -> Iterator[IO[bytes]]:
    with open(path, "r+b") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        try:
            yield file
        finally:
            # Closing would not end the lock while a mapping or a forked child has the file open.
            fcntl.flock(file, fcntl.LOCK_UN)


def _delete_unused(room: Path) -> None:
    for path in room.iterdir():
        with suppress(OSError), path.open("r+b") as file:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            path.unlink()


class _OpenFile(PlainSource):
    seeks_freely = True
    seek_cost = sys.maxsize

    def __init__(self, url: str, file: IO[bytes]) -> None:
        self.url, self._file = url, file
        self._size = os.fstat(file.fileno()).st_size

    def stat(self) -> Stat:
        return Stat(self._size, None)

    def read(self, start: int, stop: int | None) -> Bytes:
        count = (self._size if stop is None else min(stop, self._size)) - start
        return mapped(self._file.fileno(), start, count) if count > 0 else np.empty(0, np.uint8)
