"""The shard cache's folder: its layout, its limit, and what makes way.

Version 1 keeps each version of a file in `webdataset-shards-v1/ADDRESS-TAG-SIZE/`, where the
address and the tag are digests:

    used               empty: it reserves the room, and bears the time of the last use
    whole              the file, once all of it has arrived
    partial, blocks    until then: the file with holes, and a byte for each block, 1 if it is there
    FIRST-STOP.claim   locked by the process that is fetching these blocks

Files are made, renamed and deleted only under the lock `webdataset-shards-v1/lock`. All locks are
the operating system's, and end with their process.
"""

import errno
import hashlib
import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

from .._errors import public_url
from .._options import Options, parse_size
from .source import Stat

FOLDER = "webdataset-shards-v1"
# Seconds without use after which a shard makes way for another.
LONG_UNUSED = 24 * 3600
# Seconds for which a shard that found no room is not offered again, since that lists the folder.
REFUSAL = 60
LOCK_TIMEOUT = 30

_ENTRY = re.compile(r"[0-9a-f]{32}-[0-9a-f]{16}-\d+")
_OWN_FILE = re.compile(r"used|whole|partial|blocks|\d+-\d+\.claim")
# What differs between two addresses of one file: a password, a signature, a revision on the Hub.
_PASSWORD = r"(?<=://)[^/@]*@"
_SIGNATURE = (
    r"(?<=[?&])(x-amz-[^=]*|x-goog-[^=]*|signature|expires|policy|key-pair-id"
    r"|sig|s[etpvr]|spr|sk[etsv]|sk[ot]id)=[^&]*"  # The second line is Azure's.
)


class CacheFolder:
    def __init__(self, path: str | os.PathLike[str], limit: int | None) -> None:
        self.path, self._limit = Path(path).expanduser().absolute() / FOLDER, limit
        self.is_writable = True
        self._has_warned_of_host = False
        self._job_start = time.time()
        self._trimmed_by: int | None = None
        self._refused_until: dict[Path, float] = {}

    @staticmethod
    def of(options: Options) -> "CacheFolder | None":
        folder, size = options.shard_cache, options.shard_cache_size
        return CacheFolder(folder, parse_size(size) if size else None) if folder else None

    def can_keep(self, url: str, version: Stat) -> bool:
        """Without a size no room can be reserved, and without a tag no change would show."""
        if not (all(version) or self._has_warned_of_host):
            self._has_warned_of_host = True
            warnings.warn(
                f"The shard cache cannot keep {public_url(url)!r} and files like it: its host "
                "must state a length, and an ETag or Last-Modified.",
                stacklevel=2,
            )
        return all(version)

    def entry(self, url: str, version: Stat) -> Path:
        address = re.sub(r"@[^/]+", "", url, count=1) if url.startswith("hf://") else url
        address = re.sub(f"{_PASSWORD}|{_SIGNATURE}", "", address, flags=re.IGNORECASE)
        return self.path / f"{_digest(address)[:32]}-{_digest(version.tag)[:16]}-{version.size}"

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            lock = FileLock(self.path / "lock").acquire(LOCK_TIMEOUT, poll_interval=0.002)
        except NotImplementedError:
            raise OSError(errno.ENOLCK, "its file system has no locks") from None
        with lock:
            yield

    def may_admit(self, entry: Path) -> bool:
        return self.is_writable and self._refused_until.get(entry, 0) < time.time()

    def admit(self, entry: Path) -> bool:
        """Reserves room for the whole file, if there is any. The caller holds the lock.

        Shards in use do not make way: an epoch that is larger than the cache would push each one
        out just before it is read again.
        """
        if (entry / "used").exists():
            return True
        address = entry.name.partition("-")[0]
        others = [e for e in self._entries() if not (e.name.startswith(address) and remove(e))]
        if self._limit is not None:
            unused_since = min(time.time() - LONG_UNUSED, self._job_start)
            if not _shrink(others, self._limit - size_of(entry), unused_since):
                self._refused_until[entry] = time.time() + REFUSAL
                return False
        entry.mkdir(exist_ok=True)
        (entry / "used").touch()
        return True

    def trim(self) -> None:
        """Brings a folder that was filled under a higher limit down to this one."""
        if self._limit is not None and self._trimmed_by != os.getpid():
            self._trimmed_by = os.getpid()
            with suppress(OSError), self.locked():
                _shrink(self._entries(), self._limit, float("inf"))

    def stop_writing(self, entry: Path, error: OSError) -> None:
        """Also gives back the room of the unfinished entry, since the disk is probably full."""
        with suppress(OSError), self.locked():
            if not (entry / "whole").exists():
                remove(entry)
        was_writable, self.is_writable = self.is_writable, False
        if was_writable:
            cause = error.strerror or type(error).__name__
            warnings.warn(
                f"Cannot write to the shard cache {str(self.path.parent)!r} ({cause}). Shards that "
                "it does not hold are streamed without it. Make room, or set `shard_cache_size`.",
                stacklevel=2,
            )

    def _entries(self) -> list[Path]:
        return [self.path / name for name in os.listdir(self.path) if _ENTRY.fullmatch(name)]


def size_of(entry: Path) -> int:
    return int(entry.name.rpartition("-")[2])


def remove(entry: Path) -> bool:
    """Whether the room is free. Open files stay readable, or on Windows refuse to be deleted."""
    try:
        names = filter(_OWN_FILE.fullmatch, os.listdir(entry))
        for name in sorted(names, key="used".__eq__):  # The reservation goes last.
            (entry / name).unlink()
    except OSError:
        return False
    with suppress(OSError):  # It may hold a file that is not ours.
        entry.rmdir()
    return True


def last_use(entry: Path) -> float | None:
    """None for an entry that has been removed."""
    with suppress(OSError):
        return (entry / "used").stat().st_mtime
    return None


def _shrink(entries: list[Path], size: int, unused_since: float) -> bool:
    """Removes the least recently used entries, but only if those that are old enough suffice."""
    if sum(map(size_of, entries)) <= size:
        return True
    uses = sorted((used, entry) for entry in entries if (used := last_use(entry)) is not None)
    excess = sum(size_of(entry) for _, entry in uses) - size
    unused = [entry for used, entry in uses if used < unused_since]
    if sum(map(size_of, unused)) < excess:
        return False
    for entry in unused:
        if excess > 0 and remove(entry):
            excess -= size_of(entry)
    return excess <= 0


def _digest(text: str | None) -> str:
    return hashlib.sha256(str(text).encode(errors="surrogateescape")).hexdigest()
