"""Lists all members of a shard, and jumps over their data wherever that is quicker."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext
from pathlib import Path

import numpy as np

from .._errors import DamagedShardError, TransferError, WebDatasetError, logger, public_url
from .._storage.local import LocalFile, local_copy
from .._storage.source import Source
from .._storage.tar_stream import TarBuffer, TarStream, shard_compression
from .._tar.buffers import Bytes, Ranges
from .._tar.header import MAGIC, SIZE
from .._tar.index_formats import Listing
from .._tar.members import BLOCK, Members, padded, resolve_links
from .._tar.samples import Naming
from .._tar.scanner import Scanner
from .._threads import check_stop
from .index import Index

# One read should hold enough members to repay the array operations on it, and few enough for them
# to stay in the processor's cache.
MEMBERS_PER_READ = 8192
FIRST_READ, WIDEST_READ = 256 << 10, 16 << 20
# Even in memory, members this far apart are cheaper to hop between than to search for.
HOP = 512 << 10
# A hop reads this much, which holds the headers and the small members between two large ones.
PIECE = 8 << 10
MOST_HOPS = 1024
EXPECTED = 32 << 20


def is_compressed(source: Source) -> bool:
    return shard_compression(source.read(0, BLOCK).tobytes()) is not None


def can_hop_through(source: Source) -> bool:
    """Whether the shard's headers can be listed without reading the data between them."""
    return source.seeks_freely and not is_compressed(source)


def scan(source: Source, naming: Naming) -> Index:
    if can_hop_through(source):
        listing, scanner = list_members(source)
        return Index(listing, naming, scanner)
    scanner, found, nothing = Scanner(), [], np.empty(0, np.int64)
    with closing(TarStream(source, source.open(), 0, naming.key_rule)) as stream:
        buffer = TarBuffer(stream)
        while not (buffer.has_ended or scanner.damage):
            buffer.keep(nothing, nothing, scanner.position)
            buffer.fill(scanner.position + max(scanner.needed, HOP))
            found.append(scanner.feed(buffer.rest(scanner.position)))
        if buffer.has_ended:
            buffer.finish(scanner)
    if isinstance(scanner.damage, TransferError):
        raise scanner.damage
    members = resolve_links(Members.join(found), stream.position)
    return Index(Listing(members, compressed=stream.is_compressed), naming, scanner)


def list_members(source: Source) -> tuple[Listing, Scanner]:
    """Lists an uncompressed tar. The scanner that is returned knows where and how it ends."""
    scanner, size = Scanner(), source.stat().size or 0
    found: list[Members] = []
    local = source if isinstance(source, LocalFile) else None
    width, hops, spacing, expected = FIRST_READ, 0, 0, 0
    while not scanner.damage and (start := scanner.position) < size:
        check_stop()
        if local and 0 < spacing < HOP:
            # A disk reads the whole stretch faster than it seeks to each header in it.
            local.expect(max(start, expected), expected := min(size, start + EXPECTED))
        if local and len(walked := scanner.walk(local.walk)):
            found.append(walked)
        elif hops and scanner.needed == BLOCK and start + PIECE < size:
            found.append(scanner.feed(*_likely_headers(source, start, hops)))
        else:
            stop = min(size, start + max(width, 2 * scanner.needed))
            found.append(scanner.feed(source.read(start, stop)))
            if stop == size:
                break
        count = len(found[-1])
        spacing = (scanner.position - start) // max(1, count)
        # Wrong guesses find few members, so tying the hops to that count limits wasted reads.
        hops = min(4 * count, MOST_HOPS) if spacing > min(HOP, source.seek_cost) else 0
        width = min(WIDEST_READ, 16 * width, max(FIRST_READ, spacing * MEMBERS_PER_READ))
    scanner.finish(size, source.read(scanner.position, scanner.position + scanner.needed))
    return Listing(resolve_links(Members.join(found), size)), scanner


@contextmanager
def scan_copy(source: Source, naming: Naming, shared_as: Path | None = None) -> Iterator[Index]:
    """The shard's index, with a decompressed `copy` that can be read in any order.

    Processes of one machine that pass the same `shared_as` share the copy. A damaged shard then
    raises, since the others could not tell the damage from the copy.
    """
    streams: list[TarStream] = []

    def pieces() -> Iterator[bytes]:
        with closing(TarStream(source, source.open(), 0, naming.key_rule)) as stream:
            streams.append(stream)
            yield from iter(stream.read, b"")
        if shared_as and stream.damage:
            raise stream.damage

    with local_copy(source.url, pieces, shared_as=shared_as) as copy:
        listing, scanner = list_members(copy)
        for stream in streams:
            stream.judge(scanner)
        if isinstance(scanner.damage, TransferError):
            raise scanner.damage
        compressed = streams[0].is_compressed if streams else is_compressed(source)
        index = Index(listing._replace(compressed=compressed), naming, scanner)
        index.copy = copy
        try:
            yield index
        finally:
            index.copy = None


def try_scan_copy(
    stack: ExitStack, source: Source, naming: Naming, shared_as: Path | None = None
) -> Index | None:
    """For an optional copy. None if it cannot be written, or is shared and the shard is damaged."""
    try:
        return stack.enter_context(scan_copy(source, naming, shared_as))
    except DamagedShardError:
        return None
    except WebDatasetError:
        raise
    except OSError as error:
        logger.warning("Cannot keep a copy of %r: %s", public_url(source.url), error)
        return None


def _likely_headers(source: Source, start: int, count: int) -> tuple[Bytes, Ranges]:
    """Up to `count` small pieces, each from where the last header of the one before it leads.

    This is only a guess at what is worth reading. The scanner follows it as far as it is right.
    """

    def read(size: int, start: int) -> bytes:
        return source.read(start, start + size).tobytes()

    starts: list[int] = []
    pieces: list[bytes] = []
    with source.peeking() if isinstance(source, LocalFile) else nullcontext(read) as peek:
        while len(pieces) < count:
            starts.append(start)
            pieces.append(piece := peek(PIECE, start))
            header = piece.rfind(b"ustar") - MAGIC.start
            try:
                end = header + BLOCK + padded(int(piece[header:][SIZE].rstrip(b" \0"), 8))
            except ValueError:
                break
            if header % BLOCK or len(piece) < PIECE:
                break
            if end >= 2 * PIECE:
                pieces[-1], start = piece[: header + BLOCK], start + end
            else:  # An extended header and the header that it extends must lie in one range.
                start += PIECE
    ranges = Ranges.merged(np.array(starts), np.add(starts, list(map(len, pieces))))
    return np.frombuffer(b"".join(pieces), np.uint8), ranges
