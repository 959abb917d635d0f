"""A shard as one pass over its tar's bytes, also if it is compressed or a zip, and their buffer."""

import io
import lzma
import stat
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np

from .._errors import DamagedShardError, ShardError, TransferError, damaged
from .._options import KeyRule
from .._tar.buffers import Bytes, Ints, gather, ranges_of
from .._tar.header import checked_size
from .._tar.keys import split_name
from .._tar.members import BLOCK
from .._tar.scanner import Scanner
from .._threads import check_stop
from .compression import STEP, compression_of, decompress
from .source import Pieces, RangeFile, Source

# Past this, a new request is quicker than reading on.
SHORTEST_JUMP = 32 << 20
TRUSTED_SIZE = 64 << 20
LONGEST_LINK = 4096
_ZIP_FAILURES = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    struct.error,
    EOFError,
    OSError,
    RuntimeError,
    ValueError,
)


def shard_compression(head: bytes) -> str | None:
    """By content. A member's name may begin like a compressed file, so a valid header wins."""
    compression = compression_of(head)
    return None if compression and checked_size(head[:BLOCK]) is not None else compression


class TarStream:
    def __init__(self, source: Source, pieces: Pieces, start: int, key_rule: KeyRule) -> None:
        """Takes over `pieces`, which begin at `start`. Only a plain tar can be entered midway."""
        self.position = start
        self.is_compressed = False
        self.damage: ShardError | None = None
        self.on_progress: Callable[[], None] = lambda: None
        self._source, self._open = source, pieces
        self._pieces = self._raw() if start else self._decompressed(key_rule)

    def read(self, not_before: int = 0) -> bytes:
        """The next piece, which ends at the new `position`. Empty at the end, or at damage."""
        if not_before - self.position > SHORTEST_JUMP and self._can_jump_to(not_before):
            self._open.close()
            self._open, self.position = self._source.open(not_before), not_before
            self._pieces = self._raw()
        try:
            for piece in self._pieces:
                check_stop()
                self.position += len(piece)
                if piece and self.position > not_before:
                    return piece[not_before - self.position :]
        except DamagedShardError as error:
            error.offset = self.position
            self.damage = error
        return b""

    def judge(self, scanner: Scanner) -> None:
        """Corrects what the scanner makes of the tar's end, by what is known of the stream's."""
        # Damage to the compression explains any damage to the tar inside it.
        scanner.damage = damage = self.damage or scanner.damage
        # Damage can be skipped, so what may be the network's doing must not pass for it.
        if damage and self._open.has_unproven_end:
            scanner.damage = TransferError(
                f"{damage.cause}; the host states no length, so the connection may have dropped "
                "there",
                "Serve the shard with a Content-Length, or check a local copy of it",
                offset=damage.offset,
            )

    def close(self) -> None:
        self._open.close()

    def _can_jump_to(self, offset: int) -> bool:
        if self.is_compressed or self._source.ignores_ranges:
            return False
        return offset <= (self._source.stat().size or 0)

    def _raw(self) -> Iterator[bytes]:
        for piece in self._open:
            self.on_progress()
            yield piece

    def _decompressed(self, key_rule: KeyRule) -> Iterator[bytes]:
        raw, head = self._raw(), b""
        while len(head) < BLOCK and (piece := next(raw, b"")):
            head += piece
        compression = shard_compression(head)
        self.is_compressed = compression is not None
        if compression == "zip":
            self._open.close()
            yield from zip_as_tar(self._source, lambda name: (split_name(name, key_rule) or "/")[0])
        elif compression:
            yield from decompress(chain([head], raw), compression)
        else:
            yield from chain([head], raw)


class TarBuffer:
    """The latest bytes of a stream. Past those that `keep` saved, `data[i]` is byte `base + i`."""

    def __init__(self, stream: TarStream) -> None:
        self.base = stream.position
        self.has_ended = False
        self._stream = stream
        self._buffer = np.empty(0, np.uint8)
        self._filled = 0

    @property
    def data(self) -> Bytes:
        return self._buffer[: self._filled]

    def rest(self, offset: int) -> Bytes:
        return self.data[offset - self.base :]

    def fill(self, stop: int) -> None:
        while self.base + self._filled < stop and not self.has_ended:
            piece = self._stream.read(self.base + self._filled)
            self.has_ended = not piece
            filled = self._filled + len(piece)
            if filled > len(self._buffer):
                # `stop` comes from a size in a header, which may be false, so the room grows only
                # with the bytes that really arrive. Spare room costs nothing until it is written.
                expected = min(stop - self.base, max(TRUSTED_SIZE, 3 * filled))
                grown = np.empty(max(filled, expected) * 5 // 4 + (1 << 20), np.uint8)
                grown[: self._filled] = self.data
                self._buffer = grown
            self._buffer[self._filled : filled] = np.frombuffer(piece, np.uint8)
            self._filled = filled

    def keep(self, at: Ints, sizes: Ints, offset: int) -> Ints:
        """Lets go of all but some ranges and what lies from `offset` on. Gives their new places."""
        kept = ranges_of(gather(self.data, at, sizes))[0]
        self._buffer = np.concatenate([kept, self.rest(offset)])
        self._filled, self.base = len(self._buffer), offset - len(kept)
        return np.append(0, sizes.cumsum())[:-1]

    def finish(self, scanner: Scanner) -> None:
        """Tells the scanner that the stream has ended."""
        scanner.finish(self._stream.position, self.rest(scanner.position))
        self._stream.judge(scanner)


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
        with zipfile.ZipFile(io.BufferedReader(RangeFile(read, 0, size), STEP)) as archive:
            entries = [entry for entry in archive.infolist() if not entry.is_dir()]
            rank: dict[object, int] = {}
            entries.sort(key=lambda entry: rank.setdefault(key_of(entry.filename), len(rank)))
            for entry in entries:
                name = entry.filename
                yield from _as_member(archive, entry)
    except _ZIP_FAILURES as error:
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
        while piece := file.read(STEP):
            yield piece
    yield bytes(-entry.file_size % BLOCK)
