"""Gets the next shards ready while the present one is read."""

from collections.abc import Sequence
from concurrent.futures import Future, wait
from contextlib import closing

from .._index.indexes import Indexes
from .._index.shard import Shard
from .._order.epoch import Span
from .._storage.source import Pieces, Source
from .._storage.storage import CurrentSources, Storage
from .._storage.tar_stream import TarStream
from .._threads import Pool
from .part import OpenShard

# The next shards are opened when less than this is left of the present one.
LEAD = 32 << 20


class Lookahead:
    def __init__(self, storage: Storage, indexes: Indexes, has_thread: bool) -> None:
        self.upcoming: Sequence[tuple[Shard, Span]] = ()
        """The spans that may be made ready."""
        self.sources = CurrentSources(storage)
        self._indexes, self._has_thread = indexes, has_thread
        self._downloads: dict[str, Pieces] = {}
        self._pool = Pool(1)
        self._scan: Future[object] | None = None

    def close(self) -> None:
        with self._pool, closing(self.sources):
            while self._downloads:
                self._downloads.popitem()[1].close()

    def stream(self, opened: OpenShard, offset: int) -> TarStream:
        """A pass over a shard, which near its end starts the downloads of the next ones."""
        source, started = opened.source, self._downloads
        pieces = started.pop(source.url, None) if not offset else None
        pieces = pieces or source.open(offset, opened.read_ahead)
        stream = TarStream(source, pieces, offset, opened.naming.key_rule)
        if not source.seeks_freely:
            stream.on_progress = lambda: self._download_next(opened, pieces.position)
        return stream

    def drop_download(self, url: str) -> None:
        if pieces := self._downloads.pop(url, None):
            pieces.close()

    def _download_next(self, opened: OpenShard, position: int) -> None:
        size = opened.source.stat().size or LEAD
        if size - position >= LEAD:
            return
        for shard, _ in self.upcoming[: max(1, LEAD // size)]:
            if shard.has_index or shard.index or shard.landmarks:
                return
            if shard.url not in self._downloads:
                following = self.sources.source(shard.url)
                if following.seeks_freely:
                    return
                self._downloads[shard.url] = following.open(0, opened.read_ahead)

    def scan_next(self) -> None:
        """The scan leaves its index in `Indexes`. If it fails, the reader's own scan will too."""

        def scan(shard: Shard, span: Span, source: Source) -> object:
            return source.seeks_freely and self._indexes.get(
                shard, source, shard.is_covered_by(span)
            )

        if self._has_thread and self.upcoming and not self._scan:
            shard, span = self.upcoming[0]
            self._scan = self._pool.submit(scan, shard, span, self.sources.source(shard.url))

    def finish_scan(self) -> None:
        if self._scan:
            wait([self._scan])
        self._scan = None
