"""Chooses how to read a shard, and gives the wanted samples of it in parts."""

import tempfile
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing, contextmanager
from dataclasses import dataclass
from itertools import islice

from .._errors import DamagedShardError, TransferError
from .._storage.local import LocalFile
from .._storage.remote import Download, RemoteFile
from .._storage.source import Pieces, Source
from .._storage.storage import Storage
from .index import Index
from .indexed import indexed_parts
from .indexes import Indexes
from .part import Part, Position, Shard
from .reading import Reading
from .sequential import NeedsRandomAccess, sequential_parts
from .tar_stream import TarStream

# The next shards are opened when less than this is left of the present one.
LEAD = 32 << 20
# Leaving a loop waits for a scan that is under way.
LARGEST_SCANNED_AHEAD = 1 << 30


@dataclass
class ShardReader:
    """Serves one pass over some shards."""

    storage: Storage
    indexes: Indexes
    reading: Reading
    most_opened_ahead: int
    scans_ahead: bool

    def __post_init__(self) -> None:
        self._opened: deque[Download] = deque()
        # Enough to keep the link busy while a part is parsed and its rows are handed out.
        self._read_ahead = self.reading.part_size * (2 if self.most_opened_ahead > 1 else 1)
        self._scanner = ThreadPoolExecutor(1, thread_name_prefix="webdataset_builder")
        self._scan: Future[Index | None] | None = None

    def close(self) -> None:
        self._scanner.shutdown()
        while self._opened:
            self._opened.pop().close()

    def parts(
        self, shard: Shard, source: Source, start: Position, stop: int, upcoming: Sequence[Shard]
    ) -> Generator[Part, None, None]:
        """The parts from `start` on. Parts may hold samples before `start`, and from `stop` on."""
        if self._scan:
            wait([self._scan])  # It leaves its index with `indexes`, and its error to come again.
        index = self.indexes.get(shard, source) if start.offset is None else None
        self._scan = None
        number = start.sample
        try:
            if index and not index.listing.compressed:
                parts = indexed_parts(source, index, range(number, stop), self.reading)
            else:
                parts = self._sequential(source, start, upcoming)
            with closing(parts):
                for part in parts:
                    number = max(number, part.first + len(part))
                    yield part
                    if self.scans_ahead and upcoming and part.following and not self._scan:
                        self._scan_ahead(upcoming[0])
        except NeedsRandomAccess:
            yield from self._spooled(source, range(number, stop))

    def _sequential(
        self, source: Source, start: Position, upcoming: Sequence[Shard]
    ) -> Generator[Part, None, None]:
        offset = start.offset or 0
        pieces: Pieces
        if isinstance(source, RemoteFile):
            pieces = (
                self._opened.popleft() if self._opened else source.open(offset, self._read_ahead)
            )
        else:
            pieces = source.open(offset)
        with self._tar_stream(source, pieces, offset) as stream:
            if isinstance(pieces, Download):
                stream.on_progress = lambda: self._open_ahead(source, pieces.position, upcoming)
            first = start.sample if offset else 0
            yield from sequential_parts(source.url, stream, first, self.reading)

    @contextmanager
    def _tar_stream(self, source: Source, pieces: Pieces, offset: int) -> Iterator[TarStream]:
        """What may be the network's doing is never passed on as damage, which can be skipped."""
        key_rule = self.reading.selection.options.key_rule
        try:
            with closing(TarStream(source, pieces, offset, key_rule)) as stream:
                yield stream
        except DamagedShardError as error:
            if isinstance(pieces, Download) and pieces.has_unproven_end:
                raise TransferError(
                    f"{error.cause}; the host states no length, so the connection may have "
                    "dropped there",
                    "Serve the shard with a Content-Length, or check a local copy of it",
                    offset=error.offset,
                ) from None
            raise

    def _open_ahead(self, source: Source, position: int, upcoming: Sequence[Shard]) -> None:
        size = source.stat().size or LEAD
        count = min(self.most_opened_ahead, max(1, LEAD // size)) if size - position < LEAD else 0
        for shard in islice(upcoming, len(self._opened), max(count, len(self._opened))):
            following = self.storage.source(shard.url)
            if not isinstance(following, RemoteFile) or shard.sidecar or shard.keeps_index:
                return
            self._opened.append(following.open(0, self._read_ahead))

    def _scan_ahead(self, shard: Shard) -> None:
        def scan() -> Index | None:
            source = self.storage.source(shard.url)
            is_quick = source.is_local and (source.stat().size or 0) <= LARGEST_SCANNED_AHEAD
            return self.indexes.get(shard, source) if is_quick else None

        self._scan = self._scanner.submit(scan)

    def _spooled(self, source: Source, wanted: range) -> Generator[Part, None, None]:
        with (
            self._tar_stream(source, source.open(), 0) as stream,
            tempfile.NamedTemporaryFile(suffix=".tar") as file,
        ):
            file.writelines(iter(stream.read, b""))
            file.flush()
            copy = LocalFile(file.name)
            try:
                for part in indexed_parts(copy, self.indexes.rescan(copy), wanted, self.reading):
                    yield part.unseekable()
            except DamagedShardError:
                if not stream.damage:
                    raise
            if stream.damage:
                raise stream.damage
