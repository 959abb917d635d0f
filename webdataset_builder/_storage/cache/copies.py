"""A local copy of bytes that came in one pass. It lives while it has users, or is a download.

A copy with one user is a file without a name. A shared one has a name, and each user holds a shared
lock on it, which ends with the user's process. Whoever comes or goes deletes the files that nobody
has locked. Users read through their open file, so a race can only cost the work of another copy.

A download lives until its file changes. `NAME.identity` beside it holds the size and the tag that
its bytes came with.
"""

import hashlib
import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from typing import IO

import numpy as np

from ..._tar.buffers import Bytes
from ..._threads import check_stop
from ..identity import is_recorded
from ..local import LocalFile, mapped, turn_at, write_atomically
from ..source import OtherVersion, PlainSource, Source, Stat

if sys.platform != "win32":
    import fcntl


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

    `exact` is the origin, held to its tag.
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
