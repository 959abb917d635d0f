"""Gets a shard's index: from its sidecar, from the cache, or by scanning it."""

import hashlib
from functools import partial
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from .._errors import AccessError, MissingShardError, ShardError, logger, public_url
from .._options import Options
from .._storage.atomic import turn_at, write_atomically
from .._storage.source import Source, Stat
from .._storage.storage import Storage
from .._tar.index_formats import (
    KEPT_INDEX_VERSION,
    Listing,
    is_dali_index,
    read_dali_index,
    read_kept_index,
    write_kept_index,
)
from .checks import agrees
from .index import Index, Stored, stale
from .scan import can_hop_through, is_compressed, scan, scan_plain
from .shard import Shard
from .verdicts import VERDICT_VERSION

MOST_HELD, MOST_HELD_MEMBERS = 64, 500_000


class Indexes:
    def __init__(self, storage: Storage, options: Options, cache_dir: str) -> None:
        self._storage, self._options, self._cache_dir = storage, options, cache_dir
        # An index that one lane holds serves all lanes. The latest is held here, so that the
        # first pass need not scan again the shard that inference has scanned.
        self._live: WeakValueDictionary[object, Index] = WeakValueDictionary()
        self._latest: Index | None = None
        # Counting scans shards just before they are read. Holding those indexes saves checking
        # them against the headers, as one that is read back from the cache must be.
        self._planned: list[Index] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return Indexes, (self._storage, self._options, self._cache_dir)

    def under(self, options: Options) -> "Indexes":
        return Indexes(self._storage, options, self._cache_dir)

    def get(self, shard: Shard, source: Source) -> Index | None:
        """None for a shard that has no index and is not worth a scan of its own."""
        key = shard.url, shard.sidecar, shard.keeps_index, source.seeks_freely and source.stat()
        index = self._live.get(key) or self.from_sidecar(shard)
        if index is None and shard.keeps_index:
            index = self._kept(source, self._live.get((*key[:2], False, key[3])))
            held = sum(len(each.listing.members) for each in (*self._planned, index))
            if not index.stored and held <= MOST_HELD_MEMBERS and len(self._planned) < MOST_HELD:
                self._planned.append(index)
        elif index is None and can_hop_through(source):
            listing, scanner = scan_plain(source)
            index = Index(listing, self._options, scanner)
        if self._options.media == "reference" and (not index or index.listing.compressed):
            raise _no_places()
        if index is not None:
            self._live[key] = self._latest = index
        return index

    def rescan(self, source: Source) -> Index:
        return _rescan(self._options, source)

    def kept_path(self, source: Source) -> Path:
        return self._path(source.url, source.stat())

    def verdict_path(self, source: Source, digest: str) -> Path:
        """Beside the kept indexes, one folder for each shard."""
        folder = Path(self._cache_dir, "webdataset_subsets", f"v{VERDICT_VERSION}")
        return folder / self.kept_path(source).stem / f"{digest}.json.z"

    def _path(self, url: str, stat: Stat) -> Path:
        identity = repr((url, *stat)).encode()
        name = f"{hashlib.sha256(identity).hexdigest()}.arrow"
        return Path(self._cache_dir, "webdataset_indexes", f"v{KEPT_INDEX_VERSION}", name)

    def from_sidecar(self, shard: Shard) -> Index | None:
        if shard.sidecar is None:
            return None
        try:
            data = self._storage.source(shard.sidecar).read(0, None).tobytes()
        except (MissingShardError, AccessError):
            if shard.is_sidecar_optional:
                return None
            raise
        if shard.is_sidecar_optional and not is_dali_index(data):
            return None  # Energon has a format of its own under the same name.
        try:
            listing = read_dali_index(data)
        except ShardError as error:
            error.cause += f" ({public_url(shard.sidecar)!r})"
            raise error.in_shard(shard.url) from None
        options = self._options
        needs_names = options.key_rule != "first_dot" or options.filters or options.join
        stored = Stored(
            shard.sidecar, partial(_rescan_and_judge, self._options, shard.sidecar, listing)
        )
        return Index(listing, self._options, stored) if listing.named or not needs_names else None

    def from_cache(self, source: Source) -> Index | None:
        path = self.kept_path(source)
        if not path.exists() and path.parent.exists():
            path = self._path(source.url, source.former_stat())
        try:
            listing = read_kept_index(path.read_bytes())
        except OSError:
            return None
        stored = Stored(str(path), partial(_rescan_and_keep, self._options, path))
        return listing and Index(listing, self._options, stored)

    def _kept(self, source: Source, scanned: Index | None) -> Index:
        """`scanned` is an index of the shard that was made without being kept."""
        if index := self.from_cache(source):
            return index
        path = self.kept_path(source)
        if scanned:
            return _keep(path, source, scanned)
        with turn_at(path):
            if self._options.media == "reference" and is_compressed(source):
                raise _no_places()
            return self.from_cache(source) or _rescan_and_keep(self._options, path, source)


def _rescan(options: Options, source: Source) -> Index:
    listing, scanner = scan(source, options.key_rule)
    return Index(listing, options, scanner)


def _rescan_and_keep(options: Options, path: Path, source: Source) -> Index:
    return _keep(path, source, _rescan(options, source))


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


def _rescan_and_judge(options: Options, sidecar: str, listing: Listing, source: Source) -> Index:
    """Raises if the sidecar is wrong, but not if the shard is damaged or only has links."""
    if is_compressed(source):
        if options.media == "reference":
            raise _no_places()
        raise stale(sidecar, "the shard is compressed, and only a plain tar can have an index")
    index = _rescan(options, source)
    if not agrees(listing, index):
        raise stale(sidecar)
    return index


def _no_places() -> ShardError:
    return ShardError(
        "a compressed shard has no places for media='reference' to point at",
        "Decompress it, for example with `webdataset-builder convert`, or pass media='embed'",
    )
