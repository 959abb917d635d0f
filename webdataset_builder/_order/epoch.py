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
from .stretches import NOTHING, Stretches, stretch

ORDER_VERSION = 1

# Too few shards to mix are each cut into several spans. More are left whole, because without an
# index a reader has to pass over all that lies before a span.
FEWEST_WHOLE_SHARDS = 4
SPANS_PER_SHARD = 16
# A rank's stretch can be cut at any sample. This many shares exceed any usual number of workers.
MOST_SHARES = 128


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

    def spans(self, stretches: Stretches, widest_hole: int = 0) -> list[Span]:
        """Stretches of one shard that lie at most `widest_hole` apart are read as one span."""
        edges = self._edges
        rows = edges.searchsorted(stretches[:, 0], "right") - 1
        counts = edges.searchsorted(stretches[:, 1]) - rows
        rows = (rows - counts.cumsum() + counts).repeat(counts) + np.arange(counts.sum())
        first = np.maximum(stretches[:, 0].repeat(counts), edges[rows])
        last = np.minimum(stretches[:, 1].repeat(counts), edges[rows + 1])
        shift = self._start[rows] - edges[rows]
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


class Division(NamedTuple):
    """Whose share is meant: that of a rank, or a cut of that for a node or a worker."""

    rank: int = 0
    world_size: int = 1
    remainder: Remainder = "pad"
    cuts: tuple[tuple[int, int], ...] = ()
    """Pairs of `index` and `shares`. Each cut keeps one share of what the cuts before it left.

    An index past the last share keeps nothing, as when there are more workers than shards.
    """

    @property
    def path(self) -> tuple[tuple[int, int], ...]:
        return ((self.rank, self.world_size), *self.cuts)

    @property
    def share_count(self) -> int:
        """Into how many shares it can be cut further."""
        count = MOST_SHARES
        for index, shares in self.cuts:
            count = len(range(index, count, shares))
        return count

    def bounds(self, total: int) -> tuple[int, int]:
        """Its first place, and the place after its last. The size depends on `total` alone."""
        rank, world_size = self.rank, self.world_size
        if self.remainder == "keep":
            first, last = total * rank // world_size, total * (rank + 1) // world_size
        else:
            size = -(-total // world_size) if self.remainder == "pad" else total // world_size
            first = size * rank
            if first > total > 0:  # With more ranks than samples, padding goes round many times.
                first = total + first % total
            last = first + size
        for index, shares in self.cuts:
            start, stop = min(index, shares), min(index + 1, shares)
            size = last - first
            first, last = first + size * start // shares, first + size * stop // shares
        return first, last

    def dropped(self, total: int) -> Stretches:
        """The samples that no rank reads. The very last share lists them, for `resume` to deal."""
        is_last = all(index == shares - 1 for index, shares in self.path)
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
