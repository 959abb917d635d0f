"""A zip, presented as the tar that holds the same files."""

import io
import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator

from .._errors import damaged
from .._tar.buffers import Bytes
from .._tar.members import BLOCK
from .source import RangeFile, Source

PIECE = 1 << 20
LONGEST_LINK = 4096
_FAILURES = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def zip_as_tar(source: Source, key_of: Callable[[str], object]) -> Iterator[bytes]:
    """A zip lists its files up front, so those of one key are brought together on the way."""
    size = source.stat().size or sum(map(len, source.open()))
    name = None
    read_failures: list[Exception] = []

    def read(start: int, stop: int) -> Bytes:
        try:
            return source.read(start, stop)
        except Exception as error:
            read_failures.append(error)
            raise

    try:
        with zipfile.ZipFile(io.BufferedReader(RangeFile(read, 0, size), PIECE)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            rank: dict[object, int] = {}
            entries.sort(key=lambda entry: rank.setdefault(key_of(entry.filename), len(rank)))
            for entry in entries:
                name = entry.filename
                yield from _as_member(archive, entry)
    except _FAILURES as error:
        if read_failures:  # `zipfile` passes these off as damage, which could then be skipped.
            raise read_failures[0] from None
        raise damaged(f"the zip cannot be read ({error})", member=name) from None
    yield bytes(2 * BLOCK)


def _as_member(archive: zipfile.ZipFile, entry: zipfile.ZipInfo) -> Iterator[bytes]:
    header = tarfile.TarInfo(entry.filename)
    with archive.open(entry) as file:
        if stat.S_ISLNK(entry.external_attr >> 16):
            header.type = tarfile.SYMTYPE
            header.linkname = file.read(LONGEST_LINK).decode(errors="surrogateescape")
            yield header.tobuf(tarfile.GNU_FORMAT, "utf-8")
            return
        header.size = entry.file_size
        yield header.tobuf(tarfile.GNU_FORMAT, "utf-8")
        while piece := file.read(PIECE):
            yield piece
    yield bytes(-entry.file_size % BLOCK)
