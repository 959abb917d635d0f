"""Which bytes of an indexed shard some samples need: their data, and headers to check."""

from typing import NamedTuple

import numpy as np

from .._columns.selection import Selection
from .._index.index import Index
from .._storage.source import Source
from .._tar.buffers import Ints
from .._tar.members import BLOCK
from .._tar.samples import Samples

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


def data_ranges(index: Index, samples: Samples, selection: Selection, source: Source) -> Ranges:
    offsets = samples.members.offset[selection.needs_bytes(samples)]
    offsets = offsets if index.is_in_order else np.unique(offsets)
    first, last = (index.by_offset.offset.searchsorted(offsets, side) for side in ("left", "right"))
    return _merged(index.ends[first], index.ends[last], source.seek_cost)


def checked_ranges(
    index: Index, samples: Samples, cuts: list[slice], selection: Selection, source: Source
) -> list[Ranges]:
    """For each cut of the samples: their data, and the headers that prove a stored index right.

    Those are all their headers where seeking is free. Elsewhere they are the headers that border
    on data which is fetched anyway, and those before which the index may have omitted a member.
    """
    offset, ends = index.by_offset.offset, index.ends
    rows = offset.searchsorted(samples.members.offset)
    is_needed, is_checked = np.zeros((2, len(offset)), bool)
    is_needed[rows] = selection.needs_bytes(samples)
    is_checked[rows] = np.array([*map(selection.is_referenced, samples.fields)])[samples.field]
    is_checked |= is_needed | np.roll(is_needed, 1) | source.seeks_freely
    is_checked[:1] = is_checked[-1:] = True
    if not index.listing.named:
        is_checked[rows[samples.bounds[:-1]]] = True  # Only its header knows a sample's key.
    # More than the usual room before a member may hide another, which the index omits.
    room = offset - ends[:-1]
    is_doubtful = room > room.min(initial=3 * BLOCK)

    def ranges(cut: slice) -> Ranges:
        own = rows[slice(*samples.bounds[[cut.start, cut.stop]])]
        around = np.append(own, own[own + 1 < len(offset)] + 1)
        if not cut.start:  # A sample may be left out only because its member was omitted.
            around = np.append(around, np.delete(np.arange(len(offset)), rows))
        chosen = np.union1d(own[is_checked[own]], around[is_doubtful[around]])
        starts = ends[chosen]
        stops = np.where(is_needed[chosen] & np.isin(chosen, own), ends[chosen + 1], offset[chosen])
        if cut.stop == len(samples):
            starts, stops = np.append(starts, ends[-1]), np.append(stops, ends[-1] + TAIL)
        return _merged(starts, stops, source.seek_cost)

    return list(map(ranges, cuts))


def _merged(starts: Ints, stops: Ints, seek_cost: int) -> Ranges:
    apart = np.flatnonzero(starts[1:] - stops[:-1] > seek_cost)
    return Ranges(np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:]))
