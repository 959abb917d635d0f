"""Tiny local shards, read as if joined into one: each by itself would cost mostly overhead.

If any of them holds anything unusual, no bundle is made, and they are read one by one.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import takewhile

import numpy as np

from .. import _sizes
from .._columns.chunk import Chunk
from .._errors import WebDatasetError
from .._index.shard import Position, stamp_of
from .._storage.source import Source
from .._tar.buffers import Ints
from .._tar.members import BLOCK
from .._tar.samples import Naming, group, regroup
from .._tar.scanner import Scanner
from .part import E, Part

FEWEST_BUNDLED = 8


@dataclass(kw_only=True)
class Bundle(Part):
    """A part that holds several whole shards. Its `span` and `source` are those of the first."""

    sources: list[Source]
    starts: Ints
    """Where each shard lies in the joined bytes, and where the last one ends."""
    firsts: Ints
    """The number of each shard's first sample, and the number of all."""

    def urls(self) -> tuple[list[str], Ints]:
        shards = self.firsts.searchsorted(super().numbers(), "right") - 1
        return [source.url for source in self.sources], shards

    def numbers(self) -> Ints:
        return super().numbers() - self.firsts[self.urls()[1]]

    def blame(self, error: E, sample: int) -> E:
        shard = self._shard_of(sample)
        error.offset = error.offset and error.offset - int(self.starts[shard])
        return error.in_shard(self.sources[shard].url)

    def position(self, sample: int) -> Position:
        shard = self._shard_of(sample)
        number = self.first + sample - int(self.firsts[shard])
        if not number:
            return Position(self.span + shard)
        key, stamp = super().position(sample).key, stamp_of(self.sources[shard])
        return Position(self.span + shard, number, None, key, stamp)

    def _shard_of(self, sample: int) -> int:
        return int(self.firsts.searchsorted(self.first + sample, "right")) - 1


def read_bundle(candidates: Iterable[Source], naming: Naming) -> Bundle | None:
    """Bundles the first candidates, as far as they are tiny."""

    def is_tiny(source: Source) -> bool:
        size = (source.stat().size or 0) if source.seeks_freely else 0
        return 0 < size <= _sizes.BUNDLED_SHARD and not size % BLOCK

    try:
        sources = list(takewhile(is_tiny, candidates))
        return _bundle(sources, naming) if len(sources) >= FEWEST_BUNDLED else None
    except WebDatasetError:
        return None


def _bundle(sources: list[Source], naming: Naming) -> Bundle | None:
    contents = [source.read(0, None) for source in sources]
    data, starts = np.concatenate(contents), np.cumsum([0, *map(len, contents)])
    scanner = Scanner()
    members = scanner.feed(data)
    scanner.finish(len(data), data[scanner.position :])
    home = starts.searchsorted(members.start, "right")
    # A shard must open with a header, and its last member leave room for the end marker.
    is_each_whole = (members.end < starts[home]).all() and np.isin(starts[:-1], members.start).all()
    if scanner.damage or scanner.odd_gaps or members.links or not is_each_whole:
        return None
    samples, left_out = group(members, naming)
    first_rows = samples.members.start.searchsorted(starts)
    firsts = samples.bounds.searchsorted(first_rows)
    is_each_apart = (samples.bounds[firsts] == first_rows).all()
    if left_out or not len(samples) or not is_each_apart or regroup(samples) is not samples:
        return None
    chunk = Chunk(samples, data, samples.members.offset, samples.members.size)
    return Bundle(sources[0], chunk, 0, None, False, sources=sources, starts=starts, firsts=firsts)
