"""Decompressed copies of shards that have to be read out of order."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

from .._options import Options
from .._storage.atomic import turn_at
from .._storage.source import Source
from .._storage.spool import Spool
from .._storage.tar_stream import TarStream
from .index import Index
from .scan import scan_plain


@contextmanager
def plain_copy(
    source: Source, options: Options, note: Path | None = None
) -> Iterator[tuple[Source, Index]]:
    """The copy and its index. Processes of one machine that name the same `note` share a copy."""
    with ExitStack() as stack:
        with turn_at(note) if note else ExitStack():
            copy, stream = note and Spool.offered(source.url, note), None
            if not copy:
                with closing(TarStream(source, source.open(), 0, options.key_rule)) as stream:
                    copy = Spool.of(source.url, iter(stream.read, b""))
            stack.callback(copy.close)
            listing, scanner = scan_plain(copy)
            if stream:
                stream.judge(scanner)
            if note and not scanner.damage:
                copy.offer(note)
        yield copy, Index(listing, options, scanner)
