"""Which samples a rank reads in an epoch, from the shards' counts alone.

The shards, in an order drawn from seed and epoch, form one sequence of samples. Each rank takes
one stretch of it, and each of the rank's workers one stretch of that. Checkpoints rest on this
package: any change to what it returns needs a new `ORDER_VERSION`, with the old order kept.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from .._options import Remainder
from .._tar.spans import Ints
from .random import permutation

ORDER_VERSION = 1

# Too few shards to mix are cut into pieces. More are left whole, because without an index a reader
# has to pass over all that lies before a piece.
FEWEST_WHOLE_SHARDS = 4
PIECES_PER_SHARD = 16


class Span(NamedTuple):
    """Consecutive samples of one shard."""

    shard: int
    start: int = 0
    stop: int | None = None
    """None reads to the end of the shard."""


def rank_spans(
    counts: Ints, *, rank: int, world_size: int, remainder: Remainder, seed: int | None, epoch: int
) -> list[Span]:
    """A rank's share. With `seed=None` the shards keep their order in every epoch."""
    shard = np.arange(len(counts))
    start, stop = np.zeros_like(counts), counts
    if seed is not None:
        if len(counts) < FEWEST_WHOLE_SHARDS:
            cuts = np.outer(counts, np.arange(PIECES_PER_SHARD + 1)) // PIECES_PER_SHARD
            shard = shard.repeat(PIECES_PER_SHARD)
            start, stop = cuts[:, :-1].ravel(), cuts[:, 1:].ravel()
        order = permutation(len(shard), seed, epoch)
        shard, start, stop = shard[order], start[order], stop[order]

    total = int(counts.sum())
    if remainder == "keep":
        first, last = total * rank // world_size, total * (rank + 1) // world_size
    else:
        share = -(-total // world_size) if remainder == "pad" else total // world_size
        first, last = share * rank, share * (rank + 1)
    if first == last:
        return []
    first, last = first % total, first % total + last - first
    spans = _stretch(shard, start, stop, first, min(last, total))
    # Padding wraps around to the first samples of the sequence.
    return spans + _stretch(shard, start, stop, 0, last - total)


def part_of(spans: list[Span], index: int, parts: int) -> list[Span]:
    """One of `parts` stretches, whose sizes depend only on the number of samples in `spans`."""
    shard, start, stop = np.array(spans, np.int64).reshape(-1, 3).T
    total = sample_count(spans)
    return _stretch(shard, start, stop, total * index // parts, total * (index + 1) // parts)


def sample_count(spans: Sequence[Span]) -> int:
    return sum((span.stop or 0) - span.start for span in spans)


def _stretch(shard: Ints, start: Ints, stop: Ints, first: int, last: int) -> list[Span]:
    """Samples `first` up to `last` of the given spans laid end to end."""
    before = (stop - start).cumsum() - (stop - start)
    start, stop = start + np.maximum(first - before, 0), np.minimum(stop, start + last - before)
    used = start < stop
    return list(map(Span, shard[used].tolist(), start[used].tolist(), stop[used].tolist()))
