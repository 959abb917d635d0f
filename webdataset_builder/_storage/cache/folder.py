"""The shard cache's folder: its entries, its limit, and what makes way.

Version 2 lies in `webdataset-shards-v2/`:

    ADDRESS/TAG-SIZE/   the entry for one version of a file; the address and the tag are digests
        data            the file, with holes where blocks are missing
        checksums       each block's CRC-32 in four bytes, little-endian; 0 for a missing block
        used            reserves the room, bears the time of the last use, and holds a digest of the
                        URL under which the entry was made
    taken               the bytes that all entries have reserved
    queue               a line for each entry, with its time of use then; the oldest is the last
    lock                held by whoever changes `taken` or `queue`, or makes or removes an entry
    fetching/           the locks of downloads

A block counts only if it matches its checksum. So a kill, a power cut, or a network file system
that reorders writes can only cost another download.
"""

import math
import os
import re
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import FileIO
from pathlib import Path

import numpy as np
from isal.isal_zlib import crc32
from numpy.typing import NDArray

from ..._errors import public_url
from ..._options import Options, parse_size
from ..._tar.buffers import Bytes
from ..._threads import check_stop
from ..identity import address_of, digest, name_in_shard_cache_v1, unsigned
from ..local import acquired, read_from, turn_at, write_atomically
from ..source import Stat

FOLDER, FOLDER_V1 = "webdataset-shards-v2", "webdataset-shards-v1"
BLOCK_SIZE = 1 << 16
# Seconds without use after which a shard makes way for another.
LONG_UNUSED = 24 * 3600
LOCK_TIMEOUT = 30
PAGE = 4096
# A tar ends with two blocks of zeros, and more of them up to a multiple of 10,240 bytes.
LONGEST_PADDING = 11 << 10

Checksums = NDArray[np.uint32]

_ENTRY = re.compile(r"webdataset-shards-v[12]/[0-9a-f]{32}[/-][0-9a-f]{16}-\d+")
_OWN_FILE = re.compile(r"used|data|checksums|whole|partial|blocks|\d+-\d+\.claim")


def checksums_of(data: Bytes) -> Checksums:
    blocks = (data.data[at : at + BLOCK_SIZE] for at in range(0, len(data), BLOCK_SIZE))
    return np.array([crc32(block) or 1 for block in blocks], "<u4")


class Entry:
    """No file stays open or mapped, so another process or machine may remove it at any time."""

    def __init__(self, path: Path) -> None:
        self.path, self.size = path, int(path.name.rpartition("-")[2])
        self.blocks = range(-(-self.size // BLOCK_SIZE))

    def bounds(self, blocks: range) -> tuple[int, int]:
        return blocks.start * BLOCK_SIZE, min(self.size, blocks.stop * BLOCK_SIZE)

    def checksums(self, blocks: range) -> Checksums:
        return self._read("checksums", 4 * blocks.start, 4 * blocks.stop).view("<u4")

    def data(self, blocks: range) -> Bytes:
        return self._read("data", *self.bounds(blocks))

    def write(self, first_block: int, data: Bytes) -> None:
        self._write("data", first_block * BLOCK_SIZE, data.data)
        self._write("checksums", 4 * first_block, checksums_of(data).data)

    def forget_damage(self) -> None:
        """Damage seldom keeps to one block, so all are checked."""
        for block in np.flatnonzero(stated := self.checksums(self.blocks)).tolist():
            check_stop()
            if checksums_of(self.data(range(block, block + 1)))[0] != stated[block]:
                self._write("checksums", 4 * block, memoryview(bytes(4)))

    def take_over(self, old: "Entry") -> None:
        """Upgrades an entry of version 1: `whole`, or `partial` with a byte a block in `blocks`.

        It had no checksums, so a page of zeros is taken for a hole, except at a whole file's end.
        """
        is_whole = (old.path / "whole").exists()
        present = old._read("blocks", 0, len(self.blocks)) | is_whole
        path = old.path / ("whole" if is_whole else "partial")
        size = path.stat().st_size
        path.replace(self.path / "data")
        for block in np.flatnonzero(present).tolist():
            check_stop()
            data, start = self.data(range(block, block + 1)), block * BLOCK_SIZE
            pages = np.arange(0, len(data), PAGE)
            is_padding = is_whole & (start + pages >= self.size - LONGEST_PADDING)
            if start + len(data) <= size and (np.maximum.reduceat(data, pages) | is_padding).all():
                self._write("checksums", 4 * block, checksums_of(data).data)

    def touch(self) -> None:
        with suppress(OSError):
            os.utime(self.path / "used")

    def last_use(self) -> float | None:
        """None for an entry that reserves no room."""
        with suppress(OSError):
            return (self.path / "used").stat().st_mtime
        return None

    def remove(self) -> bool:
        """Whether that has freed its room. On Windows, a file that is being read refuses."""
        try:
            for name in filter(_OWN_FILE.fullmatch, set(os.listdir(self.path)) - {"used"}):
                (self.path / name).unlink()
            (self.path / "used").unlink()
        except OSError:
            return False
        with suppress(OSError):  # Either may hold a file that is not ours.
            self.path.rmdir()
            self.path.parent.rmdir()
        return True

    def _read(self, name: str, start: int, stop: int) -> Bytes:
        """Gives zeros for whatever cannot be read, and the checksums refuse those."""
        data = np.empty(0, np.uint8)
        with suppress(OSError), FileIO(f"{self.path}/{name}") as file:
            data = read_from(file, start, stop - start)
        missing = stop - start - len(data)
        return np.append(data, np.zeros(missing, np.uint8)) if missing else data

    def _write(self, name: str, offset: int, data: memoryview) -> None:
        with open(f"{self.path}/{name}", "r+b") as file:
            file.seek(offset)
            file.write(data)


class CacheFolder:
    def __init__(self, path: str | os.PathLike[str], limit: int | None) -> None:
        self.path = Path(path).expanduser().absolute() / FOLDER
        self._limit = math.inf if limit is None else limit
        self._job_start = time.time()
        self._is_writable, self._is_trimmed, self._has_warned_of_host = True, False, False

    @staticmethod
    def of(options: Options) -> "CacheFolder | None":
        folder, size = options.shard_cache, options.shard_cache_size
        return CacheFolder(folder, parse_size(size) if size else None) if folder else None

    def lies_apart_from(self, path: str) -> bool:
        """Whether a local file is on another file system than the cache, such as a network's."""
        with suppress(OSError):
            nearest = next(filter(Path.exists, self.path.parents))
            return os.stat(path).st_dev != nearest.stat().st_dev
        return False

    def entry(self, url: str, version: Stat) -> Entry | None:
        """None without a size, for which no room can be reserved, or a tag, which shows changes."""
        if version.size is None or not version.tag:
            if not self._has_warned_of_host:
                self._has_warned_of_host = True
                warnings.warn(
                    f"The shard cache cannot hold {public_url(url)!r} and files like it: its host "
                    "must state a length, and an ETag or Last-Modified.",
                    stacklevel=2,
                )
            return None
        address, tag = digest(address_of(url))[:32], digest(version.tag)[:16]
        entry = Entry(self.path / address / f"{tag}-{version.size}")
        with suppress(OSError):
            if not self._is_trimmed and self._limit < math.inf:
                self._is_trimmed = True  # The folder may have been filled under a higher limit.
                with self._locked():
                    self._make_room(0, math.inf)
            if entry.last_use() is None and (name := name_in_shard_cache_v1(url, version)):
                self._upgrade(Entry(self.path.with_name(FOLDER_V1) / name), entry, url)
        return entry

    def admit(self, entry: Entry, url: str) -> bool:
        """Reserves room for the whole file, if there is any.

        Shards in use do not make way: an epoch that is larger than the cache would push each one
        out just before it is read again.
        """
        files = [entry.path / name for name in ("data", "checksums", "used")]
        if not self._is_writable or all(map(Path.exists, files)):
            return self._is_writable
        with self._locked():
            if entry.last_use() is None:
                # Other revisions on the Hub share the address, and are still there to be read.
                for used in list(entry.path.parent.glob("*/used")):
                    if used.read_bytes() == _mark(url):
                        self._remove(Entry(used.parent))
                unused_since = min(time.time() - LONG_UNUSED, self._job_start)
                if not self._make_room(entry.size, unused_since):
                    return False
            self._make(entry, url)
        return True

    def stop_writing(self, entry: Entry, error: OSError) -> None:
        """Also gives back the room of the unfinished entry, since the disk is probably full."""
        was_writable, self._is_writable = self._is_writable, False
        with suppress(OSError), self._locked():
            self._remove(entry)
        if was_writable:
            cause = error.strerror or type(error).__name__
            warnings.warn(
                f"Cannot write to the shard cache {str(self.path.parent)!r} ({cause}). Shards that "
                "it does not hold are streamed without it. Make room, or set `shard_cache_size`.",
                stacklevel=2,
            )

    @contextmanager
    def _locked(self) -> Iterator[None]:
        lock = acquired(self.path / "lock", LOCK_TIMEOUT)
        try:
            yield
        finally:
            lock.release()

    def _upgrade(self, old: Entry, entry: Entry, url: str) -> None:
        if old.last_use() is None:
            return
        with turn_at(self.path / "fetching" / old.path.name):
            if old.last_use() is not None:
                with self._locked():
                    self._make(entry, url)
                try:
                    entry.take_over(old)
                finally:
                    with self._locked():
                        self._remove(old)

    def _make(self, entry: Entry, url: str) -> None:
        """`taken` rises before an entry is made and falls after it is gone, in case of a kill."""
        if entry.last_use() is None:
            self._set_taken(self._taken() + entry.size)
            entry.path.mkdir(parents=True, exist_ok=True)
            (entry.path / "used").write_bytes(_mark(url))
        (entry.path / "data").touch()
        (entry.path / "checksums").touch()

    def _remove(self, entry: Entry) -> None:
        taken = self._taken()
        if entry.remove():
            self._set_taken(taken - entry.size)

    def _taken(self) -> int:
        with suppress(FileNotFoundError, ValueError):
            return int((self.path / "taken").read_bytes())
        return self._survey()

    def _set_taken(self, size: int) -> None:
        with write_atomically(self.path / "taken") as file:
            file.write(b"%d" % size)

    def _make_room(self, size: int, unused_since: float) -> bool:
        """Removes entries from the end of the queue. Only an empty queue costs a survey."""
        has_surveyed = False
        while size <= self._limit < self._taken() + size:
            with (self.path / "queue").open("a+b") as queue:
                end = queue.tell()
                queue.seek(max(0, end - 256))
                *_, line = b"", *queue.read().splitlines(keepends=True)
                then, _, name = line.decode(errors="replace").strip().partition(" ")
                if _ENTRY.fullmatch(name) and then.isdecimal():
                    entry = Entry(self.path.parent / name)
                    if (now := entry.last_use()) is not None and now < unused_since:
                        self._remove(entry)
                    elif now is not None and int(then) >= unused_since:
                        return False
                queue.truncate(end - len(line))
            if not line:
                if has_surveyed:
                    return False
                has_surveyed = True
                self._survey()
        return size <= self._limit

    def _survey(self) -> int:
        """Lists all entries, makes `queue` and `taken` anew, and gives the latter."""
        root, uses = self.path.parent, []
        for path in (*root.glob(f"{FOLDER_V1}/*"), *self.path.glob("*/*")):
            name = path.relative_to(root).as_posix()
            if _ENTRY.fullmatch(name) and (used := (entry := Entry(path)).last_use()) is not None:
                uses.append((used, name, entry.size))
        with write_atomically(self.path / "queue") as file:
            file.writelines(f"{used:.0f} {name}\n".encode() for used, name, _ in sorted(uses)[::-1])
        self._set_taken(taken := sum(size for *_, size in uses))
        return taken


def _mark(url: str) -> bytes:
    return digest(unsigned(url)).encode()
