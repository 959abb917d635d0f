"""One file in the shard cache, open for reading or filling: its blocks, and the claims on them."""

import errno
import os
import time
from contextlib import ExitStack, suppress
from io import FileIO
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from .._tar.buffers import Bytes
from .cache_folder import CacheFolder, size_of
from .local import read_from

BLOCK_SIZE = 1 << 16
MISSING, PRESENT = b"\0", b"\1"


class Entry:
    """Its open files outlast a rename or a removal, so nothing is pulled from under a reader."""

    def __init__(self, path: Path, data: FileIO, blocks: FileIO | None) -> None:
        self.path, self._data, self._blocks = path, data, blocks
        self.size = size_of(path)
        self.block_count = -(-self.size // BLOCK_SIZE)
        self.touch()

    @staticmethod
    def whole(path: Path) -> "Entry | None":
        if not is_whole(path):
            return None
        with suppress(OSError):
            return Entry(path, (path / "whole").open("rb", buffering=0), None)
        return None

    @staticmethod
    def partial(path: Path) -> "Entry":
        """Begins the file, or goes on with it. The caller holds the folder's lock."""
        data, blocks = path / "partial", path / "blocks"
        if not _can_go_on(path):
            for file in (blocks, data, path / "whole"):
                file.unlink(missing_ok=True)
            data.touch()
            blocks.touch()
        return Entry._opened(path)

    @staticmethod
    def _opened(path: Path) -> "Entry":
        with ExitStack() as on_failure:
            data, blocks = (
                on_failure.enter_context((path / name).open("r+b", buffering=0))
                for name in ("partial", "blocks")
            )
            on_failure.pop_all()
        return Entry(path, data, blocks)

    def opened_again(self) -> "Entry":
        """For another thread. The caller holds the folder's lock."""
        return Entry._opened(self.path)

    def close(self) -> None:
        self._data.close()
        if self._blocks:
            self._blocks.close()

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.path / "used")

    @property
    def is_partial(self) -> bool:
        return self._blocks is not None

    def read(self, start: int, stop: int, use_mmap: bool) -> Bytes:
        if os.fstat(self._data.fileno()).st_size < stop:
            raise OSError(errno.EIO, "a file in it has been cut short")
        return read_from(self._data, start, stop - start, use_mmap)

    def blocks(self) -> bytes:
        """A byte for each block."""
        if not self._blocks:
            return PRESENT * self.block_count
        self._blocks.seek(0)
        return self._blocks.read(self.block_count).ljust(self.block_count, MISSING)

    def has_block(self, block: int) -> bool:
        assert self._blocks
        self._blocks.seek(block)
        return self._blocks.read(1) == PRESENT

    def write(self, blocks: range, data: memoryview) -> None:
        """The marks follow the bytes, so a kill in between loses only the work."""
        assert self._blocks
        _write_at(self._data, blocks.start * BLOCK_SIZE, data)
        _write_at(self._blocks, blocks.start, memoryview(PRESENT * len(blocks)))

    def is_current(self) -> bool:
        """False once the partial file has been finished or removed."""
        with suppress(FileNotFoundError):
            return os.path.samestat(os.fstat(self._data.fileno()), (self.path / "partial").stat())
        return False

    def claims(self) -> list[range]:
        """The blocks that are being fetched. The caller holds the folder's lock."""
        live = []
        for path in self.path.glob("[0-9]*-[0-9]*.claim"):
            try:
                with FileLock(path, timeout=0):
                    pass
                path.unlink(missing_ok=True)
            except Timeout:
                live.append(range(*map(int, path.stem.split("-"))))
        return live

    def claim(self, blocks: range) -> BaseFileLock | None:
        """The caller holds the folder's lock. None if a stalled process has the same claim."""
        lock = FileLock(self.path / f"{blocks.start}-{blocks.stop}.claim", thread_local=False)
        with suppress(Timeout):
            lock.acquire(0)
            return lock
        return None


def is_whole(path: Path) -> bool:
    with suppress(OSError):
        return (path / "whole").stat().st_size == size_of(path)
    return False


def finish(folder: CacheFolder, path: Path) -> None:
    """Makes a partial file whole, if all of its blocks are there."""

    def is_complete() -> bool:
        count = -(-size_of(path) // BLOCK_SIZE)
        return _can_go_on(path) and (path / "blocks").read_bytes() == PRESENT * count

    # Windows refuses while the file is open elsewhere. It is then read as it is, and renamed later.
    with suppress(OSError):
        if not is_complete():
            return
        with (path / "partial").open("r+b") as file:
            os.fsync(file.fileno())
        with folder.locked():
            if is_complete():
                (path / "partial").rename(path / "whole")
                for file_path in (path / "blocks", *path.glob("[0-9]*-[0-9]*.claim")):
                    file_path.unlink()


def _can_go_on(path: Path) -> bool:
    """After a power cut the marks may have reached the disk without the bytes."""
    machine_start = time.time() - time.monotonic()
    with suppress(FileNotFoundError):
        return (path / "partial").exists() and (path / "blocks").stat().st_mtime > machine_start
    return False


def _write_at(file: FileIO, offset: int, data: memoryview) -> None:
    file.seek(offset)
    while data:
        data = data[file.write(data) :]
