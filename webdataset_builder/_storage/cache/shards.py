"""A file behind the shard cache: its missing blocks are brought to disk, and read from there."""

import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, suppress
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np

from ..._errors import ShardError
from ..._tar.buffers import Bytes, Ints
from ..._threads import check_stop, in_background
from ..local import acquired
from ..source import READ_AHEAD, CountedPieces, OtherVersion, Pieces, Range, Source, Stat, changed
from .folder import BLOCK_SIZE, CacheFolder, Entry, checksums_of

LONGEST_STEP = 16 * BLOCK_SIZE
# Seconds that a download waits for another that is fetching the same step.
STALL = 5
# Seconds between two looks for the blocks that another process is fetching.
POLL = 0.005
# Seconds for which a download goes on with no reader. Inference closes the shard that the first
# pass is about to open, and what is on its way would be fetched twice.
LINGER = 1
# The tries to get one range onto the disk, before it is read from its origin.
TRIES = 3


class CachedFile:
    """Whatever the cache cannot supply, for any reason, is read from the origin."""

    seek_cost = 2 * BLOCK_SIZE  # Each block that is read is also checked, so none is free.

    def __init__(
        self, origin: Source, exact: Source, version: Stat, folder: CacheFolder, entry: Entry
    ) -> None:
        """`exact` is the origin, held to the tag of `version`."""
        self.url, self._origin, self._exact, self._version = origin.url, origin, exact, version
        self._folder, self._entry = folder, entry
        self._served = np.zeros(len(entry.blocks), np.uint32)
        """The checksums of the blocks that have been handed out."""
        self._has_left_cache = False

    @cached_property
    def seeks_freely(self) -> bool:
        return bool(self._entry.checksums(self._entry.blocks).all())

    @property
    def ignores_ranges(self) -> bool:
        return self._origin.ignores_ranges and not self.seeks_freely

    def stat(self) -> Stat:
        return self._version

    def former_stat(self) -> Stat:
        return self._origin.former_stat()

    def answers_to(self, fits: Callable[[Stat], bool]) -> bool:
        return fits(self._version) or self._origin.answers_to(fits)

    def read(self, start: int, stop: int | None) -> Bytes:
        with closing(self.read_ranges([(start, stop)])) as contents:
            return next(contents)

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        size = self._entry.size
        bounded = [(start, size if stop is None else min(stop, size)) for start, stop in ranges]
        with closing(self._filling(bounded)) as filling:
            yield from self._read(bounded, filling, read_ahead)

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces:
        filling = self._filling([(start, self._entry.size)])
        if filling.is_refused and not self._served.any():
            self._has_left_cache = True
            return self._origin.open(start, read_ahead)
        contents = self._read(list(_steps(start, self._entry.size)), filling, read_ahead)
        stack = ExitStack()
        stack.callback(filling.close)
        stack.callback(contents.close)
        return CountedPieces(map(bytes, contents), start, stack.close)

    def _filling(self, ranges: list[tuple[int, int]]) -> "_Filling":
        self._entry.touch()
        wanted = [np.arange(run.start, run.stop) for run in map(_blocks, ranges)]
        blocks = np.unique(np.concatenate([np.empty(0, np.int64), *wanted]))
        if self._has_left_cache:
            blocks = blocks[:0]
        return _Filling(self._folder, self._entry, self._exact, blocks)

    def _read(
        self, ranges: list[tuple[int, int]], filling: "_Filling", read_ahead: int
    ) -> Generator[Bytes, None, None]:
        done = 0
        try:
            while done < len(ranges) and not self._has_left_cache:
                if (data := self._from_disk(ranges[done], filling)) is None:
                    with closing(self._exact.read_ranges(ranges[done:], read_ahead)) as contents:
                        for data in contents:
                            done += 1
                            yield data
                else:
                    done += 1
                    yield data
        except OtherVersion:
            self._leave_cache()
        yield from self._origin.read_ranges(ranges[done:], read_ahead)

    def _from_disk(self, bounds: tuple[int, int], filling: "_Filling") -> Bytes | None:
        entry, blocks = self._entry, _blocks(bounds)
        for _ in range(TRIES):
            filling.wait_for(blocks)
            if (stated := entry.checksums(blocks)).all():
                data = entry.data(blocks) if blocks else np.empty(0, np.uint8)
                if np.array_equal(checksums_of(data), stated):
                    self._served[blocks.start : blocks.stop] = stated
                    return data[bounds[0] % BLOCK_SIZE :][: bounds[1] - bounds[0]]
                with suppress(OSError):
                    entry.forget_damage()
            filling.go_on(blocks.start)
        return None

    def _leave_cache(self) -> None:
        """The host has another tag by now. Reading goes on if it has the bytes so far under it."""
        served = np.flatnonzero(self._served).tolist()
        ranges = [self._entry.bounds(range(block, block + 1)) for block in served]
        with closing(self._origin.read_ranges(ranges)) as contents:
            for block, data in zip(served, contents, strict=True):
                if checksums_of(data).tolist() != [self._served[block]]:
                    raise changed(self.url)
        self._has_left_cache = True


class _Filling:
    """Fetches the missing ones of some blocks on a thread, at the pace of the network.

    A download locks the first block of the step that it is fetching, and takes the next lock before
    it writes. Another that lacks the same blocks therefore keeps finding its first one locked.
    """

    def __init__(self, folder: CacheFolder, entry: Entry, origin: Source, wanted: Ints) -> None:
        self._folder, self._entry, self._origin, self._wanted = folder, entry, origin, wanted
        self.is_refused = False
        """True if the cache has no room for the file, or cannot be written."""
        self._thread: threading.Thread | None = None
        self._stop, self._progress = threading.Event(), threading.Event()
        self._failure: Exception | None = None
        self.go_on(0)

    def go_on(self, first: int) -> None:
        """Starts a download from block `first` on, unless one is under way."""
        if self._is_running() or self.is_refused or not len(self._missing(first)):
            return
        try:
            failure, self._failure = self._failure, None
            # A file that has vanished was removed from the cache, and is simply made again.
            if isinstance(failure, ShardError) or not isinstance(failure, FileNotFoundError | None):
                raise failure
            self.is_refused = not self._folder.admit(self._entry, self._origin.url)
        except ShardError:  # Some of these are an OSError too, but they are the origin's doing.
            raise
        except OSError as error:
            self.is_refused = True
            self._folder.stop_writing(self._entry, error)
        if not self.is_refused:
            self._thread = in_background(lambda: self._run(first), self._stop)

    def wait_for(self, blocks: range) -> None:
        """Returns when the blocks are there, or the download has ended."""
        while self._is_running() and not self._entry.checksums(blocks).all():
            check_stop()
            self._progress.wait(POLL)
            self._progress.clear()

    def close(self) -> None:
        if self._is_running():
            timer = threading.Timer(LINGER, self._stop.set)
            timer.daemon = True
            timer.start()

    def _is_running(self) -> bool:
        return bool(self._thread and self._thread.is_alive())  # It is not in a forked child.

    def _missing(self, first: int) -> Ints:
        wanted = self._wanted[self._wanted.searchsorted(first) :]
        if not len(wanted):
            return wanted
        stated = self._entry.checksums(range(wanted[0], wanted[-1] + 1))
        missing: Ints = wanted[stated[wanted - wanted[0]] == 0]
        return missing

    def _run(self, first: int) -> None:
        try:
            while len(missing := self._missing(first)):
                first = int(missing[0])
                with ExitStack() as held:
                    self._lock(first, STALL, held)  # A frozen process must not block the others.
                    if (missing := self._missing(first))[:1].tolist() == [first]:
                        first = self._fetch(missing, held)
        except Exception as error:
            self._failure = error

    def _fetch(self, missing: Ints, held: ExitStack) -> int:
        """Goes on until it meets another download or its work. Gives the block where it stopped."""
        runs = np.split(missing, np.flatnonzero(np.diff(missing) > 1) + 1)
        bounds = (self._entry.bounds(range(run[0], run[-1] + 1)) for run in runs)
        steps = [step for start, stop in bounds for step in _steps(start, stop)]
        with closing(self._origin.read_ranges(steps, 4 * LONGEST_STEP)) as contents:
            for step, following in pairwise(map(_blocks, [*steps, (0, 0)])):
                data = next(contents)
                with held.pop_all():
                    is_free = bool(following) and self._lock(following.start, 0, held)
                    self._entry.write(step.start, data)
                self._progress.set()
                if not is_free or self._entry.checksums(following).any():
                    break
        return step.stop

    def _lock(self, block: int, seconds: float, held: ExitStack) -> bool:
        check_stop()
        name = "-".join(self._entry.path.parts[-2:])
        path = self._folder.path / "fetching" / f"{name}-{block}"
        try:
            held.callback(acquired(path, seconds).release)
        except TimeoutError:
            return False
        held.callback(_delete, path)
        return True


def _delete(lock: Path) -> None:
    with suppress(OSError):  # On Windows, releasing the lock deletes it.
        lock.unlink()


def _blocks(bounds: tuple[int, int]) -> range:
    start, stop = bounds
    return range(start // BLOCK_SIZE, -(-stop // BLOCK_SIZE)) if start < stop else range(0)


def _steps(start: int, stop: int) -> Iterator[tuple[int, int]]:
    """Cuts a range between blocks. The first steps are short, for the sake of the first row."""
    at = start
    while at < stop:
        end = at + min(BLOCK_SIZE + (at - start) // 8, LONGEST_STEP)
        end = min(stop, end - end % BLOCK_SIZE)
        yield at, end
        at = end
