"""Which bytes of an indexed shard some samples need: their data, and headers to check."""

from typing import NamedTuple

import numpy as np

from .._columns.selection import Selection
from .._tar.samples import Samples
from .._tar.spans import Ints
from .index import Index

# Ranges closer than this are fetched as one.
NEARBY = 128 << 10
# How much is read after the last listed member, to see that the tar ends there.
TAIL = 1 << 20


class Ranges(NamedTuple):
    """Ascending and apart. Each starts at a header."""

    starts: Ints
    stops: Ints

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def places(self, offsets: Ints) -> Ints:
        """Where offsets within the ranges come to lie when the ranges are joined."""
        if not len(self.starts):
            return offsets
        joined = np.append(0, (self.stops - self.starts)[:-1].cumsum())
        shifts: Ints = (joined - self.starts)[self.starts.searchsorted(offsets) - 1]
        return offsets + shifts

    def rows(self, index: Index) -> Ints:
        """The rows of `index.by_offset` whose headers lie in the ranges."""
        first, last = (index.by_offset.offset.searchsorted(ends, "right") for ends in self)
        return np.concatenate([np.empty(0, np.int64), *map(np.arange, first, last)])


def data_ranges(index: Index, samples: Samples, selection: Selection, nearby: int) -> Ranges:
    offsets = samples.members.offset[selection.needs_bytes(samples)]
    offsets = offsets if index.is_in_order else np.unique(offsets)
    first, last = (index.by_offset.offset.searchsorted(offsets, side) for side in ("left", "right"))
    return _merged(index.ends[first], index.ends[last], nearby)


def checked_ranges(
    index: Index, samples: Samples, selection: Selection, is_last: bool, header_size: int
) -> Ranges:
    """For a remote shard: the data, and each header that comes for free or is in doubt.

    More room than `header_size` before a member may hide another, which the index omits.
    """
    offset, ends = index.by_offset.offset, index.ends
    rows = offset.searchsorted(samples.members.offset)
    needed = selection.needs_bytes(samples)
    wanted = (
        needed | np.array(list(map(selection.is_referenced, samples.fields)), bool)[samples.field]
    )
    wanted |= (rows == 0) | np.isin(rows - 1, rows[needed])
    if not index.listing.named:
        wanted[samples.bounds[:-1]] = True  # Only its header knows a sample's key.
    around = np.append(rows, rows[rows + 1 < len(offset)] + 1)
    chosen = np.union1d(rows[wanted], around[offset[around] - ends[around] > header_size])
    starts = ends[chosen]
    stops = np.where(np.isin(chosen, rows[needed]), ends[chosen + 1], offset[chosen])
    if is_last:
        starts, stops = np.append(starts, ends[-1]), np.append(stops, ends[-1] + TAIL)
    return _merged(starts, stops, NEARBY)


def _merged(starts: Ints, stops: Ints, nearby: int) -> Ranges:
    apart = np.flatnonzero(starts[1:] - stops[:-1] > nearby)
    return Ranges(np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:]))
