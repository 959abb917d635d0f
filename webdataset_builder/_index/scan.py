"""Lists all members of a shard, reading as little of their data as its source allows."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import numpy as np

from .._errors import DamagedShardError, TransferError, WebDatasetError, logger, public_url
from .._storage.cache.copies import local_copy
from .._storage.source import Source
from .._storage.tar_stream import TarBuffer, TarStream, shard_compression
from .._tar.buffers import Bytes
from .._tar.index_formats import Listing
from .._tar.links import resolve_links
from .._tar.members import BLOCK, Members
from .._tar.samples import Naming
from .._tar.scanner import Scanner
from .._threads import check_stop
from .index import Index

# One read should hold enough members to repay the array operations on it, and few enough for them
# to stay in the processor's cache.
MEMBERS_PER_READ = 8192
WIDEST_READ = 64 << 20
# Even in memory, members this far apart are cheaper to hop between than to search for.
HOP = 512 << 10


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
    """Of an uncompressed tar. The scanner knows where and how it ends."""
    scanner, size = Scanner(), source.stat().size or 0
    members = walk(scanner, source.read, size, True, min(HOP, source.seek_cost))
    return Listing(resolve_links(members, size)), scanner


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
    """For a copy that only saves work: None if the disk is full, or a shared one is damaged."""
    try:
        return stack.enter_context(scan_copy(source, naming, shared_as))
    except DamagedShardError:
        return None
    except WebDatasetError:
        raise
    except OSError as error:
        logger.warning("Cannot keep a copy of %r: %s", public_url(source.url), error)
        return None


def walk(
    scanner: Scanner, read: Callable[[int, int], Bytes], size: int, is_whole: bool, hop: int = HOP
) -> Members:
    """Feeds the scanner up to offset `size`. Members over `hop` bytes apart are read one by one."""
    narrow, width = max(4 * BLOCK, hop // 32), 16 * hop
    found: list[Members] = []
    recent_starts: deque[int] = deque(maxlen=8)
    while True:
        check_stop()
        start = scanner.position
        stop = min(size, start + max(width, scanner.needed))
        data = read(start, stop) if start < stop else np.empty(0, np.uint8)
        found.append(scanner.feed(data))
        if scanner.damage or stop == size:
            break
        recent_starts.append(start)
        count = sum(map(len, found[-len(recent_starts) :]))
        spacing = (scanner.position - recent_starts[0]) // max(1, count)
        width = min(WIDEST_READ, 16 * width, max(narrow, spacing * MEMBERS_PER_READ))
        if spacing > hop and len(found[-1]):
            width = narrow
    if is_whole:
        scanner.finish(size, data[scanner.position - start :])
    return Members.join(found)
