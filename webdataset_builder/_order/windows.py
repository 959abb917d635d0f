"""How a worker's spans are mixed: dealt into lanes, read side by side, permuted in windows.

Each lane is read front to back. A window draws on every lane in proportion to its length, so all
lanes last until the end.
"""

from collections.abc import Sequence

import numpy as np

from .._tar.buffers import Ints
from .epoch import Span, sample_count, stretches_of
from .random import permutation
from .stretches import Stretches, cut, joined, length, places_of, singles

MOST_LANES = 16


class Windows:
    def __init__(
        self, spans: Sequence[Span], size: int, seeds: Sequence[int], scraps: Sequence[Span] = ()
    ) -> None:
        """`scraps` are what the windows of an earlier run left. They fill the first windows.

        A checkpoint has to list each scrap, so using them up first keeps checkpoints small.
        """
        width = min(MOST_LANES, size, max(len(spans), len(scraps)))
        self.lanes = [[*scraps[lane::width], *spans[lane::width]] for lane in range(width)]
        self._stages = []
        for stage in (scraps, spans):
            sizes = [sample_count(stage[lane::width]) for lane in range(width)]
            self._stages.append((sizes, -(-sum(sizes) // size)))
        self.count = sum(count for _, count in self._stages)
        self._seeds = seeds

    def starts(self, window: int) -> list[int]:
        """The number of samples that each lane gave to the windows before this one."""
        starts = [0] * len(self.lanes)
        for sizes, count in self._stages:
            if done := min(window, count):
                starts = [n + size * done // count for n, size in zip(starts, sizes, strict=True)]
            window -= done
        return starts

    def slots(self, window: int) -> Ints:
        """Where in the window each of its samples goes, taking the samples lane by lane."""
        size = sum(self.starts(window + 1)) - sum(self.starts(window))
        return permutation(size, *self._seeds, window)

    def rest(self, window: int, slot: int) -> Stretches:
        """The samples from this slot of this window on."""
        is_due, rests = self.slots(window) >= slot, []
        bounds = zip(self.lanes, self.starts(window), self.starts(window + 1), strict=True)
        for spans, start, stop in bounds:
            lane = stretches_of(spans)
            numbers, is_due = start + np.flatnonzero(is_due[: stop - start]), is_due[stop - start :]
            rests += [singles(places_of(lane, numbers)), cut(lane, stop, length(lane))]
        return joined(*rests)
