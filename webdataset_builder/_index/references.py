"""References: media that stay in their shards, under paths that any fsspec user can open.

Version 1 is `wdsref://v1/<offset>+<size>[L]/<stamp>/<shard>/<member>`. The shard's `storable_url`
and the member's name are percent-encoded. The stamp is a digest of the shard's size and its ETag or
time. `L` marks a link: the bytes lie under another member's header.
"""

import hashlib
import io
import re
from functools import lru_cache
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from fsspec import AbstractFileSystem

from .._errors import SampleError, ShardError, public_url
from .._options import LARGEST_MEMBER
from .._storage.access import Access
from .._storage.identity import storable_url
from .._storage.source import RangeFile, Source, Stat
from .._storage.storage import Storage
from .._storage.volumes import Volume, joined_url, volumes_of
from .._tar.buffers import Bytes
from .._tar.header import checked_size, header_name
from .._tar.members import BLOCK, Members, names_text
from .._threads import PARALLEL_REQUESTS, ordered_map

SCHEME = "wdsref://"
FILE_BUFFER = 1 << 20

_PATH = re.compile(r"(?:wdsref://)?v1/(\d+)\+(\d+)(L?)/(\w+)/([^/]+)/(.+)", re.DOTALL)

# References hold no secrets. A load leaves the full URLs and the credentials here, by public URL.
grants: dict[str, tuple[str, Access]] = {}


def references_to(source: Source, members: Members) -> pa.StringArray:
    names = names_text(members.names)
    if pc.match_substring_regex(names, r"[^\w./~-]").true_count:
        names = pa.array([quote(name) for name in names.to_pylist()], pa.string())
    shard = f"/{_stamp(source.stat())}/{quote(storable_url(source.url), safe='')}/"
    offsets, sizes = (pa.array(n).cast(pa.string()) for n in (members.offset, members.size))
    marks = (
        pc.if_else(np.isin(members.start, list(members.links)), "L", "") if members.links else ""
    )
    return pc.binary_join_element_wise(f"{SCHEME}v1/", offsets, "+", sizes, marks, shard, names, "")


def embedded(media: pa.StructArray) -> pa.StructArray:
    """Media values with the bytes and the name of the member in place of each reference."""
    if not pc.starts_with(media.field("path"), SCHEME).true_count:
        return media

    def embed(value: dict[str, Any] | None) -> dict[str, Any] | None:
        if not value or value["bytes"] is not None or not (value["path"] or "").startswith(SCHEME):
            return value
        reference = Reference.parse(value["path"])
        return {"bytes": reference.read(), "path": reference.member}

    return pa.array(list(ordered_map(embed, media.to_pylist(), PARALLEL_REQUESTS // 2)), media.type)


class Reference(NamedTuple):
    shard: str
    member: str
    offset: int
    size: int
    stamp: str
    is_link: bool

    @staticmethod
    def parse(path: str) -> "Reference":
        match = _PATH.fullmatch(path)
        if not match:
            raise ShardError(f"{path!r} is not a known form of reference", "Upgrade this package")
        offset, size, link, stamp, shard, member = match.groups()
        return Reference(unquote(shard), unquote(member), int(offset), int(size), stamp, bool(link))

    def read(self) -> bytes:
        if self.size > LARGEST_MEMBER:
            raise SampleError(
                f"the member has {self.size} bytes, too many to embed or to read whole",
                "Leave its row out, or open its path with `fsspec.open`",
                shard=self.shard,
                member=self.member,
                offset=self.offset,
            )
        return self._checked(self._shard_file(), self.size)[BLOCK:].tobytes()

    def open(self) -> IO[bytes]:
        source = self._shard_file()
        self._checked(source, 0)
        return io.BufferedReader(RangeFile(source.read, self.offset, self.size), FILE_BUFFER)

    def _shard_file(self) -> Source:
        url, access = _grant(self.shard)
        return _storage(access, self.stamp).source(url)

    def _checked(self, source: Source, size: int) -> Bytes:
        """The member's header and `size` bytes of its data, once the shard proves unchanged."""
        try:
            data = source.read(self.offset - BLOCK, self.offset + size)
            is_same = len(data) == BLOCK + size and source.answers_to(self._has_stamp_of)
            if not (is_same and self._is_own(data[:BLOCK].tobytes(), source)):
                cause = "the shard has changed since this reference to it was made"
                raise ShardError(cause, "Load the dataset again, to make new references")
        except ShardError as error:
            error.member, error.offset = self.member, self.offset
            raise error.in_shard(self.shard) from None
        return data

    def _has_stamp_of(self, stat: Stat) -> bool:
        return _stamp(stat) == self.stamp

    def _is_own(self, header: bytes, source: Source) -> bool:
        """Catches a shard that was replaced by one of the same size and time."""
        # A header says 0 where the size is too large for it and stands in a PAX record.
        if checked_size(header) not in (self.size, 0):
            return False
        name = self.member.encode()
        # Writers shorten long names and mangle others, each in its own way.
        is_comparable = name.isascii() and len(name) < 100 and b"\\" not in name
        if self.is_link or not is_comparable or header_name(header) == name:
            return True
        extended = source.read(max(0, self.offset - 3 * BLOCK), self.offset - BLOCK).tobytes()
        return b" path=%b\n" % name in extended


class ReferenceFileSystem(AbstractFileSystem):
    protocol = "wdsref"

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode != "rb":
            raise io.UnsupportedOperation("references can only be read")
        return Reference.parse(path).open()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": Reference.parse(path).size, "type": "file"}


_ANONYMOUS = Access()


def _grant(shard: str) -> tuple[str, Access]:
    """A load knows a cut archive only by its volumes, and may have other queries by now."""
    shard = shard if shard in grants else public_url(shard)
    granted = [grants[url] for url in volumes_of(shard) if url in grants]
    volumes = [volume for url, _ in granted if (volume := Volume.named(url))]
    if volumes and public_url(url := joined_url(volumes)) == shard:
        return url, granted[0][1]
    return grants.get(shard, (shard, _ANONYMOUS))


@lru_cache(maxsize=4096)
def _storage(access: Access, stamp: str) -> Storage:
    """One for each version of a shard, since a `Storage` holds a file to what it first saw."""
    return Storage(access)


def _stamp(stat: Stat) -> str:
    return hashlib.sha256(repr(tuple(stat)).encode()).hexdigest()[:16]
