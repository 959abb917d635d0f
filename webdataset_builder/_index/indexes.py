"""Gets a shard's index: from its sidecar, from the cache, or by scanning it."""

from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from .._errors import AccessError, MissingShardError, ShardError, logger, public_url
from .._storage.identity import stored_path
from .._storage.local import turn_at, write_atomically
from .._storage.source import Source
from .._storage.storage import Storage
from .._subset.judge import VERDICT_VERSION
from .._tar.index_formats import (
    KEPT_INDEX_VERSION,
    REINDEX,
    Listing,
    is_dali_index,
    read_dali_index,
    read_kept_index,
    write_kept_index,
)
from .._tar.samples import Naming
from .index import Index, Stored, agrees, stale
from .scan import can_hop_through, is_compressed, scan, try_scan_copy
from .shard import Shard

SMALL_INDEX = 16 << 20
MOST_HELD, MOST_HELD_MEMBERS = 64, 500_000


class Indexes:
    def __init__(self, storage: Storage, naming: Naming, cache_dir: str, needs_keys: bool) -> None:
        """With `needs_keys`, a sidecar that has no names is of no use."""
        self._storage, self._naming, self._cache_dir = storage, naming, cache_dir
        self._needs_keys = needs_keys or naming.key_rule != "first_dot"
        # An index that one lane holds serves all lanes. The latest scan is held here, so that the
        # first pass need not scan again the shard that inference has scanned.
        self._in_use: WeakValueDictionary[object, Index] = WeakValueDictionary()
        self._latest: Index | None = None
        # Counting scans shards just before they are read. Holding those indexes saves checking
        # them against the headers, as one that is read back from the cache must be.
        self._counted: list[Index] = []
        # Where a shard has no tag, only an index that this load has made is known to be of it.
        self._made: set[Path] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        arguments = self._storage, self._naming, self._cache_dir, self._needs_keys
        return Indexes, arguments, {"_made": self._made}

    def get(self, shard: Shard, source: Source, is_read_whole: bool = False) -> Index | None:
        """None for a shard that has no index and is not worth a scan of its own."""
        # Where headers are free to read, scanning all of them is quicker than checking an index.
        scans = is_read_whole and shard.is_sidecar_optional and can_hop_through(source)
        key: object = shard.url, shard.sidecar
        if (
            shard.sidecar
            and not scans
            and (index := self._in_use.get(key) or self.from_sidecar(shard))
        ):
            self._in_use[key] = self._latest = index
            return index
        if shard.keeps_index and not scans:
            return self.kept(source)
        key = shard.url, source.seeks_freely and source.stat()
        index = self._in_use.get(key)
        if index is None and can_hop_through(source):
            index = self._in_use[key] = scan(source, self._naming)
        self._latest = index
        return index

    def kept(self, source: Source, copies: ExitStack | None = None) -> Index:
        """From the cache, or else by a scan that is then kept there.

        With `copies`, a scan leaves a copy of the shard for as long as that stack lasts.
        """
        path = self.kept_path(source)
        index = self._in_use.get(path) or self.from_cache(source)
        if index is None:
            with turn_at(path):
                index = self.from_cache(source) or self._scanned(source, path, copies)
        self._in_use[path] = self._latest = index
        return index

    def _scanned(self, source: Source, path: Path, copies: ExitStack | None) -> Index:
        index = self._in_use.get((source.url, source.seeks_freely and source.stat()))
        if copies is not None and not can_hop_through(source):
            index = try_scan_copy(copies, source, self._naming)
        index = _keep(path, source, index or scan(source, self._naming))
        if not source.stat().tag:
            self._made.add(path)
        held = sum(len(each.listing.members) for each in (*self._counted, index))
        if held <= MOST_HELD_MEMBERS and len(self._counted) < MOST_HELD:
            self._counted.append(index)
        return index

    def kept_path(self, source: Source) -> Path:
        folder = Path(self._cache_dir, "webdataset_indexes", f"v{KEPT_INDEX_VERSION}")
        return stored_path(source, lambda name: folder / f"{name}.arrow")

    def verdict_path(self, source: Source, digest: str) -> Path:
        """Beside the kept indexes, one folder for each shard."""
        folder = Path(self._cache_dir, "webdataset_subsets", f"v{VERDICT_VERSION}")
        return stored_path(source, folder.joinpath) / f"{digest}.json.z"

    def from_sidecar(self, shard: Shard) -> Index | None:
        if shard.sidecar is None:
            return None
        try:
            data = self._storage.source(shard.sidecar).read(0, SMALL_INDEX + 1).tobytes()
        except (MissingShardError, AccessError):
            if shard.is_sidecar_optional:
                return None
            raise
        if shard.is_sidecar_optional and not is_dali_index(data):
            return None  # Energon has a format of its own under the same name.
        try:
            listing = read_dali_index(self._whole(shard, data))
        except ShardError as error:
            error.cause += f" ({public_url(shard.sidecar)!r})"
            raise error.in_shard(shard.url) from None
        if self._needs_keys and not listing.named:
            return None
        correction = partial(_rescan_and_judge, self._naming, shard.sidecar, listing)
        return Index(listing, self._naming, Stored(shard.sidecar, correction))

    def _whole(self, shard: Shard, head: bytes) -> bytes:
        """An index spends fewer bytes on a member than the 512 of its header in the shard."""
        if len(head) <= SMALL_INDEX or not is_dali_index(head):
            return head
        index, size = self._storage.source(shard.sidecar or ""), SMALL_INDEX
        size = max(size, self._storage.source(shard.url).stat().size or 0)
        if (index.stat().size or 0) > size:
            raise ShardError("its index is past the limit: larger than the shard itself", REINDEX)
        return index.read(0, size).tobytes()

    def from_cache(self, source: Source) -> Index | None:
        path = self.kept_path(source)
        if not (source.stat().tag or path in self._made):
            return None
        try:
            listing = read_kept_index(path.read_bytes())
        except OSError:
            return None
        stored = Stored(str(path), partial(_rescan_and_keep, self._naming, path))
        return listing and Index(listing, self._naming, stored)


def _rescan_and_keep(naming: Naming, path: Path, source: Source) -> Index:
    return _keep(path, source, scan(source, naming))


def _keep(path: Path, source: Source, index: Index) -> Index:
    try:
        if index.damage:
            path.unlink(missing_ok=True)
        else:
            with write_atomically(path) as file:
                file.write(write_kept_index(index.listing))
    except OSError as error:
        logger.warning("Cannot keep the index of %r: %s", public_url(source.url), error)
    return index


def _rescan_and_judge(naming: Naming, sidecar: str, listing: Listing, source: Source) -> Index:
    """Raises if the sidecar is wrong, but not if the shard is damaged or only has links."""
    if is_compressed(source):
        raise stale(sidecar, "the shard is compressed, and only a plain tar can have an index")
    index = scan(source, naming)
    if not agrees(listing, index):
        raise stale(sidecar)
    return index
