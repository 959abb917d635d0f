"""Compressed shards and members, decompressed in bounded steps."""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lz4.frame
from isal import igzip_lib

from .._errors import damaged

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STEP = 1 << 20
TRAILER = 8
CUT_SHORT = "is cut short"

# Each format's magic, and a decompressor with the interface of `bz2.BZ2Decompressor`.
_FORMATS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (rb"\x1f\x8b", lambda: igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)),
    "bzip2": (rb"BZh[1-9]", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\x00|\x5d\x00\x00", lzma.LZMADecompressor),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", zstd.ZstdDecompressor),
    "lz4": (rb"\x04\x22\x4d\x18", lz4.frame.LZ4FrameDecompressor),
}
_FAILURES: Any = (
    igzip_lib.IsalError,
    OSError,
    lzma.LZMAError,
    zstd.ZstdError,
    RuntimeError,
    EOFError,
)


def compression_of(head: bytes) -> str | None:
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return next((name for name, (magic, _) in _FORMATS.items() if re.match(magic, head)), None)


def decompress(pieces: Iterable[bytes], compression: str) -> Iterator[bytes]:
    """All streams that follow one another. What precedes damage is yielded before it is raised."""
    decompressor: Any = None
    for data in _trailer_apart(pieces):
        while data or (decompressor and not decompressor.needs_input):
            if not decompressor:
                data = data.lstrip(b"\0")
                if not data:
                    break
                decompressor = _FORMATS[compression][1]()
            try:
                output, data = decompressor.decompress(data, STEP), b""
            except _FAILURES as error:
                raise damaged(f"the {compression} data is corrupt ({error})") from None
            if decompressor.eof:
                data, decompressor = decompressor.unused_data or b"", None
            if output:
                yield output
    if decompressor:
        raise damaged(f"the {compression} data {CUT_SHORT}")


def _trailer_apart(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """A call that fails on the final checksum returns nothing, so let it have little to return."""
    for piece in pieces:
        yield piece[:-TRAILER]
        yield piece[-TRAILER:]
