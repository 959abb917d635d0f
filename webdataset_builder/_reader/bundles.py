"""Tiny local shards, read as if joined into one: each by itself would cost mostly overhead.

Anything unusual in any of them declines the bundle, and they are read one by one after all.
"""

from collections.abc import Iterable
from itertools import takewhile
from typing import NamedTuple

import numpy as np

from .._columns.table import Chunk
from .._errors import WebDatasetError
from .._options import Options
from .._storage.source import Source
from .._tar.members import BLOCK
from .._tar.samples import group, regroup
from .._tar.scanner import Scanner
from .._tar.spans import Ints
from .part import Part

FEWEST_BUNDLED, MOST_BUNDLED = 8, 64
LARGEST_BUNDLED = 256 << 10


class Bundle(NamedTuple):
    sources: list[Source]
    starts: Ints
    """Where each shard lies in the joined bytes, and where the last one ends."""
    firsts: Ints
    """The number of each shard's first sample, and the number of all."""

    def shards_of(self, samples: Ints) -> Ints:
        return self.firsts.searchsorted(samples, "right") - 1


def read_bundle(candidates: Iterable[Source], options: Options) -> tuple[Bundle, Part] | None:
    """Of the leading candidates that are tiny."""
    try:
        sources = list(takewhile(_is_tiny, candidates))
        return _bundle(sources, options) if len(sources) >= FEWEST_BUNDLED else None
    except WebDatasetError:
        return None


def _is_tiny(source: Source) -> bool:
    size = (source.stat().size or 0) if source.is_local else 0
    return 0 < size <= LARGEST_BUNDLED and not size % BLOCK


def _bundle(sources: list[Source], options: Options) -> tuple[Bundle, Part] | None:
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
    samples, left_out = group(members, options.key_rule, options.case_sensitive)
    first_rows = samples.members.start.searchsorted(starts)
    firsts = samples.bounds.searchsorted(first_rows)
    is_each_apart = (samples.bounds[firsts] == first_rows).all()
    if left_out or not len(samples) or not is_each_apart or regroup(samples) is not samples:
        return None
    chunk = Chunk(samples, data, samples.members.offset, samples.members.size)
    return Bundle(sources, starts, firsts), Part(chunk, 0, None, is_seekable=False)
