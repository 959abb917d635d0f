"""Brings the missing blocks of a cache entry to disk, or waits for whoever is doing so."""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from queue import SimpleQueue

from .cache_entry import BLOCK_SIZE, MISSING, PRESENT, Entry, finish
from .cache_folder import CacheFolder, last_use
from .remote import RemoteFile

# A reader waits for another's download that is at most this many blocks short of its place, for as
# long as that download makes progress within `STALL` seconds.
NEAR, STALL = 256, 5
POLL, POLLS_PER_LOOK = 0.005, 20
# Seconds for which a download goes on with no reader. Inference closes the shard that the first
# pass is about to open, and what is on its way would be fetched twice.
LINGER = 1
MOST_BLOCKS_PER_WRITE = 16


class Filling:
    """Serves one reader, who wants some ascending runs of blocks."""

    def __init__(
        self,
        folder: CacheFolder,
        entry: Entry,
        wanted: Sequence[range],
        remote: RemoteFile,
        check_version: Callable[[], None],
    ) -> None:
        self._folder, self._entry, self._wanted = folder, entry, wanted
        self._remote, self._check_version = remote, check_version
        self._blocks = entry.blocks()
        self._filler: Filler | None = None
        if first_gap := next(self._gaps(0), None):
            self._arrange(first_gap.start, may_wait=True)

    def close(self) -> None:
        if self._filler:
            self._filler.closed_at = time.time()

    def wait_for(self, block: int) -> int | None:
        """Once `block` is there, gives the next one that is not. None if the cache has failed."""
        progress, progress_at = b"", time.monotonic()
        while self._blocks[block] != PRESENT[0] and not self._has_arrived(block):
            self._entry.touch()  # This keeps a download going whose own reader has left.
            if (filler := self._filler) and block in filler.blocks:
                if filler.progress.get():
                    continue
                self._filler = None
                if not self._has_arrived(block):
                    filler.raise_failure()
                continue
            if (near := self._near(block)) != progress:
                progress, progress_at = near, time.monotonic()
            if not self._arrange(block, may_wait=time.monotonic() - progress_at < STALL):
                return None
            for _ in range(0 if self._filler else POLLS_PER_LOOK):
                if not self._entry.has_block(block):
                    time.sleep(POLL)
        missing = self._blocks.find(MISSING, block)
        return missing if missing >= 0 else len(self._blocks)

    def _has_arrived(self, block: int) -> bool:
        self._blocks = self._entry.blocks()
        return self._blocks[block] == PRESENT[0]

    def _near(self, block: int) -> bytes:
        return self._blocks[max(0, block - NEAR) : block]

    def _arrange(self, block: int, may_wait: bool) -> bool:
        """Starts a download at `block` unless another will bring it. False if the cache failed."""
        self.close()
        self._filler = None
        if not self._folder.is_writable:
            return False
        with self._folder.locked():
            claims = self._entry.claims()  # First, since a download may end at any moment.
            if self._has_arrived(block):
                return True
            if not self._entry.is_current():
                return False
            has_come_near = PRESENT in self._near(block)
            if may_wait and any(
                block in claim and (has_come_near or block - claim.start <= NEAR)
                for claim in claims
            ):
                return True
            stop = min((c.start for c in claims if c.start > block), default=len(self._blocks))
            gaps = [range(g.start, min(g.stop, stop)) for g in self._gaps(block) if g.start < stop]
            self._filler = Filler(self._folder, self._entry, gaps)
        self._filler.start(self._remote, self._check_version)
        return True

    def _gaps(self, first: int) -> Iterator[range]:
        """The runs of missing blocks among those wanted, from `first` on."""
        for run in self._wanted:
            stop = max(first, run.start)
            while (start := self._blocks.find(MISSING, stop, run.stop)) >= 0:
                stop = self._blocks.find(PRESENT, start, run.stop)
                stop = run.stop if stop < 0 else stop
                yield range(start, stop)


class Filler:
    """A download to disk, on a thread, at the pace of the network and not of its reader."""

    def __init__(self, folder: CacheFolder, entry: Entry, gaps: list[range]) -> None:
        """The caller holds the folder's lock."""
        self.blocks = range(gaps[0].start, gaps[-1].stop)
        self.progress: SimpleQueue[bool] = SimpleQueue()
        """True after each write, and False at the end."""
        self.closed_at: float | None = None
        self._folder, self._gaps = folder, gaps
        self._failure: Exception | None = None
        with ExitStack() as stack:
            self._entry = stack.enter_context(closing(entry.opened_again()))
            if claim := entry.claim(self.blocks):
                stack.callback(claim.release)
            self._held = stack.pop_all()

    def start(self, remote: RemoteFile, check_version: Callable[[], None]) -> None:
        arguments = remote, check_version
        threading.Thread(
            None, self._run, "webdataset_builder_cache", arguments, daemon=True
        ).start()

    def raise_failure(self) -> None:
        if self._failure:
            raise self._failure

    def _run(self, remote: RemoteFile, check_version: Callable[[], None]) -> None:
        try:
            with self._held:
                self._fill(remote, check_version)
        except Exception as error:
            self._failure = error
        self.progress.put(False)
        finish(self._folder, self._entry.path)

    def _fill(self, remote: RemoteFile, check_version: Callable[[], None]) -> None:
        entry, writes = self._entry, [run for gap in self._gaps for run in _writes(gap)]
        ranges = [(w.start * BLOCK_SIZE, min(entry.size, w.stop * BLOCK_SIZE)) for w in writes]
        with closing(remote.read_ranges(ranges, is_wanted=self._is_wanted)) as fetched:
            for blocks, data in zip(writes, fetched, strict=True):
                check_version()
                # From where another download has been, this one would only repeat its work.
                is_overtaken = entry.has_block(blocks[-1])
                entry.write(blocks, data.data)
                self.progress.put(True)
                if is_overtaken or not self._is_wanted():
                    return

    def _is_wanted(self) -> bool:
        if self.closed_at is None:
            return True
        return time.time() - max(self.closed_at, last_use(self._entry.path) or 0) < LINGER


def _writes(gap: range) -> Iterator[range]:
    """Small ones first, for the sake of the first row."""
    start = gap.start
    while start < gap.stop:
        stop = start + min(1 + (start - gap.start) // 8, MOST_BLOCKS_PER_WRITE)
        yield range(start, min(stop, gap.stop))
        start = stop
