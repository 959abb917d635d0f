"""Many ranges of a file or of a buffer at once, without a Python loop."""

from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import numpy.typing as npt
import pyarrow as pa

Bytes: TypeAlias = npt.NDArray[np.uint8]
Ints: TypeAlias = npt.NDArray[np.integer[Any]]
Mask: TypeAlias = npt.NDArray[np.bool_]


class Ranges(NamedTuple):
    """Ranges of a file, ascending and apart, whose bytes are joined in one buffer."""

    starts: Ints
    stops: Ints

    @staticmethod
    def merged(starts: Ints, stops: Ints, largest_gap: int = 0) -> "Ranges":
        apart = np.flatnonzero(starts[1:] - stops[:-1] > largest_gap)
        return Ranges(np.append(starts[:1], starts[apart + 1]), np.append(stops[apart], stops[-1:]))

    def pairs(self) -> list[tuple[int, int]]:
        return list(zip(self.starts.tolist(), self.stops.tolist(), strict=True))

    def size(self) -> int:
        return int((self.stops - self.starts).sum())

    def shifts(self) -> Ints:
        """How much earlier each range lies in the buffer than in the file."""
        shifts: Ints = self.stops - (self.stops - self.starts).cumsum()
        return shifts

    def places(self, offsets: Ints) -> Ints:
        """Where in the buffer these offsets lie. Each is past the start of its range."""
        if not len(self.starts):
            return offsets.copy()
        return offsets - self.shifts()[self.starts.searchsorted(offsets) - 1]


def gather(data: Bytes, starts: Ints, sizes: Ints) -> pa.LargeBinaryArray:
    """`[data[start : start + size], ...]`, in at most one copy, which releases the GIL."""
    count = len(starts)
    if not count:
        return pa.array([], pa.large_binary())
    # The ranges are the odd entries of this array; `take` never looks at the others.
    offsets = np.empty(2 * count + 2, np.int64)
    offsets[1:-1:2] = starts
    offsets[2:-1:2] = starts + sizes
    if offsets[1:-1].min() < 0 or offsets[1:-1].max() > len(data):
        raise IndexError("a range lies outside the buffer")
    # A view keeps all of `data` alive, and a view of a mapped file could outlive the file.
    is_most = data.flags.writeable and 4 * (offsets[-2] - offsets[1]) > len(data)
    if is_most and np.array_equal(offsets[2:-2:2], starts[1:]):
        bounds = np.append(starts, offsets[-2]) - offsets[1]
        buffers = [None, pa.py_buffer(bounds), pa.py_buffer(data[offsets[1] : offsets[-2]])]
        return pa.Array.from_buffers(pa.large_binary(), count, buffers)
    # `take` sizes its output from the outermost offsets, as if all entries were equally long.
    offsets[0], offsets[-1] = 0, min(len(data), int(sizes.sum()) * (2 * count + 1) // count + count)
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer(data)]
    entries = pa.Array.from_buffers(pa.large_binary(), 2 * count + 1, buffers)
    return entries.take(np.arange(1, 2 * count, 2))


def ranges_of(array: pa.LargeBinaryArray) -> tuple[Bytes, Ints, Ints]:
    """The inverse of `gather`: an array's buffer, and where each value starts and ends in it."""
    _, offsets, data = array.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(array) + 1, 8 * array.offset)
    return np.frombuffer(data or b"", np.uint8, bounds[-1]), bounds[:-1], bounds[1:]


def runs_of(numbers: Ints) -> list[slice]:
    """The stretches of equal neighbours."""
    starts = np.flatnonzero(np.diff(numbers, prepend=numbers[:1] - 1)).tolist()
    return [slice(start, stop) for start, stop in pairwise([*starts, len(numbers)])]
