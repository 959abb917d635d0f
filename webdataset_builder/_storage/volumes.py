"""An archive that was cut into several files, such as `x.tar.partaa` and `x.tar.partab`.

Those files are its volumes here, and its "parts" in messages. The archive's URL is the brace
pattern that names them, `x.tar.part{aa..ab}`, so it needs nothing else to be opened. If the volumes
have queries, these follow in order, with a space between them.
"""

import os
import posixpath
import re
from bisect import bisect_right
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from functools import cached_property
from itertools import accumulate, groupby, islice, zip_longest
from operator import itemgetter
from string import ascii_lowercase
from typing import NamedTuple, TypeVar

from .._errors import DamagedShardError, ShardError, WebDatasetError, public_url
from .._tar.buffers import Bytes
from .._threads import PARALLEL_REQUESTS, ordered_map
from .access import protocol_of
from .identity import digest
from .source import (
    READ_AHEAD,
    CountedPieces,
    Pieces,
    PlainSource,
    Range,
    Source,
    Stat,
    concatenated,
)

E = TypeVar("E", bound=WebDatasetError)

# A read that spans two volumes is a copy, so unwanted bytes are never free.
LARGEST_SEEK_COST = 1 << 20

# `datasets` takes `x.tar.gz` for a `.tar`, but does not know these.
SHORT_SUFFIXES = (".tgz", ".tbz", ".tbz2", ".txz", ".tzst")
TAR = rf"\.(?:tar|{'|'.join(suffix[1:] for suffix in SHORT_SUFFIXES)})"
ARCHIVE = rf"(?:{TAR}(?:\.(?:gz|bz2|xz|zstd?|lz4))?|\.zip)"
_COUNTER = r"(\d{1,6}|[a-z]{2,3})"
_PREFIX = rf"((.*{ARCHIVE})(?:[._-]?(?:part|split|chunk)[._-]?|\.))"
_VOLUME = re.compile(_PREFIX + _COUNTER)
_JOINED = re.compile(rf"{_PREFIX}\{{{_COUNTER}\.\.{_COUNTER}\}}")


class Volume(NamedTuple):
    prefix: str
    counter: str
    query: str = ""

    @staticmethod
    def named(url: str) -> "Volume | None":
        path, query = _without_query(url)
        match = _VOLUME.fullmatch(path)
        return match and Volume(match[1], match[3], query)

    @property
    def url(self) -> str:
        return self.prefix + self.counter + (self.query and f"?{self.query}")

    @property
    def number(self) -> int:
        if self.counter.isdigit():
            return int(self.counter)
        return sum(ascii_lowercase.index(c) * 26**n for n, c in enumerate(self.counter[::-1]))

    @property
    def is_suffix(self) -> bool:
        """Whether the counter may be a mere suffix, as in `x.tar.gz`."""
        is_bare = re.search(rf"{ARCHIVE}\.$", self.prefix) is not None
        return is_bare and self.counter[0] > "a"

    def sibling(self, number: int) -> "Volume":
        width = len(self.counter)
        if self.counter.isdigit():
            return Volume(self.prefix, str(number).zfill(width))
        letters = (ascii_lowercase[number // 26**n % 26] for n in reversed(range(width)))
        return Volume(self.prefix, "".join(letters))


def counters(first: str, last: str) -> list[str]:
    """From "aa" to "ac", or from "08" to "10"."""
    start = Volume("", first)
    return [start.sibling(n).counter for n in range(start.number, Volume("", last).number + 1)]


def joined_url(volumes: Sequence[Volume]) -> str:
    first, last, queries = volumes[0], volumes[-1], " ".join(v.query for v in volumes)
    return Volume(first.prefix, f"{{{first.counter}..{last.counter}}}", queries.rstrip()).url


def volumes_of(url: str) -> list[str]:
    """The URLs that a joined URL stands for. Empty for any other."""
    path, queries = _without_query(url)
    match = "{" in path and _JOINED.fullmatch(path)
    if not match or os.path.exists(url):
        return []
    pairs = zip_longest(counters(match[3], match[4]), queries.split(" "), fillvalue="")
    return [Volume(match[1], *pair).url for pair in pairs]


def uncut(url: str) -> str:
    """The URL that a joined archive had before it was cut. Any other URL stays as it is."""
    match = _JOINED.fullmatch(_without_query(url)[0])
    return match[2] if match else url


def blame_shard(error: E, url: str) -> E:
    """The error, naming the shard. An archive that lacks its last volume only looks damaged."""
    match = _JOINED.fullmatch(public_url(url))
    last = Volume(match[1], match[4]) if match else Volume.named(public_url(url))
    if last and isinstance(error, DamagedShardError) and not last.is_suffix:
        following = posixpath.basename(last.sibling(last.number + 1).url)
        remedy = f"If the archive has more parts, from {following!r} on, name them all"
        error.remedy = f"{remedy}. Otherwise {error.remedy[:1].lower()}{error.remedy[1:]}"
    return error.in_shard(url)


def _without_query(url: str) -> tuple[str, str]:
    path, _, query = url.partition("?")
    return (path, query) if protocol_of(url) in ("http", "https") else (url, "")


class JoinedFile(PlainSource):
    def __init__(self, url: str, open_volume: Callable[[str], Source]) -> None:
        self.url, self._volumes = url, list(map(open_volume, volumes_of(url)))

    @property
    def seeks_freely(self) -> bool:
        return all(volume.seeks_freely for volume in self._volumes)

    @property
    def seek_cost(self) -> int:
        first = self._volumes[0]
        return min(first.seek_cost, LARGEST_SEEK_COST) if first.seeks_freely else first.seek_cost

    @property
    def ignores_ranges(self) -> bool:
        return any(volume.ignores_ranges for volume in self._volumes)

    def stat(self) -> Stat:
        size, tag = self.former_stat()
        return Stat(size, tag if all(stat.tag for stat in self._stats) else None)

    def former_stat(self) -> Stat:
        return Stat(self._starts[-1], digest(repr(list(map(tuple, self._stats)))))

    def read(self, start: int, stop: int | None) -> Bytes:
        return concatenated([volume.read(*inner) for volume, inner in self._cut(start, stop)])

    def read_ranges(
        self, ranges: Sequence[Range], read_ahead: int = READ_AHEAD
    ) -> Generator[Bytes, None, None]:
        cuts = [self._cut(*each) for each in ranges]
        with closing(_read_all([one for cut in cuts for one in cut], read_ahead)) as contents:
            for cut in cuts:
                yield concatenated(list(islice(contents, len(cut))))

    def open(self, start: int = 0, read_ahead: int = READ_AHEAD) -> Pieces:
        pieces = _pieces_of(self._cut(start, None), read_ahead)
        return CountedPieces(pieces, start, pieces.close)

    @cached_property
    def _stats(self) -> list[Stat]:
        threads = 1 if self.seeks_freely else PARALLEL_REQUESTS
        return list(ordered_map(lambda volume: volume.stat(), self._volumes, threads))

    @cached_property
    def _starts(self) -> list[int]:
        """Where each volume starts in the archive, and where the last one ends."""
        if any(stat.size is None for stat in self._stats):
            cause = "the host does not state the sizes of the archive's parts"
            raise ShardError(cause, "Download them, and load the copies").in_shard(self.url)
        return [0, *accumulate(stat.size or 0 for stat in self._stats)]

    def _cut(self, start: int, stop: int | None) -> list[tuple[Source, Range]]:
        """The volumes that hold a range, each with the range of its own that it gives."""
        starts, cut = self._starts, []
        stop = starts[-1] if stop is None else min(stop, starts[-1])
        while start < stop:
            number = bisect_right(starts, start) - 1
            base, end = starts[number], min(stop, starts[number + 1])
            inner: Range = start - base, end - base
            cut.append((self._volumes[number], inner))
            start = end
        return cut


def _pieces_of(cut: list[tuple[Source, Range]], read_ahead: int) -> Generator[bytes, None, None]:
    for volume, (start, _) in cut:
        with closing(volume.open(start, read_ahead)) as pieces:
            yield from pieces


def _read_all(cut: list[tuple[Source, Range]], read_ahead: int) -> Generator[Bytes, None, None]:
    """Neighbours in one volume are asked for together, so that it can fetch ahead."""
    for volume, run in groupby(cut, itemgetter(0)):
        yield from volume.read_ranges([inner for _, inner in run], read_ahead)
