"""How a worker's spans are mixed: dealt into lanes, read side by side, permuted in windows.

Each lane is read front to back. A window draws on every lane in proportion to its length, so all
lanes last until the end.
"""

from bisect import bisect_right
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from .._tar.buffers import Ints
from .epoch import Span, sample_count, stretches_of
from .random import permutation
from .stretches import Stretches, cut, joined, length, places_of, singles

MOST_LANES = 16


class Windows:
    def __init__(self, stages: Sequence[Sequence[Span]], size: int, seeds: Sequence[int]) -> None:
        """The spans of each stage are mixed among themselves, after those of the stage before."""
        width = min(MOST_LANES, size, max(map(len, stages)))
        self.lanes = [[span for s in stages for span in s[lane::width]] for lane in range(width)]
        self._stages = []
        for stage in stages:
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

    def before(self, window: int) -> int:
        return sum(self.starts(window))

    def holding(self, row: int) -> int:
        """The window that hands out this row, or `count` for a row past the last."""
        return bisect_right(range(self.count + 1), row, key=self.before) - 1

    def slots(self, window: int) -> Ints:
        """Where in the window each of its samples goes, taking the samples lane by lane."""
        return permutation(self.before(window + 1) - self.before(window), *self._seeds, window)

    def rest(self, window: int, is_due: NDArray[np.bool_]) -> Stretches:
        """The samples of later windows, and those of this one that `is_due` marks."""
        rests = []
        bounds = zip(self.lanes, self.starts(window), self.starts(window + 1), strict=True)
        for spans, start, stop in bounds:
            lane = stretches_of(spans)
            numbers, is_due = start + np.flatnonzero(is_due[: stop - start]), is_due[stop - start :]
            rests += [singles(places_of(lane, numbers)), cut(lane, stop, length(lane))]
        return joined(*rests)


class Buckets(Windows):
    """Windows of whole batches, in each of which the samples are alike by some measure.

    Only the epoch's last batch, the tail, can be short. In an endless stream the next epoch then
    begins with a head of as many samples as the tail lacked.
    """

    def __init__(
        self, spans: Sequence[Span], size: int, seeds: Sequence[int], batch_size: int, head: int
    ) -> None:
        super().__init__([spans], size, seeds)
        self._sizes, _ = self._stages[0]
        self._total = sum(self._sizes)
        self.batch_size, self.head = batch_size, min(head, self._total)
        # A smaller window than `size` would make batches less alike.
        self.count = self._total // max(size, batch_size) or min(self._total, 1)

    def before(self, window: int) -> int:
        if not 0 < window < self.count:
            return self._total if window else 0
        batches = (self._total - self.head) // self.batch_size
        return self.head + batches * window // self.count * self.batch_size

    def starts(self, window: int) -> list[int]:
        starts, wanted, total = [], self.before(window), self._total
        for size in self._sizes:
            starts.append(wanted * size // total)
            wanted, total = wanted - starts[-1], total - size
        return starts

    def batches(self, window: int, measures: NDArray[np.float64], like: float) -> list[Ints]:
        """The window's batches, in the order of handing out. The head has measures near `like`."""
        mixed = self.slots(window)  # Samples of equal measure must not stay in their lanes' order.
        ascending = mixed[measures[mixed].argsort(kind="stable")]
        head = 0 if window else self.head
        count, tail = divmod(len(measures) - head, self.batch_size)
        # The measures are cut into whole batches, with the head and the tail somewhere between.
        cuts = [(self.batch_size, 1 + turn) for turn in permutation(count, *self._seeds, window, 2)]
        below = int(measures[ascending].searchsorted(like))
        cuts.insert(below // self.batch_size, (head, 0))
        cuts.insert(permutation(count + 2, *self._seeds, window, 1)[0], (tail, count + 1))
        sizes, turns = np.transpose(cuts)
        batches = np.split(ascending, sizes.cumsum()[:-1])
        return [batches[number] for number in turns.argsort() if sizes[number]]
