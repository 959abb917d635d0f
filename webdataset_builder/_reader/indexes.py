"""Gets a shard's index: from its sidecar, from the cache, or by scanning it."""

import hashlib
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import pyarrow as pa
from filelock import FileLock

from .._errors import AccessError, MissingShardError, ShardError, logger, public_url
from .._options import Options
from .._storage.atomic import write_atomically
from .._storage.source import Source
from .._storage.storage import Storage
from .._tar.index_formats import (
    KEPT_INDEX_VERSION,
    is_dali_index,
    read_dali_index,
    read_kept_index,
    write_kept_index,
)
from .index import Index
from .part import Shard
from .scan import is_plain_local_tar, scan, scan_plain


class Indexes:
    def __init__(self, storage: Storage, options: Options, cache_dir: str) -> None:
        self._storage, self._options, self._cache_dir = storage, options, cache_dir
        # Lanes share a shard's index while they live, and the first pass takes over inference's.
        self._live: WeakValueDictionary[object, Index] = WeakValueDictionary()
        self._latest: Index | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Indexes, (self._storage, self._options, self._cache_dir)

    def get(self, shard: Shard, source: Source) -> Index | None:
        """None for a shard that has no index and is not worth a scan of its own."""
        key = shard.url, shard.sidecar, shard.keeps_index, source.is_local and source.stat()
        index = self._live.get(key) or self.from_sidecar(shard)
        if index is None and shard.keeps_index:
            index = self._kept(source)
        elif index is None and is_plain_local_tar(source):
            listing, scanner = scan_plain(source)
            index = Index(listing, self._options, scanner)
        if index is not None:
            self._live[key] = self._latest = index
        return index

    def rescan(self, source: Source) -> Index:
        listing, scanner = scan(source, self._options.key_rule)
        return Index(listing, self._options, scanner)

    def kept_path(self, source: Source) -> Path:
        identity = repr((source.url, *source.stat())).encode()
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
        usable = listing.named or self._options.key_rule == "first_dot"
        return Index(listing, self._options) if usable else None

    def _kept(self, source: Source) -> Index:
        path = self.kept_path(source)
        with ExitStack() as stack:
            # The lock only saves work: of several ranks, one scans and the others wait for it.
            if not path.exists():
                with suppress(OSError):
                    stack.enter_context(FileLock(path.with_suffix(".lock")))
            with suppress(OSError, pa.ArrowException, StopIteration):
                return Index(read_kept_index(path.read_bytes()), self._options)
            index = self.rescan(source)
            if not index.damage:
                try:
                    with write_atomically(path) as file:
                        file.write(write_kept_index(index.listing))
                except OSError as error:
                    logger.warning("Cannot keep the index of %r: %s", public_url(source.url), error)
            return index
