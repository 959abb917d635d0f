"""How a worker's spans are mixed: dealt into lanes, read side by side, permuted in windows.

Each lane is read front to back. A window draws on every lane in proportion to its length, so all
lanes last until the end.
"""

from .._tar.spans import Ints
from .plan import Span, sample_count
from .random import permutation

MOST_LANES = 16


class Windows:
    def __init__(self, spans: list[Span], size: int, seeds: tuple[int, ...]) -> None:
        width = min(MOST_LANES, size, len(spans))
        self.lanes = [spans[lane::width] for lane in range(width)]
        self._lengths = [sample_count(lane) for lane in self.lanes]
        self.count = -(-sum(self._lengths) // size)
        self._seeds = seeds

    def starts(self, window: int) -> list[int]:
        """The number of samples that each lane gave to the windows before this one."""
        return [length * window // self.count for length in self._lengths]

    def places(self, window: int) -> Ints:
        """Where in the window each of its samples goes, taking the samples lane by lane."""
        size = sum(self.starts(window + 1)) - sum(self.starts(window))
        return permutation(size, *self._seeds, window)
