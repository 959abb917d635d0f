"""Which samples a worker reads in an epoch, from the shards' counts alone.

The shards, in an order drawn from seed and epoch, form one sequence, in which each sample has a
place. Each rank takes one stretch of it, and each of the rank's workers one stretch of that.
Checkpoints rest on this folder: any change to what it returns needs a new `ORDER_VERSION`, with
the old order kept.
"""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from .._options import Remainder
from .._tar.buffers import Ints
from .random import permutation
from .stretches import NOTHING, Stretches, joined, stretch

ORDER_VERSION = 2

# Fewer shards than this would mix poorly, so each is cut into several spans. Otherwise shards stay
# whole, because without an index a reader has to pass over all that lies before a span.
FEWEST_WHOLE_SHARDS = 4
SPANS_PER_SHARD = 16
# What `datasets` takes for the number of shards, when it cuts a stream to mix or to store it.
MOST_SHARES = 128
# Without `batch_size`, a worker's share is a multiple of one of these, so that the usual batch
# sizes divide it. Each of them divides the next.
ROUND_NUMBERS = (*(1 << power for power in range(9)), 3 * 256, 15 * 256, 15 * 512, 15 * 1024)
ROUND = 0


class Span(NamedTuple):
    """Consecutive samples of one shard."""

    shard: int
    start: int = 0
    stop: int | None = None
    """None reads to the end of the shard."""
    place: int = 0
    """The place of its first sample in the epoch's order, if the samples are counted."""
    holes: tuple[int, ...] = ()
    """The samples within it that an earlier run has handed out."""


class Order:
    """An epoch's samples in sequence. Places past `total` start over, and are padding."""

    def __init__(self, counts: Ints, seed: int | None = None, epoch: int = 0) -> None:
        """With `seed=None` the shards keep their order in every epoch."""
        shard, start, stop = np.arange(len(counts)), np.zeros_like(counts), counts
        order: Ints = shard
        if seed is not None:
            if len(counts) < FEWEST_WHOLE_SHARDS:
                cuts = np.outer(counts, np.arange(SPANS_PER_SHARD + 1)) // SPANS_PER_SHARD
                shard = shard.repeat(SPANS_PER_SHARD)
                start, stop = cuts[:, :-1].ravel(), cuts[:, 1:].ravel()
            order = permutation(len(shard), seed, epoch)
            shard, start, stop = shard[order], start[order], stop[order]
        twice = np.tile(np.flatnonzero(start < stop), 2)
        self.total = int(counts.sum())
        self._shard, self._start = shard[twice], start[twice]
        self._edges = np.append(0, (stop - start)[twice].cumsum())
        self._by_shard = order[start < stop].argsort()

    def spans(self, stretches: Stretches, widest_hole: int = 0) -> list[Span]:
        """Stretches of one shard that lie at most `widest_hole` apart are read as one span."""
        rows, first, last = self._split(stretches)
        shift = self._start[rows] - self._edges[rows]
        shard, start, stop, place = (
            array.tolist() for array in (self._shard[rows], first + shift, last + shift, first)
        )
        is_apart = (rows[1:] != rows[:-1]) | (first[1:] - last[:-1] > widest_hole)
        bounds = [0, *(np.flatnonzero(is_apart) + 1).tolist(), len(rows)] if len(rows) else []

        def holes(a: int, b: int) -> tuple[int, ...]:
            return tuple(hole for n in range(a + 1, b) for hole in range(stop[n - 1], start[n]))

        return [
            Span(shard[a], start[a], stop[b - 1], place[a], holes(a, b))
            for a, b in pairwise(bounds)
        ]

    def moved(self, stretches: Stretches, other: "Order") -> Stretches:
        """The places that these samples have in the order of another epoch."""
        rows, first, last = self._split(stretches)
        shift = other._edges[other._by_shard[self._by_shard.argsort()[rows]]] - self._edges[rows]
        return joined(np.stack([first + shift, last + shift], axis=1))

    def _split(self, stretches: Stretches) -> tuple[Ints, Ints, Ints]:
        """Cuts where the order's own spans end. Gives each piece's span, and its bounds."""
        edges = self._edges
        rows = edges.searchsorted(stretches[:, 0], "right") - 1
        counts = edges.searchsorted(stretches[:, 1]) - rows
        rows = (rows - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        first = np.maximum(stretches[:, 0].repeat(counts), edges[rows])
        return rows, first, np.minimum(stretches[:, 1].repeat(counts), edges[rows + 1])


class Cut(NamedTuple):
    """Keeps one of several shares. A `number` past the last share keeps nothing."""

    number: int
    shares: int
    unit: int = 1
    """Every share but the last holds a multiple of this. `ROUND` takes a round number."""

    def bounds(self, size: int) -> tuple[int, int]:
        """The last share takes the remainder, so that a DataLoader's short batch comes last."""
        unit = self.unit or self._round_unit(size)
        first, last = (
            size // unit * number // self.shares * unit if number < self.shares else size
            for number in (self.number, self.number + 1)
        )
        return first, last

    def _round_unit(self, size: int) -> int:
        """The largest round number that leaves no share empty, nor much larger than the mean."""
        mean = size // self.shares
        for unit in reversed(ROUND_NUMBERS):
            start, _ = Cut(self.shares - 1, self.shares, unit).bounds(size)
            if unit <= mean and size - start <= mean + mean // 8 + 16:
                return unit
        return 1


class Division(NamedTuple):
    """Whose share is meant: that of a rank, or a cut of that, as for a worker."""

    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "pad"
    cuts: tuple[Cut, ...] = ()
    """Each keeps one share of what the cuts before it left."""
    version: int = ORDER_VERSION
    """Version 1 has only cuts of unit 1, and mixes the padding with the other samples."""

    @property
    def path(self) -> tuple[Cut, ...]:
        return (Cut(self.rank, self.world_size), *self.cuts)

    @property
    def share_count(self) -> int:
        """Into how many shares `datasets` may cut it further."""
        count = MOST_SHARES
        for number, shares, _ in self.cuts:
            count = len(range(number, count, shares)) or int(number < shares)
        return count

    def cut(self, cut: Cut) -> "Division":
        return self._replace(cuts=(*self.cuts, cut))

    def bounds(self, total: int) -> tuple[int, int]:
        """Its first place, and the place after its last. The size depends on `total` alone."""
        if self.remainder == "keep":
            first, last = Cut(self.rank, self.world_size).bounds(total)
        else:
            size = -(-total // self.world_size)
            size = size if self.remainder == "pad" else total // self.world_size
            first = size * self.rank
            if first > total > 0:  # With more ranks than samples, padding goes round many times.
                first = total + first % total
            last = first + size
        for cut in self.cuts:
            start, stop = cut.bounds(last - first)
            first, last = first + start, first + stop
        return first, last

    def size(self, total: int) -> int:
        first, last = self.bounds(total)
        return last - first

    def dropped(self, total: int) -> Stretches:
        """The samples that no rank reads. Only the last share lists them, for `resume` to use."""
        is_last = all(cut.number == cut.shares - 1 for cut in self.path)
        if self.remainder != "drop" or not is_last:
            return NOTHING
        return stretch(total - total % self.world_size, total)


def sample_count(spans: Sequence[Span]) -> int:
    return sum((span.stop or 0) - span.start - len(span.holes) for span in spans)


def stretches_of(spans: Sequence[Span]) -> Stretches:
    """The inverse of `Order.spans`."""
    edges: list[int] = []
    for _, start, stop, place, holes in spans:
        edges.append(place)
        edges += [place + hole - start + side for hole in holes for side in (0, 1)]
        edges.append(place + (stop or 0) - start)
    return np.array(edges, np.int64).reshape(-1, 2)
