"""Gets the next shards ready while the present one is read."""

from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait

from .._index.indexes import Indexes
from .._index.shard import Shard
from .._storage.source import Pieces, Source
from .._storage.storage import CurrentSources, Storage

# The next shards are opened when less than this is left of the present one.
LEAD = 32 << 20
# Leaving a loop waits for a scan that is under way.
LARGEST_SCANNED = 1 << 30


class Lookahead:
    def __init__(self, storage: Storage, indexes: Indexes, has_thread: bool) -> None:
        self.upcoming: Sequence[Shard] = ()
        """The shards that may be made ready."""
        self.sources = CurrentSources(storage)
        self._indexes, self._has_thread = indexes, has_thread
        self._opened: dict[str, Pieces] = {}
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="webdataset_builder")
        self._scan: Future[object] | None = None

    def close(self) -> None:
        self._pool.shutdown()
        self.sources.close()
        while self._opened:
            self._opened.popitem()[1].close()

    def opened(self, url: str) -> Pieces | None:
        """Hands over the download of a shard, if one was started."""
        return self._opened.pop(url, None)

    def open_next(self, source: Source, position: int, read_ahead: int) -> None:
        """Starts downloads, if reading has reached a `position` near the end of `source`."""
        size = source.stat().size or LEAD
        if size - position >= LEAD:
            return
        for shard in self.upcoming[: max(1, LEAD // size)]:
            if shard.has_index or shard.copy or shard.landmarks:
                return
            if shard.url not in self._opened:
                following = self.sources.source(shard.url)
                if following.seeks_freely:
                    return
                self._opened[shard.url] = following.open(0, read_ahead)

    def scan_next(self) -> None:
        """The scan leaves its index in `Indexes`. If it fails, the reader's own scan will too."""

        def scan(shard: Shard, source: Source) -> object:
            is_quick = source.seeks_freely and (source.stat().size or 0) <= LARGEST_SCANNED
            return is_quick and self._indexes.get(shard, source)

        if self._has_thread and self.upcoming and not self._scan:
            shard = self.upcoming[0]
            self._scan = self._pool.submit(scan, shard, self.sources.source(shard.url))

    def finish_scan(self) -> None:
        if self._scan:
            wait([self._scan])
        self._scan = None
