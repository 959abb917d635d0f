"""Lists all members of a shard, reading as little of their data as its source allows."""

from collections.abc import Callable
from contextlib import closing
from typing import NamedTuple

import numpy as np

from .._options import KeyRule
from .._storage.source import Source
from .._tar.index_formats import Listing
from .._tar.links import resolve_links
from .._tar.members import BLOCK, Members
from .._tar.scanner import Scanner
from .._tar.spans import Bytes
from .tar_stream import TarStream, Window, shard_compression

# A window should hold enough members to repay the array operations on it, and few enough for them
# to stay in the processor's cache.
MEMBERS_PER_WINDOW = 8192
NARROW_WINDOW, FIRST_WINDOW, WIDE_WINDOW = 16 << 10, 8 << 20, 64 << 20
# Members this far apart are cheaper to hop between than to search for.
HOP = 512 << 10


class Scan(NamedTuple):
    listing: Listing
    scanner: Scanner


def is_compressed(source: Source) -> bool:
    return shard_compression(source.read(0, BLOCK).tobytes()) is not None


def is_plain_local_tar(source: Source) -> bool:
    return source.is_local and not is_compressed(source)


def scan(source: Source, key_rule: KeyRule) -> Scan:
    if is_plain_local_tar(source):
        return scan_plain(source)
    scanner, found, nothing = Scanner(), [], np.empty(0, np.int64)
    with closing(TarStream(source, source.open(), 0, key_rule)) as stream:
        window = Window(stream)
        while not (window.has_ended or scanner.damage):
            window.keep(nothing, nothing, scanner.position)
            window.fill(scanner.position + max(scanner.needed, HOP))
            found.append(scanner.feed(window.rest(scanner.position)))
        if window.has_ended:
            window.finish(scanner)
    members = resolve_links(Members.join(found), stream.position)
    return Scan(Listing(members, compressed=stream.is_compressed), scanner)


def scan_plain(source: Source) -> Scan:
    scanner, size = Scanner(), source.stat().size or 0
    members = walk(scanner, source.read, size, is_whole=True)
    return Scan(Listing(resolve_links(members, size)), scanner)


def walk(scanner: Scanner, read: Callable[[int, int], Bytes], size: int, is_whole: bool) -> Members:
    """Feeds the scanner `size` bytes that can be read in any order."""
    found, width = [], FIRST_WINDOW
    while True:
        start = scanner.position
        stop = min(size, start + max(width, scanner.needed))
        window = read(start, stop) if start < stop else np.empty(0, np.uint8)
        found.append(scanner.feed(window))
        if scanner.damage or stop == size:
            break
        spacing = (scanner.position - start) // max(1, len(found[-1]))
        width = min(WIDE_WINDOW, 16 * width, max(NARROW_WINDOW, spacing * MEMBERS_PER_WINDOW))
        if spacing > HOP and len(found[-1]):
            width = NARROW_WINDOW
    if is_whole:
        scanner.finish(size, window[scanner.position - start :])
    return Members.join(found)
