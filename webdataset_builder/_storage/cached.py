"""A remote file behind the shard cache: read from disk where it can be, and kept as it is read."""

import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, contextmanager

import numpy as np

from .._errors import ShardError
from .._tar.buffers import Bytes
from .cache_entry import BLOCK_SIZE, Entry, finish, is_whole
from .cache_filling import Filling
from .cache_folder import CacheFolder
from .local import LocalFile
from .remote import RemoteFile
from .source import READ_AHEAD, Pieces, Range, Stat, changed

PIECE = 1 << 20


class CachedFile:
    """Has the URL and the `stat` of the remote file. Once it is whole, it reads as a local one.

    Whatever the cache cannot supply, for any reason, is read from the host.
    """

    def __init__(self, remote: RemoteFile, folder: CacheFolder, use_mmap: bool) -> None:
        self.url, self.remote, self.folder, self.use_mmap = remote.url, remote, folder, use_mmap
        self._version = remote.version()
        self.path, self.size = folder.entry(remote.url, self._version), self._version.size or 0
        folder.trim()
        finish(folder, self.path)
        self.seeks_freely = is_whole(self.path)
        self.seek_cost = (LocalFile(self.url, use_mmap) if self.seeks_freely else remote).seek_cost
        self._has_kept_bytes = False

    @property
    def ignores_ranges(self) -> bool:
        return self.remote.ignores_ranges and not self.seeks_freely

    def stat(self) -> Stat:
        return self.remote.stat()

    def former_stat(self) -> Stat:
        return self.remote.former_stat()

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        return self.remote.answers_to(fits)

    def read(self, start: int, stop: int | None) -> Bytes:
        with closing(self.read_ranges([(start, stop)])) as fetched:
            return next(fetched)

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        bounded = [
            (start, self.size if stop is None else min(stop, self.size)) for start, stop in ranges
        ]
        done = 0
        with closing(_Visit(self, bounded)) as visit:
            while done < len(bounded) and (data := visit.read(*bounded[done])) is not None:
                done += 1
                yield data
        with closing(self.remote.read_ranges(ranges[done:], read_ahead)) as fetched:
            for data in fetched:
                self.check_version()
                yield data

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces:
        visit = _Visit(self, [(start, self.size)])
        if visit.is_open or self._has_kept_bytes:
            return _CachedPieces(self, visit, start, read_ahead)
        return self.remote.open(start, read_ahead)

    def open_entry(self) -> Entry | None:
        entry = Entry.whole(self.path)
        if not entry and self.folder.may_admit(self.path):
            with self.folder.locked():
                entry = Entry.whole(self.path)
                if not entry and self.folder.admit(self.path):
                    entry = Entry.partial(self.path)
        self._has_kept_bytes |= bool(entry and any(entry.blocks()))
        return entry

    def check_version(self) -> None:
        """What has just come from the host must be of the same file as what was kept earlier."""
        if self._has_kept_bytes and not self.remote.answers_to(self._version.__eq__):
            raise changed(self.url)


class _Visit:
    """One reading of some ranges through the cache. It closes itself if the cache fails."""

    def __init__(self, file: CachedFile, ranges: Sequence[tuple[int, int]]) -> None:
        self._file, self._owner = file, os.getpid()
        self._entry: Entry | None = None
        self._filling: Filling | None = None
        with self._closing_on_failure():
            self._entry = file.open_entry()
            if self._entry and self._entry.is_partial:
                self._filling = Filling(
                    file.folder, self._entry, _block_runs(ranges), file.remote, file.check_version
                )

    @property
    def is_open(self) -> bool:
        # A forked child has neither the download nor a position of its own in the open files.
        return self._entry is not None and self._owner == os.getpid()

    def close(self) -> None:
        if self._filling:
            self._filling.close()
        if self._entry:
            self._entry.close()
        self._entry = self._filling = None

    def read(self, start: int, stop: int, least: int | None = None) -> Bytes | None:
        """Waits for the bytes up to `stop`, or only for the `least` first ones."""
        if start >= stop:
            return np.empty(0, np.uint8)
        reached = start if self._filling else stop
        with self._closing_on_failure():
            while self.is_open and self._filling and reached < (start + least if least else stop):
                if (missing := self._filling.wait_for(reached // BLOCK_SIZE)) is None:
                    self.close()
                else:
                    reached = min(stop, missing * BLOCK_SIZE)
            if self.is_open and self._entry:
                return self._entry.read(start, reached, self._file.use_mmap)
        return None

    @contextmanager
    def _closing_on_failure(self) -> Iterator[None]:
        try:
            yield
        except ShardError:  # Some of these are an OSError too, but they are the host's doing.
            raise
        except OSError as error:
            self.close()
            self._file.folder.stop_writing(self._file.path, error)


class _CachedPieces:
    has_unproven_end = False

    def __init__(self, file: CachedFile, visit: _Visit, start: int, read_ahead: int) -> None:
        self.position = start
        self._file, self._read_ahead = file, read_ahead
        self._visit = visit
        self._rest: Pieces | None = None

    def __iter__(self) -> Iterator[bytes]:
        file = self._file
        while self.position < file.size:
            data = self._visit.read(self.position, min(file.size, self.position + PIECE), least=1)
            if data is None:
                break
            self.position += len(data)
            yield data.tobytes()
        else:
            return
        self._rest = file.remote.open(self.position, self._read_ahead)
        for piece in self._rest:
            file.check_version()
            self.position += len(piece)
            yield piece

    def close(self) -> None:
        self._visit.close()
        if self._rest:
            self._rest.close()


def _block_runs(ranges: Sequence[tuple[int, int]]) -> list[range]:
    """The blocks that hold the ranges, in runs that ascend and do not touch."""
    runs: list[range] = []
    for start, stop in sorted(pair for pair in ranges if pair[0] < pair[1]):
        run = range(start // BLOCK_SIZE, -(-stop // BLOCK_SIZE))
        if runs and run.start <= runs[-1].stop:
            run = range(runs[-1].start, max(run.stop, runs.pop().stop))
        runs.append(run)
    return runs
