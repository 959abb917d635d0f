"""Compressed shards and members, decompressed in bounded steps."""

import bz2
import lzma
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import lz4.frame
from isal import igzip_lib

from .._errors import CutCompressionError, damaged

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STEP = 1 << 20
TRAILER = 8
# Writers pad with zeros, and `echo` or an editor adds a line end. No format's magic starts so.
PADDING = b"\0\t\n\r "
GZIP_MAGIC = b"\x1f\x8b"
LONGEST_GZIP_HEADER = 1 << 20
# The flags of RFC 1952, which say what a gzip header holds after its first ten bytes.
FHCRC, FEXTRA, FNAME, FCOMMENT = 2, 4, 8, 16


class _GzipDecompressor:
    """Hands ISA-L each header in one piece, since it misreads many that arrive in several."""

    def __init__(self) -> None:
        self._isal = igzip_lib.IgzipDecompressor(igzip_lib.DECOMP_GZIP)
        self._header: bytearray | None = bytearray()

    def decompress(self, data: bytes, max_length: int) -> bytes:
        if self._header is not None:
            self._header += data
            if GZIP_MAGIC.startswith(self._header[:2]) and not _holds_gzip_header(self._header):
                if len(self._header) > LONGEST_GZIP_HEADER:
                    raise OSError(f"a header is longer than {LONGEST_GZIP_HEADER} bytes")
                return b""
            data, self._header = bytes(self._header), None
        return self._isal.decompress(data, max_length)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._isal, name)


def _holds_gzip_header(data: bytearray) -> bool:
    flags, end = int.from_bytes(data[3:4]), 10
    if flags & FEXTRA:
        end += 2 + int.from_bytes(data[10:12], "little")
    for flag in FNAME, FCOMMENT:
        if flags & flag and not (end := data.find(0, end) + 1):
            return False
    return len(data) >= end + (2 if flags & FHCRC else 0)


def _zstd_decompressor() -> Any:
    """By default zstd refuses a window above 128 MiB, such as that of `zstd --long=31`."""
    window = zstd.DecompressionParameter.window_log_max
    return zstd.ZstdDecompressor(options={window: window.bounds()[1]})


# Each format's magic, and a decompressor with the interface of `bz2.BZ2Decompressor`.
_FORMATS: dict[str, tuple[bytes, Callable[[], Any]]] = {
    "gzip": (GZIP_MAGIC, _GzipDecompressor),
    "bzip2": (rb"BZh[1-9]", bz2.BZ2Decompressor),
    "xz": (rb"\xfd7zXZ\x00|\x5d\x00\x00", lzma.LZMADecompressor),
    "zstd": (rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18", _zstd_decompressor),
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
                data = data.lstrip(PADDING)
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
        raise damaged(f"the {compression} data is cut short", kind=CutCompressionError)


def _trailer_apart(pieces: Iterable[bytes]) -> Iterator[bytes]:
    """Splits off the end of each piece, since a call that meets a bad checksum loses its output."""
    for piece in pieces:
        yield piece[:-TRAILER]
        yield piece[-TRAILER:]
