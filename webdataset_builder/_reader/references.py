"""References: media that stay in their shards, under paths that any fsspec user can open.

Version 1 is `wdsref://v1/<offset>+<size>/<stamp>/<shard>/<member>`. The shard's URL and the
member's name are percent-encoded. The stamp is a digest of the shard's size and its ETag or time.
"""

import hashlib
import io
import re
from functools import lru_cache
from typing import IO, Any, NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
import pyarrow.compute as pc
from fsspec import AbstractFileSystem

from .._errors import ShardError, public_url
from .._storage.access import Access
from .._storage.local import LocalFile
from .._storage.source import Source, SpanFile
from .._storage.storage import Storage, is_local
from .._tar.header import checked_size
from .._tar.members import BLOCK, Members, names_text
from .._tar.spans import Bytes

SCHEME = "wdsref://"
FILE_BUFFER = 1 << 20

_PATH = re.compile(r"(?:wdsref://)?v1/(\d+)\+(\d+)/(\w+)/([^/]+)/(.+)", re.DOTALL)

# References hold no secrets. A load leaves the full URLs and the credentials here, by public URL.
grants: dict[str, tuple[str, Access]] = {}


def references_to(source: Source, members: Members) -> pa.StringArray:
    names = names_text(members.names)
    if pc.match_substring_regex(names, r"[^\w./~-]").true_count:
        names = pa.array([quote(name) for name in names.to_pylist()], pa.string())
    shard = f"/{_stamp(source)}/{quote(public_url(source.url), safe='')}/"
    offsets, sizes = (pa.array(n).cast(pa.string()) for n in (members.offset, members.size))
    return pc.binary_join_element_wise(f"{SCHEME}v1/", offsets, "+", sizes, shard, names, "")


class Reference(NamedTuple):
    shard: str
    member: str
    offset: int
    size: int
    stamp: str

    @staticmethod
    def parse(path: str) -> "Reference":
        match = _PATH.fullmatch(path)
        if not match:
            raise ShardError(f"{path!r} is not a known form of reference", "Upgrade this package")
        offset, size, stamp, shard, member = match.groups()
        return Reference(unquote(shard), unquote(member), int(offset), int(size), stamp)

    def read(self) -> bytes:
        return self._checked(self._shard_file(), self.size)[BLOCK:].tobytes()

    def open(self) -> IO[bytes]:
        source = self._shard_file()
        self._checked(source, 0)
        return io.BufferedReader(SpanFile(source.read, self.offset, self.size), FILE_BUFFER)

    def _shard_file(self) -> Source:
        if is_local(self.shard):
            return LocalFile(self.shard, use_mmap=False)
        url, access = grants.get(self.shard, (self.shard, _ANONYMOUS))
        return _storage(access, self.stamp).source(url)

    def _checked(self, source: Source, size: int) -> Bytes:
        """The member's header and `size` bytes of its data, once the shard proves unchanged."""
        try:
            data = source.read(self.offset - BLOCK, self.offset + size)
            is_whole = len(data) == BLOCK + size
            # A header says 0 where the size is too large for it and stands in a PAX record.
            has_header = checked_size(data[:BLOCK].tobytes()) in (self.size, 0)
            if not (is_whole and has_header and _stamp(source) == self.stamp):
                cause = "the shard has changed since this reference to it was made"
                raise ShardError(cause, "Load the dataset again, to make new references")
        except ShardError as error:
            error.member, error.offset = self.member, self.offset
            raise error.in_shard(self.shard) from None
        return data


class ReferenceFileSystem(AbstractFileSystem):
    protocol = "wdsref"

    def _open(self, path: str, mode: str = "rb", **_: Any) -> IO[bytes]:
        if mode != "rb":
            raise io.UnsupportedOperation("references can only be read")
        return Reference.parse(path).open()

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return {"name": path, "size": Reference.parse(path).size, "type": "file"}


_ANONYMOUS = Access()


@lru_cache(maxsize=4096)
def _storage(access: Access, stamp: str) -> Storage:
    """One for each version of a shard, since a `Storage` holds a file to what it first saw."""
    return Storage(access)


def _stamp(source: Source) -> str:
    return hashlib.sha256(repr(tuple(source.stat())).encode()).hexdigest()[:16]
